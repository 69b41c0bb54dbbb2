"""Training one piece on the CPU, through the kernel of piece_kernel.py.

The kernel is kept as machine code, with Adam's rule compiled into it. So after its first use, a fit imports
neither torch nor numba.
"""

from typing import NamedTuple

import numpy as np

from torchhw.lm.sparse.piece import Piece
from torchhw.lm.sparse.shared import Shared
from torchhw.runtime.native import Native

_take_steps = Native("torchhw.lm.sparse.piece_kernel", "take_steps")
WEIGHTS, GRADIENT, MEAN, SQUARE, COUNT, DISCOUNT, PRECISION = range(7)  # as `PenalisedAdam.rule` takes them
_TERMS_AT_ONCE = 2**16


class Arrays(NamedTuple):
    """A `Piece` with the shared weights' numbers in place of their indices, and room for the sums."""

    node_parents: np.ndarray
    endings: np.ndarray
    nodes: np.ndarray
    parents: np.ndarray
    scales: np.ndarray  # by entry, as far as any is scaled
    pairs: np.ndarray
    skip_gains: np.ndarray  # by pair
    term_starts: np.ndarray
    term_entries: np.ndarray
    term_factors: np.ndarray
    root: np.ndarray  # its normaliser
    vectors: np.ndarray  # the seven of the rule, end to end
    masses: np.ndarray
    gains: np.ndarray  # by entry of a last node
    normalisers: np.ndarray


class CompiledPiece:
    """A piece's weights, which start at 0, and its optimizer. `TensorPiece` is the same on any device."""

    def __init__(self, piece: Piece, shared: Shared, penalties: np.ndarray | float = 0.0) -> None:
        self._vectors, self._taken = np.zeros((PRECISION + 1, len(piece.nodes)), np.float32), 0
        self._vectors[COUNT], self._vectors[DISCOUNT:] = piece.counts, penalties
        scales = np.ones(piece.scaled.max(initial=0) + 1, np.float32)
        scales[piece.scaled] = shared.factors.take(piece.scales)
        term_factors = np.empty(len(piece.terms.right), np.float32)
        for first in range(0, len(term_factors), _TERMS_AT_ONCE):  # `take` widens its indices to 8 bytes
            some = slice(first, first + _TERMS_AT_ONCE)
            term_factors[some] = shared.factors.take(piece.terms.right[some])
        self._arrays = Arrays(
            node_parents=piece.node_parents,
            endings=piece.endings,
            nodes=piece.nodes,
            parents=piece.parents,
            scales=scales,
            pairs=piece.pairs,
            skip_gains=shared.normalisers.take(piece.skip_nodes),
            term_starts=piece.terms.starts,
            term_entries=piece.terms.left,
            term_factors=term_factors,
            root=shared.normalisers[:1],
            vectors=self._vectors.ravel(),
            masses=np.empty(len(piece.nodes)),
            gains=np.empty(piece.entry_edges[1]),
            normalisers=np.empty(len(piece.endings)),
        )

    @property
    def weights(self) -> np.ndarray:
        return np.asarray(self._vectors[WEIGHTS])

    @property
    def gradient(self) -> np.ndarray:
        """That of the last step, without the penalty's."""
        return np.asarray(self._vectors[GRADIENT])

    def train(self, lrs: np.ndarray) -> np.ndarray:
        """Take a step at each step size. Returns the summed loss before each, and after the last."""
        losses = np.empty(len(lrs) + 1)
        _take_steps(self._arrays, self._taken, lrs, losses)
        self._taken += len(lrs)
        return losses

    def loss_at(self, weights: np.ndarray) -> float:
        self.weights[:] = weights
        return float(self.train(np.zeros(0))[0])

    @property
    def normalisers(self) -> np.ndarray:
        """As they were for the last loss."""
        return self._arrays.normalisers
