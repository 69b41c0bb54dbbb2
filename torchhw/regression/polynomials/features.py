"""Polynomial features as a matrix."""

from typing import Any

import numpy as np

from torchhw.regression.array_inputs import as_inputs, like
from torchhw.regression.polynomials.terms import count_terms, product_runs, require_cells
from torchhw.runtime.jit import kernel
from torchhw.runtime.threads import over_ranges


def polynomial_features(X: Any, degree: int) -> Any:
    """All monomials of X's columns up to `degree`, the leading 1 included, in `term_names`' order.

    A tensor gives a tensor, without gradients. float32 stays float32; other types become float64.
    """
    inputs = as_inputs(X, keep_float32=True)
    terms = count_terms(inputs.shape[1], degree)
    require_cells(len(inputs), terms)
    inputs = np.ascontiguousarray(inputs if degree else inputs[:, :0])
    runs = product_runs(inputs.shape[1], degree).astype(np.uint32)
    features = np.empty((len(inputs), terms), inputs.dtype)
    over_ranges(
        lambda low, high: _expand(inputs[low:high], runs, features[low:high]), len(inputs), 2**18 // terms
    )
    return like(X, features)


@kernel
def _expand(inputs: np.ndarray, runs: np.ndarray, features: np.ndarray) -> None:
    for row in range(len(inputs)):
        features[row, 0] = 1.0
        for column in range(inputs.shape[1]):
            features[row, 1 + column] = inputs[row, column]
        for run in range(len(runs)):
            target, source, factor = runs[run, 0], runs[run, 1], features[row, runs[run, 3]]
            for offset in range(runs[run, 2]):
                features[row, target + offset] = features[row, source + offset] * factor
