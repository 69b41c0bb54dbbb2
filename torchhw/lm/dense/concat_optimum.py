"""The best `concat` model, by iterative proportional fitting. It shares no code with the optimizers.

The model is p(w | b, a) ∝ A[a, w] B[b, w]. Each half-sweep scales A, or B, by the ratio of its observed
counts to those that the model expects, which never raises the loss.

Only the (feature, outcome) that occur have a factor; the rest are 0. So a context's sum has one *term* for
each outcome seen both after a and two after b.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchhw.lm.counts import Counts, group_pairs
from torchhw.lm.sparse.sorted_rows import Overlap, overlap, starts_of
from torchhw.lm.sparse.trie import Index
from torchhw.runtime.jit import kernel

MAX_SWEEPS = 20_000
_FEWEST_SWEEPS = 5
_TERM_VISITS = 400_000_000  # bounds the time on a large vocabulary
_TOLERANCE = 1e-7  # on the share of the counts that the model misplaces
_FIRST = 1  # position 0 of the factors stays unused, as `overlap` asks


class ConcatFit(NamedTuple):
    loss: float
    converged: bool
    features: Tensor  # the weight of `features[i]` on `outcomes[i]` is `weights[i]`; the rest are -inf
    outcomes: Tensor
    weights: Tensor


def fit_concat(counts: Counts) -> ConcatFit:
    size, (before, last) = counts.vocab_size, counts.contexts.T
    ones = torch.cat([last[counts.rows], size + before[counts.rows]])
    seen, which = group_pairs(ones, counts.outcomes.repeat(2), size)
    observed = np.append(0.0, which.bincount(counts.weights.repeat(2) / counts.weights.sum()).numpy())
    starts = starts_of(seen.major.numpy(), 2 * size, _FIRST)
    outcomes = np.append(0, seen.minor.numpy()).astype(Index)
    terms = overlap(starts, outcomes, last.numpy(), size + before.numpy(), size)

    shares = (counts.context_totals / counts.weights.sum()).numpy()
    fitting = _Fitting(terms, shares, observed, first_of_b=int(starts[size]))
    sweeps = min(MAX_SWEEPS, max(_FEWEST_SWEEPS, _TERM_VISITS // (2 * len(terms.left))))
    converged = any(fitting.sweep() < _TOLERANCE for _ in range(sweeps))
    return ConcatFit(fitting.loss(), converged, seen.major, seen.minor, torch.from_numpy(fitting.weights()))


class _Fitting:
    """A's factors and then B's, in one array. `shares` are the contexts' parts of the counts."""

    def __init__(self, terms: Overlap, shares: np.ndarray, observed: np.ndarray, first_of_b: int) -> None:
        self.terms, self.shares, self.observed = terms, shares, observed
        self.a, self.b = slice(_FIRST, first_of_b), slice(first_of_b, len(observed))
        self.factors = np.ones(len(observed))
        self.factors[self.a] = observed[self.a]  # the best onehot model
        self.totals = np.empty(len(shares))

    def sweep(self) -> float:
        """Scale B and then A, and return the share of the counts that was misplaced."""
        misplaced = 0.0
        in_a, in_b = self.terms.left, self.terms.right
        for half, scaled, other in ((self.b, in_b, in_a), (self.a, in_a, in_b)):
            expected = self._expected(scaled, other)[half]
            misplaced += np.abs(expected - self.observed[half]).sum()
            self.factors[half] *= self.observed[half] / expected
        return misplaced

    def weights(self) -> np.ndarray:
        return np.asarray(np.log(self.factors[_FIRST:]))

    def loss(self) -> float:
        self._expected(self.terms.left, self.terms.right)  # for the totals
        return float(self.shares @ np.log(self.totals) - self.observed[_FIRST:] @ self.weights())

    def _expected(self, scaled: np.ndarray, other: np.ndarray) -> np.ndarray:
        expected = np.zeros(len(self.factors))
        _expect(self.terms.starts, scaled, other, self.factors, self.shares, self.totals, expected)
        return expected


@kernel
def _expect(
    starts: np.ndarray,
    scaled: np.ndarray,
    other: np.ndarray,
    factors: np.ndarray,
    shares: np.ndarray,
    totals: np.ndarray,
    expected: np.ndarray,
) -> None:
    """Fill in each context's total, and add each term's expected count to its factor in `scaled`."""
    for context in range(len(shares)):
        total = 0.0
        for term in range(starts[context], starts[context + 1]):
            total += factors[scaled[term]] * factors[other[term]]
        totals[context] = total
        rate = shares[context] / total
        for term in range(starts[context], starts[context + 1]):
            expected[scaled[term]] += rate * factors[scaled[term]] * factors[other[term]]
