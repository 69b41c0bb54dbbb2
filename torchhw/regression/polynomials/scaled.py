"""Polynomial terms of centred and scaled inputs, which are far better conditioned than raw powers."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from torchhw.regression.polynomials.terms import MAX_FITTED_TERMS, Term, count_terms, list_terms, product_runs

_SAMPLE = 512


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
        sample = np.sort(inputs[:: max(1, len(inputs) // _SAMPLE)], axis=0)
        centres = sample[len(sample) // 2] if centred else np.zeros(inputs.shape[1])
        with np.errstate(invalid="ignore"):  # infinite cells are reported later
            spreads = np.maximum(abs(sample[0] - centres), abs(sample[-1] - centres))
        return cls(centres, np.ldexp(1.0, np.frexp(spreads)[1]), degree)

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
        rows = max(256, 2**17 // len(self.terms))
        return (self.expand(inputs[start : start + rows]) for start in range(0, max(1, len(inputs)), rows))

    def raw_weights(self, weights: np.ndarray) -> np.ndarray:
        """The weights of the same polynomial on the terms of x itself."""
        place = {term: index for index, term in enumerate(self.terms)}
        # Substitute one input at a time, by the binomial theorem.
        raw = weights.astype(np.longdouble)
        holders: list[list[tuple[Term, int]]] = [[] for _ in self.centres]
        for term in self.terms:
            for index, power in Counter(term).items():
                holders[index].append((term, power))
        for index, (centre, scale) in enumerate(zip(self.centres.astype(np.longdouble), self.scales)):
            for term, power in holders[index]:  # lower degrees first, so each is scaled before it is added to
                raw[place[term]] /= np.longdouble(scale) ** power
                at = term.index(index)
                for lost in range(1, power + 1):
                    lower = place[term[:at] + term[at + lost :]]
                    raw[lower] += raw[place[term]] * float(math.comb(power, lost)) * (-centre) ** lost
        return raw.astype(np.float64) + 0.0
