"""`read_table` and `Table`.

Opening a table reads only the start of its first file, called the head. The header, the kinds of column and
the decimal marks are found there. The rows are read later, in batches, as often as they are asked for.
"""

import os
import reprlib
import shutil
import tempfile
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from torchhw.errors import InputError, option, require_count
from torchhw.runtime.threads import in_order_on_threads
from torchhw.storage.files import PathLike, in_temporary_folder
from torchhw.storage.reading import is_standard_input, name_of, open_bytes
from torchhw.tables.batch import EVERYTHING, Conversion, RawRows, Selection, Share, TableBatch
from torchhw.tables.column_types import Kind, kind_of
from torchhw.tables.options import ReadOptions
from torchhw.tables.parquet_and_excel import SHEET_SEPARATOR, ColumnsInMemory, ParquetFile, write_sheet
from torchhw.tables.separator import name_key
from torchhw.tables.text_file import TextFile
from torchhw.tables.totals import closing_total

# A source has a `name`, an `encoding` and a `head`. Its `raw_rows` yields, in order, a function for each run
# of rows. Calling that function parses them, which may happen on any thread.
Source = TextFile | ParquetFile | ColumnsInMemory

_MOST_LISTED_NAMES = 50  # an error lists at most this many names of columns
_USUAL_ENCODINGS = "the usual ones are mac_roman, cp1250, cp1251, gbk, big5, cp932 and cp949"
_INDEX_OF_PANDAS = "__index_level_"
_PARQUET = b"PAR1"
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # .xlsx and .ods, which are zip files, and .xls
_TEXT_OPTIONS = ("encoding", "separator", "quotes")
_LAYOUT_OPTIONS = ("header_line", "lines", "row_names")
_UNLIKE_A_TOTAL = "it is labelled as a total but does not add up, so it is used; {} can leave it out"


def read_table(
    path: PathLike | Sequence[PathLike] | Any,
    wanted: Collection[str] = (),
    *,
    encoding: str | None = None,
    separator: str | None = None,
    decimal: str | None = None,
    header_line: int | None = None,
    lines: tuple[int, int | None] | None = None,
    row_names: bool | None = None,
    quotes: bool | None = None,
    missing: Collection[str | float] = (),
    dates: str | None = None,
    sheet: str | int | None = None,
    skip: Collection[str] = (),
    literal: Collection[str | float] = (),
) -> "Table":
    """Open delimited or aligned text, a workbook or Parquet. What is not given is found from its first rows.

    Args:
        path: The file, compressed or not, or "-" for standard input. Or several with the same columns.
            Or a pandas or polars frame, whose lines are its rows' positions from 0.
        wanted: Names that the header should hold. They help to find it, and any column can still be read.
        encoding: The text's encoding, by any name that Python knows.
        separator: One ASCII character. " " is any run of spaces and tabs.
        decimal: The decimal mark, "." or ",".
        header_line: The header's line, from 1, or 0 if there is no header.
        lines: The first and the last line to read, from 1. A last of None is the file's end.
        row_names: For a header that is shorter than the rows: whether the first column is the unnamed one.
        quotes: False if `"` is an ordinary character, and True if a quoted cell may hold whole rows.
        missing: Codes that stand for a missing value, such as -999.
        dates: The order in dates such as 01/02/2024: "dmy", "mdy" or "ymd".
        sheet: A workbook's sheet: its name, or its number from 1.
        skip: Labels of rows to leave out, such as "Subtotal".
        literal: Cells that are data, whatever they look like: a firm "Total", a region "NA", a real -999.

    Returns:
        A `Table`, for `fit_table` and `predict_table`. The files must stay as they are while it is in use.

    Raises:
        InputError: If the file is not a table, has no rows, or can be read in two ways. It says what to do.

    Example:
        >>> from pathlib import Path
        >>> from torchhw.regression import read_table
        >>> _ = Path("braking.csv").write_text("Braking test\\nSpeed;Distance\\n20;8,5\\n40;21,5\\n")
        >>> table = read_table("braking.csv")
        >>> table.names, table.numbers(1)
        (['Speed', 'Distance'], array([ 8.5, 21.5]))
    """
    options = ReadOptions(
        wanted=tuple(wanted),
        encoding=encoding,
        separator=separator,
        decimal=decimal,
        header_line=header_line,
        lines=lines,
        row_names=row_names,
        quotes=quotes,
        missing=_as_cells(missing),
        skip=_as_cells(skip),
        literal=_as_cells(literal),
        dates=dates,
        sheet=None if sheet is None else str(sheet),
    )
    table = Table.__new__(Table)
    if hasattr(path, "columns"):
        options.refuse((*_TEXT_OPTIONS, *_LAYOUT_OPTIONS, "sheet"), "a data frame")
        table._begin_with(ColumnsInMemory.of_frame(path, options), [])
        return table
    paths = [path] if isinstance(path, str | os.PathLike) else list(path)
    if not paths or sum(map(is_standard_input, paths)) > 1:
        raise InputError("give one file or more, and standard input at most once")
    files = [_TableFile(each, options) for each in paths]
    with _naming(files[0].name, len(files)):  # the others are opened when they are read, so there can be many
        table._begin_with(files[0].open(), files)
    return table


def as_table(given: Any) -> "Table":
    if not (isinstance(given, Table) or (hasattr(given, "columns") and hasattr(given, "dtypes"))):
        raise InputError(
            f"the table must be a data frame, or come from read_table; got {type(given).__name__}"
        )
    return given if isinstance(given, Table) else read_table(given)


def _as_cells(given: Collection[str | float]) -> tuple[str, ...]:
    return tuple(str(each).strip() for each in ([given] if isinstance(given, str) else given))


class Table:
    """A table, as `read_table` opened it. Its rows stay in the file until they are asked for.

    `batches` reads a table of any size. `numbers`, `columns`, `lines` and `broken` hold all its rows.

    Args:
        names: For a table in memory, the columns' names.
        columns: Its cells, as one pyarrow array for each column.
        lines: A number for each of its rows.

    Attributes:
        names: The columns' names as spelled, trimmed. Where the file has none: column1, column2, …
        files: The names of its files.
        head: The first file's first rows, and what they show.
        has_header: Whether the names came from the file.
        unnamed: The columns whose cell in the header is empty, as an index's often is.
        lines_above: The lines above the table, such as a title's. In several files, those of the first.

    Example:
        >>> from pathlib import Path
        >>> from torchhw.regression import read_table
        >>> _ = Path("prices.csv").write_text("Item,Unit Price\\ntea,$2.50\\ncake,NA\\n")
        >>> table = read_table("prices.csv")
        >>> table.numbers(table.find("unit price")), table.lines
        (array([2.5, nan]), array([2, 3]))
    """

    def __init__(self, names: list[str], columns: Sequence[pa.ChunkedArray], lines: np.ndarray) -> None:
        self._begin_with(ColumnsInMemory("the table", names, columns, lines, ReadOptions()), [])

    def _begin_with(self, first: Source, files: list["_TableFile"]) -> None:
        self._first, self._files, self.files = first, files, [file.name for file in files] or [first.name]
        self.head = head = first.head
        self.is_file = bool(files)
        self.names, self.has_header, self.lines_above = head.names, head.has_header, head.lines_above
        is_unnamed = (not name or name.startswith(_INDEX_OF_PANDAS) for name in head.header)
        self.unnamed = frozenset(index for index, flag in enumerate(is_unnamed) if flag and head.has_header)

    def __repr__(self) -> str:
        return f"<Table of {len(self.names):,} columns: {reprlib.repr(self.names)}>"

    @property
    def encoding(self) -> str:
        """The name of the encoding of the first file's text. It is final once the rows have been read."""
        return self._first.encoding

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
                cure = "rename one, or give its number" if by_position else "rename one"
                raise InputError(f"columns {places} are both called {name!r}; {cure}")
            if found:
                return found[0]
        if by_position and name.strip().isdecimal() and 1 <= int(name) <= len(self.names):
            return int(name) - 1
        listed = ", ".join(map(repr, self.names[:_MOST_LISTED_NAMES]))
        if len(self.names) > _MOST_LISTED_NAMES:
            listed += ", …"
        if self.encoding == "cp1252" and not listed.isascii():  # text in another encoding often passes for it
            listed += f". If these are garbled, name the file's encoding with {option('encoding')}: "
            listed += _USUAL_ENCODINGS
        if not self.has_header:
            listed += f". No header was found; {option('header_line')} names its line"
        raise InputError(f"there is no column {name!r}; the columns are {listed}")

    def kind(self, index: int) -> Kind:
        """What most of a column's first cells are: "number", "boolean", "date", "text" or "empty".

        A named column that starts empty is read on, to its first filled cells.

        Args:
            index: The column, from 0.
        """
        kind = self.head.kind(index)
        return self._kinds_further_down.get(index, kind) if kind == "empty" else kind

    @cached_property
    def _kinds_further_down(self) -> dict[int, Kind]:
        head, kinds = self.head, dict[int, Kind]()
        empty = {index for index in range(len(self.names)) if head.kind(index) == "empty"} - self.unnamed
        for batch in self.batches(levels=sorted(empty)) if empty else ():
            for index in empty - kinds.keys():
                if (kind := kind_of(batch.levels[index].names)) != "empty":
                    kinds[index] = kind
            if len(kinds) == len(empty):
                break
        return kinds

    def batches(
        self,
        numbers: Sequence[int] = (),
        levels: Sequence[int] = (),
        dates: Sequence[int] = (),
        texts: Sequence[int] = (),
        share: Share = EVERYTHING,
        skip_totals: bool = False,
    ) -> Iterator[TableBatch]:
        """Read the rows from the start, a few megabytes at a time. Columns are given by index, from 0.

        Args:
            numbers: The columns to read as numbers.
            levels: Those to read as categories.
            dates: Those to read as days since 1970-01-01.
            texts: Those to give as they are written.
            share: A rank and the number of ranks. Each row is in exactly one rank's share.
            skip_totals: Whether to skip a last "Total" that adds up in `numbers`, and refuse other totals.

        Yields:
            A `TableBatch` of rows, in the order of the files and of their lines.

        Raises:
            InputError: If rows further down can be read in two ways, or contradict the first ones.

        Example:
            >>> from pathlib import Path
            >>> from torchhw.regression import read_table
            >>> _ = Path("sales.csv").write_text("on,shop,sold\\n1970-01-03,north,4\\n1970-01-04,south,NA\\n")
            >>> for batch in read_table("sales.csv").batches(numbers=[2], levels=[1], dates=[0]):
            ...     print(batch.dates[0], batch.levels[1].names, batch.numbers[2], batch.faults())
            [2. 3.] ['north', 'south'] [ 4. nan] {3: 'sold is missing or infinite'}
        """
        return self._batches(Selection(numbers, levels, dates, texts), share, skip_totals)

    def _batches(
        self,
        selection: Selection,
        share: Share = EVERYTHING,
        skip_totals: bool = False,
        decimal_evidence: Sequence[int] = (),
    ) -> Iterator[TableBatch]:
        rank, size = share
        require_count("the rank", rank, 0, size - 1)
        read = _without_totals if skip_totals else _read_batches
        units: dict[str, set[str]] = {}
        for file in self._files:
            file.require_unchanged()
        for count, name in enumerate(self.files):
            with _naming(name, len(self.files)):
                source = self._files[count].open() if count else self._first
                head, places = source.head, _places(self._first, source)
                conversion = Conversion(name, count, head, self.head, places, selection, decimal_evidence)
                turn = (rank - count) % size  # so that small files do not all fall to one rank
                yield from _in_one_unit(read(source, conversion, (turn, size)), units)

    def numbers(self, index: int) -> np.ndarray:
        """Read a column as numbers, with their separators, currency signs and percentages.

        Args:
            index: The column, from 0.

        Returns:
            A float64 for each row, which is NaN where the cell is not a number.

        Raises:
            InputError: If the column mixes decimal marks, or nothing shows which one it has.
        """
        decimal_evidence = []
        for name in self.head.options.wanted:
            with suppress(InputError):
                decimal_evidence.append(self.find(name))
        batches = self._batches(Selection(numbers=[index]), decimal_evidence=decimal_evidence)
        return np.concatenate([np.empty(0), *(batch.numbers[index] for batch in batches)])

    @cached_property
    def columns(self) -> list[pa.ChunkedArray]:
        """The cells, as one pyarrow array of text for each column."""
        indexes = range(len(self.names))
        texts = [batch.texts for batch in self.batches(texts=indexes)]
        return [pa.chunked_array([each[index] for each in texts], pa.string()) for index in indexes]

    @cached_property
    def lines(self) -> np.ndarray:
        """Each row's line in its file, from 1. In Parquet and in a workbook, the row's number."""
        return np.concatenate([np.empty(0, np.int64), *(batch.lines for batch in self.batches())])

    @cached_property
    def broken(self) -> dict[int, str]:
        """Each line under the header that is neither blank nor a row, and why."""
        return dict(sorted(entry for batch in self.batches() for entry in batch.broken.items()))


@contextmanager
def _naming(file: str, count: int) -> Iterator[None]:
    """Put the file's name in front of any refusal, if the table has several files."""
    try:
        yield
    except InputError as error:
        if count == 1 or str(error).startswith(file):
            raise
        raise InputError(f"{file}: {error}") from error


def _places(first: Source, other: Source) -> Sequence[int]:
    """For each column of the first file, its index in the `other` file."""
    ours, theirs = ([name_key(name) for name in source.head.names] for source in (first, other))
    if ours == theirs:
        return range(len(ours))
    if sorted(ours) == sorted(theirs) and len(set(ours)) == len(ours):
        return [theirs.index(key) for key in ours]
    lacking = [name for name, key in zip(first.head.names, ours) if key not in theirs]
    extra = [name for name, key in zip(other.head.names, theirs) if key not in ours]
    cause = (
        f"it lacks {lacking[0]!r}" if lacking else f"it also has {extra[0]!r}" if extra else "a name repeats"
    )
    raise InputError(f"{other.name} does not have the columns of {first.name}: {cause}")


class _TableFile:
    """A file that can be read many times. A pipe or a sheet is first copied to a temporary file."""

    def __init__(self, path: PathLike, options: ReadOptions) -> None:
        self.name, self.path, self.options = name_of(path), Path(path).absolute(), options
        if is_standard_input(path) or not self.path.is_file():
            self._copy(path)
        with open_bytes(self.path) as content, self.path.open("rb") as raw:
            signature = content.read(len(_PARQUET))
            is_compressed = raw.read(len(_PARQUET)) != signature
        if is_compressed and signature in (_PARQUET, *_WORKBOOKS):  # their readers need random access
            self._copy(self.path)
        self.is_parquet = signature == _PARQUET
        if self.is_parquet:
            options.refuse((*_TEXT_OPTIONS, *_LAYOUT_OPTIONS, "sheet"), f"{self.name}, which is Parquet")
        elif signature in _WORKBOOKS:
            options.refuse(_TEXT_OPTIONS, f"{self.name}, which is a workbook")
            workbook, self.path = self.path, self._temporary()
            with in_temporary_folder():
                write_sheet(workbook, self.name, options, self.path)
            self.options = replace(options, separator=SHEET_SEPARATOR, encoding="utf_8", quotes=True)
        else:
            options.refuse(("sheet",), f"{self.name}, which is text")
        self._first_state = self._state()

    def require_unchanged(self) -> None:
        """Refuse a file that has changed, since its header or its rows may now be different."""
        if self._state() != self._first_state:
            raise InputError(f"{self.name} has changed since it was opened; read it again")

    def _state(self) -> tuple[int, int]:
        status = self.path.stat()
        return status.st_size, status.st_mtime_ns

    def open(self) -> Source:
        return (ParquetFile if self.is_parquet else TextFile)(self.path, self.name, self.options)

    def _copy(self, path: PathLike) -> None:
        with open_bytes(path) as content, in_temporary_folder():
            self.path = self._temporary()
            with self.path.open("wb") as copy:
                shutil.copyfileobj(content, copy)

    def _temporary(self) -> Path:
        folder = tempfile.mkdtemp(prefix="torchhw-")
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        return Path(folder, "table")


def _read_batches(source: Source, conversion: Conversion, share: Share) -> Iterator[TableBatch]:
    def convert(make_rows: Callable[[], RawRows]) -> TableBatch:
        return TableBatch(make_rows(), conversion)

    return in_order_on_threads(convert, source.raw_rows(conversion.request, share))


def _in_one_unit(batches: Iterator[TableBatch], seen: dict[str, set[str]]) -> Iterator[TableBatch]:
    """Refuse a column that mixes currencies, or percentages with plain numbers. `seen` is updated."""
    for batch in batches:
        for (name, unit), row in sorted(batch.units.items(), key=itemgetter(1)):
            for other in seen.setdefault(name, set()) - {unit}:
                if (unit and other) or "%" in (unit, other):
                    raise InputError(
                        f"column {name!r} mixes units: line {batch.lines[row]} has {unit or 'none'}, and an "
                        f"earlier row has {other or 'none'}. Write all its numbers in one unit"
                    )
            seen[name].add(unit)
        yield batch


def _without_totals(source: Source, conversion: Conversion, share: Share) -> Iterator[TableBatch]:
    """Skip a closing total. The first label such as "Total" starts a second pass to check the sums."""
    checked = None
    for batch in _read_batches(source, conversion, share):
        if batch.labelled and conversion.selection.numbers:
            line, adds_up = checked = checked or closing_total(_read_batches(source, conversion, EVERYTHING))
            if adds_up:
                batch.drop(np.flatnonzero(batch.lines == line), "it sums up other rows")
            elif batch.is_usable[batch.lines == line].any():
                batch.notes[line] = _UNLIKE_A_TOTAL.format(option("skip"))
        yield batch
