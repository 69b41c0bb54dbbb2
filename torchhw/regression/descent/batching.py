"""How an epoch's rows are shuffled and cut into batches. The same on every device."""

import math
from typing import NamedTuple

import numpy as np

from torchhw.errors import InputError, require_count
from torchhw.runtime.jit import helper, kernel


class Batching(NamedTuple):
    """Each epoch may shuffle the rows, and then steps on its first batches."""

    rows: int
    size: int  # of a batch; the last may be shorter
    steps: int  # in an epoch
    shuffles: bool  # never if one batch holds all the rows
    generator: np.ndarray  # the one word of state that `shuffle` draws from, and advances

    @classmethod
    def of(
        cls, rows: int, size: int | None, drop_last: bool, random: np.random.Generator, shuffle: bool = True
    ) -> "Batching":
        """A `size` of None is all the rows."""
        size = rows if size is None else size
        require_count("batch_size", size)
        if size > rows and drop_last:
            raise InputError(
                f"batch_size {size} is more than the {rows} rows; lower it, or pass drop_last=False"
            )
        size = int(min(size, rows))
        steps = rows // size if drop_last else math.ceil(rows / size)
        shuffles = bool(shuffle) and size < rows
        return cls(rows, size, steps, shuffles, random.integers(2**64, size=1, dtype=np.uint64))

    @property
    def is_full(self) -> bool:
        """Whether one batch holds all the rows."""
        return self.size == self.rows


def in_order(rows: int) -> np.ndarray:
    """Row numbers before any shuffle, in the type that the kernels take."""
    return np.arange(rows, dtype=np.uint32)


@kernel
def shuffle(order: np.ndarray, generator: np.ndarray) -> None:
    """The Fisher-Yates shuffle, in place. It is several times as fast as numpy's."""
    state = generator[0]
    for remaining in range(len(order), 1, -1):
        state, uniform = _split_mix(state)
        pick = np.uint64(np.int64(uniform * remaining))  # a float turns into a signed integer faster
        order[remaining - 1], order[pick] = order[pick], order[remaining - 1]
    generator[0] = state


@helper
def _split_mix(state: np.uint64) -> tuple[np.uint64, float]:
    """The next state of the generator SplitMix64, whose constants these are, and a number in [0, 1)."""
    word = np.uint64
    state += word(0x9E3779B97F4A7C15)
    bits = (state ^ (state >> word(30))) * word(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> word(27))) * word(0x94D049BB133111EB)
    top_53_bits = np.int64(bits >> word(11))  # as many as a float64 holds
    return state, top_53_bits * 2.0**-53
