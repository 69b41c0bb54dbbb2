"""Descent that needs no tuning, for `Regressor`.

The problem is restated so that units and correlations do not matter: the terms are made orthonormal by the
closed form's QR, and the targets are brought near 1. Descent runs on that, and its result is translated back.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from torchhw.errors import DivergenceError, InputError
from torchhw.progress import Callback, Progress
from torchhw.regression.closed_form.solve import Solution, solve
from torchhw.regression.descent.divergence import while_finite
from torchhw.regression.descent.gradient import Problem
from torchhw.regression.descent.loop import Descent
from torchhw.regression.descent.result import Fit
from torchhw.regression.descent.rounds import run_in_rounds
from torchhw.regression.losses import Loss
from torchhw.regression.polynomials.terms import require_cells

_EPOCHS_AT_A_GIVEN_LR = 100
_MOST_EPOCHS_IN_ROUNDS = 200_000


class Settings(NamedTuple):
    """Those of `Regressor`'s arguments that shape the descent."""

    loss: Loss
    intercept: bool
    lr: float | None
    epochs: int | None
    decay: float


def fit_preconditioned(
    inputs: np.ndarray,
    targets: np.ndarray,
    exact: Solution,
    settings: Settings,
    descent: Descent,
    callback: Callback,
) -> Fit:
    """A fit whose weights are on `exact.basis`, and whose losses are in the targets' units."""
    require_cells(len(inputs), len(exact.kept))
    if settings.loss.exp_link and targets.max() <= 0:
        raise InputError("the exp link predicts positive values, and no target is positive")
    restated = _Restated(inputs, targets, exact, settings)
    problem = restated.problem
    optimum = exact.loss if settings.loss.is_least_squares else None

    def report(progress: Progress) -> None:
        callback(progress._replace(values={"loss": progress.values["loss"] * restated.unit}, optimum=optimum))

    if settings.lr is None:
        epochs = _MOST_EPOCHS_IN_ROUNDS if settings.epochs is None else settings.epochs
        fit = run_in_rounds(problem, _best_guess(problem), descent, epochs, report)
    else:
        epochs = _EPOCHS_AT_A_GIVEN_LR if settings.epochs is None else settings.epochs
        try:
            fit = descent.run(problem, _best_guess(problem), settings.lr, epochs, settings.decay, report)
        except DivergenceError as error:
            with np.errstate(over="ignore"):
                error.losses = while_finite(error.losses * restated.unit)
            raise
    return replace(fit, weights=restated.weights_on_basis(fit.weights), losses=fit.losses * restated.unit)


class _Restated:
    """The problem on orthonormal terms, with the targets `(y - offset) / scale`.

    The terms are Φ = QR. The columns of √n Q = √n ΦR⁻¹ span the same functions, are uncorrelated,
    and each have the mean square 1. The constant is among them, so the problem has no intercept of its own.
    """

    def __init__(self, inputs: np.ndarray, targets: np.ndarray, exact: Solution, settings: Settings) -> None:
        self._exact = exact
        self._to_terms = np.linalg.inv(exact.upper) * math.sqrt(len(inputs))
        orthonormal = np.vstack(
            [block[exact.kept].T @ self._to_terms for block in exact.basis.blocks(inputs)]
        )

        # The identity link takes up a factor in its weights and a shift in its intercept.
        # The exp link takes up a factor in its intercept, and no shift.
        loss = settings.loss
        can_shift = settings.intercept and not loss.exp_link
        can_scale = settings.intercept or not loss.exp_link
        self._offset = float(np.median(targets)) if can_shift else 0.0
        spread = float(abs(targets - self._offset).max())
        self._scale = spread if can_scale and spread else 1.0

        self.problem = Problem(orthonormal, (targets - self._offset) / self._scale, loss, intercepts=0)
        with np.errstate(over="ignore"):
            self.unit = np.float64(self._scale) ** loss.power  # of this problem's loss, in the original's

    def weights_on_basis(self, weights: np.ndarray) -> np.ndarray:
        """The weights that predict the original targets from the terms. The constant term is the first."""
        on_basis = np.zeros(len(self._exact.weights))
        on_basis[self._exact.kept] = self._to_terms @ weights
        if self.problem.loss.exp_link:
            on_basis[0] += math.log(self._scale)
        else:
            on_basis *= self._scale
            on_basis[0] += self._offset
        return on_basis


def _best_guess(problem: Problem) -> np.ndarray:
    """Zero for least squares. Otherwise the best of a few guesses, since curvature varies wildly."""
    terms, targets = problem.inputs, problem.targets
    guesses = [np.zeros(terms.shape[1])]
    if problem.loss.exp_link:
        guesses += _guesses_from_logarithms(terms, targets)
    elif not problem.loss.is_least_squares:
        guesses.append(targets @ terms / len(targets))  # least squares, as the terms are orthonormal

    def loss_at(weights: np.ndarray) -> float:
        loss, _ = problem.evaluate(weights)
        return math.inf if math.isnan(loss) else loss

    return min(guesses, key=loss_at)


def _guesses_from_logarithms(terms: np.ndarray, targets: np.ndarray) -> list[np.ndarray]:
    """For the exp link: a constant, and two least-squares fits to log y. Only positive targets have a log."""
    is_positive = targets > 0
    positive = targets[is_positive]
    guesses = [terms.mean(axis=0) * math.log(positive.mean())]  # the terms' means are the weights of 1
    for emphasis in (np.ones(len(positive)), positive):  # an error in log y costs in proportion to y
        line = solve(terms[is_positive] * emphasis[:, None], np.log(positive) * emphasis, 1, intercept=False)
        guesses.append(line.basis.raw_weights(line.weights)[1:])
    return guesses
