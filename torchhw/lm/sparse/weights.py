"""A sparse model's weights, in the form that scoring reads. This module needs neither torch nor numba.

A model file stores the tree, the weights and each node's normaliser (see piece.py). New text also has pairs
of tokens that the tree lacks, so their cross terms must be computed while scoring. `cross_rows` makes that a
dot product of two rows: it holds the gain of each entry of a last node, and factor - 1 for each entry of a
skip node.

Last nodes and skip nodes have long rows, so they are searched with the *marks* that sorted_rows.py describes.
"""

from typing import NamedTuple

import numpy as np

from torchhw.lm.rows import mark_rows
from torchhw.lm.sparse.trie import Trie
from torchhw.runtime.native import Native
from torchhw.runtime.threads import over_ranges

SCORE_KERNELS = "torchhw.lm.sparse.score_kernels"
_score_events = Native(SCORE_KERNELS, "score_events")

_EVENTS_PER_THREAD = 5000


class SparseWeights(NamedTuple):
    trie: Trie
    weights: np.ndarray
    normalisers: np.ndarray
    cross_rows: np.ndarray  # by entry; empty if the skip nodes have no weights
    entry_marks: np.ndarray
    child_marks: np.ndarray
    context: int

    @classmethod
    def of(cls, trie: Trie, weights: np.ndarray, normalisers: np.ndarray, context: int) -> "SparseWeights":
        entry_marks = np.empty(trie.entries(trie.last_nodes).stop, np.uint64)
        child_marks = np.empty(trie.children(trie.last_nodes).stop, np.uint64)
        marked_nodes = slice(trie.skip_nodes.start, trie.last_nodes.stop + 1)
        mark_rows(trie.entry_starts[marked_nodes], trie.outcomes, trie.vocab_size, entry_marks)
        mark_rows(trie.child_starts[marked_nodes], trie.tokens, trie.vocab_size, child_marks)
        return cls(trie, weights, normalisers, _cross_rows(trie, weights), entry_marks, child_marks, context)


def _cross_rows(trie: Trie, weights: np.ndarray) -> np.ndarray:
    if not trie.has_skips:
        return np.zeros(0, weights.dtype)
    size, last_entries = trie.vocab_size, trie.entries(trie.last_nodes)
    rows = np.expm1(weights[: last_entries.stop])
    rows[last_entries] *= np.exp(weights[:size]).take(trie.outcomes[last_entries])
    rows[:size] = 0  # a failed search gives position 0, which must add nothing to a dot product
    return np.asarray(rows)


def score_ids(sparse: SparseWeights, ids: np.ndarray) -> np.ndarray:
    """Return the log probability of each event of a text, without recall."""
    ids, scores = np.ascontiguousarray(ids, np.int32), np.empty(len(ids))
    over_ranges(
        lambda start, stop: _score_events(sparse, ids, start, stop, scores), len(ids), _EVENTS_PER_THREAD
    )
    return scores
