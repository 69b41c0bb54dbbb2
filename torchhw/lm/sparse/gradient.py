"""The gradient of the sparse model's loss: the sums of `normalisers.py`, taken backwards.

Let n be how often the text has a node or an entry. Each event *ends* at one node, its longest context in
the tree. With e as the number of events that end at a node, the summed loss is

    L = Σ over nodes of e log Z  -  Σ over entries of n θ

The derivative of the first sum by an entry's θ is the count that the model *expects* of that entry, and so

    ∂L/∂θ = expected - n

Four steps find the expected counts, from long contexts to short.

1. A node's *rate* is ∂L/∂Z. Its own term gives e / Z.
2. A node's total is a term of its children's totals, so their rates add to its own. Likewise a skip
   node's rate is the sum of its pairs'.
3. A cross term is gain × (factor - 1), in a pair with the rate r. So it adds r (factor - 1) to the rate of
   that one gain, and r × factor × gain to the expected count of the skip node's entry.
4. An entry's θ scales its own mass, and the bases of longer contexts. So

       expected = rate × mass + what longer contexts have *passed* to it

   Its base is in its mass, and is subtracted once in its gain. So it passes `expected - rate × base` to
   each entry that made the base: its parent and, in a pair, the skip node's entry.

Pieces have nothing in common but the shared entries and their nodes. Each thread and rank adds up its own
sums for those, and `backward_shared` takes step 4 on the sum of them all.
"""

from typing import NamedTuple

import numpy as np

from torchhw.lm.sparse.normalisers import Sums, Tree, forward
from torchhw.lm.sparse.search import skip_node, vocab_size
from torchhw.lm.sparse.sorted_rows import NOT_FOUND
from torchhw.lm.sparse.trie import LAST_LEVEL, PAIR_LEVEL, ROOT, Trie
from torchhw.runtime.jit import helper, kernel, summing_helper

_SMALLEST_PRODUCT, _LARGEST_PRODUCT = 1e-100, 1e100  # far inside float64, so that one more total fits


class Observed(NamedTuple):
    """The text's side of the loss."""

    counts: np.ndarray  # n, by entry
    endings: np.ndarray  # e, by node
    events: int


class Slopes(NamedTuple):
    """What the backward pass works out for the summed loss, in one thread's slots."""

    rates: np.ndarray  # by node
    cross_rates: np.ndarray  # by entry of a last node: what step 3 adds to the rate of its gain
    passed: np.ndarray  # by entry


@kernel
def both_passes(
    tree: Tree,
    text: Observed,
    pieces: np.ndarray,
    weights: np.ndarray,
    factors: np.ndarray,
    sums: Sums,
    slopes: Slopes,
) -> float:
    """Add to the shared slopes, and return these pieces' terms of L.

    Each of their entries' factors is replaced by the gradient of the mean loss, once it is needed no more.
    """
    loss = 0.0
    for piece in pieces:
        forward(tree, piece, factors, sums)
        for number in range(len(piece)):
            loss += _start_rates(piece[number], text.endings, sums.totals, slopes.rates)
            _clear(piece, number, slopes)
        for number in range(len(piece) - 1, -1, -1):
            level = piece[number]
            _pass_rates_up(tree, level, slopes.rates)
            if number == PAIR_LEVEL and len(tree.cross.starts):
                _share_with_skip_nodes(tree, level, factors, sums, slopes)
            _expect_counts(tree, text, piece, number, factors, sums, slopes)
            loss -= _observed_logits(text.counts, weights, level.first_entry, level.end_entry)
    return loss


@helper
def _start_rates(level: np.record, endings: np.ndarray, totals: np.ndarray, rates: np.ndarray) -> float:
    """Step 1. Returns Σ e log Z."""
    loss, shift = 0.0, level.node_shift
    product = 1.0  # most long contexts occur once, and one logarithm serves many of them
    for node in range(level.first_node, level.end_node):
        events, total = endings[node], totals[node - shift]
        if events == 0:
            rates[node - shift] = 0.0
            continue
        rates[node - shift] = events / total
        has_room = _SMALLEST_PRODUCT < product < _LARGEST_PRODUCT
        if events == 1 and has_room:
            product *= total
        else:
            loss += events * np.log(total)
            if not has_room:
                loss, product = loss + np.log(product), 1.0
    return float(loss + np.log(product))


@helper
def _clear(piece: np.ndarray, number: int, slopes: Slopes) -> None:
    """Zero what the steps add to. Nothing is passed to the deepest level."""
    level = piece[number]
    first, end = level.first_entry - level.entry_shift, level.end_entry - level.entry_shift
    if number == LAST_LEVEL:
        slopes.cross_rates[first:end] = 0.0
    if number < len(piece) - 1:
        slopes.passed[first:end] = 0.0


@helper
def _pass_rates_up(tree: Tree, level: np.record, rates: np.ndarray) -> None:
    """Step 2, for the nodes of one level."""
    node_parents, shift, parent_shift = tree.links.node_parents, level.node_shift, level.parent_node_shift
    for node in range(level.first_node, level.end_node):
        rates[node_parents[node] - parent_shift] += rates[node - shift]


@helper
def _share_with_skip_nodes(
    tree: Tree, pairs: np.record, factors: np.ndarray, sums: Sums, slopes: Slopes
) -> None:
    """The rest of step 2, and step 3."""
    starts, last_entries, skip_entries = tree.cross
    rates, cross_rates, passed = slopes
    gains, last_shift = sums.gains, pairs.parent_entry_shift
    for node in range(pairs.first_node, pairs.end_node):
        pair, rate = node - tree.first_pair, rates[node - pairs.node_shift]
        rates[skip_node(tree.trie.tokens[node])] += rate
        for term in range(starts[pair], starts[pair + np.uint64(1)]):
            last, skip = last_entries[term] - last_shift, skip_entries[term]
            scaled = rate * factors[skip]
            cross_rates[last] += scaled - rate
            passed[skip] += scaled * gains[last]


@helper
def _expect_counts(
    tree: Tree,
    text: Observed,
    piece: np.ndarray,
    number: int,
    factors: np.ndarray,
    sums: Sums,
    slopes: Slopes,
) -> None:
    """Step 4, for the entries of one level."""
    _, nodes, parents, skips = tree.links
    rates, cross_rates, passed = slopes
    level, masses, counts, per_event = piece[number], sums.masses, text.counts, 1.0 / text.events
    shift, parent_shift, node_shift = level.entry_shift, level.parent_entry_shift, level.node_shift
    is_deepest = number == len(piece) - 1

    for entry in range(level.first_entry, level.end_entry):
        slot, parent, rate = entry - shift, parents[entry] - parent_shift, rates[nodes[entry] - node_shift]
        base = masses[parent]
        has_skip = number == PAIR_LEVEL and skips[entry] != NOT_FOUND
        if has_skip:
            base *= factors[skips[entry]]
        if number == LAST_LEVEL:
            rate += cross_rates[slot]
        expected = rate * masses[slot] + (0.0 if is_deepest else passed[slot])
        factors[entry] = (expected - counts[entry]) * per_event

        through_base = expected - rate * base
        passed[parent] += through_base
        if has_skip:
            passed[skips[entry]] += through_base


@summing_helper
def _observed_logits(counts: np.ndarray, weights: np.ndarray, first: np.uint64, end: np.uint64) -> float:
    """Σ n θ."""
    total = 0.0
    for entry in range(first, end):
        total += counts[entry] * np.float64(weights[entry])
    return total


@kernel
def backward_shared(
    trie: Trie, text: Observed, weights: np.ndarray, factors: np.ndarray, slopes: Slopes, share: float
) -> float:
    """Step 4 for the shared entries, whose factors become their gradient. Returns their terms of L.

    It takes `share` of their counts: all, unless `slopes` holds only one rank's part.
    """
    entry_starts, outcomes, counts = trie.entry_starts, trie.outcomes, text.counts
    rates, passed, per_event = slopes.rates, slopes.passed, 1.0 / text.events
    last_shared = skip_node(vocab_size(trie)) - 1
    for node in range(last_shared, -1, -1):  # the root last: the others pass to it
        rate = rates[node]
        for entry in range(entry_starts[node], entry_starts[node + 1]):
            mass = np.float64(factors[entry])
            if node != ROOT:
                # What was passed to this entry reaches the root through the last nodes. Only its gain is new.
                base = factors[outcomes[entry]]
                mass *= base
                passed[outcomes[entry]] += rate * (mass - base)
            factors[entry] = (rate * mass + passed[entry] - share * counts[entry]) * per_event
    return -_observed_logits(counts, weights, np.uint64(0), np.uint64(entry_starts[last_shared + 1]))
