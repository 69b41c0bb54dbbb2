"""The sparse model's exact softmax, without a pass over the vocabulary.

A context's normaliser, its *total*, is Z = Σ exp(logit(w)) over all outcomes w. It differs from the next
shorter context's only at the few outcomes where it has entries. For an entry with the weight θ:

    factor = exp(θ)
    base   = exp(logit) of its outcome in the shorter context: the mass of its parent entry
    mass   = base × factor
    gain   = mass - base

    a node's total = its parent's total + Σ gain over its entries

A pair (b, a) has two shorter contexts: the last node of a, and the skip node of b. Its entries' bases take
the factor of the skip node's entry as well. Its total also takes the skip node's gains, and for each outcome
that both nodes have, what the two factors add only together:

    cross term = gain at the last node × (factor at the skip node - 1)

Terms can be negative, so all sums are float64.
"""

from typing import NamedTuple

import numpy as np

from torchhw.lm.sparse.links import Links
from torchhw.lm.sparse.sorted_rows import NOT_FOUND, Index, Overlap
from torchhw.lm.sparse.trie import LAST_LEVEL, PAIR_LEVEL, ROOT, Trie, skip_node, vocab_size
from torchhw.runtime.jit import helper, kernel

_NO_CROSS_TERMS = Overlap(np.zeros(0, Index), np.zeros(0, Index), np.zeros(0, Index))


class Piece(NamedTuple):
    """The contexts whose last token is in one range. Level l is the nodes `starts[l]:stops[l]`."""

    starts: np.ndarray
    stops: np.ndarray
    cross: Overlap

    @classmethod
    def of(cls, levels: list[slice], cross: Overlap = _NO_CROSS_TERMS) -> "Piece":
        starts, stops = [nodes.start for nodes in levels], [nodes.stop for nodes in levels]
        return cls(np.array(starts, Index), np.array(stops, Index), cross)


class Sums(NamedTuple):
    """The weights, and what the forward pass makes of them."""

    weights: np.ndarray
    factors: np.ndarray  # in the weights' dtype
    masses: np.ndarray  # by entry
    gains: np.ndarray  # by entry; only the last nodes' are kept, for the cross terms
    totals: np.ndarray  # by node; for a skip node, only the sum of its gains

    @classmethod
    def empty(cls, trie: Trie, weights: np.ndarray) -> "Sums":
        return cls(
            weights,
            factors=np.empty_like(weights),
            masses=np.empty(len(trie.outcomes)),
            gains=np.empty(trie.entries(trie.last_nodes).stop),
            totals=np.empty(len(trie.tokens)),
        )


@kernel
def forward_shared(trie: Trie, sums: Sums) -> None:
    """From the factors, the masses and totals of the root and the skip nodes. Every piece needs them."""
    entry_starts, outcomes, size = trie.entry_starts, trie.outcomes, vocab_size(trie)
    factors, masses, totals = sums.factors, sums.masses, sums.totals
    total = 0.0
    for entry in range(size):
        masses[entry] = factors[entry]
        total += masses[entry]
    totals[ROOT] = total
    for node in range(skip_node(0), skip_node(size)):
        total = 0.0
        for entry in range(entry_starts[node], entry_starts[node + 1]):
            base = masses[outcomes[entry]]
            masses[entry] = base * factors[entry]
            total += masses[entry] - base
        totals[node] = total


@kernel
def forward(trie: Trie, links: Links, piece: Piece, sums: Sums) -> None:
    """The masses and totals of a piece, from short contexts to long."""
    tokens, entry_starts = trie.tokens, trie.entry_starts
    node_parents, totals = links.node_parents, sums.totals
    for level in range(len(piece.starts)):
        start, stop = piece.starts[level], piece.stops[level]
        for node in range(start, stop):
            totals[node] = totals[node_parents[node]]
        if level == PAIR_LEVEL:
            for node in range(start, stop):
                totals[node] += totals[skip_node(tokens[node])]
            _add_cross_terms(piece.cross, start, sums)
        _add_gains(links, level, range(entry_starts[start], entry_starts[stop]), sums)


@helper
def _add_cross_terms(cross: Overlap, first_node: int, sums: Sums) -> None:
    starts, last_entries, skip_entries = cross
    factors, gains, totals = sums.factors, sums.gains, sums.totals
    for pair in range(len(starts) - 1):
        total = 0.0
        for term in range(starts[pair], starts[pair + 1]):
            total += gains[last_entries[term]] * (np.float64(factors[skip_entries[term]]) - 1.0)
        totals[first_node + pair] += total


@helper
def _add_gains(links: Links, level: int, entries: range, sums: Sums) -> None:
    nodes, parents, skips = links.nodes, links.parents, links.skips
    factors, masses, gains, totals = sums.factors, sums.masses, sums.gains, sums.totals
    for entry in entries:
        base = masses[parents[entry]]
        if level == PAIR_LEVEL and skips[entry] != NOT_FOUND:
            base *= factors[skips[entry]]
        mass = masses[entry] = base * factors[entry]
        totals[nodes[entry]] += mass - base
        if level == LAST_LEVEL:
            gains[entry] = mass - base
