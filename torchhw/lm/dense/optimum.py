"""θ*, the best possible loss of each feature map, and its approximation error.

`onehot` and `outer` have closed forms. The optimum of `concat` is found by iterative proportional fitting,
which shares no code with the optimizers and so can check them.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchhw.errors import InputError, require_choice, require_non_negative
from torchhw.lm.dense.counts import Counts, group_pairs
from torchhw.lm.dense.feature_map import FeatureMap
from torchhw.lm.dense.model import require_dense_fits
from torchhw.lm.features import TEXTBOOK
from torchhw.lm.rows import Overlap, Rows, overlap, starts_of
from torchhw.lm.text.corpus import Corpus
from torchhw.runtime.jit import kernel
from torchhw.runtime.native import Index

# Stands for -inf in concat's θ*, where two tokens never seen together could rule out every outcome.
_NEVER = -1000.0

MAX_SWEEPS = 20_000
_FEWEST_SWEEPS = 5
_TERM_VISITS = 400_000_000  # bounds the time on a large vocabulary
_TOLERANCE = 1e-7  # stop when the expected counts differ from the observed ones by less than this share
_FIRST = 1  # position 0 of the factors stays unused, because `overlap` takes it to mean NOT_FOUND


class Optimum(NamedTuple):
    """The best that a feature map can do on a source: the result of `optimum`.

    Attributes:
        loss: The lowest loss of any weights.
        approximation_error: That loss less the entropy given two tokens of context. For a corpus it is the
            empirical error: the text's own, and not that of the source which the text was drawn from.
        exact: False if the search for `concat`'s optimum had not converged. Both are then upper bounds.

    Example:
        >>> from torchhw.lm import optimum
        >>> from torchhw.lm.sources import xor_source
        >>> optimum(xor_source(), "outer")
        Optimum(loss=0.0, approximation_error=0.0, exact=True)
    """

    loss: float
    approximation_error: float
    exact: bool


def optimum(source: Corpus | Counts, features: str) -> Optimum:
    """The lowest loss of a feature map, and how far that lies above the source's entropy.

    With a as the last token and b as the one before, it is the conditional entropy `H(next | a)` for
    `onehot` and `H(next | b, a)` for `outer`. `concat` lies between them, and has no closed form: its loss
    comes from iterative proportional fitting.

    For a corpus these are empirical: the text's own frequencies after two tokens of context stand for the
    true distribution, chance patterns included. A short text of independent words has a large error, though
    its source has none. For a known source's error, pass `Counts.from_table`.

    Args:
        source: A corpus, or counts with two tokens of context.
        features: "onehot", "concat" or "outer".

    Returns:
        The loss, the approximation error, and whether they are exact.

    Example:
        >>> from torchhw.lm import Corpus, optimum
        >>> best = optimum(Corpus.from_text("anna\\nhannah\\nhans", "char"), "onehot")
        >>> round(best.loss, 4), round(best.approximation_error, 4)
        (0.8144, 0.5082)
    """
    require_choice("features", features, TEXTBOOK)
    counts = Counts.of(source)
    entropy = counts.entropy()
    if features == "concat":
        fit = fit_concat(counts)
        loss, exact = fit.loss, fit.converged
    elif features == "onehot":
        loss, exact = Counts.of(counts, 1).entropy(), True
    else:
        loss, exact = entropy, True
    loss = max(loss, entropy)  # only rounding could put it below the entropy
    return Optimum(loss, loss - entropy, exact)


def theta_star(source: Corpus | Counts, features: str, add_k: float = 0.0) -> Tensor:
    """The weights with the lowest loss. For `onehot` and `outer`, over m tokens, they are log frequencies:

        θ*[context, w] = log((count(context, w) + k) / (count(context) + k m))

    A context that never occurs is uniform. With k = 0, an outcome that never follows its context has the
    weight -inf. So `psi @ theta` is NaN, from 0 × -inf: pick the rows with `theta[last_tokens]`, or multiply
    probabilities, as in `psi @ theta.exp()`. `concat` has no closed form: its weights come from iterative
    proportional fitting.

    Args:
        source: A corpus, or counts.
        features: "onehot", "concat" or "outer".
        add_k: The k that is added to every count.

    Returns:
        θ* in float64 on the CPU, of shape (features, outcomes), for `LinearLM.load_theta`.

    Raises:
        InputError: If the dense model would be too large, or `concat` is asked for with `add_k`.

    Example:
        >>> from torchhw.lm import Corpus, theta_star
        >>> theta_star(Corpus.from_text("a a a a"), "onehot").exp()
        tensor([[0.0000, 1.0000],
                [0.2500, 0.7500]], dtype=torch.float64)
    """
    require_choice("features", features, TEXTBOOK)
    require_non_negative("add_k", add_k)
    counts = Counts.of(source, 1 if features == "onehot" else 2)
    feature_map = FeatureMap.of(features, counts.vocab_size)
    require_dense_fits(feature_map)
    theta = torch.zeros(feature_map.size, counts.vocab_size, dtype=torch.float64, device="cpu")
    if features == "concat":
        if add_k:
            raise InputError("add-k smoothing needs a closed form, and concat has none")
        fit = fit_concat(counts)
        theta.index_fill_(0, fit.features.unique(), _NEVER)
        return theta.index_put_((fit.features, fit.outcomes), fit.weights)
    table = counts.table() + add_k
    (seen_contexts,) = feature_map.indices(counts.contexts)
    theta -= math.log(counts.vocab_size)
    theta[seen_contexts] = (table / table.sum(1, keepdim=True)).log()
    return theta


class _ConcatFit(NamedTuple):
    loss: float
    converged: bool
    features: Tensor  # the weight of `features[i]` on `outcomes[i]` is `weights[i]`; the rest are -inf
    outcomes: Tensor
    weights: Tensor


def fit_concat(counts: Counts) -> _ConcatFit:
    """Find the best `concat` model by iterative proportional fitting.

    The model is p(w | b, a) ∝ A[a, w] B[b, w]. Each half of a sweep multiplies A, or B, by the ratio of its
    observed counts to those that the model expects. That never raises the loss.

    A and B are 0 for a (feature, outcome) that never occurs. So a context's normaliser has one *term* for
    each outcome that was seen both right after a and two places after b.
    """
    size, (before, last) = counts.vocab_size, counts.contexts.T
    ones = torch.cat([last[counts.rows], size + before[counts.rows]])
    seen, which = group_pairs(ones, counts.outcomes.repeat(2), size)
    observed = np.append(0.0, which.bincount(counts.weights.repeat(2) / counts.weights.sum()).numpy())
    starts = starts_of(seen.major.numpy(), 2 * size, _FIRST)
    outcomes = np.append(0, seen.minor.numpy()).astype(Index)
    rows = Rows.of(starts, outcomes, size)
    terms = overlap(rows, last.numpy(), rows, size + before.numpy())

    shares = (counts.context_totals / counts.weights.sum()).numpy()
    fitting = _Fitting(terms, shares, observed, first_of_b=int(starts[size]))
    sweeps = min(MAX_SWEEPS, max(_FEWEST_SWEEPS, _TERM_VISITS // (2 * len(terms.left))))
    converged = any(fitting.sweep() < _TOLERANCE for _ in range(sweeps))
    return _ConcatFit(fitting.loss(), converged, seen.major, seen.minor, torch.from_numpy(fitting.weights()))


class _Fitting:
    """The state of the search. `factors` holds A and then B, and `shares` is each context's probability."""

    def __init__(self, terms: Overlap, shares: np.ndarray, observed: np.ndarray, first_of_b: int) -> None:
        self.terms, self.shares, self.observed = terms, shares, observed
        self.a, self.b = slice(_FIRST, first_of_b), slice(first_of_b, len(observed))
        self.factors = np.ones(len(observed))
        self.factors[self.a] = observed[self.a]  # the best onehot model
        self.normalisers = np.empty(len(shares))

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
        self._expected(self.terms.left, self.terms.right)  # for the normalisers
        return float(self.shares @ np.log(self.normalisers) - self.observed[_FIRST:] @ self.weights())

    def _expected(self, scaled: np.ndarray, other: np.ndarray) -> np.ndarray:
        expected = np.zeros(len(self.factors))
        _expect(self.terms.starts, scaled, other, self.factors, self.shares, self.normalisers, expected)
        return expected


@kernel
def _expect(
    starts: np.ndarray,
    scaled: np.ndarray,
    other: np.ndarray,
    factors: np.ndarray,
    shares: np.ndarray,
    normalisers: np.ndarray,
    expected: np.ndarray,
) -> None:
    """Fill in each context's normaliser, and add each term's expected count to its factor in `scaled`."""
    for context in range(len(shares)):
        normaliser = 0.0
        for term in range(starts[context], starts[context + 1]):
            normaliser += factors[scaled[term]] * factors[other[term]]
        normalisers[context] = normaliser
        rate = shares[context] / normaliser
        for term in range(starts[context], starts[context + 1]):
            expected[scaled[term]] += rate * factors[scaled[term]] * factors[other[term]]
