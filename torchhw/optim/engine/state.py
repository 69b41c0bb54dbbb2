"""A parameter's optimizer state: making it, and bringing saved state back into shape."""

import math
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchhw.errors import InputError
from torchhw.optim.compiler.graph import BLOCK_BYTES, BLOCK_SIZE, PACKED, STEPS_TAKEN, Level, Node, Program
from torchhw.optim.compiler.shared_options import AVERAGE, REMAINDER, exact_weights
from torchhw.optim.compiler.stand_ins import state_dtype
from torchhw.optim.engine.fewer_bits import store_randomly, unpacked
from torchhw.optim.engine.tensors import (
    as_real,
    gathered,
    is_packed,
    is_plain,
    local_part,
    scattered,
    sharding_of,
)

OptimizerState = MutableMapping[Tensor, dict[str, Any]]
Starts = Callable[[Tensor, Callable[[], Tensor]], Mapping[str, Tensor]]  # see `Recorder.starts_by_key`
_LARGE = 32_768  # the number of elements from which torch uses threads


def conform(state: dict[str, Any], param: Tensor, program: Program, starts: Starts) -> None:
    """Give `state` all that the program needs, in the shape, dtype and device that `param` calls for."""
    # A checkpoint of torch's SGD has no count of steps, but if it has a velocity, it is past its first step.
    own_states = [node for node in program.states if node.name not in (AVERAGE, REMAINDER)]
    has_stepped = bool(own_states) and all(stored_state(state, node.name) is not None for node in own_states)
    for node in program.scalar_states:
        value = state.get(node.name)
        if value is None:
            state[node.name] = as_scalar_state(1 if node is STEPS_TAKEN and has_stepped else node.value)
        elif not (
            isinstance(value, Tensor) and value.dtype == torch.float64 and value.is_cpu and not value.dim()
        ):
            state[node.name] = as_scalar_state(value)
    if missing := [node for node in program.states if stored_state(state, node.name) is None]:
        _start(state, param, missing, program, starts)
    for node in program.states:
        if node.level != Level.ELEMENT:
            state[node.key] = state[node.key].to(param.device, state_dtype(param.dtype).to_real())
        elif node.key not in state or not _has_form(state[node.key], param, node.bits):
            convert_state(state, node, param, program)
    if program.rounds_weights_randomly:
        state.pop(REMAINDER, None)


@torch.no_grad()
def _start(state: dict[str, Any], param: Tensor, nodes: list[Node], program: Program, starts: Starts) -> None:
    def weights() -> Tensor:
        return as_real(gathered(exact_weights(param.detach(), state)).to(state_dtype(param.dtype), copy=True))

    given = starts(param, weights)
    for node in nodes:
        if node.name not in given:
            state[node.key] = _zeros(param, node.bits)
            if node.name == AVERAGE:
                state[AVERAGE].copy_(param)
            continue
        start = given[node.name].to(param.device, state_dtype(param.dtype).to_real(), copy=True)
        if node.level == Level.ELEMENT:
            state[node.name] = scattered(
                torch.view_as_complex(start.contiguous()) if param.is_complex() else start, param
            )
            convert_state(state, node, param, program)
        else:
            state[node.name] = start


def stored_state(state: Mapping[str, Any], name: str) -> Any:
    """The state of this name, in however many bits it is stored, or None."""
    return state.get(name + PACKED, state.get(name))


def as_scalar_state(value: Any) -> Tensor:
    """A state of one number, as a float64: torch's optimizers need a float, and this one counts exactly."""
    return torch.tensor(float(value), dtype=torch.float64, device="cpu")


@torch.no_grad()
def convert_state(state: dict[str, Any], node: Node, param: Tensor, program: Program) -> None:
    """Replace a state by a copy in the form that the program takes for `node`."""
    value = stored_state(state, node.name).detach()
    expected = _packed_shape(param) if is_packed(value) else param.shape
    if value.shape != expected or (node.name + PACKED in state) != is_packed(value):
        raise InputError(
            f"optimizer state {node.name!r} has shape {tuple(value.shape)} and dtype {value.dtype}, "
            f"but its parameter of shape {tuple(param.shape)} needs one of shape {tuple(expected)}"
        )
    copy = _zeros(param, node.bits)
    if node.bits == 8 and is_packed(value):
        copy.copy_(value)
    else:
        value = unpacked(value.to_dense() if value.is_sparse else value.to(param.device), param)
        if node.bits == 32:
            copy.copy_(value)
        else:
            step = int(state.get(STEPS_TAKEN.name, 0))
            store_randomly(
                local_part(copy, param),
                local_part(value, param),
                step,
                program.streams[node],
                node.is_divisor,
            )
    state.pop(node.name if node.bits == 8 else node.name + PACKED, None)
    state[node.key] = copy


@torch.no_grad()
def follow_with_average(params: Iterable[Tensor], state: OptimizerState, decay: float) -> None:
    """Update the averages that no kernel has: those of parameters whose gradient is sparse or missing."""
    for param in params:
        own = state.get(param, {})
        if AVERAGE in own:
            own[AVERAGE].lerp_(exact_weights(param, own).to(own[AVERAGE].dtype), 1 - decay)


def _dtype(param: Tensor, bits: int) -> torch.dtype:
    return {32: state_dtype(param.dtype), 16: torch.bfloat16, 8: torch.uint8}[bits]


def _has_form(value: Tensor, param: Tensor, bits: int) -> bool:
    shape = _packed_shape(param) if bits == 8 else param.shape
    is_right = (value.shape, value.dtype, value.device) == (shape, _dtype(param, bits), param.device)
    return is_right and (bits != 8 or value.is_contiguous())


def _packed_shape(param: Any) -> tuple[int, ...]:
    """The shape of an 8-bit state, which has one row for each block.

    Each rank packs its own shard. So for a sharded parameter, the first dimensions count the ranks.
    """
    largest_shard, ranks = list(param.shape), []
    if sharding := sharding_of(param):
        mesh, dims = sharding
        for dim in dims:
            ranks.append(mesh.size(dim))
            cut = param.placements[dim].dim
            largest_shard[cut] = -(-largest_shard[cut] // ranks[-1])
    return (*ranks, -(-math.prod(largest_shard) // BLOCK_SIZE), BLOCK_BYTES)


def _zeros(param: Tensor, bits: int) -> Tensor:
    dtype = _dtype(param, bits)
    shape = _packed_shape(param) if bits == 8 else param.shape
    if bits == 8 and (sharding := sharding_of(param)):
        from torch.distributed import tensor as distributed

        mesh, dims = sharding
        placements = [
            distributed.Shard(dims.index(x)) if x in dims else distributed.Replicate()
            for x in range(mesh.ndim)
        ]
        return distributed.zeros(*shape, dtype=dtype, device_mesh=mesh, placements=placements).to(
            param.device
        )
    if not (param.is_cpu and is_plain(param)) or param.numel() < _LARGE:
        order = torch.preserve_format if bits == 32 else torch.contiguous_format
        if bits == 8:
            return torch.zeros(shape, dtype=dtype, device=param.device)
        return torch.zeros_like(param, dtype=dtype, memory_format=order)
    # numpy asks for huge pages, which speed up every step. And torch would fill a large tensor on its
    # threads, which hangs in a forked child.
    memory = torch.from_numpy(np.zeros(math.prod(shape) * dtype.itemsize, np.uint8)).untyped_storage()
    strides = torch.empty_like(param).stride() if bits == 32 else torch.empty(shape, device="meta").stride()
    return torch.empty(0, dtype=dtype, device="cpu").set_(memory, 0, shape, strides)
