"""How well given weights fit given rows."""

from typing import NamedTuple

import numpy as np

from torchhw.regression.batches import Batch
from torchhw.regression.losses import Loss
from torchhw.regression.polynomials.scaled import Basis

_PERFECT_FIT = 1e-12  # residuals below this share of a constant target are rounding
_ROUNDED_SPREAD = 1e-15  # and a target that varies by less than this share of itself is constant


class Measured(NamedTuple):
    loss: float
    deviation: float  # the root of the mean squared residual
    gradient: np.ndarray  # of the loss


def measure(rows: Batch, basis: Basis, weights: np.ndarray, loss: Loss) -> Measured:
    """One pass over the rows, for any loss."""
    shares = np.full(len(rows), 1 / len(rows)) if rows.weights is None else rows.weights / rows.weights.sum()
    residuals, gradient = np.empty(len(rows)), np.zeros(len(weights))
    total, part = 0.0, slice(0, 0)
    with np.errstate(all="ignore"):
        for block in basis.blocks(rows.inputs.values):
            part = slice(part.stop, part.stop + block.shape[1])
            predictions = loss.predict(weights @ block)
            values, slopes = loss.value_and_slope(predictions, rows.targets[part])
            total += values @ shares[part]
            gradient += block @ (slopes * shares[part])
            residuals[part] = predictions - rows.targets[part]
    return Measured(float(total), root_mean_square(residuals, rows.weights), gradient)


def root_mean_square(values: np.ndarray, weights: np.ndarray | None) -> float:
    unit = float(abs(values).max())  # in which no square overflows
    if not 0 < unit < np.inf:
        return unit
    return unit * float(np.sqrt(np.average((values / unit) ** 2, weights=weights)))


def r_squared(residual_deviation: float, target_deviation: float, target_mean: float) -> float:
    """For a constant target it is 1 if the fit is perfect, and otherwise 0."""
    if target_deviation <= _ROUNDED_SPREAD * abs(target_mean):
        return float(residual_deviation <= _PERFECT_FIT * abs(target_mean))
    share = residual_deviation / target_deviation
    return 1 - share * share
