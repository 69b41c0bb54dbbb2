"""Reading a table as people save it: delimited or aligned text, or Parquet."""

from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa

from torchhw.errors import InputError, require_choice, require_count
from torchhw.storage.files import PathLike, read_text
from torchhw.tables.find_header import find_layout, name_key
from torchhw.tables.numbers import NumberStyle, is_number, is_text, parse_numbers, to_numpy
from torchhw.tables.split_rows import read_rows

MAX_COLUMNS = 20_000


@dataclass(frozen=True, eq=False)
class Table:
    names: list[str]  # as spelled, trimmed; column1, column2, … where the file has none
    columns: list[pa.ChunkedArray]
    lines: np.ndarray  # each row's line in the file, from 1; in Parquet, its number
    broken: dict[int, str] = field(default_factory=dict)  # lines that are not rows, and why
    unnamed: frozenset[int] = frozenset()  # columns whose cell in the header is empty
    style: NumberStyle = field(default_factory=NumberStyle)
    encoding: str = "utf_8"

    def find(self, name: str, by_position: bool = True) -> int:
        """The column with this name, in any letter case or spacing, or with this number from 1."""
        for key in (str.strip, name_key):
            found = [index for index, own in enumerate(self.names) if key(own) == key(name)]
            if len(found) > 1:
                places = " and ".join(str(index + 1) for index in found)
                raise InputError(f"columns {places} are both called {name!r}; rename one, or give its number")
            if found:
                return found[0]
        if by_position and name.strip().isdecimal() and 1 <= int(name) <= len(self.names):
            return int(name) - 1
        listed = ", ".join(map(repr, self.names[:50])) + ", …" * (len(self.names) > 50)
        raise InputError(f"there is no column {name!r}; the columns are {listed}")

    def numbers(self, index: int) -> np.ndarray:
        """A column as float64, with NaN where a cell is not a number."""
        cells = self.columns[index]
        if pa.types.is_string(cells.type):
            return parse_numbers(cells, self.style, self.names[index], self.lines)
        kinds = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal)
        return to_numpy(cells) if any(kind(cells.type) for kind in kinds) else np.full(len(cells), np.nan)

    def is_numeric(self, index: int) -> bool:
        """Whether numbers outnumber words, in a sample of the cells that are filled."""
        cells = self.columns[index].drop_null()
        sample = [
            str(cell) for cell in cells.take(np.arange(0, len(cells), len(cells) // 500 + 1)).to_pylist()
        ]
        numbers, words = sum(map(is_number, sample)), sum(map(is_text, sample))
        return numbers >= words if numbers or words else bool(np.isfinite(self.numbers(index)).any())

    def cell(self, index: int, row: int) -> str:
        value = self.columns[index][row].as_py()
        return "" if value is None else str(value).strip()


def read_table(
    path: PathLike,
    wanted: Collection[str] = (),
    *,
    encoding: str | None = None,
    separator: str | None = None,
    decimal: str | None = None,
    header_line: int | None = None,
) -> Table:
    """Read a table. What is not given is found from the file; `wanted` column names help find the header.

    `separator=" "` is any run of spaces and tabs, and `header_line=0` says that there is no header.
    """
    if decimal is not None:
        require_choice("decimal", decimal, (".", ","))
    if separator is not None and not (
        len(separator) == 1 and separator.isascii() and separator not in '"\r\n'
    ):
        raise InputError(f"the separator must be one ASCII character; got {separator!r}")
    if header_line is not None:
        require_count("header_line", header_line, 0)
    if Path(path).is_file():
        with Path(path).open("rb") as file:
            signature = file.read(4)
        if signature == b"PAR1":
            return _read_parquet(path, decimal)
        if signature in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
            raise InputError(f"{path} is a workbook or an archive; save the sheet as CSV or Parquet")
    text, encoding = read_text(path, encoding)
    text = text.rstrip("\x1a")  # DOS's end-of-file mark
    layout = find_layout(text, wanted, separator, header_line)
    if len(layout.header) > MAX_COLUMNS:
        raise InputError(f"{path} has {len(layout.header):,} columns; the limit is {MAX_COLUMNS:,}")
    text = "".join(text.split("\n", layout.lines_above)[layout.lines_above :])
    if not text or text.isspace():
        raise InputError(f"{path} has no rows under its header")
    columns, lines, broken = read_rows(text, layout.separator, len(layout.header), layout.lines_above + 1)
    names = [name or f"column{index + 1}" for index, name in enumerate(layout.header)]
    unnamed = frozenset(index for index, name in enumerate(layout.header) if layout.has_header and not name)
    style = NumberStyle(decimal, layout.decimal_marks, layout.separator)
    return Table(names, columns, lines, broken, unnamed, style, encoding)


def _read_parquet(path: PathLike, decimal: str | None) -> Table:
    from pyarrow import parquet

    try:
        table = parquet.ParquetFile(path).read()
    except pa.ArrowException as error:
        raise InputError(f"{path} is a damaged Parquet file: {error}") from error
    texts = (pa.types.is_large_string, pa.types.is_string_view, pa.types.is_dictionary)
    columns = [c.cast(pa.string()) if any(kind(c.type) for kind in texts) else c for c in table.columns]
    names = [name.strip() for name in table.column_names]
    indexes = frozenset(index for index, name in enumerate(names) if name.startswith("__index_level_"))
    return Table(names, columns, np.arange(1, len(table) + 1), unnamed=indexes, style=NumberStyle(decimal))
