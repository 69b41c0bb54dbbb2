"""What `trace` and `sweep` share: applying a rule to plain tensors, and telling when a run has blown up."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from torchhw.errors import InputError
from torchhw.optim import OPTIMIZERS, RuleOptimizer
from torchhw.optim.engine.recording import signature_of
from torchhw.optim.optimizers import OptimizerLike, optimizer_class

Optimizers = OptimizerLike | Iterable[OptimizerLike] | None
_BLOWN_UP = 1e6


def chosen(
    optimizers: Optimizers, options: Mapping[str, Any]
) -> dict[str, tuple[type[RuleOptimizer], dict[str, Any]]]:
    """Each optimizer by name, by default all five, with those of `options` that its rule takes."""
    listed = [optimizers] if isinstance(optimizers, (str, type)) else optimizers or OPTIMIZERS
    kinds = {kind: signature_of(kind.rule).hyperparameters for kind in map(optimizer_class, listed)}
    if unused := [name for name in options if not any(name in names for names in kinds.values())]:
        raise InputError(f"none of the chosen optimizers takes {', '.join(unused)}")
    return {
        kind.__name__.lower(): (kind, {name: x for name, x in options.items() if name in names})
        for kind, names in kinds.items()
    }


def apply_rule(
    kind: type[RuleOptimizer], x: Tensor, g: Tensor, states: list[Tensor], k: int, settings: Mapping[str, Any]
) -> tuple[Tensor, list[Tensor]]:
    signature = signature_of(kind.rule)
    named = {name: settings[name] for name in signature.hyperparameters}
    if signature.counts_steps:
        named["k"] = x.new_tensor(k, device="cpu")
    returned = kind.rule(x, g, *states, **named)
    new_x, *new_states = returned if isinstance(returned, (tuple, list)) else [returned]
    return new_x, new_states


def blown_up(values: Tensor, first_value: Tensor, first_gradient: Tensor) -> Tensor:
    """Whether a value is not finite, or a million times the size of the function near the start."""
    size = first_value.abs() + first_gradient.norm() + 1e-300
    return ~values.abs().le(_BLOWN_UP * size)
