"""What `compare_devices` returns for a model of the user's own."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from torchhw.report.result_table import ResultTable, ShownAsTable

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
