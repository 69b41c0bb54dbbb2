"""Rows to fit under a loss and a link, and the compiled pass over them."""

from functools import partial
from typing import NamedTuple

import numpy as np

from torchhw.regression import losses
from torchhw.regression.closed_form.qr import triangle
from torchhw.runtime.intrinsics import prefetch
from torchhw.runtime.jit import helper, summing_kernel
from torchhw.runtime.threads import over_ranges

_AHEAD = 8  # shuffled rows are asked for this far ahead, since the processor cannot guess them
_LINES_AHEAD = 8  # of 64 bytes; the processor follows a longer row by itself
_loss_and_slope = helper(losses.loss_and_slope)


class Problem(NamedTuple):
    inputs: np.ndarray  # float64, in C order
    targets: np.ndarray
    quartic: bool
    exp: bool
    intercept: int  # 1 if φ puts a 1 in front, else 0

    def evaluate(self, weights: np.ndarray) -> tuple[float, np.ndarray]:
        """The mean loss and its gradient."""
        rows = len(self.targets)
        order = np.arange(rows, dtype=np.uint32)

        def part(start: int, stop: int) -> np.ndarray:
            gradient = np.empty(len(weights))
            loss = sum_rows(self, order, start, stop, weights, weights, gradient)
            return np.append(gradient, loss)

        with np.errstate(all="ignore"):
            means = np.sum(over_ranges(part, rows, 2**19 // len(weights)), axis=0) / rows
        return float(means[-1]), means[:-1]

    def linear(self, weights: np.ndarray) -> np.ndarray:
        return np.asarray(self.inputs @ weights[self.intercept :] + weights[: self.intercept].sum())

    def curvatures(self, weights: np.ndarray) -> np.ndarray:
        """By row. The floor keeps the Hessian invertible where the loss is flat."""
        with np.errstate(all="ignore"):
            bends = losses.curvature(self.linear(weights), self.targets, self.quartic, self.exp)
            return np.asarray(np.maximum(bends, max(1e-14 * bends.max(), 1e-300)))

    def hessian_root(self, curvatures: np.ndarray) -> np.ndarray:
        """The triangle R for which RᵀR is the Hessian of the mean loss."""
        roots = np.sqrt(curvatures / len(curvatures))

        def fill(part: slice, block: np.ndarray) -> None:
            block[: self.intercept] = roots[part]
            np.multiply(self.inputs[part].T, roots[part], out=block[self.intercept :])

        return triangle(fill, len(roots), self.intercept + self.inputs.shape[1])


@partial(summing_kernel, _nrt=False)  # no reference counts: it allocates nothing, and is called often
def sum_rows(
    problem: Problem,
    order: np.ndarray,
    start: int,
    stop: int,
    weights: np.ndarray,
    earlier: np.ndarray,
    gradient: np.ndarray,
) -> float:
    """Over rows `order[start:stop]`: write the summed gradient at `weights`, return the loss at `earlier`.

    Scoring earlier weights while a row is at hand gives each epoch's exact loss without another pass.
    """
    inputs, targets, quartic, exp, intercept = problem
    columns, shift = inputs.shape[1], np.uint64(intercept)
    for column in range(len(gradient)):
        gradient[column] = 0.0
    bias, earlier_bias = (weights[0], earlier[0]) if intercept else (0.0, 0.0)
    inputs_at, targets_at = np.int64(inputs.ctypes.data), np.int64(targets.ctypes.data)
    lines = min(_LINES_AHEAD, (columns + 14) // 8)
    loss, last = 0.0, stop - 1
    for at in range(start, stop, 4):  # four rows at once; past the end, the last row again with no weight
        for ahead in range(at + _AHEAD, min(at + _AHEAD + 4, len(order))):
            row = np.int64(order[np.uint64(ahead)])
            prefetch(targets_at + 8 * row)
            for line in range(lines):
                prefetch(inputs_at + 8 * row * columns + 64 * line)
        a, b, c, d = order[at], order[min(at + 1, last)], order[min(at + 2, last)], order[min(at + 3, last)]
        now_a = now_b = now_c = now_d = bias
        then_a = then_b = then_c = then_d = earlier_bias
        for j in range(np.uint64(columns)):
            now, then = weights[shift + j], earlier[shift + j]
            now_a, then_a = now_a + now * inputs[a, j], then_a + then * inputs[a, j]
            now_b, then_b = now_b + now * inputs[b, j], then_b + then * inputs[b, j]
            now_c, then_c = now_c + now * inputs[c, j], then_c + then * inputs[c, j]
            now_d, then_d = now_d + now * inputs[d, j], then_d + then * inputs[d, j]
        if exp:  # one branch for all: the compiler would compute a lone exp whether needed or not
            now_a, now_b, now_c, now_d = np.exp(now_a), np.exp(now_b), np.exp(now_c), np.exp(now_d)
            then_a, then_b, then_c, then_d = np.exp(then_a), np.exp(then_b), np.exp(then_c), np.exp(then_d)
        loss_a, slope_a = _row(now_a, then_a, targets[a], quartic, exp, True)
        loss_b, slope_b = _row(now_b, then_b, targets[b], quartic, exp, at + 1 < stop)
        loss_c, slope_c = _row(now_c, then_c, targets[c], quartic, exp, at + 2 < stop)
        loss_d, slope_d = _row(now_d, then_d, targets[d], quartic, exp, at + 3 < stop)
        loss += loss_a + loss_b + loss_c + loss_d
        if intercept:
            gradient[0] += slope_a + slope_b + slope_c + slope_d
        for j in range(np.uint64(columns)):
            gradient[shift + j] += (
                slope_a * inputs[a, j]
                + slope_b * inputs[b, j]
                + slope_c * inputs[c, j]
                + slope_d * inputs[d, j]
            )
    return loss


@helper
def _row(
    now: float, then: float, target: float, quartic: bool, exp: bool, counts: bool
) -> tuple[float, float]:
    if not counts:
        return 0.0, 0.0
    return _loss_and_slope(then, target, quartic, exp)[0], _loss_and_slope(now, target, quartic, exp)[1]
