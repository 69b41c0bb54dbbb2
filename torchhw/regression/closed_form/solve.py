"""The closed form: least squares by QR on centred and scaled columns."""

from typing import Any, NamedTuple

import numpy as np

from torchhw.errors import InputError
from torchhw.regression.array_inputs import as_examples, like, require_finite
from torchhw.regression.closed_form.qr import independent_columns, triangle
from torchhw.regression.polynomials.scaled import Basis
from torchhw.runtime.ranks import ALONE, Ranks

_EPSILON = float(np.finfo(np.float64).eps)
_REFINED_CELLS = 20_000  # extended precision is slow


class Solution(NamedTuple):
    basis: Basis
    weights: np.ndarray  # on the basis; 0 on a term that is left out
    loss: float
    kept: list[int]  # the terms in use
    dependent: dict[int, list[int]]  # each term left out as redundant, and the terms that it is made of
    upper: np.ndarray  # the R of the kept terms


def least_squares(X: Any, y: Any, intercept: bool = True) -> Any:
    """The weights with the lowest squared loss, the intercept first (0 if `intercept` is false).

    A column that is constant, or a combination of earlier ones, gets the weight 0.
    """
    solution = solve(*as_examples(X, y), 1, intercept)
    return like(X, solution.basis.raw_weights(solution.weights))


def solve(
    inputs: np.ndarray, targets: np.ndarray, degree: int, intercept: bool, ranks: Ranks = ALONE
) -> Solution:
    basis = Basis.around(inputs, degree, centred=intercept)
    terms, rows = len(basis.terms), len(inputs)
    offset = Basis.around(targets[:, None], 1, centred=intercept).centres[0]

    def fill(part: slice, block: np.ndarray) -> None:
        basis.expand(inputs[part], block[:-1])
        block[0] = intercept
        with np.errstate(invalid="ignore"):
            np.subtract(targets[part], offset, out=block[-1])

    upper = triangle(fill, rows, terms + 1, ranks)
    if not np.isfinite(upper).all():
        require_finite(X=inputs, y=targets)
        raise InputError(f"the terms of degree {degree} overflow float64; lower the degree")

    norms = np.linalg.norm(upper[:, :-1], axis=0)
    # An input far from zero was rounded more coarsely than its centred values suggest.
    spreads = norms[1 : 1 + inputs.shape[1]] / np.sqrt(rows) if degree else np.ones(inputs.shape[1])
    coarseness = (abs(basis.centres) / basis.scales / np.where(spreads > 0, spreads, 1)).tolist()
    roundings = np.array([64 + 4 * sum(coarseness[index] for index in term) for term in basis.terms])
    kept, dependent, reduced = independent_columns(upper, _EPSILON * roundings * norms)
    if not intercept:
        del dependent[0]

    weights = np.zeros(terms)
    weights[kept] = np.linalg.solve(reduced[:-1, :-1], reduced[:-1, -1])
    if rows * terms <= _REFINED_CELLS:
        # One correction in extended precision recovers the digits that a large residual costs.
        wide = basis.expand(inputs)[kept].astype(np.longdouble)
        slope = wide @ (targets - np.longdouble(offset) - weights[kept] @ wide)
        half = np.linalg.solve(reduced[:-1, :-1].T, slope.astype(np.float64))
        weights[kept] += np.linalg.solve(reduced[:-1, :-1], half)
    weights[0] += offset
    return Solution(basis, weights, float(reduced[-1, -1] ** 2 / rows), kept, dependent, reduced[:-1, :-1])
