"""The three panels of a trace's picture: paths over contours, the loss, and the effective learning rates."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from torchhw.report.figures import literal
from torchhw.report.protocols import RunLike, SurfaceLike, TraceLike
from torchhw.report.trace_styles import staggered, styles_of

Limits = tuple[float, float] | None

_FAR = 1e30  # matplotlib overflows on a diverged run's numbers
_OPENING_ROWS = 3  # if every run diverged, the scale is that of the start and two steps
_FEW_STEPS = 3  # a trace this short is read point by point, so all of its points are in view
_CLOSE_UP_BOX = (0.56, 0.62, 0.42, 0.3)  # left, bottom, width and height, as shares of the paths' panel
_CLOSE_UP_SHARE = 0.1  # runs that span less of the panel than this are hard to tell apart
_RATE_MARKERS = 8  # about this many on a line
_GRID_POINTS = 101  # along each axis of the contours
# A contour has this share of the picture below it. Squaring crowds them round the minimum.
_CONTOUR_SHARES = np.linspace(0.08, 0.98, 14) ** 2
_FRAMES_AWAY = 5  # a run that has left the picture this far behind would only cross it in stripes
_PRECISION = 1e-16  # float64's: the loss's axis ends this far below its top
_DASHES: tuple[Any, ...] = ("-", "--", ":", "-.")  # one for each variable whose rate is drawn


class _Frame(NamedTuple):
    """The part of the first two variables, or of the only one, that the paths' panel shows."""

    low: np.ndarray  # the corners of the box round the paths
    high: np.ndarray
    margin: np.ndarray

    @classmethod
    def around(cls, points: np.ndarray) -> "_Frame":
        low, high = points.min(axis=0), points.max(axis=0)
        spans = high - low
        nothing_moved = not spans.any()
        least_margin = 0.5 * (1 + abs(low)) if nothing_moved else 0.1 * spans.max()
        return cls(low, high, np.maximum(0.15 * spans, least_margin))

    def widened(self, variable: int, least: float, greatest: float) -> "_Frame":
        """A frame that also holds this range of one variable."""
        low, high = self.low.copy(), self.high.copy()
        low[variable], high[variable] = min(low[variable], least), max(high[variable], greatest)
        return self._replace(low=low, high=high)

    def ticks(self) -> np.ndarray:
        """For each variable, evenly spaced values from edge to edge."""
        return np.linspace(self.low - self.margin, self.high + self.margin, _GRID_POINTS).T

    def rows_in_reach(self, points: np.ndarray) -> int:
        """How many points to draw: up to and with the first that is far outside."""
        distances = abs(points[:, : len(self.low)] - self.low)
        is_far = (distances > _FRAMES_AWAY * (self.high - self.low + 2 * self.margin)).any(axis=1)
        return int(is_far.argmax()) + 1 if is_far.any() else len(points)


def draw_paths(axes: Axes, trace: TraceLike, xlim: Limits = None, ylim: Limits = None) -> list[Line2D]:
    """Each run over the function's contours or, with one variable, over its graph. Returns their lines."""
    surface = trace.surface
    has_one_variable = len(surface.variables) == 1
    frame = _Frame.around(_rows_in_scale(trace, lambda run: run.points[:, :2]))
    ticks = frame.ticks()
    for variable, limits in enumerate((xlim, ylim)[: len(ticks)]):
        if limits is not None:
            ticks[variable] = np.linspace(*limits, _GRID_POINTS)
            frame = frame.widened(variable, *limits)
    across, *up = ticks
    if has_one_variable:
        _draw_graph(axes, surface, across)
    else:
        _draw_contours(axes, surface, across, *up)
    if ylim is not None:
        axes.set_ylim(*ylim)
    axes.set(xlim=(across[0], across[-1]), xlabel=literal(surface.variables[0]), title=_paths_title(surface))

    lines = []
    for run, style in zip(trace.runs.values(), styles_of(trace)):
        xy = np.column_stack([run.points, run.values]) if has_one_variable else run.points[:, :2]
        lines += axes.plot(*xy[: frame.rows_in_reach(run.points)].clip(-_FAR, _FAR).T, **style)
    start = np.asarray(lines[0].get_xydata())[0]
    axes.annotate("start", start, (5, 5), textcoords="offset points")
    return lines


def draw_close_up(axes: Axes, trace: TraceLike) -> None:
    """An inset of the runs that did not diverge, where the others have shrunk them to a speck."""
    calm = [(run, style) for run, style in zip(trace.runs.values(), styles_of(trace)) if not run.diverged]
    if not calm or len(trace.surface.variables) == 1:
        return
    frame = _Frame.around(np.concatenate([run.points[:, :2] for run, _ in calm]).clip(-_FAR, _FAR))
    across, up = frame.ticks()
    if np.ptp(across) > _CLOSE_UP_SHARE * np.ptp(axes.get_xlim()):
        return
    inset = axes.inset_axes(_CLOSE_UP_BOX)
    _draw_contours(inset, trace.surface, across, up)
    for run, style in calm:
        inset.plot(*run.points[:, :2].T, **style)
    inset.set(xlim=(across[0], across[-1]), ylabel="")
    inset.set_title("close-up of the start", fontsize="small", pad=3)
    inset.tick_params(labelsize="x-small")


def _paths_title(surface: SurfaceLike) -> str:
    title = f"Paths on {literal(surface.title, 40)}"
    if len(surface.variables) > 2:
        title += "\ncontours with the other variables at their start"
    return title


def _draw_graph(axes: Axes, surface: SurfaceLike, across: np.ndarray) -> None:
    axes.plot(across, _heights(surface, across), color="0.6")
    axes.set(ylim=axes.get_ylim(), ylabel="f")  # fixed now, so that a diverged run cannot stretch it


def _draw_contours(axes: Axes, surface: SurfaceLike, across: np.ndarray, up: np.ndarray) -> None:
    x, y = np.meshgrid(across, up)
    heights = _heights(surface, x, y)
    finite = heights[np.isfinite(heights)]
    levels = np.unique(np.quantile(finite, _CONTOUR_SHARES)) if len(finite) else finite
    if len(levels) > 1:
        axes.contour(x, y, heights, levels=levels, colors="0.78", linewidths=0.7, linestyles="solid")
    axes.set(ylim=(up[0], up[-1]), ylabel=literal(surface.variables[1]))


def _heights(surface: SurfaceLike, *grids: np.ndarray) -> np.ndarray:
    """The function on a grid of its first variables, with the others at their start."""
    points = np.repeat(np.array(surface.start, float)[:, None], grids[0].size, axis=1)
    points[: len(grids)] = [grid.ravel() for grid in grids]
    return surface.heights(points).reshape(grids[0].shape)


def draw_losses(axes: Axes, trace: TraceLike) -> None:
    """Each run's value on a log scale, measured from the lowest one if that is negative."""
    shown = _rows_in_scale(trace, lambda run: run.values)
    floor = min(0.0, shown.min())
    label = "f − the lowest value reached" if floor < 0 else "f"
    axes.set(yscale="log", title="Loss", xlabel="step", ylabel=label)
    heights = (shown - floor)[shown > floor]
    top = heights.max() if len(heights) else 1.0
    bottom = max(heights.min(initial=top), top * _PRECISION)
    axes.set_ylim(bottom / 3, top * 10)
    far_below, far_above = top * 1e-30, top * 1e10  # outside the panel, but finite on a log scale
    for run, style in zip(trace.runs.values(), styles_of(trace)):
        axes.plot((run.values - floor).clip(far_below, far_above), **style)
    axes.grid(alpha=0.25)


def draw_rates(axes: Axes, trace: TraceLike) -> None:
    """Each run's effective learning rates, with a kind of dash for each of the first variables."""
    for place, (run, style) in enumerate(zip(trace.runs.values(), styles_of(trace))):
        # Here whole runs often coincide, so their markers are set further apart.
        style["markevery"] = staggered(3 * place, len(run.values) // _RATE_MARKERS)
        for rates, dashes in zip(run.effective_lrs.T, _DASHES):
            positive = np.where(rates > 0, rates.clip(1 / _FAR, _FAR), np.nan)
            axes.plot(positive, linestyle=dashes, **style)
    if any((run.effective_lrs > 0).any() for run in trace.runs.values()):
        axes.set_yscale("log")
    axes.set(title="Effective learning rate", xlabel="step", ylabel="factor on the gradient")
    keys = [
        Line2D([], [], color="0.3", linestyle=dashes, label=f"of {literal(variable)}")
        for variable, dashes in zip(trace.surface.variables, _DASHES)
    ]
    axes.legend(handles=keys, loc="best")
    axes.grid(alpha=0.25)


def _rows_in_scale(trace: TraceLike, rows_of: Callable[[RunLike], np.ndarray]) -> np.ndarray:
    """The rows that set a panel's scale: all of a short trace's, or else those of the undiverged runs."""
    runs = trace.runs.values()
    is_short = all(len(run.values) <= _FEW_STEPS + 1 for run in runs)
    parts = [rows_of(run) for run in runs if is_short or not run.diverged]
    if not parts:
        parts = [rows_of(run)[:_OPENING_ROWS] for run in runs]
    return np.concatenate(parts).clip(-_FAR, _FAR)
