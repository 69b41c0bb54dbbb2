"""What `race` returns. A `Race` ranks its `RaceRun`s, and says how far to trust the ranking."""

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
from torch import nn

from torchhw.report.console import ResultTable, ShownAsTable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FEWEST_FINAL_STEPS = 5
_NOISE_DEVIATIONS = 2  # how many standard deviations of the winner's seeds count as noise


@dataclass(frozen=True, eq=False)
class RaceRun:
    """The model trained by one optimizer at one step size. With several seeds, the figures are their means.

    Attributes:
        optimizer: The optimizer's name, such as "adam", "torch.NAdam" or "adamw(weight_decay=0.1)".
        lr: The step size, before any schedule.
        steps: How many steps it was to take.
        losses: The loss that drove each step, so the first is the untrained model's. They end early if one
            was not finite, and that one is left out.
        times: The seconds of training up to the end of each of those steps. They leave out validation and
            the callback. The first step may compile, so it counts for no more than a typical later one.
        final_loss: The mean of the last tenth of the losses: at least five, and at most half of them.
            It is infinite if they ended early.
        valid_loss: The mean loss on the validation batches after the last step, or None if there are none.
            It is infinite if the losses ended early.
        valid_losses: That loss at the start and several times during the run, by the number of steps taken.
        state_bytes: The size of the tensors in the optimizer's state, with any average of the weights.
        has_average: Whether the optimizer kept an average of the weights.
        diverged: Whether, with any seed, a loss was not finite, or the final loss is over ten times the size
            of the untrained model's, both on the first batch and on the last ones.
        model: For the best run, the first seed's trained copy, with the averaged weights if there are any.
            For the other runs it is None, to save memory.
        repeats: With several seeds, a `RaceRun` for each. With one seed it is empty.

    Example:
        >>> import torch
        >>> from torchhw.experiments import race
        >>> model = torch.nn.ParameterList([torch.ones(())])
        >>> (run,) = race(model, lambda model, batch: model[0] ** 2, [None], "gd", lrs=0.25, steps=3).runs
        >>> run.losses.tolist(), run.final_loss, run.model[0].item()
        ([1.0, 0.25, 0.0625], 0.15625, 0.125)
    """

    optimizer: str
    lr: float
    steps: int
    losses: np.ndarray = field(repr=False)
    times: np.ndarray = field(repr=False)
    final_loss: float
    valid_loss: float | None
    valid_losses: dict[int, float] = field(repr=False)
    state_bytes: int
    has_average: bool = field(repr=False)
    diverged: bool
    model: nn.Module | None = field(default=None, repr=False)
    repeats: Sequence["RaceRun"] = field(default=(), repr=False)

    @property
    def seconds(self) -> float:
        """The time that training took, which is the last of `times`."""
        return float(self.times[-1])

    @property
    def score(self) -> float:
        """The loss that decides the race: `valid_loss` if there is one, or else `final_loss`."""
        return self.final_loss if self.valid_loss is None else self.valid_loss

    @property
    def spread(self) -> float:
        """The standard deviation of the seeds' scores. It is NaN with one seed, or if the run diverged."""
        if self.diverged or not self.repeats:
            return math.nan
        return statistics.stdev(repeat.score for repeat in self.repeats)


@dataclass(frozen=True, eq=False, repr=False)
class Race(ShownAsTable):
    """What `race` returns. It shows as a table, in a terminal and in a notebook.

    Attributes:
        runs: Each `RaceRun`, by optimizer and then by step size, in the order given.
        steps: How many steps each run was to take. If you join the runs of several races, give the most.

    Example:
        >>> import torch
        >>> from torchhw.experiments import race
        >>> model = torch.nn.ParameterList([torch.ones(())])
        >>> race(model, lambda model, batch: model[0] ** 2, [None], "gd", lrs=[0.25, 2], steps=4)
        Race of 4 steps from a loss of 1
        optimizer    lr  final loss  seconds  state
        gd         0.25     0.03906 ...      best
        gd            2         405 ...  diverged
        Best: gd at lr 0.25, by the mean loss of the last 2 steps.
        That step size is at the edge of the grid: try smaller ones too.
    """

    runs: list[RaceRun]
    steps: int

    @property
    def best(self) -> RaceRun:
        """The run with the lowest `score`. It has diverged only if they all have."""
        return min(self.runs, key=_rank)

    @property
    def within_noise(self) -> list[RaceRun]:
        """The other runs that, with some seed, came within twice the winner's `spread` of its score."""
        best = self.best
        limit = best.score + _NOISE_DEVIATIONS * best.spread
        others = (run for run in sorted(self.runs, key=_rank) if run is not best and not run.diverged)
        return [run for run in others if any(repeat.score <= limit for repeat in run.repeats)]

    def plot(self) -> "Figure":
        """Draw loss against step and against time, and the last loss against step size. Returns a Figure."""
        from torchhw.report.race_plot import race_figure

        return race_figure(self)

    def _table(self) -> ResultTable:
        best, close = self.best, self.within_noise
        columns: dict[str, Callable[[RaceRun], str]] = {
            "optimizer": lambda run: run.optimizer,
            "lr": lambda run: f"{run.lr:g}",
            "steps": lambda run: f"{run.steps:,}",
            "final loss": lambda run: f"{run.final_loss:.4g}",
            "valid loss": lambda run: f"{run.score:.4g}",
            "spread": lambda run: "" if run.diverged else f"±{run.spread:.2g}",
            "seconds": lambda run: f"{run.seconds:,.3f}",
            "state": lambda run: _in_units(run.state_bytes),
            "": lambda run: _remark(run, best, close),
        }
        have_one_length = all(run.steps == self.steps for run in self.runs)
        if have_one_length:
            del columns["steps"]
        if best.valid_loss is None:
            del columns["valid loss"]
        if not best.repeats:
            del columns["spread"]
        length = f"{self.steps:,}" if have_one_length else f"up to {self.steps:,}"
        title = f"Race of {length} steps from a loss of {best.losses[0]:.4g}"
        title += f", the mean of {len(best.repeats)} seeds" if best.repeats else ""
        rows = [[cell(run) for cell in columns.values()] for run in self.runs]
        return ResultTable(title, list(columns), rows, list(self._verdict(best, close)))

    def _verdict(self, best: RaceRun, close: list[RaceRun]) -> Iterator[str]:
        """The winner, and each reason to doubt it."""
        if best.diverged:
            yield "Every run diverged: try smaller step sizes."
            return
        if best.valid_loss is None:
            measure = f"the mean loss of the last {final_steps(best.steps):,} steps"
        else:
            measure = "the validation loss" + (" of its averaged weights" if best.has_average else "")
        yield f"Best: {best.optimizer} at lr {best.lr:g}, by {measure}."
        grid = sorted({run.lr for run in self.runs if run.optimizer == best.optimizer})
        if len(grid) > 1 and best.lr > 0 and best.lr in (grid[0], grid[-1]):
            beyond = "smaller" if best.lr == grid[0] else "larger"
            yield f"That step size is at the edge of the grid: try {beyond} ones too."
        if close:
            more = f", and of {len(close) - 1} more" if len(close) > 1 else ""
            yield f"It is within the noise of {close[0].optimizer} at lr {close[0].lr:g}{more}."
        if best.valid_loss is None and any(run.has_average for run in self.runs):
            yield "The averaged weights were not judged: that needs validation batches, as valid=."


def final_steps(steps: int) -> int:
    """How many of a run's last losses are averaged: a tenth, or five if that is more, but at most half."""
    return min(max(steps // 10, _FEWEST_FINAL_STEPS), math.ceil(steps / 2))


def _rank(run: RaceRun) -> tuple[bool, float, int]:
    """Lower is better. Of two runs that ended early, the one that lasted longer wins."""
    return run.diverged, run.score, run.steps - len(run.losses)


def _remark(run: RaceRun, best: RaceRun, close: list[RaceRun]) -> str:
    if run.repeats and 0 < (failures := sum(repeat.diverged for repeat in run.repeats)) < len(run.repeats):
        return f"diverged in {failures} of {len(run.repeats)}"
    if len(run.losses) < run.steps:
        return f"diverged at step {len(run.losses):,}"
    if run.diverged:
        return "diverged"
    return "best" if run is best else "close" if run in close else ""


def _in_units(size: int) -> str:
    for unit, factor in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= factor:
            return f"{size / factor:.1f} {unit}"
    return f"{size} B"
