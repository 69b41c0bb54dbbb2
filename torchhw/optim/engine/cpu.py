"""The CPU back end: one compiled pass over all the tensors of a bucket, on torch's own threads.

numba's thread pool is never started. It would bring a second set of threads that fights torch's for the
cores, and on some systems aborts when two Python threads enter it.
"""

from collections.abc import Mapping, Sequence
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchhw.optim.compiler.graph import BLOCK_SIZE, Program
from torchhw.optim.engine.address_table import (
    GRADIENT_ADDRESS,
    SIZE,
    START,
    WORD_BYTES,
    AddressTable,
    RecordLayout,
)
from torchhw.optim.engine.cpu_source import advance_kernel, compile_update
from torchhw.optim.engine.tensors import Precision
from torchhw.runtime.intrinsics import ACCESS, CACHE_LINE, prefetch
from torchhw.runtime.jit import range_kernel
from torchhw.runtime.threads import thread_count
from torchhw.runtime.torch_private import parallel_for

# The fewest elements that are worth a thread. For fewer, waking it costs more than it saves.
GRAIN = 131_072
_CHUNK = 32_768  # gradients in one partial sum
# The norm reads only one array, and the processor does not fetch that fast enough by itself. So it is read in
# pieces, and each piece asks for the memory two pages ahead. That saves a quarter of the time.
_PIECE, _BYTES_AHEAD = 256, 8192
_load_word = ACCESS["int64"].load
_store_sum = ACCESS["float64"].store


class CpuStep:
    """Steps dense CPU parameters of one dtype, whose gradients and states share their layout."""

    def __init__(self, program: Program, params: Sequence[Tensor], precision: Precision) -> None:
        self.program, self.precision = program, precision
        self.unit = _unit_of(program)
        self.table = AddressTable(program, params, alignment=self.unit)
        self.table_address = self.table.records.ctypes.data
        self.advance = advance_kernel(program)

    @cached_property
    def kernel(self) -> Any:
        return _update_kernel(self.program, self.precision)

    def locate(self, tensors: list[Tensor]) -> bool:
        return self.table.locate(tensors) and self.table.params_moved

    def step(self, tensors: list[Tensor], settings: Mapping[str, Any]) -> None:
        self.advance(self.table.records, self.program.read_numbers(settings))
        run_over_range(self.kernel, self.table.end // self.unit, GRAIN // self.unit, self.table_address)

    def squared_norm(self, tensors: list[Tensor]) -> Tensor:
        """The sum of the squared gradients.

        It is added up in chunks of a fixed size, so that the number of threads does not change the rounding.
        """
        sums = np.empty(-(-self.table.end // _CHUNK))
        job = np.array([self.table_address, self.table.records.strides[0], self.table.end, sums.ctypes.data])
        run_over_range(_squares_kernel(self.precision.gradient), len(sums), GRAIN // _CHUNK, job.ctypes.data)
        return torch.tensor(sums.sum(), dtype=torch.float64, device="cpu")


def _unit_of(program: Program) -> int:
    """How many elements must stay together when the work is divided among threads."""
    return BLOCK_SIZE if program.packed else 1


def run_over_range(compiled: Any, size: int, grain: int, address: int) -> None:
    """Call a `range_kernel` on parts of `range(size)`, with at least `grain` items to a thread."""
    if size >= 2 * grain and thread_count() > 1 and (in_parallel := parallel_for()):
        in_parallel(0, size, grain, compiled.address, address)
    elif size:
        compiled.ctypes(0, size, address)


@cache
def _update_kernel(program: Program, precision: Precision) -> Any:
    update, digest = compile_update(program, precision)
    record_bytes = RecordLayout.of(program).words * WORD_BYTES
    unit = _unit_of(program)

    def update_range(start: int, stop: int, record: int) -> None:
        """Think of the tensors as laid end to end, and update the part from `start` to `stop`."""
        start, stop = start * unit, stop * unit
        while _load_word(record, START) < stop:
            first = _load_word(record, START)
            update(record, max(0, start - first), min(_load_word(record, SIZE), stop - first))
            record += record_bytes

    return range_kernel(update_range, key=f"{digest}_{record_bytes}")


@cache
def _squares_kernel(dtype: str) -> Any:
    load, item_bytes = ACCESS[dtype].load, getattr(torch, dtype).itemsize

    def sum_squares(first_chunk: int, last_chunk: int, job: int) -> None:
        """The sum of the squared gradients in each chunk."""
        record, record_bytes = _load_word(job, 0), _load_word(job, 1)
        end, sums = _load_word(job, 2), _load_word(job, 3)
        for chunk in range(first_chunk, last_chunk):
            start, stop, total = chunk * _CHUNK, min(end, (chunk + 1) * _CHUNK), 0.0
            while True:
                first, size = _load_word(record, START), _load_word(record, SIZE)
                gradient = _load_word(record, GRADIENT_ADDRESS)
                last = min(size, stop - first)
                for piece in range(max(0, start - first), last, _PIECE):
                    for line in range(0, _PIECE * item_bytes, CACHE_LINE):
                        prefetch(gradient + piece * item_bytes + _BYTES_AHEAD + line)
                    for i in range(piece, min(last, piece + _PIECE)):
                        total += np.float64(load(gradient, i)) ** 2
                if _load_word(record + record_bytes, START) >= stop:
                    break
                record += record_bytes
            _store_sum(sums, chunk, total)

    return range_kernel(sum_squares, key=dtype, summing=True)
