"""The forms in which a parameter's tensors come, and bringing them into the one that the kernels take.

A kernel takes local tensors that fill one block of memory each, all in the parameter's order of elements.
Nearly always the tensors are so already. Otherwise they are *staged*: a sharded one gives its local part,
and any other is copied.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchhw.optim.compiler.graph import BLOCK_BYTES, BLOCK_SIZE, G, Node, X
from torchhw.optim.compiler.stand_ins import state_dtype
from torchhw.runtime.torch_private import is_lazily_zero

WHOLE = slice(None)


class Precision(NamedTuple):
    """The dtypes in which a step reads and computes, as names such as "bfloat16"."""

    parameter: str
    gradient: str
    working: str  # of the states and of the arithmetic

    @classmethod
    def of(cls, param: Tensor, gradient: Tensor) -> "Precision":
        dtypes: Sequence[torch.dtype] = (param.dtype, gradient.dtype, state_dtype(param.dtype))
        return cls(*(str(dtype.to_real()).removeprefix("torch.") for dtype in dtypes))

    def stored(self, tensor: Node) -> str:
        """The dtype in which a kernel's loop finds a tensor. An 8-bit state is unpacked to float32 first."""
        if tensor.bits < 32:
            return "bfloat16" if tensor.bits == 16 else "float32"
        return self.parameter if tensor is X else self.gradient if tensor is G else self.working


def is_plain(tensor: Tensor) -> bool:
    """Whether a kernel can read the tensor's memory. A subclass such as DTensor keeps its data elsewhere."""
    return type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__


def as_real(tensor: Tensor) -> Tensor:
    """A view in which a complex number is two real ones, as a rule sees it."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def widest_float(device: torch.device) -> torch.dtype:
    """The dtype for sums of squares, which can overflow float32. Apple's GPUs have no float64."""
    return torch.float32 if device.type == "mps" else torch.float64


def staged(tensors: list[Tensor], row_major: bool) -> list[tuple[Tensor, Tensor]]:
    """For a parameter, its gradient and its states: each one's local part, and that or a copy to step.

    Stochastic rounding needs them `row_major`, so that an element's place does not depend on the layout.
    """
    with torch.no_grad():
        parts = [local_part(tensor, tensors[0]) for tensor in tensors]
        param, order = parts[0], torch.contiguous_format if row_major else torch.preserve_format
        return [
            (x, x)
            if _is_ready(x, param, row_major)
            else (x, torch.empty_like(param, dtype=x.dtype, memory_format=order).copy_(x))
            for x in parts
        ]


def needs_staging(tensors: list[Tensor], row_major: bool) -> bool:
    return any(is_sharded(tensor) or not _is_ready(tensor, tensors[0], row_major) for tensor in tensors)


def is_packed(tensor: Tensor) -> bool:
    """Whether it is a state in blocks of 8-bit codes. Its shape is not its parameter's."""
    return tensor.dtype == torch.uint8


def as_shard_of(param: Any, part: Tensor) -> Tensor:
    """Wrap this rank's part of a tensor so that it is sharded as `param` is."""
    if not is_sharded(param):
        return part
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(
        part, param.device_mesh, param.placements, shape=param.shape, stride=param.stride()
    )


def is_sharded(tensor: Tensor) -> bool:
    """Whether it is a DTensor, without importing that class, which is slow."""
    return hasattr(tensor, "placements")


def sharding_of(param: Any) -> tuple[Any, tuple[int, ...]] | None:
    """A DTensor's mesh, and those of the mesh's dimensions along which the ranks hold different parts."""
    if not is_sharded(param):
        return None
    dims = tuple(dim for dim, placement in enumerate(param.placements) if not placement.is_replicate())
    return param.device_mesh, dims


def scattered(whole: Tensor, param: Any) -> Tensor:
    """Shard a tensor as `param` is. Every rank has the whole tensor already, so nothing is sent."""
    if not is_sharded(param):
        return whole
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole.contiguous(), param.device_mesh, param.placements, src_data_rank=None)


def gathered(tensor: Any) -> Tensor:
    """Gather a sharded tensor, for which every rank must call this. Any other is returned as it is."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor  # type: ignore[no-any-return]


def local_part(tensor: Any, param: Any) -> Tensor:
    """The shard of a DTensor that matches this rank's shard of `param`."""
    if is_sharded(tensor):
        if tensor.placements != param.placements and not is_packed(tensor):
            tensor = tensor.redistribute(placements=param.placements)
        tensor = tensor.to_local()
    return tensor  # type: ignore[no-any-return]


def _is_ready(tensor: Tensor, param: Tensor, row_major: bool) -> bool:
    if is_packed(tensor):
        return True
    if tensor.shape != param.shape:
        raise RuntimeError(
            f"a shard of shape {tuple(param.shape)} has a partner of shape {tuple(tensor.shape)}"
        )
    if tensor.is_conj() or tensor.is_neg() or is_lazily_zero(tensor):
        return False
    if row_major or param.is_contiguous():
        return tensor.is_contiguous()
    by_stride = sorted(range(param.dim()), key=param.stride, reverse=True)
    return param.permute(by_stride).is_contiguous() and tensor.stride() == param.stride()


def part_size(device: torch.device) -> int:
    """The most elements that tensor operations take at a time, which bounds their temporaries.

    On the CPU those then stay in the cache. On a GPU each operation must last longer than its launch.
    """
    return 2**18 if device.type == "cpu" else 2**23


def parts_of(param: Tensor) -> list[slice]:
    """Ranges of its first dimension with about `part_size` elements each. They divide no 8-bit block."""
    if param.numel() <= part_size(param.device) or not is_plain(param):
        return [WHOLE]
    width = param.numel() // len(param)
    unit = BLOCK_SIZE // math.gcd(BLOCK_SIZE, width)
    height = unit * max(1, part_size(param.device) // (unit * width))
    return [slice(first, first + height) for first in range(0, len(param), height)]


def first_place(rows: slice, param: Tensor) -> int:
    """How many of the parameter's elements come before one of its parts."""
    return 0 if rows is WHOLE else rows.start * (param.numel() // len(param))


def cut(value: Any, rows: slice, param: Tensor) -> Any:
    """A view of what belongs to these rows of the parameter. A value that all rows share stays whole."""
    if rows is WHOLE or not isinstance(value, Tensor):
        return value
    if is_packed(value):
        first = first_place(rows, param) // BLOCK_SIZE
        return value.view(-1, BLOCK_BYTES)[first : first - (-param[rows].numel() // BLOCK_SIZE)]
    return value[rows] if value.shape[:1] == param.shape[:1] else value
