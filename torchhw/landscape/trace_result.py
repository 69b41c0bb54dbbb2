"""The results of a trace: each run's path, and the tables, the picture and the page that show them."""

import math
import shutil
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from torchhw.errors import InputError, require_count
from torchhw.landscape.sliders import Sliders
from torchhw.landscape.surface import Surface
from torchhw.landscape.variants import Variant
from torchhw.progress import Callback, silent
from torchhw.report.console import ResultTable, ShownAsTable, printable, table
from torchhw.report.trace_layout import checked_limits, point_text, settings_text, start_text
from torchhw.report.trace_page import Page, trace_page

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_HOW_TO_READ = "A row's gradient drives the next step. Its states and rates are from the step that led to it."
_POINT_DIGITS = 12  # enough to show the effect of eps
_GAP = 2  # between two columns of a table


@dataclass(frozen=True, repr=False)
class Path:
    """One optimizer's run. Row t of each array is after t steps, and the run ends at its last finite point.

    Attributes:
        label: The name of the optimizer's class.
        settings: The rule's hyperparameters, with the defaults filled in, and the decay if there is one.
        points: The points, as (step, variable).
        values: The function's value at each point.
        gradients: The gradient at each point, with the trace's noise if it has any. Row t drives step t + 1.
        states: Each of the rule's states as (step, variable), by the rule's own name for it.
        effective_lrs: The factor on the gradient in the step that led to each point, as (step, variable).
            It is lr for GD, and lr / sqrt(s + eps) for AdaGrad. Row 0 is NaN. For one of torch's
            optimizers it is the step over the gradient.
        diverged: Whether the value stopped being finite, grew to a million times the function's size near
            the start, or rose ever faster through the second half of the run and went on rising after it.
        outcome: "diverges" if it diverged. "converges" if there is no noise, and the gradient's norm stayed
            below 0.0001, and below that share of the first, through the last quarter of the run. Otherwise
            how the value changed in that quarter, such as "f × 0.53 in the last 12 steps".

    Example:
        >>> from torchhw.landscape import trace
        >>> path = trace("x^2", lr=0.25, steps=2, optimizers="momentum", momentum=0.5).runs["momentum"]
        >>> path.points.tolist()
        [[1.0], [0.5], [0.0]]
        >>> path.states["v"].tolist()
        [[0.0], [2.0], [2.0]]
    """

    label: str
    settings: dict[str, Any]
    points: np.ndarray
    values: np.ndarray
    gradients: np.ndarray
    states: dict[str, np.ndarray]
    effective_lrs: np.ndarray
    diverged: bool
    outcome: str

    @property
    def corrected_moments(self) -> dict[str, np.ndarray]:
        """Adam's and AdamW's moments after step k, without their bias: m / (1 - b1^k) and v / (1 - b2^k).

        Returns:
            "m" and "v", each as (step, variable), where row 0 is NaN. Nothing for another optimizer.
        """
        if self.label not in ("Adam", "AdamW") or not {"m", "v"} <= self.states.keys():
            return {}
        steps = np.arange(len(self.points), dtype=float)[:, None]
        steps[0] = np.nan
        betas = self.settings.get("betas", ())
        return {name: self.states[name] / (1 - beta**steps) for name, beta in zip(("m", "v"), betas)}

    def __repr__(self) -> str:
        end = f"f = {self.values[-1]:.4g} at {point_text(self.points[-1])} at step {len(self.points) - 1:,}"
        verdict = ", diverged" if self.diverged else ""
        return f"<Path of {self.label} ({settings_text(self.settings)}): {end}{verdict}>"


@dataclass(frozen=True, repr=False)
class Trace(ShownAsTable):
    """What `trace` returns: several optimizers' paths from one start. It shows as a table.

    Attributes:
        surface: The function and the start.
        runs: Each optimizer's `Path`, by its name in lower case. If it has several, their names add the
            settings that differ, as in "gd(lr=0.01)". torch's are named like "torch.Adam".
        steps: How many steps were asked for.
        variants: What makes each run, so that `page` can take it again under other settings.

    Example:
        >>> from torchhw.landscape import trace
        >>> traced = trace("bowl", lr=0.1, steps=10)
        >>> [name for name, path in traced.runs.items() if path.diverged]
        ['gd', 'momentum']
    """

    surface: Surface
    runs: dict[str, Path]
    steps: int
    variants: dict[str, Variant]

    def step_table(self, run: str | None = None, width: int | None = None) -> "StepTable":
        """List every step: its point, value and gradient, the rule's states, and the effective rates.

        Args:
            run: The name of one of `runs`. By default all are listed, one after another.
            width: The most characters in a line. Columns that do not fit go on in a further block below.
                By default it is the terminal's width, or 80 without a terminal.

        Returns:
            The table. It prints as text, and a notebook shows it as HTML.

        Raises:
            InputError: No run has this name.

        Example:
            >>> from torchhw.landscape import trace
            >>> trace("x^2", lr=0.25, steps=2, optimizers="gd").step_table(width=100)
            f(x) = x^2
            A row's gradient drives the next step. Its states and rates are from the step that led to it.
            <BLANKLINE>
            GD (lr 0.25)
            step  (x)     f       gradient  effective lr
            0     (1)     1       (2)
            1     (0.5)   0.25    (1)       (0.25)
            2     (0.25)  0.0625  (0.5)     (0.25)
        """
        if run is not None and run not in self.runs:
            raise InputError(f"there is no run {run!r}; the runs are {', '.join(self.runs)}")
        if width is not None:
            require_count("width", width)
        return StepTable(self.surface, list(self.runs.values()) if run is None else [self.runs[run]], width)

    def plot(
        self, xlim: tuple[float, float] | None = None, ylim: tuple[float, float] | None = None
    ) -> "Figure":
        """Draw the paths over the contours, the losses, and the effective learning rates if they vary.

        Args:
            xlim: The least and the greatest value of the first variable in the paths' panel.
            ylim: The same for the second variable or, if there is only one, for the function's value.

        Returns:
            The matplotlib Figure.

        Example:
            >>> from torchhw.landscape import trace
            >>> trace("bowl", steps=5).plot(xlim=(-10, 10)).savefig("paths.png")
        """
        from torchhw.report.trace_plot import trace_figure

        return trace_figure(self, xlim, ylim)

    def page(
        self,
        xlim: tuple[float, float] | None = None,
        ylim: tuple[float, float] | None = None,
        coefficient: str | None = None,
        callback: Callback = silent,
    ) -> Page:
        """Make a web page of the paths and losses, with sliders for the step size, coefficient and step.

        The sliders start at the traced settings. The paths at all their other stops are computed now.

        Args:
            xlim: The least and the greatest value of the first variable in the paths' panel. By default the
                panel fits the paths that are shown.
            ylim: The same for the second variable or, if there is only one, for the function's value.
            coefficient: The hyperparameter that the second slider sets. By default each optimizer's first of
                `momentum`, `gamma` and `betas`. Of a tuple, the first number is set.
            callback: Is told as each run's paths are done, and how many they are.

        Returns:
            The `Page`. It works offline, and is smaller than 20 MB: more steps or runs get fewer stops.

        Raises:
            InputError: There are too many steps even for the fewest stops, or no optimizer has `coefficient`.

        Example:
            >>> from torchhw.landscape import trace
            >>> trace("bowl", lr=0.01, optimizers=["gd", "momentum"]).page().save("bowl.html")
        """
        xlim, ylim = checked_limits("xlim", xlim), checked_limits("ylim", ylim)
        sliders = Sliders(self.surface, self.variants, self.steps, coefficient)
        return trace_page(self, sliders.explore(self.runs, callback), xlim, ylim)

    def _table(self) -> ResultTable:
        rows = [
            (
                run.label,
                settings_text(run.settings),
                point_text(run.points[-1]),
                f"{run.values[-1]:.4g}",
                run.outcome,
            )
            for run in self.runs.values()
        ]
        title = f"Trace of {self.surface.title} {start_text(self.surface)}"
        return ResultTable(title, ("optimizer", "settings", "last point", "last f", "outcome"), rows, left=3)


Column = list[str]  # its heading, and then a cell for each step


class StepTable:
    """What `Trace.step_table` returns."""

    def __init__(self, surface: Surface, runs: Sequence[Path], width: int | None) -> None:
        self._surface, self._runs, self._width = surface, runs, width

    def lines(self) -> Iterator[str]:
        """The table as text. Each block of columns begins with the step."""
        width = self._width or shutil.get_terminal_size().columns
        for sentence in self._explanation():
            yield from textwrap.wrap(printable(sentence), width)
        for run in self._runs:
            yield ""
            yield from textwrap.wrap(printable(_heading(run)), width)
            steps = _step_column(run)
            room = width - _width_of(steps)
            for place, block in enumerate(_blocks(self._columns(run, room), room)):
                if place:
                    yield ""
                header, *rows = zip(steps, *block)
                yield from table(header, rows, left=len(header))

    def __repr__(self) -> str:
        return "\n".join(self.lines())

    def _repr_html_(self) -> str:
        parts = []
        for run in self._runs:
            header, *rows = zip(_step_column(run), *self._columns(run, math.inf))
            notes = self._explanation() if run is self._runs[-1] else []
            parts.append(ResultTable(_heading(run), header, rows, notes, left=len(header)))
        return "".join(part.as_html(most_rows=len(part.rows)) for part in parts)

    def _explanation(self) -> list[str]:
        surface = self._surface
        noise = f"Each gradient includes noise of standard deviation {surface.noise:g}, seed {surface.seed}."
        function = f"f({', '.join(surface.variables)}) = {surface.title}"
        return [function, _HOW_TO_READ, *([noise] if surface.noise else [])]

    def _columns(self, run: Path, room: float) -> Iterator[Column]:
        """All columns but the step. A vector that is wider than `room` gets a column for each variable."""
        variables = self._surface.variables

        def vectors(name: str, array: np.ndarray, digits: int = 6, first_step: int = 0) -> list[Column]:
            rows = [[f"{number:.{digits}g}" for number in row] for row in array[first_step:].tolist()]
            name, blank = printable(name), [""] * first_step
            whole = [name or f"({', '.join(variables)})", *blank, *(f"({', '.join(row)})" for row in rows)]
            if _GAP + _width_of(whole) <= room:
                return [whole]
            return [
                [f"{name} of {variable}" if name else variable, *blank, *(row[place] for row in rows)]
                for place, variable in enumerate(variables)
            ]

        yield from vectors("", run.points, _POINT_DIGITS)
        yield ["f", *(f"{value:.6g}" for value in run.values)]
        yield from vectors("gradient", run.gradients)
        for name, state in run.states.items():
            yield from vectors(name, state)
        for name, moment in run.corrected_moments.items():
            yield from vectors(f"{name} corrected", moment, first_step=1)
        yield from vectors("effective lr", run.effective_lrs, first_step=1)


def _heading(run: Path) -> str:
    return f"{run.label} ({settings_text(run.settings)}){': DIVERGED' if run.diverged else ''}"


def _step_column(run: Path) -> Column:
    return ["step", *map(str, range(len(run.values)))]


def _width_of(column: Column) -> int:
    return max(map(len, column))


def _blocks(columns: Iterator[Column], room: int) -> Iterator[list[Column]]:
    """Group the columns in their order, with as many in each group as fit into `room` characters."""
    block: list[Column] = []
    used = 0
    for column in columns:
        needed = _GAP + _width_of(column)
        if block and used + needed > room:
            yield block
            block, used = [], 0
        block.append(column)
        used += needed
    yield block
