"""Polynomial terms of centred and scaled inputs, which are far better conditioned than raw powers."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from torchhw.regression.polynomials.terms import MAX_FITTED_TERMS, Term, count_terms, list_terms, product_runs

_SAMPLED_ROWS = 512
_BLOCK_CELLS = 2**17  # 1 MB, which stays in a core's cache
_LEAST_BLOCK_ROWS = 256  # so that numpy's cost for each call stays small


@dataclass(frozen=True, eq=False)
class Basis:
    """The terms of `(x - centres) / scales`, the constant first."""

    centres: np.ndarray
    scales: np.ndarray
    degree: int

    @classmethod
    def around(cls, inputs: np.ndarray, degree: int, centred: bool = True) -> "Basis":
        """Any centre and scale near the data will do, so they come from a sample of the rows.

        A centre is one of the values and a scale a power of two, so that they add little rounding.
        """
        count_terms(inputs.shape[1], degree, MAX_FITTED_TERMS)
        sample = np.sort(inputs[:: max(1, len(inputs) // _SAMPLED_ROWS)], axis=0)
        centres = sample[len(sample) // 2] if centred else np.zeros(inputs.shape[1])
        with np.errstate(invalid="ignore"):  # infinite cells are reported later
            spreads = np.maximum(abs(sample[0] - centres), abs(sample[-1] - centres))
        _, exponents = np.frexp(spreads)
        return cls(centres, np.ldexp(1.0, exponents), degree)

    @cached_property
    def terms(self) -> list[Term]:
        return list_terms(len(self.centres), self.degree)

    @cached_property
    def _runs(self) -> list[list[int]]:
        return product_runs(len(self.centres), self.degree).tolist()  # type: ignore[no-any-return]

    def expand(self, inputs: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        """The terms as (term, row): LAPACK's layout, and one in which every product is a long vector."""
        out = np.empty((len(self.terms), len(inputs))) if out is None else out
        out[0] = 1.0
        with np.errstate(all="ignore"):  # callers report what is not finite
            if self.degree:
                linear = out[1 : 1 + len(self.centres)]
                linear[:] = inputs.T
                linear -= self.centres[:, None]
                linear *= 1 / self.scales[:, None]
            for target, source, length, factor in self._runs:
                np.multiply(out[source : source + length], out[factor], out=out[target : target + length])
        return out

    def blocks(self, inputs: np.ndarray) -> Iterator[np.ndarray]:
        """`expand`, a few rows at a time. No rows give one empty block."""
        rows = max(_LEAST_BLOCK_ROWS, _BLOCK_CELLS // len(self.terms))
        return (self.expand(inputs[start : start + rows]) for start in range(0, max(1, len(inputs)), rows))

    def raw_weights(self, weights: np.ndarray) -> np.ndarray:
        """The weights of the same polynomial on the terms of x itself.

        One input at a time, the binomial theorem opens ((x - centre) / scale)^p into the sum over k of
        C(p, k) (-centre)^k x^(p - k) / scale^p. The parts cancel heavily, so this is in extended precision.
        """
        place = {term: index for index, term in enumerate(self.terms)}
        raw = weights.astype(np.longdouble)
        for index, holders in enumerate(self._terms_by_input()):
            centre, scale = np.longdouble(self.centres[index]), np.longdouble(self.scales[index])
            for term, power in holders:  # lower degrees first, so each is scaled before it is added to
                raw[place[term]] /= scale**power
                first = term.index(index)
                for k in range(1, power + 1):
                    lower_term = term[:first] + term[first + k :]
                    raw[place[lower_term]] += raw[place[term]] * float(math.comb(power, k)) * (-centre) ** k
        return raw.astype(np.float64) + 0.0  # adding 0 turns -0.0 into 0.0

    def _terms_by_input(self) -> list[list[tuple[Term, int]]]:
        """For each input, the terms that hold it, and to which power."""
        holders: list[list[tuple[Term, int]]] = [[] for _ in self.centres]
        for term in self.terms:
            for index, power in Counter(term).items():
                holders[index].append((term, power))
        return holders
