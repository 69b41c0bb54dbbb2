"""The picture of a race: loss against step, and final loss against step size."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullLocator

from torchhw.report.figures import literal, new_figure, style_of
from torchhw.report.protocols import RaceLike, RaceRunLike

_MARGIN = 0.06  # of the losses' range, left free above and below
_HEADROOM = 0.5  # of the fall from the start to the lowest loss: how far above the start the frame may reach
_LOGARITHMIC_FROM = 10  # the ratio of the highest loss to the lowest
_STEPS_PER_SMOOTHED_STEP = 20
_MOST_LABELLED_LRS = 8
_CROSS_SPACING = 0.035  # of the panel's height, between two optimizers' rows of crosses


def race_figure(race: RaceLike) -> Figure:
    """Both panels share one scale of loss, which a run that blew up does not set."""
    figure = new_figure(12, 5.2)
    curves, finals = figure.subplots(1, 2, width_ratios=(1.3, 1), sharey=True)
    _frame_losses(curves, race.runs)
    names = list(dict.fromkeys(run.optimizer for run in race.runs))
    width = max(1, race.steps // _STEPS_PER_SMOOTHED_STEP)
    for place, name in enumerate(names):
        runs = sorted((run for run in race.runs if run.optimizer == name), key=lambda run: run.lr)
        style = style_of(name, names)
        _draw_curves(curves, runs, style, width)
        _draw_finals(finals, runs, style, place)
    if not race.best.diverged:
        ring = {"markersize": 15, "markerfacecolor": "none", "color": "black"}
        finals.plot(race.best.lr, race.best.final_loss, "o", label="the best run", **ring)
    _label_lrs(finals, sorted({run.lr for run in race.runs}))
    smoothing = f", averaged over {width} steps" if width > 1 else ""
    curves.set(title=f"Loss (bold: each optimizer's best{smoothing})", xlabel="step", ylabel="loss")
    curves.set_xlim(0, max(1, race.steps - 1))
    curves.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    finals.set(title=f"Final loss (×: diverged{_off_frame_note(finals, race.runs)})", xlabel="step size lr")
    finals.tick_params(labelleft=True)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    return figure


def _frame_losses(axes: Axes, runs: Sequence[RaceRunLike]) -> None:
    """From the lowest loss to a little above the start. If every run diverged, all of them."""
    sound = [run for run in runs if not run.diverged]
    losses = np.concatenate([run.losses for run in sound or runs])
    low, high, start = losses.min(), losses.max(), runs[0].losses[0]
    if sound:
        usual = max(start, min(float(np.quantile(run.losses, 0.9)) for run in sound))
        high = min(high, usual + _HEADROOM * (usual - low))
    high = min(high, np.finfo(np.float32).max)  # matplotlib overflows near float64's limit
    if low > 0 and high > _LOGARITHMIC_FROM * low:
        axes.set_yscale("log")
        margin = np.exp(_MARGIN * (np.log(high) - np.log(low)))
        axes.set_ylim(max(low / margin, np.finfo(float).tiny), high * margin)
    else:
        margin = _MARGIN * ((high - low) or abs(high) or 1)
        axes.set_ylim(low - margin, high + margin)


def _draw_curves(axes: Axes, runs: Sequence[RaceRunLike], style: dict[str, Any], width: int) -> None:
    """One optimizer's runs, faintly, and its best one in bold."""
    for run in runs:
        dashes = ":" if run.diverged else "-"
        axes.plot(
            run.losses, dashes, color=style["color"], linewidth=0.8, alpha=0.7 if run.diverged else 0.25
        )
    best = min(runs, key=lambda run: (run.diverged, run.final_loss))
    name = literal(best.optimizer, 40).lstrip("_")  # a legend hides a label that starts so
    if best.diverged:
        axes.plot([], [], ":", label=f"{name}: every run diverged", **style)
        return
    means = np.convolve(best.losses, np.full(width, 1 / width), mode="valid")
    middles = np.arange(len(means)) + (width - 1) / 2
    bold = {"linewidth": 2, "markevery": max(1, len(means) // 8), "zorder": 3}
    axes.plot(middles, means, label=f"{name}: best at lr {best.lr:g}", **bold, **style)


def _draw_finals(axes: Axes, runs: Sequence[RaceRunLike], style: dict[str, Any], place: int) -> None:
    """One optimizer's final losses. What has no place on the scale is marked in a row along the top."""
    axes.plot([run.lr for run in runs], [np.nan if run.diverged else run.final_loss for run in runs], **style)
    top = axes.get_ylim()[1]
    diverged = [run.lr for run in runs if run.diverged]
    too_high = [run.lr for run in runs if not run.diverged and run.final_loss > top]
    for lrs, marker in ((diverged, "x"), (too_high, r"$\uparrow$")):
        heights = [1 - _CROSS_SPACING * (place + 1)] * len(lrs)
        look = {"color": style["color"], "markersize": 8, "markeredgewidth": 2 if marker == "x" else 0.5}
        axes.plot(lrs, heights, linestyle="", marker=marker, transform=axes.get_xaxis_transform(), **look)


def _off_frame_note(axes: Axes, runs: Sequence[RaceRunLike]) -> str:
    top = axes.get_ylim()[1]
    return "; ↑: above the frame" if any(not run.diverged and run.final_loss > top for run in runs) else ""


def _label_lrs(axes: Axes, lrs: list[float]) -> None:
    if lrs[0] > 0:
        axes.set_xscale("log")
        axes.set_xlim(lrs[0] / 2, lrs[-1] * 2)
    else:
        smallest = min(filter(None, lrs), default=1.0)
        axes.set_xscale("symlog", linthresh=smallest)
        axes.set_xlim(-smallest / 3, max(smallest, lrs[-1]) * 2)
    if len(lrs) <= _MOST_LABELLED_LRS:
        axes.set_xticks(lrs, [f"{lr:.3g}" for lr in lrs])
        axes.xaxis.set_minor_locator(NullLocator())
