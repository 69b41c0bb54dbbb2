"""Each optimizer's path on a function, with all that goes into every step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from torchhw.errors import require_count
from torchhw.landscape.stepping import Optimizers, apply_rule, blown_up, chosen
from torchhw.landscape.surface import Function, Surface
from torchhw.optim import RuleOptimizer
from torchhw.optim.engine.recording import signature_of
from torchhw.optim.optimizers import settings_of
from torchhw.progress import Callback, Progress, silent
from torchhw.runtime.device_choice import resolve_device

MAX_STEPS = 1_000_000
_MAX_NUMBERS = 50_000_000  # steps × variables


@dataclass(frozen=True)
class Path:
    """Row t of each array is after t steps. A run stops at its last finite point."""

    label: str
    settings: dict[str, Any]
    points: np.ndarray
    values: np.ndarray
    gradients: np.ndarray  # at `points`, so row t drives step t + 1
    states: dict[str, np.ndarray]  # by the rule's own names
    effective_lrs: np.ndarray  # of the step that led here; NaN in row 0
    diverged: bool


@dataclass(frozen=True)
class Trace:
    surface: Surface
    runs: dict[str, Path]


def trace(
    function: Function = "bowl",
    start: Sequence[float] | None = None,
    lr: float | Mapping[str, float] | None = None,
    steps: int = 50,
    optimizers: Optimizers = None,
    *,
    device: str | torch.device = "cpu",
    callback: Callback = silent,
    **options: Any,
) -> Trace:
    """Run optimizers in float64, by default all five.

    `lr` is one step size, or one for each optimizer's name. Each takes those of `options` that it knows.
    """
    surface, place = Surface.of(function, start), resolve_device(device)
    require_count("steps", steps, 0, min(MAX_STEPS, _MAX_NUMBERS // len(surface.start)))
    lr = surface.lr if lr is None else lr
    plans = {
        name: (kind, settings_of(kind, lr.get(name, surface.lr) if isinstance(lr, Mapping) else lr, own))
        for name, (kind, own) in chosen(optimizers, options).items()
    }
    return Trace(
        surface, {name: _follow(surface, *plan, steps, place, name, callback) for name, plan in plans.items()}
    )


def _follow(
    surface: Surface,
    kind: type[RuleOptimizer],
    settings: dict[str, Any],
    steps: int,
    device: torch.device,
    name: str,
    callback: Callback,
) -> Path:
    signature = signature_of(kind.rule)
    x = surface.starts(1, device)
    states = [torch.zeros_like(x) for _ in signature.states]
    rate: torch.Tensor | float = torch.nan
    rows = np.empty((steps + 1, 4 + len(states), len(x)))
    taken = 0
    for k in range(steps + 1):
        value, gradient = surface.value_and_gradient(x)
        for place, column in enumerate((x, value, gradient, rate, *states)):
            rows[k, place] = column.cpu().numpy().ravel() if isinstance(column, torch.Tensor) else column
        if not np.isfinite(rows[k, :2]).all():
            break
        taken = k
        rates = {f"effective_lr/{v}": r for v, r in zip(surface.variables[:8], rows[k, 3])} if k else {}
        callback(Progress(name, k, steps, {"loss": rows[k, 1, 0], **rates}))
        moved, states = apply_rule(kind, x, gradient, states, k + 1, settings)
        known = kind.effective_lr(*states, k=k + 1, **settings)
        x, rate = moved, (x - moved) / gradient if known is None else known
    points, values, gradients, lrs, *kept = torch.from_numpy(rows[: taken + 1]).unbind(1)
    values = values[:, 0]
    diverged = taken < steps or bool(blown_up(values[-1], values[0], gradients[0])) or _running_away(values)
    return Path(
        kind.__name__,
        {name: settings[name] for name in signature.hyperparameters},
        points.numpy(),
        values.numpy(),
        gradients.numpy(),
        {name: state.numpy() for name, state in zip(signature.states, kept)},
        lrs.numpy(),
        diverged,
    )


def _running_away(values: torch.Tensor) -> bool:
    """Whether the value has risen ever faster through the second half of the run, to above its start."""
    rises = values[-max(3, len(values) // 2) :].diff()
    return len(rises) > 1 and bool(values[-1] > values[0] and (rises > 0).all() and (rises.diff() > 0).all())
