"""Kernels on sorted rows: row r is `values[starts[r]:starts[r + 1]]`."""

from typing import NamedTuple

import numpy as np

from torchhw.errors import InputError
from torchhw.lm.sparse.trie import MAX_INDEX, Index
from torchhw.runtime.jit import Whole, helper, kernel

NOT_FOUND = 0  # position 0 belongs to a row that is never searched
_SEARCH_COST = 12  # a binary search takes about as long as looking up this many values in a table


def starts_of(rows: np.ndarray, row_count: int, first: int = 0) -> np.ndarray:
    """The starts of rows laid out from position `first`, given each item's row."""
    starts = np.full(row_count + 1, first, Index)
    starts[1:] += np.bincount(rows, minlength=row_count).cumsum(dtype=Index)
    return starts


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


class Overlap(NamedTuple):
    """For pair p and t in `starts[p]:starts[p + 1]`, positions `left[t]` and `right[t]` hold one value."""

    starts: np.ndarray
    left: np.ndarray
    right: np.ndarray


def overlap(
    starts: np.ndarray, values: np.ndarray, left: np.ndarray, right: np.ndarray, size: int
) -> Overlap:
    """The values below `size` that rows `left[p]` and `right[p]` share. Fastest with equal lefts adjacent."""
    left, right = left.astype(np.int64), right.astype(np.int64)
    most = int(np.minimum(starts[left + 1] - starts[left], starts[right + 1] - starts[right]).sum())
    # Only the pages that are written take memory, so ask for the worst case and shrink afterwards.
    room = min(most + 1, MAX_INDEX)
    found = Overlap(np.zeros(len(left) + 1, Index), np.empty(room, Index), np.empty(room, Index))
    position_of = np.zeros(size, Index)
    terms = _intersect(starts, values, left, right, position_of, found)
    if terms < 0:
        raise InputError(f"the text has more than {MAX_INDEX:,} terms that join two tokens of context")
    found.left.resize(terms, refcheck=False)
    found.right.resize(terms, refcheck=False)
    return found


@kernel
def _intersect(
    starts: np.ndarray,
    values: np.ndarray,
    lefts: np.ndarray,
    rights: np.ndarray,
    position_of: np.ndarray,
    found: Overlap,
) -> int:
    """Fill `found`, and return its number of terms, or -1 if they are too many.

    `position_of` holds each value's position in the left row. Stale positions lie outside that row.
    """
    term_starts, left_terms, right_terms = found
    terms = 0
    for pair in range(len(lefts)):
        left, right = lefts[pair], rights[pair]
        low, high = starts[left], starts[left + 1]
        if terms + high - low >= MAX_INDEX:
            return -1
        if pair == 0 or left != lefts[pair - 1]:
            for position in range(low, high):
                position_of[values[position]] = position
        # Each loop writes a term whether or not it matches, and keeps it only if it does.
        if starts[right + 1] - starts[right] < _SEARCH_COST * (high - low):
            for position in range(starts[right], starts[right + 1]):
                match = position_of[values[position]]
                left_terms[np.uint64(terms)], right_terms[np.uint64(terms)] = match, position
                terms += (match >= low) & (match < high)
        else:
            for position in range(low, high):
                match = find(starts, values, right, values[position])
                left_terms[terms], right_terms[terms] = position, match
                terms += match != NOT_FOUND
        term_starts[pair + 1] = terms
    return terms
