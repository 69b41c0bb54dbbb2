"""Sorting a group's tensors into batches for the back ends, and knowing when to sort them again.

Tensors travel as one flat list: all the parameters, then their gradients, then each state in turn, and
last the step counters if the rule has them.
"""

from collections import defaultdict
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards

from torchhw.optim.engine.recording import Program
from torchhw.optim.engine.tensor_step import TensorBatch

if TYPE_CHECKING:
    from torchhw.optim.engine.cpu_step import FusedBatch


class Plan:
    """Batches by device and dtype. They hold for as long as `fits(*tensors)`."""

    def __init__(self, tensors: list[Tensor], count: int, backend: str) -> None:
        self.size = len(tensors)
        # torch.compile's own check of type, device, dtype, shape and strides: one call into C++.
        self.fits = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
        columns_by_kind = defaultdict(list)
        for column, param in enumerate(tensors[:count]):
            same_dtype = param.dtype == tensors[count + column].dtype
            fused = backend == "auto" and same_dtype and all(map(in_plain_memory, tensors[column::count]))
            columns_by_kind[param.device, param.dtype, fused].append(column)
        self.batches: list[tuple[FusedBatch | TensorBatch, list[int] | None]] = []
        for (_, _, fused), columns in columns_by_kind.items():
            members = [start + column for start in range(0, len(tensors), count) for column in columns]
            batch = _batch([tensors[column] for column in columns], fused)
            self.batches.append((batch, None if len(columns) == count else members))

    def step(self, program: Program, tensors: list[Tensor], numbers: list[Any]) -> None:
        for batch, members in self.batches:
            batch.step(program, tensors if members is None else [tensors[i] for i in members], numbers)


def _batch(params: list[Tensor], fused: bool) -> "FusedBatch | TensorBatch":
    if not fused:
        return TensorBatch(params)
    from torchhw.optim.engine.cpu_step import FusedBatch  # numba is slow to import

    return FusedBatch(params)


def in_plain_memory(tensor: Tensor) -> bool:
    return tensor.is_cpu and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__


@torch.no_grad()
def stage(tensors: list[Tensor], count: int, rows: int) -> tuple[list[Tensor], list[tuple[Tensor, Tensor]]]:
    """Give each parameter's first `rows` tensors one dense, local layout, copying only those that differ.

    Returns them, and the (original, copy) pairs to write back after the step.
    """
    staged, copies = list(tensors), []
    for column, param in enumerate(tensors[:count]):
        local = _local(param, param)
        dense = _is_dense(local)
        for row in range(rows):
            original = _local(tensors[row * count + column], param)
            tensor = original.to_dense() if original.layout != torch.strided else original
            if tensor.shape != local.shape:
                raise RuntimeError(
                    f"a parameter of shape {tuple(local.shape)} has a gradient of shape {tuple(tensor.shape)}"
                )
            aligned = tensor.stride() == local.stride() or (tensor.is_contiguous() and local.is_contiguous())
            if not (dense and aligned) or tensor.is_conj() or tensor.is_neg():
                tensor = torch.empty_like(local, dtype=tensor.dtype).copy_(tensor)
                if row != 1:
                    copies.append((original, tensor))
            staged[row * count + column] = tensor
    return staged, copies


def _local(tensor: Any, param: Any) -> Tensor:
    """The shard of a DTensor that matches this rank's shard of `param`."""
    if hasattr(tensor, "placements"):
        if tensor.placements != param.placements:
            tensor = tensor.redistribute(placements=param.placements)
        tensor = tensor.to_local()
    return tensor  # type: ignore[no-any-return]


def _is_dense(tensor: Tensor) -> bool:
    """Whether the elements fill one block of memory, in any order of the dimensions."""
    if tensor.is_contiguous():
        return True
    return tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True)).is_contiguous()
