"""The sparse model's loss on its training text, divided among threads and ranks by the last token."""

from collections.abc import Callable
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchhw.lm.sparse import loss_kernels
from torchhw.lm.sparse.loss_tensors import TensorLoss
from torchhw.lm.sparse.sorted_rows import Overlap, overlap
from torchhw.lm.sparse.trie import Links, Tally, Trie
from torchhw.runtime.ranks import Ranks
from torchhw.runtime.threads import in_parallel, thread_count

_ENTRIES_PER_PIECE = 16_384  # small enough to stay in cache from the forward pass to the backward
_MOST_THREADS = 8  # each needs its own copy of the shared entries' sums


class Piece(NamedTuple):
    """The contexts whose last token is in one range."""

    levels: np.ndarray
    cross: Overlap


class Objective:
    """Maps weights to the mean cross-entropy, which supports `backward()`.

    With several ranks each does its share, and all get the whole loss and the whole gradient.
    """

    def __init__(self, trie: Trie, links: Links, tally: Tally, ranks: Ranks) -> None:
        self.trie, self.links, self.tally, self.ranks = trie, links, tally, ranks
        self._on_device: TensorLoss | None = None
        self.shared_entries = int(trie.entry_starts[1 + trie.vocab_size])
        # The entries and nodes under each token and all before it.
        ends, work = np.arange(1 + trie.vocab_size, 2 + 2 * trie.vocab_size), np.zeros(trie.vocab_size + 1)
        for _ in trie.levels():
            work += trie.entry_starts[ends] + ends.astype(float)
            ends = trie.child_starts[ends]
        seen = 1 + int(np.flatnonzero(tally.nodes[1 + trie.vocab_size : 1 + 2 * trie.vocab_size])[-1])
        cuts = np.searchsorted(work, np.arange(work[0], work[seen], 2 * _ENTRIES_PER_PIECE))
        spans = list(pairwise(sorted({*cuts.tolist(), seen})))[ranks.rank :: ranks.size]
        threads = max(1, min(thread_count(), _MOST_THREADS, len(spans)))
        cut = in_parallel(lambda part: [self._piece(*span) for span in spans[part::threads]], threads)
        self.pieces_by_thread = self._balanced([piece for pieces in cut for piece in pieces], threads)

    def _piece(self, first_token: int, last_token: int) -> Piece:
        trie, levels = self.trie, self.trie.levels(first_token, last_token)
        pairs = slice(*levels[1]) if len(levels) > 1 else slice(0)
        last, before = self.links.node_parents[pairs], 1 + trie.tokens[pairs]
        return Piece(levels, overlap(trie.entry_starts, trie.outcomes, last, before, trie.vocab_size))

    def _balanced(self, pieces: list[Piece], threads: int) -> list[list[Piece]]:
        def cost(piece: Piece) -> int:
            entries = np.diff(self.trie.entry_starts[piece.levels]).sum()
            return int(2 * entries + np.diff(piece.levels).sum() + len(piece.cross.left))

        loads, shares = [0] * threads, [list[Piece]() for _ in range(threads)]
        for piece in sorted(pieces, key=cost, reverse=True):
            lightest = loads.index(min(loads))
            shares[lightest].append(piece)
            loads[lightest] += cost(piece)
        return shares

    def __call__(self, weights: Tensor, backend: str) -> Tensor:
        compute = self.with_kernels if weights.is_cpu and backend == "auto" else self.with_tensors
        return _Loss.apply(weights, compute)  # type: ignore[no-any-return, no-untyped-call]

    @cached_property
    def _scratch(self) -> tuple[loss_kernels.Sums, loss_kernels.Slopes, np.ndarray]:
        sums = loss_kernels.Sums.for_trie(self.trie)
        # The last cell of each thread's sums carries its part of the loss.
        shared = np.empty((len(self.pieces_by_thread), self.shared_entries + self.trie.vocab_size + 2))
        return sums, loss_kernels.Slopes(*(np.empty(len(array)) for array in sums)), shared

    def with_kernels(self, weights: Tensor) -> tuple[float, Tensor]:
        trie, links, tally = self.trie, self.links, self.tally
        sums, slopes, shared = self._scratch
        values = weights.numpy()
        # numpy asks for huge pages, so its large arrays are faster to fill than torch's.
        factors, gradient = np.empty_like(values), np.zeros(len(values), values.dtype)
        torch.exp(weights, out=torch.from_numpy(factors))
        loss_kernels.forward_shared(trie, factors, sums)

        def work(thread: int) -> None:
            own = shared[thread]
            own.fill(0.0)
            for levels, cross in self.pieces_by_thread[thread]:
                loss_kernels.forward(trie, links, levels, cross, factors, sums)
                own[-1] += loss_kernels.backward(
                    trie, links, levels, cross, tally, values, factors, sums, slopes, own, gradient
                )

        in_parallel(work, len(shared))
        for other in shared[1:]:
            shared[0] += other
        self.ranks.add_up(torch.from_numpy(shared[0]), torch.from_numpy(gradient[self.shared_entries :]))
        loss = shared[0, -1] + loss_kernels.backward_shared(trie, tally, values, sums, shared[0], gradient)
        return loss / tally.nodes[0], torch.from_numpy(gradient)

    def with_tensors(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """The same on any device, with the gradient from autograd."""
        if self._on_device is None or self._on_device.device != weights.device:
            pieces = [piece for pieces in self.pieces_by_thread for piece in pieces]
            self._on_device = TensorLoss(
                self.trie, self.links, self.tally, pieces, self.ranks, weights.device
            )
        with torch.enable_grad():
            wide = weights.double().detach().requires_grad_()
            loss = self._on_device(wide)
            (gradient,) = torch.autograd.grad(loss, wide)
        loss = loss.detach()
        self.ranks.add_up(loss, gradient)
        return loss, gradient.to(weights.dtype)


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weights: Tensor, compute: Callable[[Tensor], tuple[Any, Tensor]]) -> Tensor:
        loss, gradient = compute(weights.detach())
        ctx.save_for_backward(gradient)
        return torch.as_tensor(loss, dtype=torch.float64, device=weights.device)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        (gradient,) = ctx.saved_tensors
        return gradient if upstream.is_cpu and upstream == 1 else gradient * upstream, None
