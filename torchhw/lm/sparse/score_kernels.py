"""The kernels that look up a sparse model's log probabilities and logits in its `SparseWeights`.

Scoring one event is a walk down the tree. Each read depends on the one before, and most miss the processor's
cache. So events are scored in *chunks* of 64 that walk down together, one level at a time. While the other
events take their turn, the memory that an event will need next is prefetched.
"""

from typing import NamedTuple

import numpy as np

from torchhw.lm.features import MAX_CONTEXT
from torchhw.lm.sorted_rows import MARK_BITS, NOT_FOUND, fetch, find, find_marked
from torchhw.lm.sparse.search import child_of, last_node, skip_node, token_before, vocab_size
from torchhw.lm.sparse.trie import PAIR_LEVEL, ROOT
from torchhw.lm.sparse.weights import SparseWeights
from torchhw.runtime.intrinsics import stack_words, vector_at
from torchhw.runtime.jit import Whole, helper

CHUNK = 64
CHUNK_WORDS = 6 * CHUNK  # the scratch space for one chunk, in 64-bit words


class _Chunk(NamedTuple):
    """Where each event of a chunk has got to. Every array except `active` is indexed by event."""

    skips: np.ndarray  # each event's skip node
    lasts: np.ndarray
    deepest: np.ndarray
    skip_entries: np.ndarray
    entries: np.ndarray  # the outcome's entry at the deepest node, or NOT_FOUND
    active: np.ndarray  # a list of the events that are still walking down the tree


@helper
def score_chunk(
    sparse: SparseWeights, ids: np.ndarray, first: int, count: int, room: int, scores: np.ndarray
) -> None:
    """Score the `count` events that begin at `ids[first]`, and write the results to `scores[:count]`.

    `room` is the address of CHUNK_WORDS words of scratch space.
    """
    words = vector_at(room, CHUNK_WORDS, np.int64)
    chunk = _Chunk(
        words, words[CHUNK:], words[2 * CHUNK :], words[3 * CHUNK :], words[4 * CHUNK :], words[5 * CHUNK :]
    )
    _find_short_contexts(sparse, ids, first, count, chunk)
    active = _find_pairs(sparse, ids, first, count, chunk)
    for event in range(np.uint64(count)):
        scores[event] = np.float64(sparse.weights[np.uint32(ids[np.uint64(first) + event])])
        scores[event] += _weight(sparse, chunk.skip_entries[event]) + _weight(sparse, chunk.entries[event])
    for level in range(PAIR_LEVEL, sparse.context):
        _prefetch_level(sparse, active, chunk)
        active = _score_level(sparse, ids, first, level, active, chunk, scores)
    for event in range(np.uint64(count)):
        scores[event] -= np.log(
            normaliser_of(sparse, chunk.skips[event], chunk.lasts[event], chunk.deepest[event])
        )


@helper
def _weight(sparse: SparseWeights, entry: int) -> float:
    weight = np.float64(sparse.weights[np.uint64(entry)])
    return weight if entry != NOT_FOUND else 0.0


@helper
def _find_short_contexts(
    sparse: SparseWeights, ids: np.ndarray, first: int, count: int, chunk: _Chunk
) -> None:
    """Find each event's skip node and last node, and prefetch what `_find_pairs` will read."""
    trie = sparse.trie
    for event in range(np.uint64(count)):
        place = first + np.int64(event)
        before_last, outcome = token_before(ids, place, 1), ids[np.uint64(place)]
        skip = chunk.skips[event] = skip_node(before_last)
        last = chunk.lasts[event] = last_node(vocab_size(trie), token_before(ids, place, 0))
        _fetch_mark(trie.entry_starts, sparse.entry_marks, skip, outcome)
        _fetch_mark(trie.entry_starts, sparse.entry_marks, last, outcome)
        _fetch_mark(trie.child_starts, sparse.child_marks, last, before_last)


@helper
def _find_pairs(sparse: SparseWeights, ids: np.ndarray, first: int, count: int, chunk: _Chunk) -> int:
    """Find each outcome's entries at the skip and last nodes, then each event's pair.

    Return how many have one.
    """
    active = 0
    for event in range(np.uint64(count)):
        skip, last, outcome = chunk.skips[event], chunk.lasts[event], ids[np.uint64(first) + event]
        chunk.skip_entries[event] = find_entry(sparse, skip, outcome) if len(sparse.cross_rows) else NOT_FOUND
        chunk.entries[event] = find_entry(sparse, last, outcome)
        fetch(sparse.weights, chunk.skip_entries[event])
        fetch(sparse.weights, chunk.entries[event])
        chunk.deepest[event] = last
        pair = _find_pair(sparse, last, skip - skip_node(0)) if sparse.context > PAIR_LEVEL else ROOT
        active = _descend(sparse, pair, event, active, chunk)
    return active


@helper
def _descend(sparse: SparseWeights, node: int, event: Whole, active: int, chunk: _Chunk) -> int:
    """Move an event down to `node` and append it to the active list. Return the list's new length.

    Nothing changes if `node` is ROOT, which means that the tree has no such context.
    """
    fetch(sparse.trie.entry_starts, node)
    fetch(sparse.trie.child_starts, node)
    fetch(sparse.normalisers, node)
    chunk.deepest[event] = node if node != ROOT else chunk.deepest[event]
    chunk.active[np.uint64(active)] = event
    return active + (node != ROOT)


@helper
def _prefetch_level(sparse: SparseWeights, active: int, chunk: _Chunk) -> None:
    """Start loading what `_score_level` will read: the middle of each node's entries, and its first child."""
    trie = sparse.trie
    last_row = np.uint64(len(trie.child_starts) - 1)  # the deepest nodes have no row of children
    for place in range(np.uint64(active)):
        node = np.uint64(chunk.deepest[np.uint64(chunk.active[place])])
        middle = (trie.entry_starts[node] + trie.entry_starts[node + np.uint64(1)]) >> 1
        fetch(trie.outcomes, middle)
        fetch(sparse.weights, middle)
        fetch(trie.tokens, trie.child_starts[min(node, last_row)])


@helper
def _score_level(
    sparse: SparseWeights,
    ids: np.ndarray,
    first: int,
    level: int,
    active: int,
    chunk: _Chunk,
    scores: np.ndarray,
) -> int:
    """Add this level's weight to each active event's score, and move the event down to the next level.

    The events that have a node there stay in `chunk.active`, and their number is returned.
    """
    trie, still_active = sparse.trie, 0
    # `entry_marks` ends with the last nodes' entries. With "outer" features there are none.
    last_nodes_have_entries = trie.entry_starts[last_node(vocab_size(trie), 0)] < len(sparse.entry_marks)
    for place in range(np.uint64(active)):
        event = np.uint64(chunk.active[place])
        node = chunk.deepest[event]
        # An outcome that was never seen after the shorter context was never seen after this one either.
        may_have_entry = chunk.entries[event] != NOT_FOUND or not last_nodes_have_entries
        if may_have_entry:
            outcome = ids[np.uint64(first) + event]
            chunk.entries[event] = find(trie.entry_starts, trie.outcomes, node, outcome)
            scores[event] += _weight(sparse, chunk.entries[event])
        if level + 1 < sparse.context:
            child = child_of(trie, node, token_before(ids, first + np.int64(event), level + 1))
            still_active = _descend(sparse, child, event, still_active, chunk)
    return still_active


@helper
def score_events(sparse: SparseWeights, ids: np.ndarray, start: int, stop: int, scores: np.ndarray) -> int:
    """Write the log probabilities of the events `start:stop` to the same places in `scores`."""
    room = stack_words(CHUNK_WORDS)
    for first in range(start, stop, CHUNK):
        score_chunk(sparse, ids, first, min(CHUNK, stop - first), room, scores[first:])
    return 0


@helper
def fill_distributions(
    sparse: SparseWeights, ids: np.ndarray, length: int, rows: int, logs: np.ndarray
) -> int:
    """Write each context's log probabilities to its row of `logs`. `ids` has `length` ids for each row."""
    starts, outcomes, width = sparse.trie.entry_starts, sparse.trie.outcomes, len(logs) // rows
    nodes = vector_at(stack_words(MAX_CONTEXT + 1), MAX_CONTEXT + 1, np.int64)
    for row in range(rows):
        count, own = context_nodes(sparse, ids[row * length :], length, nodes), logs[row * width :]
        log_normaliser = np.log(normaliser_of(sparse, nodes[0], nodes[1], nodes[count - 1]))
        for token in range(np.uint64(vocab_size(sparse.trie))):
            own[token] = sparse.weights[token] - log_normaliser
        for level in range(count):
            for entry in range(starts[nodes[level]], starts[nodes[level] + 1]):
                own[outcomes[entry]] += sparse.weights[entry]
    return 0


@helper
def find_entry(sparse: SparseWeights, node: int, outcome: int) -> np.uint64:
    """Return the entry of an outcome at a last node or a skip node, or NOT_FOUND."""
    return find_marked(sparse.trie.entry_starts, sparse.trie.outcomes, sparse.entry_marks, node, outcome)


@helper
def _find_pair(sparse: SparseWeights, last: int, before_last: int) -> int:
    """Return the node of a pair of tokens, or ROOT if the tree lacks it."""
    trie = sparse.trie
    return np.int64(find_marked(trie.child_starts, trie.tokens, sparse.child_marks, last, before_last))  # type: ignore[return-value]


@helper
def _fetch_mark(starts: np.ndarray, marks: np.ndarray, row: int, token: int) -> None:
    fetch(marks, starts[np.uint64(row)] + (np.uint64(token) >> MARK_BITS))


@helper
def context_nodes(sparse: SparseWeights, ids: np.ndarray, event: int, nodes: np.ndarray) -> int:
    """Fill `nodes` with an event's skip node and then its node at each level. Return how many there are."""
    trie, last, before_last = sparse.trie, token_before(ids, event, 0), token_before(ids, event, 1)
    nodes[0], nodes[1] = skip_node(before_last), last_node(vocab_size(trie), last)
    count, node = 2, _find_pair(sparse, nodes[1], before_last)
    while node != ROOT:
        nodes[np.uint64(count)] = node
        node = child_of(trie, node, token_before(ids, event, count)) if count < sparse.context else ROOT
        count += 1
    return count


@helper
def normaliser_of(sparse: SparseWeights, skip: int, last: int, deepest: int) -> float:
    """Return a context's normaliser.

    For a pair that training never saw, the skip node's part is added here.
    """
    normaliser, is_new_pair = np.float64(sparse.normalisers[np.uint64(deepest)]), deepest == last
    if is_new_pair and len(sparse.cross_rows):
        normaliser += sparse.normalisers[np.uint64(skip)] + _cross_term(sparse, skip, last)
    return normaliser


@helper
def _cross_term(sparse: SparseWeights, skip: int, last: int) -> float:
    """Sum the cross terms of a pair, by looking up each outcome of the shorter row in the longer one."""
    starts, outcomes, rows = sparse.trie.entry_starts, sparse.trie.outcomes, sparse.cross_rows
    last_is_longer = starts[last + 1] - starts[last] > starts[skip + 1] - starts[skip]
    longer, shorter = (last, skip) if last_is_longer else (skip, last)
    total = 0.0
    for entry in range(starts[shorter], starts[shorter + 1]):
        total += rows[entry] * rows[find_entry(sparse, longer, outcomes[entry])]
    return total
