"""The lines of a table that were skipped or noted, and the report on them."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice

from torchhw.tables.batch import TableBatch

_MOST_LISTED = 10_000  # skipped lines, and notes, that are kept. Further ones are only counted
_MOST_SENTENCES, _MOST_EXAMPLES = 10, 5  # in a report: of one kind, and of the lines with one reason
Place = int | tuple[str, int]  # a line or, in a table of several files, a file's name and a line


@dataclass
class Remarks:
    """Messages about lines: how many there are, and the text of the first ones."""

    count: int = 0
    first: dict[tuple[int, int], str] = field(default_factory=dict)  # by the file's number and the line

    @property
    def room(self) -> int:
        return _MOST_LISTED - len(self.first)

    def add(self, file_number: int, remarks: dict[int, str], count: int) -> None:
        """Add a batch's `count` remarks, of which those that fit are given. Batches must come in order."""
        self.count += count
        self.first |= {(file_number, line): remarks[line] for line in sorted(remarks)[: self.room]}

    def __add__(self, other: "Remarks") -> "Remarks":
        first = islice(sorted((self.first | other.first).items()), _MOST_LISTED)
        return Remarks(self.count + other.count, dict(first))


@dataclass
class SkipLog:
    """The lines that were skipped or noted, collected batch by batch. `+` joins the logs of ranks."""

    files: Sequence[str]
    skipped: Remarks = field(default_factory=Remarks)
    notes: Remarks = field(default_factory=Remarks)
    lines_above: dict[int, list[int]] = field(default_factory=dict)  # by the file's number
    reasons: Counter[str] = field(default_factory=Counter)  # how many lines were skipped for each

    def add(self, batch: TableBatch) -> None:
        if count := len(batch.broken) + len(batch) - int(batch.is_usable.sum()):
            self.skipped.add(batch.file_number, batch.broken | batch.faults(self.skipped.room), count)
            for why, times in [
                *Counter(batch.broken.values()).items(),
                *((x, len(y)) for x, y in batch.fault_groups),
            ]:
                self.reasons[_in_general(why)] += times
        self.notes.add(batch.file_number, batch.notes, len(batch.notes))
        if batch.lines_above:
            self.lines_above[batch.file_number] = batch.lines_above

    def __add__(self, other: "SkipLog") -> "SkipLog":
        above = dict(sorted((self.lines_above | other.lines_above).items()))
        skipped, notes = self.skipped + other.skipped, self.notes + other.notes
        return SkipLog(self.files, skipped, notes, above, self.reasons + other.reasons)

    def report(self, unit: str = "line") -> Iterator[str]:
        """A sentence for each reason to skip lines, for the first notes, and for the lines above a table."""
        examples: dict[str, list[tuple[str, str]]] = {why: [] for why in self.reasons}
        for (file, line), why in self.skipped.first.items():
            examples[_in_general(why)].append((f"{line}{self.of_file(file)}", why))
        sentences = []
        for general, count in self.reasons.most_common():
            shown = examples[general][:_MOST_EXAMPLES]
            places = ", ".join([*(place for place, _ in shown), *"…" * (count > len(shown))])
            first = shown[0][1] if shown else general
            why = first if count == 1 or first == general else f"{general}. In the first, {first}"
            which = f"{unit} {places}" if count == 1 else f"{count:,} {unit}s ({places})"
            sentences.append(f"Skipped {which}: {why}")
        yield from first_few(
            sentences, len(sentences), f"Skipped {self.skipped.count:,} {unit}s, for {{:,}} reasons"
        )
        notes = (
            f"{unit.title()} {at}{self.of_file(file)}: {x}" for (file, at), x in self.notes.first.items()
        )
        yield from first_few(notes, self.notes.count, f"There are notes on {{:,}} {unit}s")
        above = (
            f"Skipped {_span(x)}{self.of_file(file)}: above the table" for file, x in self.lines_above.items()
        )
        yield from first_few(above, len(self.lines_above), "Skipped lines above the table in {:,} files")

    def by_place(self, remarks: Remarks) -> dict[Place, str]:
        if len(self.files) == 1:
            return {line: text for (_, line), text in remarks.first.items()}
        return {(self.files[number], line): text for (number, line), text in remarks.first.items()}

    def of_file(self, number: int) -> str:
        """The words " of FILE" for a message about a line, or nothing if there is only one file."""
        return f" of {self.files[number]}" if len(self.files) > 1 else ""


def _in_general(why: str) -> str:
    """A reason without the cell that it quotes, so that lines which differ in that count together."""
    return re.sub(r"(?<= is )['\"].*, (?=not a |a level )| where .*", "", why)


def _span(lines: list[int]) -> str:
    return f"line {lines[0]}" if len(lines) == 1 else f"lines {lines[0]} to {lines[-1]}"


def first_few(sentences: Iterable[str], count: int, in_all: str) -> Iterator[str]:
    """The first few sentences of a report, and then their `count` if there are more."""
    yield from islice(sentences, _MOST_SENTENCES)
    if count > _MOST_SENTENCES:
        yield f"{in_all.format(count)} in all"
