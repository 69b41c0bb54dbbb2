"""Batch and mini-batch descent, to the letter: they put a 1 in front of the inputs and rescale nothing."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import numpy as np
import torch

from torchhw.errors import DivergenceError, InputError, require_count, require_non_negative
from torchhw.optim import GD, RuleOptimizer
from torchhw.optim.optimizers import OptimizerLike, optimizer_class, settings_of
from torchhw.optim.schedule import decayed
from torchhw.progress import Callback, Progress, silent
from torchhw.regression.array_inputs import as_array, as_examples, is_tensor, like, require_finite
from torchhw.regression.descent.compiled_epochs import Batching, CompiledEpochs
from torchhw.regression.descent.gradient import Problem
from torchhw.regression.losses import check_loss
from torchhw.regression.model import AutogradEpochs
from torchhw.runtime.device_choice import resolve_device
from torchhw.runtime.ranks import ALONE, Ranks

MAX_EPOCHS = 100_000_000
GAP_TOLERANCE = 1e-5  # converged: a Newton step would lower the loss by less than this share of it
_BLOWN_UP = 100  # diverged: the loss ends this many times above that of the start and that of w = 0
_CELLS_BETWEEN_REPORTS = 2**25


@dataclass(frozen=True)
class Fit:
    weights: Any  # the intercept first; a tensor if X was one
    losses: np.ndarray  # on all rows: at the start, then after each epoch
    gradient_norm: float
    converged: bool
    steps: int

    @property
    def loss(self) -> float:
        return float(self.losses[-1])


def bgd(X: Any, y: Any, lr: float, epochs: int, **options: Any) -> Fit:
    """Batch descent: one step on all rows in each epoch. The options are `mbgd`'s."""
    return mbgd(X, y, lr, epochs, None, **options)


def mbgd(
    X: Any,
    y: Any,
    lr: float,
    epochs: int,
    batch_size: int | None = 32,
    *,
    drop_last: bool = True,
    decay: float = 0.0,
    loss: str = "squared",
    link: str = "identity",
    init: Any = None,
    seed: int | None = None,
    optimizer: OptimizerLike = GD,
    optimizer_options: Mapping[str, Any] | None = None,
    device: str | torch.device | None = None,
    backend: str = "auto",
    distributed: bool = False,
    callback: Callback = silent,
) -> Fit:
    """Mini-batch descent: shuffle the rows afresh in each epoch, and step once for each batch.

    Epoch t = 1, 2, … has the step size `lr * exp(-decay * t)`. The rows left over after the last whole
    batch are dropped, or with `drop_last=False` form one more batch. The start is `init`, or small and
    random. `device` defaults to X's; `backend="tensor"` runs on the CPU the autograd loop
    that other devices use. Raises DivergenceError if the loss blows up.
    """
    check_loss(loss, link)
    inputs, targets = as_examples(X, y)
    problem = Problem(np.ascontiguousarray(inputs), targets, loss == "quartic", link == "exp", 1)
    ranks = Ranks.of(distributed)
    random = ranks.generator(seed)
    start = random.normal(0, 0.01, 1 + inputs.shape[1])
    if init is not None:
        given = as_array(init, "init").reshape(-1)
        if given.shape != start.shape:
            raise InputError(f"init must have {len(start)} weights, the intercept first; got {len(given)}")
        require_finite(init=given)
        start = given
    kind = optimizer_class(optimizer)
    descent = Descent(
        batching_of(len(inputs), batch_size, drop_last, random),
        resolve_device(device or (X.device if is_tensor(X) else "cpu")),
        ranks,
        kind,
        settings_of(kind, lr, {**(optimizer_options or {}), "backend": backend}),
        backend,
    )
    fit = descent.run(problem, start, lr, epochs, decay, callback)
    return replace(fit, weights=like(X, fit.weights))


def batching_of(rows: int, size: int | None, drop_last: bool, random: np.random.Generator) -> Batching:
    size = rows if size is None else size
    require_count("batch_size", size)
    if size > rows and drop_last:
        raise InputError(f"batch_size {size} is more than the {rows} rows; lower it, or pass drop_last=False")
    return Batching(rows, int(min(size, rows)), drop_last, random.integers(2**64, size=1, dtype=np.uint64))


@dataclass(frozen=True)
class Descent:
    """How to step, and where."""

    batching: Batching
    device: torch.device
    ranks: Ranks = ALONE
    optimizer: type[RuleOptimizer] = GD
    settings: Mapping[str, Any] = field(default_factory=lambda: settings_of(GD, 0.0, {}))
    backend: str = "auto"

    @property
    def name(self) -> str:
        return "bgd" if self.batching.size == self.batching.rows else "mbgd"

    def begin(self, problem: Problem, start: np.ndarray) -> CompiledEpochs | AutogradEpochs:
        shared = (problem, start, self.batching, self.optimizer, self.settings)
        if self.device.type == "cpu" and self.ranks.size == 1 and self.backend == "auto":
            return CompiledEpochs(*shared)
        return AutogradEpochs(*shared, self.device, self.ranks)

    def run(
        self, problem: Problem, start: np.ndarray, lr: float, epochs: int, decay: float, callback: Callback
    ) -> Fit:
        require_non_negative("lr", lr)
        require_non_negative("decay", decay)
        require_count("epochs", epochs, 0, MAX_EPOCHS)
        loop, losses = self.begin(problem, start), np.empty(epochs + 1)
        for span in _spans(epochs, problem):
            losses[span] = loop.advance(np.array([decayed(float(lr), decay, epoch + 1) for epoch in span]))
            if not np.isfinite(losses[span]).all():
                self._diverged(problem, start, lr)
            if callback is not silent:
                for epoch in span:
                    callback(Progress(self.name, epoch, epochs, {"loss": losses[epoch]}))
        weights = loop.weights
        losses[-1], gradient = problem.evaluate(weights)
        if not np.isfinite(gradient).all() or _blew_up(problem, weights, losses):
            self._diverged(problem, start, lr)
        callback(Progress(self.name, epochs, epochs, {"loss": losses[-1]}))
        converged = _converged(problem, weights, losses[-1], gradient)
        return Fit(weights, losses, math.hypot(*gradient), converged, epochs * self.batching.steps)

    def stable_step(self, problem: Problem, curvatures: np.ndarray, largest_eigenvalue: float) -> float:
        """1 / the curvature that a batch can have, which is half of GD's limit."""
        if self.batching.size == self.batching.rows:
            return 1 / largest_eigenvalue
        lengths = np.einsum("ij,ij->i", problem.inputs, problem.inputs) + problem.intercept
        return 1 / (largest_eigenvalue + float((curvatures * lengths).max()) / self.batching.size)

    def _diverged(self, problem: Problem, start: np.ndarray, lr: float) -> NoReturn:
        require_finite(X=problem.inputs, y=problem.targets)
        # The exp link curves most where it predicts most, which may be at the targets, not at the start.
        curvatures = problem.curvatures(start)
        if problem.exp:
            curvatures = curvatures + (12 if problem.quartic else 2) * problem.targets ** (
                2 + 2 * problem.quartic
            )
        if not np.isfinite(curvatures).all() or not math.isfinite(problem.evaluate(start)[0]):
            raise InputError(
                "the loss overflows at the start; rescale the data, or use Regressor, which does"
            )
        largest = float(np.linalg.norm(problem.hessian_root(curvatures), 2)) ** 2
        stable = min(self.stable_step(problem, curvatures, largest), lr / 2)
        raise DivergenceError(
            f"descent diverged: the step size lr={lr:g} is too large for these data. Try lr={stable:.2g}, "
            "or leave the step size to Regressor"
        )


def _spans(epochs: int, problem: Problem) -> Iterator[range]:
    """Runs of epochs short enough for progress reports and Ctrl-C."""
    length = max(1, _CELLS_BETWEEN_REPORTS // (problem.inputs.size + 16 * len(problem.targets) + 1000))
    return (range(first, min(first + length, epochs)) for first in range(0, epochs, length))


def _zero_loss(problem: Problem) -> float:
    squares = problem.targets**2
    return float(squares @ squares if problem.quartic else squares.sum()) / len(squares)


def _blew_up(problem: Problem, weights: np.ndarray, losses: np.ndarray) -> bool:
    if not losses[-1] <= _BLOWN_UP * losses[0] and not losses[-1] <= _BLOWN_UP * _zero_loss(problem):
        return True
    # An overshoot can throw the exp link to where every prediction, and so the gradient, is 0.
    highest = problem.targets.max() if problem.exp else 0
    return bool(highest > 0 and problem.linear(weights).max() < math.log(highest) - 30)


def _converged(problem: Problem, weights: np.ndarray, loss: float, gradient: np.ndarray) -> bool:
    """A small gradient proves little on ill-conditioned data, so this estimates the gap by Newton's step."""
    tolerance = GAP_TOLERANCE * loss + (1e-32 if problem.quartic else 1e-16) * _zero_loss(problem)
    if not (problem.quartic or problem.exp):
        # Moving along the gradient alone is cheap to judge, and usually shows that more is to be gained.
        sample = problem._replace(inputs=problem.inputs[:: max(1, len(problem.inputs) // 1024)])
        bend = 2 * np.mean(sample.linear(gradient) ** 2)
        if (gradient @ gradient) ** 2 > 2 * bend * 4 * tolerance > 0:
            return False
    root = problem.hessian_root(problem.curvatures(weights))
    if not np.isfinite(root).all():
        return False
    norms = np.linalg.norm(root, axis=0).clip(min=1e-300)
    whitened = np.linalg.lstsq((root / norms).T, gradient / norms, rcond=1e-13)[0]
    return bool(whitened @ whitened / 2 <= tolerance)
