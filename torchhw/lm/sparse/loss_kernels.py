"""The sparse model's loss on the CPU: compiled kernels, on pieces that are dealt out to ranks and threads."""

from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchhw.lm.sparse.gradient import CountedTrie, SharedSlopes, Slopes, backward, backward_shared
from torchhw.lm.sparse.links import cross_terms
from torchhw.lm.sparse.normalisers import Piece, Sums, forward, forward_shared
from torchhw.lm.sparse.trie import PAIR_LEVEL, Trie
from torchhw.runtime.ranks import Ranks
from torchhw.runtime.threads import in_parallel, thread_count

_PIECE_SIZE = 32_768  # entries and nodes: few enough to stay in cache from the forward pass to the backward
_MOST_THREADS = 8  # each needs its own copy of the shared entries' sums


class KernelLoss:
    """Maps weights like `like` to this rank's own term of the mean loss."""

    def __init__(self, text: CountedTrie, ranks: Ranks, like: Tensor) -> None:
        trie = text.trie
        self.text, self.own_share = text, 1 / ranks.size
        # Autograd rounds the gradient to the weights' dtype, unless their `grad_dtype` says otherwise.
        self.gradient_dtype = like.detach().numpy().dtype if ranks.size == 1 else np.dtype(np.float64)
        self.pieces_by_thread = _own_pieces(text, ranks)
        self.sums = Sums.empty(trie, like.detach().numpy())
        self.slopes = Slopes(
            rates=np.empty_like(self.sums.totals),
            cross_rates=np.empty_like(self.sums.gains),
            passed=np.empty_like(self.sums.masses),
            gradient=np.empty(0),  # each call gives its own away
        )
        self.shared_by_thread = [
            SharedSlopes(np.empty(trie.skip_nodes.stop), np.empty(trie.shared_entries.stop))
            for _ in self.pieces_by_thread
        ]

    def __call__(self, weights: Tensor) -> Tensor:
        return _WithKnownGradient.apply(weights, self)  # type: ignore[no-any-return, no-untyped-call]

    def loss_and_gradient(self, weights: Tensor) -> tuple[float, Tensor]:
        text, sums = self.text, self.sums._replace(weights=weights.numpy())
        # numpy asks for huge pages, so its large arrays are faster to fill than torch's.
        slopes = self.slopes._replace(gradient=np.zeros(len(weights), self.gradient_dtype))
        torch.exp(weights, out=torch.from_numpy(sums.factors))
        forward_shared(text.trie, sums)

        def work(thread: int) -> float:
            shared, loss = self.shared_by_thread[thread], 0.0
            for array in shared:
                array.fill(0.0)
            for piece in self.pieces_by_thread[thread]:
                forward(text.trie, text.links, piece, sums)
                loss += backward(text, piece, sums, slopes, shared)
            return loss

        loss = sum(in_parallel(work, len(self.pieces_by_thread)))
        shared, *others = self.shared_by_thread
        for other in others:
            for total, part in zip(shared, other):
                total += part
        loss += backward_shared(text, sums, shared, slopes.gradient, self.own_share)
        return loss / text.tally.events, torch.from_numpy(slopes.gradient)


class _WithKnownGradient(torch.autograd.Function):
    """Hands autograd the gradient that the kernels found along with the loss."""

    @staticmethod
    def forward(ctx: Any, weights: Tensor, kernels: KernelLoss) -> Tensor:
        loss, gradient = kernels.loss_and_gradient(weights.detach())
        ctx.save_for_backward(gradient)
        return torch.tensor(loss, dtype=torch.float64, device="cpu")

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        (gradient,) = ctx.saved_tensors
        return (gradient if upstream == 1 else gradient * upstream), None


def _own_pieces(text: CountedTrie, ranks: Ranks) -> list[list[Piece]]:
    """Cut the tree by last token. Ranks take the pieces in turn, and each shares its own among threads."""
    sizes = text.trie.subtree_starts()
    last_seen = int(np.flatnonzero(text.tally.nodes[text.trie.last_nodes])[-1])
    cuts = np.searchsorted(sizes, np.arange(0, sizes[last_seen + 1], _PIECE_SIZE))
    ranges = [slice(*ends) for ends in pairwise(sorted({*cuts.tolist(), last_seen + 1}))]
    own = ranges[ranks.rank :: ranks.size]
    threads = max(1, min(thread_count(), _MOST_THREADS, len(own)))
    made = in_parallel(lambda thread: [_piece(text, tokens) for tokens in own[thread::threads]], threads)
    return _balanced(text.trie, [piece for pieces in made for piece in pieces], threads)


def _piece(text: CountedTrie, last_tokens: slice) -> Piece:
    levels = text.trie.levels(last_tokens)
    if len(levels) <= PAIR_LEVEL:
        return Piece.of(levels)
    return Piece.of(levels, cross_terms(text.trie, text.links, levels[PAIR_LEVEL]))


def _balanced(trie: Trie, pieces: list[Piece], threads: int) -> list[list[Piece]]:
    """The costliest piece that is left goes to the thread with the least work."""

    def cost(piece: Piece) -> int:
        entries = (trie.entry_starts[piece.stops] - trie.entry_starts[piece.starts]).sum()
        nodes = (piece.stops - piece.starts).sum()
        return int(2 * entries + nodes + len(piece.cross.left))  # an entry takes about twice as long

    loads, shares = [0] * threads, [list[Piece]() for _ in range(threads)]
    for piece in sorted(pieces, key=cost, reverse=True):
        lightest = loads.index(min(loads))
        shares[lightest].append(piece)
        loads[lightest] += cost(piece)
    return shares
