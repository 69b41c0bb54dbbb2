"""Polynomial features as a matrix."""

from typing import Any

import numpy as np

from torchhw.regression.array_inputs import as_inputs, as_matrix, like, wants_gradient
from torchhw.regression.polynomials.terms import count_terms, list_terms, product_runs, require_cells
from torchhw.runtime.jit import kernel
from torchhw.runtime.threads import over_ranges

_CELLS_FOR_A_THREAD = 2**18  # fewer take less time than starting one


def polynomial_features(X: Any, degree: int) -> Any:
    """All monomials of X's columns up to a degree, the leading 1 included.

    With d inputs there are C(d + degree, degree), in scikit-learn's order, which `term_names` spells out.
    A lower degree's features are the first columns of a higher one's.

    Args:
        X: The inputs, of shape (rows, inputs): a list, array, tensor or data frame. A vector is one input.
        degree: The highest total power.

    Returns:
        A matrix of shape (rows, terms): float32 if X is, and otherwise float64. A tensor gives a tensor
        on its device. If it requires gradients, they flow; otherwise it is computed on the CPU.

    Raises:
        InputError: If there would be more than a million terms, or more than 2³⁰ numbers.

    Example:
        >>> from torchhw.regression import polynomial_features
        >>> polynomial_features([[2, 3]], degree=2)  # 1, a, b, a², ab, b²
        array([[1., 2., 3., 4., 6., 9.]])
    """
    if wants_gradient(X):
        return _with_gradients(X, degree)
    inputs = as_inputs(X, keep_float32=True)
    terms = count_terms(inputs.shape[1], degree)
    require_cells(len(inputs), terms)
    inputs = np.ascontiguousarray(inputs if degree else inputs[:, :0])
    runs = product_runs(range(inputs.shape[1]), degree).astype(np.uint32)
    features = np.empty((len(inputs), terms), inputs.dtype)

    def expand_rows(start: int, stop: int) -> None:
        _expand(inputs[start:stop], runs, features[start:stop])

    over_ranges(expand_rows, len(inputs), _CELLS_FOR_A_THREAD // terms)
    return like(X, features)


def _with_gradients(X: Any, degree: int) -> Any:
    """By torch's own operations: with x0 = 1, every term is a product of just `degree` columns."""
    import torch

    inputs = as_matrix(X).to(torch.promote_types(X.dtype, torch.float32))
    rows, columns = inputs.shape
    require_cells(rows, count_terms(columns, degree))
    padded = torch.cat([inputs.new_ones(rows, 1), inputs], dim=1)
    terms = list_terms(range(columns), degree)
    factors = [[0] * (degree - len(term)) + [1 + index for index in term] for term in terms]
    features = padded[:, [0] * len(terms)]
    for picked in zip(*factors):
        features = features * padded[:, list(picked)]
    return features


@kernel
def _expand(inputs: np.ndarray, runs: np.ndarray, features: np.ndarray) -> None:
    """`runs` is what `product_runs` gives."""
    for row in range(len(inputs)):
        features[row, 0] = 1.0
        for column in range(inputs.shape[1]):
            features[row, 1 + column] = inputs[row, column]
        for run in range(len(runs)):
            target, source, length = runs[run, 0], runs[run, 1], runs[run, 2]
            factor = features[row, runs[run, 3]]
            for offset in range(length):
                features[row, target + offset] = features[row, source + offset] * factor
