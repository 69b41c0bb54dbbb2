"""What to make of a line that is not a plain row: mend it, skip it, or refuse the file."""

import re
from collections.abc import Mapping, Sequence
from functools import reduce

import numpy as np
import pyarrow as pa

from torchhw.errors import InputError
from torchhw.tables.arrays import is_null, is_string, mask
from torchhw.tables.head import Head
from torchhw.tables.numbers import is_number, is_text
from torchhw.tables.records import SPACES, name_key
from torchhw.tables.source import Piece
from torchhw.tables.text.blocks import Block
from torchhw.tables.tie_names import Layout
from torchhw.tables.totals import label_columns

_NAME = re.compile(r"[^\W\d]").match  # starts with a letter, unlike "<0.5", "5 kg" and "#DIV/0!"
_HOLDS_NUMBER = r"^[^\pL]*\pN[^\pL]*(?:[eE][-+]?\d+\s*)?$"  # loosely, to pass over most rows at once
_YEAR = re.compile(r"(?:1[89]|2[01])\d\d").fullmatch
_MOST_QUOTED_CHARACTERS = 40
_CURE_FOR_QUOTES = "give --no-quotes if quotes are ordinary characters in this file"


def _keys(cells: Sequence[str]) -> tuple[str, ...]:
    """A line's words, to compare it with the header."""
    return tuple(key for cell in cells if (key := name_key(cell.strip().lstrip("#%").strip('"'))))


class RowShape:
    """What a file's rows look like, going by its head."""

    def __init__(self, layout: Layout, head: Head, subheaders: list[list[str]]) -> None:
        self.layout, self.head, self.width = layout, head, len(layout.names)
        self.separator, self.quotes = head.separator, head.options.quotes is not False
        self.delimiter = "\t" if self.separator == SPACES else self.separator
        self.numeric = [index for index in range(self.width) if head.kind(index) == "number"]
        self.label_columns = [index for index in label_columns(head) if index < layout.usual_width]
        self.header_keys = _keys(layout.header.cells) if layout.header else ()
        self.subheaders = set(map(_keys, subheaders))  # such as a row of units

    def mend(self, cells: list[str], line: int, piece: Piece) -> list[str] | None:
        """The row that a line of another width holds. If it holds none and is not blank, it is broken."""
        row, extra = cells[: self.width], " ".join(cells[self.width :]).strip()
        if not extra and not "".join(row).strip():
            return None
        row += [""] * (self.width - len(row))
        is_moved = any(map(is_number, cells[self.width :])) and not extra.startswith("#")
        may_be_last_word = bool(extra[:1].isalnum() and not is_number(row[-1]))
        if len(cells) >= self.layout.least_width and not (is_moved or may_be_last_word) and self._fits(row):
            if extra:
                piece.notes[line] = f"{extra[:_MOST_QUOTED_CHARACTERS]!r} after the last column is ignored"
            return row
        count = "1 cell" if len(cells) == 1 else f"{len(cells)} cells"
        piece.broken[line] = f"it has {count}, not {self.width}"
        return None

    def _fits(self, row: list[str]) -> bool:
        """Whether numbers and words stand in the columns that have them, so that no cell has moved."""
        for index, cell in enumerate(row):
            kind = self.head.kind(index)
            is_foreign = (
                is_text(cell) if kind == "number" else is_number(cell) and index < self.layout.usual_width
            )
            if is_foreign and not self.head.is_missing(cell):
                return False
        return any(map(is_number, row)) or not self.numeric

    def header_rows(self, columns: Mapping[int, pa.Array]) -> np.ndarray:
        """The rows with a column's own name for a label. They tell headers of numbers from rows."""
        for index in self.label_columns:
            if (name := self.layout.names[index]) and is_string(columns[index]):
                import pyarrow.compute as pc

                literal = "".join(rf"\x{{{ord(character):x}}}" for character in name)
                return np.flatnonzero(mask(pc.match_substring_regex(columns[index], rf"^\s*{literal}\s*$")))
        return np.empty(0, np.int64)

    def sort_out(
        self,
        columns: list[pa.Array],
        lines: np.ndarray,
        others: dict[int, list[str]],
        piece: Piece,
        block: Block,
    ) -> np.ndarray:
        """Which rows are not blank, and no header. `others` are the cells of the lines of other widths."""
        import pyarrow.compute as pc

        is_row = ~reduce(
            np.logical_and, (is_null(cells) | mask(pc.utf8_is_space(cells)) for cells in columns)
        )
        is_data = np.zeros(len(lines), bool) if self.numeric else is_row.copy()
        for index in self.numeric:
            is_data |= mask(pc.match_substring_regex(columns[index], _HOLDS_NUMBER))
            if (is_data == is_row).all():
                break
        is_data[self.header_rows(dict(enumerate(columns)))] = False
        rows = np.flatnonzero(is_row & ~is_data)
        odd = {int(lines[row]): [cells[row].as_py() or "" for cells in columns] for row in rows.tolist()}
        data_lines = lines[is_data]
        for line, cells in sorted((odd | others).items()):
            if self.header_keys and _keys(cells) == self.header_keys:
                piece.broken[line] = "it repeats the header"
                piece.notes[line] = (
                    "a second table with the same header starts here, and the two were joined; "
                    f"{_how_to_pick(line)}"
                )
                continue
            following = data_lines[np.searchsorted(data_lines, line) :][:1]
            if self._is_other_header(cells, line in odd) and (following.size or not block.is_last):
                raise InputError(
                    f"line {line} looks like the header of another table, whose columns may differ; "
                    f"{_how_to_pick(line)}. If it is a row without values, name its words with --missing"
                )
        is_row[rows[np.isin(lines[rows], list(piece.broken))]] = False
        return np.asarray(is_row)

    def _is_other_header(self, cells: list[str], has_full_width: bool) -> bool:
        keys = _keys(cells)
        if keys in self.subheaders or len(set(keys)) < 2:
            return False
        shared = len(set(keys) & set(self.header_keys))
        if not has_full_width:  # prose, unless it is mostly the header's names
            return 2 * shared > len(keys) and len(keys) >= len(self.header_keys)
        if cells[0].lstrip().startswith("#") and not shared:
            return False
        held = [cells[index].strip() for index in self.numeric]
        names = {
            cell.lower() for cell in held if _NAME(cell) and is_text(cell) and not self.head.is_missing(cell)
        }
        are_years = len(set(held)) == len(held) > 1 and all(map(_YEAR, held))
        return len(names) > 1 or bool(shared and (names or are_years))

    def check_tall_row(self, lines: list[str], line: int) -> None:
        """Refuse a quoted cell whose lines are rows themselves, unless the user vouched for quotes."""
        rows = [
            cells for text in lines if len(cells := text.split(self.delimiter)) >= self.layout.usual_width
        ]
        with_numbers = [row for row in rows if any(is_number(cell.strip('"')) for cell in row)]
        if len(with_numbers) > 1 and self.head.options.quotes is None:
            raise InputError(
                f"a quote on line {line} takes in the rows down to line {line + len(lines) - 1}; "
                f"{_CURE_FOR_QUOTES}, or --quotes if that is one cell"
            )

    def unclosed_quote(self, line: int, where: str = "on") -> InputError:
        return InputError(f"a quote {where} line {line} is never closed; {_CURE_FOR_QUOTES}")


def _how_to_pick(line: int) -> str:
    return f"--lines 1-{line - 1} reads what is above, and --lines {line}- what is below"
