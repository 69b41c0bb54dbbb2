"""A sparse model's log probabilities, from its `Tables`.

Scoring an event is a chain of reads, most of which miss the cache. So a *batch* of events takes each link of
the chain together, and fetches what the next link will read.
"""

from typing import NamedTuple

import numpy as np

from torchhw.lm.blocks import MAX_CONTEXT
from torchhw.lm.scoring.lookups import context_nodes, fetch_mark, find_entry, find_pair, total_of
from torchhw.lm.scoring.tables import Tables
from torchhw.lm.sparse.search import child_of, last_node, skip_node, token_before, vocab_size
from torchhw.lm.sparse.sorted_rows import NOT_FOUND, fetch, find
from torchhw.lm.sparse.trie import PAIR_LEVEL, ROOT
from torchhw.runtime.intrinsics import stack_words, vector_at
from torchhw.runtime.jit import Whole, helper

BATCH = 64
BATCH_WORDS = 6 * BATCH  # the room that one needs


class _Batch(NamedTuple):
    """Each array but `going` is by event of the batch."""

    skips: np.ndarray  # nodes
    lasts: np.ndarray
    deepest: np.ndarray
    skip_entries: np.ndarray
    entries: np.ndarray  # the outcome's, at the deepest node
    going: np.ndarray  # the events whose contexts may go deeper


@helper
def score_batch(
    tables: Tables, ids: np.ndarray, first: int, count: int, room: int, scores: np.ndarray
) -> None:
    """Write the log probabilities of `count` events from `first` to the start of `scores`.

    `room` is the address of BATCH_WORDS words to work in.
    """
    words = vector_at(room, BATCH_WORDS, np.int64)
    batch = _Batch(
        words, words[BATCH:], words[2 * BATCH :], words[3 * BATCH :], words[4 * BATCH :], words[5 * BATCH :]
    )
    _start(tables, ids, first, count, batch)
    going = _find_pairs(tables, ids, first, count, batch)
    for event in range(np.uint64(count)):
        scores[event] = np.float64(tables.weights[np.uint32(ids[np.uint64(first) + event])])
        scores[event] += _weight(tables, batch.skip_entries[event]) + _weight(tables, batch.entries[event])
    for level in range(PAIR_LEVEL, tables.context):
        going = _go_deeper(tables, ids, first, level, going, batch, scores)
    for event in range(np.uint64(count)):
        scores[event] -= np.log(
            total_of(tables, batch.skips[event], batch.lasts[event], batch.deepest[event])
        )


@helper
def _weight(tables: Tables, entry: int) -> float:
    weight = np.float64(tables.weights[np.uint64(entry)])
    return weight if entry != NOT_FOUND else 0.0


@helper
def _start(tables: Tables, ids: np.ndarray, first: int, count: int, batch: _Batch) -> None:
    trie = tables.trie
    for event in range(np.uint64(count)):
        place = first + np.int64(event)
        before_last, outcome = token_before(ids, place, 1), ids[np.uint64(place)]
        skip = batch.skips[event] = skip_node(before_last)
        last = batch.lasts[event] = last_node(vocab_size(trie), token_before(ids, place, 0))
        fetch_mark(trie.entry_starts, tables.entry_marks, skip, outcome)
        fetch_mark(trie.entry_starts, tables.entry_marks, last, outcome)
        fetch_mark(trie.child_starts, tables.child_marks, last, before_last)


@helper
def _find_pairs(tables: Tables, ids: np.ndarray, first: int, count: int, batch: _Batch) -> int:
    """Also the entries of the skip and last nodes. Returns how many events have a pair."""
    going = 0
    for event in range(np.uint64(count)):
        skip, last, outcome = batch.skips[event], batch.lasts[event], ids[np.uint64(first) + event]
        batch.skip_entries[event] = find_entry(tables, skip, outcome) if len(tables.cross_rows) else NOT_FOUND
        batch.entries[event] = find_entry(tables, last, outcome)
        fetch(tables.weights, batch.skip_entries[event])
        fetch(tables.weights, batch.entries[event])
        batch.deepest[event] = last
        going = _enter(tables, find_pair(tables, last, skip - skip_node(0)), event, going, batch)
    return going


@helper
def _enter(tables: Tables, node: int, event: Whole, going: int, batch: _Batch) -> int:
    """Make `node` an event's deepest, and list the event among those that are going on; unless it is ROOT."""
    fetch(tables.trie.entry_starts, node)
    fetch(tables.trie.child_starts, node)
    fetch(tables.totals, node)
    batch.deepest[event] = node if node != ROOT else batch.deepest[event]
    batch.going[np.uint64(going)] = event
    return going + (node != ROOT)


@helper
def _go_deeper(
    tables: Tables, ids: np.ndarray, first: int, level: int, going: int, batch: _Batch, scores: np.ndarray
) -> int:
    """Add the weights of one level, and find the next level's nodes. Returns how many events have one."""
    trie, still_going = tables.trie, 0
    for place in range(np.uint64(going)):
        node = np.uint64(batch.deepest[np.uint64(batch.going[place])])
        middle = (trie.entry_starts[node] + trie.entry_starts[node + np.uint64(1)]) >> 1
        fetch(trie.outcomes, middle)
        fetch(tables.weights, middle)
        fetch(trie.tokens, trie.child_starts[min(node, np.uint64(len(trie.child_starts) - 1))])
    has_last_entries = trie.entry_starts[last_node(vocab_size(trie), 0)] < len(tables.entry_marks)
    for place in range(np.uint64(going)):
        event = np.uint64(batch.going[place])
        node = batch.deepest[event]
        # A longer context has only outcomes that the shorter one has, if that has any weights.
        if batch.entries[event] != NOT_FOUND or not has_last_entries:
            batch.entries[event] = find(trie.entry_starts, trie.outcomes, node, ids[np.uint64(first) + event])
            scores[event] += _weight(tables, batch.entries[event])
        if level + 1 < tables.context:
            older = token_before(ids, first + np.int64(event), level + 1)
            still_going = _enter(tables, child_of(trie, node, older), event, still_going, batch)
    return still_going


@helper
def score_events(tables: Tables, ids: np.ndarray, start: int, stop: int, scores: np.ndarray) -> int:
    room = stack_words(BATCH_WORDS)
    for first in range(start, stop, BATCH):
        score_batch(tables, ids, first, min(BATCH, stop - first), room, scores[first:])
    return 0


@helper
def score_last(tables: Tables, packed_ids: np.ndarray) -> float:
    """The log probability of the last of some int32 ids, or NaN if one is not a token's."""
    ids = vector_at(np.int64(packed_ids.ctypes.data), len(packed_ids) // 4, np.int32)
    for place in range(len(ids)):
        if not 0 <= ids[place] < vocab_size(tables.trie):
            return np.nan
    score = vector_at(stack_words(1), 1, np.float64)
    score_batch(tables, ids, len(ids) - 1, 1, stack_words(BATCH_WORDS), score)
    return score[0]  # type: ignore[no-any-return]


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
