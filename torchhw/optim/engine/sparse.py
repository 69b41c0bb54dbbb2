"""Stepping a parameter whose gradient is sparse, without making that gradient dense.

The rows that the gradient has are copied out, stepped as a small dense parameter, and written back. Unless
they may rest, the other rows get the rule with a gradient of zero, which reads no gradient at all.
"""

import math
from collections.abc import Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor

from torchhw.errors import describe, warn_of_fallback
from torchhw.optim.compiler.graph import BLOCK_SIZE, ZERO, G, Program
from torchhw.optim.compiler.stand_ins import state_dtype
from torchhw.optim.engine.backends import COMPILED_LOOP, choose_route
from torchhw.optim.engine.buckets import EagerBucket, StagedBucket
from torchhw.optim.engine.tensors import Precision, as_real, is_packed, is_plain, widest_float
from torchhw.runtime.torch_private import layout_check, sparse_indices, sparse_values


def sparse_bucket(
    program: Program, tensors: list[Tensor], rests: bool, lazy: bool, backend: str, lr: Any
) -> "SparseBucket | SparseBlocksBucket":
    """The bucket for one parameter. `rests` says that a gradient of zero would change nothing."""
    others_rest = rests or lazy
    in_place = _compiled_rows(program, tensors) if others_rest and backend == "auto" else None
    if program.streams and not in_place:
        return SparseBlocksBucket(program, tensors, others_rest, lazy, backend, lr)
    return SparseBucket(program, tensors, others_rest, in_place, backend, lr)


class SparseBucket:
    """One parameter with a sparse gradient. With `others_rest`, only the gradient's rows are visited."""

    def __init__(
        self, program: Program, tensors: list[Tensor], others_rest: bool, in_place: Any, backend: str, lr: Any
    ) -> None:
        self.program, self.in_place, self.backend, self.lr = program, in_place, backend, lr
        param, _, *kept = tensors
        self._dense_fit = layout_check([param, *kept])
        self.all_rows = None
        if not others_rest:
            self.all_rows = StagedBucket(_at_zero_gradient(program), [param, param, *kept], 1, backend, lr)

    def fits(self, param: Tensor, gradient: Tensor, *kept: Tensor) -> bool:
        return (
            gradient.layout != torch.strided
            and gradient.shape == param.shape
            and self._dense_fit(param, *kept)
        )

    def locate(self, tensors: list[Tensor]) -> bool:
        return False  # no other parameter in this bucket could share its memory

    @torch.no_grad()
    def squared_norm(self, tensors: list[Tensor]) -> Tensor:
        return _squared_norm(tensors[1], tensors[0])

    def step(self, tensors: list[Tensor], settings: Mapping[str, Any]) -> None:
        param, gradient, *kept = tensors
        rows, values = _rows_and_values(gradient, param)
        if self.in_place:
            self.in_place.step([param, values, *kept], rows, settings)
            return
        with torch.no_grad():
            self._step_copies(param, kept, rows, values, settings)

    def _step_copies(
        self, param: Tensor, kept: list[Tensor], rows: Tensor, values: Tensor, settings: Mapping[str, Any]
    ) -> None:
        # A row that comes twice is stepped twice with the same sum, and written twice with the same result.
        # Dropping repeats would wait for the device, to learn how many rows are left.
        sums, firsts = _summed(rows, values)
        sparse_shape = param.shape[: param.dim() - values.dim() + 1]
        where = _unravelled(rows, sparse_shape)
        states, scalar_states = kept[: len(self.program.states)], kept[len(self.program.states) :]
        # A gradient without sparse dimensions counts as a single row.
        wholes = [whole if sparse_shape else whole[None] for whole in (param, *states)]
        x, *own_states = copies = [whole[where] for whole in wholes]
        # Both passes below would advance the count of steps, so the first gets a copy of it.
        own_scalar_states = [each.clone() for each in scalar_states] if self.all_rows else scalar_states
        small = [x, sums.index_select(0, firsts), *own_states, *own_scalar_states]
        StagedBucket(self.program, small, 1, self.backend, self.lr).step(small, settings)
        if self.all_rows:
            self.all_rows.step([param, param, *kept], settings)
        for whole, copy in zip(wholes, copies):
            whole[where] = copy


class SparseBlocksBucket(EagerBucket):
    """One parameter with stochastic rounding, whose blocks of 8-bit codes take no notice of rows.

    If the other elements rest, the blocks that the gradient touches are copied out and stepped. Otherwise
    every block has to be rewritten anyway, and the gradient is made dense for that.
    """

    def __init__(
        self, program: Program, tensors: list[Tensor], others_rest: bool, lazy: bool, backend: str, lr: Any
    ) -> None:
        super().__init__(program, tensors, lazy)
        self.by_blocks = others_rest and all(x.is_contiguous() for x in (tensors[0], *tensors[2:]))
        self.dense = None if lazy else StagedBucket(program, [tensors[0], *tensors[2:]], 1, backend, lr)

    @torch.no_grad()
    def squared_norm(self, tensors: list[Tensor]) -> Tensor:
        return _squared_norm(tensors[1], tensors[0])

    @torch.no_grad()
    def step(self, tensors: list[Tensor], settings: Mapping[str, Any]) -> None:
        param, gradient, *kept = tensors
        if self.by_blocks:
            self._step_blocks(param, gradient, kept, settings)
        elif self.dense:
            self.dense.step([param, gradient.to(state_dtype(param.dtype)).to_dense(), *kept], settings)
        else:
            super().step(tensors, settings)

    def _step_blocks(
        self, param: Tensor, gradient: Tensor, kept: list[Tensor], settings: Mapping[str, Any]
    ) -> None:
        rows, values = _rows_and_values(gradient, param)
        width = math.prod(values.shape[1:])
        entries = (rows[:, None] * width + torch.arange(width, device=rows.device)).flatten()
        blocks, entry_blocks = (entries // BLOCK_SIZE).unique(return_inverse=True)
        places = (blocks[:, None] * BLOCK_SIZE + torch.arange(BLOCK_SIZE, device=rows.device)).flatten()
        places = places[places < param.numel()]  # only the last block can be short
        among_places = (entry_blocks * BLOCK_SIZE + entries % BLOCK_SIZE)[None]
        own_gradient = torch.sparse_coo_tensor(
            among_places, values.flatten(), places.shape, check_invariants=False
        )

        count = len(self.program.states)
        parts = [(x, blocks) if is_packed(x) else (x.view(-1), places) for x in (param, *kept[:count])]
        x, *states = copies = [whole[index] for whole, index in parts]
        self.step_one([x, own_gradient, *states, *kept[count:]], settings, places)
        for (whole, index), copy in zip(parts, copies):
            whole[index] = copy


def _squared_norm(gradient: Tensor, param: Tensor) -> Tensor:
    sums, _ = _summed(*_rows_and_values(gradient, param))
    return as_real(sums).to(widest_float(sums.device)).square().sum()


def _compiled_rows(program: Program, tensors: list[Tensor]) -> Any:
    """The CPU's kernel for rows, which calls the dense step's loop, if both can be compiled."""
    param, _, *kept = tensors
    in_row_order = all(x.is_cpu and is_plain(x) and x.is_contiguous() for x in (param, *kept))
    if not in_row_order or param.is_complex() or program.packed:
        return None
    if (
        choose_route(program, Precision.of(param, param), param.device, True, "auto", 0).backend
        != COMPILED_LOOP
    ):
        return None
    try:
        from torchhw.optim.engine.cpu_sparse import CpuRows

        return CpuRows(program, param)
    except Exception as error:
        warn_of_fallback(f"sparse steps copy their rows, which is slower ({describe(error)})")
        return None


@cache
def _at_zero_gradient(program: Program) -> Program:
    return program.substituted({G: ZERO})


def _rows_and_values(gradient: Tensor, param: Tensor) -> tuple[Tensor, Tensor]:
    """The row number and the values of each entry.

    Where several dimensions are sparse, rows are numbered as if those dimensions were flattened into one.
    """
    gradient = gradient if gradient.is_sparse else gradient.to_sparse_coo()
    indices, values = sparse_indices(gradient), sparse_values(gradient)
    rows = indices[0] if len(indices) else indices.new_zeros(len(values))
    for size, index in zip(param.shape[1:], indices[1:] if len(indices) > 1 else ()):
        rows = rows * size + index
    return rows.contiguous(), values.to(state_dtype(param.dtype)).contiguous()


def _unravelled(rows: Tensor, shape: torch.Size) -> tuple[Tensor, ...]:
    if len(shape) <= 1:
        return (rows,)
    return tuple(rows // math.prod(shape[dim + 1 :]) % size for dim, size in enumerate(shape))


def _summed(rows: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Add up the entries that belong to one row, without asking the device how many rows there are.

    Returns a tensor like `values` that has each row's sum in one place and zeros elsewhere, and for each
    entry the place of its row's sum.
    """
    firsts = torch.searchsorted(rows.sort().values, rows)
    return torch.zeros_like(values).index_add_(0, firsts, values), firsts
