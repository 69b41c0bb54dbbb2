"""Whether descent has converged.

A small gradient proves little: on ill-conditioned data it is tiny far from the optimum. So we ask what a
Newton step would gain. With the gradient g and the Hessian H = RᵀR, that *gap* is gᵀH⁻¹g / 2 = |R⁻ᵀg|² / 2.
For least squares it is exactly how far the loss lies above the lowest. R⁻ᵀg is the *whitened* gradient.
"""

import numpy as np

from torchhw.regression.descent.gradient import TINY, Problem

_GAP_TOLERANCE = 1e-5  # as a share of the loss
_NEGLIGIBLE_RESIDUAL = 1e-8  # as a share of the targets' range: half of float64's digits
_ROUNDED_RESIDUAL = 4e-15  # as a share of the targets themselves: about 16 roundings
_SAMPLED_ROWS = 1024
_SAMPLING_MARGIN = 4  # how far a sample of the rows may overstate a gain
_FLAT = 1e-13  # a singular value of R below this share of the largest is rounding: the columns are dependent


def newton_gap(whitened_gradient: np.ndarray) -> float:
    """By how much a Newton step expects to lower the loss."""
    return float(whitened_gradient @ whitened_gradient) / 2


def gap_is_closed(gap: float, loss: float, negligible: float = 0.0) -> bool:
    """The test of convergence. A perfect fit has no loss to take a share of, and needs `negligible`."""
    return bool(gap <= _GAP_TOLERANCE * loss + negligible)


def has_converged(problem: Problem, weights: np.ndarray, loss: float, gradient: np.ndarray) -> bool:
    """The test at weights whose Hessian is not yet known, and may be singular."""
    negligible = _negligible_loss(problem)
    is_plain = not len(problem.row_weights) and not len(problem.penalty)
    if problem.loss.is_least_squares and is_plain:
        # The Hessian costs more than many epochs, and a cheap lower bound usually settles the matter.
        least_gap = _gain_along_gradient(problem, gradient) / _SAMPLING_MARGIN
        if not gap_is_closed(least_gap, loss, negligible):
            return False
    root = problem.hessian_root(problem.curvatures(weights))
    if not np.isfinite(root).all():
        return False
    return gap_is_closed(newton_gap(_whiten(gradient, root)), loss, negligible)


def _negligible_loss(problem: Problem) -> float:
    """That of a perfect fit. Targets far from 0 excuse no more than their rounding."""
    low, high = problem.targets.min(), problem.targets.max()
    residual = _NEGLIGIBLE_RESIDUAL * (high - low) + _ROUNDED_RESIDUAL * max(-low, high)
    return float(residual**problem.loss.power)


def _gain_along_gradient(problem: Problem, gradient: np.ndarray) -> float:
    """What the best step along g gains in least squares: (gᵀg)² / (2 gᵀHg), with H from a sample of rows."""
    stride = max(1, len(problem.inputs) // _SAMPLED_ROWS)
    sample = problem._replace(inputs=problem.inputs[::stride], targets=problem.targets[::stride])
    curvature = 2 * np.mean(sample.linear(gradient) ** 2)
    return float((gradient @ gradient) ** 2 / (2 * curvature)) if 0 < curvature < np.inf else 0.0


def _whiten(gradient: np.ndarray, root: np.ndarray) -> np.ndarray:
    """R⁻ᵀg, without the directions in which the loss is flat."""
    lengths = np.linalg.norm(root, axis=0).clip(min=TINY)  # so that no column looks flat for its units
    whitened, *_ = np.linalg.lstsq((root / lengths).T, gradient / lengths, rcond=_FLAT)
    return np.asarray(whitened)
