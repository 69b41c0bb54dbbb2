"""The CPU back end: one compiled, threaded pass over all the tensors of a batch."""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import pairwise
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from torchhw.optim.engine.numba_source import compile_update
from torchhw.optim.engine.recording import Program
from torchhw.runtime.intrinsics import ACCESS
from torchhw.runtime.jit import helper, kernel
from torchhw.runtime.threads import thread_count

_THREADED_ELEMENTS = 65_536  # below this, waking threads costs more than it saves
_load_count, _store_count = ACCESS["int64"]
_address = Tensor.data_ptr


class FusedBatch:
    """Steps dense CPU parameters of one dtype, whose gradients and states share their layout."""

    def __init__(self, params: Sequence[Tensor]) -> None:
        self.stored = str(params[0].dtype.to_real()).removeprefix("torch.")
        sizes = [param.numel() * (2 if param.is_complex() else 1) for param in params]
        self.bounds = np.cumsum([0, *sizes])
        # Two threads would lose updates to memory that two parameters share.
        self.threaded = sum(sizes) >= _THREADED_ELEMENTS and not _overlap(params)

    def step(self, program: Program, tensors: list[Tensor], numbers: list[Any]) -> None:
        # Read afresh each step: gradients move, and any tensor's `.data` may have been replaced.
        addresses = np.fromiter(map(_address, tensors), np.int64, len(tensors))
        serial, threaded = _kernels(program, self.stored)
        values = tuple(map(float, numbers))
        if self.threaded and (threads := thread_count()) > 1:
            done = _on_threads(threads, threaded, addresses, self.bounds, values)
        else:
            done = serial(addresses, self.bounds, values)
        if not done:
            raise RuntimeError("a parameter, gradient or state has no storage: it was freed")
        torch.autograd.graph.increment_version(tensors[: len(self.bounds) - 1])


def _overlap(params: Sequence[Tensor]) -> bool:
    spans = sorted((param.data_ptr(), param.data_ptr() + param.nbytes) for param in params)
    return any(start < end for (_, end), (start, _) in pairwise(spans))


def _on_threads(threads: int, threaded: Callable[..., bool], *arguments: Any) -> bool:
    """numba shares torch's OpenMP threads. A team of another size would end some, and start them again."""
    own_setting = numba.get_num_threads()
    if torch.get_num_threads() != threads:  # the first call starts numba's pool, which overwrites this
        torch.set_num_threads(threads)
    threads = min(threads, numba.config.NUMBA_NUM_THREADS)
    if threads == own_setting:
        return threaded(*arguments, threads)
    numba.set_num_threads(threads)
    try:
        return threaded(*arguments, threads)
    finally:
        numba.set_num_threads(own_setting)


@cache
def _kernels(program: Program, stored: str) -> tuple[Callable[..., bool], Callable[..., bool]]:
    update, digest = compile_update(program, stored)
    counts_steps = program.k is not None
    rows = len(program.tensors) + counts_steps

    def begin(table: np.ndarray, bounds: np.ndarray) -> bool:
        for column in range(table.shape[1]):
            for row in range(rows):
                if table[row, column] == 0 and bounds[column + 1] > bounds[column]:
                    return False
        if counts_steps:
            for column in range(table.shape[1]):
                counter = table[rows - 1, column]
                _store_count(counter, 0, _load_count(counter, 0) + 1)
        return True

    def update_range(table: np.ndarray, bounds: np.ndarray, numbers: Any, start: int, stop: int) -> None:
        """Update elements `start:stop` of the tensors laid end to end."""
        for column in range(table.shape[1]):
            first, last = bounds[column], bounds[column + 1]
            if first < stop and start < last:
                k = _load_count(table[rows - 1, column], 0) if counts_steps else 0
                update(table, column, max(start, first) - first, min(stop, last) - first, float(k), numbers)

    def serial(addresses: np.ndarray, bounds: np.ndarray, numbers: Any) -> bool:
        table = addresses.reshape(rows, len(bounds) - 1)
        if not begin(table, bounds):
            return False
        update_range(table, bounds, numbers, bounds[0], bounds[-1])
        return True

    def threaded(addresses: np.ndarray, bounds: np.ndarray, numbers: Any, threads: int) -> bool:
        table = addresses.reshape(rows, len(bounds) - 1)
        if not begin(table, bounds):
            return False
        share = (bounds[-1] // threads + 64) // 64 * 64
        for thread in numba.prange(threads):
            start = share * np.int64(thread)
            update_range(table, bounds, numbers, start, start + share)
        return True

    for function in (begin, update_range, serial, threaded):
        function.__qualname__ += digest + str(rows)  # numba links compiled functions by name
    begin, update_range = helper(begin), helper(update_range)
    # They keep the GIL: numba's fallback thread pool cannot be entered twice at once.
    return kernel(serial, nogil=False), kernel(threaded, nogil=False, parallel=True)
