"""Splitting a text file's first lines into records of cells, and finding the separator between them."""

import csv
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from torchhw.errors import InputError, option
from torchhw.tables.cells import is_number, is_text
from torchhw.tables.options import ReadOptions

SPACES = " "  # this separator stands for any run of spaces and tabs
SPACED_CELL = re.compile(r'"(?:[^"]|"")*"(?![^ \t])|[^ \t]+')
_MOST_QUOTED_CHARACTERS = 40
_SEPARATORS = ("\t", ";", "|", ",", SPACES)  # in order of preference: the first are rare inside cells
_MOST_LINES_IN_A_ROW = 1000
_SHARE_IN_A_FORMULA = 1e-3  # so small that such names only break ties between whole ones


class Record(NamedTuple):
    """A row of the file that is not blank."""

    line: int  # where it starts, from 1
    last_line: int
    text: str
    cells: list[str]  # trimmed


def name_key(name: str) -> str:
    """A name without its letter case, spacing and Unicode form, for comparing it with another."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def quoted(cell: str) -> str:
    """A cell, or its beginning, for a message."""
    return repr(cell[:_MOST_QUOTED_CHARACTERS])


def has_number(record: Record) -> bool:
    return any(map(is_number, record.cells))


def usual_width(records: list[Record]) -> int:
    """The commonest number of cells in rows with a number. Ties go to later rows, as titles come first."""
    data = [record for record in records if has_number(record) and not record.text.startswith("# ")]
    widths = Counter(len(record.cells) for record in reversed(data or records))
    return widths.most_common(1)[0][0] if widths else 0


def wanted_keys(wanted: Iterable[str], width: int) -> set[str]:
    """The keys of the names that the user asked for, except any such as "2" that may be a position."""
    return {key for key in map(name_key, wanted) if key and not (key.isdecimal() and int(key) <= width)}


def count_names(record: Record, keys: set[str]) -> float:
    return count_keys({name_key(cell) for cell in [*record.cells, record.cells[0].lstrip("#%")]}, keys)


def count_keys(cells: set[str], keys: set[str]) -> float:
    """How many keys are among the cells. A name within a formula, such as x in log(x), counts for less."""
    return len(keys & cells) + _SHARE_IN_A_FORMULA * len(cells & _names_within(frozenset(keys)))


@lru_cache(maxsize=4)
def _names_within(keys: frozenset[str]) -> set[str]:
    pieces = {piece.strip() for key in keys for piece in re.split(r"[-+*/^(),]", key)}
    return set(filter(is_text, pieces - keys))


def is_mostly_numbers(record: Record) -> bool:
    return sum(map(is_number, record.cells)) > min(1, sum(map(is_text, record.cells)))


def numeric_columns(records: list[Record]) -> list[int]:
    columns = zip(*(record.cells for record in records))
    return [at for at, cells in enumerate(columns) if sum(map(is_number, cells)) > sum(map(is_text, cells))]


def spaces_to_tabs(line: str, quotes: bool = True) -> str:
    """A line of aligned cells with one tab between them. Spaces inside quotes stay."""
    return "\t".join(SPACED_CELL.findall(line) if quotes and '"' in line else line.split())


def split_cells(text: str, separator: str, quotes: bool = True) -> list[str]:
    """The cells of one row, untrimmed."""
    if separator == SPACES:
        text, separator = spaces_to_tabs(text, quotes), "\t"
    if quotes and '"' in text:
        with suppress(csv.Error):  # a cell too long for Python's reader
            return next(csv.reader([text], delimiter=separator, skipinitialspace=True))
    return text.split(separator)


def split_records(lines: list[str], first_line: int, separator: str, quotes: bool) -> list[Record]:
    """The rows that are not blank."""
    records, at = [], 0
    while at < len(lines):
        may_go_on = quotes and separator != SPACES and '"' in lines[at]
        height = _height(lines, at, separator) if may_go_on else 1
        text = "\n".join(lines[at : at + height])
        cells = [cell.strip() for cell in split_cells(text, separator, quotes)]
        if any(cells) or text.count('"') % 2:
            records.append(Record(first_line + at, first_line + at + height - 1, text, cells))
        at += height
    return records


def _height(lines: list[str], at: int, separator: str) -> int:
    """How many lines a row spans. A quote that is never properly closed counts as one line."""
    ahead = (lines[index] + "\n" for index in range(at, min(len(lines), at + _MOST_LINES_IN_A_ROW)))
    reader = csv.reader(ahead, delimiter=separator, skipinitialspace=True, strict=True)
    try:
        next(reader)
    except csv.Error:
        return 1
    return reader.line_num


def find_separator(lines: list[str], first_line: int, options: ReadOptions) -> str:
    """Choose the separator that reveals the most wanted names and splits many lines evenly."""
    keys = wanted_keys(options.wanted, 0)
    if len(keys) == 1 and name_key(lines[0].strip('" ')) in keys:
        split = (re.split("[\t;|,]", line) for line in lines[1:])
        is_title = any(name_key(cell.strip('" ')) in keys for cells in split if cells[1:] for cell in cells)
        if not is_title:
            return ";"  # There is only one column, so its commas and spaces belong to its numbers.
    rows, names = {}, {}
    for separator in _SEPARATORS:
        if separator == SPACES or any(separator in line for line in lines):
            records = split_records(lines, first_line, separator, options.quotes is not False)
            width = usual_width(records)
            if even := [each for each in records if len(each.cells) == width > 1 and has_number(each)]:
                words = {key for key in keys if not key.isdecimal()}
                rows[separator] = even
                names[separator] = max(count_names(each, words) for each in records)
    if not rows:
        return max(_SEPARATORS[:-1], key=lambda separator: sum(separator in line for line in lines))
    rows = {separator: even for separator, even in rows.items() if names[separator] == max(names.values())}
    most = max(map(len, rows.values()))
    first = next(separator for separator, even in rows.items() if 2 * len(even) > most)
    has_rival = first != SPACES and SPACES in rows
    return SPACES if has_rival and _is_spaced(rows[SPACES], rows[first], first) else first


def _is_spaced(at_spaces: list[Record], at_other: list[Record], other: str) -> bool:
    """Whether spaces split the rows better than `other` does, as they do in `1,5 2,5`."""
    loose = sum(any(other in cell and is_text(cell) for cell in row.cells) for row in at_spaces)
    glued = [[cell for cell in row.cells if sum(map(is_number, cell.split())) > 1] for row in at_other]
    if 2 * loose >= len(at_spaces) or 2 * sum(map(bool, glued)) <= len(at_other):
        return False
    may_be_thousands = not any(is_text(cell) for cells in glued for cell in cells)  # as in 125 143
    if may_be_thousands and other == "," and len(at_spaces) == len(at_other):
        raise InputError(
            f"line {at_other[0].line} splits into numbers at commas and at spaces; "
            f"say which with {option('separator', ',')} or {option('separator', ' ')}"
        )
    return len(at_spaces) >= len(at_other) + may_be_thousands
