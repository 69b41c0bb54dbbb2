"""The sparse model's log probabilities on any text."""

import numpy as np
import torch

from torchhw.jit import kernel
from torchhw.lm import softmax
from torchhw.lm.rows import Overlap, find
from torchhw.lm.softmax import cross_total
from torchhw.lm.text import Corpus
from torchhw.lm.trie import Links, Trie, descend
from torchhw.threads import in_parallel, thread_count

_EVENTS_AT_ONCE = 8192


class Scorer:
    """Holds every node's total for fixed weights. Cross terms are found for the pairs that a text has."""

    def __init__(self, trie: Trie, links: Links, weights: np.ndarray) -> None:
        self.trie, self.weights, self.factors = trie, weights.copy(), np.exp(weights)
        self.depth = len(trie.levels())
        sums = softmax.Sums.for_trie(trie)
        softmax.forward_shared(trie, self.factors, sums)
        softmax.forward(trie, links, trie.levels(), softmax.NO_OVERLAP, self.factors, sums)
        self.totals, self.gains = sums.totals, sums.gains

    def __call__(self, corpus: Corpus) -> np.ndarray:
        history = corpus.history(max(2, self.depth))
        pairs = torch.from_numpy(history[0].astype(np.int64) * self.trie.vocab_size + history[1])
        keys, order = (tensor.numpy() for tensor in pairs.sort())  # neighbours then read the same rows
        scores = np.empty(len(corpus))
        starts = range(0, len(corpus), _EVENTS_AT_ONCE)
        threads = min(thread_count(), len(starts))

        def work(thread: int) -> None:
            for start in starts[thread::threads]:
                chunk = slice(start, start + _EVENTS_AT_ONCE)
                events, recent = order[chunk], history.take(order[chunk], axis=1)
                new_pair = np.append(True, np.diff(keys[chunk]) != 0)
                cross = softmax.cross_terms(self.trie, recent[0, new_pair], recent[1, new_pair])
                nodes = descend(self.trie, recent[: self.depth])
                scores[events] = _score(
                    self.trie, nodes, recent[1], new_pair, corpus.ids[events], cross,
                    self.weights, self.factors, self.totals, self.gains,
                )  # fmt: skip

        in_parallel(work, threads)
        return scores


@kernel
def _score(
    trie: Trie,
    nodes: np.ndarray,
    before: np.ndarray,
    new_pair: np.ndarray,
    targets: np.ndarray,
    cross: Overlap,
    weights: np.ndarray,
    factors: np.ndarray,
    totals: np.ndarray,
    gains: np.ndarray,
) -> np.ndarray:
    _, _, entry_starts, outcomes = trie
    scores = np.empty(len(targets))
    pair, crossed = -1, 0.0
    for event in range(len(targets)):
        if new_pair[event]:
            pair += 1
            crossed = cross_total(cross, pair, gains, factors)
        target, older = targets[event], 1 + before[event]
        entry = find(entry_starts, outcomes, older, target)
        logit = np.float64(weights[target]) + (weights[entry] if entry else 0.0)
        total = totals[nodes[0, event]] + totals[older]
        for level in range(len(nodes)):
            node = nodes[level, event]
            if node == 0:
                break
            if level:
                total = totals[node]
            entry = find(entry_starts, outcomes, node, target)
            logit += weights[entry] if entry else 0.0
        scores[event] = logit - np.log(total + crossed)
    return scores
