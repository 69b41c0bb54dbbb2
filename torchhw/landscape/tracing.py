"""Each optimizer's path on a function, with all that goes into every step."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice, product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchhw.errors import InputError, require_count
from torchhw.landscape.outcomes import DIVERGES, Run, outcomes
from torchhw.landscape.runners import MAX_COORDINATES, MAX_STEPS, Descent, Runner, descend, given
from torchhw.landscape.surface import Function, Surface
from torchhw.landscape.trace_result import Path, Trace
from torchhw.landscape.variants import Variant, variants
from torchhw.optim.spec import OptimizersLike, specs_of
from torchhw.progress import Callback, Progress, read_back, silent

OneOrSeveral = float | Sequence[float] | np.ndarray

_MOST_RATE_CURVES = 8  # the callback gets the effective learning rates of the first variables only


def trace(
    function: Function = "bowl",
    start: Sequence[float] | None = None,
    lr: OneOrSeveral | Mapping[str, OneOrSeveral] | None = None,
    steps: int = 50,
    optimizers: "OptimizersLike | None" = None,
    *,
    momentum: OneOrSeveral | None = None,
    gamma: OneOrSeveral | None = None,
    betas: Sequence[float] | Sequence[Sequence[float]] | None = None,
    eps: OneOrSeveral | None = None,
    decay: OneOrSeveral | None = None,
    noise: float = 0.0,
    seed: int = 0,
    device: str | torch.device = "cpu",
    callback: Callback = silent,
    **hyperparameters: Any,
) -> Trace:
    """Follow optimizers step by step on a function, in float64.

    Step k = 1, 2, … is `x, states = rule(x, ∇f(x), states)`, from states of zero.
    Each optimizer takes those of the hyperparameters that its rule has. `lr`, `momentum`, `gamma`,
    `betas`, `eps` and `decay` may be lists: there is a run for each combination, and at most 64 in all.

    Args:
        function: A name in `NAMED`, a formula such as "50x^2 + y^2", or a Python function that returns one
            number as a tensor. It takes one tensor for each variable, or one vector of them all.
        start: A number for each variable. By default a named function's own start, or else all ones.
        lr: The step size, or a dictionary of them by optimizer, in any letter case. By default a named
            function's own, or else 0.1.
        steps: How many steps to take.
        optimizers: A name, a class (ours, torch's or your own) or a `functools.partial` of one; a list of
            these; or a dict that gives them names. By default the five of the textbook.
        momentum: Momentum's coefficient; by default 0.9.
        gamma: RMSProp's coefficient; by default 0.9.
        betas: Adam's two coefficients; by default (0.9, 0.999).
        eps: The eps of AdaGrad, RMSProp and Adam; by default 1e-8.
        decay: Step t = 1, 2, … has the step size `lr * exp(-decay * t)`; by default 0. A rule with a
            hyperparameter of this name is given the value instead.
        noise: Gaussian noise with this standard deviation is added to each coordinate of each gradient, as a
            random mini-batch would add it. Every run gets the same noise.
        seed: Seeds the noise.
        device: Where to compute. Any tensors that `function` holds must be there.
        callback: Is given each step's loss and effective learning rates; from a GPU, 100 steps at a time.
        **hyperparameters: Any others that a rule of your own takes.

    Returns:
        A `Trace`, whose `runs[name]` is an optimizer's `Path`. A run that diverges is only marked so.

    Raises:
        InputError: The function cannot be read or is not finite at the start, a setting is out of range, or
            no chosen optimizer takes one of the hyperparameters.

    Example:
        >>> from torchhw.landscape import trace
        >>> traced = trace("50x^2 + y^2", start=[1, 1], lr=0.1, steps=2, optimizers="gd")
        >>> traced.runs["gd"].points.round(6).tolist()
        [[1.0, 1.0], [-9.0, 0.8], [81.0, 0.64]]
        >>> list(trace("bowl", optimizers=["gd", "momentum"], momentum=[0.5, 0.9]).runs)
        ['gd', 'momentum(momentum=0.5)', 'momentum(momentum=0.9)']
        >>> [run.outcome for run in trace("x^2", lr=[0.05, 0.5, 2], steps=8, optimizers="gd").runs.values()]
        ['f × 0.6561 in the last 2 steps', 'converges', 'diverges']
    """
    surface = Surface.of(function, start, device, noise, seed)
    require_count("steps", steps, 0, min(MAX_STEPS, MAX_COORDINATES // len(surface.start)))
    hyperparameters = given(momentum=momentum, gamma=gamma, betas=betas, eps=eps) | hyperparameters
    specs = {spec.name: spec for spec in specs_of(optimizers)}
    for spec, (setting, value) in product(specs.values(), {"noise": noise, "seed": seed}.items()):
        if value and spec.leaves_open(setting):
            raise InputError(
                f"{setting} is both an option of trace and a hyperparameter of {spec.label}; "
                f"set the optimizer's with functools.partial({spec.label}, {setting}=...)"
            )
    planned = variants(specs, surface, lr, decay, hyperparameters)
    rules = {name: variant.runner(surface) for name, variant in planned.items()}  # all are checked first
    runs = {name: _follow(surface, planned[name], rules[name], steps, name, callback) for name in planned}
    return Trace(surface, runs, steps, planned)


def _row_type(variables: int, states: int) -> np.dtype[np.void]:
    """Names for the parts of a row of `_rows`. A step is one tensor, so that one copy reads all of it."""
    return np.dtype(
        [
            ("point", float, (variables,)),
            ("value", float),
            ("gradient", float, (variables,)),
            ("effective_lr", float, (variables,)),
            ("states", float, (states, variables)),
        ]
    )


def _rows(surface: Surface, variant: Variant, rule: Runner) -> Iterator[Tensor]:
    """A row for the start, and one after each step, without end."""
    before = None
    for x, value, gradient in descend(surface, rule, 1, variant.decay):
        if before is None:
            rate = torch.full_like(x, torch.nan)
        elif (stated := rule.effective_lr(x)) is not None:
            rate = stated
        else:  # the step divided by its gradient
            rate = (before[0] - x) / before[1]
        yield torch.cat([x, value[None], gradient, rate, *rule.states(x)])
        before = x, gradient


def _follow(
    surface: Surface, variant: Variant, rule: Runner, steps: int, name: str, callback: Callback
) -> Path:
    """Record a run until its last step, or its last finite point."""
    settings = variant.shown_settings(rule)
    rows = np.empty(steps + 1, _row_type(len(surface.variables), len(rule.state_names)))
    as_numbers = rows.view(float).reshape(len(rows), -1, 1)  # the same memory, without the names
    point_and_value = as_numbers[:, : len(surface.variables) + 1]
    descent = islice(_rows(surface, variant, rule), len(rows))
    for step, numbers in enumerate(read_back(descent)):
        as_numbers[step] = numbers.numpy()
        if not np.isfinite(point_and_value[step]).all():
            rows = rows[:step]
            break
        if callback is not silent:
            row = rows[step]
            rates = zip(surface.variables[:_MOST_RATE_CURVES], row["effective_lr"]) if step else ()
            curves = {f"effective_lr/{variable}": rate for variable, rate in rates}
            callback(Progress(name, step, steps, {"loss": row["value"]} | curves))

    def start_again(_: list[int]) -> Descent:
        return descend(surface, variant.runner(surface), 1, variant.decay)

    run = Run(rows["point"], rows["value"], rows["gradient"])
    (outcome,) = outcomes([run], steps, surface.noise > 0, start_again)
    return Path(
        label=rule.label,
        settings=settings,
        points=rows["point"],
        values=rows["value"],
        gradients=rows["gradient"],
        states={name: rows["states"][:, place] for place, name in enumerate(rule.state_names)},
        effective_lrs=rows["effective_lr"],
        diverged=outcome == DIVERGES,
        outcome=outcome,
    )
