"""The sparse model's log probabilities on any text.

New text has pairs that the tree lacks, and they have cross terms too. So the nodes' totals are kept without
any, and each event adds its own: the dot product of two rows, the last node's gains and the skip node's
factors less 1. `normalisers.py` explains these words.
"""

import numpy as np
import torch

from torchhw.lm.sparse.links import Links
from torchhw.lm.sparse.normalisers import Piece, Sums, forward, forward_shared
from torchhw.lm.sparse.sorted_rows import NOT_FOUND, find
from torchhw.lm.sparse.trie import (
    LAST_LEVEL,
    ROOT,
    Trie,
    find_nodes,
    first_pair,
    last_node,
    skip_node,
    vocab_size,
)
from torchhw.lm.text import Corpus
from torchhw.runtime.jit import helper, kernel, summing_kernel
from torchhw.runtime.threads import in_parallel, thread_count

_EVENTS_AT_ONCE = 8192


class Scorer:
    """Holds every node's total for fixed weights."""

    def __init__(self, trie: Trie, links: Links, weights: np.ndarray) -> None:
        self.trie, self.weights, self.depth = trie, weights.copy(), len(trie.levels())
        sums = Sums.empty(trie, self.weights)
        np.exp(weights, out=sums.factors)
        forward_shared(trie, sums)
        forward(trie, links, Piece.of(trie.levels()), sums)
        self.totals = sums.totals
        self.cross_rows = sums.gains  # by entry; the skip nodes' places in it are free
        self.cross_rows[trie.shared_entries] = sums.factors[trie.shared_entries].astype(np.float64) - 1

    def __call__(self, corpus: Corpus) -> np.ndarray:
        trie, history = self.trie, corpus.history(max(2, self.depth))
        by_rows = torch.from_numpy(_row_pairs(trie, history)).sort()
        row_pairs, order = by_rows.values.numpy(), by_rows.indices.numpy()
        scores = np.empty(len(corpus))
        batches = [slice(start, start + _EVENTS_AT_ONCE) for start in range(0, len(corpus), _EVENTS_AT_ONCE)]
        threads = min(thread_count(), len(batches))

        def work(thread: int) -> None:
            for batch in batches[thread::threads]:
                events = order[batch]
                scores[events] = self._score(
                    history.take(events, axis=1), corpus.ids[events], row_pairs[batch]
                )

        in_parallel(work, threads)
        return scores

    def _score(self, history: np.ndarray, outcomes: np.ndarray, row_pairs: np.ndarray) -> np.ndarray:
        nodes, before_last = find_nodes(self.trie, history[: self.depth]), history[1]
        totals = _dot_products(self.trie, row_pairs, self.cross_rows)
        _add_node_totals(nodes, before_last, self.totals, totals)
        return np.asarray(_logits(self.trie, self.weights, nodes, before_last, outcomes) - np.log(totals))


@kernel
def _row_pairs(trie: Trie, history: np.ndarray) -> np.ndarray:
    """Each event's last node and skip node as the two digits of one number, the longer row first."""
    starts, size = trie.entry_starts, vocab_size(trie)
    radix = first_pair(size)
    row_pairs = np.empty(history.shape[1], np.int64)
    for event in range(len(row_pairs)):
        last, skip = last_node(size, history[0, event]), skip_node(history[1, event])
        last_is_longer = starts[last + 1] - starts[last] > starts[skip + 1] - starts[skip]
        row_pairs[event] = last * radix + skip if last_is_longer else skip * radix + last
    return row_pairs


@summing_kernel
def _dot_products(trie: Trie, row_pairs: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """With `row_pairs` sorted, each long row is spread out once, and only the short rows are walked."""
    starts, outcomes, size = trie.entry_starts, trie.outcomes, vocab_size(trie)
    products = np.empty(len(row_pairs))
    spread, spread_node = np.zeros(size), ROOT
    for event in range(len(row_pairs)):
        if event and row_pairs[event] == row_pairs[event - 1]:
            products[event] = products[event - 1]
            continue
        longer, shorter = divmod(row_pairs[event], first_pair(size))
        if longer != spread_node:
            for entry in range(starts[spread_node], starts[spread_node + 1]):
                spread[outcomes[entry]] = 0.0
            for entry in range(starts[longer], starts[longer + 1]):
                spread[outcomes[entry]] = rows[entry]
            spread_node = longer
        total = 0.0
        for entry in range(starts[shorter], starts[shorter + 1]):
            total += rows[entry] * spread[outcomes[entry]]
        products[event] = total
    return products


@kernel
def _add_node_totals(
    nodes: np.ndarray, before_last: np.ndarray, node_totals: np.ndarray, totals: np.ndarray
) -> None:
    """Each event takes the total of its longest context in the tree."""
    for event in range(len(totals)):
        level = len(nodes) - 1
        while nodes[level, event] == ROOT:
            level -= 1
        totals[event] += node_totals[nodes[level, event]]
        if level == LAST_LEVEL:  # from the pairs down, a total has the skip node's gains in it
            totals[event] += node_totals[skip_node(before_last[event])]


@kernel
def _logits(
    trie: Trie, weights: np.ndarray, nodes: np.ndarray, before_last: np.ndarray, outcomes: np.ndarray
) -> np.ndarray:
    """In short loops, whose cache misses the processor can overlap."""
    logits = np.empty(len(outcomes))
    for event in range(len(outcomes)):
        outcome = outcomes[event]
        logits[event] = weights[outcome] + _weight(trie, weights, skip_node(before_last[event]), outcome)
    for level in range(len(nodes)):
        for event in range(len(outcomes)):
            if nodes[level, event] != ROOT:
                logits[event] += _weight(trie, weights, nodes[level, event], outcomes[event])
    return logits


@helper
def _weight(trie: Trie, weights: np.ndarray, node: int, outcome: int) -> float:
    entry = find(trie.entry_starts, trie.outcomes, node, outcome)
    return 0.0 if entry == NOT_FOUND else weights[entry]
