"""The sums of piece.py in float64 tensors, for any device. autograd finds their gradient.

`SparseLM` computes its loss so, with the whole tree as one piece, and a fit on a GPU trains large pieces so.
Indices are used only with `index_select` and `index_add`, because the backward pass of `x[index]` would sort
them. Computing a loss copies nothing to the device, and never waits for it.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchhw.lm.sparse.adam import PenalisedAdam
from torchhw.lm.sparse.piece import Piece, piece_of
from torchhw.lm.sparse.shared import Shared
from torchhw.lm.sparse.trie import FIRST_SKIP_NODE
from torchhw.lm.sparse.whole_tree import WholeTree


def _on(device: torch.device, array: np.ndarray) -> Tensor:
    return torch.from_numpy(array.astype(np.float64 if array.dtype.kind == "f" else np.int32)).to(device)


def _rows_on(device: torch.device, starts: np.ndarray) -> Tensor:
    """The row of each item."""
    return torch.repeat_interleave(_on(device, np.diff(starts)), output_size=int(starts[-1] - starts[0]))


class PieceSums:
    """A piece's arrays on a device."""

    def __init__(self, piece: Piece, device: torch.device) -> None:
        self._node_edges, self._entry_edges = piece.node_edges.tolist(), piece.entry_edges.tolist()
        self._on = {name: _on(device, x) for name, x in piece._asdict().items() if isinstance(x, np.ndarray)}
        self._term_pairs = _rows_on(device, piece.terms.starts)
        self._term_entries, self._term_skips = (_on(device, each) for each in piece.terms[1:])

    def normalisers(self, weights: Tensor, shared_factors: Tensor, shared_normalisers: Tensor) -> Tensor:
        on, factors = self._on, weights.exp()
        scales = torch.ones_like(factors).index_copy(
            0, on["scaled"].long(), shared_factors.index_select(0, on["scales"])
        )
        masses, gains = torch.ones_like(factors[:1]), [torch.zeros_like(factors[:1])]
        for level in (slice(*ends) for ends in pairwise(self._entry_edges)):
            bases = masses.index_select(0, on["parents"][level]) * scales[level]
            masses = torch.cat([masses, bases * factors[level]])
            gains.append(masses[level] - bases)
        all_gains = torch.cat(gains)
        terms = all_gains.index_select(0, self._term_entries) * (
            shared_factors.index_select(0, self._term_skips) - 1
        )
        from_skips = shared_normalisers.index_select(0, on["skip_nodes"]).index_add(
            0, self._term_pairs, terms
        )
        own = (
            torch.zeros_like(on["endings"])
            .index_add(0, on["nodes"], all_gains)
            .index_add(0, on["pairs"], from_skips)
        )
        normalisers = shared_normalisers[:1]
        for level in (slice(*ends) for ends in pairwise(self._node_edges)):
            normalisers = torch.cat(
                [normalisers, normalisers.index_select(0, on["node_parents"][level]) + own[level]]
            )
        return normalisers

    def loss(self, weights: Tensor, normalisers: Tensor) -> Tensor:
        return torch.xlogy(self._on["endings"], normalisers).sum() - (self._on["counts"] * weights).sum()


class TreeSums:
    """A whole tree on a device. Its weights are one vector, the shared ones first."""

    def __init__(self, tree: WholeTree, device: torch.device) -> None:
        self.device, self._size = device, tree.trie.vocab_size
        self._piece = PieceSums(piece_of(tree.levels, tree.shared), device)
        self._counts, self._events = (
            _on(device, tree.shared_counts.astype(float)),
            int(tree.shared_counts[: self._size].sum()),
        )
        self._skip_nodes = _rows_on(device, tree.shared.starts[FIRST_SKIP_NODE:])
        self._skip_outcomes = _on(device, tree.shared.values[self._size :])

    def normalisers(self, weights: Tensor) -> Tensor:
        """Each node's. A skip node gets the sum of its gains."""
        _, _, shared, own = self._sums(weights)
        return torch.cat([shared, own[1:]])

    def mean_loss(self, weights: Tensor) -> Tensor:
        shared, own, _, normalisers = self._sums(weights)
        return (self._piece.loss(own, normalisers) - (self._counts * shared).sum()) / self._events

    def _sums(self, weights: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The shared weights and the piece's, and then the normalisers of each."""
        shared, own = weights.double().tensor_split([len(self._counts)])
        own, factors = torch.nn.functional.pad(own, (1, 0)), shared.exp()
        masses, skip_factors = factors.tensor_split([self._size])
        gains = masses.index_select(0, self._skip_outcomes) * (skip_factors - 1)
        normalisers = torch.cat(
            [masses.sum(0, keepdim=True), torch.zeros_like(masses).index_add(0, self._skip_nodes, gains)]
        )
        return shared, own, normalisers, self._piece.normalisers(own, factors, normalisers)


class TensorPiece:
    """`CompiledPiece`, with tensor operations and an ordinary optimizer."""

    def __init__(
        self,
        piece: Piece,
        shared: Shared,
        penalties: np.ndarray | None = None,
        *,
        device: torch.device,
        backend: str,
    ) -> None:
        self._sums, self._shared = (
            PieceSums(piece, device),
            [_on(device, x) for x in (shared.factors, shared.normalisers)],
        )
        self._weights = torch.zeros(len(piece.nodes), dtype=torch.float32, device=device, requires_grad=True)
        if penalties is not None:
            self._optimizer = PenalisedAdam([self._weights], lr=0.0, backend=backend)
            self._optimizer.fix(
                self._weights, count=piece.counts, discount=penalties[0], precision=penalties[1]
            )

    @property
    def weights(self) -> np.ndarray:
        return self._weights.detach().cpu().numpy()

    @property
    def normalisers(self) -> np.ndarray:
        return self._normalisers.detach().cpu().numpy()

    @torch.enable_grad()
    def train(self, lrs: np.ndarray) -> np.ndarray:
        losses = []
        for lr in lrs.tolist():
            (loss := self._loss(self._weights)).backward()
            losses.append(loss.detach())
            self._optimizer.param_groups[0]["lr"] = lr
            self._optimizer.step()
            self._optimizer.zero_grad()
        return torch.stack([*losses, self._loss(self._weights.detach())]).cpu().numpy()

    def loss_at(self, weights: np.ndarray) -> float:
        return self._loss(_on(self._weights.device, weights)).item()

    def _loss(self, weights: Tensor) -> Tensor:
        weights = weights.double()
        self._normalisers = self._sums.normalisers(weights, *self._shared)
        return self._sums.loss(weights, self._normalisers)


class KnownGradient(torch.autograd.Function):
    """`apply(weights, find)` gives autograd a loss whose value and gradient both come from `find()`."""

    @staticmethod
    def forward(ctx: Any, weights: Tensor, find: Callable[[], tuple[float, Tensor]]) -> Tensor:
        loss, gradient = find()
        ctx.save_for_backward(gradient)
        return torch.tensor(loss, dtype=torch.float64, device=weights.device)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        (gradient,) = ctx.saved_tensors
        return (gradient if upstream == 1 else gradient * upstream), None
