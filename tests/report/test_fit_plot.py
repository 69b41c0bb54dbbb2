from types import SimpleNamespace as Plain

import numpy as np
import pandas as pd
import pytest

from torchhw.regression import Batch, DegreeScore, Regressor, fit_table, read_table
from torchhw.regression.batches import joined
from torchhw.report.fit_plot import fit_figure


def fit_of(inputs, held_out=None, degrees=()):
    """A model that predicts twice the sum of the inputs, where the truth is 1 more."""

    def predict(inputs):
        return 2 * inputs.reshape(len(inputs), -1).sum(axis=1)

    def rows(inputs):
        return Batch.of(inputs, predict(np.array(inputs)) + 1)

    names = ["a", "b"][: len(inputs[0])]
    model = Plain(
        degree_=1, loss="squared", feature_names_in_=names, levels_={}, dates_=[], predict_codes=predict
    )
    model.n_rows_, model.n_held_out_ = len(inputs), len(held_out or [])
    model.scale_ = "y"
    return Plain(
        model=model,
        sample_batches=lambda most: [rows(each[:most]) for each in (inputs, held_out) if each],
        degrees=[DegreeScore(n, n + 1, loss, held) for n, (loss, held) in enumerate(degrees)],
    )


def points(axes):
    return [sorted(group.get_offsets().tolist()) for group in axes.collections]


def test_one_input_with_held_out_rows_and_degrees():
    curve, residuals, losses = fit_figure(fit_of([[1], [2]], [[5]], [(4, 8), (1, 2)])).axes
    assert points(curve) == [[[1, 3], [2, 5]], [[5, 11]]]
    assert curve.lines[0].get_xydata()[[0, -1]].tolist() == [[1, 2], [5, 10]]
    assert points(residuals) == [[[2, 1], [4, 1]], [[10, 1]]]
    assert {line.get_label(): list(line.get_ydata()) for line in losses.lines} == {
        "training": [4, 1],
        "held out": [8, 2],
    }


def test_several_inputs_show_observed_against_predicted():
    fit, _ = fit_figure(fit_of([[1, 1], [2, 3]])).axes
    assert points(fit) == [[[4, 5], [10, 11]]]
    assert (fit.get_xlabel(), fit.get_ylabel()) == ("predicted y", "y")


@pytest.mark.parametrize(("least", "scale"), [(0, "linear"), (1e-9, "log")])
def test_a_loss_of_zero_stays_in_view(least, scale):
    _, _, losses = fit_figure(fit_of([[1], [2]], degrees=[(4, None), (least, None)])).axes
    assert losses.get_yscale() == scale


def test_many_rows_are_sampled_and_the_legend_says_so():
    curve, _ = fit_figure(fit_of([[x] for x in range(4000)])).axes
    (group,) = curve.collections
    assert (len(group.get_offsets()), group.get_label()) == (3000, "training (3,000 of 4,000)")


def first_panel(X, y):
    rows = joined([Batch.of(pd.DataFrame(X), y)])
    fit = Plain(model=Regressor().fit_batches([rows]), sample_batches=lambda _: [rows], degrees=[])
    return fit_figure(fit).axes[0]


def test_a_category_alone_has_a_mark_at_each_levels_mean():
    axes = first_panel({"g": ["b", "a", "b", "a"]}, [5, 1, 7, 3])
    assert [tick.get_text() for tick in axes.get_xticklabels()] == ["a", "b"]
    assert [mark[0, 1] for mark in axes.collections[-1].get_segments()] == pytest.approx([2, 6])


def test_a_category_beside_a_number_has_a_curve_for_each_level():
    axes = first_panel({"g": ["b", "_a", "b", "_a"], "x": [2, 0, 3, 1]}, [12, 0, 13, 1])
    assert [text.get_text() for text in axes.get_legend().get_texts()] == ["_a", "b"]
    ends = [line.get_xydata()[[0, -1]] for line in axes.lines]
    np.testing.assert_allclose(ends, [[[0, 0], [1, 1]], [[2, 12], [3, 13]]], atol=1e-12)


def test_a_date_is_labelled_as_one():
    axes = first_panel({"day": pd.to_datetime(["2001-01-01", "2003-01-01", "2006-01-01"])}, [1, 2, 4])
    assert "2003" in [tick.get_text() for tick in axes.get_xticklabels()]


def figure_of(columns, inputs=("x",), loss="squared", **options):
    pd.DataFrame(columns).to_csv("t.csv", index=False)
    return fit_table(read_table("t.csv"), "y", inputs, Regressor(loss=loss), **options).plot()


def spreads(figure):
    """The observed spread of each band, as a multiple of the assumed one."""
    lines = {line.get_label(): np.array(line.get_ydata()) for line in figure.axes[1].lines}
    return lines["2 × observed spread"] / lines["2 × assumed spread"][0]


def test_the_residuals_show_a_spread_that_the_standard_errors_do_not_assume():
    random = np.random.default_rng(0)
    x = random.uniform(1, 10, 3000)
    fanning = {"x": x, "y": x + x * random.normal(size=3000), "c": x**-2}
    assert spreads(figure_of(fanning))[[0, -1]] == pytest.approx([0.26, 1.55], rel=0.15)
    assert spreads(figure_of(fanning, weights="c")) == pytest.approx(1, abs=0.15)
    counts = random.poisson(np.exp(x / 3))
    assert spreads(figure_of({"x": x, "y": counts}, loss="poisson")) == pytest.approx(1, abs=0.15)
    assert spreads(figure_of({"x": x, "y": 4 * counts}, loss="poisson")) == pytest.approx(1, abs=0.15)


def test_a_formula_is_drawn_as_a_curve_over_its_column():
    axes = figure_of({"x": [1, 2, 4], "y": 3 * np.log([1, 2, 4])}, ["log(x)"]).axes[0]
    x, y = axes.lines[0].get_xydata().T
    assert axes.get_xlabel() == "x" and y == pytest.approx(3 * np.log(x), abs=1e-12)


def test_outcomes_are_averaged_in_bands_of_their_probabilities():
    random = np.random.default_rng(0)
    x, z = random.normal(size=(2, 3000))
    y = np.where(x + z + random.logistic(size=3000) > 0, "yes", "no")
    axes, _ = figure_of({"x": x, "z": z, "y": y}, ["x", "z"], "logistic").axes
    predicted, observed = axes.lines[0].get_xydata().T
    assert axes.get_xlabel() == "predicted P(y=yes)" and observed == pytest.approx(predicted, abs=0.06)
