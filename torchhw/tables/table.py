"""Reading a table as people save it: delimited or aligned text, or Parquet."""

import reprlib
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
_MOST_LISTED_NAMES = 50  # in an error
_SAMPLED_CELLS = 500

# The first four bytes of files that are not text.
_PARQUET = b"PAR1"
_ZIP = b"PK\x03\x04"  # which .xlsx and .ods are
_OLD_EXCEL = b"\xd0\xcf\x11\xe0"


@dataclass(frozen=True, eq=False)
class Table:
    """A table's cells, as `read_table` found them. Text becomes numbers only when a column is asked for.

    Attributes:
        names: The columns' names as spelled, trimmed. Where the file has none: column1, column2, …
        columns: The cells, as one pyarrow array for each column.
        lines: Each row's line in the file, from 1. In Parquet, the row's number.
        broken: Each line that is neither blank nor a row, and why.
        unnamed: The columns whose cell in the header is empty, as an index's often is.
        style: What is known of the decimal mark.
        encoding: The name of the encoding that the text was read in.

    Example:
        >>> from pathlib import Path
        >>> from torchhw.regression import read_table
        >>> _ = Path("prices.csv").write_text("Item,Unit Price\\ntea,$2.50\\ncake,NA\\n")
        >>> table = read_table("prices.csv")
        >>> table.numbers(table.find("unit price")), table.lines
        (array([2.5, nan]), array([2, 3]))
    """

    names: list[str]
    columns: list[pa.ChunkedArray]
    lines: np.ndarray
    broken: dict[int, str] = field(default_factory=dict)
    unnamed: frozenset[int] = frozenset()
    style: NumberStyle = field(default_factory=NumberStyle)
    encoding: str = "utf_8"

    def __repr__(self) -> str:
        return f"<Table of {len(self.lines):,} rows, {len(self.names):,} columns: {reprlib.repr(self.names)}>"

    def find(self, name: str, by_position: bool = True) -> int:
        """Look up a column.

        Args:
            name: Its name. The exact spelling is tried first, and then any letter case and spacing.
            by_position: Whether a number from 1, such as "2", may name a column too.

        Returns:
            The column's index, from 0.

        Raises:
            InputError: If no column has the name, or several do.
        """
        for key in (str.strip, name_key):
            found = [index for index, own in enumerate(self.names) if key(own) == key(name)]
            if len(found) > 1:
                places = " and ".join(str(index + 1) for index in found)
                raise InputError(f"columns {places} are both called {name!r}; rename one, or give its number")
            if found:
                return found[0]
        if by_position and name.strip().isdecimal() and 1 <= int(name) <= len(self.names):
            return int(name) - 1
        listed = ", ".join(map(repr, self.names[:_MOST_LISTED_NAMES]))
        if len(self.names) > _MOST_LISTED_NAMES:
            listed += ", …"
        raise InputError(f"there is no column {name!r}; the columns are {listed}")

    def numbers(self, index: int) -> np.ndarray:
        """Read a column as numbers, with their separators, currency signs and percentages.

        Args:
            index: The column, from 0.

        Returns:
            A float64 for each row, which is NaN where the cell is not a number.

        Raises:
            InputError: If the column mixes decimal marks, or nothing shows which one it has.
        """
        cells = self.columns[index]
        if pa.types.is_string(cells.type):
            return parse_numbers(cells, self.style, self.names[index], self.lines)
        kinds = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal)
        return to_numpy(cells) if any(kind(cells.type) for kind in kinds) else np.full(len(cells), np.nan)

    def is_numeric(self, index: int) -> bool:
        """Whether a column has at least as many numbers as words, in a sample of its filled cells.

        Args:
            index: The column, from 0.
        """
        cells = self.columns[index].drop_null()
        sampled_rows = np.arange(0, len(cells), len(cells) // _SAMPLED_CELLS + 1)
        sample = [str(cell) for cell in cells.take(sampled_rows).to_pylist()]
        numbers, words = sum(map(is_number, sample)), sum(map(is_text, sample))
        return numbers >= words if numbers or words else bool(np.isfinite(self.numbers(index)).any())

    def cell(self, index: int, row: int) -> str:
        """One cell's text, trimmed. A missing cell is "".

        Args:
            index: The column, from 0.
            row: The row, from 0.
        """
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
    """Read delimited or aligned text, or Parquet. What is not given is found from the file.

    Args:
        path: The file.
        wanted: Names that the header should hold. They help to find it, and all columns are still read.
        encoding: The text's encoding, by any name that Python knows.
        separator: One ASCII character. " " is any run of spaces and tabs.
        decimal: The decimal mark, "." or ",".
        header_line: The header's line, from 1, or 0 if there is no header.

    Returns:
        A `Table`, for `fit_table` and `predict_table`.

    Raises:
        InputError: If the file is not a table, or has no rows. The message says what to do.

    Example:
        >>> from pathlib import Path
        >>> from torchhw.regression import read_table
        >>> _ = Path("braking.csv").write_text("Braking test\\nSpeed;Distance\\n20;8,5\\n40;21,5\\n")
        >>> table = read_table("braking.csv")
        >>> table.names, table.numbers(1)
        (['Speed', 'Distance'], array([ 8.5, 21.5]))
    """
    _check_options(separator, decimal, header_line)
    signature = _signature(path)
    if signature == _PARQUET:
        return _read_parquet(path, decimal)
    if signature in (_ZIP, _OLD_EXCEL):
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


def _check_options(separator: str | None, decimal: str | None, header_line: int | None) -> None:
    if decimal is not None:
        require_choice("decimal", decimal, (".", ","))
    if separator is not None:
        can_separate = len(separator) == 1 and separator.isascii() and separator not in '"\r\n'
        if not can_separate:
            raise InputError(f"the separator must be one ASCII character; got {separator!r}")
    if header_line is not None:
        require_count("header_line", header_line, 0)


def _signature(path: PathLike) -> bytes:
    """A file's first four bytes. A pipe gives none, since it can be read only once."""
    if not Path(path).is_file():
        return b""
    with Path(path).open("rb") as file:
        return file.read(4)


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
