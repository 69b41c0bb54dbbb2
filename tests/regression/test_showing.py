import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

from torchhw import DivergenceError
from torchhw.regression import bgd, fit_table, mbgd, polynomial_features, predict_table, read_table

X, Y = [0.0, 1.0, 2.0], [0.0, 3.0, 0.0]  # the best line is y = 1, whose residuals 1, -2, 1 give the loss 2


@pytest.mark.parametrize("kind", [list, torch.tensor])
def test_a_fit_draws_its_losses_beside_the_closed_form(kind):
    fit = pickle.loads(pickle.dumps(bgd(kind(X), kind(Y), lr=0.1, epochs=9, seed=0)))
    curve, optimum = fit.plot().axes[0].lines
    assert list(curve.get_ydata()) == list(fit.losses)
    assert optimum.get_ydata()[0] == pytest.approx(2)
    assert "9 epochs" in repr(fit) and "<table>" in fit._repr_html_()


def test_no_optimum_is_drawn_where_none_is_known():
    assert len(bgd(X, Y, lr=0.001, epochs=9, loss="quartic").plot().axes[0].lines) == 1
    targets = np.array(Y)
    fit = bgd(X, targets, lr=0.1, epochs=9, seed=0)
    targets *= 2
    assert fit.best_loss is None or fit.best_loss == pytest.approx(2)  # never that of the changed data


def test_a_perfect_fits_optimum_does_not_set_the_scale():
    (axes,) = bgd([-1, 1], [-1, 3], lr=0.25, epochs=10, init=[0, 0]).plot().axes
    assert axes.get_yscale() == "log" and axes.get_ylim() == pytest.approx((5 / 4**10 / 2, 10))
    assert "below the picture" in axes.get_legend().get_texts()[-1].get_text()


def test_a_table_fit_shows_users_names_as_text():
    Path("t.csv").write_text("<b>x,<i>y,note\n1,3,a\n2,5,b\n3,NA,c\n4,9,d\n")
    fit = fit_table(read_table("t.csv"), "<i>y")
    lines, html = repr(fit).splitlines(), fit._repr_html_()
    assert [line.split()[:2] for line in lines[2:4]] == [["1", "1"], ["<b>x", "2"]]
    assert lines[-2].startswith("Left out column note: it has 3") and lines[-1].startswith("Skipped line")
    assert "&lt;b&gt;x" in html and "<b>x" not in html and "<i>" not in html
    assert [axes.get_title() for axes in fit.plot().axes] == ["Fit", "Residuals"]


def test_nothing_prints_at_length():
    Path("t.csv").write_text("x,y\n" + "".join(f"{n},{n % 7}\nNA,1\n" for n in range(450)))
    table = read_table("t.csv")
    fit = fit_table(table, "y", holdout=0.2)
    wide = bgd(np.eye(500), np.ones(500), lr=0.1, epochs=900)
    for result in (table, fit, predict_table(fit.model, table), wide):
        assert len(repr(result)) < 1000


def test_columns_that_are_used_as_they_are_get_no_name_of_an_input():
    text = repr(bgd(polynomial_features(X, 2), Y, lr=0.01, epochs=1, intercept=False))
    assert "X[:, 0]" in text and "X[:, 2]" in text and "x1" not in text


@pytest.mark.parametrize(("batch_size", "epochs"), [(None, 3), (None, 5000), (1, 5000)])
def test_a_divergence_keeps_its_history(batch_size, epochs):
    """Each step multiplies w - 1 by -3."""
    with pytest.raises(DivergenceError) as caught:
        mbgd([-1, 1], [-1, 1], 2.0, epochs, batch_size, intercept=False, init=[0], history=True)
    weights = caught.value.history.weights[:, 0]
    assert len(weights) > 3 and weights == pytest.approx(1 - (-3.0) ** np.arange(len(weights)))
