"""A fitted polynomial: its values, and the arrays that a model file holds of it."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from torchhw.regression.polynomials.scaled import Basis
from torchhw.regression.polynomials.terms import MAX_FITTED_TERMS, count_terms


class Polynomial(NamedTuple):
    """It stays on its scaled basis, because raw powers of inputs far from zero would cancel."""

    basis: Basis
    weights: np.ndarray

    def values(self, inputs: np.ndarray) -> np.ndarray:
        return np.concatenate([self.weights @ block for block in self.basis.blocks(inputs)])

    def to_arrays(self) -> dict[str, np.ndarray]:
        return {"centres": self.basis.centres, "scales": self.basis.scales, "weights": self.weights}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray], degree: int) -> "Polynomial":
        centres, scales, weights = arrays["centres"], arrays["scales"], arrays["weights"]
        terms = count_terms(len(centres), degree, MAX_FITTED_TERMS)
        if weights.shape != (terms,) or scales.shape != centres.shape:
            raise ValueError("its weights do not match its terms")
        return cls(Basis(centres, scales, degree), weights)
