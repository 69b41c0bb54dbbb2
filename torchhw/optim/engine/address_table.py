"""The table through which one kernel reaches many tensors. The CPU's kernel and the GPU's both read one.

The table has a *record* of 64-bit words for each parameter:

    START  SIZE  addresses of x, g and the states  addresses of the scalar states  factors

Think of the parameters as laid end to end: START is where this one's elements begin. The factors are
float64 numbers, such as `1 / (1 - b1**k)`, which may differ between parameters, as their counts of steps do.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from torch import Tensor

from torchhw.optim.compiler.graph import Node, Program
from torchhw.optim.compiler.stand_ins import real_size
from torchhw.runtime.jit import kernel

START, SIZE, FIRST_ADDRESS = 0, 1, 2
GRADIENT_ADDRESS = FIRST_ADDRESS + 1
WORD_BYTES = 8


class RecordLayout(NamedTuple):
    addresses: dict[Node, int]  # the word of the record that holds each tensor's address
    factors: dict[Node, int]

    @classmethod
    def of(cls, program: Program) -> "RecordLayout":
        in_memory = (*program.tensors, *program.scalar_states)
        first_factor = FIRST_ADDRESS + len(in_memory)
        return cls(
            {node: word for word, node in enumerate(in_memory, FIRST_ADDRESS)},
            {node: word for word, node in enumerate(program.factors, first_factor)},
        )

    @property
    def first_factor(self) -> int:
        return FIRST_ADDRESS + len(self.addresses)

    @property
    def words(self) -> int:
        return self.first_factor + len(self.factors)


_address = Tensor.data_ptr


class AddressTable:
    """The records of some parameters. One more record closes the table: it starts where the last one ends.

    Each parameter's START is a multiple of `alignment`.
    """

    def __init__(self, program: Program, params: Sequence[Tensor], alignment: int = 1) -> None:
        self.layout = RecordLayout.of(program)
        sizes = np.array([real_size(param) for param in params])
        self.records = np.zeros((len(params) + 1, self.layout.words), np.int64)
        self.records[:-1, SIZE] = sizes
        self.records[1:, START] = np.cumsum(-(-sizes // alignment) * alignment)
        self.end = int(self.records[-1, START])
        self._addresses: list[int] = []  # those in the records
        self.params_moved = False  # whether the last change of addresses included a parameter's

    def locate(self, tensors: Sequence[Tensor]) -> bool:
        """Write the tensors' addresses into their records, and tell whether any has changed.

        They are read afresh each step: gradients move, and any tensor's `.data` may have been replaced.
        """
        addresses = list(map(_address, tensors))
        if addresses == self._addresses:
            return False
        count = len(self.records) - 1
        self.params_moved = addresses[:count] != self._addresses[:count]
        if not _write_addresses(self.records, np.fromiter(addresses, np.int64, len(addresses))):
            self._addresses = []
            raise RuntimeError("a parameter, gradient or state has no storage: it was freed")
        self._addresses = addresses
        return True


@partial(kernel, allocates=False)
def _write_addresses(records: np.ndarray, addresses: np.ndarray) -> bool:
    """Write the addresses into the records. Returns False if a tensor's memory has been freed."""
    count = len(records) - 1
    for row in range(len(addresses) // count):
        for param in range(count):
            records[param, FIRST_ADDRESS + row] = address = addresses[row * count + param]
            if address == 0 and records[param, SIZE] > 0:
                return False
    return True
