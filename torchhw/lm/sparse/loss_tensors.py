"""The sums of `softmax.py` as tensor operations, for devices that numba's kernels cannot reach."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from torchhw.lm.sparse.sorted_rows import Overlap
from torchhw.lm.sparse.trie import Links, Tally, Trie
from torchhw.runtime.ranks import Ranks


class TensorLoss:
    """This rank's term of the mean loss: that of the contexts in `pieces`, as (levels, cross terms)."""

    def __init__(
        self,
        trie: Trie,
        links: Links,
        tally: Tally,
        pieces: Sequence[tuple[np.ndarray, Overlap]],
        ranks: Ranks,
        device: torch.device,
    ) -> None:
        def joined(arrays: Iterable[np.ndarray]) -> np.ndarray:
            return np.concatenate([np.zeros(0, np.int64), *arrays])

        def moved(*arrays: np.ndarray) -> tuple[Tensor, ...]:
            return tuple(torch.from_numpy(array.astype(np.int64)).to(device) for array in arrays)

        self.device, self.size, self.events = device, trie.vocab_size, int(tally.nodes[0])
        shared = np.arange(self.size, trie.entry_starts[1 + self.size])
        self.shared = moved(shared, links.nodes[shared], links.parents[shared])
        self.levels = []
        for level in range(len(trie.levels())):
            spans = [levels[level] for levels, _ in pieces]
            nodes = joined(np.arange(*span) for span in spans)
            entries = joined(np.arange(*trie.entry_starts[span]) for span in spans)
            self.levels.append(
                moved(nodes, links.node_parents[nodes], entries, links.nodes[entries], links.parents[entries])
            )
            if level == 1:
                self.older = moved(1 + trie.tokens[nodes], links.skips[entries])
                pairs = np.repeat(nodes, joined(np.diff(cross.starts) for _, cross in pieces))
                left, right = (joined(cross[side] for _, cross in pieces) for side in (1, 2))
                self.cross = moved(pairs, left, links.parents[left], right)
        self.node_count = len(trie.tokens)
        self.leaf_counts = torch.from_numpy(tally.nodes[nodes].astype(np.float64)).to(device)
        self.entry_counts = torch.from_numpy(tally.entries / ranks.size).to(device)

    def __call__(self, weights: Tensor) -> Tensor:
        factors = weights.exp()
        masses = factors.clone()
        totals = factors.new_zeros(self.node_count)
        totals[0] = factors[: self.size].sum()
        entries, owners, parents = self.shared
        totals.index_add_(0, owners, factors[parents] * (factors[entries] - 1))
        for level, (nodes, node_parents, entries, owners, parents) in enumerate(self.levels):
            bases = masses[parents]
            totals[nodes] = totals[node_parents]
            if level == 1:
                older, skips = self.older
                pairs, left, left_parents, right = self.cross
                bases = bases * torch.where(skips > 0, factors[skips], 1.0)
                totals.index_add_(0, nodes, totals[older])
                totals.index_add_(0, pairs, (masses[left] - masses[left_parents]) * (factors[right] - 1))
            masses[entries] = bases * factors[entries]
            totals.index_add_(0, owners, masses[entries] - bases)
        return (self.leaf_counts @ totals[nodes].log() - self.entry_counts @ weights) / self.events
