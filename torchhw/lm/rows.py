"""Sorted rows, as in a CSR matrix, and the values that pairs of them have in common.

The kernels are in sorted_rows.py. This module loads them without numba.
"""

from typing import NamedTuple

import numpy as np

from torchhw.errors import InputError
from torchhw.runtime.native import MAX_INDEX, Index, Native

NOT_FOUND = 0  # position 0 belongs to no row that is searched
mark_rows, _intersect = (Native("torchhw.lm.sorted_rows", name) for name in ("mark_rows", "intersect"))


class Rows(NamedTuple):
    """Row r is `values[starts[r]:starts[r + 1]]`. The marks make a search take constant time."""

    starts: np.ndarray
    values: np.ndarray
    marks: np.ndarray

    @classmethod
    def of(cls, starts: np.ndarray, values: np.ndarray, size: int) -> "Rows":
        """All values must be below `size`."""
        rows = cls(starts, values, np.empty(starts[-1], np.uint64))
        mark_rows(starts, values, size, rows.marks)
        return rows

    def lengths(self, which: np.ndarray) -> np.ndarray:
        return np.asarray(self.starts[1:].take(which) - self.starts.take(which))


def starts_of(rows: np.ndarray, row_count: int, first: int = 0) -> np.ndarray:
    """The starts of rows laid out from position `first`, given each item's row."""
    starts = np.full(row_count + 1, first, Index)
    starts[1:] += np.bincount(rows, minlength=row_count).cumsum(dtype=Index)
    return starts


class Overlap(NamedTuple):
    """The values that pairs of rows have in common.

    Pair p has the terms `starts[p]:starts[p + 1]`. For term t, `left[t]` and `right[t]` are the positions of
    the common value in the two rows.
    """

    starts: np.ndarray
    left: np.ndarray
    right: np.ndarray


def overlap(left: Rows, left_rows: np.ndarray, right: Rows, right_rows: np.ndarray) -> Overlap:
    """Intersect the rows `left_rows[p]` of `left` and `right_rows[p]` of `right`, for each p."""
    # Only the pages that are written take memory, so ask for the worst case.
    room = min(int(np.minimum(left.lengths(left_rows), right.lengths(right_rows)).sum()) + 1, MAX_INDEX)
    found = Overlap(np.zeros(len(left_rows) + 1, Index), np.empty(room, Index), np.empty(room, Index))
    terms = int(_intersect(left, left_rows.astype(Index), right, right_rows.astype(Index), found))
    if terms < 0:
        raise InputError(f"the text has more than {MAX_INDEX:,} terms that join two tokens of context")
    return Overlap(found.starts, found.left[:terms], found.right[:terms])
