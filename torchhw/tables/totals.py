"""Rows that sum up others. One needs a label such as "Total" and numbers that bear it out, or exact sums."""

import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from torchhw.tables.arrays import is_string, keep, mask
from torchhw.tables.head import Head

_SUM = r"(?:grand|sub)?[ -]?totals?|sum|summe|(?:ins)?gesamt|tota(?:le|al)|somme|suma|итого|合计|合計|总计"
_STATISTIC = (
    r"average|avg|mean|median|min|max|minimum|maximum|std|sd|stdev|count|all(?: .*)?|overall|mittelwert"
)
_LABEL = rf"(?i)^\s*(?:(?:.*\PL)?(?:{_SUM})(?:\PL.*)?|(?:{_STATISTIC})[ :.]*)$"
_IS_SUM = re.compile(rf"{_SUM}|^\s*(?:over)?all\s*$", re.IGNORECASE).search
_TOLERANCE = 1e-3  # a printed total is rounded
_EXACT = 1e-12
_ROUGH_TOLERANCE = 0.05  # the rows may be rounded too, or a small one withheld
_MOST_LABEL_COLUMNS = 3
_MOST_CLOSING_ROWS = 20
_FEWEST_SUMMED = 2  # one row is its own sum
_FEWEST_WITHOUT_LABEL = 3  # 0, 1, 2, 3 ends in a sum by chance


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


class Candidates(NamedTuple):
    """The rows of a batch that may sum up others."""

    sums: list[int]  # labelled as sums
    closing: list[int]  # labelled in any way, with no data below them in the file
    last: list[int]  # the file's last row of data, if it is large enough to be a total


def candidates(labelled: dict[int, str], values: np.ndarray, ends_file: bool) -> Candidates:
    sums = sorted(row for row, label in labelled.items() if _IS_SUM(label))
    if not ends_file:
        return Candidates(sums, [], [])
    is_data = np.isfinite(values).all(axis=1)
    is_data[list(labelled)] = False
    last = int(np.flatnonzero(is_data).max(initial=-1))
    closing = sorted(row for row in labelled if row > last)
    return Candidates(sums, closing, [last] if last >= 0 and _towers(values[last], values[:last]) else [])


def _towers(row: np.ndarray, above: np.ndarray) -> bool:
    """Whether a row reaches the sum of each column without negative numbers. Few do, so few are audited."""
    only_grows = ~(above < 0).any(axis=0)
    sums = np.nansum(above[:, only_grows], axis=0)
    return bool(only_grows.any() and (row[only_grows] >= sums * (1 - _TOLERANCE)).all())


class RunningTotals:
    """The sums of a file's rows so far. It is shown each batch's numbers in turn."""

    def __init__(self, columns: int) -> None:
        # For each column, the sum of its numbers, their count, and the count of those other than 0.
        self.overall, self.section = np.zeros((2, 3, columns))

    def rows_of_totals(self, values: np.ndarray, among: Candidates) -> list[int]:
        """Which of the candidates sum up the rows above them, or all those below."""
        found, start = list[int](), 0
        sums, closing, last = map(set, among)
        rows = sorted(sums | closing | last)
        for row, next_row in zip(rows, [*rows[1:], len(values)]):
            self._add(values[start:row])
            if row in last:
                is_total = self._is_exact_sum(values[row], values[row - 1] if row else None)
            else:
                below = [_sums(values[row + 1 : next_row])] if not self.section[1].any() else []
                spans = [self.overall, self.section, *below]
                is_total = _sums_up(values[row], spans, row in sums, row in closing)
            follows_total = row in closing and bool(found) and found[-1] in closing | last
            start = row
            if is_total or follows_total:
                found.append(row)
                self.section[:], start = 0, row + 1
        self._add(values[start:])
        return found

    def _is_exact_sum(self, row: np.ndarray, previous: np.ndarray | None) -> bool:
        """Without a label, two columns or more must add up, and not just because they are in proportion."""
        sums, _, counts = self.overall
        if previous is not None and np.allclose(row * previous.sum(), previous * row.sum(), _EXACT, 0):
            return False
        has_evidence = np.count_nonzero(counts >= _FEWEST_WITHOUT_LABEL) > 1
        return bool(has_evidence and np.allclose(row, sums, _EXACT, 0))

    def _add(self, values: np.ndarray) -> None:
        sums = _sums(values)
        self.overall += sums
        self.section += sums


def _sums(values: np.ndarray) -> np.ndarray:
    is_number = np.isfinite(values)
    counts = is_number.sum(axis=0)
    return np.array([values.sum(axis=0, where=is_number), counts, counts - (values == 0).sum(axis=0)])


def _sums_up(row: np.ndarray, spans: list[np.ndarray], says_sum: bool, is_closing: bool) -> bool:
    """For a closing "Total" one sum is proof enough, or all roughly. Else each must be a sum or a mean."""
    is_filled = np.isfinite(row)
    for sums, counts, _ in spans:
        if counts.max(initial=0) < _FEWEST_SUMMED or not is_filled.any():
            continue
        is_sum = np.isclose(row, sums, rtol=_TOLERANCE) & (row != 0)
        is_mean = np.abs(row - sums / np.maximum(counts, 1)) <= np.maximum(
            _TOLERANCE * np.abs(row), _rounding(row)
        )
        are_all = (is_sum | is_mean)[is_filled].all()
        is_claimed_sum = says_sum and is_sum.any()
        is_rough_sum = says_sum and np.isclose(row, sums, rtol=_ROUGH_TOLERANCE)[is_filled].all()
        if (is_claimed_sum or is_rough_sum or are_all) if is_closing else (is_claimed_sum and are_all):
            return True
    return False


def _rounding(row: np.ndarray) -> np.ndarray:
    """How far a mean may be off if it is printed with one or two decimals."""
    return np.select([row == row.round(), row == row.round(1), row == row.round(2)], [0, 0.05, 0.005], 0)
