"""Finding a context's nodes, entries and total in `Tables`."""

import numpy as np

from torchhw.lm.scoring.tables import Tables
from torchhw.lm.sparse.search import child_of, last_node, skip_node, token_before, vocab_size
from torchhw.lm.sparse.sorted_rows import find_between
from torchhw.lm.sparse.trie import ROOT
from torchhw.runtime.intrinsics import count_ones, prefetch
from torchhw.runtime.jit import helper

_MARK_BITS = np.uint64(5)  # a mark describes 2⁵ tokens
_WITHIN_MARK, _HIGH_HALF, _ONE = np.uint64(31), np.uint64(32), np.uint64(1)


@helper
def mark_rows(starts: np.ndarray, values: np.ndarray, size: int, marks: np.ndarray) -> int:
    most = (np.uint64(size) >> _MARK_BITS) + _ONE
    for row in range(len(starts) - 1):
        start, stop = np.uint64(starts[row]), np.uint64(starts[row + 1])
        position = start
        for mark in range(min(stop - start, most)):
            word = position << _HIGH_HALF
            while position < stop and np.uint64(values[position]) >> _MARK_BITS == mark:
                word |= _ONE << (np.uint64(values[position]) & _WITHIN_MARK)
                position += _ONE
            marks[start + mark] = word
    return 0


@helper
def find_marked(starts: np.ndarray, values: np.ndarray, marks: np.ndarray, row: int, token: int) -> np.uint64:
    """`find`, in a row of a last node or a skip node."""
    start, stop = np.uint64(starts[np.uint64(row)]), np.uint64(starts[np.uint64(row + 1)])
    place = start + (np.uint64(token) >> _MARK_BITS)
    if place >= stop:
        return np.uint64(find_between(values, start, stop, token))
    mark, bit = marks[place], np.uint64(token) & _WITHIN_MARK
    position = (mark >> _HIGH_HALF) + count_ones(mark & ((_ONE << bit) - _ONE))
    return position * (mark >> bit & _ONE)  # type: ignore[no-any-return]


@helper
def find_entry(tables: Tables, node: int, outcome: int) -> np.uint64:
    """The same as `find_marked`, among entries."""
    return find_marked(tables.trie.entry_starts, tables.trie.outcomes, tables.entry_marks, node, outcome)


@helper
def find_pair(tables: Tables, last: int, before_last: int) -> int:
    """The child of a last node, or ROOT."""
    trie = tables.trie
    return np.int64(find_marked(trie.child_starts, trie.tokens, tables.child_marks, last, before_last))  # type: ignore[return-value]


@helper
def fetch(array: np.ndarray, index: int) -> None:
    """Start to load an item into the cache. An index out of range does no harm."""
    prefetch(np.int64(array.ctypes.data) + np.int64(index) * array.itemsize)


@helper
def fetch_mark(starts: np.ndarray, marks: np.ndarray, row: int, token: int) -> None:
    fetch(marks, starts[np.uint64(row)] + (np.uint64(token) >> _MARK_BITS))


@helper
def context_nodes(tables: Tables, ids: np.ndarray, event: int, nodes: np.ndarray) -> int:
    """Write an event's skip node to `nodes`, and then its node of each level. Returns how many."""
    trie, last, before_last = tables.trie, token_before(ids, event, 0), token_before(ids, event, 1)
    nodes[0], nodes[1] = skip_node(before_last), last_node(vocab_size(trie), last)
    count, node = 2, find_pair(tables, nodes[1], before_last)
    while node != ROOT:
        nodes[np.uint64(count)] = node
        node = child_of(trie, node, token_before(ids, event, count)) if count < tables.context else ROOT
        count += 1
    return count


@helper
def total_of(tables: Tables, skip: int, last: int, deepest: int) -> float:
    """The total of a context with these nodes."""
    total, is_new_pair = np.float64(tables.totals[np.uint64(deepest)]), deepest == last
    if is_new_pair and len(tables.cross_rows):
        total += tables.totals[np.uint64(skip)] + _cross_term(tables, skip, last)
    return total


@helper
def _cross_term(tables: Tables, skip: int, last: int) -> float:
    starts, outcomes, rows = tables.trie.entry_starts, tables.trie.outcomes, tables.cross_rows
    last_is_longer = starts[last + 1] - starts[last] > starts[skip + 1] - starts[skip]
    longer, shorter = (last, skip) if last_is_longer else (skip, last)
    total = 0.0
    for entry in range(starts[shorter], starts[shorter + 1]):
        total += rows[entry] * rows[find_entry(tables, longer, outcomes[entry])]
    return total
