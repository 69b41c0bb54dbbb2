"""The GPU back end: one launch of a Triton kernel steps all the tensors of a bucket, and nothing waits.

On CPU tensors the same kernel runs under Triton's interpreter, slowly, for testing.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchhw.optim.compiler.graph import Program
from torchhw.optim.engine.address_table import START, AddressTable
from torchhw.optim.engine.cpu_source import advance_kernel
from torchhw.optim.engine.gpu_functions import FUNCTIONS
from torchhw.optim.engine.gpu_source import TILE, WARPS, KernelSource, squares_source, step_source
from torchhw.optim.engine.tensors import Precision
from torchhw.runtime import triton_private
from torchhw.runtime.torch_private import current_stream
from torchhw.runtime.triton_private import Launch

Writer = Callable[[Program, Precision], KernelSource]
_MOST_INLINE_BYTES = 64_000  # CUDA puts a copy of up to 64 KB into the stream itself, which is quickest


class GpuStep:
    """Steps dense parameters of one device and dtype, whose gradients and states share their layout."""

    def __init__(self, program: Program, params: Sequence[Tensor], precision: Precision) -> None:
        self.program, self.precision, self.device = program, precision, params[0].device
        self.gpu = self.device.index  # None under the interpreter
        self.advance = advance_kernel(program)
        self.table_is_stale = False  # whether the device's copy of the table has old addresses
        self.working: torch.dtype = getattr(torch, precision.working)
        self.table = AddressTable(program, params, alignment=TILE)
        self.first_factors = self.table.records[0, self.table.layout.first_factor :]
        self.tiles = self.table.end // TILE
        self.launch_step = self._launcher(step_source)
        self.host_table = torch.from_numpy(self.table.records)
        self.stream: int | None = None  # the stream on which the table was copied to the device

    @cached_property
    def launch_squares(self) -> Launch:
        return self._launcher(squares_source)

    def locate(self, tensors: list[Tensor]) -> bool:
        moved = self.table.locate(tensors)
        self.table_is_stale |= moved
        return moved and self.table.params_moved

    def step(self, tensors: list[Tensor], settings: Mapping[str, Any]) -> None:
        factors_differ = not self.advance(self.table.records, self.program.read_numbers(settings))
        arguments = [int(factors_differ), *self.first_factors.tolist()]
        for node in self.program.device_numbers:
            arguments.append(settings[node.name].to(self.device, self.working))
        self._launch(self.launch_step, arguments, send_table=self.table_is_stale or factors_differ)

    def squared_norm(self, tensors: list[Tensor]) -> Tensor:
        sums = torch.empty(self.tiles, dtype=torch.float64, device=self.device)
        self._launch(self.launch_squares, [sums], send_table=self.table_is_stale)
        return sums.sum()

    def _launcher(self, write: Writer) -> Launch:
        with nullcontext() if self.gpu is None else torch.cuda.device(self.gpu):
            return triton_private.launcher(
                _kernel(write, self.program, self.precision, self.device), self.tiles
            )

    def _launch(self, launch: Launch, arguments: list[Any], send_table: bool) -> None:
        if self.gpu is not None and self.gpu != torch.accelerator.current_device_index():
            with torch.cuda.device(self.gpu):
                return self._launch(launch, arguments, send_table)
        stream = 0 if self.gpu is None else current_stream(self.gpu)
        if stream != self.stream:
            self._move_to(stream)
        elif send_table:
            _send(self.host_table, self.device_table)
        self.table_is_stale = False
        if self.tiles:
            launch(stream, *self.table_arguments, *arguments)

    def _move_to(self, stream: int) -> None:
        """Copy the table to the device for a new stream.

        The old copy cannot be shared, because torch reuses freed memory without waiting for other streams.
        """
        tiles_by_param = np.diff(self.table.records[:, START]) // TILE
        owners = torch.from_numpy(np.arange(len(tiles_by_param), dtype=np.int32).repeat(tiles_by_param))
        self.device_table, self.device_owners = copies = [
            _send(tensor, torch.empty_like(tensor, device=self.device))
            for tensor in (self.host_table, owners)
        ]
        # Given a tensor, Triton would ask the driver about it in every launch. So it gets bare addresses,
        # and the attributes above keep their memory alive.
        self.table_arguments = copies if self.gpu is None else [tensor.data_ptr() for tensor in copies]
        self.stream = stream


def _send(source: Tensor, target: Tensor) -> Tensor:
    """Queue a copy on the current stream, without waiting. `source` may change as soon as this returns."""
    if target.is_cuda and source.nbytes > _MOST_INLINE_BYTES:
        # This makes a new buffer, and torch does not reuse it until the stream has read it.
        source = source.pin_memory()
    return target.copy_(source, non_blocking=True)


@cache
def _kernel(write: Writer, program: Program, precision: Precision, device: torch.device) -> Any:
    source = write(program, precision)
    if device.type == "cpu":
        return triton_private.interpreted(source.text, FUNCTIONS)
    if (target := triton_private.gpu_target()) is None:
        raise RuntimeError("TRITON_INTERPRET has turned the compiler off")
    return compile_kernel(source, target)


def compile_kernel(source: KernelSource, target: Any) -> Any:
    """Triton keeps the result in its own disk cache. Compiling needs no GPU."""
    return triton_private.compiled(source.text, FUNCTIONS, dict(source.arguments), target, WARPS)
