"""What a trace's picture and its page share: the ranges of the axes, the contours, and the look of each run.

Nothing here draws, so neither matplotlib nor plotly is imported.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from torchhw.errors import InputError
from torchhw.report.figures import BLUE, GREEN, ORANGE, PURPLE, SKY, VERMILION, literal, style_of

if TYPE_CHECKING:
    from torchhw.landscape import Path as RunPath
    from torchhw.landscape import Surface, Trace
    from torchhw.report.trace_page import AnyCurve

Limits = tuple[float, float] | None

FAR = 1e30  # numbers are clipped to this size, because plotting libraries overflow on larger ones
_OPENING_ROWS = 3  # if every run diverged, the scale is that of the start and the first two steps
_FEW_STEPS = 3  # a trace this short is read point by point, so all of its points are in view
_GRID_POINTS = 101  # the contours come from a grid with this many points along each axis
_BATCH_COORDINATES = 50_000_000  # the grid is evaluated this many coordinates (400 MB) at a time
# Each contour has this share of the picture below it. Squaring puts more of them near the minimum.
_CONTOUR_SHARES = np.linspace(0.08, 0.98, 14) ** 2
_FRAMES_AWAY = 5  # a path is cut this many frames outside, since the rest would only cross it in stripes
_PRECISION = 1e-16  # a log scale ends at this share of its top, which is float64's precision
_ROUNDING = 1e-12  # a negative loss below this share of the first one is taken for a rounded zero
# A page frames whichever runs its reader ticks, so its script needs these too.
FRAMING = (FAR, _FEW_STEPS, _OPENING_ROWS, _FRAMES_AWAY, _PRECISION, _ROUNDING, _CONTOUR_SHARES.tolist())

# To find paths that hide one another, the frame is cut into cells about as wide as two lines.
_CELLS = 150  # along each axis
_MOST_SAMPLES = 2000  # a path is sampled at up to this many points to find the cells that it crosses
_HIDDEN_SHARE = 0.6  # two paths coincide if they have this share of the shorter one's cells in common
_MOST_LAYERS = 3
_MOST_LAYERED_RUNS = 8  # among more runs than this, wide lines would hide more than they show

_PATH_MARKERS = 25  # a line has about this many markers
# 8 and 9 share no factor, so stepping through both gives 72 different pairs: more than a trace has runs.
_COLORS = (BLUE, ORANGE, GREEN, PURPLE, VERMILION, SKY, "#000000", "#777777")
_MARKERS = "os^DvPX*<"
_ALWAYS_NAMED = ("lr", "decay", "momentum", "gamma", "betas")
_MOST_COORDINATES = 4  # a title or a table of results shows this many of a point's coordinates


class Frame(NamedTuple):
    """The part of the first two variables, or of the only one, that the paths' panel shows."""

    low: np.ndarray  # the corners
    high: np.ndarray

    @classmethod
    def around(cls, points: np.ndarray) -> Frame:
        """A frame that holds the points, with a margin."""
        low, high = points.min(axis=0), points.max(axis=0)
        spans = high - low
        nothing_moved = not spans.any()
        least_margin = 0.5 * (1 + abs(low)) if nothing_moved else 0.1 * spans.max()
        margin = np.maximum(0.15 * spans, least_margin)
        return cls(low - margin, high + margin)

    def limited(self, xlim: Limits, ylim: Limits) -> Frame:
        """The frame with the user's limits, where they are given, in place of its own."""
        edges = zip((xlim, ylim), zip(self.low, self.high))
        return Frame(*np.array([given or own for given, own in edges], float).T)

    def joined(self, other: Frame) -> Frame:
        return Frame(np.minimum(self.low, other.low), np.maximum(self.high, other.high))

    def ticks(self) -> np.ndarray:
        """For each variable, evenly spaced values from edge to edge."""
        return np.linspace(self.low, self.high, _GRID_POINTS).T

    def rows_in_reach(self, points: np.ndarray) -> int:
        """How many of a path's points to draw. The first one that is far outside the frame is the last."""
        distances = abs(points[:, : len(self.low)].clip(-FAR, FAR) - self.low)
        is_far = (distances > _FRAMES_AWAY * (self.high - self.low)).any(axis=1)
        return int(is_far.argmax()) + 1 if is_far.any() else len(points)


class LossScale(NamedTuple):
    """The axis of the losses. It is logarithmic, unless a loss is negative."""

    kind: Literal["log", "linear"]
    bottom: float
    top: float

    @classmethod
    def of(cls, runs: Collection[RunPath]) -> LossScale:
        shown = _rows_in_scale(runs, lambda run: run.values)
        if any(run.values.min() < -_ROUNDING * abs(run.values[0]) for run in runs):
            frame = Frame.around(shown[:, None])
            return cls("linear", frame.low[0], frame.high[0])
        positive = shown[shown > 0]
        top = positive.max() if len(positive) else 1.0
        return cls("log", max(positive.min(initial=top), top * _PRECISION) / 3, top * 10)


def checked_limits(name: str, limits: Sequence[float] | None) -> Limits:
    """The user's limits for an axis as two floats. `name` is what a refusal calls them."""
    if limits is None:
        return None
    refusal = InputError(f"{name} must be two finite numbers, the smaller first; got {limits!r}")
    try:
        least, greatest = map(float, limits)
    except (TypeError, ValueError):
        raise refusal from None
    if not -math.inf < least < greatest < math.inf:
        raise refusal
    return least, greatest


def points_in_scale(runs: Collection[AnyCurve]) -> np.ndarray:
    """The points that the frame must hold."""
    return _rows_in_scale(runs, lambda run: run.points[:, :2])


def _rows_in_scale(runs: Collection[AnyCurve], rows_of: Callable[[AnyCurve], np.ndarray]) -> np.ndarray:
    """The rows that set a panel's scale: all of a short trace's, or else those of the undiverged runs."""
    is_short = all(len(run.values) <= _FEW_STEPS + 1 for run in runs)
    parts = [rows_of(run) for run in runs if is_short or not run.diverged]
    if not parts:
        parts = [rows_of(run)[:_OPENING_ROWS] for run in runs]
    return np.concatenate(parts).clip(-FAR, FAR)


def heights_on(surface: Surface, *grids: np.ndarray) -> np.ndarray:
    """The function on a grid of its first variables, with the others at their start."""
    start, on_grid = np.array(surface.start, float)[:, None], np.array([grid.ravel() for grid in grids])
    batches = math.ceil(len(start) * grids[0].size / _BATCH_COORDINATES)
    heights = []
    for batch in np.array_split(on_grid, batches, axis=1):
        points = np.repeat(start, batch.shape[1], axis=1)
        points[: len(grids)] = batch
        heights.append(surface.heights(points))
    return np.concatenate(heights).reshape(grids[0].shape)


def contour_levels(heights: np.ndarray) -> np.ndarray:
    """The heights at which to draw contours, in rising order. A flat function has none."""
    finite = heights[np.isfinite(heights)]
    levels = np.unique(np.quantile(finite, _CONTOUR_SHARES)) if len(finite) else finite
    return levels if len(levels) > 1 else levels[:0]


def layers_above(runs: Sequence[AnyCurve], frame: Frame) -> list[int]:
    """For each path, how many later ones lie along it. It must be drawn that much wider to be seen."""
    if len(frame.low) == 1 or len(runs) > _MOST_LAYERED_RUNS:
        return [0] * len(runs)
    cells = [_cells_crossed(run.points[: frame.rows_in_reach(run.points), :2], frame) for run in runs]

    def coincide(one: set[complex], other: set[complex]) -> bool:
        return len(one & other) > max(1, _HIDDEN_SHARE * min(len(one), len(other)))

    counts = [sum(coincide(own, later) for later in cells[place + 1 :]) for place, own in enumerate(cells)]
    return [min(count, _MOST_LAYERS) for count in counts]


def _cells_crossed(points: np.ndarray, frame: Frame) -> set[complex]:
    """The cells that a path crosses, each as the complex number column + row·i."""
    if not len(points):
        return set()
    columns, rows = ((points.clip(-FAR, FAR) - frame.low) / (frame.high - frame.low) * _CELLS).T
    corners = columns + 1j * rows
    distances = np.concatenate([[0], abs(np.diff(corners)).cumsum()])
    samples = np.linspace(0, distances[-1], min(math.ceil(2 * distances[-1]), _MOST_SAMPLES))  # two per cell
    return set(np.interp(samples, distances, corners).round().tolist())


def styles_of(trace: Trace) -> list[dict[str, Any]]:
    """The style of each run's line. An optimizer has its usual colour, unless one runs several times."""
    runs = list(trace.runs.values())
    has_repeats = len({run.label for run in runs}) < len(runs)
    styles = []
    for place, (name, run) in enumerate(trace.runs.items()):
        if has_repeats or len(runs) > len(_COLORS):
            style = {"color": _COLORS[place % len(_COLORS)], "marker": _MARKERS[place % len(_MARKERS)]}
        else:
            style = style_of(name, list(trace.runs))
        markers = {"markersize": 3.5, "markevery": staggered(place, len(run.values) // _PATH_MARKERS)}
        weight = {"linewidth": 0.8, "alpha": 0.6} if run.diverged else {"linewidth": 1.4, "alpha": 0.9}
        styles.append({**style, **markers, **weight, "label": _label(run, runs)})
    return styles


def _label(run: RunPath, runs: Sequence[RunPath]) -> str:
    """A run's entry in the legend: its main settings, and any that tell it from a run of the same rule."""
    siblings = [other for other in runs if other.label == run.label and other is not run]
    parts = [literal(run.label)]
    for name, value in run.settings.items():
        differs = any(other.settings.get(name) != value for other in siblings)
        if name in _ALWAYS_NAMED or differs:
            parts.append(literal(f"{name} {value:g}" if isinstance(value, float) else f"{name} {value}"))
    label = ", ".join(parts)
    return f"{label} (diverged)" if run.diverged else label


def settings_text(settings: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} {value}" for name, value in settings.items())


def point_text(point: Sequence[float] | np.ndarray) -> str:
    shown = [f"{number:.4g}" for number in point[:_MOST_COORDINATES]]
    if len(point) > _MOST_COORDINATES:
        shown.append("…")
    return f"({', '.join(shown)})"


def start_text(surface: Surface) -> str:
    """The end of a trace's title, which gives its start and its noise."""
    noise = f", noise {surface.noise:g}, seed {surface.seed}" if surface.noise else ""
    return f"from {point_text(surface.start)}{noise}"


def staggered(place: int, spacing: int) -> tuple[int, int]:
    """A line's first marked step, and the spacing. Each line starts later, so no marker hides another."""
    spacing = max(1, spacing)
    return place % spacing, spacing
