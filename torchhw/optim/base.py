"""The base class that turns an update rule into a `torch.optim.Optimizer`."""

import inspect
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.autograd import profiler
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT, _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from torchhw.errors import InputError, require_choice, require_non_negative
from torchhw.optim.engine.batches import Plan, stage
from torchhw.optim.engine.recording import Rule, program_for, signature_of
from torchhw.optim.state import STEP, adopt_group, conform

BACKENDS = ("auto", "tensor")
_FRACTIONS = ("momentum", "gamma", "betas")
_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def _inherited(name: str) -> Callable[..., Any]:
    """Optimizer's method, without the wrapper that spends a second importing torch.compile."""
    method = getattr(Optimizer, name)
    return method if "torch._dynamo" in sys.modules else inspect.unwrap(method)  # type: ignore[no-any-return]


class RuleOptimizer(Optimizer):
    """An optimizer made from one pure, elementwise function.

    A subclass sets `rule` to a function `rule(x, g, *states, *, k, lr, **hyperparameters)` that returns
    the new `x` and the new states; `k` is optional. Defaults in its signature become the optimizer's:

        class SignGD(RuleOptimizer):
            @staticmethod
            def rule(x, g, *, lr=0.01):
                return x - lr * torch.sign(g)

    `weight_decay * x` is added to the gradient, unless the rule takes `weight_decay` itself.
    `backend="tensor"` runs on the CPU the path that other devices take.
    """

    rule: ClassVar[Rule]
    state_names: ClassVar[tuple[str, ...]] = ()  # the keys in `state`; by default the rule's own names

    def __init__(
        self, params: ParamsT, lr: float | Tensor | None = None, *, backend: str = "auto", **settings: Any
    ) -> None:
        require_choice("backend", backend, BACKENDS)
        signature = signature_of(type(self).rule)
        defaults = {"weight_decay": 0.0, "maximize": False, **signature.defaults}
        if unknown := settings.keys() - {*defaults, *signature.hyperparameters}:
            raise TypeError(f"{type(self).__name__} has no hyperparameter {', '.join(sorted(unknown))}")
        defaults |= settings if lr is None else {"lr": lr, **settings}
        if missing := [name for name in signature.hyperparameters if name not in defaults]:
            raise TypeError(f"{type(self).__name__} needs a value for {', '.join(missing)}")
        self.check(defaults)
        program_for(type(self).rule, defaults)  # a rule that cannot be compiled fails here
        self.backend = backend
        self._forget_plans()
        super().__init__(params, defaults)

    @classmethod
    def check(cls, group: Mapping[str, Any]) -> None:
        """Raise InputError for a hyperparameter out of range. A subclass may add checks of its own."""
        for name in ("lr", "weight_decay"):
            if isinstance(group[name], Tensor) and group[name].numel() != 1:
                raise InputError(f"{name} must be one number; got a tensor of {group[name].numel()}")
            require_non_negative(name, float(group[name]))
        if "eps" in group and not 0 < group["eps"] < math.inf:
            raise InputError(f"eps must be finite and above 0; got {group['eps']!r}")
        for name in set(_FRACTIONS).intersection(signature_of(cls.rule).hyperparameters):
            values = group[name] if isinstance(group[name], Sequence) else [group[name]]
            if not all(0 <= value < 1 for value in values):
                raise InputError(f"{name} must be at least 0 and below 1; got {group[name]!r}")

    @staticmethod
    def effective_lr(*states: Tensor, **settings: Any) -> Tensor | float | None:
        """The factor on the gradient, given the new states. With None, `trace` shows step / gradient."""
        return None

    def _forget_plans(self) -> None:
        signature = signature_of(type(self).rule)
        self._keys = (self.state_names or signature.states) + (STEP,) * signature.counts_steps
        self._plans: dict[int, Plan] = {}

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"backend": self.backend}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.defaults.pop("differentiable")  # torch adds it, and would copy it into later groups
        self._forget_plans()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            self.check(self.defaults | param_group)
        _inherited("add_param_group")(self, param_group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        # Traced, the loop below would make torch.compile start again for each new step size.
        if torch.compiler.is_compiling() or not set_to_none or profiler._is_profiler_enabled:
            _inherited("zero_grad")(self, set_to_none)
            return
        for group in self.param_groups:
            for param in group["params"]:
                param.grad = None

    def state_dict(self) -> dict[str, Any]:
        return _inherited("state_dict")(self)  # type: ignore[no-any-return]

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a copy of our own state or of torch's SGD or Adam. On an error nothing changes."""
        states: dict[Tensor, dict[str, Any]] = {}

        # torch would cast float32 state down to a half-precision parameter's dtype. So the states are
        # taken out after the user's pre-hooks, and put back before the user's post-hooks.
        def take_states(_: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
            names = signature_of(type(self).rule).hyperparameters
            groups = [adopt_group(group, names, type(self).__name__) for group in saved["param_groups"]]
            others = dict(saved["state"])
            for group, saved_group in zip(self.param_groups, groups):
                self.check(saved_group)
                for param, key in zip(group["params"], saved_group["params"]):
                    if state := others.pop(key, None):
                        if missing := [name for name in self._keys if name not in state]:
                            raise InputError(f"the checkpoint's state has no {', '.join(missing)}")
                        states[param] = dict(state)
                        conform(states[param], param, self._keys, copy=True)
            return {"state": others, "param_groups": groups}

        with (
            self.register_load_state_dict_pre_hook(take_states),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(states), prepend=True),
        ):
            _inherited("load_state_dict")(self, state_dict)

    @staticmethod
    def profile_hook_step(func: Callable[..., Any]) -> Callable[..., Any]:
        """torch wraps `step` with this. Its wrapper outlasts a small step, so it runs only when in use."""
        hooked = Optimizer.profile_hook_step(func)

        @wraps(func)
        def step(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
            observed = (
                self._optimizer_step_pre_hooks
                or self._optimizer_step_post_hooks
                or _global_optimizer_pre_hooks
                or _global_optimizer_post_hooks
                or profiler._is_profiler_enabled
            )
            return (hooked if observed else func)(self, *args, **kwargs)

        return step

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient. Returns what `closure` returns."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if torch.compiler.is_compiling():
            self._update_outside_graph()
        else:
            self._update()
        return loss

    def _update(self) -> None:
        for index, group in enumerate(self.param_groups):
            params = group["params"]
            gradients = [gradient for param in params if (gradient := param.grad) is not None]
            if not gradients:
                continue
            if len(gradients) < len(params):
                params = [param for param in params if param.grad is not None]
            program, numbers = program_for(type(self).rule, group)
            tensors = [*params, *gradients, *self._states(params)]
            plan = self._plans.get(index)
            if plan and plan.size == len(tensors) and plan.fits(*tensors):
                plan.step(program, tensors, numbers)
                continue

            for param in params:
                if param.dtype.to_real() not in _DTYPES:
                    raise InputError(f"cannot optimize a parameter of dtype {param.dtype}")
                if self._keys:
                    conform(self.state[param], param, self._keys)
            tensors = [*params, *gradients, *self._states(params)]
            tensors, copies = stage(tensors, len(params), len(program.tensors))
            if not (plan and plan.size == len(tensors) and plan.fits(*tensors)):
                plan = self._plans[index] = Plan(tensors, len(params), self.backend)
            plan.step(program, tensors, numbers)
            with torch.no_grad():
                for original, copy in copies:
                    original.copy_(copy)
            torch.autograd.graph.increment_version(params)  # a shard's counter is not its DTensor's

    _update_outside_graph = _disable_dynamo(_update)

    def _states(self, params: list[Tensor]) -> list[Any]:
        if not self._keys:
            return []
        states = list(map(self.state.__getitem__, params))
        return [state.get(key) for key in self._keys for state in states]
