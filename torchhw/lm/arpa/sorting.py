"""The kernels with which back_off.py sorts its items by context.

An item is an *event* of 64 bits: its position among the words in the high half, and its outcome in the low.
"""

from typing import NamedTuple

import numpy as np

from torchhw.lm.sparse.search import token_before
from torchhw.lm.sparse.trie import token_type
from torchhw.runtime.jit import helper, kernel
from torchhw.runtime.native import Index

PLACE_SHIFT, OUTCOME_MASK = np.uint64(32), np.uint64(2**32 - 1)
_MOST_FOR_INSERTION = 32  # a larger group is sorted by digits
_DIGIT_BITS = 8
_DIGITS = 1 << _DIGIT_BITS


class Groups(NamedTuple):
    """Runs of events that share a context.

    Group g is `events[starts[g]:starts[g] + sizes[g]]`. It was split from the group `parents[g]`, and its
    events have `tokens[g]` as their next older token.
    """

    starts: np.ndarray
    sizes: np.ndarray
    tokens: np.ndarray
    parents: np.ndarray

    @classmethod
    def empty(cls, count: int, vocab_size: int) -> "Groups":
        starts, sizes, parents = (np.empty(count, Index) for _ in range(3))
        return cls(starts, sizes, np.empty(count, token_type(vocab_size)), parents)

    def first(self, count: int) -> "Groups":
        return Groups(*(array[:count] for array in self))


def subdivide(events: np.ndarray, groups: Groups, ids: np.ndarray, lag: int, vocab_size: int) -> Groups:
    """Sort each group by its events' tokens at `lag`, and give the groups that result."""
    # Only the pages that are written take memory, so ask for the worst case.
    children, largest = Groups.empty(int(groups.sizes.sum()), vocab_size), int(groups.sizes.max(initial=0))
    keys, spare_keys = np.empty((2, largest), Index)
    scratch = _Scratch(keys, spare_keys, np.empty(largest, np.uint64), np.empty(_DIGITS, Index))
    bits = (vocab_size - 1).bit_length()
    return children.first(_subdivide(events, groups.starts, groups.sizes, ids, lag, bits, scratch, children))


class _Scratch(NamedTuple):
    keys: np.ndarray
    spare_keys: np.ndarray
    spare_events: np.ndarray
    places: np.ndarray  # by digit


@kernel
def _subdivide(
    events: np.ndarray,
    starts: np.ndarray,
    sizes: np.ndarray,
    ids: np.ndarray,
    lag: int,
    bits: int,
    scratch: _Scratch,
    children: Groups,
) -> int:
    keys, count = scratch.keys, np.uint64(0)
    for parent in range(len(starts)):
        start, size = starts[parent], sizes[parent]
        for member in range(size):
            keys[member] = token_before(ids, np.int64(events[start + member] >> PLACE_SHIFT), lag)
        if size <= _MOST_FOR_INSERTION:
            _insertion_sort(events, start, size, keys)
        else:
            _digit_sort(events, start, size, bits, scratch)
        first = np.uint32(0)
        for member in range(size):
            if member + 1 == size or keys[member + np.uint32(1)] != keys[member]:
                children.starts[count], children.sizes[count] = start + first, member + 1 - first
                children.tokens[count], children.parents[count] = keys[member], parent
                first = np.uint32(member + 1)
                count += np.uint64(1)
    return np.int64(count)  # type: ignore[return-value]


@helper
def _insertion_sort(events: np.ndarray, start: np.uint32, size: np.uint32, keys: np.ndarray) -> None:
    one = np.uint64(1)
    for member in range(one, np.uint64(size)):
        key, event, place = keys[member], events[start + member], np.uint64(member)
        while place > 0 and keys[place - one] > key:
            keys[place], events[start + place] = keys[place - one], events[start + place - one]
            place -= one
        keys[place], events[start + place] = key, event


@helper
def _digit_sort(events: np.ndarray, start: np.uint32, size: np.uint32, bits: int, scratch: _Scratch) -> None:
    """A radix sort: one stable counting sort for each byte of the keys, starting with the lowest."""
    keys, spare_keys, spare_events, places = scratch
    for shift in range(0, bits, _DIGIT_BITS):
        places[:] = 0
        for member in range(size):
            places[np.uint8(keys[member] >> shift)] += 1
        total = 0
        for digit in range(_DIGITS):
            places[digit], total = total, total + places[digit]
        for member in range(size):
            digit = np.uint8(keys[member] >> shift)  # type: ignore[assignment]
            spare_keys[places[digit]], spare_events[places[digit]] = keys[member], events[start + member]
            places[digit] += 1
        for member in range(size):
            keys[member], events[start + member] = spare_keys[member], spare_events[member]
