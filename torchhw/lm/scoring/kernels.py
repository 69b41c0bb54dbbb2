"""A sparse model's log probabilities, from its `Tables`."""

import numpy as np

from torchhw.lm.blocks import MAX_CONTEXT
from torchhw.lm.scoring.tables import Tables
from torchhw.lm.sparse.search import child_of, last_node, skip_node, token_before, vocab_size
from torchhw.lm.sparse.sorted_rows import NOT_FOUND, find, find_between
from torchhw.lm.sparse.trie import ROOT
from torchhw.lm.vocabulary import BOUNDARY_ID
from torchhw.runtime.intrinsics import count_ones, stack_words, vector_at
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
def context_nodes(tables: Tables, ids: np.ndarray, event: int, nodes: np.ndarray) -> int:
    """Write the nodes of an event's context to `nodes`, and return how many: the skip node, then each level's."""
    trie, last, before_last = tables.trie, token_before(ids, event, 0), token_before(ids, event, 1)
    nodes[0], nodes[1] = skip_node(before_last), last_node(vocab_size(trie), last)
    node = np.int64(find_marked(trie.child_starts, trie.tokens, tables.child_marks, nodes[1], before_last))
    count = 2
    while node != ROOT:
        nodes[np.uint64(count)] = node
        node = child_of(trie, node, token_before(ids, event, count)) if count < tables.context else ROOT
        count += 1
    return count


@helper
def logit_of(tables: Tables, nodes: np.ndarray, count: int, outcome: int) -> float:
    trie, weights = tables.trie, tables.weights
    skip, entry = find_entry(tables, nodes[0], outcome), find_entry(tables, nodes[1], outcome)
    logit = np.float64(weights[np.uint64(outcome)])
    logit += weights[skip] if skip != NOT_FOUND else 0.0
    logit += weights[entry] if entry != NOT_FOUND else 0.0
    # A longer context has only outcomes that the shorter one has, if that has any.
    if entry != NOT_FOUND or trie.entry_starts[nodes[1]] == trie.entry_starts[nodes[1] + 1]:
        for level in range(2, count):
            found = find(trie.entry_starts, trie.outcomes, nodes[np.uint64(level)], outcome)
            if found == NOT_FOUND:
                break
            logit += weights[np.uint64(found)]
    return logit  # type: ignore[return-value]


@helper
def total_of(tables: Tables, nodes: np.ndarray, count: int) -> float:
    total = np.float64(tables.totals[np.uint64(nodes[np.uint64(count - 1)])])
    is_new_pair = count == 2
    if is_new_pair and len(tables.cross_rows):
        total += tables.totals[np.uint64(nodes[0])] + _cross_term(tables, nodes[0], nodes[1])
    return total  # type: ignore[return-value]


@helper
def _cross_term(tables: Tables, skip: int, last: int) -> float:
    starts, outcomes, rows = tables.trie.entry_starts, tables.trie.outcomes, tables.cross_rows
    last_is_longer = starts[last + 1] - starts[last] > starts[skip + 1] - starts[skip]
    longer, shorter = (last, skip) if last_is_longer else (skip, last)
    total = 0.0
    for entry in range(starts[shorter], starts[shorter + 1]):
        total += rows[entry] * rows[find_entry(tables, longer, outcomes[entry])]
    return total


@helper
def log_probability(tables: Tables, ids: np.ndarray, event: int, nodes: np.ndarray) -> float:
    """Of `ids[event]`, after the ids before it. `nodes` is room to work in."""
    count = context_nodes(tables, ids, event, nodes)
    return logit_of(tables, nodes, count, ids[np.uint64(event)]) - np.log(total_of(tables, nodes, count))  # type: ignore[no-any-return]


@helper
def score_events(tables: Tables, ids: np.ndarray, start: int, stop: int, scores: np.ndarray) -> int:
    nodes = vector_at(stack_words(MAX_CONTEXT + 1), MAX_CONTEXT + 1, np.int64)
    for event in range(start, stop):
        scores[event] = log_probability(tables, ids, event, nodes)
    return 0


@helper
def score_last(tables: Tables, packed_ids: np.ndarray) -> float:
    """The log probability of the last of some int32 ids, or NaN if one is not a token's."""
    ids = vector_at(np.int64(packed_ids.ctypes.data), len(packed_ids) // 4, np.int32)
    for place in range(len(ids)):
        if not 0 <= ids[place] < vocab_size(tables.trie):
            return np.nan
    nodes = vector_at(stack_words(MAX_CONTEXT + 1), MAX_CONTEXT + 1, np.int64)
    return log_probability(tables, ids, len(ids) - 1, nodes)


@helper
def score_next(tables: Tables, recent: np.ndarray, token: int, nodes: np.ndarray) -> float:
    """For text that is read token by token. `recent` holds the context and one id more, and moves on by one."""
    for place in range(tables.context):
        recent[np.uint64(place)] = recent[np.uint64(place + 1)]
    recent[np.uint64(tables.context)] = token
    return log_probability(tables, recent, tables.context, nodes)


@helper
def start_line(recent: np.ndarray) -> None:
    recent[:] = BOUNDARY_ID


@helper
def fill_logits(tables: Tables, ids: np.ndarray, length: int, rows: int, logits: np.ndarray) -> int:
    """Add each context's weights to a row of `logits`. `ids` has a row of `length` for each."""
    starts, outcomes, width = tables.trie.entry_starts, tables.trie.outcomes, len(logits) // rows
    nodes = vector_at(stack_words(MAX_CONTEXT + 1), MAX_CONTEXT + 1, np.int64)
    for row in range(rows):
        for level in range(context_nodes(tables, ids[row * length :], length, nodes)):
            for entry in range(starts[nodes[level]], starts[nodes[level] + 1]):
                logits[np.uint64(row * width + outcomes[entry])] += tables.weights[entry]
    return 0
