"""The sums of `normalisers.py` as tensor operations, for any device. Autograd finds their gradient.

Each level's weights are one slice, and its indices are int32 and count from the start of the level that
they point into. Only `index_select` and `index_add` follow them: each is the other's backward, where that of
`x[index]` would sort. A call copies nothing to the device and never waits for it.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchhw.lm.sparse.layout import CountedTrie
from torchhw.lm.sparse.links import NODES_PER_THREAD, cross_terms
from torchhw.lm.sparse.sorted_rows import Overlap
from torchhw.lm.sparse.trie import LAST_LEVEL, PAIR_LEVEL, ROOT, Index
from torchhw.runtime.threads import over_ranges

_ROOT_NODE = slice(ROOT, ROOT + 1)


class _Level(NamedTuple):
    """How a level, or the skip nodes, hang from the shorter contexts."""

    node_parents: Tensor  # by node
    nodes: Tensor  # by entry
    parents: Tensor  # by entry, into the next shorter level that has entries


class _PairLinks(NamedTuple):
    """How the pairs hang from the skip nodes."""

    skip_nodes: Tensor  # by pair
    skips: Tensor  # by entry
    term_pairs: Tensor  # by cross term, as are the next two
    term_last_entries: Tensor
    term_skip_entries: Tensor


class _LevelSums(NamedTuple):
    masses: Tensor
    gains: Tensor
    totals: Tensor


class TensorLoss:
    """Maps float64 weights to the term of the mean loss from the last tokens `tokens`, for one of `ranks`."""

    def __init__(self, text: CountedTrie, tokens: slice, ranks: int, device: torch.device) -> None:
        trie = text.trie
        levels = trie.levels(tokens)
        # Other ranks' entries lie between ours, so every second stretch of the weights is left out.
        own = [trie.entries(nodes) for nodes in (_ROOT_NODE, trie.skip_nodes, *levels)]
        edges = [edge for entries in own for edge in (entries.start, entries.stop)]
        self.stretches = [stop - start for start, stop in pairwise([*edges, len(trie.outcomes)])]

        self.skip_level, *_ = _levels_on(device, text, [trie.skip_nodes])
        self.levels = _levels_on(device, text, levels)
        has_pairs = len(levels) > PAIR_LEVEL
        self.pair_links = _pair_links_on(device, text, levels) if trie.has_skips and has_pairs else None

        self.events = text.tally.events
        endings = [text.tally.endings[nodes] for nodes in levels]
        self.endings = [to_tensor(each, device).double() if each.any() else None for each in endings]
        counts = np.zeros(len(trie.outcomes))
        for entries in own:
            counts[entries] = text.tally.entries[entries]
        counts[trie.shared_entries] /= ranks
        self.entry_counts = torch.from_numpy(counts).to(device)

    def __call__(self, weights: Tensor) -> Tensor:
        bias_factors, skip_factors, *level_factors = weights.exp().split(self.stretches)[::2]
        root = _LevelSums(masses=bias_factors, gains=bias_factors, totals=bias_factors.sum(0, keepdim=True))

        above, loss = root, -(self.entry_counts * weights).sum()
        for number, (level, factors) in enumerate(zip(self.levels, level_factors)):
            bases = above.masses.index_select(0, level.parents)
            totals = above.totals.index_select(0, level.node_parents)
            if number == PAIR_LEVEL and self.pair_links:
                bases = bases * skip_factors.index_select(0, self.pair_links.skips)
                totals = totals + self._from_skip_nodes(self.pair_links, root, above, skip_factors)
            masses = bases * factors
            gains = masses - bases
            totals = totals.index_add(0, level.nodes, gains)
            above = _LevelSums(masses if len(masses) else above.masses, gains, totals)
            if (endings := self.endings[number]) is not None:
                loss = loss + (endings * totals.log()).sum()
        return loss / self.events

    def _from_skip_nodes(
        self, pairs: _PairLinks, root: _LevelSums, last: _LevelSums, skip_factors: Tensor
    ) -> Tensor:
        """What each pair's total takes from its skip node: that node's gains, and the cross terms."""
        excess = skip_factors - 1
        gains = root.masses.index_select(0, self.skip_level.parents) * excess
        by_skip_node = torch.zeros_like(root.masses).index_add(0, self.skip_level.nodes, gains)
        last_gains = last.gains.index_select(0, pairs.term_last_entries)
        terms = last_gains * excess.index_select(0, pairs.term_skip_entries)
        return by_skip_node.index_select(0, pairs.skip_nodes).index_add(0, pairs.term_pairs, terms)


def to_tensor(indices: np.ndarray, device: torch.device) -> Tensor:
    """Unsigned indices as int32. On the CPU it shares the memory of an array of `Index`."""
    return torch.from_numpy(indices.astype(Index, copy=False).view(np.int32)).to(device)


def _within(indices: np.ndarray, target: slice, device: torch.device) -> Tensor:
    return to_tensor(indices, device) - int(target.start)


def _levels_on(device: torch.device, text: CountedTrie, levels: list[slice]) -> list[_Level]:
    """`levels` go down from the root."""
    trie, links = text.trie, text.links
    nodes_above, entries_above = _ROOT_NODE, trie.entries(_ROOT_NODE)
    moved = []
    for nodes in levels:
        entries = trie.entries(nodes)
        moved.append(
            _Level(
                node_parents=_within(links.node_parents[nodes], nodes_above, device),
                nodes=_within(links.nodes[entries], nodes, device),
                parents=_within(links.parents[entries], entries_above, device),
            )
        )
        nodes_above = nodes
        if entries.start < entries.stop:
            entries_above = entries
    return moved


def _pair_links_on(device: torch.device, text: CountedTrie, levels: list[slice]) -> _PairLinks:
    trie, pairs = text.trie, levels[PAIR_LEVEL]
    last_entries, skip_entries = trie.entries(levels[LAST_LEVEL]), trie.entries(trie.skip_nodes)

    def find_terms(low: int, high: int) -> Overlap:
        return cross_terms(trie, text.links, slice(pairs.start + low, pairs.start + high))

    # The threads' parts are joined on the device, which copies far faster than the host.
    parts = over_ranges(find_terms, pairs.stop - pairs.start, NODES_PER_THREAD)
    terms_per_pair = torch.cat([to_tensor(part.starts, device).diff() for part in parts])
    terms = sum(len(part.left) for part in parts)
    return _PairLinks(
        skip_nodes=to_tensor(trie.tokens[pairs], device),
        skips=_within(text.links.skips[trie.entries(pairs)], skip_entries, device),
        term_pairs=torch.repeat_interleave(terms_per_pair, output_size=terms),
        term_last_entries=torch.cat([_within(part.left, last_entries, device) for part in parts]),
        term_skip_entries=torch.cat([_within(part.right, skip_entries, device) for part in parts]),
    )
