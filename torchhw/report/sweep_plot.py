"""The picture of a sweep: where each optimizer converges, how fast, and where it diverges."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, LogNorm
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from torchhw.landscape import Map, Sweep
from torchhw.report.figures import literal, new_figure, save_figure, style_of
from torchhw.storage.files import PathLike

_UNSETTLED, _DIVERGED = "#F2F2F2", "#A6A6A6"
_SPEEDS = "viridis_r"
_THEORY: dict[str, Any] = {"color": "black", "linestyle": "--", "linewidth": 1.5}
_BEST: dict[str, Any] = {
    "marker": "*",
    "markersize": 15,
    "markerfacecolor": "white",
    "markeredgecolor": "black",
    "linestyle": "",
}


def plot_sweep(sweep: Sweep, path: PathLike) -> None:
    columns = min(3, len(sweep.maps))
    rows = -(-len(sweep.maps) // columns)
    figure = new_figure(max(7.5, 4.3 * columns + 1), 3.5 * rows + 1)
    fewest = min(result.best["steps"] or sweep.steps for result in sweep.maps.values())
    scale = LogNorm(fewest, max(2 * fewest, sweep.steps))
    panels = [figure.add_subplot(rows, columns, place + 1) for place in range(len(sweep.maps))]
    for axes, (name, result) in zip(panels, sweep.maps.items()):
        color = style_of(name, list(sweep.maps))["color"]
        if result.coefficient:
            _draw_map(axes, result, scale)
        else:
            _draw_curve(axes, result, color, sweep.steps)
        best = result.best
        verdict = (
            f"best lr {best['lr']:.3g}, {best['steps']} step{'s' * (best['steps'] != 1)}"
            if best["lr"]
            else "none converged"
        )
        axes.set(xscale="log", xlim=_edges(result.lrs, log=True)[[0, -1]], xlabel="step size (lr)")
        axes.set_title(f"{literal(result.label)}: {verdict}")
        axes.spines[:].set(color=color, linewidth=2)
        if best["lr"]:
            axes.plot(best["lr"], best[result.coefficient or "steps"] or 0, clip_on=False, **_BEST)
    if any(result.coefficient for result in sweep.maps.values()):
        figure.colorbar(
            ScalarMappable(scale, _SPEEDS), ax=panels, label="steps to converge", shrink=0.8, format="%g"
        )
    keys = [
        Patch(facecolor=_UNSETTLED, edgecolor="0.6", label=f"not converged in {sweep.steps} steps"),
        Patch(facecolor=_DIVERGED, label="diverged"),
        Line2D([], [], label="best", **_BEST),
    ]
    if any(result.theory is not None for result in sweep.maps.values()):
        keys.append(Line2D([], [], label="limit in theory", **_THEORY))
    figure.legend(handles=keys, loc="outside lower center", ncols=4, frameon=False)
    figure.suptitle(
        f"{literal(sweep.surface.title, 40)}: steps until the gradient stays below "
        f"{sweep.tolerance:g} of its start"
    )
    save_figure(figure, path)


def _edges(centres: np.ndarray, log: bool = False) -> np.ndarray:
    if log:
        return np.asarray(np.exp(_edges(np.log(centres))))
    half = np.diff(centres) / 2 if len(centres) > 1 else np.array([0.025])
    return np.concatenate(
        [centres[:1] - half[0], centres[:-1] + half[: len(centres) - 1], centres[-1:] + half[-1]]
    )


def _shade(axes: Axes, result: Map, heights: np.ndarray) -> None:
    shades = np.where(np.isnan(result.steps), result.diverged, np.nan)
    colors = ListedColormap([_UNSETTLED, _DIVERGED])
    axes.pcolormesh(
        _edges(result.lrs, log=True), heights, shades, cmap=colors, vmin=0, vmax=1, rasterized=True
    )


def _draw_map(axes: Axes, result: Map, scale: LogNorm) -> None:
    heights = _edges(result.coefficients)
    _shade(axes, result, heights)
    axes.pcolormesh(
        _edges(result.lrs, log=True), heights, result.steps, cmap=_SPEEDS, norm=scale, rasterized=True
    )
    if result.theory is not None:
        axes.plot(result.theory, result.coefficients, **_THEORY)
    axes.set_ylabel(str(result.coefficient))


def _draw_curve(axes: Axes, result: Map, color: str, steps: int) -> None:
    _shade(axes, result, np.array([0, 1.05 * steps]))
    axes.plot(result.lrs, result.steps[0], color=color, marker=".", markersize=3)
    if result.theory is not None:
        axes.axvline(result.theory[0], **_THEORY)
    axes.set_ylabel("steps to converge")
