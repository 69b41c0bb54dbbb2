"""The kernels that search and intersect the sorted rows of rows.py.

A long row can be searched in constant time with *marks*, which form a bitmap of its values. Mark i is a
64-bit word that covers the values 32 i to 32 i + 31. Its low half has a bit for each of those that is in the
row, and its high half holds the position of the first. Counting the bits below a value then gives its
position.

A row has no more marks than values, so its marks are stored at its own positions, in an array parallel to
`values`. A value beyond the last mark falls back to binary search. That is rare, as frequent tokens have
small ids.
"""

import numpy as np

from torchhw.lm.rows import NOT_FOUND as NOT_FOUND
from torchhw.lm.rows import Overlap, Rows
from torchhw.runtime.intrinsics import count_ones, prefetch
from torchhw.runtime.jit import Whole, helper

MARK_BITS = np.uint64(5)  # a mark describes 2⁵ values
_WITHIN_MARK, _HIGH_HALF, _ONE = np.uint64(31), np.uint64(32), np.uint64(1)


@helper
def fetch(array: np.ndarray, index: Whole) -> None:
    """Start to load an item into the cache. An index out of range does no harm."""
    prefetch(np.int64(array.ctypes.data) + np.int64(index) * array.itemsize)


@helper
def find(starts: np.ndarray, values: np.ndarray, row: Whole, value: int) -> int:
    """The position of `value` in a row, or NOT_FOUND."""
    return find_between(values, starts[np.uint64(row)], starts[np.uint64(row + 1)], value)


@helper
def find_between(values: np.ndarray, start: Whole, stop: Whole, value: int) -> int:
    low = np.uint64(start)
    size = np.uint64(stop) - low
    if size == 0:
        return NOT_FOUND
    while size > 1:  # without branches on the data, which would be mispredicted half the time
        half = size >> np.uint64(1)
        low += half * np.uint64(values[low + half] <= value)
        size -= half
    return np.int64(low) if values[low] == value else NOT_FOUND  # type: ignore[return-value]


@helper
def mark_rows(starts: np.ndarray, values: np.ndarray, size: int, marks: np.ndarray) -> int:
    """Fill in the marks of every row. All values are below `size`."""
    most = (np.uint64(size) >> MARK_BITS) + _ONE
    for row in range(len(starts) - 1):
        start, stop = np.uint64(starts[row]), np.uint64(starts[row + 1])
        position = start
        for mark in range(min(stop - start, most)):
            word = position << _HIGH_HALF
            while position < stop and np.uint64(values[position]) >> MARK_BITS == mark:
                word |= _ONE << (np.uint64(values[position]) & _WITHIN_MARK)
                position += _ONE
            marks[start + mark] = word
    return 0


@helper
def find_marked(starts: np.ndarray, values: np.ndarray, marks: np.ndarray, row: int, token: int) -> np.uint64:
    """Return the same as `find`, for a row that has marks."""
    start, stop = np.uint64(starts[np.uint64(row)]), np.uint64(starts[np.uint64(row + 1)])
    place = start + (np.uint64(token) >> MARK_BITS)
    if place >= stop:
        return np.uint64(find_between(values, start, stop, token))
    mark, bit = marks[place], np.uint64(token) & _WITHIN_MARK
    position = (mark >> _HIGH_HALF) + count_ones(mark & ((_ONE << bit) - _ONE))
    return position * (mark >> bit & _ONE)  # type: ignore[no-any-return]


@helper
def intersect(left: Rows, left_rows: np.ndarray, right: Rows, right_rows: np.ndarray, found: Overlap) -> int:
    """Fill `found`, and return its number of terms, or -1 if it has no room for them."""
    terms = np.uint64(0)
    for pair in range(np.uint64(len(left_rows))):
        rows, row, others, other = left, left_rows[pair], right, right_rows[pair]
        walked, searched = found.left, found.right
        if rows.starts[row + _ONE] - rows.starts[row] > others.starts[other + _ONE] - others.starts[other]:
            rows, row, walked, others, other, searched = others, other, searched, rows, row, walked
        if terms + rows.starts[row + _ONE] - rows.starts[row] >= len(walked):
            return -1
        # Walk the shorter row. To avoid a branch, every value is written as a term, and the count of terms
        # goes up only if the value was found in the other row.
        for position in range(rows.starts[row], rows.starts[row + _ONE]):
            match = find_marked(others.starts, others.values, others.marks, other, rows.values[position])
            walked[terms], searched[terms] = position, match
            terms += np.uint64(match != NOT_FOUND)
        found.starts[pair + _ONE] = terms
    return np.int64(terms)  # type: ignore[return-value]
