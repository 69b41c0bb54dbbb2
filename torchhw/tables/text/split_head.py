"""Splitting a file's first lines into cells, and finding what separates them."""

import csv
from contextlib import suppress

from torchhw.errors import InputError
from torchhw.tables.numbers import is_number, is_text
from torchhw.tables.options import ReadOptions
from torchhw.tables.records import (
    SPACED_CELL,
    SPACES,
    Record,
    count_names,
    has_number,
    name_key,
    usual_width,
    wanted_keys,
)

_SEPARATORS = ("\t", ";", "|", ",", SPACES)  # the earlier ones are the rarer inside cells
_MOST_LINES_IN_A_ROW = 1000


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
    """How many lines the row takes. A quote that is not properly closed, as in a title, takes no more."""
    ahead = (lines[index] + "\n" for index in range(at, min(len(lines), at + _MOST_LINES_IN_A_ROW)))
    reader = csv.reader(ahead, delimiter=separator, skipinitialspace=True, strict=True)
    try:
        next(reader)
    except csv.Error:
        return 1
    return reader.line_num


def find_separator(lines: list[str], first_line: int, options: ReadOptions) -> str:
    """Of the separators that show the wanted names, the first that splits many lines into even rows."""
    keys = wanted_keys(options.wanted, 0)
    if len(keys) == 1 and name_key(lines[0].strip('" ')) in keys:
        return ";"  # one column, whose commas and spaces are part of its numbers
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
    """`1,5 2,5` splits at commas too, but into a cell of two numbers, while spaces leave no loose comma."""
    loose = sum(any(other in cell and is_text(cell) for cell in row.cells) for row in at_spaces)
    glued = [[cell for cell in row.cells if sum(map(is_number, cell.split())) > 1] for row in at_other]
    if 2 * loose >= len(at_spaces) or 2 * sum(map(bool, glued)) <= len(at_other):
        return False
    may_be_thousands = not any(is_text(cell) for cells in glued for cell in cells)  # as in 125 143
    if may_be_thousands and other == "," and len(at_spaces) == len(at_other):
        raise InputError(
            f"line {at_other[0].line} splits into numbers at commas and at spaces; "
            "say which with --separator , or --separator space"
        )
    return len(at_spaces) >= len(at_other) + may_be_thousands
