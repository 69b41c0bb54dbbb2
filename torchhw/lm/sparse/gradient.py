"""The gradient of the sparse model's loss: the sums of `normalisers.py`, taken backwards.

Let n be how often the text has a node or an entry. Each event has one *leaf*, its node in the deepest
level, so the summed loss is

    L = Σ over leaves of n log Z  -  Σ over entries of n θ

The derivative of the first sum by an entry's θ is the count that the model *expects* of that entry, and so

    ∂L/∂θ = expected - n

Four steps find the expected counts, from long contexts to short.

1. A node's *rate* is ∂L/∂Z. At a leaf it is n / Z.
2. A node's total is a term of its children's totals, so its rate is the sum of theirs. Likewise a skip
   node's rate is the sum of its pairs'.
3. A cross term is gain × (factor - 1), in a pair with the rate r. So it adds r (factor - 1) to the rate of
   that one gain, and r × factor × gain to the expected count of the skip node's entry.
4. An entry's θ scales its own mass, and the bases of longer contexts. So

       expected = rate × mass + what longer contexts have *passed* to it

   Its base is in its mass, and is subtracted once in its gain. So it passes `expected - rate × base` to
   each entry that made the base: its parent and, in a pair, the skip node's entry.

Pieces write to no common place but the shared entries and their nodes. Each thread keeps its own sums for
those, and `backward_shared` takes step 4 on them at the end.
"""

from typing import NamedTuple

import numpy as np

from torchhw.lm.sparse.counting import Tally
from torchhw.lm.sparse.links import Links
from torchhw.lm.sparse.normalisers import Piece, Sums
from torchhw.lm.sparse.sorted_rows import NOT_FOUND, Overlap
from torchhw.lm.sparse.trie import LAST_LEVEL, PAIR_LEVEL, ROOT, Trie, skip_node, vocab_size
from torchhw.runtime.jit import helper, kernel

_SMALLEST_PRODUCT, _LARGEST_PRODUCT = 1e-100, 1e100  # far inside float64, so that one more total fits


class CountedTrie(NamedTuple):
    """All that the loss needs of the training text."""

    trie: Trie
    links: Links
    tally: Tally


class Slopes(NamedTuple):
    """What the backward pass works out. Only `gradient` is of the mean loss; the rest are of the sum."""

    rates: np.ndarray  # by node
    cross_rates: np.ndarray  # by entry of a last node: what step 3 adds to the rate of its gain
    passed: np.ndarray  # by entry
    gradient: np.ndarray  # by entry


class SharedSlopes(NamedTuple):
    """One thread's part of the same, for the root and the skip nodes."""

    rates: np.ndarray
    passed: np.ndarray


@kernel
def backward(text: CountedTrie, piece: Piece, sums: Sums, slopes: Slopes, shared: SharedSlopes) -> float:
    """Fill in the gradient of a piece's entries, add to `shared`, and return the piece's terms of L."""
    leaf_level = len(piece.starts) - 1
    _clear(text.trie, piece, slopes)
    leaves = range(piece.starts[leaf_level], piece.stops[leaf_level])
    loss = _start_at_leaves(leaves, text.tally.nodes, sums.totals, slopes.rates)
    for level in range(leaf_level, -1, -1):
        _pass_rates_up(text, piece, level, slopes, shared)
        if level == PAIR_LEVEL:
            _share_out_cross_terms(piece.cross, piece.starts[level], sums, slopes, shared)
        loss -= _expect_counts(text, piece, level, sums, slopes, shared)
    return loss


@helper
def _clear(trie: Trie, piece: Piece, slopes: Slopes) -> None:
    """Zero what the steps add to. Nothing is added to the deepest level."""
    entry_starts, (rates, cross_rates, passed, _) = trie.entry_starts, slopes
    for level in range(len(piece.starts)):
        start, stop = piece.starts[level], piece.stops[level]
        if level == LAST_LEVEL:
            cross_rates[entry_starts[start] : entry_starts[stop]] = 0.0
        if level < len(piece.starts) - 1:
            rates[start:stop] = 0.0
            passed[entry_starts[start] : entry_starts[stop]] = 0.0


@helper
def _start_at_leaves(leaves: range, counts: np.ndarray, totals: np.ndarray, rates: np.ndarray) -> float:
    """Step 1. Returns Σ n log Z."""
    loss = 0.0
    product = 1.0  # most long contexts occur once, and one logarithm serves many of them
    for node in leaves:
        rates[node] = counts[node] / totals[node]
        has_room = _SMALLEST_PRODUCT < product < _LARGEST_PRODUCT
        if counts[node] == 1 and has_room:
            product *= totals[node]
        elif counts[node]:
            loss += counts[node] * np.log(totals[node])
            if not has_room:
                loss, product = loss + np.log(product), 1.0
    return float(loss + np.log(product))


@helper
def _pass_rates_up(text: CountedTrie, piece: Piece, level: int, slopes: Slopes, shared: SharedSlopes) -> None:
    """Step 2, for the nodes of one level."""
    tokens, node_parents = text.trie.tokens, text.links.node_parents
    rates, shared_rates = slopes.rates, shared.rates
    for node in range(piece.starts[level], piece.stops[level]):
        if level == LAST_LEVEL:
            shared_rates[ROOT] += rates[node]
        else:
            rates[node_parents[node]] += rates[node]
        if level == PAIR_LEVEL:
            shared_rates[skip_node(tokens[node])] += rates[node]


@helper
def _share_out_cross_terms(
    cross: Overlap, first_node: int, sums: Sums, slopes: Slopes, shared: SharedSlopes
) -> None:
    """Step 3, for the pairs from `first_node` on."""
    starts, last_entries, skip_entries = cross
    factors, gains = sums.factors, sums.gains
    rates, cross_rates, shared_passed = slopes.rates, slopes.cross_rates, shared.passed
    for pair in range(len(starts) - 1):
        rate = rates[first_node + pair]
        for term in range(starts[pair], starts[pair + 1]):
            scaled = rate * factors[skip_entries[term]]
            cross_rates[last_entries[term]] += scaled - rate
            shared_passed[skip_entries[term]] += scaled * gains[last_entries[term]]


@helper
def _expect_counts(
    text: CountedTrie, piece: Piece, level: int, sums: Sums, slopes: Slopes, shared: SharedSlopes
) -> float:
    """Step 4, for the entries of one level. Returns their Σ n θ."""
    entry_starts, counts = text.trie.entry_starts, text.tally.entries
    _, nodes, parents, skips = text.links
    weights, factors, masses, _, _ = sums
    rates, cross_rates, passed, gradient = slopes
    shared_passed = shared.passed
    at_leaves = level == len(piece.starts) - 1
    per_event, observed = 1.0 / text.tally.nodes[ROOT], 0.0

    for entry in range(entry_starts[piece.starts[level]], entry_starts[piece.stops[level]]):
        parent, rate = parents[entry], rates[nodes[entry]]
        base = masses[parent]
        has_skip = level == PAIR_LEVEL and skips[entry] != NOT_FOUND
        if has_skip:
            base *= factors[skips[entry]]
        if level == LAST_LEVEL:
            rate += cross_rates[entry]
        expected = rate * masses[entry] + (0.0 if at_leaves else passed[entry])
        gradient[entry] = (expected - counts[entry]) * per_event
        observed += counts[entry] * np.float64(weights[entry])

        through_base = expected - rate * base
        if parent < len(shared_passed):
            shared_passed[parent] += through_base
        else:
            passed[parent] += through_base
        if has_skip:
            shared_passed[skips[entry]] += through_base
    return observed


@kernel
def backward_shared(
    text: CountedTrie, sums: Sums, shared: SharedSlopes, gradient: np.ndarray, own_share: float
) -> float:
    """Step 4 for the shared entries, from all threads' sums. Returns their terms of L.

    Every rank comes here, so each takes only `own_share` of these entries' counts.
    """
    entry_starts, outcomes, counts = text.trie.entry_starts, text.trie.outcomes, text.tally.entries
    weights, masses, (rates, passed) = sums.weights, sums.masses, shared
    per_event, observed = 1.0 / text.tally.nodes[ROOT], 0.0
    for node in range(skip_node(vocab_size(text.trie)) - 1, -1, -1):  # the root last: the others pass to it
        rate = rates[node]
        for entry in range(entry_starts[node], entry_starts[node + 1]):
            count = own_share * counts[entry]
            gradient[entry] = (rate * masses[entry] + passed[entry] - count) * per_event
            observed += count * weights[entry]
            if node != ROOT:
                # What was passed to this entry reaches the root through the last nodes. Only its gain is new.
                parent = outcomes[entry]
                passed[parent] += rate * (masses[entry] - masses[parent])
    return -observed
