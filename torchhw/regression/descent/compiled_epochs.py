"""The epoch loop that batch and mini-batch descent share, compiled around an optimizer's rule."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from torchhw.optim import RuleOptimizer
from torchhw.optim.engine.numba_source import compile_update
from torchhw.optim.engine.recording import Program, program_for
from torchhw.regression.descent.gradient import Problem, sum_rows
from torchhw.runtime.jit import kernel


@dataclass(frozen=True)
class Batching:
    """Each epoch shuffles `rows`, unless one batch holds them all, and steps once for each batch."""

    rows: int
    size: int
    drop_last: bool
    generator: np.ndarray  # the one word of state that `shuffle` draws from

    @property
    def steps(self) -> int:
        return self.rows // self.size if self.drop_last else -(-self.rows // self.size)


@kernel
def shuffle(order: np.ndarray, generator: np.ndarray) -> None:
    """Fisher-Yates on SplitMix64, several times as fast as numpy's shuffle."""
    state, word = generator[0], np.uint64
    for size in range(len(order), 1, -1):
        state += word(0x9E3779B97F4A7C15)
        bits = (state ^ (state >> word(30))) * word(0xBF58476D1CE4E5B9)
        bits = (bits ^ (bits >> word(27))) * word(0x94D049BB133111EB)
        pick = word(np.int64(np.int64(bits >> word(11)) * 2.0**-53 * size))
        order[size - 1], order[pick] = order[pick], order[size - 1]
    generator[0] = state


class CompiledEpochs:
    """Descent on the CPU."""

    def __init__(
        self,
        problem: Problem,
        start: np.ndarray,
        batching: Batching,
        optimizer: type[RuleOptimizer],
        settings: Mapping[str, Any],
    ) -> None:
        self.problem, self.batching = problem, batching
        rate = object()
        self.program, numbers = program_for(optimizer.rule, {**settings, "lr": rate})
        self.lr_at = numbers.index(rate)
        self.numbers = np.array([0.0 if number is rate else float(number) for number in numbers])
        self.vectors = np.zeros((len(self.program.tensors), len(start)))  # weights, gradient, states
        self.vectors[0] = start
        self.order = np.arange(batching.rows, dtype=np.uint32)
        self.steps_taken = 0

    @property
    def weights(self) -> np.ndarray:
        return np.array(self.vectors[0])

    def advance(self, lrs: np.ndarray) -> np.ndarray:
        """Run an epoch at each step size. Returns the loss on all rows before each."""
        batching, losses = self.batching, np.empty(len(lrs))
        table = np.array([[vector.ctypes.data] for vector in self.vectors])
        _loop(self.program)(
            self.problem, self.order, batching.generator, batching.size, batching.steps, self.steps_taken,
            self.vectors, table, self.numbers, self.lr_at, lrs, np.empty(self.vectors.shape[1]), losses,
        )  # fmt: skip
        self.steps_taken += len(lrs) * batching.steps
        return losses


@cache
def _loop(program: Program) -> Callable[..., None]:
    update, digest = compile_update(program, "float64")

    def epochs(
        problem: Problem,
        order: np.ndarray,
        generator: np.ndarray,
        size: int,
        steps: int,
        k: int,
        vectors: np.ndarray,
        table: np.ndarray,
        numbers: np.ndarray,
        lr_at: int,
        lrs: np.ndarray,
        earlier: np.ndarray,
        losses: np.ndarray,
    ) -> None:
        rows, weights, gradient = len(order), vectors[0], vectors[1]
        for epoch in range(len(lrs)):
            numbers[lr_at] = lrs[epoch]
            for j in range(len(weights)):
                earlier[j] = weights[j]
            if size < rows:
                shuffle(order, generator)
            loss = 0.0
            for start in range(0, rows, size):
                stop = min(start + size, rows)
                loss += sum_rows(problem, order, start, stop, weights, earlier, gradient)
                if start < steps * size:
                    for j in range(len(weights)):
                        gradient[j] /= stop - start
                    k += 1
                    update(table, np.int64(0), np.int64(0), len(weights), float(k), numbers)
            losses[epoch] = loss / rows

    epochs.__qualname__ += digest
    return kernel(epochs, _nrt=False)
