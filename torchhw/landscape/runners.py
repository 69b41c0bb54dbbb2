"""Running optimizers on a surface: what `trace`, its page and `sweep` have in common.

Points and gradients are matrices with a row for each variable and a column for each run. A runner turns
them into the next points. There are two kinds. `ReplayedRule` applies the recording of an optimizer's rule
to plain tensors, so it can step thousands of columns at once. `SteppedOptimizer` builds a real optimizer
and steps one column; it serves for torch's optimizers, and for any other that has no recording.
`columns_of` picks between the two for many runs, and `descend` is the loop that drives them.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchhw.errors import InputError
from torchhw.landscape.surface import Surface, gradient_errors
from torchhw.optim import RuleError, RuleOptimizer
from torchhw.optim.recorded import RecordedRule, Replay, undoing_random_draws
from torchhw.optim.schedule import decayed
from torchhw.optim.spec import OptimizerSpec, needs_closure

MAX_STEPS = 1_000_000
MAX_COORDINATES = 50_000_000  # in one array, which is then 400 MB


def given(**hyperparameters: Any) -> dict[str, Any]:
    """Drop the hyperparameters that are None, so that each optimizer uses its own default for them."""
    return {name: value for name, value in hyperparameters.items() if value is not None}


def require_used(hyperparameters: Iterable[str], used: Collection[str]) -> None:
    if unused := [name for name in hyperparameters if name not in used]:
        raise InputError(f"none of the chosen optimizers takes {', '.join(unused)}")


class ReplayedRule(Replay):
    """One run of a recorded rule, with what a trace shows of it."""

    def __init__(self, spec: OptimizerSpec, rule: RecordedRule, settings: Mapping[str, Any]) -> None:
        super().__init__(rule, settings)
        self.label, self.state_names = spec.label, [name for name, _ in rule.states]
        self._hyperparameters = spec.hyperparameters

    def shown_settings(self) -> dict[str, Any]:
        """The hyperparameters, without options that are switched off."""
        names, read = self._hyperparameters, self.rule.options_read
        return {name: self.settings[name] for name in names if name in read or self.settings[name]}


class SteppedOptimizer:
    """An optimizer of one vector, with the methods of `ReplayedRule`. Points come and go as columns."""

    def __init__(self, spec: OptimizerSpec, lr: float, surface: Surface) -> None:
        self.label, self._surface, self._given = spec.label, surface, set(spec.options)
        self._start(spec, lr)
        try:
            # An optimizer makes its states in its first step, so a trial one is needed to learn their names.
            with undoing_random_draws():
                self.step(surface.starts(1), torch.ones_like(surface.starts(1)))
        except RuleError:
            raise
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"cannot run {self.label}: {error}") from error
        self.state_names = list(self._states())
        self._start(spec, lr)
        self.settings = {"lr": lr, **spec.options, **self._optimizer.defaults}

    def _start(self, spec: OptimizerSpec, lr: float) -> None:
        self._point = self._surface.starts(1).ravel().requires_grad_()
        self._optimizer, self._taken = spec.build([self._point], lr), 0
        self._errors = gradient_errors(self._surface)

    def _states(self) -> dict[str, Tensor]:
        """The states that have a number for each variable. This leaves out the count of steps."""
        return {
            name: state
            for name, state in self._optimizer.state.get(self._point, {}).items()
            if isinstance(state, Tensor) and state.shape == self._point.shape
        }

    def _evaluate(self, origin: Tensor, error: Tensor | None) -> Any:
        """The closure of a step that began at `origin`. The step's noise is the same in each of its calls."""
        point = self._point.detach()[:, None]
        value, gradient = self._surface.value_and_gradient(point)
        if error is not None:  # tilt the function, so that a line search sees values that fit the gradient
            value, gradient = value + (error * (point - origin)).sum(), gradient + error
        self._point.grad = gradient.ravel()
        return value[0]

    def scale_lr(self, factor: float) -> None:
        """From now on, the step size is the first one times this factor."""
        for group in self._optimizer.param_groups:
            group["lr"] = self.settings["lr"] * factor

    def step(self, x: Tensor, g: Tensor) -> Tensor:
        """Return the point after one step. The optimizer holds x already."""
        self._point.grad = g.ravel().clone()  # some optimizers overwrite the gradient
        self._taken += 1
        if needs_closure(self._optimizer):
            self._optimizer.step(partial(self._evaluate, x, next(self._errors)))
        else:
            self._optimizer.step()
        return self._point.detach().clone()[:, None]

    def states(self, like: Tensor) -> list[Tensor]:
        """The states named in `state_names`, each with the shape of `like`; 0 for one not yet made."""
        made = self._states()
        return [made.get(name, torch.zeros_like(like)).reshape_as(like) for name in self.state_names]

    def effective_lr(self, like: Tensor) -> Tensor | None:
        """The factor on the gradient in the last step, if the rule states one."""
        if not isinstance(self._optimizer, RuleOptimizer):
            return None
        settings = {name: self._optimizer.param_groups[0][name] for name in self._optimizer.defaults}
        rate = self._optimizer.effective_lr(*self.states(like), k=self._taken, **settings)
        return None if rate is None else torch.zeros_like(like) + rate

    def shown_settings(self) -> dict[str, Any]:
        """The settings to display: the step size, the options given, and the defaults that are on."""
        shown = {name: value for name, value in self.settings.items() if name in self._given or value}
        return {"lr": self.settings["lr"], **shown}


USUAL_COEFFICIENTS = ("momentum", "gamma", "betas")


class Coefficient(NamedTuple):
    """The hyperparameter that varies beside the step size. Of a tuple, such as `betas`, the first varies."""

    hyperparameter: str

    @classmethod
    def among(
        cls, hyperparameters: Iterable[str], wanted: Sequence[str] = USUAL_COEFFICIENTS
    ) -> "Coefficient | None":
        """The first name in `wanted` that is among an optimizer's hyperparameters, if any is."""
        present = set(hyperparameters)
        return next((cls(name) for name in wanted if name in present), None)

    @property
    def name(self) -> str:
        return "b1" if self.hyperparameter == "betas" else self.hyperparameter

    def value_in(self, settings: Mapping[str, Any]) -> Any:
        value = settings[self.hyperparameter]
        return value[0] if isinstance(value, (tuple, list)) else value

    def set_to(self, value: Any, settings: Mapping[str, Any]) -> dict[str, Any]:
        """The option that gives the coefficient this value, such as `{"betas": (value, 0.999)}`."""
        old = settings[self.hyperparameter]
        return {self.hyperparameter: (value, *old[1:]) if isinstance(old, (tuple, list)) else value}


class ReplayedColumns:
    """A recorded rule steps all the columns together, with a tensor in place of each setting that varies."""

    def __init__(self, rules: Sequence[RecordedRule], settings: Mapping[str, Any], is_zero: Tensor) -> None:
        self._is_zero = is_zero
        at_least, at_greatest = rules
        self._rule = Replay(at_greatest, settings)
        # A rule may take another branch where its coefficient is 0, as SGD does.
        self._rule_at_zero = Replay(at_least, settings) if at_least != at_greatest else None

    def scale_lr(self, factor: float) -> None:
        """From now on, each run's step size is its first one times this factor."""
        for rule in filter(None, (self._rule, self._rule_at_zero)):
            rule.scale_lr(factor)

    def step(self, x: Tensor, g: Tensor) -> Tensor:
        """Return the points after one step from x, where the gradient is g."""
        moved = self._rule.step(x, g)
        if self._rule_at_zero is None:
            return moved
        return torch.where(self._is_zero, self._rule_at_zero.step(x, g), moved)


class SteppedColumns:
    """Steps many runs of an optimizer that has no recording, with one optimizer for each column."""

    def __init__(self, optimizers: Sequence[SteppedOptimizer]) -> None:
        self._optimizers = optimizers

    def scale_lr(self, factor: float) -> None:
        """From now on, each run's step size is its first one times this factor."""
        for optimizer in self._optimizers:
            optimizer.scale_lr(factor)

    def step(self, x: Tensor, g: Tensor) -> Tensor:
        """Return the points after one step from x, where the gradient is g."""
        columns = zip(self._optimizers, x.split(1, dim=1), g.split(1, dim=1))
        return torch.cat([optimizer.step(point, gradient) for optimizer, point, gradient in columns], dim=1)


Runner = ReplayedRule | SteppedOptimizer  # of one run
Columns = ReplayedColumns | SteppedColumns
Descent = Iterator[tuple[Tensor, Tensor, Tensor]]


def descend(surface: Surface, runner: Runner | Columns, runs: int, decay: float = 0.0) -> Descent:
    """Yield the points, their values and their gradients: at the start, and after each step, without end.

    The gradients include the surface's noise, which is the same for every run.
    """
    x = surface.starts(runs)
    for step, error in zip(count(1), gradient_errors(surface)):
        value, gradient = surface.value_and_gradient(x)
        if error is not None:
            gradient = gradient + error
        yield x, value, gradient
        if decay:
            runner.scale_lr(decayed(1.0, decay, step))
        x = runner.step(x, gradient)


def columns_of(
    spec: OptimizerSpec,
    surface: Surface,
    lrs: np.ndarray,
    coefficient: Coefficient | None,
    values: np.ndarray,
) -> Columns:
    """Run i has the step size `lrs[i]`, and `values[i]` for its coefficient."""
    settings = spec.settings(float(lrs[0]))

    def changed(value: Any) -> dict[str, Any]:
        return coefficient.set_to(value, settings) if coefficient else {}

    extremes = [spec.with_options(changed(float(value))) for value in (values.min(), values.max())]
    least, greatest = (each.recorded(each.settings(float(lrs[0]))) for each in extremes)
    if least and greatest:
        lr_by_run, by_run = (torch.from_numpy(each).to(surface.device) for each in (lrs, values))
        return ReplayedColumns(
            (least, greatest), {**settings, "lr": lr_by_run, **changed(by_run)}, by_run == 0
        )
    runs = zip(lrs.tolist(), values.tolist())
    return SteppedColumns([SteppedOptimizer(spec.with_options(changed(x)), lr, surface) for lr, x in runs])
