"""The sparse model's log probabilities on any text."""

import numpy as np
import torch

from torchhw.lm.sparse import loss_kernels
from torchhw.lm.sparse.sorted_rows import find
from torchhw.lm.sparse.trie import Links, Trie, descend
from torchhw.lm.text import Corpus
from torchhw.runtime.jit import helper, kernel, summing_kernel
from torchhw.runtime.threads import in_parallel, thread_count

_EVENTS_AT_ONCE = 8192


class Scorer:
    """Holds every node's total for fixed weights. Cross terms are summed for the pairs that a text has."""

    def __init__(self, trie: Trie, links: Links, weights: np.ndarray) -> None:
        self.trie, self.weights, self.depth = trie, weights.copy(), len(trie.levels())
        factors, sums = np.exp(weights), loss_kernels.Sums.for_trie(trie)
        loss_kernels.forward_shared(trie, factors, sums)
        loss_kernels.forward(trie, links, trie.levels(), loss_kernels.NO_OVERLAP, factors, sums)
        # A pair's cross terms are the dot product of its two tokens' rows of `sides`.
        self.totals, self.sides = sums.totals, sums.gains
        shared = slice(trie.entry_starts[1 + trie.vocab_size])
        self.sides[shared] = factors[shared].astype(np.float64) - 1

    def __call__(self, corpus: Corpus) -> np.ndarray:
        trie, history = self.trie, corpus.history(max(2, self.depth))
        pairs, order = (x.numpy() for x in torch.from_numpy(_row_pairs(trie, history)).sort())
        scores = np.empty(len(corpus))
        starts = range(0, len(corpus), _EVENTS_AT_ONCE)
        threads = min(thread_count(), len(starts))

        def work(thread: int) -> None:
            for start in starts[thread::threads]:
                events = order[start : start + _EVENTS_AT_ONCE]
                recent = history.take(events, axis=1)
                crossed = _dot_products(trie, pairs[start : start + _EVENTS_AT_ONCE], self.sides)
                nodes = descend(trie, recent[: self.depth])
                scores[events] = _score(
                    trie, nodes, recent[1], corpus.ids[events], crossed, self.weights, self.totals
                )

        in_parallel(work, threads)
        return scores


@kernel
def _row_pairs(trie: Trie, history: np.ndarray) -> np.ndarray:
    """The nodes of each event's last two tokens as one number, the node with more entries first."""
    starts = trie.entry_starts
    pairs, nodes = np.empty(history.shape[1], np.int64), 1 + 2 * np.int64(starts[1])
    for event in range(len(pairs)):
        last, before = 1 + np.int64(starts[1]) + history[0, event], 1 + np.int64(history[1, event])
        longer = starts[last + 1] - starts[last] > starts[before + 1] - starts[before]
        pairs[event] = last * nodes + before if longer else before * nodes + last
    return pairs


@summing_kernel
def _dot_products(trie: Trie, pairs: np.ndarray, sides: np.ndarray) -> np.ndarray:
    """With sorted pairs, each long row is spread out once, and only the short rows are walked."""
    _, _, starts, outcomes = trie
    products, spread, current = np.empty(len(pairs)), np.zeros(starts[1]), 0
    for event in range(len(pairs)):
        if event and pairs[event] == pairs[event - 1]:
            products[event] = products[event - 1]
            continue
        longer, shorter = divmod(pairs[event], 1 + 2 * np.int64(starts[1]))
        if longer != current:
            for entry in range(starts[current], starts[current + 1]):
                spread[outcomes[entry]] = 0.0
            for entry in range(starts[longer], starts[longer + 1]):
                spread[outcomes[entry]] = sides[entry]
            current = longer
        total = 0.0
        for entry in range(starts[shorter], starts[shorter + 1]):
            total += sides[entry] * spread[outcomes[entry]]
        products[event] = total
    return products


@helper
def _weight(trie: Trie, weights: np.ndarray, node: int, outcome: int) -> float:
    entry = find(trie.entry_starts, trie.outcomes, node, outcome)
    return weights[entry] if entry else 0.0


@kernel
def _score(
    trie: Trie,
    nodes: np.ndarray,
    before: np.ndarray,
    targets: np.ndarray,
    crossed: np.ndarray,
    weights: np.ndarray,
    totals: np.ndarray,
) -> np.ndarray:
    """In short loops, whose cache misses the processor can overlap."""
    logits, sums = np.empty(len(targets)), np.empty(len(targets))
    for event in range(len(targets)):
        older = 1 + before[event]
        logits[event] = weights[targets[event]] + _weight(trie, weights, older, targets[event])
        sums[event] = totals[nodes[0, event]] + totals[older]
    for level in range(len(nodes)):
        for event in range(len(targets)):
            node = nodes[level, event]
            if node:
                logits[event] += _weight(trie, weights, node, targets[event])
                if level:
                    sums[event] = totals[node]
    for event in range(len(targets)):
        logits[event] -= np.log(sums[event] + crossed[event])
    return logits
