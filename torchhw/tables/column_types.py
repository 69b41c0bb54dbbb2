"""What kind of value each column holds, and which decimal mark it uses.

`FileSample` judges from a file's first rows. `CellCounts` can count all the rows, for a fit that must choose
its inputs. Both decide a column's kind with `_vote`.
"""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import filterfalse
from typing import Literal

import numpy as np
import pyarrow as pa

from torchhw.tables.arrow import from_numpy, matches, to_numpy
from torchhw.tables.cells import (
    ANY_NUMBER,
    FLAG,
    MISSING_LEVELS,
    NumberStyle,
    are_letter_codes,
    is_number,
    is_text,
    marks_that_read,
    proven_mark,
    truth_of,
)
from torchhw.tables.dates import date_readings
from torchhw.tables.options import ReadOptions

Kind = Literal["number", "boolean", "date", "text", "empty"]
_SAMPLED_CELLS = 200
_MOST_LABEL_COLUMNS = 3
_MOST_SPELLINGS = 2_000  # counted one by one. This is more than a category may have levels


def kind_of(cells: Sequence[str]) -> Kind:
    """The kind of a column, judged from an evenly spaced sample of its cells."""
    return _vote(Counter(map(_kind_of_cell, cells[:: len(cells) // _SAMPLED_CELLS + 1])))


def _kind_of_cell(cell: str) -> Kind:
    if not is_text(cell):
        return "number" if is_number(cell) else "empty"
    return "boolean" if truth_of(cell) is not None else "date" if date_readings(cell) else "text"


def _vote(cells: Counter[Kind]) -> Kind:
    """A column holds numbers, or dates, if at least half of its filled cells do."""
    filled = cells.total() - cells["empty"]
    if 2 * cells["number"] >= filled:
        return "number" if filled else "empty"
    if 2 * cells["date"] >= filled:
        return "date"
    return "text" if cells["text"] or cells["date"] else "boolean"


@dataclass(eq=False)
class FileSample:
    """The names of a file's columns, and the cells of its first rows."""

    header: list[str]  # an empty name for a column without one
    samples: list[Sequence[str]]  # each column's cells
    options: ReadOptions
    has_header: bool = True
    separator: str = ","
    kinds: dict[int, Kind] = field(default_factory=dict)  # declared by the file, or found by `kind`
    lines_above: list[int] = field(default_factory=list)  # such as a title's; blank lines are not listed
    categories: set[int] = field(default_factory=set)  # the columns that a data frame declares as such
    periods: dict[int, str] = field(default_factory=dict)  # the frequency of each column of pandas' Periods

    @cached_property
    def names(self) -> list[str]:
        return [name or f"column{index + 1}" for index, name in enumerate(self.header)]

    @cached_property
    def label_columns(self) -> list[int]:
        """The columns that may hold a label such as "Total": the first, and the next ones with words."""
        if self.options.skip:
            return list(range(len(self.header)))
        has_words = (
            self.kind(at) != "number" or any(map(is_text, cells[-1:]))
            for at, cells in enumerate(self.samples)
        )
        return [at for at, flag in enumerate(has_words) if flag or not at][:_MOST_LABEL_COLUMNS]

    @cached_property
    def missing_words(self) -> frozenset[str]:
        return frozenset(code.strip().lower() for code in self.options.missing)

    @cached_property
    def missing_numbers(self) -> list[float]:
        """The user's codes for missing values that are numbers, so that -999 also matches -999.0."""
        numbers = []
        for code in self.missing_words:
            with suppress(ValueError):
                numbers.append(float(code.replace(",", ".") if marks_that_read(code) == [","] else code))
        return numbers

    def is_missing(self, cell: str) -> bool:
        word = cell.strip().lower()
        is_usual = word in MISSING_LEVELS and cell.strip() not in self.options.literal
        if self.missing_numbers:
            with suppress(ValueError):
                return float(word) in self.missing_numbers or is_usual
        return is_usual or word in self.missing_words

    def kind(self, index: int) -> Kind:
        if index not in self.kinds:
            cells = self.samples[index]
            filled = list(filterfalse(self.is_missing, cells[:: len(cells) // _SAMPLED_CELLS + 1]))
            is_sparse = len(filled) < _SAMPLED_CELLS // 4
            self.kinds[index] = kind_of(list(filterfalse(self.is_missing, cells)) if is_sparse else filled)
        is_date = self.kinds[index] == "number" and self.options.dates and index in self._dates_of_digits
        return "date" if is_date else self.kinds[index]

    @cached_property
    def _dates_of_digits(self) -> set[int]:
        """The columns of numbers such as 20240131, which are dates only if the user gives their order."""
        columns = (list(filterfalse(self.is_missing, cells))[:_SAMPLED_CELLS] for cells in self.samples)
        fits = ([self.options.dates in date_readings(cell) for cell in cells] for cells in columns)
        return {index for index, flags in enumerate(fits) if 2 * sum(flags) > len(flags)}

    def number_styles(self, used: Collection[int]) -> dict[int, NumberStyle]:
        """Each used column's decimal mark. Unused columns are no evidence: their 1,2 may be a list."""
        if self.options.decimal:
            return dict.fromkeys(used, NumberStyle(self.options.decimal, is_given=True))
        own = {index: proven_mark(self.samples[index]) for index in used}
        proven_marks = {mark for mark in own.values() if mark}
        return {
            index: NumberStyle(mark) if mark else self._unproven_style(index, proven_marks)
            for index, mark in own.items()
        }

    def _unproven_style(self, index: int, proven_marks: set[str]) -> NumberStyle:
        if self.separator == ",":  # a comma-separated file seldom has decimal commas
            marks = map(proven_mark, self.samples) if "," in "".join(self.samples[index]) else ()
            if "." in marks and "," not in proven_marks:
                return NumberStyle(".")
        if not proven_marks:
            return NumberStyle() if self.separator == ";" else NumberStyle(".", is_assumed=True)
        always_has_point = all("." in cell for cell in self.samples[index] if is_number(cell))
        may_be_points = self.separator != ";" and (always_has_point or self.separator == ",")
        if len(proven_marks) == 2 or ("," in proven_marks and may_be_points):
            return NumberStyle()
        return NumberStyle(next(iter(proven_marks)))

    def level_of(self, index: int, cell: str) -> str | None:
        """A trimmed cell's category, or None if it is missing."""
        is_minus = cell in ("-", "–") and cell not in self.missing_words and "+" in self.samples[index]
        if self.is_missing(cell) and not is_minus:
            return None
        truth = truth_of(cell) if self.kind(index) == "boolean" else None
        if truth is not None and not are_letter_codes({cell, *self.samples[index]}):
            spellings = (each.strip() for each in self.samples[index] if truth_of(each) is truth)
            return next(spellings, cell)  # so that TRUE and true are one level
        # pandas writes the level 4 as 4.0 in a column that has gaps.
        return re.sub(r"(?<=\d)\.0+$", "", cell) if self.kind(index) == "number" else cell


def declared_kind(cells: pa.Array) -> Kind | None:
    types = pa.types
    if types.is_integer(cells.type) or types.is_floating(cells.type) or types.is_decimal(cells.type):
        return "number"
    if types.is_date(cells.type) or types.is_timestamp(cells.type) or types.is_duration(cells.type):
        return "date"
    return "boolean" if types.is_boolean(cells.type) else None


@dataclass
class CellCounts:
    """Counts of what one column's cells hold. `+` joins the counts of batches, or of ranks."""

    rows: int = 0
    kinds: Counter[Kind] = field(default_factory=Counter)  # how many filled cells are of each kind
    levels: Counter[str] = field(default_factory=Counter)  # how often each spelling occurs
    words: set[str] = field(default_factory=set)  # the spellings that are not numbers

    def __add__(self, other: "CellCounts") -> "CellCounts":
        levels = self.levels if len(self.levels) > _MOST_SPELLINGS else self.levels + other.levels
        words = self.words if len(self.words) > _MOST_SPELLINGS else self.words | other.words
        return CellCounts(self.rows + other.rows, self.kinds + other.kinds, levels, words)

    @property
    def kind(self) -> Kind:
        """The column's kind as a fit sees it. Booleans count as text, since both become categories."""
        if self.kinds["number"] and not self.kinds["date"] and len(self.words) == 1 < len(self.levels) - 1:
            return "number"  # a single word among different numbers marks a gap, however often it occurs
        return "text" if (kind := _vote(self.kinds)) == "boolean" else kind

    @property
    def filled(self) -> int:
        """How many cells fit the column's kind. In a column of text, every filled cell does."""
        return self.kinds.total() if self.kind == "text" else self.kinds[self.kind]

    @classmethod
    def of_spellings(cls, counts: Mapping[str, int], head: FileSample, index: int) -> "CellCounts":
        counted = cls(sum(counts.values()))
        for cell, count in counts.items():
            if (level := head.level_of(index, cell.strip())) is not None:
                kind = _kind_of_cell(re.sub(rf"(?<=[\d%]){FLAG}", "", level))
                counted.kinds[kind] += count
                counted.words.update([level] * (kind not in ("number", "empty")))
                counted.levels[level] += count
        return counted

    @classmethod
    def of_cells(cls, cells: pa.Array, head: FileSample, index: int) -> "CellCounts":
        """Count a column of text. Rare spellings are assumed to be of the commoner ones' kind."""
        encoded, counted = cells.dictionary_encode(), cls()
        codes = to_numpy(encoded.indices, np.int32, -1)
        counts = np.bincount(codes[codes >= 0], minlength=len(encoded.dictionary))
        order = np.argsort(-counts, kind="stable")
        is_number = matches(encoded.dictionary, ANY_NUMBER)[order]
        for group in (order[~is_number], order[is_number]):  # separately, so numbers cannot hide a word
            common, rare = np.split(group, [_MOST_SPELLINGS + 1])
            spellings = encoded.dictionary.take(from_numpy(common)).to_pylist()
            counted += cls.of_spellings(dict(zip(spellings, counts[common].tolist())), head, index)
            counted.kinds[kind_of(spellings[_MOST_SPELLINGS // 2 :])] += int(counts[rare].sum())
        counted.rows = len(cells)
        return counted
