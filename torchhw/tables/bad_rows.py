"""Lines that are not plain rows: each is mended, or skipped and reported, or makes us refuse the file."""

import re
from collections.abc import Mapping, Sequence
from functools import reduce

import numpy as np
import pyarrow as pa

from torchhw.errors import InputError, option
from torchhw.tables.arrow import is_null, is_string, mask, matches
from torchhw.tables.batch import RawRows
from torchhw.tables.cells import exactly, is_number, is_text
from torchhw.tables.column_types import FileSample
from torchhw.tables.header import Layout
from torchhw.tables.separator import SPACES, Record, name_key, numeric_columns, quoted

_NAME = re.compile(r"[^\W\d]").match  # starts with a letter, unlike "<0.5", "5 kg" and "#DIV/0!"
_HOLDS_NUMBER = r"^[^\pL]*\pN[^\pL]*(?:[eE][-+]?\d+\s*)?$"  # a loose test, which clears most rows quickly
_YEAR = r"(?:1[89]|2[01])\d\d"
_ROWS_AT_FIRST = 20
_JOINED = "a second table with this header starts here, and they were joined"


Misfits = dict[int, list[str]]  # the cells of each line that is not of the usual width


def _keys(cells: Sequence[str]) -> tuple[str, ...]:
    """A line's words, to compare it with the header."""
    return tuple(key for cell in cells if (key := name_key(cell.strip().lstrip("#%").strip('"'))))


class RowFormat:
    """What a file's rows should look like, judging by its first ones."""

    def __init__(
        self, layout: Layout, head: FileSample, subheaders: list[Record], rows: list[Record]
    ) -> None:
        """`subheaders` are lines such as units right under the header. `rows` are the first rows."""
        self.layout, self.head, self.width = layout, head, len(layout.names)
        self.separator, self.quotes = head.separator, head.options.quotes is not False
        self.delimiter = "\t" if self.separator == SPACES else self.separator
        numeric_at_first = numeric_columns(
            [row for row in rows[:_ROWS_AT_FIRST] if len(row.cells) == self.width]
        )
        self.numeric = [at for at in range(self.width) if head.kind(at) == "number" or at in numeric_at_first]
        self.label_columns = [index for index in head.label_columns if index < layout.usual_width]
        self.header_keys = _keys(layout.header.cells) if layout.header else ()
        self.subheaders = {_keys(record.cells) for record in subheaders}

    def mend(self, cells: list[str], line: int, raw: RawRows) -> list[str] | None:
        """Fit a line with too few or too many cells to the columns, or note it as broken in `raw`."""
        row, extra = cells[: self.width], " ".join(cells[self.width :]).strip()
        if not extra and not "".join(row).strip():
            return None
        row += [""] * (self.width - len(row))
        is_moved = any(map(is_number, cells[self.width :])) and not extra.startswith("#")
        may_be_last_word = bool(extra[:1].isalnum() and not is_number(row[-1]))
        if len(cells) >= self.layout.least_width and not (is_moved or may_be_last_word) and self._fits(row):
            if extra:
                raw.notes[line] = f"{quoted(extra)} after the last column is ignored"
            return row
        count = "1 cell" if len(cells) == 1 else f"{len(cells)} cells"
        raw.broken[line] = f"it has {count}, not {self.width}"
        return None

    def _fits(self, row: list[str]) -> bool:
        """Whether numbers and words stand in the columns that have them, so that no cell has moved."""
        for index, cell in enumerate(row):
            is_stray_number = is_number(cell) and index < self.layout.usual_width
            is_foreign = is_text(cell) if self.head.kind(index) == "number" else is_stray_number
            if is_foreign and not self.head.is_missing(cell):
                return False
        return any(map(is_number, row)) or not self.numeric

    def header_rows(self, columns: Mapping[int, pa.Array]) -> np.ndarray:
        """The rows whose label is their column's name. They repeat the header, even if it has numbers."""
        for index in self.label_columns:
            if (name := self.layout.names[index]) and is_string(columns[index]):
                return np.flatnonzero(matches(columns[index], exactly([name])))
        return np.empty(0, np.int64)

    def find_rows(
        self, columns: list[pa.Array], lines: np.ndarray, misfits: Misfits, raw: RawRows, ends_file: bool
    ) -> np.ndarray:
        """Mark the rows to keep. Only a line without data can be a header, so only those are examined."""
        is_row, is_data = self._rows_and_data(columns)
        is_data[self._rows_of_years(columns, is_data)] = False

        def cells_of(row: int) -> list[str]:
            return misfits.get(int(lines[row])) or [cells[row].as_py() or "" for cells in columns]

        without_data = {int(lines[row]): cells_of(row) for row in np.flatnonzero(is_row & ~is_data).tolist()}
        without_data |= {line: misfits[line] for line in raw.broken}
        data_rows, data_lines = np.flatnonzero(is_data), lines[is_data]
        for line, cells in sorted(without_data.items()):
            below = int(np.searchsorted(data_lines, line))  # the place of the next row with data
            if self.header_keys and _keys(cells) == self.header_keys:
                raw.broken[line] = "it repeats the header"
                raw.notes[line] = f"{_JOINED}; {_how_to_pick(line)}"
            elif below < len(data_lines) or not ends_file:  # a header with no rows under it does no harm
                next_row = cells_of(data_rows[below]) if line + 1 in data_lines[below : below + 1] else []
                follows_gap = not below or data_lines[below - 1] < line - 1
                if self._is_other_header(cells, next_row, follows_gap):
                    raise InputError(
                        f"line {line} looks like the header of another table, whose columns may differ; "
                        f"{_how_to_pick(line)}. If it is a row without values, name its words with "
                        + option("missing")
                    )
        is_row[np.isin(lines, list(raw.broken))] = False
        return is_row

    def _rows_and_data(self, columns: list[pa.Array]) -> tuple[np.ndarray, np.ndarray]:
        """Which rows are not blank, and which of those plainly hold data."""
        import pyarrow.compute as pc

        blanks = (is_null(cells) | mask(pc.utf8_is_space(cells)) for cells in columns)
        is_row = ~reduce(np.logical_and, blanks)
        is_data = np.zeros(len(is_row), bool) if self.numeric else is_row.copy()
        for index in self.numeric:
            is_data |= matches(columns[index], _HOLDS_NUMBER)
            if (is_data == is_row).all():
                break
        is_data[self.header_rows(dict(enumerate(columns)))] = False
        return is_row, is_data

    def _rows_of_years(self, columns: list[pa.Array], is_data: np.ndarray) -> list[int]:
        """The rows after a gap whose numbers are consecutive years, as in another table's header."""
        first_row = [cell for at in self.numeric for cell in self.head.samples[at][:1]]
        if len(self.numeric) < 2 or _are_run_of_years(first_row):
            return []
        starts_with_year = matches(columns[self.numeric[0]], rf"^\s*{_YEAR}\s*$")
        rows = (np.flatnonzero(starts_with_year[1:] & ~is_data[:-1]) + 1).tolist()
        return [
            row for row in rows if _are_run_of_years([columns[at][row].as_py() or "" for at in self.numeric])
        ]

    def _is_other_header(self, cells: list[str], next_row: list[str], follows_gap: bool) -> bool:
        """Whether a line without data starts a new table. `next_row` is the data right under it, if any."""
        words = _keys(cells)
        known = len(set(words) & set(self.header_keys))  # how many of its words the first header has too
        is_comment = cells[0].lstrip().startswith("#") and not known
        if words in self.subheaders or len(set(words)) < 2 or is_comment:
            return False
        if len(cells) != self.width:  # A line of another width is usually prose, such as a footnote.
            has_only_names = len(self._names(cells)) == len(words)
            fits_next_row = len(words) in (len(next_row), len(_keys(next_row)))
            resembles_header = len(words) >= len(self.header_keys) and 2 * known > len(words)
            return (has_only_names and fits_next_row) or resembles_header
        # Otherwise, judge it by what it has in the columns of numbers. One word there may just mark a gap.
        held = [cells[index].strip() for index in self.numeric]
        names = self._names(held)
        if len(names) > 1 or _are_run_of_years(held):
            return True
        are_years = len(set(held)) == len(held) > 1 and all(re.fullmatch(_YEAR, cell) for cell in held)
        opens_section = len(names) == len(held) and follows_gap and bool(next_row)
        return opens_section or bool(known and (names or are_years))

    def _names(self, cells: list[str]) -> set[str]:
        words = (cell.strip().lower() for cell in cells)
        return {word for word in words if _NAME(word) and is_text(word) and not self.head.is_missing(word)}

    def check_multiline_row(self, lines: list[str], line: int) -> None:
        """Refuse a quoted cell whose lines look like rows, unless the user asked for quotes."""
        split = (text.split(self.delimiter) for text in lines)
        rows = [cells for cells in split if len(cells) >= self.layout.usual_width]
        with_numbers = [row for row in rows if any(is_number(cell.strip('"')) for cell in row)]
        if len(with_numbers) > 1 and self.head.options.quotes is None:
            raise InputError(
                f"a quote on line {line} takes in the rows down to line {line + len(lines) - 1}; "
                f"{_cure_for_quotes()}, or {option('quotes', True)} if that is one cell"
            )

    def unclosed_quote(self, line: int, where: str = "on") -> InputError:
        return InputError(f"a quote {where} line {line} is never closed; {_cure_for_quotes()}")


def _are_run_of_years(cells: list[str]) -> bool:
    """Whether the cells are two or more consecutive years."""
    years = [int(cell) for cell in cells if re.fullmatch(_YEAR, cell.strip())]
    return len(years) > 1 and years == list(range(years[0], years[0] + len(cells)))


def _how_to_pick(line: int) -> str:
    above, below = option("lines", (1, line - 1)), option("lines", (line, None))
    return f"{above} reads what is above, and {below} what is below"


def _cure_for_quotes() -> str:
    return f"give {option('quotes', False)} if quotes are ordinary characters in this file"
