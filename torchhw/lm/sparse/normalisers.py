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

The work goes by *pieces*: the contexts whose last token is in one range. A piece's masses and totals stay in
the cache for its gradient, in *slots* that the next piece uses again. The first slots are the shared nodes'
and entries'. The piece's own follow, level by level.
"""

from typing import NamedTuple

import numpy as np

from torchhw.lm.sparse.links import Links
from torchhw.lm.sparse.search import skip_node, vocab_size
from torchhw.lm.sparse.sorted_rows import NOT_FOUND, Overlap
from torchhw.lm.sparse.trie import LAST_LEVEL, PAIR_LEVEL, ROOT, Trie
from torchhw.runtime.jit import helper, kernel

# One level of one piece. A *shift* is a node's or an entry's number less its slot's, in unsigned arithmetic.
_FIELDS = (
    *("first_node", "end_node", "node_shift", "parent_node_shift"),
    *("first_entry", "end_entry", "entry_shift", "parent_entry_shift"),
)
LEVEL = np.dtype([(name, np.uint64) for name in _FIELDS])


class Tree(NamedTuple):
    trie: Trie
    links: Links
    cross: Overlap  # for the pairs from `first_pair` on; it is empty if the skip nodes have no weights
    first_pair: np.uint64


class Sums(NamedTuple):
    """What the forward pass works out, in one thread's slots."""

    masses: np.ndarray  # by entry; of the shared entries, only the root's
    gains: np.ndarray  # by entry of a last node, for the cross terms
    totals: np.ndarray  # by node; for a skip node, only the sum of its gains


@kernel
def forward_shared(trie: Trie, factors: np.ndarray, sums: Sums) -> None:
    """The root's masses, and the totals of the root and the skip nodes. Every piece needs them."""
    entry_starts, outcomes, size = trie.entry_starts, trie.outcomes, vocab_size(trie)
    masses, totals = sums.masses, sums.totals
    total = 0.0
    for entry in range(size):
        masses[entry] = factors[entry]
        total += masses[entry]
    totals[ROOT] = total
    for node in range(skip_node(0), skip_node(size)):
        total = 0.0
        for entry in range(entry_starts[node], entry_starts[node + 1]):
            total += masses[outcomes[entry]] * (np.float64(factors[entry]) - 1.0)
        totals[node] = total


@helper
def forward(tree: Tree, piece: np.ndarray, factors: np.ndarray, sums: Sums) -> None:
    """The masses and totals of a piece, which is a row of LEVEL, from short contexts to long."""
    node_parents, totals = tree.links.node_parents, sums.totals
    for number in range(len(piece)):
        level = piece[number]
        shift, parent_shift = level.node_shift, level.parent_node_shift
        for node in range(level.first_node, level.end_node):
            totals[node - shift] = totals[node_parents[node] - parent_shift]
        if number == PAIR_LEVEL and len(tree.cross.starts):
            _add_from_skip_nodes(tree, level, factors, sums)
        _add_gains(tree.links, number, level, factors, sums)


@helper
def _add_from_skip_nodes(tree: Tree, pairs: np.record, factors: np.ndarray, sums: Sums) -> None:
    starts, last_entries, skip_entries = tree.cross
    gains, totals, last_shift = sums.gains, sums.totals, pairs.parent_entry_shift
    for node in range(pairs.first_node, pairs.end_node):
        pair, total = node - tree.first_pair, totals[skip_node(tree.trie.tokens[node])]
        for term in range(starts[pair], starts[pair + np.uint64(1)]):
            total += gains[last_entries[term] - last_shift] * (np.float64(factors[skip_entries[term]]) - 1.0)
        totals[node - pairs.node_shift] += total


@helper
def _add_gains(links: Links, number: int, level: np.record, factors: np.ndarray, sums: Sums) -> None:
    nodes, parents, skips = links.nodes, links.parents, links.skips
    masses, gains, totals = sums
    shift, parent_shift, node_shift = level.entry_shift, level.parent_entry_shift, level.node_shift
    for entry in range(level.first_entry, level.end_entry):
        base = masses[parents[entry] - parent_shift]
        if number == PAIR_LEVEL and skips[entry] != NOT_FOUND:
            base *= factors[skips[entry]]
        mass = masses[entry - shift] = base * factors[entry]
        totals[nodes[entry] - node_shift] += mass - base
        if number == LAST_LEVEL:
            gains[entry - shift] = mass - base


@kernel
def find_totals(tree: Tree, pieces: np.ndarray, factors: np.ndarray, sums: Sums, totals: np.ndarray) -> None:
    """Write the totals of these pieces' nodes to `totals`, by node."""
    for piece in pieces:
        forward(tree, piece, factors, sums)
        for level in piece:
            for node in range(level.first_node, level.end_node):
                totals[node] = sums.totals[node - level.node_shift]
