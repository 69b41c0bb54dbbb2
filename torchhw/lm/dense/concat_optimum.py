"""The best `concat` model, by iterative proportional fitting. It shares no code with the optimizers.

The model is p(w | b, a) ∝ A[a, w] B[b, w]. Each half-sweep scales A, or B, by the ratio of its observed
counts to those that the model expects, which never raises the loss.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchhw.lm.counts import Counts, distinct_pairs
from torchhw.lm.sparse.sorted_rows import Index, overlap, starts_of
from torchhw.runtime.jit import kernel

MAX_SWEEPS = 20_000
_TERM_VISITS = 400_000_000  # bounds the time on a large vocabulary
_TOLERANCE = 1e-7  # on the share of the counts that the model misplaces


class ConcatFit(NamedTuple):
    loss: float
    converged: bool
    features: Tensor  # the weight of `features[i]` on `outcomes[i]` is `weights[i]`; the rest are -inf
    outcomes: Tensor
    weights: Tensor


def fit_concat(counts: Counts) -> ConcatFit:
    size = counts.vocab_size
    before, last = counts.contexts.T
    ones = torch.cat([last[counts.rows], size + before[counts.rows]])
    features, outcomes, _, merged = distinct_pairs(ones, counts.outcomes.repeat(2), size)
    # Position 0 stays unused, as `overlap` asks.
    observed = np.append(0.0, merged.bincount(counts.weights.repeat(2) / counts.weights.sum()).numpy())
    starts = starts_of(features.numpy(), 2 * size, first=1)
    terms = overlap(
        starts, np.append(0, outcomes.numpy()).astype(Index), last.numpy(), size + before.numpy(), size
    )
    shares = (counts.context_totals / counts.weights.sum()).numpy()

    halves = (slice(1, int(starts[size])), slice(int(starts[size]), len(observed)))
    factors = np.ones(len(observed))
    factors[halves[0]] = observed[halves[0]]  # the best onehot model
    totals = np.empty(len(shares))
    converged = False
    for _ in range(min(MAX_SWEEPS, max(5, _TERM_VISITS // (2 * len(terms.left))))):
        misplaced = 0.0
        for half, scaled, other in (
            (halves[1], terms.right, terms.left),
            (halves[0], terms.left, terms.right),
        ):
            expected = np.zeros(len(factors))
            _expect(terms.starts, scaled, other, factors, shares, totals, expected)
            misplaced += np.abs(expected[half] - observed[half]).sum()
            factors[half] *= observed[half] / expected[half]
        if converged := bool(misplaced < _TOLERANCE):
            break
    _expect(terms.starts, terms.left, terms.right, factors, shares, totals, np.zeros(len(factors)))
    weights = np.log(factors[1:])
    loss = float(shares @ np.log(totals) - observed[1:] @ weights)
    return ConcatFit(loss, converged, features, outcomes, torch.from_numpy(weights))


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
    for context in range(len(shares)):
        total = 0.0
        for term in range(starts[context], starts[context + 1]):
            total += factors[scaled[term]] * factors[other[term]]
        totals[context] = total
        rate = shares[context] / total
        for term in range(starts[context], starts[context + 1]):
            expected[scaled[term]] += rate * factors[scaled[term]] * factors[other[term]]
