"""Pictures of a trace: paths over contours, the loss, and the effective learning rates."""

from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from torchhw.landscape import Trace
from torchhw.report.figures import (
    ANIMATIONS,
    literal,
    new_figure,
    require_picture_path,
    save_figure,
    style_of,
)
from torchhw.storage.files import PathLike, replacing

_DASHES: tuple[Any, ...] = ("-", "--", ":", "-.")
_FAR = 1e30  # matplotlib overflows on a diverged run's numbers
_MOST_FRAMES = 60


def plot_trace(trace: Trace, path: PathLike) -> None:
    figure = new_figure(13, 4.8)
    paths, losses, rates = figure.subplots(1, 3, width_ratios=(1.25, 1, 1))
    _draw_paths(paths, trace)
    _draw_losses(losses, trace)
    _draw_rates(rates, trace)
    for axes in (losses, rates):
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    _add_legend(figure, paths, columns=5)
    save_figure(figure, path)


def animate_trace(trace: Trace, path: PathLike) -> None:
    """A GIF of the paths as they grow."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from PIL import Image

    require_picture_path(path, ANIMATIONS)
    figure = new_figure(6.4, 5.6)
    axes, canvas = figure.subplots(), FigureCanvasAgg(figure)
    lines = _draw_paths(axes, trace)
    _add_legend(figure, axes, columns=2)
    counter = axes.text(0.02, 0.97, "", transform=axes.transAxes, va="top", bbox={"color": "white"})
    whole = [np.array(line.get_data()) for line in lines]
    for line in lines:
        line.set_data([], [])
        line.set_markevery([-1])
        line.set_markersize(7)
    canvas.draw()
    background, frames = canvas.copy_from_bbox(figure.bbox), []
    last = max(points.shape[1] for points in whole) - 1
    for step in np.unique(np.linspace(0, last, _MOST_FRAMES).round().astype(int)):
        canvas.restore_region(background)
        for line, points in zip(lines, whole):
            line.set_data(*points[:, : step + 1])
            axes.draw_artist(line)
        counter.set_text(f"step {step}")
        axes.draw_artist(counter)
        frames.append(
            Image.fromarray(np.asarray(canvas.buffer_rgba()))
            .convert("RGB")
            .quantize(method=Image.Quantize.FASTOCTREE)
        )
    with replacing(path) as draft:
        frames[0].save(draft, save_all=True, append_images=frames[1:], duration=100, loop=0, optimize=False)


def _add_legend(figure: Figure, axes: Axes, columns: int) -> None:
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=columns, frameon=False)


def _lines(trace: Trace) -> list[dict[str, Any]]:
    return [
        {
            **style_of(name, list(trace.runs)),
            "label": f"{literal(run.label)}, lr {run.settings['lr']:g}" + " (diverged)" * run.diverged,
            "markersize": 3.5,
            "markevery": _staggered(place, len(run.values) // 25),
            "linewidth": 0.8 if run.diverged else 1.4,
            "alpha": 0.6 if run.diverged else 0.9,
        }
        for place, (name, run) in enumerate(trace.runs.items())
    ]


def _staggered(place: int, spacing: int) -> tuple[int, int]:
    """Markers start at different steps, so that lines on top of each other all show."""
    return place % max(1, spacing), max(1, spacing)


def _in_scale(trace: Trace, field: str) -> np.ndarray:
    """The rows that set a plot's scale: all of a sound run, and of a diverged one only the start."""
    sound = any(not run.diverged for run in trace.runs.values())
    return np.concatenate(
        [
            getattr(run, field)[: None if not run.diverged else 1 if sound else 3]
            for run in trace.runs.values()
        ]
    ).clip(-_FAR, _FAR)


def _draw_paths(axes: Axes, trace: Trace) -> list[Line2D]:
    surface = trace.surface
    shown = _in_scale(trace, "points")[:, :2]
    low, high = shown.min(0), shown.max(0)
    margin = np.maximum(0.15 * (high - low), 0.1 * (high - low).max() or 0.5 * (1 + abs(low)))
    ticks = np.linspace(low - margin, high + margin, 101).T
    grid = np.array(np.meshgrid(*ticks))
    points = surface.starts(grid[0].size)
    points[:2] = torch.from_numpy(grid.reshape(len(grid), -1))
    with torch.no_grad():
        heights = surface.function(points).numpy().reshape(grid[0].shape)
    finite = heights[np.isfinite(heights)]
    if len(ticks) == 1:
        axes.plot(ticks[0], heights, color="0.6")
        axes.set(ylim=axes.get_ylim(), ylabel="f")
    else:
        levels = np.unique(np.quantile(finite, np.linspace(0.08, 0.98, 14) ** 2)) if len(finite) else finite
        if len(levels) > 1:
            axes.contour(*grid, heights, levels=levels, colors="0.78", linewidths=0.7, linestyles="solid")
        axes.set(ylim=ticks[1, [0, -1]], ylabel=literal(surface.variables[1]))
    note = "\ncontours with the other variables at their start" * (len(surface.variables) > 2)
    axes.set(
        xlim=ticks[0, [0, -1]],
        xlabel=literal(surface.variables[0]),
        title=f"Paths on {literal(surface.title, 40)}{note}",
    )
    lines = []
    for run, style in zip(trace.runs.values(), _lines(trace)):
        xy = np.column_stack([run.points, run.values])[:, :2]
        # A run that has left the picture far behind would only cross it in stripes.
        gone = np.flatnonzero((abs(xy[:, : len(low)] - low) > 5 * (high - low + 2 * margin)).any(1))
        lines += axes.plot(*xy[: gone[0] + 1 if len(gone) else None].clip(-_FAR, _FAR).T, **style)
    start = lines[0].get_xydata()[0]  # type: ignore[index]
    axes.annotate("start", start, (5, 5), textcoords="offset points")  # type: ignore[arg-type]
    return lines


def _draw_losses(axes: Axes, trace: Trace) -> None:
    shown = _in_scale(trace, "values")
    floor = min(0.0, shown.min())
    heights = (shown - floor)[shown > floor]
    axes.set(
        yscale="log", title="Loss", xlabel="step", ylabel="f − the lowest value reached" if floor else "f"
    )
    top = heights.max() if len(heights) else 1.0
    axes.set_ylim(max(heights.min(initial=top), top * 1e-16) / 3, top * 10)
    for run, style in zip(trace.runs.values(), _lines(trace)):
        axes.plot((run.values - floor).clip(top * 1e-30, top * 1e10), **style)
    axes.grid(alpha=0.25)


def _draw_rates(axes: Axes, trace: Trace) -> None:
    variables = trace.surface.variables[: len(_DASHES)]
    for place, (run, style) in enumerate(zip(trace.runs.values(), _lines(trace))):
        for rates, dashes in zip(run.effective_lrs.T, _DASHES):
            positive = np.where(rates > 0, rates.clip(1 / _FAR, _FAR), np.nan)
            style.update(linestyle=dashes, markevery=_staggered(3 * place, len(rates) // 8))
            axes.plot(positive, **style)
    if any((run.effective_lrs > 0).any() for run in trace.runs.values()):
        axes.set_yscale("log")
    axes.set(title="Effective learning rate", xlabel="step", ylabel="factor on the gradient")
    keys = [Line2D([], [], color="0.3", linestyle=dashes) for dashes in _DASHES[: len(variables)]]
    axes.legend(keys, [f"of {literal(name)}" for name in variables], loc="best")
    axes.grid(alpha=0.25)
