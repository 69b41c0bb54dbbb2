"""Thousands of hyperparameter settings at once: each is a column of one tensor, under the same rule."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from torchhw.errors import InputError, require_count
from torchhw.landscape.stepping import Optimizers, apply_rule, blown_up, chosen
from torchhw.landscape.surface import Function, Surface
from torchhw.landscape.tracing import MAX_STEPS
from torchhw.optim import GD, Momentum, RuleOptimizer
from torchhw.optim.engine.recording import signature_of
from torchhw.optim.optimizers import settings_of
from torchhw.progress import Callback, Progress, silent
from torchhw.runtime.device_choice import resolve_device

MAX_NUMBERS = 50_000_000  # runs × variables
_COEFFICIENTS = ("momentum", "gamma", "betas")  # the second axis: a rule's first of these; of betas, b1


@dataclass(frozen=True)
class Map:
    """One optimizer's results, as (coefficient, step size). A rule without a coefficient has one row."""

    label: str
    lrs: np.ndarray
    coefficient: str | None
    coefficients: np.ndarray
    steps: np.ndarray  # until the gradient is small for good; NaN if it never is
    diverged: np.ndarray
    residuals: np.ndarray  # the last gradient's norm over the first's
    theory: np.ndarray | None  # on a quadratic, each row's limit of the step size

    @property
    def best(self) -> dict[str, float | None]:
        """The setting with the fewest steps; of equals, the one that ends lowest. None if none converged."""
        names = ["lr", *([self.coefficient] if self.coefficient else []), "steps"]
        if np.isnan(self.steps).all():
            return dict.fromkeys(names)
        row, column = np.unravel_index(
            np.lexsort((self.residuals.ravel(), self.steps.ravel()))[0], self.steps.shape
        )
        coefficient = [float(self.coefficients[row])] if self.coefficient else []
        return dict(zip(names, [float(self.lrs[column]), *coefficient, int(self.steps[row, column])]))

    @property
    def limits(self) -> np.ndarray:
        """Each row's last step size before the first that diverges; NaN if the grid does not show one."""
        first = self.diverged.argmax(axis=1)
        return np.where(first > 0, self.lrs[first - 1], np.nan)


@dataclass(frozen=True)
class Sweep:
    surface: Surface
    steps: int
    tolerance: float
    maps: dict[str, Map]


def sweep(
    function: Function = "bowl",
    start: Sequence[float] | None = None,
    steps: int = 500,
    optimizers: Optimizers = None,
    *,
    lrs: Sequence[float] | np.ndarray | None = None,
    coefficients: Sequence[float] | np.ndarray | None = None,
    tolerance: float = 1e-4,
    device: str | torch.device = "cpu",
    callback: Callback = silent,
    **options: Any,
) -> Sweep:
    """Run every pair of a step size and a coefficient (momentum, gamma or b1).

    A run has converged once its gradient's norm stays below `tolerance` times the first. It has diverged
    if it has blown up, or if its value is above the start and its peaks still grow.
    """
    surface, place = Surface.of(function, start), resolve_device(device)
    require_count("steps", steps, 1, MAX_STEPS)
    if not 0 < tolerance < 1:
        raise InputError(f"tolerance must be above 0 and below 1; got {tolerance}")
    rates = np.unique(np.geomspace(1e-4, 10, 501) if lrs is None else np.asarray(lrs, float))
    fractions = np.unique(np.arange(20) / 20 if coefficients is None else np.asarray(coefficients, float))
    if not (len(rates) and 0 < rates[0] <= rates[-1] < math.inf):
        raise InputError("the step sizes must be finite and above 0")
    if not (len(fractions) and 0 <= fractions[0] <= fractions[-1] < 1):
        raise InputError("the coefficients must be at least 0 and below 1")
    if (numbers := len(rates) * len(fractions) * len(surface.start)) > MAX_NUMBERS:
        raise InputError(f"the runs hold {numbers:,} coordinates; the limit is {MAX_NUMBERS:,}")
    if not surface.value_and_gradient(surface.starts(1))[1].any():
        raise InputError(
            f"the gradient is 0 at the start {surface.start}, so no run would move; choose another"
        )

    curvatures, maps = surface.curvatures(), {}
    for name, (kind, own) in chosen(optimizers, options).items():
        settings = settings_of(kind, 0.0, own)
        varied = next((x for x in _COEFFICIENTS if x in signature_of(kind.rule).hyperparameters), None)
        rows = fractions if varied else np.zeros(1)
        lr, coefficient = (torch.from_numpy(axis.flatten()).to(place) for axis in np.meshgrid(rates, rows))
        settings["lr"] = lr
        if varied:
            settings[varied] = (coefficient, *settings[varied][1:]) if varied == "betas" else coefficient
        results = _race(surface, kind, settings, steps, tolerance, name, callback)
        theory = 2 * (1 + rows) / curvatures[1] if curvatures and kind in (GD, Momentum) else None
        settled, diverged, residuals = (result.reshape(len(rows), -1).cpu().numpy() for result in results)
        label = "b1" if varied == "betas" else varied
        maps[name] = Map(kind.__name__, rates, label, rows, settled, diverged, residuals, theory)
    return Sweep(surface, steps, tolerance, maps)


def _race(
    surface: Surface,
    kind: type[RuleOptimizer],
    settings: Mapping[str, Any],
    steps: int,
    tolerance: float,
    name: str,
    callback: Callback,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    x = surface.starts(len(settings["lr"]), settings["lr"].device)
    states = [torch.zeros_like(x) for _ in signature_of(kind.rule).states]
    values, gradients = surface.value_and_gradient(x)
    first_value, first_gradient = values[0], gradients[:, 0]
    small = tolerance**2 * first_gradient.square().sum()
    last_large = torch.zeros_like(values)
    peaks = [values.clone(), values.clone()]  # of the third and of the last quarter of the run
    for k in range(1, steps + 1):
        x, states = apply_rule(kind, x, gradients, states, k, settings)
        values, gradients = surface.value_and_gradient(x)
        squares = (gradients * gradients).sum(0)
        last_large.masked_fill_(squares > small, k)
        if 2 * k > steps:
            peak = peaks[4 * k > 3 * steps]
            torch.maximum(peak, values, out=peak)
        if k % 10 == 0 or k == steps:
            callback(Progress(name, k, steps, {"share converged": float((squares <= small).double().mean())}))
    # Adaptive rules circle a minimum for ever; only peaks that keep growing are divergence.
    growing = (peaks[1] - first_value > 1.5 * (peaks[0] - first_value)) & (values > first_value)
    diverged = blown_up(values, first_value, first_gradient) | squares.isnan() | growing
    # A run that swings through the minimum on its last steps has not settled there.
    converged = (last_large < steps - min(10, steps // 10)) & ~diverged & (values <= first_value)
    return torch.where(converged, last_large + 1, torch.nan), diverged, (squares / small).sqrt() * tolerance
