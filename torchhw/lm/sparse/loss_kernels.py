"""The sparse model's exact softmax and its gradient, without a pass over the vocabulary.

Let `factors = exp(weights)`. An entry's *mass* is exp(logit) of its outcome at its node: its factor times
the *base*, which is that outcome's mass in the shorter context. A node's *total* is its parent's plus
`mass - base` over its own entries. A pair (b, a) also adds what b alone adds, and a *cross* term for each
outcome seen both after a and two after b. Terms can be negative, so all sums are float64.
"""

from typing import NamedTuple

import numpy as np

from torchhw.lm.sparse.sorted_rows import Index, Overlap
from torchhw.lm.sparse.trie import Links, Tally, Trie
from torchhw.runtime.jit import kernel

NO_OVERLAP = Overlap(np.zeros(0, Index), np.zeros(0, Index), np.zeros(0, Index))


class Sums(NamedTuple):
    masses: np.ndarray  # by entry
    totals: np.ndarray  # by node; for "b came two tokens ago", only what it adds
    gains: np.ndarray  # mass - base, up to the end of the first level

    @classmethod
    def for_trie(cls, trie: Trie) -> "Sums":
        first_level_end = trie.entry_starts[1 + 2 * trie.vocab_size]
        return cls(np.empty(len(trie.outcomes)), np.empty(len(trie.tokens)), np.empty(first_level_end))


class Slopes(NamedTuple):
    """Derivatives of the summed loss."""

    passed: np.ndarray  # by entry: the expected count that longer contexts add to it
    rates: np.ndarray  # by node: by its total
    cross_rates: np.ndarray  # by first-level entry: by its gain, through the cross terms


@kernel
def forward_shared(trie: Trie, factors: np.ndarray, sums: Sums) -> None:
    _, _, entry_starts, outcomes = trie
    masses, totals, _ = sums
    for node in range(1 + entry_starts[1]):
        total = 0.0
        for entry in range(entry_starts[node], entry_starts[node + 1]):
            base = masses[outcomes[entry]] if node else 1.0
            masses[entry] = base * factors[entry]
            total += masses[entry] - base if node else masses[entry]
        totals[node] = total


@kernel
def forward(
    trie: Trie, links: Links, levels: np.ndarray, cross: Overlap, factors: np.ndarray, sums: Sums
) -> None:
    """Masses and totals of the nodes in `levels`. With NO_OVERLAP, totals lack their cross terms."""
    _, tokens, entry_starts, _ = trie
    node_parents, nodes, parents, skips = links
    masses, totals, gains = sums
    cross_starts, left, right = cross
    for level in range(len(levels)):
        start, stop = levels[level, 0], levels[level, 1]
        for node in range(start, stop):
            totals[node] = totals[node_parents[node]]
        if level == 1:
            for node in range(start, stop):
                totals[node] += totals[1 + tokens[node]]
            for pair in range(len(cross_starts) - 1):
                total = 0.0
                for term in range(cross_starts[pair], cross_starts[pair + 1]):
                    total += gains[left[term]] * (np.float64(factors[right[term]]) - 1.0)
                totals[start + pair] += total
        for entry in range(entry_starts[start], entry_starts[stop]):
            base = masses[parents[entry]]
            if level == 1 and skips[entry]:
                base *= factors[skips[entry]]
            mass = masses[entry] = base * factors[entry]
            totals[nodes[entry]] += mass - base
            if level == 0:
                gains[entry] = mass - base


@kernel
def backward(
    trie: Trie,
    links: Links,
    levels: np.ndarray,
    cross: Overlap,
    tally: Tally,
    weights: np.ndarray,
    factors: np.ndarray,
    sums: Sums,
    slopes: Slopes,
    shared: np.ndarray,
    gradient: np.ndarray,
) -> float:
    """The gradient of the mean loss on the entries in `levels`, and their part of the summed loss.

    What falls on the shared entries and nodes is added to `shared`, in that order, for `backward_shared`.
    """
    _, tokens, entry_starts, _ = trie
    node_parents, nodes, parents, skips = links
    masses, totals, gains = sums
    passed, rates, cross_rates = slopes
    entry_counts, node_counts = tally
    cross_starts, left, right = cross
    shared_entries = entry_starts[1 + entry_starts[1]]
    scale, loss, deepest = 1.0 / node_counts[0], 0.0, len(levels) - 1

    cross_rates[entry_starts[levels[0, 0]] : entry_starts[levels[0, 1]]] = 0.0
    for level in range(deepest):
        rates[levels[level, 0] : levels[level, 1]] = 0.0
        passed[entry_starts[levels[level, 0]] : entry_starts[levels[level, 1]]] = 0.0
    product = 1.0  # most long contexts occur once, and one logarithm serves many of them
    for node in range(levels[deepest, 0], levels[deepest, 1]):
        rates[node] = node_counts[node] / totals[node]
        if node_counts[node] == 1 and 1e-100 < product < 1e100:
            product *= totals[node]
        elif node_counts[node]:
            loss += node_counts[node] * np.log(totals[node])
            if not 1e-100 < product < 1e100:
                loss, product = loss + np.log(product), 1.0
    loss += np.log(product)

    for level in range(deepest, -1, -1):
        start, stop = levels[level, 0], levels[level, 1]
        for node in range(start, stop):
            if level:
                rates[node_parents[node]] += rates[node]
            if level < 2:
                shared[shared_entries + (1 + tokens[node] if level else 0)] += rates[node]
        if level == 1:
            for pair in range(len(cross_starts) - 1):
                rate = rates[start + pair]
                for term in range(cross_starts[pair], cross_starts[pair + 1]):
                    scaled = rate * factors[right[term]]
                    cross_rates[left[term]] += scaled - rate
                    shared[right[term]] += scaled * gains[left[term]]
        for entry in range(entry_starts[start], entry_starts[stop]):
            parent, rate = parents[entry], rates[nodes[entry]]
            base = masses[parent]
            if level == 0:
                rate += cross_rates[entry]
            elif level == 1 and skips[entry]:
                base *= factors[skips[entry]]
            expected = rate * masses[entry] + (passed[entry] if level < deepest else 0.0)
            gradient[entry] = (expected - entry_counts[entry]) * scale
            loss -= entry_counts[entry] * np.float64(weights[entry])
            added = expected - rate * base
            if parent < shared_entries:
                shared[parent] += added
            else:
                passed[parent] += added
            if level == 1 and skips[entry]:
                shared[skips[entry]] += added
    return float(loss)


@kernel
def backward_shared(
    trie: Trie, tally: Tally, weights: np.ndarray, sums: Sums, shared: np.ndarray, gradient: np.ndarray
) -> float:
    _, _, entry_starts, outcomes = trie
    entry_counts, node_counts = tally
    masses = sums.masses
    shared_entries = entry_starts[1 + entry_starts[1]]
    scale, loss = 1.0 / node_counts[0], 0.0
    for node in range(entry_starts[1], -1, -1):  # the bias last: the others pass counts to it
        rate = shared[shared_entries + node]
        for entry in range(entry_starts[node], entry_starts[node + 1]):
            gradient[entry] = (rate * masses[entry] + shared[entry] - entry_counts[entry]) * scale
            loss -= entry_counts[entry] * np.float64(weights[entry])
            if node:
                shared[outcomes[entry]] += rate * (masses[entry] - masses[outcomes[entry]])
    return loss
