"""Finding a text table's separator, header and first row, from its first lines."""

import csv
import re
import unicodedata
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

from torchhw.errors import InputError
from torchhw.tables.numbers import MISSING, decimal_marks, is_number, is_text

SPACES = " "  # as a separator: any run of spaces and tabs
_SAMPLE_LINES = 400
_SAMPLE_CHARACTERS = 200_000
_SPACED_CELL = re.compile(r'"(?:[^"]|"")*"(?![^ \t])|[^ \t]+')

Rows = dict[int, list[str]]  # the cells of each non-blank row, by the line on which it ends, from 1


class Layout(NamedTuple):
    """How a text table is laid out."""

    separator: str
    header: list[str]  # an empty name for a column without one
    has_header: bool
    lines_above: int  # the data
    decimal_marks: frozenset[str]


def name_key(name: str) -> str:
    """What two spellings of a column's name share: no letter case, spacing or form of accents."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def spaces_to_tabs(line: str) -> str:
    """A line of aligned cells with one tab between them. Spaces inside quotes stay."""
    return "\t".join(_SPACED_CELL.findall(line) if '"' in line else line.split())


def find_layout(text: str, wanted: Collection[str], separator: str | None, header_line: int | None) -> Layout:
    """`wanted` are names that the header should hold. They settle what looks alone cannot."""
    sample = text[: text.find("\n", _SAMPLE_CHARACTERS) + 1 or None]
    lines = sample.split("\n", _SAMPLE_LINES + (header_line or 0))[: _SAMPLE_LINES + (header_line or 0)]
    lines = [line.removeprefix("# ") for line in lines]  # numpy writes its header so
    keys = {name_key(name) for name in wanted}
    separator = separator or _find_separator(lines, keys)
    rows = _split(lines, separator)
    if header_line:
        rows = {line: cells for line, cells in rows.items() if line >= header_line}
    if not rows:
        raise InputError("the table is empty")
    width = _usual_width(rows)
    if header_line is None:
        header_line, first_line = _find_header(rows, width, keys)
    else:
        first_line = 1
    if header_line and header_line not in rows:
        raise InputError(f"line {header_line} is blank, so it cannot be the header")
    above = header_line or first_line - 1
    body = [cells for line, cells in rows.items() if line > above and len(cells) == width]
    header = [cell.strip().strip('"').strip() for cell in rows.get(header_line, [])]
    if separator == SPACES and len(header) > width:
        if not header.pop(0).endswith(":") or len(header) > width:  # a label, as in "Data: y x"
            raise InputError(
                f"the header on line {header_line} has more names than the {width} columns; "
                "put names with spaces in quotes, or name the header's line with --header-line"
            )
    elif len(header) == width - 1 and any(cells[-1].strip() for cells in body):
        header.insert(0, "")  # R writes no name over its row names
    header = (header + [""] * width)[:width]
    return Layout(separator, header, bool(header_line), above, decimal_marks(c for row in body for c in row))


def _split(lines: list[str], separator: str) -> Rows:
    if separator == SPACES:
        lines, separator = [spaces_to_tabs(line) for line in lines], "\t"
    reader = csv.reader((line + "\n" for line in lines), delimiter=separator, skipinitialspace=True)
    rows = {}
    with suppress(csv.Error):  # a cell too long for this sample: what came before it will do
        for cells in reader:
            if "".join(cells).strip():
                rows[reader.line_num] = cells
    return rows


def _usual_width(rows: Rows) -> int:
    """The commonest among rows that hold a number; of equally common ones, the last, which is no title."""
    data = [cells for cells in rows.values() if any(map(is_number, cells))] or list(rows.values())
    return Counter(map(len, reversed(data))).most_common(1)[0][0] if data else 0


def _find_separator(lines: list[str], keys: set[str]) -> str:
    """The first separator that splits many lines into rows of one width that hold a number."""

    def usual_rows(separator: str) -> list[list[str]]:
        rows = _split(lines, separator)
        width = _usual_width(rows)
        return [cells for cells in rows.values() if len(cells) == width > 1 and any(map(is_number, cells))]

    def all_numbers(rows: list[list[str]]) -> int:
        return sum(not any(map(is_text, cells)) for cells in rows)

    if len(keys) == 1 and keys & {name_key(line.strip('" ')) for line in lines[:1]}:
        return ";"  # one column, whose commas and spaces are part of its numbers
    candidates = {separator: usual_rows(separator) for separator in ("\t", ";", "|", ",", SPACES)}
    most = max(map(len, candidates.values()))
    plausible = [separator for separator, rows in candidates.items() if 2 * len(rows) > most]
    if not plausible:
        return max("\t;|,", key=lambda separator: sum(separator in line for line in lines))
    # "1,5 2,5" splits at commas too, but only at spaces into numbers alone.
    return (
        SPACES
        if all_numbers(candidates[SPACES]) > 2 * all_numbers(candidates[plausible[0]]) + most / 2
        else plausible[0]
    )


def _find_header(rows: Rows, width: int, keys: set[str]) -> tuple[int, int]:
    """The header's line, or 0 if there is none, and the first line of data."""
    full = {line: cells for line, cells in rows.items() if len(cells) == width}
    later = list(full.values())[len(full) // 2 :]
    numeric = [
        index
        for index, column in enumerate(zip(*later))
        if sum(map(is_number, column)) > sum(map(is_text, column))
    ]

    def kinds(cells: list[str]) -> tuple[bool, bool]:
        """Whether the row has a number, and whether it has text, in the numeric columns."""
        held = [cells[index] for index in numeric if index < len(cells)]
        return any(map(is_number, held)), any(map(is_text, held))

    first_clean = next((line for line, cells in full.items() if kinds(cells) == (True, False)), max(rows))
    names = {key for key in keys if key not in MISSING and not (key.isdecimal() and int(key) <= width)}
    # The wanted names may stand in the first row that looks like data: columns are named for years, say.
    matches = {
        line: len(names & {name_key(cell.strip(' "')) for cell in cells})
        for line, cells in reversed(rows.items())
        if line <= first_clean and (len(cells) >= width - 1 and len(cells) >= min(width, 2))
    }
    if any(matches.values()):
        return max(matches, key=lambda line: (matches[line], sum(map(bool, rows[line])))), first_clean
    for line, cells in reversed(rows.items()):
        filled = sum(bool(cell.strip()) for cell in cells)
        if (
            line < first_clean
            and len(cells) >= width
            and 2 * filled > width
            and kinds(cells) == (False, True)
        ):
            return line, first_clean
    first_data = next((line for line, cells in full.items() if kinds(cells)[0]), 0)
    return (0, first_data) if first_data else (min(full), first_clean)
