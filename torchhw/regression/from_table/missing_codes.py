"""Noticing a value that stands for a missing one, such as -999. The fit asks about it, and never drops it.

A code lies far from the rest of its column. A well-known one is suspect if it occurs at all, and any other
value if it occurs again and again.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import reduce

import numpy as np
import pyarrow as pa

from torchhw.errors import InputError, option
from torchhw.regression.columns import label
from torchhw.regression.from_table.rows import ChosenRows, Position
from torchhw.regression.together import gather
from torchhw.runtime.ranks import Ranks
from torchhw.tables.batch import TableBatch
from torchhw.tables.dates import date_readings

# Values that often stand for a missing one. The last few are the fill values of scientific file formats.
_NINES = [sign + "9" * digits for sign in ("", "-") for digits in range(2, 11)]
_FRACTIONS = [*(whole + part for whole in _NINES for part in (".9", ".99") if len(whole) < 6), "-999.25"]
_WHOLE_CODES = [*_NINES, "-777", "-7777", "-888", "-8888", "-32767", "-32768"]
_FILL_VALUES = ["1e20", "-1e20", "1e30", "-1e30", "9.96921e36", "-3.4028235e38"]
_NUMBER_CODES = {float(code): code for code in [*_WHOLE_CODES, *_FRACTIONS, *_FILL_VALUES]}
_AS_FLOAT32 = {float(np.float32(code)): code for code in [*_FRACTIONS, *_FILL_VALUES]}
_PERCENT_CODES = {value / 100: code for value, code in _NUMBER_CODES.items()}
_DATE_CODES = {
    date_readings(code)[""]: code for code in ("0001-01-01", "1899-12-30", "1900-01-01", "9999-12-31")
}
# A file that was written from float32 has -999.9000244140625, and only that number will match it.
_FROM_FLOAT32 = {value: repr(value) for value in _AS_FLOAT32} | _NUMBER_CODES

_KEPT = 12  # the distinct values that are kept at each end of a column
_LEAST_TIMES, _LEAST_CODE = 3, 9  # smaller values are too often real, as 0 and -1 are
# For a value to be a code, the column's others must be at least so many, and the gap to them at least so many
# times their range. Doses such as 1, 10 and 1000 are few; and a lone negative value is suspect in itself.
_LEAST_OTHERS, _LEAST_GAP = 8, 5
_LEAST_OTHERS_BESIDE_NEGATIVE, _LEAST_GAP_TO_NEGATIVE = 3, 2


@dataclass
class _Ends:
    """A column's least and greatest values, each with how often it occurs and where it does first."""

    codes: Mapping[float, str]  # the well-known codes that it may hold, and how each is written
    found: dict[float, tuple[int, Position]] = field(default_factory=dict)

    def __add__(self, other: "_Ends") -> "_Ends":
        found = dict(self.found)
        for value, (times, where) in other.found.items():
            before, first = found.get(value, (0, where))
            found[value] = before + times, min(first, where)
        ordered = sorted(found.items())
        return _Ends(other.codes or self.codes, dict(ordered[:_KEPT] + ordered[-_KEPT:]))

    def apart(self) -> Iterator[tuple[float, bool]]:
        """Yield each value that lies far from the others, and whether there is enough evidence against it."""
        others = [value for value in self.found if value not in self.codes]
        for code in self.found.keys() & self.codes.keys():
            factor = 5 if self.codes[code].lstrip("-").partition(".")[0] == "99" else 2  # a real 99 is common
            if not others or code < 0 <= others[0] or abs(code) > factor * max(-others[0], others[-1]):
                yield code, bool(others)
        for value, rest in ((others[0], others[1:]), (others[-1], others[-2::-1])) if others else ():
            is_lone_negative = bool(rest) and value < 0 <= rest[0]
            fewest = _LEAST_OTHERS_BESIDE_NEGATIVE if is_lone_negative else _LEAST_OTHERS
            gap = _LEAST_GAP_TO_NEGATIVE if is_lone_negative else _LEAST_GAP
            is_far = not rest or abs(value - rest[0]) > gap * abs(rest[-1] - rest[0])
            if is_far and abs(value) >= _LEAST_CODE and self.codes is not _DATE_CODES:
                yield value, len(rest) >= fewest and self.found[value][0] >= _LEAST_TIMES


class MissingCodes:
    """Watches the ends of each column of numbers or dates that a fit uses."""

    def __init__(self, rows: ChosenRows) -> None:
        choice, self._table = rows.choice, rows.table
        targets = [] if choice.target.is_category else choice.target.columns
        inputs = [index for index, form in choice.inputs.items() if form != "category"]
        used = [*inputs, *targets, choice.weights, choice.exposure]
        self._ends = {index: _Ends({}) for index in used if index is not None}

    def add(self, batch: TableBatch) -> None:
        """Note a batch's ends. Most batches cannot change what lies apart, and are not sorted."""
        rows = slice(None) if batch.is_usable.all() else batch.is_usable
        for index, ends in self._ends.items():
            is_date = index not in batch.numbers
            values = np.floor(batch.dates[index][rows]) if is_date else batch.numbers[index][rows]
            is_inside = ends.found and min(ends.found) <= values.min() and values.max() <= max(ends.found)
            if is_inside and not any(ends.apart()):
                continue
            distinct, times = np.unique(values, return_counts=True)
            new = _Ends(_DATE_CODES if is_date else self._codes(batch, index))
            for place in {*range(len(distinct))[:_KEPT], *range(len(distinct))[-_KEPT:]}:
                line = batch.lines[rows][np.argmax(values == distinct[place])]
                new.found[float(distinct[place])] = int(times[place]), (batch.file_number, int(line))
            self._ends[index] = ends + new

    def _codes(self, batch: TableBatch, index: int) -> Mapping[float, str]:
        if (self._table.names[index], "%") in batch.units:
            return _PERCENT_CODES
        return _NUMBER_CODES | _AS_FLOAT32 if batch.cells[index].type == pa.float32() else _FROM_FLOAT32

    def refuse_any(self, ranks: Ranks) -> None:
        """Refuse the table if a column has a code, in all the ranks' rows."""
        everyones, table, codes = gather(ranks, self._ends), self._table, []
        for index in self._ends:
            ends = reduce(_Ends.__add__, (each[index] for each in everyones))
            texts = {value: ends.codes.get(value, label(value)) for value, is_sure in ends.apart() if is_sure}
            codes += [
                (ends.found[x][1], index, text)
                for x, text in texts.items()
                if text not in table.head.options.literal
            ]
        if codes:
            ((file, line), index, text), all_texts = min(codes), [text for *_, text in sorted(codes)]
            raise InputError(
                f"{table.files[file]}, line {line}: {table.names[index]} is {text}, which is far from its "
                "other values and looks like a code for a missing one. Skip such rows with "
                f"{option('missing', all_texts)}, or fit them with {option('literal', all_texts)}"
            )
