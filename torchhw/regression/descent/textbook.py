"""Batch and mini-batch descent, exactly as in the textbook. Nothing is rescaled or tuned.

With φ(x) = (1, x) and the residual r = φ(x)ᵀw - y, a batch of s rows has

    the squared loss  Σ r² / s,  with the gradient  (2 / s) Σ r φ(x)
    the quartic loss  Σ r⁴ / s,  with the gradient  (4 / s) Σ r³ φ(x)

The exp link predicts exp(φ(x)ᵀw), which multiplies each row's term of the gradient by that prediction.
The logistic and Poisson losses of `losses.py` both have the gradient (1 / s) Σ (prediction - y) φ(x).
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from torchhw.errors import DivergenceError, InputError, require_choice, require_count, require_non_negative
from torchhw.optim import GD
from torchhw.optim.schedule import decayed
from torchhw.optim.spec import OptimizerLike, OptimizerSpec
from torchhw.progress import Callback, Progress, silent
from torchhw.regression.closed_form.solve import solve_arrays
from torchhw.regression.descent.epochs import NO_LOG, Descent, StepLog
from torchhw.regression.descent.problem import Batching, Problem, in_order
from torchhw.regression.descent.stopping import explain_divergence, has_converged, has_diverged
from torchhw.regression.errors import warn
from torchhw.regression.inputs import (
    as_array,
    as_examples,
    device_of,
    like,
    require_finite,
    require_same_order,
)
from torchhw.regression.losses import Loss
from torchhw.regression.newton import separation_in
from torchhw.regression.targets import as_targets, require_possible
from torchhw.report.console import ResultTable, ShownAsTable
from torchhw.runtime.device_choice import resolve_device
from torchhw.runtime.ranks import Ranks

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_ROUNDING = 1e-12  # the rounding error allowed in a loss, as a fraction of the loss of predicting 0
_START_DEVIATION = 0.01  # the standard deviation of each random starting weight
_MAX_EPOCHS = 100_000_000  # every epoch's loss is kept, so this many take 800 MB
_MAX_HISTORY_BYTES = 2**30
_STEP_BYTES = 128  # what a history keeps for each step besides its weights and rows: mostly an array's header

# Work is measured in cells of X. Each row and each epoch also has a fixed cost, however small X is.
_CELLS_BETWEEN_REPORTS = 2**25
_ROW_OVERHEAD = 16
_EPOCH_OVERHEAD = 1000


@dataclass(frozen=True, repr=False, eq=False)
class History(ShownAsTable):
    """Every step of a descent with `history=True`. It shows as a table, to follow by hand.

    Counting from 0, step i takes the rows `rows[i]`, whose loss at `weights[i]` is `losses[i]`, and arrives
    at `weights[i + 1]`. The arrays are numpy's.

    Attributes:
        weights: The starting weights and then those after each step, of shape (steps + 1, weights).
        losses: Each batch's mean loss, before its step.
        rows: Each batch's row numbers, counted from 0.

    Example:
        >>> from torchhw.regression import mbgd
        >>> mbgd([1, 2], [2, 4], 0.1, 1, 1, shuffle=False, intercept=False, init=[0], history=True).history
        Descent, step by step
        step   rows  batch's loss before  weights after
        start                                         0
        1      0                       4            0.4
        2      1                   10.24           1.68
    """

    weights: np.ndarray
    losses: np.ndarray
    rows: list[np.ndarray]

    def _table(self) -> ResultTable:
        def listed(values: np.ndarray, form: str, most: int) -> str:
            return ", ".join([*(format(value, form) for value in values[:most]), *"…" * (len(values) > most)])

        steps = enumerate(zip(self.rows, self.losses, self.weights[1:]), 1)
        rows = [["start", "", "", listed(self.weights[0], ".6g", 4)]]
        rows += [
            [str(n), listed(at, "d", 6), f"{loss:.6g}", listed(w, ".6g", 4)] for n, (at, loss, w) in steps
        ]
        header = ("step", "rows", "batch's loss before", "weights after")
        return ResultTable("Descent, step by step", header, rows, left=2)


@dataclass(frozen=True, repr=False)
class Fit(ShownAsTable):
    """The result of `bgd` or `mbgd`. It shows as a table, in a terminal and in a notebook.

    Attributes:
        weights: w in float64, any intercept first. If X was a tensor, a tensor on its device.
        losses: The mean loss on all rows at the start, and then after each epoch.
        gradient_norm: The length of the mean loss's gradient at `weights`.
        converged: Whether a Newton step from `weights` would lower the loss by less than 0.001% of it.
        steps: How many steps the optimizer took: one for each batch of each epoch.
        problem: The rows and the loss, kept for `best_loss`. It may share its memory with X and y.
        history: Each step's weights, batch and loss, if `history=True` was given. Otherwise None.

    Example:
        >>> from torchhw.regression import bgd
        >>> fit = bgd([-1, 1], [-1, 3], lr=0.25, epochs=2, init=[0, 0])
        >>> fit.weights, fit.losses
        (array([0.75, 1.5 ]), array([5.    , 1.25  , 0.3125]))
        >>> fit.steps, fit.converged
        (2, False)
    """

    weights: Any
    losses: np.ndarray
    gradient_norm: float
    converged: bool
    steps: int
    problem: Problem | None = field(default=None, compare=False)
    history: History | None = field(default=None, compare=False)

    @property
    def loss(self) -> float:
        """The mean loss at `weights`: the last of `losses`."""
        return float(self.losses[-1])

    @cached_property
    def best_loss(self) -> float | None:
        """The closed form's loss. It can cost more than the descent, so it is found on first use.

        It is None where there is no closed form, or if X, y or `weights` have been changed in place since.
        """
        problem = self.problem
        if problem is None or not problem.loss.is_least_squares:
            return None
        loss_now, _ = problem.evaluate(np.ascontiguousarray(as_array(self.weights, "weights")))
        if not math.isclose(loss_now, self.loss, abs_tol=_ROUNDING * problem.loss_of_zero()):
            return None
        return solve_arrays(problem.inputs, problem.targets, intercept=bool(problem.intercepts)).loss

    def plot(self) -> "Figure":
        """Draw the loss against the epoch, with `best_loss` as a dotted line.

        Returns:
            The matplotlib Figure.

        Example:
            >>> from torchhw.regression import bgd
            >>> bgd([0, 1, 2], [1, 3, 4], lr=0.1, epochs=50, seed=0).plot().savefig("loss.png")
        """
        from torchhw.report.loss_plot import descent_figure

        return descent_figure(self.losses, self.best_loss)

    def _table(self) -> ResultTable:
        has_intercept = self.problem is None or self.problem.intercepts
        names = (f"x{place}" if place else "1" for place in count())
        if not has_intercept:  # X may then hold any terms, such as the constant
            names = (f"X[:, {place}]" for place in count())
        rows = [(name, f"{weight:.6g}") for name, weight in zip(names, self.weights.tolist())]
        title = f"Descent of {len(self.losses) - 1:,} epochs, {self.steps:,} steps"
        verdict = "It has converged" if self.converged else "It has NOT converged"
        notes = [
            f"The loss went from {self.losses[0]:.6g} to {self.loss:.6g}.",
            f"{verdict}; the gradient's length is {self.gradient_norm:.3g}.",
        ]
        return ResultTable(title, ("term", "weight"), rows, notes)


def bgd(
    X: Any,
    y: Any,
    lr: float,
    epochs: int,
    *,
    decay: float = 0.0,
    loss: str = "squared",
    link: str = "identity",
    intercept: bool | None = None,
    init: Any = None,
    seed: int | None = None,
    history: bool = False,
    optimizer: OptimizerLike = GD,
    optimizer_options: Mapping[str, Any] | None = None,
    device: str | torch.device | None = None,
    backend: str = "auto",
    distributed: bool = False,
    callback: Callback = silent,
) -> Fit:
    """Batch gradient descent: in each epoch, one step on all n rows.

    With φ(x) = (1, x) and the residual r = φ(x)ᵀw - y, epoch t = 1, 2, … of the squared loss is

        w -= lr * exp(-decay * t) * (2 / n) Σ r φ(x)

    Nothing is rescaled, so `lr` must suit the data's units. `Regressor` needs no such tuning.

    Args:
        X: The inputs, of shape (rows, inputs): a list, array, tensor or data frame. A vector is one input.
        y: The targets, one for each row.
        lr: The step size, before any decay.
        epochs: How many times to pass over the rows.
        decay: Epoch t = 1, 2, … has the step size `lr * exp(-decay * t)`.
        loss: "squared", the mean of r², or "quartic", the mean of r⁴. Or "logistic" for a target of two
            outcomes, or "poisson" for a count. If the outcomes are separated, a `FitWarning` says so.
        link: "identity" predicts φ(x)ᵀw, and "exp" predicts exp(φ(x)ᵀw).
        intercept: Whether φ puts a 1 in front of the inputs. By default it does, but an X that has a column
            of ones already is refused, unless `init` has a weight for both.
        init: The starting weights, any intercept first. By default they are small and random.
        seed: Fixes the random start. The global generators are never used.
        history: Whether to keep each step's weights, batch and loss, as the fit's `history`.
        optimizer: What takes each step: a name such as "adam", a class (ours, torch's or your own), or a
            `functools.partial` of one.
        optimizer_options: Its other arguments, such as `{"momentum": 0.5}`.
        device: Where the epochs run. By default X's device, or the CPU.
        backend: "tensor" runs on the CPU the autograd loop that other devices use.
        distributed: Whether to divide the rows among the ranks of torch's default process group.
        callback: Gets a `Progress` with the loss, at the start and after each epoch.

    Returns:
        A `Fit`: the weights, each epoch's loss, and whether it has converged.

    Raises:
        DivergenceError: If the loss blows up. It suggests a stable step size, and has the steps so far.
        InputError: If a value is missing or infinite, a setting is wrong, or the device cannot be used.

    Example:
        >>> from torchhw.regression import bgd
        >>> fit = bgd([0, 0.2, 0.4, 0.6], [1, 1.4, 1.8, 2.2], lr=0.5, epochs=1000, seed=0)
        >>> fit.weights.round(6), fit.converged
        (array([1., 2.]), True)
    """
    return mbgd(**locals(), batch_size=None)


def mbgd(
    X: Any,
    y: Any,
    lr: float,
    epochs: int,
    batch_size: int | None = 32,
    *,
    drop_last: bool = True,
    shuffle: bool = True,
    decay: float = 0.0,
    loss: str = "squared",
    link: str = "identity",
    intercept: bool | None = None,
    init: Any = None,
    seed: int | None = None,
    history: bool = False,
    optimizer: OptimizerLike = GD,
    optimizer_options: Mapping[str, Any] | None = None,
    device: str | torch.device | None = None,
    backend: str = "auto",
    distributed: bool = False,
    callback: Callback = silent,
) -> Fit:
    """Mini-batch gradient descent: in each epoch, shuffle the rows afresh and step once for each batch.

    With φ(x) = (1, x) and the residual r = φ(x)ᵀw - y, the squared loss's step on s rows in epoch t is

        w -= lr * exp(-decay * t) * (2 / s) Σ r φ(x)

    Nothing is rescaled, so `lr` must suit the data's units. `Regressor` needs no such tuning.

    Args:
        X: The inputs, of shape (rows, inputs): a list, array, tensor or data frame. A vector is one input.
        y: The targets, one for each row.
        lr: The step size, before any decay.
        epochs: How many times to pass over the rows.
        batch_size: The rows in a batch. With all of them, or None, this is `bgd`.
        drop_last: Whether an epoch leaves out the rows after its last whole batch. If not, they form
            one more batch, whose mean is over their own number.
        shuffle: If False, every epoch takes the rows in the order given. The rows that `drop_last` leaves
            out are then always the same, and count only in the loss.
        decay: Epoch t = 1, 2, … has the step size `lr * exp(-decay * t)`.
        loss: "squared", the mean of r², or "quartic", the mean of r⁴. Or "logistic" for a target of two
            outcomes, or "poisson" for a count. If the outcomes are separated, a `FitWarning` says so.
        link: "identity" predicts φ(x)ᵀw, and "exp" predicts exp(φ(x)ᵀw).
        intercept: Whether φ puts a 1 in front of the inputs. By default it does, but an X that has a column
            of ones already is refused, unless `init` has a weight for both.
        init: The starting weights, any intercept first. By default they are small and random.
        seed: Fixes the random start and the shuffles. The global generators are never used.
        history: Whether to keep each step's weights, batch and loss, as the fit's `history`.
        optimizer: What takes each step: a name such as "adam", a class (ours, torch's or your own), or a
            `functools.partial` of one.
        optimizer_options: Its other arguments, such as `{"momentum": 0.5}`.
        device: Where the epochs run. By default X's device, or the CPU.
        backend: "tensor" runs on the CPU the autograd loop that other devices use.
        distributed: Whether to divide each batch among the ranks of torch's default process group.
        callback: Gets a `Progress` with the loss, at the start and after each epoch.

    Returns:
        A `Fit`: the weights, each epoch's loss, and whether it has converged.

    Raises:
        DivergenceError: If the loss blows up. It suggests a stable step size, and has the steps so far.
        InputError: If a value is missing or infinite, a setting is wrong, or the device cannot be used.

    Example:
        >>> import numpy as np
        >>> from torchhw.regression import mbgd
        >>> x = np.linspace(-1, 1, 100)
        >>> fit = mbgd(x, 1 + 2 * x, lr=0.2, epochs=20, batch_size=10, seed=0)
        >>> fit.weights.round(6), fit.steps
        (array([1., 2.]), 200)
    """
    target_device = resolve_device(device or device_of(X))
    objective = Loss.named(loss, link)
    inputs, targets = as_examples(X, as_targets(y, objective)[0])
    require_same_order(X=X, y=y)
    require_possible(targets, objective)
    if intercept is None and (init is None or as_array(init, "init").size <= inputs.shape[1]):
        _require_no_column_of_ones(inputs)
    intercepts = 1 if intercept is None or intercept else 0
    if not intercepts + inputs.shape[1]:
        raise InputError("there is nothing to fit: no intercept, and no input")
    problem = Problem(np.ascontiguousarray(inputs), targets, objective, intercepts)

    ranks = Ranks.of(distributed)
    random = ranks.generator(seed)
    start = _starting_weights(init, intercepts + inputs.shape[1], random)
    batching = Batching.of(len(inputs), batch_size, drop_last, random, shuffle)

    descent = Descent(batching, target_device, ranks, _spec(optimizer, optimizer_options, backend), backend)
    log = _empty_log(batching, epochs, len(start)) if history else NO_LOG
    try:
        fit = run_epochs(descent, problem, start, lr, epochs, decay, callback, log)
    except DivergenceError as error:
        if history:
            done = log.of_epochs(range(len(error.losses) - 1))
            error.history = _history(problem, batching, start, done, error.losses)
        raise
    if objective.is_likelihood and (why := separation_in(inputs, targets, objective, bool(intercepts))):
        warn(why)
        fit = replace(fit, converged=False)
    kept = _history(problem, batching, start, log, fit.losses) if history else None
    return replace(fit, weights=like(X, fit.weights), problem=problem, history=kept)


def run_epochs(
    descent: Descent,
    problem: Problem,
    start: np.ndarray,
    lr: float,
    epochs: int,
    decay: float,
    callback: Callback,
    log: StepLog = NO_LOG,
) -> Fit:
    """Run epochs t = 1, 2, …, `epochs` at the step size `lr * exp(-decay * t)`."""
    require_non_negative("lr", lr)
    require_non_negative("decay", decay)
    require_count("epochs", epochs, 0, _MAX_EPOCHS)
    loop = descent.epochs_on(problem, lr)
    loop.start_from(start)
    losses = np.empty(epochs + 1)  # losses[t] is the loss after t epochs
    for span in _spans(epochs, problem):
        lrs = np.array([decayed(float(lr), decay, done + 1) for done in span])
        losses[span] = loop.advance(lrs, log.of_epochs(span))
        if not np.isfinite(losses[span]).all():
            explain_divergence(problem, descent.batching, start, lr, losses[: span.stop])
        if callback is not silent:  # building a report can take longer than a small epoch
            for done in span:
                callback(Progress(descent.name, done, epochs, {"loss": losses[done]}))

    weights = loop.weights
    losses[-1], gradient = problem.evaluate(weights)
    if has_diverged(problem, weights, losses, gradient):
        explain_divergence(problem, descent.batching, start, lr, losses)
    callback(Progress(descent.name, epochs, epochs, {"loss": losses[-1]}))
    converged = has_converged(problem, weights, losses[-1], gradient)
    return Fit(weights, losses, math.hypot(*gradient), converged, epochs * descent.batching.steps)


def _spans(epochs: int, problem: Problem) -> Iterator[range]:
    """Divide the epochs into short spans, since a compiled loop cannot report progress or notice Ctrl-C."""
    epoch_cost = problem.inputs.size + _ROW_OVERHEAD * len(problem.targets) + _EPOCH_OVERHEAD
    length = max(1, _CELLS_BETWEEN_REPORTS // epoch_cost)
    return (range(first, min(first + length, epochs)) for first in range(0, epochs, length))


def _empty_log(batching: Batching, epochs: int, weights: int) -> StepLog:
    """Room for every step. Rows that are not shuffled have only one order, so it is not written down."""
    require_count("epochs", epochs, 0, _MAX_EPOCHS)
    epoch_bytes = batching.steps * (8 * weights + _STEP_BYTES) + 4 * batching.rows * batching.shuffles
    if int(epochs) * epoch_bytes > _MAX_HISTORY_BYTES:
        raise InputError(
            f"a history of {epochs:,} epochs would take over 1 GiB, which holds "
            f"{_MAX_HISTORY_BYTES // epoch_bytes:,} of them; run fewer epochs, or leave out history=True"
        )
    orders = np.empty((epochs * batching.shuffles, batching.rows), np.uint32)
    return StepLog(np.empty((epochs, batching.steps, weights)), orders)


def _history(
    problem: Problem, batching: Batching, start: np.ndarray, log: StepLog, epoch_losses: np.ndarray
) -> History:
    weights = np.vstack([start, log.weights.reshape(-1, len(start))])
    orders = log.orders if batching.shuffles else [in_order(batching.rows)] * len(log.weights)
    firsts = range(0, batching.steps * batching.size, batching.size)
    rows = [order[first : first + batching.size] for order in orders for first in firsts]
    if batching.is_full:
        return History(weights, epoch_losses[:-1].copy(), rows)
    losses = [problem.losses_at(before[None], batch)[0] for before, batch in zip(weights, rows)]
    return History(weights, np.array(losses), rows)


def _spec(optimizer: OptimizerLike, options: Mapping[str, Any] | None, backend: str) -> OptimizerSpec:
    """Our optimizers are given the back end too. For any other, it can only choose the autograd loop."""
    spec = OptimizerSpec.of(optimizer, options)
    if not spec.rule_class:
        require_choice(f"with {spec.name}, backend", backend, ("auto", "tensor"))
    elif backend not in ("auto", spec.options.get("backend")):
        return OptimizerSpec.of(spec, {"backend": backend})
    return spec


def _require_no_column_of_ones(inputs: np.ndarray) -> None:
    """Refuse a second constant: it would take half of the intercept's weight, and double its steps."""
    if inputs.size == 1:  # a single example with x = 1 is not a constant column
        return
    for column in np.flatnonzero((inputs[0] == 1) & (inputs[-1] == 1)):
        if (inputs[:, column] == 1).all():
            raise InputError(
                f"column {column} of X, counting from 0, is all ones, so the constant would be fitted twice. "
                "Pass intercept=False to use X as it is, or intercept=True to put another 1 in front"
            )


def _starting_weights(init: Any, size: int, random: np.random.Generator) -> np.ndarray:
    # Drawn even if `init` is given, so that it does not change the shuffles.
    drawn = random.normal(0, _START_DEVIATION, size)
    if init is None:
        return drawn
    given = as_array(init, "init").reshape(-1)
    if len(given) != size:
        raise InputError(f"init must have {size} weights, any intercept first; got {len(given)}")
    require_finite(init=given)
    return np.ascontiguousarray(given)
