"""The picture of a regression: the fit, its residuals or ROC curve, and the loss by degree."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from torchhw.report.figures import BLUE, ORANGE, VERMILION, literal, new_figure, save_figure
from torchhw.storage.files import PathLike

if TYPE_CHECKING:
    from torchhw.regression import Batch, TableFit

__all__ = ["fit_figure", "plot_fit"]

_MOST_POINTS = 3000  # of the training rows, and of the held-out rows; more would hide one another
_FEW_ROWS = 200  # a fit of fewer rows than this gets larger markers
_LINE_POINTS = 200
_MOST_CURVES = 8  # more levels than this cannot be told apart by colour
_MOST_TICKS = 20
_PLAIN_POWERS = (-3, 6)  # of ten. Beyond them, as for small rates, the ticks' labels would touch
_MOST_BANDS, _ROWS_IN_A_BAND = 8, 20  # for the spread of the residuals
_JITTER = 0.25  # how far a level's points are spread to either side
_TRAINING: dict[str, Any] = {"label": "training", "color": BLUE, "marker": "o"}
_HELD_OUT: dict[str, Any] = {"label": "held out", "color": ORANGE, "marker": "^"}
_CROSS_VALIDATED: dict[str, Any] = {"label": "cross-validated", "color": "black", "marker": "s"}


class _Sample(NamedTuple):
    """Those of the training rows, or of the held-out rows, that are drawn."""

    inputs: np.ndarray
    targets: np.ndarray
    weights: np.ndarray | None
    predictions: np.ndarray
    style: dict[str, Any]


def plot_fit(fit: TableFit, path: PathLike) -> None:
    """Save the picture that `fit_figure` draws.

    Args:
        fit: What `torchhw.regression.fit_table` returned.
        path: A .png, .svg or .pdf file. It appears whole or not at all.

    Raises:
        InputError: The path has another ending.

    Example:
        >>> from pathlib import Path
        >>> from torchhw.regression import fit_table, read_table
        >>> from torchhw.report.fit_plot import plot_fit
        >>> _ = Path("line.csv").write_text("x,y\\n1,3\\n2,5\\n3,8\\n")
        >>> plot_fit(fit_table(read_table("line.csv"), "y"), "fit.png")
    """
    save_figure(fit_figure(fit), path)


def fit_figure(fit: TableFit) -> Figure:
    """Draw a regression's fit, its residuals and, if degrees were compared, the loss of each.

    With one numeric input, the fit is a curve through the data. With one numeric input and a category of up
    to eight levels, it is a curve for each level. With a category alone, it is a mark for each level.
    Otherwise the observed targets are drawn against the predicted ones. If there are more than 3,000 rows,
    a random 3,000 are shown.

    Over the residuals, dashed lines show twice the spread that the standard errors assume, and solid
    ones twice the spread that the rows have. Where they part, use robust standard errors. A logistic fit has
    an ROC curve in place of the residuals.

    Args:
        fit: What `torchhw.regression.fit_table` returned.

    Returns:
        The figure.

    Example:
        >>> from pathlib import Path
        >>> from torchhw.regression import fit_table, read_table
        >>> from torchhw.report.fit_plot import fit_figure
        >>> _ = Path("line.csv").write_text("x,y\\n1,3\\n2,5\\n3,8\\n")
        >>> figure = fit_figure(fit_table(read_table("line.csv"), "y", compare_degrees=True))
        >>> [axes.get_title() for axes in figure.axes]
        ['Fit', 'Residuals', 'Loss by degree']
    """
    compares_degrees = len(fit.degrees) > 1
    count = 3 if compares_degrees else 2
    figure = new_figure(4.8 * count, 4.2)
    panels = figure.subplots(1, count)
    groups = zip(
        fit.sample_batches(_MOST_POINTS),
        (fit.model.n_rows_ or 0, fit.model.n_held_out_),
        (_TRAINING, _HELD_OUT),
    )
    samples = [_sample(fit, *group) for group in groups]
    _draw_fit(panels[0], fit, samples)
    (_draw_roc if fit.model.loss == "logistic" else _draw_residuals)(panels[1], fit, samples)
    if compares_degrees:
        _draw_losses(panels[2], fit)
    return figure


def _sample(fit: TableFit, rows: Batch, total: int, group: dict[str, Any]) -> _Sample:
    marker_area = 30 if (fit.model.n_rows_ or 0) < _FEW_ROWS else 12
    style = group | {"s": marker_area, "alpha": 0.6, "linewidths": 0}
    if len(rows.targets) < total:
        style["label"] = f"{group['label']} ({len(rows.targets):,} of {total:,})"
    inputs = rows.inputs.values
    return _Sample(inputs, rows.targets, rows.weights, fit.model.predict_codes(inputs), style)


def _target_label(fit: TableFit) -> str:
    return literal(fit.model.scale_, 30)


def _across(parts: list[np.ndarray]) -> np.ndarray:
    """Evenly spaced numbers from the least to the greatest number in the arrays. NaN is ignored."""
    numbers = np.concatenate(parts)
    return np.linspace(np.nanmin(numbers), np.nanmax(numbers), _LINE_POINTS)


def _draw_fit(axes: Axes, fit: TableFit, samples: list[_Sample]) -> None:
    names, levels = list(getattr(fit.model, "feature_names_in_", [])), fit.model.levels_
    numbers = [place for place, name in enumerate(names) if name not in levels]
    level_counts = [len(each) for each in levels.values()]
    if len(names) == 1:
        (_draw_curve if numbers else _draw_levels)(axes, fit, samples)
    elif len(names) == 2 and len(numbers) == 1 and level_counts[0] <= _MOST_CURVES:
        _draw_curve_for_each_level(axes, fit, samples, numbers[0])
    else:
        _draw_observed_against_predicted(axes, fit, samples)


def _label_input(axes: Axes, fit: TableFit, place: int) -> None:
    name = fit.model.feature_names_in_[place]
    axes.set(title="Fit", xlabel=literal(name, 40), ylabel=_target_label(fit))
    if name in fit.model.dates_:  # matplotlib too counts days from 1970-01-01
        locator = AutoDateLocator(maxticks=8)
        axes.xaxis.set(major_locator=locator, major_formatter=ConciseDateFormatter(locator))


def _level_label(level: object) -> str:
    return literal(f"{level:.15g}" if isinstance(level, float) else str(level), 20)


def _draw_curve(axes: Axes, fit: TableFit, samples: list[_Sample]) -> None:
    for sample in samples:
        axes.scatter(sample.inputs.ravel(), sample.targets, **sample.style)
    axes.set_ylim(axes.get_ylim())  # fix the scale now, because a polynomial may swing far beyond the data
    line = _across([sample.inputs for sample in samples])
    axes.plot(
        line, fit.model.predict_codes(line[:, None]), color="black", label=f"degree {fit.model.degree_}"
    )
    _label_input(axes, fit, 0)
    axes.legend()


def _draw_curve_for_each_level(axes: Axes, fit: TableFit, samples: list[_Sample], number: int) -> None:
    """Draw each level's curve over the range of its rows. `number` is the numeric input's column, 0 or 1."""
    ((name, levels),), category = fit.model.levels_.items(), 1 - number
    for sample in samples:
        colours: dict[str, Any] = {"color": [f"C{code:.0f}" for code in sample.inputs[:, category]]}
        axes.scatter(sample.inputs[:, number], sample.targets, **sample.style | colours)
    axes.set_ylim(axes.get_ylim())
    inputs = np.concatenate([sample.inputs for sample in samples])
    curves, labels = [], []
    for code in np.unique(inputs[:, category]).astype(int):
        line = np.full((_LINE_POINTS, 2), float(code))
        line[:, number] = _across([inputs[inputs[:, category] == code, number]])
        curves += axes.plot(line[:, number], fit.model.predict_codes(line), color=f"C{code}")
        labels.append(_level_label(levels[code]))
    _label_input(axes, fit, number)
    axes.legend(curves, labels, title=literal(name, 20))


def _draw_levels(axes: Axes, fit: TableFit, samples: list[_Sample]) -> None:
    (levels,), random = fit.model.levels_.values(), np.random.default_rng(0)
    for sample in samples:
        jitter = random.uniform(-_JITTER, _JITTER, len(sample.targets))
        axes.scatter(sample.inputs.ravel() + jitter, sample.targets, **sample.style)
    codes = np.arange(len(levels), dtype=float)
    predictions = fit.model.predict_codes(codes[:, None])
    axes.hlines(predictions, codes - 1.4 * _JITTER, codes + 1.4 * _JITTER, color="black", label="prediction")
    stride = math.ceil(len(levels) / _MOST_TICKS)
    axes.set_xticks(codes[::stride], list(map(_level_label, levels[::stride])), rotation=30, ha="right")
    _label_input(axes, fit, 0)
    axes.legend()


def _draw_observed_against_predicted(axes: Axes, fit: TableFit, samples: list[_Sample]) -> None:
    for sample in samples:
        axes.scatter(sample.predictions, sample.targets, **sample.style)
    if are_outcomes := _are_outcomes(fit.model.loss, samples[0]):
        _draw_band_means(axes, samples[0])
    line = _across([sample.predictions for sample in samples])
    axes.plot(line, line, color="black", label="a perfect fit")
    axes.set(title="Fit", xlabel=f"predicted {_target_label(fit)}", ylabel=_target_label(fit))
    axes.ticklabel_format(scilimits=_PLAIN_POWERS)
    # Outcomes lie along the top and the bottom, so the legend stays between them.
    axes.legend(bbox_to_anchor=(0, 0.07, 1, 0.86) if are_outcomes else None, fontsize="small")


def _bands(predictions: np.ndarray) -> list[np.ndarray]:
    """The rows' numbers, in bands of about equal size from the lowest prediction to the highest."""
    count = min(_MOST_BANDS, max(1, len(predictions) // _ROWS_IN_A_BAND))
    edges = np.quantile(predictions, np.linspace(0, 1, count + 1)[1:-1])
    bands = np.searchsorted(edges, predictions)  # equal predictions share a band
    return [np.flatnonzero(bands == band) for band in np.unique(bands)]


def _draw_band_means(axes: Axes, rows: _Sample) -> None:
    """Draw the mean target in each band. A single yes or no shows little about a probability."""
    points = np.column_stack([rows.predictions, rows.targets])
    weights = np.ones(len(points)) if rows.weights is None else rows.weights
    means = [np.average(points[band], axis=0, weights=weights[band]) for band in _bands(rows.predictions)]
    axes.plot(*np.transpose(means), "s", color=VERMILION, label="mean of a band of rows")


def _residuals(loss: str, rows: _Sample) -> np.ndarray:
    """The residuals, scaled so that they would all have one spread if the loss suited the data."""
    weights, variances = 1.0 if rows.weights is None else rows.weights, rows.predictions
    with np.errstate(all="ignore"):  # a rate may have been rounded to 0
        return np.asarray(
            (rows.targets - rows.predictions) * np.sqrt(weights / (variances if loss == "poisson" else 1))
        )


def _are_outcomes(loss: str, rows: _Sample) -> bool:
    """Whether each row is one yes or no."""
    return loss == "logistic" and bool(np.isin(rows.targets, (0, 1)).all())


def _draw_roc(axes: Axes, fit: TableFit, samples: list[_Sample]) -> None:
    """For each threshold, the share of the yeses that are predicted above it against that of the noes."""
    for sample in samples:
        _, ranks = np.unique(-sample.predictions, return_inverse=True)  # equal predictions make one step
        weights = 1.0 if sample.weights is None else sample.weights
        noes, yeses = (
            np.bincount(ranks + 1, weights * x).cumsum() for x in (1 - sample.targets, sample.targets)
        )
        if noes[-1] and yeses[-1]:
            curve = noes / noes[-1], yeses / yeses[-1]
            label = f"{sample.style['label']}: area {np.trapezoid(curve[1], curve[0]):.3f}"
            axes.plot(*curve, color=sample.style["color"], label=label)
    axes.plot([0, 1], [0, 1], color="grey", linestyle="--", label="chance")
    axes.set(title="ROC curve", xlabel="false positive rate", ylabel="true positive rate")
    axes.legend(fontsize="small", loc="lower right")


def _draw_residuals(axes: Axes, fit: TableFit, samples: list[_Sample]) -> None:
    loss, training = fit.model.loss, samples[0]
    for sample in samples:
        style: dict[str, Any] = sample.style if len(samples) > 1 else {**sample.style, "label": None}
        axes.scatter(sample.predictions, _residuals(loss, sample), **style)
    axes.axhline(0, color="black", linewidth=1)
    is_pearson, bands = loss == "poisson", _bands(training.predictions)
    if len(bands) > 1:
        residuals = np.nan_to_num(_residuals(loss, training), posinf=0, neginf=0)
        assumed = 1.0 if is_pearson else _spread(residuals)
        if is_pearson and fit.model.errors in ("auto", "quasi"):
            assumed = math.sqrt(max(1.0, fit.model.dispersion_ or 0))
        centres = [np.median(training.predictions[band]) for band in bands]
        spreads = np.array([_spread(residuals[band]) for band in bands])
        for side, prefix in ((2, ""), (-2, "_")):  # the legend leaves out a label with an underscore
            axes.axhline(side * assumed, color="grey", linestyle="--", label=f"{prefix}2 × assumed spread")
            axes.plot(centres, side * spreads, ".-", color=VERMILION, label=f"{prefix}2 × observed spread")
    name = "Pearson residual" if is_pearson else "observed − predicted"
    ylabel = name if is_pearson or training.weights is None else f"({name}) × √weight"
    axes.set(title="Residuals", xlabel=f"predicted {_target_label(fit)}", ylabel=ylabel)
    axes.ticklabel_format(scilimits=_PLAIN_POWERS)
    if len(samples) > 1 or len(bands) > 1:
        axes.legend(fontsize="small")


def _spread(residuals: np.ndarray) -> float:
    return math.hypot(*residuals) / math.sqrt(len(residuals))


def _draw_losses(axes: Axes, fit: TableFit) -> None:
    degrees = [each.degree for each in fit.degrees]
    losses = [each.loss for each in fit.degrees]
    axes.plot(degrees, losses, **_TRAINING)
    if fit.model.n_held_out_:
        axes.plot(degrees, np.array([each.holdout_loss for each in fit.degrees]), **_HELD_OUT)
    if fit.degrees[0].cv_loss is not None:
        axes.plot(degrees, np.array([each.cv_loss for each in fit.degrees]), **_CROSS_VALIDATED)
        axes.axvline(fit.model.degree_, color="grey", linestyle=":", label="the fit's degree")
    axes.set(title="Loss by degree", xlabel="degree", ylabel=f"mean {fit.model.loss} loss")
    axes.set_yscale("log" if min(losses) > 0 else "linear")
    if min(losses) < 0 and (gain := losses[0] - min(losses)) > 0:
        # A linear scale cannot also show the losses of high degrees that have blown up.
        low = [np.nanmin(curve.get_ydata()) for curve in axes.lines if curve.get_marker() != "None"]
        axes.set_ylim(min(low) - gain / 4, max(low) + 2 * gain)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend()
