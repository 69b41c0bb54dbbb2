"""Batches of rows. A source gives `RawRows`, and a `TableBatch` converts them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import repeat
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from torchhw.errors import option
from torchhw.tables.arrow import as_text, is_string, keep, matches, to_numpy
from torchhw.tables.cells import (
    FLAG,
    TOTAL,
    UNCALCULATED,
    NumberStyle,
    encode_levels,
    exactly,
    is_number,
    is_text,
    parse_numbers,
    rows_labelled,
    units_in,
)
from torchhw.tables.column_types import FileSample, declared_kind
from torchhw.tables.dates import arrow_to_days, date_readings, parse_dates, period_starts, possible_orders
from torchhw.tables.separator import quoted

Share = tuple[int, int]  # a rank, from 0, and the number of ranks
EVERYTHING = (0, 1)
_YEAR_10000 = 2_932_897.0  # in days. 9999-12-31 23:59:59.999999, a common code, rounds up to it
_HAS_TOTAL = rf"(?i)(?:^|\PL)(?:{TOTAL})(?:\PL|$)"


class ColumnRequest(NamedTuple):
    """The columns to read, by their index in the file."""

    numbers: Mapping[int, NumberStyle]  # a source may give these as float64, or as text
    texts: frozenset[int]  # it must not convert these to numbers


@dataclass(eq=False)
class RawRows:
    """Consecutive rows as the file has them, before their cells are converted."""

    columns: dict[int, pa.Array]
    count: int
    find_lines: Callable[[], np.ndarray]  # called only when needed: a rank may have to count earlier lines
    broken: dict[int, str] = field(default_factory=dict)  # each line that is neither blank nor a row, and why
    notes: dict[int, str] = field(default_factory=dict)  # what else a user should know, by line


class Selection(NamedTuple):
    """The indexes of the columns to read in each form. A column may be read in several forms."""

    numbers: Sequence[int] = ()
    levels: Sequence[int] = ()
    dates: Sequence[int] = ()
    texts: Sequence[int] = ()


@dataclass(eq=False)
class Conversion:
    """How one file's cells become the selected columns. It is settled before the file's first batch."""

    file: str
    file_number: int
    head: FileSample  # of this file
    first: FileSample  # of the table's first file, whose names and order of columns the table has
    places: Sequence[int]  # where this file has each of the table's columns
    selection: Selection
    decimal_evidence: Sequence[int]  # columns that are not read, but may show the decimal mark

    def __post_init__(self) -> None:
        numbers, levels, dates, texts = ([self.places[index] for index in each] for each in self.selection)
        styles = self.head.number_styles({*numbers, *(self.places[index] for index in self.decimal_evidence)})
        self.request = ColumnRequest({at: styles[at] for at in numbers}, frozenset(levels + dates + texts))
        given, cells = self.head.options.dates, self.head.samples
        self.date_orders = {at: frozenset({given}) if given else possible_orders(cells[at]) for at in dates}


class TableBatch:
    """Consecutive rows of one file. Its columns are dictionaries, by the index in the table.

    Attributes:
        file: The file's name.
        file_number: Its place among the table's files, from 0.
        lines_above: The file's lines above its table, such as a title's.
        numbers: float64, with NaN where a cell is missing or not a number. They may be read-only.
        levels: `CategoryCodes`, whose code is -1 where a cell is missing.
        dates: Days since 1970-01-01 as float64, with NaN where a cell is not a date.
        texts: pyarrow's strings, as written. An empty cell is "" or null.
        cells: Every selected column as the file gave it, with any type.
        labelled: The label of each row that has a word such as "Total" in it.
        units: The first row with each unit, by the name of a column of numbers and that unit.
        broken: Each line among these that is neither blank nor a row, and why.
        notes: What else a user should know about a line: a flag that was ignored, or a table that was joined.
    """

    def __init__(self, raw: RawRows, conversion: Conversion) -> None:
        self.file, self.broken, self.notes = conversion.file, raw.broken, raw.notes
        self._count, self._find_lines, self._conversion = raw.count, raw.find_lines, conversion
        self.file_number, self.lines_above = conversion.file_number, conversion.head.lines_above
        selection, options = conversion.selection, conversion.head.options
        self._labels = {at: raw.columns[at] for at in conversion.head.label_columns if at in raw.columns}
        self.cells = {index: raw.columns[conversion.places[index]] for group in selection for index in group}
        self.numbers = {index: self._numbers(index) for index in selection.numbers}
        level_of = conversion.first.level_of
        self.levels = {at: encode_levels(self.cells[at], partial(level_of, at)) for at in selection.levels}
        self.dates = {index: self._dates(index) for index in selection.dates}
        self.texts = {index: as_text(self.cells[index]) for index in selection.texts}
        if options.skip:
            named = sorted(rows_labelled(self._labels.values(), exactly(options.skip)))
            self.drop(named, f"{option('skip')} names it")
        labelled = rows_labelled(self._labels.values(), _HAS_TOTAL)
        self.labelled = {row: label for row, label in labelled.items() if label not in options.literal}
        self.units = {
            (conversion.first.names[index], unit): row
            for index, values in self.numbers.items()
            for unit, row in units_in(self.cells[index], values).items()
        }

    def __len__(self) -> int:
        return self._count

    @cached_property
    def lines(self) -> np.ndarray:
        """Each row's line in the file, from 1."""
        return self._find_lines()

    @cached_property
    def is_usable(self) -> np.ndarray:
        """For each row, whether all its numbers and dates are finite, and none of its levels is missing."""
        is_usable = np.ones(len(self), bool)
        for _, _, is_good in self._goodness():
            is_usable &= is_good
        return is_usable

    def matrix(self) -> np.ndarray:
        """The columns of numbers side by side, in the order asked for."""
        columns = [self.numbers[index] for index in self._conversion.selection.numbers]
        return np.array(columns).reshape(len(columns), len(self)).T

    def faults(self, most: int | None = None) -> dict[int, str]:
        """The reason why each unusable row cannot be used, by line. `most` limits their number."""
        faults = (
            each
            for why, rows in self.fault_groups
            for each in zip(self.lines[rows[:most]].tolist(), repeat(why))
        )
        return dict(sorted(faults)[:most])

    @cached_property
    def fault_groups(self) -> list[tuple[str, np.ndarray]]:
        """Each reason with its rows. A row's reason is that of its first bad cell."""
        found, is_left = [], ~self.is_usable
        for index, form, is_good in self._goodness() if is_left.any() else ():
            is_bad, is_left = is_left & ~is_good, is_left & is_good
            if not is_bad.any():
                continue
            cells, name = self.cells[index], self._conversion.first.names[index]
            written = encode_levels(keep(cells, is_bad), str) if is_string(cells) else None
            codes, texts = written or (np.full(is_bad.sum(), -1), [])
            rows = np.flatnonzero(is_bad)[codes.argsort(kind="stable")]
            groups = np.split(rows, np.bincount(codes + 1).cumsum()[:-1])
            found += [
                (f"{name} {self._fault(x, form)}", own) for x, own in zip(["", *texts], groups) if len(own)
            ]
        return found

    def drop(self, rows: Sequence[int] | np.ndarray, why: str | list[str]) -> None:
        """Move rows to `broken`, with one reason for all or one for each."""
        is_kept, places = np.ones(len(self), bool), np.asarray(rows, np.intp)
        is_kept[places] = False
        self.broken |= zip(self.lines[places].tolist(), repeat(why) if isinstance(why, str) else why)
        self.lines, self._count = self.lines[is_kept], int(is_kept.sum())
        for name in ("is_usable", "fault_groups"):
            vars(self).pop(name, None)
        for values in (self.numbers, self.dates):
            values.update({index: column[is_kept] for index, column in values.items()})
        for cells in (self.texts, self.cells, self._labels):
            cells.update({index: keep(column, is_kept) for index, column in cells.items()})
        self.levels = {index: levels.of_rows(is_kept) for index, levels in self.levels.items()}

    def _goodness(self) -> list[tuple[int, str, np.ndarray]]:
        return [
            *((index, "number", np.isfinite(values)) for index, values in self.numbers.items()),
            *((index, "date", np.isfinite(values)) for index, values in self.dates.items()),
            *((index, "level", levels.codes >= 0) for index, levels in self.levels.items()),
        ]

    def _fault(self, cell: str, form: str) -> str:
        head = self._conversion.head
        is_missing = head.is_missing(cell)
        if cell == UNCALCULATED:
            return "is a formula that was never calculated; open the workbook in a spreadsheet and save it"
        if form == "level" and cell and cell.lower() not in head.missing_words and not is_number(cell):
            return f"is missing; if {cell!r} is a level, give {option('literal', [cell])}"
        if form == "number" and (is_missing or not (is_text(cell) or is_number(cell))):
            return "is missing or infinite"
        return "is missing" if is_missing else f"is {quoted(cell)}, not a {form}"

    def _line_of(self, row: int) -> int:
        return int(self.lines[row])

    def _numbers(self, index: int) -> np.ndarray:
        cells, conversion = self.cells[index], self._conversion
        if is_string(cells):
            style, name = conversion.request.numbers[conversion.places[index]], conversion.first.names[index]
            values = parse_numbers(self._without_codes(cells), style, name, self._line_of)
            if (plain := self._without_flags(cells, np.isnan(values), name)) is not None:
                values = parse_numbers(self._without_codes(plain), style, name, self._line_of)
        elif pa.types.is_decimal(cells.type):  # a direct cast does not give the nearest float
            values = to_numpy(as_text(cells).cast(pa.float64()))
        elif pa.types.is_duration(cells.type):  # as a number, a duration is its count of ticks
            values = to_numpy(cells, np.int64).astype(np.float64)
        elif declared_kind(cells) == "number":
            values = to_numpy(cells if cells.type == pa.float64() else cells.cast(pa.float64(), safe=False))
        else:
            values = np.full(len(cells), np.nan)
        if codes := conversion.head.missing_numbers:
            precision = np.float32 if cells.type == pa.float32() else np.float64
            is_code = np.isin(values, np.array(codes, precision))
            if is_string(cells):  # -999 also stands for -999%
                is_code |= np.isin(values, np.divide(codes, 100)) & matches(cells, "[%％]")
            values = np.where(is_code, np.nan, values)
        return values

    def _dates(self, index: int) -> np.ndarray:
        cells, conversion = self.cells[index], self._conversion
        orders = conversion.date_orders[conversion.places[index]]
        if frequency := conversion.head.periods.get(conversion.places[index]):
            days = period_starts(cells, frequency)
        elif declared_kind(cells) == "date":
            days = arrow_to_days(cells)
        else:
            cells = self._without_codes(as_text(cells))
            days = parse_dates(cells, orders, conversion.first.names[index], self._line_of)
        days = np.where(days == _YEAR_10000, np.nextafter(_YEAR_10000, 0), days)
        codes = [date_readings(code) for code in conversion.head.missing_words]
        missing = [day for found in codes for order, day in found.items() if not order or order in orders]
        return np.where(np.isin(days, missing) | np.isin(np.floor(days), missing), np.nan, days)

    def _without_flags(self, cells: pa.Array, is_unread: np.ndarray, name: str) -> pa.Array | None:
        """The cells without footnote marks, as in 9*, or None if none has one. Each mark gets a note."""
        import pyarrow.compute as pc

        rows = np.flatnonzero(is_unread)[matches(keep(cells, is_unread), rf"\d%?{FLAG}")]
        if not rows.size:
            return None
        plain = pc.replace_substring_regex(cells, FLAG, "")
        for row in rows.tolist():
            if is_number(plain[row].as_py()):
                note = f"{name} is {quoted(cells[row].as_py())}, whose flag is ignored"
                self.notes[self._line_of(row)] = note
        return plain

    def _without_codes(self, cells: pa.Array) -> pa.Array:
        """Replace the user's codes for missing values by nulls, before they can be parsed as values."""
        if not (codes := self._conversion.head.missing_words):
            return cells
        import pyarrow.compute as pc

        is_code = pc.is_in(pc.utf8_lower(pc.utf8_trim_whitespace(cells)), pa.array(codes, pa.string()))
        return pc.if_else(is_code, None, cells)
