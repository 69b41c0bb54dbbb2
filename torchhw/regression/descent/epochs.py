"""The two loops that run epochs, and the choice between them.

`CompiledEpochs` is one numba loop with the optimizer's rule compiled into it. It runs on the CPU, in one
process. `AutogradEpochs` uses tensors, autograd and an ordinary optimizer, so it runs on any device, across
ranks, and with any optimizer. Both take the same batches in the same order.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from torchhw.optim import GD
from torchhw.optim.recorded import CompiledRule, RecordedRule
from torchhw.optim.spec import OptimizerSpec, needs_closure
from torchhw.regression.descent.problem import Batching, Problem, add_penalty, in_order, shuffle, sum_rows
from torchhw.runtime.jit import kernel
from torchhw.runtime.ranks import ALONE, Ranks


class StepLog(NamedTuple):
    """Where a loop writes down what it did, with an entry for each epoch. An empty array is left alone."""

    weights: np.ndarray = np.empty((0, 0, 0))  # by epoch and step: the weights after that step
    orders: np.ndarray = np.empty((0, 0), np.uint32)  # by epoch: the row numbers, in the order taken

    def of_epochs(self, epochs: range) -> "StepLog":
        return StepLog(*(entries[epochs.start : epochs.stop] for entries in self))


NO_LOG = StepLog()


class Epochs(Protocol):
    """A loop over a problem's rows, which keeps the current weights between calls."""

    def start_from(self, weights: np.ndarray) -> None:
        """Start again at these weights, with a new optimizer and the rows in their original order."""

    def advance(self, lrs: np.ndarray, log: StepLog = NO_LOG) -> np.ndarray:
        """Run an epoch at each step size. Returns the loss on all rows before each."""

    @property
    def weights(self) -> np.ndarray:
        """A copy of the weights as they are now."""


@dataclass(frozen=True)
class Descent:
    """How descent is run: its batches, device, ranks and optimizer."""

    batching: Batching
    device: torch.device
    ranks: Ranks = ALONE
    optimizer: OptimizerSpec = field(default_factory=lambda: OptimizerSpec.of(GD))
    backend: str = "auto"

    @property
    def name(self) -> str:
        return "bgd" if self.batching.is_full else "mbgd"

    def epochs_on(self, problem: Problem, lr: float = 0.0) -> Epochs:
        """The compiled loop where it can run the optimizer, and otherwise the autograd loop."""
        settings = self.optimizer.settings(lr)
        can_compile = self.device.type == "cpu" and self.ranks.size == 1 and self.backend == "auto"
        if can_compile and (rule := self.optimizer.recorded(settings)) and not rule.clips:
            return CompiledEpochs(problem, self.batching, rule, settings)
        return AutogradEpochs(problem, self.batching, self.optimizer, lr, self.device, self.ranks)


class _Workspace(NamedTuple):
    """The arrays that the compiled loop writes to. They are made beforehand, since it cannot allocate."""

    order: np.ndarray  # the row numbers, in this epoch's order
    earlier: np.ndarray  # the weights as the epoch began
    vectors: np.ndarray  # its rows are the weights, the gradient, and then each state of the rule
    record: np.ndarray  # the addresses of those rows, where the compiled rule looks for them
    numbers: np.ndarray  # the rule's hyperparameters
    lr_place: int


class CompiledEpochs:
    """Descent on the CPU, in one process."""

    def __init__(
        self, problem: Problem, batching: Batching, rule: RecordedRule, settings: Mapping[str, Any]
    ) -> None:
        self._problem, self._batching, self._settings = problem, batching, settings
        self._rule, self._kernel = _compile_epochs(rule)

    def start_from(self, weights: np.ndarray) -> None:
        vectors = np.zeros((self._rule.vector_count, len(weights)))
        vectors[0] = weights
        self._workspace = _Workspace(
            order=in_order(self._batching.rows),
            earlier=np.empty(len(weights)),
            vectors=vectors,
            record=np.zeros(self._rule.record_words, np.int64),
            numbers=self._rule.numbers(self._settings),
            lr_place=self._rule.lr_place,
        )

    @property
    def weights(self) -> np.ndarray:
        return np.array(self._workspace.vectors[0])

    def advance(self, lrs: np.ndarray, log: StepLog = NO_LOG) -> np.ndarray:
        losses = np.empty(len(lrs))
        self._kernel(self._problem, self._batching, self._workspace, lrs, losses, log)
        return losses


@cache
def _compile_epochs(rule: RecordedRule) -> tuple[CompiledRule, Callable[..., None]]:
    compiled = CompiledRule(rule, "float64")
    begin, advance, update = compiled.begin, compiled.advance, compiled.update

    def epochs_kernel(
        problem: Problem,
        batching: Batching,
        work: _Workspace,
        lrs: np.ndarray,
        losses: np.ndarray,
        log: StepLog,
    ) -> None:
        """The loss before each epoch is written to `losses`."""
        weights, gradient = work.vectors[0], work.vectors[1]
        record = np.int64(work.record.ctypes.data)
        if not work.record.any():  # this is the run's first call
            begin(record, np.int64(work.vectors.ctypes.data), work.vectors.strides[0], 0)
        for epoch in range(len(lrs)):
            work.numbers[work.lr_place] = lrs[epoch]
            for j in range(len(weights)):
                work.earlier[j] = weights[j]
            if batching.shuffles:
                shuffle(work.order, batching.generator)
            if len(log.orders):
                for row in range(batching.rows):
                    log.orders[epoch, row] = work.order[row]
            loss = 0.0
            penalty = add_penalty(problem.penalty, weights, gradient)  # only its value is used
            for start in range(0, batching.rows, batching.size):
                stop = min(start + batching.size, batching.rows)
                loss += sum_rows(problem, work.order, start, stop, weights, work.earlier, gradient)
                # Leftover rows count in the loss, but get no step.
                is_dropped = start >= batching.steps * batching.size
                if not is_dropped:
                    for j in range(len(weights)):
                        gradient[j] /= stop - start
                    if len(problem.penalty):
                        add_penalty(problem.penalty, weights, gradient)
                    advance(record, work.numbers)
                    update(record, np.int64(0), len(weights))
                    if len(log.weights):
                        for j in range(len(weights)):
                            log.weights[epoch, start // batching.size, j] = weights[j]
            losses[epoch] = loss / batching.rows + penalty

    return compiled, kernel(epochs_kernel, allocates=False, key=compiled.key)


class AutogradEpochs:
    """Descent on any device. If there are several ranks, each takes a share of every batch.

    The rows are copied to the device once. After that only each epoch's order is sent there, and the host
    waits for the device just once in each call of `advance`, to fetch the losses.
    """

    def __init__(
        self,
        problem: Problem,
        batching: Batching,
        spec: OptimizerSpec,
        lr: float,
        device: torch.device,
        ranks: Ranks,
    ) -> None:
        self._loss, self._batching, self._ranks = problem.loss, batching, ranks
        self._spec, self._lr = spec, lr
        # Each row holds φ(x), y and any row weight side by side, so that one gather selects a batch.
        ones = np.ones((batching.rows, problem.intercepts))
        self._is_weighted = len(problem.row_weights) > 0
        row_weights = [problem.row_weights] if self._is_weighted else []
        rows = np.column_stack([ones, problem.inputs, problem.targets, *row_weights])
        self._rows = torch.from_numpy(rows).to(device)
        self._penalty = torch.from_numpy(problem.penalty).to(device) if len(problem.penalty) else None

    def start_from(self, weights: np.ndarray) -> None:
        self._weights = torch.tensor(weights, device=self._rows.device, requires_grad=True)
        self._optimizer = self._spec.build([self._weights], self._lr)
        self._needs_closure = needs_closure(self._optimizer)
        self._order = in_order(self._batching.rows)

    @property
    def weights(self) -> np.ndarray:
        return self._weights.detach().cpu().numpy().copy()

    def advance(self, lrs: np.ndarray, log: StepLog = NO_LOG) -> np.ndarray:
        run_epoch = self._full_batch_epoch if self._batching.is_full else self._mini_batch_epoch
        local_losses = []
        self._path: list[Tensor] | None = [] if len(log.weights) else None  # the weights after each step
        with torch.enable_grad():
            for epoch, lr in enumerate(lrs.tolist()):
                self._optimizer.param_groups[0]["lr"] = lr
                local_losses.append(run_epoch())
                if len(log.orders):
                    log.orders[epoch] = self._order
        if self._path:
            log.weights[:] = torch.stack(self._path).cpu().numpy().reshape(log.weights.shape)
        losses = torch.stack(local_losses)
        self._ranks.add_up(losses)
        return losses.cpu().numpy()

    def _full_batch_epoch(self) -> Tensor:
        """Take one step on all the rows. Return this rank's share of the loss before it."""
        return self._step(self._own_share(self._rows), self._batching.rows)

    def _mini_batch_epoch(self) -> Tensor:
        """Take a step on each batch. Return this rank's share of the loss before the epoch."""
        with torch.no_grad():
            before = self._local_loss(self._own_share(self._rows), self._batching.rows)
        batches = self._next_order().split(self._batching.size)
        for batch in batches[: self._batching.steps]:
            own_rows = self._rows.index_select(0, self._own_share(batch))
            self._step(own_rows, len(batch))
        return before

    def _next_order(self) -> Tensor:
        if self._batching.shuffles:
            shuffle(self._order, self._batching.generator)
        order = torch.from_numpy(self._order.astype(np.int64))
        if self._rows.is_cuda:
            order = order.pin_memory()  # a copy from ordinary memory may wait for the device
        return order.to(self._rows.device, non_blocking=True)

    def _step(self, rows: Tensor, batch_size: int) -> Tensor:
        """Take a step on this rank's rows of a batch. Return its share of the loss before the step."""

        def differentiate() -> Tensor:
            self._weights.grad = None
            local_loss = self._local_loss(rows, batch_size)
            self._ranks.backward(local_loss, [self._weights])
            return local_loss.detach()

        def closure() -> float:
            loss = differentiate()
            self._ranks.add_up(loss)
            return loss.item()

        before = differentiate()
        if self._needs_closure:
            self._optimizer.step(closure)
        else:
            self._optimizer.step()
        if self._path is not None:
            self._path.append(self._weights.detach().clone())
        return before

    def _own_share(self, items: Tensor) -> Tensor:
        return items if self._ranks.size == 1 else items[self._ranks.share(len(items))]

    def _local_loss(self, rows: Tensor, batch_size: int) -> Tensor:
        """This rank's part of a batch's mean loss and of the penalty."""
        terms = len(self._weights)
        losses: Tensor = self._loss.value(rows[:, :terms] @ self._weights, rows[:, terms])
        local_loss = (losses * rows[:, -1] if self._is_weighted else losses).sum() / batch_size
        if self._penalty is None:
            return local_loss
        return local_loss + (self._penalty @ self._weights).square().sum() / self._ranks.size
