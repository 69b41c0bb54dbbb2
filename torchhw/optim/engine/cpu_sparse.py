"""Stepping some rows of a CPU parameter where they lie, for a sparse gradient.

A sparse gradient is a list of *entries*, each a row's number and its values. One row may have several
entries, which have to be added up before the rule sees them. `_link_entries` finds those, without sorting.

Threads then divide the distinct rows. The dense step's generated `update` finds its tensors through a record
of addresses. So for each row, a thread points a private copy of that record at the row's gradient, and calls
`update` on the row's elements.
"""

import math
from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchhw.optim.compiler.graph import Program
from torchhw.optim.engine.address_table import (
    FIRST_ADDRESS,
    GRADIENT_ADDRESS,
    WORD_BYTES,
    AddressTable,
    RecordLayout,
)
from torchhw.optim.engine.cpu import run_over_range
from torchhw.optim.engine.cpu_source import advance_kernel, compile_update
from torchhw.optim.engine.tensors import Precision
from torchhw.runtime.intrinsics import ACCESS, CACHE_LINE, prefetch, stack_words
from torchhw.runtime.jit import helper, kernel, range_kernel

# The fewest numbers that are worth a thread. That is fewer than in a dense step, since scattered rows are
# slow to fetch.
_GRAIN = 16_384
_NONE = -1  # no further entry, or a free slot of the hash table
_ROWS_AHEAD = 8  # rows lie far apart, so their memory is asked for early
_BYTES_AHEAD = 256  # how much of a row to ask for; the processor fetches the rest by itself
_PIECE = 512  # numbers of a repeated row that are summed at a time, on the stack
# The words of a job: the addresses of the parameter's record and of three arrays, and a row's length.
_RECORD, _ROWS, _FIRSTS, _NEXTS, _WIDTH = range(5)
_load_word, _store_word, _ = ACCESS["int64"]


class CpuRows:
    """Steps the rows of one parameter, which must be contiguous like its states.

    `step` takes the tensors in a back end's order, with the sparse gradient's values in the gradient's place.
    """

    def __init__(self, program: Program, param: Tensor) -> None:
        self.program, self.table = program, AddressTable(program, [param])
        own = Precision.of(param, param)
        self.kernel = _rows_kernel(program, own._replace(gradient=own.working))
        self.advance, self.record_address = advance_kernel(program), self.table.records.ctypes.data
        nothing = np.empty(0, np.int64)
        # This call compiles the kernel now, while a failure cannot leave a step half done.
        _link_entries(nothing, 0, nothing, nothing)

    def step(self, tensors: list[Tensor], rows: Tensor, settings: Mapping[str, Any]) -> None:
        param, values, *kept = tensors
        width = max(1, math.prod(values.shape[1:]))
        firsts, nexts = links = np.empty((2, len(rows)), np.int64)
        distinct = _link_entries(rows.numpy(), param.numel() // width, firsts, nexts) if values.numel() else 0
        if distinct == _NONE:
            raise IndexError(f"a sparse gradient has an index outside its shape {tuple(param.shape)}")
        self.table.locate([param, values if distinct else param, *kept])
        self.advance(self.table.records, self.program.read_numbers(settings))
        links_address = links.ctypes.data
        job = np.array(
            [self.record_address, rows.data_ptr(), links_address, links_address + firsts.nbytes, width]
        )
        run_over_range(self.kernel, distinct, 1 + _GRAIN // width, job.ctypes.data)


@kernel
def _link_entries(rows: np.ndarray, row_count: int, firsts: np.ndarray, nexts: np.ndarray) -> int:
    """List each distinct row's first entry, and link every entry to the next of its row.

    Returns the number of distinct rows, or _NONE if one is out of range.
    """
    bits = 2
    while 1 << bits < 4 * len(rows):
        bits += 1
    latest = np.full(1 << bits, _NONE, np.int64)
    distinct = 0
    for entry in range(len(rows)):
        row = rows[entry]
        if not 0 <= row < row_count:
            return _NONE
        slot = np.uint64(row) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(64 - bits)  # Fibonacci hashing
        while latest[slot] != _NONE and rows[latest[slot]] != row:
            slot = (slot + np.uint64(1)) & np.uint64(len(latest) - 1)
        if latest[slot] == _NONE:
            firsts[distinct] = entry
            distinct += 1
        else:
            nexts[latest[slot]] = entry
        latest[slot], nexts[entry] = entry, _NONE
    return distinct


@cache
def _rows_kernel(program: Program, precision: Precision) -> Any:
    update, digest = compile_update(program, precision)
    words = RecordLayout.of(program).words
    load, store, _ = ACCESS[precision.working]
    item_bytes = tuple(getattr(torch, precision.stored(x)).itemsize for x in program.tensors)

    gradient_bytes = item_bytes[1]

    def update_row(own: int, element: int, size: int, gradient: int) -> None:
        """Step `size` elements from this one on, whose gradients begin at the address `gradient`."""
        _store_word(own, GRADIENT_ADDRESS, gradient - element * gradient_bytes)
        update(own, element, element + size)

    def sum_entries(total: int, size: int, values: int, entry: int, nexts: int, width: int) -> None:
        """Write to `total` the sum of `size` values from this entry and from each later one of its row."""
        for i in range(size):
            store(total, i, 0)
        while entry != _NONE:
            for i in range(size):
                store(total, i, load(total, i) + load(values, entry * width + i))
            entry = _load_word(nexts, entry)

    def update_rows(start: int, stop: int, job: int) -> None:
        record, rows, width = _load_word(job, _RECORD), _load_word(job, _ROWS), _load_word(job, _WIDTH)
        firsts, nexts = _load_word(job, _FIRSTS), _load_word(job, _NEXTS)
        own, total = stack_words(words), stack_words(_PIECE)
        for word in range(words):
            _store_word(own, word, _load_word(record, word))
        values = _load_word(record, GRADIENT_ADDRESS)
        for place in range(start, stop):
            # Ask the processor to fetch a row that is needed a little later.
            coming = _load_word(firsts, min(place + _ROWS_AHEAD, stop - 1))
            for tensor in range(len(item_bytes)):
                word, row_bytes = FIRST_ADDRESS + tensor, width * item_bytes[tensor]
                row = coming if word == GRADIENT_ADDRESS else _load_word(rows, coming)
                for offset in range(0, min(_BYTES_AHEAD, row_bytes), CACHE_LINE):
                    prefetch(_load_word(record, word) + row * row_bytes + offset)

            entry = _load_word(firsts, place)
            element = _load_word(rows, entry) * width
            if _load_word(nexts, entry) == _NONE:  # the row's only entry is its gradient
                update_row(own, element, width, values + entry * width * gradient_bytes)
                continue
            for done in range(0, width, _PIECE):  # otherwise add its entries up, a piece at a time
                size = min(_PIECE, width - done)
                sum_entries(total, size, values + done * gradient_bytes, entry, nexts, width)
                update_row(own, element + done, size, total)

    key = f"{digest}_{words * WORD_BYTES}_{'_'.join(map(str, item_bytes))}"
    update_row, sum_entries = helper(update_row, key), helper(sum_entries, key)
    return range_kernel(update_rows, key)
