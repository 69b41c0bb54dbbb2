"""Tables that are not text: Parquet files, data frames and other columns in memory, and workbooks.

Parquet and pyarrow keep their columns' types. A workbook's sheet is written out as CSV, with a line for each
row, so that its header and its odd rows are found by the same code as in a text file.
"""

import csv
import json
import re
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import date
from functools import partial
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import pyarrow as pa

from torchhw.errors import InputError, option
from torchhw.tables.arrow import as_text, frame_column, whole
from torchhw.tables.batch import ColumnRequest, RawRows, Share
from torchhw.tables.cells import UNCALCULATED
from torchhw.tables.column_types import FileSample, declared_kind
from torchhw.tables.options import ReadOptions
from torchhw.tables.separator import count_keys, name_key, wanted_keys

_HEAD_CELLS = 2**15
_BATCH_CELLS = 2**19
_FEWEST_ROWS = 64  # in a sample or a batch, however wide the table is
_READ_BYTES = 2**20  # a column is read in steps of this size, however large its row group is
SHEET_SEPARATOR = ","
_SEARCHED_ROWS = 400  # the wanted names are looked for in this many rows of each sheet
_ODS = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"


def _plain(cells: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Keep numbers, dates and booleans as they are, and convert any other type to text."""
    cells = whole(cells)
    cells = getattr(cells, "storage", cells)  # an extension type keeps its values there
    if pa.types.is_dictionary(cells.type):
        cells = cells.dictionary_decode()
    return cells if declared_kind(cells) else as_text(cells)


def _head_of(header: list[str], columns: Sequence[pa.Array], options: ReadOptions) -> FileSample:
    kinds = {index: kind for index, cells in enumerate(columns) if (kind := declared_kind(cells))}
    samples: list[Sequence[str]] = [[cell or "" for cell in as_text(cells).to_pylist()] for cells in columns]
    return FileSample(
        header, samples, options, kinds={at: kind for at, kind in kinds.items() if any(samples[at])}
    )


class ColumnsInMemory:
    """A table that a program has made."""

    encoding = "utf_8"

    def __init__(
        self, name: str, names: list[str], columns: Sequence[Any], lines: np.ndarray, options: ReadOptions
    ) -> None:
        self.name, self.columns, self.lines = name, list(map(_plain, columns)), lines
        first_rows = [cells[: _rows_in(_HEAD_CELLS, names)] for cells in self.columns]
        self.head = _head_of(names, first_rows, options)
        for index, cells in enumerate(columns):
            if frequency := getattr(cells.type, "freq", None):  # pandas' Periods
                self.head.kinds[index], self.head.periods[index] = "date", frequency
            elif pa.types.is_dictionary(cells.type):
                self.head.categories.add(index)

    @classmethod
    def of_frame(cls, frame: Any, options: ReadOptions) -> "ColumnsInMemory":
        """A pandas or polars frame. Its rows are numbered from 0, as its own methods number them."""
        if not len(frame):
            raise InputError("the data frame has no rows")
        columns = [_column_of(frame, index) for index in range(frame.shape[1])]
        names = [str(name).strip() for name in frame.columns]
        return cls(
            "the data frame (whose lines count from 0)", names, columns, np.arange(len(frame)), options
        )

    def raw_rows(self, request: ColumnRequest, share: Share) -> Iterator[Callable[[], RawRows]]:
        rank, size = share
        rows = slice(len(self.lines) * rank // size, len(self.lines) * (rank + 1) // size)
        columns, lines = {at: cells[rows] for at, cells in enumerate(self.columns)}, self.lines[rows]
        yield partial(RawRows, columns, len(lines), lambda: lines)


def _column_of(frame: Any, index: int) -> pa.Array:
    try:
        return frame_column(frame, index)
    except (pa.ArrowException, OverflowError):  # it mixes types, as a file's column may, so read it as text
        cells = frame.iloc[:, index]
        return pa.array(list(map(str, cells)), pa.string(), mask=cells.isna().to_numpy())


class ParquetFile:
    """A Parquet file. Its rows are numbered from 1, and ranks share it out by row groups."""

    encoding = "utf_8"

    def __init__(self, path: Path, name: str, options: ReadOptions) -> None:
        self.path, self.name = path, name
        with self._opened() as file:
            self.fields = file.schema_arrow.names
            first = next(file.iter_batches(_rows_in(_HEAD_CELLS, self.fields)), None)
            if first is None:
                raise InputError(f"{name} has no rows")
            names = [each.strip() for each in self.fields]
            self.head = _head_of(names, list(map(_plain, first.columns)), options)
            for index, field in enumerate(file.schema_arrow):
                if frequency := _frequency_of_periods(field):
                    self.head.kinds[index], self.head.periods[index] = "date", frequency
        if len(set(self.fields)) < len(self.fields):
            raise InputError(f"{name} has two columns of one name")

    @contextmanager
    def _opened(self) -> Iterator["pa.parquet.ParquetFile"]:
        from pyarrow import parquet

        try:  # Spark's INT96 timestamps would otherwise be nanoseconds, which only reach back to 1677
            with parquet.ParquetFile(
                self.path, buffer_size=_READ_BYTES, pre_buffer=False, coerce_int96_timestamp_unit="us"
            ) as file:
                yield file
        except (pa.ArrowException, OSError) as error:
            raise InputError(f"{self.name} is a damaged Parquet file: {error}") from error

    def raw_rows(self, request: ColumnRequest, share: Share) -> Iterator[Callable[[], RawRows]]:
        rank, size = share
        labels = [index for index in self.head.label_columns if self.head.kind(index) == "text"]
        used = sorted({*request.numbers, *request.texts, *labels})
        fields = [self.fields[index] for index in used]
        with self._opened() as file:
            groups = range(file.num_row_groups)
            starts = np.cumsum([0, *(file.metadata.row_group(group).num_rows for group in groups)]).tolist()
            for group in groups[len(groups) * rank // size : len(groups) * (rank + 1) // size]:
                end = starts[group]
                for rows in file.iter_batches(_rows_in(_BATCH_CELLS, used), [group], fields):
                    start, end = end, end + len(rows)
                    columns = {index: rows.column(field) for index, field in zip(used, fields)}
                    yield partial(_raw_rows, columns, range(start + 1, end + 1))


def _raw_rows(columns: dict[int, pa.Array], rows: range) -> RawRows:
    columns = {index: _plain(cells) for index, cells in columns.items()}
    return RawRows(columns, len(rows), partial(np.arange, rows.start, rows.stop))


def _frequency_of_periods(field: pa.Field) -> str | None:
    """The frequency of a column of pandas' Periods. Until pandas is imported, only metadata shows it."""
    if (field.metadata or {}).get(b"ARROW:extension:name") == b"pandas.period":
        return str(json.loads(field.metadata[b"ARROW:extension:metadata"])["freq"])
    return getattr(field.type, "freq", None)


def _rows_in(cells: int, columns: Sequence[object]) -> int:
    return max(_FEWEST_ROWS, cells // max(1, len(columns)))


def write_sheet(path: Path, name: str, options: ReadOptions, target: Path) -> None:
    import python_calamine

    try:
        with path.open("rb") as content:  # given a path, calamine would trust its suffix
            book = python_calamine.CalamineWorkbook.from_filelike(content)
        sheet = _choose_sheet(book, name, options)
        rows = _rows(book, sheet, path)
    except python_calamine.CalamineError as error:
        raise InputError(
            f"{name} is an archive, or a damaged or locked workbook ({error}); save the table as .xlsx or CSV"
        ) from error
    except BaseException as error:  # the reader is written in Rust, whose panics are not an Exception
        if type(error).__name__ != "PanicException":
            raise
        raise InputError(f"{name} has an unreadable cell, such as a date far out of range: {error}") from None
    with target.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, delimiter=SHEET_SEPARATOR, lineterminator="\n")
        writer.writerows([_spelled(value, options.decimal or ".") for value in row] for row in rows)


def _rows(book: Any, sheet: str, path: Path) -> list[list[Any]]:
    """A sheet's cells. A cell that is merged over several rows is repeated in each of them."""
    parts = zipfile.Path(path) if zipfile.is_zipfile(path) else None
    is_ods = parts is not None and (parts / "content.xml").exists()
    cells = book.get_sheet_by_name(sheet, load_merged_cells=not is_ods)
    rows: list[list[Any]] = cells.to_python(skip_empty_area=False)
    if parts and (parts / "xl/workbook.xml").exists():
        for line, column in _uncalculated(parts, sheet):
            if line < len(rows):  # calamine leaves out a last column that has no values
                rows[line] += [""] * (column + 1 - len(rows[line]))
                rows[line][column] = UNCALCULATED
    merged = _merged_in_ods(parts, sheet) if parts and is_ods else cells.merged_cell_ranges
    for (top, column), (bottom, _) in merged:
        for row in rows[top + 1 : bottom + 1]:
            if column < len(row) and any(cell != "" for cell in row):
                row[column] = rows[top][column]
    return rows


def _uncalculated(parts: zipfile.Path, sheet: str) -> Iterator[tuple[int, int]]:
    """The row and column of each formula that a program saved in an .xlsx without calculating it."""
    workbook = (parts / "xl/workbook.xml").read_bytes()
    entries = ElementTree.XML(workbook).iterfind(".//{*}sheet")
    entry = next(each for each in entries if each.get("name") == sheet)
    link = next(value for key, value in entry.items() if key.endswith("}id"))
    links = ElementTree.XML((parts / "xl/_rels/workbook.xml.rels").read_bytes())
    part = next(each.attrib["Target"] for each in links if each.get("Id") == link)
    text = (parts / (part[1:] if part.startswith("/") else f"xl/{part}")).read_bytes()
    zero = b"0?" if b'fullCalcOnLoad="1"' in workbook else b""
    pattern = rb'<c r="([A-Z]+)(\d+)"(?![^>]*t="str")[^>]*><f[^<]*(?:</f>)?(?:<v ?/>|<v>%b</v>)?</c>' % zero
    for letters, row in re.findall(pattern, text) if b"</f>" in text else []:
        column = sum((letter - ord("A") + 1) * 26**place for place, letter in enumerate(letters[::-1]))
        yield int(row) - 1, column - 1


def _merged_in_ods(parts: zipfile.Path, sheet: str) -> Iterator[tuple[tuple[int, int], tuple[int, int]]]:
    """The first and the last cell of each merged range, which calamine gives only for Excel's formats."""
    text, top = (parts / "content.xml").read_bytes(), 0
    tables = ElementTree.XML(text).iter(f"{_ODS}table") if b"number-rows-spanned" in text else ()
    own = (each for each in tables if each.get(f"{_ODS}name") == sheet)
    for row in (row for each in own for row in each.iter(f"{_ODS}table-row")):
        column = 0
        for cell in row:
            if height := cell.get(f"{_ODS}number-rows-spanned"):
                yield (top, column), (top + int(height) - 1, column)
            column += int(cell.get(f"{_ODS}number-columns-repeated", 1))
        top += int(row.get(f"{_ODS}number-rows-repeated", 1))


def _choose_sheet(book: Any, name: str, options: ReadOptions) -> str:
    """The sheet that the user asked for, or else the visible one that has the most wanted names."""
    sheets: list[str] = book.sheet_names
    if (asked := options.sheet) is not None:
        if found := [sheet for sheet in sheets if name_key(sheet) == name_key(asked)]:
            return asked if asked in found else found[0]
        if asked.isdecimal() and 1 <= int(asked) <= len(sheets):
            return sheets[int(asked) - 1]
        raise InputError(f"{name} has no sheet {asked!r}; its sheets are {', '.join(map(repr, sheets))}")
    sheets = [each.name for each in book.sheets_metadata if each.visible == each.visible.Visible] or sheets
    if len(sheets) == 1:
        return sheets[0]
    keys, counts = wanted_keys(options.wanted, 0), {}
    for sheet in sheets:
        if rows := book.get_sheet_by_name(sheet, load_merged_cells=False).to_python(nrows=_SEARCHED_ROWS):
            words = ({name_key(value) for value in row if isinstance(value, str)} for row in rows)
            counts[sheet] = max(count_keys(each, keys) for each in words)
    best = [sheet for sheet, count in counts.items() if count == max(counts.values())] or sheets[:1]
    if len(best) > 1:
        found = list(map(repr, best))
        raise InputError(f"{name} has the sheets {', '.join(found)}; pick one with {option('sheet')}")
    return best[0]


def _spelled(value: object, decimal: str) -> str:
    if isinstance(value, float):
        text = repr(value).removesuffix(".0")
        has_three_decimals = text[-4:-3] == "." and "e" not in text  # 1.125 could be taken for thousands
        return (f"{text}0" if has_three_decimals else text).replace(".", decimal)
    if isinstance(value, date):
        return value.isoformat()
    return " ".join(str(value).splitlines())
