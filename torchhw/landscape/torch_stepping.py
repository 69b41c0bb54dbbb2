"""Tracing an optimizer that has no recorded rule, such as torch's: it is made, and stepped for real."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from torchhw.errors import InputError
from torchhw.landscape.surface import Surface
from torchhw.optim.choice import optimizer_name


class SteppedOptimizer:
    """An optimizer of one vector, with the methods of `ReplayedRule`. Points come and go as columns."""

    def __init__(self, kind: type[Optimizer], options: Mapping[str, Any], surface: Surface) -> None:
        self.label, self._surface, self._given = optimizer_name(kind), surface, set(options)
        closure = inspect.signature(kind.step).parameters.get("closure")
        self._needs_closure = closure is not None and closure.default is closure.empty  # as L-BFGS does
        try:
            # An optimizer makes its states in its first step, so a trial one is needed to learn their names.
            self._start(kind, options)
            self.step(surface.starts(1), torch.ones_like(surface.starts(1)))
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"cannot run {self.label}: {error}") from error
        self.state_names = list(self._states())
        self._start(kind, options)
        self.settings = {**options, **self._optimizer.defaults}

    def _start(self, kind: type[Optimizer], options: Mapping[str, Any]) -> None:
        self._point = self._surface.starts(1).ravel().requires_grad_()
        self._optimizer = kind([self._point], **options)

    def _states(self) -> dict[str, Tensor]:
        """Those with a number for each variable, which leaves out the count of steps."""
        return {
            name: state
            for name, state in self._optimizer.state.get(self._point, {}).items()
            if isinstance(state, Tensor) and state.shape == self._point.shape
        }

    def _evaluate(self) -> Any:
        value, gradient = self._surface.value_and_gradient(self._point[:, None])
        self._point.grad = gradient.ravel()
        return value[0]

    def set_lr(self, lr: float) -> None:
        """The step size from now on."""
        for group in self._optimizer.param_groups:
            group["lr"] = lr

    def step(self, x: Tensor, g: Tensor) -> Tensor:
        """The new x. The optimizer holds the old one already."""
        self._point.grad = g.ravel().clone()  # some write to it
        if self._needs_closure:
            self._optimizer.step(self._evaluate)
        else:
            self._optimizer.step()
        return self._point.detach().clone()[:, None]

    def states(self, like: Tensor) -> list[Tensor]:
        """The states named in `state_names`, each with the shape of `like`; 0 for one not yet made."""
        made = self._states()
        return [made.get(name, torch.zeros_like(like)).reshape_as(like) for name in self.state_names]

    def effective_lr(self, x: Tensor, g: Tensor) -> Tensor:
        """The last step, which began at x, over its gradient."""
        return (x - self._point.detach()[:, None]) / g

    def shown_settings(self) -> dict[str, Any]:
        """Those that were given, and the defaults that are not switched off. The step size is first."""
        shown = {name: value for name, value in self.settings.items() if name in self._given or value}
        return {"lr": self.settings["lr"], **shown}
