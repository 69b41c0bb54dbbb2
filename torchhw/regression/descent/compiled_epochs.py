"""The epochs on the CPU: one compiled loop, with the optimizer's rule compiled into it."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from torchhw.optim import RuleOptimizer
from torchhw.optim.engine.numba_source import compile_update
from torchhw.optim.engine.recording import Program, program_for
from torchhw.regression.descent.batching import Batching, in_order, shuffle
from torchhw.regression.descent.gradient import Problem, sum_rows
from torchhw.runtime.jit import kernel


class _Workspace(NamedTuple):
    """All that the compiled loop writes to, since it allocates nothing."""

    order: np.ndarray  # of the rows
    earlier: np.ndarray  # the weights as the epoch began
    vectors: np.ndarray  # one to a row: the weights, the gradient, then each of the rule's states
    addresses: np.ndarray  # of those rows, as one column: the rule's update finds them so
    numbers: np.ndarray  # the rule's hyperparameters
    lr_index: int  # the step size's place among them


class CompiledEpochs:
    """Descent on the CPU, in one process."""

    def __init__(
        self,
        problem: Problem,
        batching: Batching,
        optimizer: type[RuleOptimizer],
        settings: Mapping[str, Any],
    ) -> None:
        self._problem, self._batching = problem, batching
        lr_marker = object()  # shows where the step size lands among the program's numbers
        self._program, numbers = program_for(optimizer.rule, {**settings, "lr": lr_marker})
        self._lr_index = numbers.index(lr_marker)
        self._numbers = np.array([0.0 if number is lr_marker else float(number) for number in numbers])

    def start_from(self, weights: np.ndarray) -> None:
        vectors = np.zeros((len(self._program.tensors), len(weights)))
        vectors[0] = weights
        self._workspace = _Workspace(
            order=in_order(self._batching.rows),
            earlier=np.empty(len(weights)),
            vectors=vectors,
            addresses=np.array([[vector.ctypes.data] for vector in vectors]),
            numbers=self._numbers,
            lr_index=self._lr_index,
        )
        self._steps_taken = 0

    @property
    def weights(self) -> np.ndarray:
        return np.array(self._workspace.vectors[0])

    def advance(self, lrs: np.ndarray) -> np.ndarray:
        losses = np.empty(len(lrs))
        run_epochs = _compile_epochs(self._program)
        run_epochs(self._problem, self._batching, self._workspace, self._steps_taken, lrs, losses)
        self._steps_taken += len(lrs) * self._batching.steps
        return losses


@cache
def _compile_epochs(program: Program) -> Callable[..., None]:
    update, digest = compile_update(program, "float64")

    def run_epochs(
        problem: Problem,
        batching: Batching,
        work: _Workspace,
        steps: int,
        lrs: np.ndarray,
        losses: np.ndarray,
    ) -> None:
        """`steps` is how many were taken before. The loss before each epoch is written to `losses`."""
        weights, gradient = work.vectors[0], work.vectors[1]
        zero = np.int64(0)  # the update takes column 0 of the addresses, from element 0 on
        for epoch in range(len(lrs)):
            work.numbers[work.lr_index] = lrs[epoch]
            for j in range(len(weights)):
                work.earlier[j] = weights[j]
            if batching.size < batching.rows:
                shuffle(work.order, batching.generator)
            loss = 0.0
            for start in range(0, batching.rows, batching.size):
                stop = min(start + batching.size, batching.rows)
                loss += sum_rows(problem, work.order, start, stop, weights, work.earlier, gradient)
                is_dropped = start >= batching.steps * batching.size  # such rows count only in the loss
                if not is_dropped:
                    for j in range(len(weights)):
                        gradient[j] /= stop - start
                    steps += 1
                    update(work.addresses, zero, zero, len(weights), float(steps), work.numbers)
            losses[epoch] = loss / batching.rows

    run_epochs.__qualname__ += digest  # the kernel cache tells one rule's loop from another's by name
    return kernel(run_epochs, allocates=False)
