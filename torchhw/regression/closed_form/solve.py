"""The closed form: least squares by QR on centred and scaled columns.

With the terms Φ = QR, the best weights solve Rw = Qᵀy. Reducing [Φ y] as one matrix gives R, Qᵀy and the
residual's length in one triangle, so Q is never formed.
"""

from typing import Any, NamedTuple

import numpy as np

from torchhw.errors import InputError
from torchhw.regression.array_inputs import as_examples, like, require_finite
from torchhw.regression.closed_form.dependence import independent_columns
from torchhw.regression.closed_form.qr import triangle
from torchhw.regression.polynomials.scaled import Basis
from torchhw.runtime.ranks import ALONE, Ranks

_EPSILON = float(np.finfo(np.float64).eps)
_MOST_REFINED_CELLS = 20_000  # extended precision is slow
# Generous counts of the roundings in a term's column.
_ROUNDINGS_IN_QR = 64
_ROUNDINGS_IN_AN_INPUT = 4  # it may have been computed before it was stored


class Solution(NamedTuple):
    basis: Basis
    weights: np.ndarray  # on the basis; 0 on a term that is left out
    loss: float
    kept: list[int]  # the terms in use
    dependent: dict[int, list[int]]  # each term left out as redundant, and the terms that it is made of
    upper: np.ndarray  # the R of the kept terms


def least_squares(X: Any, y: Any, intercept: bool = True) -> Any:
    """The weights w that minimise Σ (φ(x)ᵀw - y)², where φ(x) = (1, x), in closed form.

    It is solved by QR on centred and scaled columns, in float64 on the CPU. A column that is constant,
    or a combination of earlier ones, gets the weight 0.

    Args:
        X: The inputs, of shape (rows, inputs): a list, array, tensor or data frame. A vector is one input.
        y: The targets, one for each row.
        intercept: Whether to fit the first weight. If not, it is 0.

    Returns:
        The 1 + inputs weights, the intercept first. If X is a tensor, a tensor on its device.

    Raises:
        InputError: If a value is missing or infinite, or y does not match X.

    Example:
        >>> from torchhw.regression import least_squares
        >>> least_squares([100, 200, 300, 400], [250, 450, 650, 850]).round(6)
        array([50.,  2.])
    """
    solution = solve(*as_examples(X, y), 1, intercept)
    return like(X, solution.basis.raw_weights(solution.weights))


def solve(
    inputs: np.ndarray, targets: np.ndarray, degree: int, intercept: bool, ranks: Ranks = ALONE
) -> Solution:
    """The least-squares polynomial of this degree."""
    basis = Basis.around(inputs, degree, centred=intercept)
    terms, rows = len(basis.terms), len(inputs)
    offset = Basis.around(targets[:, None], 1, centred=intercept).centres[0]  # y is centred as an input is

    def fill(part: slice, block: np.ndarray) -> None:
        basis.expand(inputs[part], block[:-1])
        block[0] = 1.0 if intercept else 0.0  # a column of zeros will be left out
        with np.errstate(invalid="ignore"):
            np.subtract(targets[part], offset, out=block[-1])

    upper = triangle(fill, rows, terms + 1, ranks)
    if not np.isfinite(upper).all():
        require_finite(X=inputs, y=targets)
        raise InputError(f"the terms of degree {degree} overflow float64; lower the degree")
    columns = independent_columns(upper, _rounding_noise(basis, upper, rows))
    if not intercept:
        del columns.dependent[0]

    kept, weights = columns.kept, np.zeros(terms)
    weights[kept] = np.linalg.solve(columns.upper, columns.projection)
    if rows * terms <= _MOST_REFINED_CELLS:
        centred_targets = targets - np.longdouble(offset)
        weights[kept] += _correction(
            basis.expand(inputs)[kept], centred_targets, weights[kept], columns.upper
        )
    weights[0] += offset
    return Solution(basis, weights, float(columns.residual**2 / rows), kept, columns.dependent, columns.upper)


def _rounding_noise(basis: Basis, upper: np.ndarray, rows: int) -> np.ndarray:
    """A bound on the norm of the rounding errors in each term's column."""
    norms = np.linalg.norm(upper[:, :-1], axis=0)  # R's columns are as long as the terms' own
    inputs = len(basis.centres)
    spreads = norms[1 : 1 + inputs] / np.sqrt(rows) if basis.degree else np.ones(inputs)
    # An input far from zero was rounded more coarsely than its centred values suggest.
    coarseness = (abs(basis.centres) / basis.scales / np.where(spreads > 0, spreads, 1)).tolist()
    of_terms = np.array([sum(coarseness[index] for index in term) for term in basis.terms])
    return np.asarray(_EPSILON * (_ROUNDINGS_IN_QR + _ROUNDINGS_IN_AN_INPUT * of_terms) * norms)


def _correction(terms: np.ndarray, targets: np.ndarray, weights: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """One step of refinement, which recovers the digits that a large residual costs.

    It solves RᵀR d = Φᵀ(y - Φw), with the right side in extended precision. `terms` is Φᵀ.
    """
    # The weights' last digits are taken apart, so that on data with few digits nothing large is rounded.
    fractions, exponents = np.frexp(weights)
    leading = np.ldexp(fractions.astype(np.float32).astype(np.float64), exponents)
    extended = terms.astype(np.longdouble)
    at_leading = (extended @ (targets - leading @ extended)).astype(np.float64)
    right_side = at_leading - terms @ ((weights - leading) @ terms)
    return np.linalg.solve(upper, np.linalg.solve(upper.T, right_side))
