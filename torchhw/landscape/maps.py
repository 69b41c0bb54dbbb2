"""The results of a sweep."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from torchhw.landscape.surface import Surface
from torchhw.report.result_table import ResultTable, ShownAsTable

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, repr=False)
class Map:
    """One optimizer's results, in matrices with a row for each coefficient and a column for each step size.

    Attributes:
        label: The name of the optimizer's class.
        lrs: The columns' step sizes, rising.
        coefficient: What the rows vary: "momentum", "gamma" or "b1". None for a rule with none of these,
            which has one row.
        coefficients: The rows' values of it, rising.
        steps: How many steps each run took until its gradient was small for good; NaN if it never was.
        diverged: Whether each run diverged. A run may neither converge nor diverge.
        residuals: The norm of each run's last gradient, over that of the first.
        theory: For GD and Momentum on a convex quadratic, each row's limit of the step size,
            2 (1 + momentum) / L, where L is the greatest curvature. Otherwise None.

    Example:
        >>> from torchhw.landscape import sweep
        >>> gd = sweep("x^2", steps=50, optimizers="gd", lrs=[0.25, 0.5, 0.75, 1.25]).maps["gd"]
        >>> gd.steps.tolist()
        [[14.0, 1.0, 14.0, nan]]
        >>> gd.best
        {'lr': 0.5, 'steps': 1}
        >>> gd.limits.tolist(), gd.theory.tolist()
        ([0.75], [1.0])
    """

    label: str
    lrs: np.ndarray
    coefficient: str | None
    coefficients: np.ndarray
    steps: np.ndarray
    diverged: np.ndarray
    residuals: np.ndarray
    theory: np.ndarray | None

    def __repr__(self) -> str:
        runs, converged, diverged = _counts(self)
        return f"<Map of {self.label}: {runs} runs, {converged} converged, {diverged} diverged>"

    @property
    def best(self) -> dict[str, float | None]:
        """The setting that converges in the fewest steps; of equals, the one with the least residual.

        Returns:
            Its "lr", its coefficient by name if the rule has one, and its "steps". Each is None if no run
            converged.
        """
        ranking = np.lexsort((self.residuals.ravel(), self.steps.ravel()))  # by the last key, with NaN last
        row, column = np.unravel_index(ranking[0], self.steps.shape)
        setting: dict[str, float | None] = {"lr": float(self.lrs[column])}
        if self.coefficient:
            setting[self.coefficient] = float(self.coefficients[row])
        if np.isnan(self.steps[row, column]):
            return dict.fromkeys([*setting, "steps"])
        return setting | {"steps": int(self.steps[row, column])}

    @property
    def limits(self) -> np.ndarray:
        """The measured counterpart of `theory`.

        Returns:
            Each row's last step size before the first that diverges; NaN if none diverges, or the least does.
        """
        first_diverged = self.diverged.argmax(axis=1)  # 0 where there is none
        return np.where(first_diverged > 0, self.lrs[first_diverged - 1], np.nan)


@dataclass(frozen=True, repr=False)
class Sweep(ShownAsTable):
    """What `sweep` returns: a map of the hyperparameters for each optimizer. It shows as a table.

    Attributes:
        surface: The function and the start.
        steps: How many steps every run took.
        tolerance: The share of the first gradient's norm below which a gradient counts as small.
        maps: Each optimizer's `Map`, by its name in lower case.

    Example:
        >>> from torchhw.landscape import sweep
        >>> swept = sweep("bowl", steps=10, optimizers=["gd", "adam"])
        >>> {name: each.steps.shape for name, each in swept.maps.items()}
        {'gd': (1, 501), 'adam': (20, 501)}
    """

    surface: Surface
    steps: int
    tolerance: float
    maps: dict[str, Map]

    def plot(self) -> "Figure":
        """Draw where each optimizer converges, and how fast. Returns the matplotlib Figure."""
        from torchhw.report.sweep_plot import sweep_figure

        return sweep_figure(self)

    def _table(self) -> ResultTable:
        title = f"{self.surface.title}: steps until the gradient stays below {self.tolerance:g} of its start"
        header = ("optimizer", "runs", "converged", "diverged", "best lr", "with", "steps")
        rows = [(each.label, *_counts(each), *_best_cells(each)) for each in self.maps.values()]
        return ResultTable(title, header, rows)


def _counts(result: Map) -> list[str]:
    """How many runs there are, how many converged, and how many diverged."""
    converged = ~np.isnan(result.steps)
    return [f"{count:,}" for count in (result.steps.size, converged.sum(), result.diverged.sum())]


def _best_cells(result: Map) -> list[str]:
    """The best run's step size, coefficient and steps."""
    best = result.best
    if best["lr"] is None:
        return ["-", "", "-"]
    coefficient = f"{result.coefficient} {best[result.coefficient]:g}" if result.coefficient else ""
    return [f"{best['lr']:.4g}", coefficient, str(best["steps"])]
