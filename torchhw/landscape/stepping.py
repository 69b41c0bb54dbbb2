"""What `trace` and `sweep` share: choosing rules, applying them to plain tensors, and reading the results."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchhw.errors import InputError
from torchhw.optim import OPTIMIZERS, RuleOptimizer
from torchhw.optim.engine.recording import signature_of
from torchhw.optim.optimizers import OptimizerLike, optimizer_class

Optimizers = OptimizerLike | Iterable[OptimizerLike] | None

MAX_STEPS = 1_000_000
MAX_COORDINATES = 50_000_000  # in one array, which is then 400 MB
STEPS_PER_READ = 100  # from an accelerator: few waits for it, and a progress bar that still moves
_BLOWN_UP = 1e6  # times the function's size near the start
_LEAST_SIZE = 1e-300  # of a function that is 0 and flat at the start


class Choice(NamedTuple):
    """An optimizer, and those of the caller's hyperparameters that its rule takes."""

    kind: type[RuleOptimizer]
    hyperparameters: dict[str, Any]


def given(**hyperparameters: Any) -> dict[str, Any]:
    """Those that are not None. For the others each optimizer has its own default."""
    return {name: value for name, value in hyperparameters.items() if value is not None}


def chosen(optimizers: Optimizers, hyperparameters: Mapping[str, Any]) -> dict[str, Choice]:
    """The optimizers by their names in lower case; by default all five."""
    listed = [optimizers] if isinstance(optimizers, (str, type)) else optimizers or OPTIMIZERS
    choices = {}
    for kind in map(optimizer_class, listed):
        takes = signature_of(kind.rule).hyperparameters
        own = {name: value for name, value in hyperparameters.items() if name in takes}
        choices[kind.__name__.lower()] = Choice(kind, own)
    used = {name for choice in choices.values() for name in choice.hyperparameters}
    if unused := [name for name in hyperparameters if name not in used]:
        raise InputError(f"none of the chosen optimizers takes {', '.join(unused)}")
    return choices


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
    size = first_value.abs() + first_gradient.norm() + _LEAST_SIZE
    return ~values.abs().le(_BLOWN_UP * size)  # not "greater than", which is false of NaN


def read_back(rows: Iterable[Tensor], batch_size: int) -> Iterator[np.ndarray]:
    """Tensors of one shape, each as an array.

    Every read waits for an accelerator to finish its work, so its rows are read `batch_size` at a time.
    The CPU's come at once, and the next is not computed until it is asked for.
    """
    waiting = []
    for row in rows:
        if row.device.type == "cpu":
            yield row.numpy()
            continue
        waiting.append(row)
        if len(waiting) == batch_size:
            yield from torch.stack(waiting).cpu().numpy()
            waiting.clear()
    if waiting:
        yield from torch.stack(waiting).cpu().numpy()
