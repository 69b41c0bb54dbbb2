"""The layout of the table through which one kernel reaches many tensors.

The table has a *record* of 64-bit words for each parameter:

    START  SIZE  addresses of x, g and the states  addresses of the tallies  factors

Think of the parameters as laid end to end: START is where this one's elements begin. The factors are
float64 numbers, such as `1 / (1 - b1**k)`, which may differ between parameters, as their counts of steps do.
"""

from typing import NamedTuple

from torchhw.optim.engine.nodes import Node, Program

START, SIZE, FIRST_ADDRESS = 0, 1, 2
GRADIENT_ADDRESS = FIRST_ADDRESS + 1
WORD_BYTES = 8


class RecordLayout(NamedTuple):
    addresses: dict[Node, int]  # the word of each tensor and tally
    factors: dict[Node, int]

    @classmethod
    def of(cls, program: Program) -> "RecordLayout":
        in_memory = (*program.tensors, *program.tallies)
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
