from types import SimpleNamespace as Plain

import numpy as np
import pytest

from torchhw.report.fit_plot import fit_figure


def fit_of(inputs, held_out=None, degrees=()):
    """A model that predicts twice the sum of the inputs, where the truth is 1 more."""

    def predict(inputs):
        return 2 * inputs.reshape(len(inputs), -1).sum(axis=1)

    def rows(inputs):
        return Plain(inputs=np.array(inputs), targets=predict(np.array(inputs)) + 1)

    names = ["a", "b"][: len(inputs[0])]
    model = Plain(
        degree=1, loss="squared", n_features_in_=len(names), feature_names_in_=names, predict=predict
    )
    return Plain(
        model=model,
        target="y",
        training=rows(inputs),
        held_out=held_out and rows(held_out),
        degrees=[Plain(degree=n, loss=loss, holdout_loss=held) for n, (loss, held) in enumerate(degrees)],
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
    curve, _ = fit_figure(fit_of(np.arange(4000.0)[:, None])).axes
    (group,) = curve.collections
    assert (len(group.get_offsets()), group.get_label()) == (3000, "training (3,000 of 4,000)")
