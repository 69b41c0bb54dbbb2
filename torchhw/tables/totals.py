"""Rows that sum up others. One needs both a label such as "Total" and numbers that bear it out."""

import re
from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from torchhw.tables.arrays import is_string, keep, mask
from torchhw.tables.head import Head

_SUM = r"(?:grand|sub)?[ -]?totals?|sum|summe|(?:ins)?gesamt|tota(?:le|al)|somme|suma|итого|合计|合計|总计"
_STATISTIC = (
    r"average|avg|mean|median|min|max|minimum|maximum|std|sd|stdev|count|all(?: .*)?|overall|mittelwert"
)
_LABEL = rf"(?i)^\s*(?:(?:.*[ :])?(?:{_SUM})(?:[ :(].*)?|(?:{_STATISTIC})[ :.]*)$"
_IS_SUM = re.compile(_SUM, re.IGNORECASE).search
_TOLERANCE = 1e-3  # a printed total is rounded
_MOST_LABEL_COLUMNS = 3
_MOST_CLOSING_ROWS = 20
_FEWEST_SUMMED = 2  # one row is its own sum


def label_columns(head: Head) -> list[int]:
    """Where a row's label may stand: in the first column, or in one of the next that hold no numbers."""
    others = (index for index in range(1, len(head.names)) if head.kind(index) != "number")
    return [0, *others][:_MOST_LABEL_COLUMNS]


def find_labels(columns: Iterable[pa.Array]) -> dict[int, str]:
    """Each label of a row that may sum up others. Average, also a grade, counts if only near the end."""
    labels: dict[int, str] = {}
    for cells in filter(is_string, columns):
        import pyarrow.compute as pc

        if _only_last_is_empty(cells):  # a row of totals may go without a word
            labels.setdefault(len(cells) - 1, "")
        distinct = cells.unique()
        found = keep(distinct, mask(pc.match_substring_regex(distinct, _LABEL)))
        if len(found):
            sums = keep(found, np.array([bool(_IS_SUM(label)) for label in found.to_pylist()]))
            above_end = cells[: max(0, len(cells) - _MOST_CLOSING_ROWS)]
            only_near_end = keep(found, ~mask(pc.is_in(found, above_end)))
            is_labelled = mask(pc.is_in(cells, pa.concat_arrays([sums, only_near_end])))
            labels |= dict(zip(np.flatnonzero(is_labelled).tolist(), keep(cells, is_labelled).to_pylist()))
    return labels


def _only_last_is_empty(cells: pa.Array) -> bool:
    if len(cells) <= _FEWEST_SUMMED or cells[-1].as_py():
        return False
    import pyarrow.compute as pc

    return bool(mask(pc.match_substring_regex(cells[:-1], r"\S")).all())


def candidates(labelled: dict[int, str], values: np.ndarray, ends_file: bool) -> tuple[list[int], list[int]]:
    """The rows labelled as sums, and the labelled rows that close the file, with no data below them."""
    sums = sorted(row for row, label in labelled.items() if _IS_SUM(label))
    if not ends_file:
        return sums, []
    is_data = np.isfinite(values).all(axis=1)
    is_data[list(labelled)] = False
    last_data = np.flatnonzero(is_data).max(initial=-1)
    return sums, sorted(row for row in labelled if row > last_data)


class RunningTotals:
    """The sums of a file's rows so far. It is shown each batch's numbers in turn."""

    def __init__(self, columns: int) -> None:
        # For each column, the sum and the count of its numbers.
        self.overall, self.section = np.zeros((2, columns)), np.zeros((2, columns))

    def rows_of_totals(self, values: np.ndarray, sums: list[int], closing: list[int]) -> list[int]:
        """Which of the `candidates` sum up the rows above them, or all those below."""
        found, start = list[int](), 0
        rows, labelled_sums = sorted({*sums, *closing}), set(sums)
        for row, next_row in zip(rows, [*rows[1:], len(values)]):
            self._add(values[start:row])
            below = [_sums(values[row + 1 : next_row])] if not self.section[1].any() else []
            spans = [self.overall, self.section, *below]
            is_total = _sums_up(values[row], spans, row in labelled_sums, row in closing)
            follows_total = row in closing and bool(found) and found[-1] in closing
            start = row
            if is_total or follows_total:
                found.append(row)
                self.section[:], start = 0, row + 1
        self._add(values[start:])
        return found

    def _add(self, values: np.ndarray) -> None:
        sums = _sums(values)
        self.overall += sums
        self.section += sums


def _sums(values: np.ndarray) -> np.ndarray:
    is_number = np.isfinite(values)
    return np.array([values.sum(axis=0, where=is_number), is_number.sum(axis=0)])


def _sums_up(row: np.ndarray, spans: list[np.ndarray], says_sum: bool, is_closing: bool) -> bool:
    """For a closing "Total" one sum is proof enough. Otherwise each number must be a sum or a mean."""
    is_filled = np.isfinite(row)
    for sums, counts in spans:
        if counts.max(initial=0) < _FEWEST_SUMMED or not is_filled.any():
            continue
        is_sum = np.isclose(row, sums, rtol=_TOLERANCE) & (row != 0)
        is_mean = np.abs(row - sums / np.maximum(counts, 1)) <= np.maximum(
            _TOLERANCE * np.abs(row), _rounding(row)
        )
        are_all = (is_sum | is_mean)[is_filled].all()
        is_claimed_sum = says_sum and is_sum.any()
        if (is_claimed_sum or are_all) if is_closing else (is_claimed_sum and are_all):
            return True
    return False


def _rounding(row: np.ndarray) -> np.ndarray:
    """How far a mean may be off if it is printed with one or two decimals."""
    return np.select([row == row.round(), row == row.round(1), row == row.round(2)], [0, 0.05, 0.005], 0)
