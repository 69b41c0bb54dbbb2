"""What `race` returns, and how its runs are ranked."""

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from torchhw.report.result_table import ResultTable, ShownAsTable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FEWEST_FINAL_STEPS = 5


def final_steps(steps: int) -> int:
    """How many of a run's last losses are averaged: a tenth, or five if that is more, but at most half."""
    return min(max(steps // 10, _FEWEST_FINAL_STEPS), math.ceil(steps / 2))


@dataclass(frozen=True, eq=False)
class RaceRun:
    """One copy of the model, trained by one optimizer at one step size.

    Attributes:
        optimizer: The optimizer's name, such as "adam", "torch.NAdam" or "adamw(weight_decay=0.1)".
        lr: The step size.
        losses: The loss that drove each step, so the first is the untrained model's. They end early if one
            was not finite, and that one is left out.
        final_loss: The mean of the last tenth of the losses: at least five, and at most half of them.
            It is infinite if they ended early.
        diverged: Whether the losses ended early, or the final loss is over ten times the size of the
            untrained model's, both on the first batch and on the last ones.

    Example:
        >>> import torch
        >>> from torchhw.experiments import race
        >>> model = torch.nn.ParameterList([torch.ones(())])
        >>> (run,) = race(model, lambda model, batch: model[0] ** 2, [None], "gd", lrs=0.25, steps=3).runs
        >>> run.losses.tolist(), run.final_loss
        ([1.0, 0.25, 0.0625], 0.15625)
    """

    optimizer: str
    lr: float
    losses: np.ndarray = field(repr=False)
    final_loss: float
    diverged: bool


@dataclass(frozen=True, eq=False, repr=False)
class Race(ShownAsTable):
    """What `race` returns. It shows as a table, in a terminal and in a notebook.

    Attributes:
        runs: Each `RaceRun`, by optimizer and then by step size, in the order given.
        steps: How many steps each run was to take.

    Example:
        >>> import torch
        >>> from torchhw.experiments import race
        >>> model = torch.nn.ParameterList([torch.ones(())])
        >>> race(model, lambda model, batch: model[0] ** 2, [None], "gd", lrs=[0.25, 2], steps=4)
        Race of 4 steps from a loss of 1
        optimizer    lr  final loss
        gd         0.25     0.03906      best
        gd            2         405  diverged
        Best: gd at lr 0.25, by the mean loss of the last 2 steps.
    """

    runs: list[RaceRun]
    steps: int

    @property
    def best(self) -> RaceRun:
        """The run with the lowest final loss. It has diverged only if they all have."""
        return min(self.runs, key=lambda run: (run.diverged, run.final_loss, -len(run.losses)))

    def plot(self) -> "Figure":
        """Draw loss against step, and final loss against step size. Returns the matplotlib Figure."""
        from torchhw.report.race_plot import race_figure

        return race_figure(self)

    def _table(self) -> ResultTable:
        best = self.best
        rows = [
            (run.optimizer, f"{run.lr:g}", f"{run.final_loss:.4g}", self._remark(run, best))
            for run in self.runs
        ]
        title = f"Race of {self.steps:,} steps from a loss of {best.losses[0]:.4g}"
        return ResultTable(title, ("optimizer", "lr", "final loss", ""), rows, [self._verdict(best)])

    def _remark(self, run: RaceRun, best: RaceRun) -> str:
        if len(run.losses) < self.steps:
            return f"diverged at step {len(run.losses):,}"
        if run.diverged:
            return "diverged"
        return "best" if run is best else ""

    def _verdict(self, best: RaceRun) -> str:
        if best.diverged:
            return "Every run diverged: try smaller step sizes."
        measure = f"the mean loss of the last {final_steps(self.steps):,} steps"
        return f"Best: {best.optimizer} at lr {best.lr:g}, by {measure}."
