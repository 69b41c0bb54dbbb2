"""What scoring reads of a sparse model. `sparse/normalisers.py` explains the words.

A file stores the tree, the weights and each node's total. New text also has pairs that the tree lacks, and
their cross terms are worked out when they are met: the dot product of two `cross_rows`, which hold the last
nodes' gains, and the skip nodes' factors less 1.

The rows of the last and skip nodes are long, so they have the marks of `sparse/sorted_rows.py`.
"""

from typing import NamedTuple

import numpy as np

from torchhw.lm.sparse.trie import Trie
from torchhw.runtime.native import Native

_mark_rows = Native("torchhw.lm.sparse.sorted_rows", "mark_rows")


class Tables(NamedTuple):
    trie: Trie
    weights: np.ndarray
    totals: np.ndarray
    cross_rows: np.ndarray  # by entry; empty if the skip nodes have no weights
    entry_marks: np.ndarray
    child_marks: np.ndarray
    context: int

    @classmethod
    def of(cls, trie: Trie, weights: np.ndarray, totals: np.ndarray, context: int) -> "Tables":
        entry_marks = np.empty(trie.entries(trie.last_nodes).stop, np.uint64)
        child_marks = np.empty(trie.children(trie.last_nodes).stop, np.uint64)
        marked_nodes = slice(trie.skip_nodes.start, trie.last_nodes.stop + 1)
        _mark_rows(trie.entry_starts[marked_nodes], trie.outcomes, trie.vocab_size, entry_marks)
        _mark_rows(trie.child_starts[marked_nodes], trie.tokens, trie.vocab_size, child_marks)
        return cls(trie, weights, totals, _cross_rows(trie, weights), entry_marks, child_marks, context)


def _cross_rows(trie: Trie, weights: np.ndarray) -> np.ndarray:
    if not trie.has_skips:
        return np.zeros(0, weights.dtype)
    size, last_entries = trie.vocab_size, trie.entries(trie.last_nodes)
    rows = np.expm1(weights[: last_entries.stop])
    rows[last_entries] *= np.exp(weights[:size]).take(trie.outcomes[last_entries])
    rows[:size] = 0  # so that a position that was not found adds nothing
    return np.asarray(rows)
