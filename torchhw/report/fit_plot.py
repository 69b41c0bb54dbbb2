"""The picture of a regression: the fit, its residuals, and the loss by degree."""

import numpy as np
from matplotlib.ticker import MaxNLocator

from torchhw.regression.table_fit import TableFit
from torchhw.report.figures import BLUE, ORANGE, literal, new_figure, save_figure
from torchhw.storage.files import PathLike

_MOST_POINTS = 3000
_GROUPS = (("training", BLUE, "o"), ("held out", ORANGE, "^"))


def plot_fit(fit: TableFit, path: PathLike) -> None:
    model, target = fit.model, literal(fit.target, 30)
    count = 2 + (len(fit.degrees) > 1)
    figure = new_figure(4.8 * count, 4.2)
    curve, residuals, *by_degree = figure.subplots(1, count)
    size = 30 if len(fit.training.targets) < 200 else 12
    one_input, spans = model.n_features_in_ == 1, []
    for rows, (label, color, marker) in zip((fit.training, fit.held_out), _GROUPS):
        if rows is not None:
            shown = np.random.default_rng(0).permutation(len(rows.targets))[:_MOST_POINTS]
            inputs, targets = rows.inputs[shown], rows.targets[shown]
            predictions = model.predict(inputs)
            across = inputs[:, 0] if one_input else predictions
            label += f" ({len(shown):,} of {len(rows.targets):,})" * (len(shown) < len(rows.targets))
            for axes, x, y in ((curve, across, targets), (residuals, predictions, targets - predictions)):
                axes.scatter(x, y, s=size, color=color, marker=marker, alpha=0.6, linewidths=0, label=label)  # type: ignore[arg-type, unused-ignore]
            spans += [across.min(), across.max()]
    line = np.linspace(min(spans), max(spans), 200)
    if one_input:
        curve.set_ylim(curve.get_ylim())  # a wild polynomial must not set the scale
        curve.plot(line, model.predict(line), color="black", label=f"degree {model.degree}")
    else:
        curve.plot(line, line, color="black", label="a perfect fit")
    across_label = literal(model.feature_names_in_[0], 40) if one_input else f"predicted {target}"
    curve.set(title="Fit", xlabel=across_label, ylabel=target)
    curve.legend()
    residuals.axhline(0, color="black", linewidth=1)
    residuals.set(title="Residuals", xlabel=f"predicted {target}", ylabel="observed − predicted")
    for axes in by_degree:
        degrees, _, *losses = zip(*fit.degrees)
        for values, (label, color, marker) in zip(losses, _GROUPS):
            if values[0] is not None:
                axes.plot(degrees, values, color=color, marker=marker, label=label)
        axes.set(title="Loss by degree", xlabel="degree", ylabel=f"mean {model.loss} loss")
        axes.set_yscale("log" if min(losses[0]) > 0 else "linear")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.legend()
    save_figure(figure, path)
