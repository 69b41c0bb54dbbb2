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

from torchhw.lm.sparse.gradient import CountedTrie
from torchhw.lm.sparse.links import NODES_PER_THREAD, cross_terms
from torchhw.lm.sparse.sorted_rows import Overlap, to_tensor
from torchhw.lm.sparse.trie import LAST_LEVEL, PAIR_LEVEL, ROOT, Trie
from torchhw.runtime.ranks import Ranks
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
    """Maps weights like `like` to this rank's own term of the mean loss."""

    def __init__(self, text: CountedTrie, ranks: Ranks, like: Tensor) -> None:
        trie, device = text.trie, like.device
        levels = trie.levels(_own_tokens(trie, ranks))
        # Other ranks' entries lie between ours, so every second stretch of the weights is left out.
        own = [trie.entries(nodes) for nodes in (_ROOT_NODE, trie.skip_nodes, *levels)]
        edges = [edge for entries in own for edge in (entries.start, entries.stop)]
        self.stretches = [stop - start for start, stop in pairwise([*edges, len(trie.outcomes)])]

        self.skip_level, *_ = _levels_on(device, text, [trie.skip_nodes])
        self.levels = _levels_on(device, text, levels)
        has_skip_entries = len(self.skip_level.nodes) > 0
        has_pairs = len(levels) > PAIR_LEVEL
        self.pair_links = _pair_links_on(device, text, levels) if has_skip_entries and has_pairs else None

        self.events = text.tally.events
        self.leaf_counts = to_tensor(text.tally.nodes[levels[-1]], device).double()
        self.entry_counts = to_tensor(text.tally.entries, device).double().div_(ranks.size)

    def __call__(self, weights: Tensor) -> Tensor:
        weights = weights.double()
        bias_factors, skip_factors, *level_factors = weights.exp().split(self.stretches)[::2]
        root = _LevelSums(masses=bias_factors, gains=bias_factors, totals=bias_factors.sum(0, keepdim=True))

        above = root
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

        log_totals = (self.leaf_counts * above.totals.log()).sum()
        return (log_totals - (self.entry_counts * weights).sum()) / self.events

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


def _own_tokens(trie: Trie, ranks: Ranks) -> slice:
    """A range of last tokens with this rank's share of the nodes and entries."""
    sizes = trie.subtree_starts()
    share = ranks.share(int(sizes[-1]))
    return slice(*np.searchsorted(sizes, [share.start, share.stop]).tolist())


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
