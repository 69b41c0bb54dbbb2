"""A parameter's optimizer state: making it, and bringing saved state back into shape."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchhw.errors import InputError
from torchhw.optim.engine.batches import in_plain_memory

STEP = "step"
_LARGE = 32_768  # elements: from here on torch uses threads

# Options of torch's optimizers that change the rule, and those that only choose how torch runs it.
_OTHER_RULES = (
    "amsgrad",
    "nesterov",
    "dampening",
    "momentum",
    "centered",
    "lr_decay",
    "betas",
    "gamma",
    "eps",
)
_TORCH_ONLY = ("foreach", "fused", "capturable", "differentiable", "decoupled_weight_decay", *_OTHER_RULES)


def state_dtype(param: Tensor) -> torch.dtype:
    """At least float32: in half precision a sum of squares stalls or underflows."""
    return torch.promote_types(param.dtype, torch.float32)


def conform(state: dict[str, Any], param: Tensor, keys: Sequence[str], copy: bool = False) -> None:
    """Give `state` every key, each in the shape, dtype, device and layout that `param` calls for."""
    for key in keys:
        value = state.get(key)
        if key == STEP:
            is_counter = isinstance(value, Tensor) and value.dtype == torch.int64 and value.is_cpu
            if copy or not is_counter or state[key].dim():
                state[key] = torch.tensor(0 if value is None else int(value), device="cpu")
        elif value is None:
            state[key] = _zeros(param)
        elif value.shape != param.shape:
            raise InputError(
                f"optimizer state {key!r} has shape {tuple(value.shape)}, "
                f"but its parameter has shape {tuple(param.shape)}"
            )
        elif copy or value.dtype != state_dtype(param) or value.device != param.device:
            dense = value.to_dense() if value.is_sparse else value
            state[key] = torch.empty_like(param, dtype=state_dtype(param)).copy_(dense.detach())


def _zeros(param: Tensor) -> Tensor:
    dtype = state_dtype(param)
    if not in_plain_memory(param) or param.numel() < _LARGE:
        return torch.zeros_like(param, dtype=dtype)
    # numpy asks for huge pages, which speed up every step. And torch would fill a large tensor on its
    # threads, which hangs in a forked child.
    memory = torch.from_numpy(np.zeros(param.numel() * dtype.itemsize, np.uint8)).untyped_storage()
    return torch.empty(0, dtype=dtype, device="cpu").set_(
        memory, 0, param.shape, torch.empty_like(param).stride()
    )


def adopt_group(saved: Mapping[str, Any], hyperparameters: Sequence[str], rule_name: str) -> dict[str, Any]:
    """A saved parameter group without torch's own options, if it describes the same rule."""
    if missing := [name for name in hyperparameters if name not in saved]:
        raise InputError(f"the checkpoint is not {rule_name}'s: it has no {', '.join(missing)}")
    foreign = [name for name in _OTHER_RULES if saved.get(name) and name not in hyperparameters]
    if saved.get("decoupled_weight_decay") and saved.get("weight_decay"):
        foreign += [] if "weight_decay" in hyperparameters else ["decoupled_weight_decay"]
    if foreign:
        raise InputError(f"the checkpoint uses {', '.join(foreign)}, which {rule_name} does not have")
    return {
        name: value for name, value in saved.items() if name in hyperparameters or name not in _TORCH_ONLY
    }
