"""The 2-norm of all of a step's gradients, over every group, device and rank."""

import inspect
import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from torchhw.errors import InputError
from torchhw.optim.engine.plan import AnyBatch, sharding_of
from torchhw.runtime.torch_private import is_flat_shard


def gradient_norm(work: Iterable[tuple[AnyBatch, list[Tensor]]]) -> Tensor:
    """It stays on the device, if there is one, so nothing waits for it."""
    by_sharding: dict[Any, list[Tensor]] = {}
    for batch, tensors in work:
        by_sharding.setdefault(sharding_of(tensors[0]), []).append(batch.squared_norm(tensors))
    totals = []
    for sharding, parts in by_sharding.items():
        totals.append(_sum(parts))
        if sharding:
            mesh, dims = sharding
            for dim in dims:
                torch.distributed.all_reduce(totals[-1], group=mesh.get_group(dim))
    return _sum(totals).sqrt()


def _sum(parts: list[Tensor]) -> Tensor:
    total, *rest = sorted(parts, key=lambda part: part.is_cpu)
    for part in rest:
        total = total + (part if part.is_cpu else part.to(total.device))
    return total


def require_whole_gradient(params: Iterable[Tensor]) -> None:
    """Refuse to clip where a wrapper shows this optimizer only a part of the gradient, without saying so."""
    if any(map(is_flat_shard, params)):
        raise InputError(
            "max_grad_norm cannot see the other ranks' shards; use FSDP2 or model.clip_grad_norm_"
        )
    if _called_by_zero_redundancy():
        raise InputError(
            "under ZeroRedundancyOptimizer, max_grad_norm would see only one rank's parameters; "
            "call torch.nn.utils.clip_grad_norm_ before the step"
        )


def _called_by_zero_redundancy() -> bool:
    wrapper = getattr(sys.modules.get("torch.distributed.optim"), "ZeroRedundancyOptimizer", None)
    frame = inspect.currentframe() if wrapper else None
    while frame and wrapper:
        if isinstance(frame.f_locals.get("self"), wrapper):
            return True
        frame = frame.f_back
    return False
