"""What a rule is, and calling it on real tensors. That call defines what every back end must compute."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchhw.errors import describe

Rule = Callable[..., Any]


class RuleError(TypeError):
    """A rule that has the wrong signature, or that fails when it is called on tensors.

    Example:
        >>> import torch
        >>> from torchhw.optim import RuleError, RuleOptimizer
        >>> class Forgetful(RuleOptimizer):
        ...     @staticmethod
        ...     def rule(x, g, v, *, lr):
        ...         return x - lr * (v + g)
        >>> try:
        ...     Forgetful([torch.zeros(2)], lr=0.1)
        ... except RuleError as error:
        ...     print(error)
        Forgetful.rule must return the new x, v
    """


@dataclass(frozen=True)
class Signature:
    """`rule(x, g, *states, k=…, **hyperparameters)`."""

    name: str
    states: tuple[str, ...]
    hyperparameters: tuple[str, ...]
    defaults: Mapping[str, Any]
    takes_k: bool


@cache
def signature_of(rule: Rule) -> Signature:
    name = getattr(rule, "__qualname__", "the rule")
    arguments = inspect.signature(rule).parameters.values()
    positional = [each.name for each in arguments if each.kind is each.POSITIONAL_OR_KEYWORD]
    named = {each.name: each.default for each in arguments if each.kind is each.KEYWORD_ONLY}
    if len(positional) < 2 or "lr" not in named:
        raise RuleError(
            f"{name} must take (x, g, any states, *, lr, any other hyperparameters); "
            "note the * before the hyperparameters"
        )
    takes_k = named.pop("k", None) is not None
    defaults = {key: value for key, value in named.items() if value is not inspect.Parameter.empty}
    return Signature(name, tuple(positional[2:]), tuple(named), defaults, takes_k)


class RuleCall:
    """Calls a rule. With `copies`, it may change its inputs in place.

    `k`, the hyperparameters and the scalar states are Python's numbers. torch's functions refuse those, so a
    rule that writes `torch.sqrt(k)`, for instance, is given tensors of one element instead.
    """

    def __init__(self, rule: Rule, copies: bool) -> None:
        self.rule, self.signature = rule, signature_of(rule)
        self._copy = Tensor.clone if copies else Tensor.detach
        self._needs_tensors = False

    def __call__(self, inputs: Sequence[Any], settings: Mapping[str, Any]) -> list[Any]:
        """The new x and states, from x, g, the states and k. A state that is not kept is None."""
        try:
            returned = self._call_in_either_form(inputs, settings)
            results = list(returned) if isinstance(returned, (tuple, list)) else [returned]
            if len(results) != 1 + len(self.signature.states):
                expected = ", ".join(["x", *self.signature.states])
                raise RuleError(f"{self.signature.name} must return the new {expected}")
            x, new_x = inputs[0], torch.as_tensor(results[0])
            if new_x.shape != x.shape:
                raise ValueError(f"x has the shape {tuple(x.shape)}, and the new x {tuple(new_x.shape)}")
            return [_in_the_form_of(old, new) for old, new in zip([inputs[0], *inputs[2:]], results)]
        except (RuleError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise RuleError(f"{self.signature.name} fails on tensors: {describe(error)}") from error

    def _call_in_either_form(self, inputs: Sequence[Any], settings: Mapping[str, Any]) -> Any:
        if self._needs_tensors:
            return self._call(inputs, settings, _as_tensor)
        try:
            return self._call(inputs, settings, _as_given)
        except (TypeError, AttributeError) as error:
            try:
                returned = self._call(inputs, settings, _as_tensor)
            except Exception:
                raise error from None
            self._needs_tensors = True
            return returned

    def _call(self, inputs: Sequence[Any], settings: Mapping[str, Any], form: Callable[[Any], Any]) -> Any:
        x, g, *states, k = inputs
        named = {name: form(settings[name]) for name in self.signature.hyperparameters}
        if self.signature.takes_k:
            named["k"] = form(int(k))
        states = [self._copy(own) if isinstance(own, Tensor) else form(own) for own in states]
        return self.rule(self._copy(x), self._copy(g), *states, **named)


def _in_the_form_of(old: Tensor | float | None, new: Any) -> Tensor | float | None:
    if isinstance(old, Tensor):
        return torch.as_tensor(new, dtype=old.dtype, device=old.device).expand_as(old)
    return None if old is None else float(new)


def _as_given(value: Any) -> Any:
    if isinstance(value, (tuple, list)):
        return tuple(map(_as_given, value))
    return value.detach().reshape(()).clone() if isinstance(value, Tensor) else value


def _as_tensor(value: Any) -> Any:
    if isinstance(value, (tuple, list)):
        return tuple(map(_as_tensor, value))
    if value is None or isinstance(value, (bool, str, Tensor)):
        return _as_given(value)
    return torch.tensor(float(value), dtype=torch.float64, device="cpu")


def plain(value: Any) -> Any:
    """Turn a setting from numpy or a config file into the plain values that a checkpoint can hold."""
    if isinstance(value, (np.ndarray, np.generic)):
        value = value.tolist()
    is_sequence = isinstance(value, Sequence) and not isinstance(value, (str, bytes))
    return tuple(map(plain, value)) if is_sequence else value


def form_of(value: Any) -> Any:
    """All about a hyperparameter's value that a recording takes as fixed: its type, length or text."""
    if isinstance(value, (tuple, list)):
        return tuple(map(form_of, value))
    return value if isinstance(value, str) else type(value)
