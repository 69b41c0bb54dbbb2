"""The user's own model on several devices: how far the weights drift apart, and how fast each device is."""

import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from torchhw.experiments.replicas import Batches, RandomState, Task, rewinding
from torchhw.optim.spec import OptimizerSpec
from torchhw.progress import Callback, Progress
from torchhw.report.console import ResultTable, ShownAsTable

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False)
class DeviceRun:
    """A copy of the model trained on one device, beside a copy trained on the CPU.

    Attributes:
        target: The device, and the optimizer's back end if that is not the default.
        seconds: The median time of three runs of all the steps.
        speed_ratio: The CPU's time over this one, so above 1 is faster.
        losses: The loss that drove each step.
        drift: After each step, the largest absolute difference of a weight from the CPU's.

    Example:
        >>> import torch
        >>> from torchhw.devices import compare_devices
        >>> model = torch.nn.ParameterList([torch.ones(())])
        >>> def loss(model, batch):
        ...     return model[0] ** 2
        >>> result = compare_devices(model=model, loss=loss, batches=[None], steps=3, optimizer="gd", lr=0.25)
        >>> result.runs[1].losses.tolist(), result.runs[1].drift.tolist()
        ([1.0, 0.25, 0.0625], [0.0, 0.0, 0.0])
    """

    target: str
    seconds: float
    speed_ratio: float
    losses: np.ndarray = field(repr=False)
    drift: np.ndarray = field(repr=False)

    @property
    def largest_difference(self) -> float:
        """The drift after the last step."""
        return float(self.drift[-1])


@dataclass(frozen=True, eq=False, repr=False)
class DeviceComparison(ShownAsTable):
    """What `compare_devices` returns for a model. It shows as a table, in a terminal and in a notebook.

    Attributes:
        runs: A `DeviceRun` for each device, with the CPU first.
        optimizer: The optimizer's name.
        lr: Its step size.
        had_dropout: Whether the model has dropout layers, which were off while the drift was measured.
        drew_random_numbers: Whether it drew others. Two devices draw different ones, which adds to the drift.

    Example:
        >>> import torch
        >>> from torchhw.devices import compare_devices
        >>> def loss(model, batch):
        ...     return model(batch).square().mean()
        >>> compare_devices("cpu", model=torch.nn.Linear(2, 1), loss=loss, batches=[torch.ones(4, 2)])
        20 steps of adam at lr 0.001
        device                 ms a step  speed  drift after step 1  after step 20  last loss
        cpu ...
        cpu (tensor back end) ...
        Drift is the largest difference of a weight from the CPU's.
    """

    runs: list[DeviceRun]
    optimizer: str
    lr: float
    had_dropout: bool
    drew_random_numbers: bool

    def plot(self) -> "Figure":
        """Draw each device's time for a step, and its drift step by step. Returns the matplotlib Figure."""
        from torchhw.report.drift_plot import drift_figure

        return drift_figure(self.runs, self._table().title)

    def _table(self) -> ResultTable:
        steps = len(self.runs[0].losses)
        header = ("device", "ms a step", "speed", "drift after step 1", f"after step {steps:,}", "last loss")
        rows = [
            (
                run.target,
                f"{1000 * run.seconds / steps:.3f}",
                f"{run.speed_ratio:.2f}×",
                f"{run.drift[0]:.1e}",
                f"{run.drift[-1]:.1e}",
                f"{run.losses[-1]:.6g}",
            )
            for run in self.runs
        ]
        return ResultTable(
            f"{steps:,} steps of {self.optimizer} at lr {self.lr:g}", header, rows, self._notes()
        )

    def _notes(self) -> list[str]:
        notes = ["Drift is the largest difference of a weight from the CPU's."]
        if self.had_dropout:
            notes.append("Dropout was on for the timing, and off for the drift and the losses.")
        if self.drew_random_numbers:
            notes.append(
                "The model or the loss draws random numbers. A GPU draws others, which adds to its drift."
            )
        if not all(np.isfinite(run.losses).all() for run in self.runs):
            notes.append("Training diverged: try a smaller lr.")
        return notes


TIMED_RUNS = 3
_DROPOUT_LAYERS = (
    nn.Dropout,
    nn.Dropout1d,
    nn.Dropout2d,
    nn.Dropout3d,
    nn.AlphaDropout,
    nn.FeatureAlphaDropout,
)
_LAYERS_WITH_DROPOUT = (nn.MultiheadAttention, nn.RNNBase)


class Placement(NamedTuple):
    """Where a job runs."""

    device: str
    backend: str = "auto"

    def __str__(self) -> str:
        return self.device if self.backend == "auto" else f"{self.device} (tensor back end)"


class _Trainer:
    """A fresh copy of the model on one target, with its optimizer and its own place in the random numbers."""

    def __init__(self, task: Task, spec: OptimizerSpec, lr: float, target: Placement) -> None:
        self.task, self.device = task, torch.device(target.device)
        self.model = task.new_copy(self.device)
        self.name = str(target)
        if target.backend != "auto":
            if spec.rule_class:
                spec = spec.with_options({"backend": target.backend})
            else:  # with only a CPU, torch's optimizer can be compared only with itself
                self.name = f"{target.device} (again)"
        self.optimizer = spec.build(self.model, lr)
        self.random_state = RandomState([self.device])

    def step_in_turn(self, batch: Any) -> float:
        """One step, with the random numbers that it would draw if no other copy took steps in between."""
        self.random_state.restore()
        loss = self.task.step(self.model, self.optimizer, batch).item()
        self.random_state = RandomState([self.device])
        return loss


def compare_on(
    targets: Sequence[Placement],
    task: Task,
    source: Iterable[Any],
    spec: OptimizerSpec,
    *,
    lr: float,
    steps: int,
    seed: int,
    clock: Callable[[str], float],
    callback: Callback,
) -> DeviceComparison:
    """Train a copy on each target, the CPU first. `clock(device)` waits for it, and tells the time."""
    devices = [torch.device(target.device) for target in targets]
    with rewinding({*task.devices, *devices}), torch.inference_mode(False):
        torch.default_generator.manual_seed(int(seed))
        drawn = Batches.draw(source, steps)
        batches = [drawn.to(device) for device in devices]
        trainers = [_Trainer(task, spec, lr, target) for target in targets]
        start = trainers[0].random_state
        had_dropout = _switch_dropout_off(nn.ModuleList(trainer.model for trainer in trainers))
        losses, drifts = _side_by_side(trainers, batches, callback)
        is_random = not start.same_on_the_cpu(trainers[0].random_state)
        names = [trainer.name for trainer in trainers]
        del trainers  # their memory is needed for the timed copies
        seconds = [
            statistics.median(_time(_Trainer(task, spec, lr, target), own, clock) for _ in range(TIMED_RUNS))
            for target, own in zip(targets, batches)
        ]
    runs = [
        DeviceRun(name, time, seconds[0] / time, own_losses, drift)
        for name, time, own_losses, drift in zip(names, seconds, losses, drifts)
    ]
    return DeviceComparison(runs, spec.name, lr, had_dropout, is_random)


def _switch_dropout_off(model: nn.Module) -> bool:
    """Return whether any was on. Each device draws other masks, which would hide the rounding errors.

    `model.eval()` would also change batch normalisation, and cuDNN cannot train a recurrent layer in it.
    """
    was_on = False
    for module in model.modules():
        if isinstance(module, _DROPOUT_LAYERS):
            was_on |= module.training and module.p > 0
            module.p = 0.0
        elif isinstance(module, _LAYERS_WITH_DROPOUT):
            was_on |= module.training and module.dropout > 0
            module.dropout = 0.0
    return was_on


def _side_by_side(
    trainers: list[_Trainer], batches: list[Batches], callback: Callback
) -> tuple[np.ndarray, np.ndarray]:
    """The losses and the drifts, as (target, step). The copies step in turn, so no past weights are kept."""
    steps = batches[0].steps
    losses, drifts = np.zeros((2, len(trainers), steps))
    on_cpu = trainers[0]
    for step, step_batches in enumerate(zip(*batches)):
        for place, (trainer, batch) in enumerate(zip(trainers, step_batches)):
            losses[place, step] = trainer.step_in_turn(batch)
            if trainer is not on_cpu:
                drifts[place, step] = _largest_difference(trainer.model, on_cpu.model)
            values = {"loss": float(losses[place, step]), "drift": float(drifts[place, step])}
            callback(Progress(trainer.name, step, steps, values))
    return losses, drifts


def _largest_difference(model: nn.Module, on_cpu: nn.Module) -> float:
    largest: list[Tensor] = [
        (weights.detach().cpu() - reference.detach()).abs().max().double()
        for weights, reference in zip(model.parameters(), on_cpu.parameters())
        if weights.requires_grad and weights.numel() > 0
    ]
    return torch.stack(largest).max().item()  # unlike Python's max, it passes NaN on


def _time(trainer: _Trainer, batches: Batches, clock: Callable[[str], float]) -> float:
    start = clock(str(trainer.device))
    for batch in batches:
        trainer.task.step(trainer.model, trainer.optimizer, batch)
    return clock(str(trainer.device)) - start
