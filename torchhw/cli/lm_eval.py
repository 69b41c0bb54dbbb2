"""`torchhw lm eval`. It prints as it reads, so the text and its scores do not have to fit in memory."""

import sys
from collections.abc import Iterator
from itertools import islice
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from torchhw.cli.lm_texts import Field, Model, Texts, text_files
from torchhw.cli.options import Encoding, Json
from torchhw.cli.output import as_json_text, encoding_note, printable

if TYPE_CHECKING:
    from torchhw.lm import ScoredText

_LINE_KEYS = ("line", "events", "unknown", "log_probability", "perplexity", "bits_per_byte")
_TOTAL_KEYS = (
    "perplexity_known",
    "events",
    "unknown",
    "loss",
    "perplexity",
    "perplexity_unspelt",
    "bits_per_byte",
)
_HEADER = "    line  events  unknown  log probability  perplexity  bits per byte"
_ROW = "{line:8}  {events:6}  {unknown:7}  {log_probability:15.4f}  {perplexity:10.6g}  {bits_per_byte:13.4f}"


def evaluate(
    model: Model,
    texts: Texts,
    per_line: Annotated[bool, Option("--per-line", help="Score each line too.")] = False,
    per_token: Annotated[
        bool, Option("--per-token", help="Score each line, and each of its tokens.")
    ] = False,
    encoding: Encoding = None,
    field: Field = None,
    as_json: Json = False,
) -> None:
    """Score a text of any size: its perplexity and bits per byte."""
    files = text_files(texts)
    from torchhw.lm import LanguageModel
    from torchhw.lm.scoring.results import shown

    printer = _Printer(per_line or per_token, per_token, as_json, names_files=len(files) > 1)
    loaded = LanguageModel.load(model)
    scores = loaded.evaluate_files(files, encoding, field, each=printer)
    if as_json:
        totals = as_json_text(
            {key: getattr(scores, key) for key in _TOTAL_KEYS} | {"encoding": printer.encoding}
        )
        print(f"], {totals.removeprefix('{')}" if printer.has_begun else totals, flush=True)
        return
    spelt = "and their spelling" if loaded._mixture.spells else "each at the file's price for <unk>"
    lines = [
        *encoding_note(files, printer.encoding),
        f"Perplexity {shown(scores.perplexity_known)} on known words",
        f"{scores.events:,} events, {scores.unknown:,} of them unknown words",
        f"With those, {spelt}: perplexity {shown(scores.perplexity)}, loss {scores.loss:.4f}, "
        f"{scores.bits_per_byte:.4f} bits per byte",
    ]
    if scores.unknown:
        lines.append("Models price unknown words in different ways, so compare them on known words.")
    print("\n".join(map(printable, lines)), flush=True)


class _Printer:
    """Prints the score of each line as it arrives. In JSON, these scores open the output object."""

    def __init__(self, per_line: bool, per_token: bool, as_json: bool, names_files: bool) -> None:
        self.per_line, self.per_token, self.as_json, self.names_files = (
            per_line,
            per_token,
            as_json,
            names_files,
        )
        self.encoding, self.has_begun = "utf_8", False

    def __call__(self, part: "ScoredText") -> None:
        if self.encoding == "utf_8":
            self.encoding = part.corpus.encoding
        if not self.per_line:
            return
        if self.as_json:
            opening = ", " if self.has_begun else '{"lines": ['
            sys.stdout.write(opening + ", ".join(map(as_json_text, self._rows(part))))
        else:
            if not self.has_begun:
                print(_HEADER + ("  file" if self.names_files else ""))
            sys.stdout.write("".join(map(_as_text, self._rows(part))))
        sys.stdout.flush()
        self.has_begun = True

    def _rows(self, part: "ScoredText") -> Iterator[dict[str, Any]]:
        scores = part.evaluation()
        columns = (
            *(scores.line_numbers, scores.line_events, scores.line_unknown),
            *(scores.line_log_probabilities, scores.line_perplexities, scores.line_bits_per_byte),
        )
        tokens = iter(part.token_scores() if self.per_token else [])
        for values in zip(*(column.tolist() for column in columns)):
            row = dict(zip(_LINE_KEYS, values))
            if self.names_files:
                row["file"] = part.file
            if self.per_token:
                row["tokens"] = [each._asdict() for each in islice(tokens, row["events"])]
            yield row


def _as_text(row: dict[str, Any]) -> str:
    from torchhw.lm.text.vocabulary import visible

    lines = [_ROW.format_map(row) + (f"  {printable(row['file'])}" if "file" in row else "")]
    for each in row.get("tokens", ()):
        mark = "?" if each["unknown"] else ""
        lines.append(f"{mark:>25}  {each['log_probability']:15.4f}  {visible(each['token'])}")
    return "\n".join(lines) + "\n"
