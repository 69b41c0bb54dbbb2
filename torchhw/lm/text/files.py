"""Reading text files and JSON Lines as *passages*: a few megabytes of whole lines at a time."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from torchhw.errors import InputError, option
from torchhw.lm.text.tokenize import LINE_FEED, decoded, encoded
from torchhw.storage.files import PathLike
from torchhw.storage.reading import MAX_LINE_BYTES, TextBlocks, name_of, open_bytes, unify_line_ends

_DEFAULT_FIELD = "text"
_JSON_SUFFIXES = {".jsonl", ".ndjson"}
_ARPA_HEADER = re.compile(rb"(?:\A(?:#.*\n|\s)*+)?\\data\\\s+ngram\s+1\s*=")
_UP_TO_LAST_BLANK_LINE = re.compile(rb".*\n[ \t]*\n", re.DOTALL)


class Passage(NamedTuple):
    """Whole lines of UTF-8, each ending in a line feed, and where they came from."""

    text: bytes
    line_numbers: np.ndarray  # for each line; those of a JSON record all have the record's
    document_starts: np.ndarray  # the lines, from 0, that begin a document
    source: str = ""
    encoding: str = "utf_8"


def passage_of(documents: Sequence[str], numbers: Sequence[int] | None = None) -> Passage:
    """Join strings into one passage.

    All the lines of string i get `numbers[i]`, or by default count from 1.
    """
    texts = [encoded(unify_line_ends(document)) for document in documents]
    text = b"\n\n".join([*texts, b""])  # a blank line after each, so that no paragraph runs on into the next
    line_ends = _line_ends(text)
    edges = np.searchsorted(line_ends, np.cumsum([0, *(len(each) + 2 for each in texts)]))
    line_numbers = np.arange(1, len(line_ends) + 1) if numbers is None else np.repeat(numbers, np.diff(edges))
    return Passage(text, line_numbers, edges[:-1])


def _line_ends(text: bytes) -> np.ndarray:
    return np.flatnonzero(np.frombuffer(text, np.uint8) == LINE_FEED)


def read_passages(
    path: PathLike,
    encoding: str | None,
    field: str | None,
    whole_paragraphs: bool,
    max_line_bytes: int = MAX_LINE_BYTES,
) -> Iterator[Passage]:
    """A file's text. A file is one document, and so is each record of JSON Lines."""
    name = name_of(path)
    with open_bytes(path) as file:
        text = TextBlocks(file, name, encoding, keep_nuls=True, max_line_bytes=max_line_bytes)
        blocks: Iterator[bytes] = iter(text)
        first = next(blocks, b"")
        blocks = chain([first], blocks)
        if (_ARPA_HEADER.search if ".arpa" in name.lower() else _ARPA_HEADER.match)(first):
            raise InputError(f"{name} is a language model in the ARPA format, not a text")
        has_records = field is not None or _is_json_lines(name, first)
        if whole_paragraphs and not has_records:
            blocks = _cut_between_paragraphs(blocks, name, max_line_bytes)
        lines_read = 0
        for block in blocks:
            numbers = lines_read + 1 + np.arange(len(_line_ends(block)))
            if has_records:
                passage = _records(block, numbers.tolist(), field or _DEFAULT_FIELD, name)
            else:
                passage = Passage(block, numbers, np.array([] if lines_read else [0], np.int64))
            lines_read += len(numbers)
            yield passage._replace(source=name, encoding=text.encoding)


def _is_json_lines(name: str, block: bytes) -> bool:
    suffixes = {suffix.lower() for suffix in Path(name).suffixes}
    first_line = block.lstrip().partition(b"\n")[0]
    starts_with_record = first_line.startswith(b"{") and bool(_parsed(first_line))  # {} has no field to read
    if suffixes & _JSON_SUFFIXES or starts_with_record:
        return True
    if ".json" in suffixes and first_line.startswith((b"[", b"{")):
        raise InputError(f"{name} is JSON, but not JSON Lines; write one object on each line")
    return False


def _parsed(line: bytes) -> Any:
    try:
        return json.loads(decoded(line))
    except (ValueError, RecursionError):
        return None


def _records(block: bytes, numbers: list[int], field: str, name: str) -> Passage:
    texts: dict[int, str] = {}
    for number, line in zip(numbers, block.split(b"\n")):
        if not line.strip():
            continue
        record = _parsed(line)
        if not isinstance(record, dict):
            raise InputError(f"{name}, line {number}: this is not a JSON object, as JSON Lines must have")
        if field not in record:
            raise InputError(
                f"{name}, line {number}: there is no field {field!r}; "
                f"name one of {', '.join(map(repr, record))} with {option('field')}"
            )
        if not isinstance(record[field], str | None):
            raise InputError(f"{name}, line {number}: the field {field!r} does not hold text")
        texts[number] = record[field] or ""
    return passage_of(list(texts.values()), list(texts))


def _cut_between_paragraphs(blocks: Iterable[bytes], name: str, max_bytes: int) -> Iterator[bytes]:
    unfinished = bytearray()
    for block in blocks:
        if finished := _UP_TO_LAST_BLANK_LINE.match(block):
            yield b"".join([unfinished, finished[0]])
            unfinished, block = bytearray(), block[finished.end() :]
        unfinished += block
        if len(unfinished) > max_bytes:
            raise InputError(
                f"{name} has a paragraph longer than the limit of {max_bytes:,} bytes; "
                "break it with blank lines"
            )
    yield bytes(unfinished)
