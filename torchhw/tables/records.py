"""A table's first rows, as lists of cells, and the questions that are asked of them."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from torchhw.tables.numbers import is_number, is_text

SPACES = " "  # as a separator: any run of spaces and tabs
SPACED_CELL = re.compile(r'"(?:[^"]|"")*"(?![^ \t])|[^ \t]+')
_MOST_QUOTED_CHARACTERS = 40


class Record(NamedTuple):
    """A row of the file that is not blank."""

    line: int  # where it starts, from 1
    last_line: int
    text: str
    cells: list[str]  # trimmed


def name_key(name: str) -> str:
    """What two spellings of a column's name share: no letter case, spacing or form of accents."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def quoted(cell: str) -> str:
    """A cell, or its beginning, for a message."""
    return repr(cell[:_MOST_QUOTED_CHARACTERS])


def has_number(record: Record) -> bool:
    return any(map(is_number, record.cells))


def usual_width(records: list[Record]) -> int:
    """The commonest among rows that hold a number; of equally common ones, the last, which is no title."""
    data = [record for record in records if has_number(record) and not record.text.startswith("# ")]
    widths = Counter(len(record.cells) for record in reversed(data or records))
    return widths.most_common(1)[0][0] if widths else 0


def wanted_keys(wanted: Iterable[str], width: int) -> set[str]:
    """The wanted names, without those that may be columns' numbers."""
    return {key for key in map(name_key, wanted) if key and not (key.isdecimal() and int(key) <= width)}


def count_names(record: Record, keys: set[str]) -> int:
    return len(keys & {name_key(cell) for cell in [*record.cells, record.cells[0].lstrip("#%")]})


def is_mostly_numbers(record: Record) -> bool:
    return sum(map(is_number, record.cells)) > min(1, sum(map(is_text, record.cells)))


def numeric_columns(records: list[Record]) -> list[int]:
    columns = zip(*(record.cells for record in records))
    return [at for at, cells in enumerate(columns) if sum(map(is_number, cells)) > sum(map(is_text, cells))]
