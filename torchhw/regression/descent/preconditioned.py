"""Descent that needs no tuning, for `Regressor`.

It runs GD in coordinates where the Hessian is the identity, so that units and correlations do not matter
and a step of 1/2 is safe. It works in rounds. A round that raises the loss is undone, and the step is
halved then, or when mini-batch noise stops progress. Where the Hessian depends on the weights, the
coordinates are chosen again for each round.
"""

import math
from typing import NamedTuple

import numpy as np

from torchhw.errors import InputError
from torchhw.progress import Callback, Progress
from torchhw.regression.closed_form.solve import Solution, solve
from torchhw.regression.descent.gradient import Problem
from torchhw.regression.descent.textbook import GAP_TOLERANCE, Descent, Fit
from torchhw.regression.polynomials.terms import require_cells

_ROUNDING_GAP = 1e-16  # as a share of the loss
_NEGLIGIBLE_MOVE = 1e-12  # of a prediction, relative to the targets
_MOST_ROUNDS = 500
_MOST_EPOCHS = 200_000


class Settings(NamedTuple):
    quartic: bool
    exp: bool
    intercept: bool
    lr: float | None
    epochs: int | None
    decay: float


def descend(
    inputs: np.ndarray,
    targets: np.ndarray,
    exact: Solution,
    settings: Settings,
    descent: Descent,
    callback: Callback,
) -> Fit:
    """A fit whose weights are on `exact.basis`, and whose losses are in the targets' units."""
    require_cells(len(inputs), len(exact.kept))
    if settings.exp and targets.max() <= 0:
        raise InputError("the exp link predicts positive values, and no target is positive")
    to_terms = np.linalg.inv(exact.upper) * math.sqrt(len(inputs))
    orthonormal = np.vstack([block[exact.kept].T @ to_terms for block in exact.basis.blocks(inputs)])
    offset = float(np.median(targets)) if settings.intercept and not settings.exp else 0.0
    # Without an intercept, the exp link cannot take up a factor on the targets.
    scale = 1.0 if settings.exp and not settings.intercept else float(abs(targets - offset).max()) or 1.0
    problem = Problem(orthonormal, (targets - offset) / scale, settings.quartic, settings.exp, 0)
    with np.errstate(over="ignore"):
        units = np.float64(scale) ** (4 if settings.quartic else 2)

    def report(progress: Progress) -> None:
        optimum = None if settings.quartic or settings.exp else exact.loss
        callback(progress._replace(values={"loss": progress.values["loss"] * units}, optimum=optimum))

    if settings.lr is None:
        fit = _in_rounds(
            problem, descent, _MOST_EPOCHS if settings.epochs is None else settings.epochs, report
        )
    else:
        epochs = 100 if settings.epochs is None else settings.epochs
        fit = descent.run(problem, _start(problem), settings.lr, epochs, settings.decay, report)
    weights = np.zeros(len(exact.weights))
    weights[exact.kept] = to_terms @ fit.weights * (1 if settings.exp else scale)
    weights[0] += math.log(scale) if settings.exp else offset
    return Fit(weights, fit.losses * units, fit.gradient_norm, fit.converged, fit.steps)


def _start(problem: Problem) -> np.ndarray:
    """Zero for the squared loss. Otherwise the best of a few guesses, since curvature varies wildly."""
    inputs, targets = problem.inputs, problem.targets
    guesses = [np.zeros(inputs.shape[1])]
    if problem.exp:
        positive = targets > 0
        logs = np.log(targets[positive])
        guesses.append(inputs.mean(0) * math.log(targets[positive].mean()))
        for emphasis in (np.ones(len(logs)), targets[positive]):  # an error in log y costs in proportion to y
            line = solve(inputs[positive] * emphasis[:, None], logs * emphasis, 1, intercept=False)
            guesses.append(line.basis.raw_weights(line.weights)[1:])
    elif problem.quartic:
        guesses.append(targets @ inputs / len(targets))
    return min(guesses, key=lambda guess: np.nan_to_num(problem.evaluate(guess)[0], nan=np.inf))


def _in_rounds(problem: Problem, descent: Descent, most_epochs: int, report: Callback) -> Fit:
    full_batch, steps = descent.name == "bgd", descent.batching.steps
    weights = _start(problem)
    loss, gradient = problem.evaluate(weights)
    if not math.isfinite(loss):
        raise InputError("the loss overflows float64; rescale the target, or fit an intercept")
    losses, fraction, last_gap, local = [loss], 0.5, math.inf, None
    report(Progress(descent.name, 0, most_epochs, {"loss": loss}))
    for _ in range(_MOST_ROUNDS):
        if local is None or problem.quartic or problem.exp:
            curvatures = problem.curvatures(weights)
            root = problem.hessian_root(curvatures)
            inverse = np.linalg.inv(root)
            local = problem._replace(inputs=problem.inputs @ inverse)
            stable = descent.stable_step(local, curvatures, 1.0)
        whitened = gradient @ inverse
        gap = float(whitened @ whitened) / 2  # what a Newton step expects to gain
        settled = bool(np.linalg.norm(inverse @ whitened) <= _NEGLIGIBLE_MOVE)
        # Without mini-batch noise, descent can go on until rounding stops it.
        done = settled or (
            last_gap / 2 < gap <= loss * _ROUNDING_GAP if full_batch else gap <= loss * GAP_TOLERANCE
        )
        if done or len(losses) > most_epochs or fraction < 1e-12:
            break
        if not full_batch and gap > last_gap / 2:
            fraction /= 2
        last_gap, lr = gap, fraction * stable
        epochs = min(4 if full_batch else math.ceil(1 / (lr * steps)), most_epochs + 1 - len(losses))
        loop = descent.begin(local, root @ weights)
        passed = loop.advance(np.full(epochs, lr))[1:]
        with np.errstate(all="ignore"):
            trial = inverse @ loop.weights
        trial_loss, trial_gradient = problem.evaluate(trial)
        if trial_loss <= loss * (1 + 1e-12):
            weights, loss, gradient = trial, trial_loss, trial_gradient
            fraction = min(0.5, 2 * fraction) if full_batch else fraction
        else:
            passed, fraction, last_gap = np.full(epochs - 1, loss), fraction / 2, math.inf
        for value in (*passed.tolist(), loss):
            report(Progress(descent.name, len(losses), most_epochs, {"loss": value}))
            losses.append(value)
    converged = settled or gap <= loss * GAP_TOLERANCE
    return Fit(weights, np.array(losses), math.hypot(*gradient), converged, (len(losses) - 1) * steps)
