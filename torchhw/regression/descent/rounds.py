"""Descent that chooses its own step size, in rounds of a few epochs.

A round runs GD in coordinates where the Hessian is the identity, so that every direction converges at one
rate and the stable step size is known. A round that raises the loss is undone. Where the Hessian depends on
the weights, the coordinates are chosen again as the weights move.
"""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np

from torchhw.errors import InputError
from torchhw.progress import Callback, Progress
from torchhw.regression.descent.convergence import gap_is_closed, newton_gap
from torchhw.regression.descent.divergence import stable_step
from torchhw.regression.descent.gradient import Problem
from torchhw.regression.descent.loop import Descent, Epochs
from torchhw.regression.descent.result import Fit

_MOST_ROUNDS = 500
_FULL_BATCH_EPOCHS = 4  # in a round: at half the stable step, they leave 1/16 of the way to go

# The step size, as a share of the stable one.
_LARGEST_SHARE = 0.5
_HOPELESS_SHARE = 1e-12

# What float64 cannot tell from nothing.
_ROUNDING_GAP = 1e-16  # as a share of the loss
_ROUNDING_RISE = 1e-12  # of the loss, as a share of it
_NEGLIGIBLE_MOVE = 1e-12  # of the weights: on orthonormal terms, that of a prediction of targets near 1


def run_in_rounds(
    problem: Problem, start: np.ndarray, descent: Descent, most_epochs: int, callback: Callback
) -> Fit:
    """Run until there is nothing left to gain, or for `most_epochs`."""
    point = _Point(start, *problem.evaluate(start))
    if not math.isfinite(point.loss):
        raise InputError("the loss overflows float64; rescale the target, or fit an intercept")
    losses: list[float] = []

    def record(*new_losses: float) -> None:
        for loss in new_losses:
            callback(Progress(descent.name, len(losses), most_epochs, {"loss": loss}))
            losses.append(loss)

    record(point.loss)
    pace = _FullBatchPace() if descent.batching.is_full else _MiniBatchPace(descent.batching.steps)
    coordinates = _Coordinates(problem, point.weights, descent)
    for _ in range(_MOST_ROUNDS):
        newton = coordinates.newton_step(point.gradient)
        epochs_left = most_epochs - (len(losses) - 1)
        if (
            newton.is_negligible
            or pace.is_done(newton.gap, point.loss)
            or pace.is_hopeless
            or not epochs_left
        ):
            break
        lr, epochs = pace.plan_round(newton.gap, coordinates.stable_step)
        epochs = min(epochs, epochs_left)
        trial, losses_on_the_way = coordinates.run_round(point.weights, lr, epochs)
        if trial.loss <= point.loss * (1 + _ROUNDING_RISE):
            point = trial
            pace.round_was_kept()
            record(*losses_on_the_way, point.loss)
            if not problem.loss.is_least_squares:
                coordinates = _Coordinates(problem, point.weights, descent)
        else:
            pace.round_was_undone()
            record(*[point.loss] * epochs)

    converged = newton.is_negligible or gap_is_closed(newton.gap, point.loss)
    steps = (len(losses) - 1) * descent.batching.steps
    return Fit(point.weights, np.array(losses), math.hypot(*point.gradient), converged, steps)


class _Point(NamedTuple):
    weights: np.ndarray
    loss: float
    gradient: np.ndarray


class _NewtonStep(NamedTuple):
    gap: float  # what it expects to gain
    is_negligible: bool  # in length: this is how a perfect fit ends, whose gap is all of its loss


class _Coordinates:
    """The coordinates v = Rw, where RᵀR is the Hessian at some weights. In them it is the identity."""

    def __init__(self, problem: Problem, weights: np.ndarray, descent: Descent) -> None:
        self._problem, self._descent = problem, descent
        curvatures = problem.curvatures(weights)
        self._root = problem.hessian_root(curvatures)
        self._inverse = np.linalg.inv(self._root)
        penalty = problem.penalty @ self._inverse if len(problem.penalty) else problem.penalty
        self._whitened = problem._replace(inputs=problem.inputs @ self._inverse, penalty=penalty)
        self.stable_step = stable_step(self._whitened, descent.batching, curvatures, top_eigenvalue=1.0)

    @cached_property
    def _epochs(self) -> Epochs:
        """Kept, so that the rows go to the device once, however many rounds run in these coordinates."""
        return self._descent.epochs_on(self._whitened)

    def newton_step(self, gradient: np.ndarray) -> _NewtonStep:
        whitened_gradient = gradient @ self._inverse
        length = float(np.linalg.norm(self._inverse @ whitened_gradient))
        return _NewtonStep(newton_gap(whitened_gradient), length <= _NEGLIGIBLE_MOVE)

    def run_round(self, weights: np.ndarray, lr: float, epochs: int) -> tuple[_Point, list[float]]:
        """Where GD from `weights` ends, and the loss after each epoch but the last."""
        self._epochs.start_from(self._root @ weights)
        losses_before = self._epochs.advance(np.full(epochs, lr))
        with np.errstate(all="ignore"):  # a round that blew up will be undone
            reached = self._inverse @ self._epochs.weights
        return _Point(reached, *self._problem.evaluate(reached)), losses_before[1:].tolist()


class _Pace:
    """The step size from round to round, as a share of the stable one. An undone round halves it."""

    def __init__(self) -> None:
        self._share = _LARGEST_SHARE
        self._last_gap = math.inf

    @property
    def is_hopeless(self) -> bool:
        return self._share < _HOPELESS_SHARE

    def round_was_kept(self) -> None:
        """By default the step size stays."""

    def round_was_undone(self) -> None:
        self._share /= 2
        self._last_gap = math.inf  # the gap will be the same again, which is no sign of a stall

    def _has_stalled(self, gap: float) -> bool:
        """Whether the last round failed to halve the gap."""
        return gap > self._last_gap / 2


class _FullBatchPace(_Pace):
    """Without noise, descent can go on until rounding stops it, and a halved step can grow again."""

    def is_done(self, gap: float, loss: float) -> bool:
        return self._has_stalled(gap) and gap <= _ROUNDING_GAP * loss

    def plan_round(self, gap: float, stable_step: float) -> tuple[float, int]:
        """The next round's step size and epochs."""
        self._last_gap = gap
        return self._share * stable_step, _FULL_BATCH_EPOCHS

    def round_was_kept(self) -> None:
        self._share = min(2 * self._share, _LARGEST_SHARE)


class _MiniBatchPace(_Pace):
    """The batches' noise holds the gap up in proportion to the step size, so a stall halves that."""

    def __init__(self, steps_in_epoch: int) -> None:
        super().__init__()
        self._steps_in_epoch = steps_in_epoch

    def is_done(self, gap: float, loss: float) -> bool:
        return gap_is_closed(gap, loss)

    def plan_round(self, gap: float, stable_step: float) -> tuple[float, int]:
        """The next round's step size and epochs."""
        if self._has_stalled(gap):
            self._share /= 2
        self._last_gap = gap
        lr = self._share * stable_step
        # A step goes the share lr of the way to the optimum, so 1 / lr of them leave 1/e of it.
        return lr, math.ceil(1 / (lr * self._steps_in_epoch))
