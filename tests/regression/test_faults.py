"""Ways in which a fit could be quietly wrong."""

import pickle

import numpy as np
import pandas as pd
import pytest
import sklearn
import torch
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import GridSearchCV, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures, StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from torchhw import InputError
from torchhw.regression import FitWarning, Regressor, bgd, least_squares, polynomial_features

X4, Y4 = [1, 2, 3, 4], [3, 5, 7, 9]
MASKED = np.ma.array([3, 5, 100, 9], mask=[0, 0, 1, 0])
TAKERS = [Regressor().fit, Regressor().fit(X4, Y4).score, least_squares, lambda X, y: bgd(X, y, 0.01, 1)]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


@pytest.mark.parametrize("call", TAKERS)
@pytest.mark.parametrize(
    ("X", "y"), [(X4, MASKED), (MASKED, Y4), (list(MASKED[:, None]), Y4), (X4, list(MASKED))]
)
def test_a_masked_value_is_missing(call, X, y):
    with pytest.raises(InputError, match="row 2"):
        call(X, y)


def test_masks_on_weights_and_categories_and_a_mask_that_hides_nothing():
    with pytest.raises(InputError, match="row 2"):
        Regressor().fit(X4, Y4, sample_weight=MASKED)
    with pytest.raises(InputError, match="row 2"):
        Regressor(categorical=[0]).fit(MASKED, Y4)
    assert least_squares(np.ma.array(X4), np.ma.array(Y4)) == pytest.approx([1, 2])


@pytest.mark.parametrize("call", [*TAKERS, lambda X, c: Regressor().fit(X, Y4, sample_weight=c)])
def test_rows_out_of_step(call):
    X, y = pd.DataFrame({"x": X4}), pd.Series(Y4)
    with pytest.raises(InputError, match="same labels in another order"):
        call(X, y[::-1])
    call(X[::-1], y[::-1])
    call(X.set_axis([0, 2, 5, 7]), y)


@pytest.mark.parametrize("offset", [1e9, -1e12])
def test_a_large_offset_does_not_hide_a_wrong_slope(offset):
    x = np.linspace(0, 1, 50)
    assert not bgd(x, offset + 10 * x, 0.5, 240, seed=0).converged
    assert not bgd(x, offset + 10 * x, 0, 0, loss="quartic", init=[offset, 11]).converged
    done = bgd(x, offset + 10 * x, 0.5, 2000, seed=0)
    assert done.converged and done.weights[1] == pytest.approx(10, abs=0.01)


@pytest.mark.parametrize("options", [{"method": "bgd"}, {"method": "mbgd", "lr": 0.01}, {"link": "exp"}])
def test_a_fit_that_has_not_converged_warns_its_caller(options):
    with pytest.warns(FitWarning, match="not converged after 1 epochs") as caught:
        Regressor(epochs=1, **options).fit(X4, Y4)
    assert [warning.filename for warning in caught] == [__file__]


def two_humps(x):
    return np.exp(-4 * (x - 2) ** 2) + 1.3 * np.exp(-4 * (x - 8) ** 2)


@pytest.mark.parametrize("rows", [500, 5000])
@pytest.mark.parametrize(
    ("function", "degree", "least"),
    [(np.sin, 2, 0.325), (np.sin, 4, 0.195), (np.cos, 2, 0.375), (two_humps, 2, 0.063)],
)
def test_the_exp_link_finds_the_best_hump(function, degree, least, rows):
    """The bounds are just above the best of many runs of scipy's BFGS from random starts."""
    x = np.linspace(0, 10, rows)
    model = Regressor(degree, link="exp").fit(x, function(x))
    assert model.converged_ and model.loss_ <= least


@pytest.mark.parametrize("options", [{}, {"method": "bgd"}, {"fit_intercept": False}, {"degree": 2}])
def test_more_terms_than_rows_give_the_minimum_norm(options):
    model = Regressor(**options)
    X, y = normal(50, 400 if model.degree == 1 else 12) * 3 + 1, normal(50, seed=1)
    X[:, 0] *= 10
    terms = PolynomialFeatures(model.degree, include_bias=False).fit_transform(X)
    with pytest.warns(FitWarning, match="more terms than rows"):
        model.fit(X, y)
    theirs = LinearRegression(fit_intercept=model.fit_intercept).fit(terms, y)
    assert [model.intercept_, *model.coef_] == pytest.approx([theirs.intercept_, *theirs.coef_], abs=1e-8)
    assert model.dependent_ == {}


@pytest.mark.filterwarnings("ignore::torchhw.regression.FitWarning")
def test_the_minimum_norm_fit_goes_through_the_rows():
    assert least_squares([[0, 0], [1, 1]], [1, 3]) == pytest.approx([1, 1, 1])
    years = [1990, 2000, 2010, 2024]
    assert Regressor(8).fit(years, [1, 5, 2, 7]).predict(years) == pytest.approx([1, 5, 2, 7])


@pytest.mark.parametrize(
    "change", [{"link": "exp"}, {"degree": 3}, {"loss": "quartic"}, {"fit_intercept": False}, {"ridge": -1}]
)
def test_settings_changed_after_a_fit_change_nothing(change):
    def behaviour(model):
        return model.predict([4]).tolist(), model.mean_loss([4], [7]), model.equation(), repr(model.summary())

    model = Regressor().fit(X4, [3, 5, 7, 10])
    before = behaviour(model)
    model.set_params(**change).save("m")
    assert (
        behaviour(model)
        == behaviour(Regressor.load("m"))
        == behaviour(pickle.loads(pickle.dumps(model)))
        == before
    )


@pytest.mark.filterwarnings("ignore::torchhw.regression.FitWarning")
@pytest.mark.parametrize(
    "options",
    [{}, {"method": "mbgd"}, {"loss": "quartic"}, {"link": "exp"}, {"fit_intercept": False}, {"lr": 0.1}],
)
def test_the_gradient_norm_is_in_the_datas_units(options):
    X, y, c = normal(60, 2) * [1, 50] + 7, 100 + 30 * normal(60, seed=1), 1 + normal(60, seed=2) ** 2
    model = Regressor(2, epochs=2, **{"method": "bgd"} | options).fit(X, y, sample_weight=c)
    w = torch.tensor([model.intercept_, *model.coef_], requires_grad=True, dtype=torch.float64)
    linear = torch.from_numpy(PolynomialFeatures(2).fit_transform(X)) @ w
    residuals = (linear.exp() if model.link == "exp" else linear) - torch.from_numpy(y)
    (residuals.pow(4 if model.loss == "quartic" else 2) @ torch.from_numpy(c / c.sum())).backward()
    assert model.gradient_norm_ == pytest.approx(w.grad[0 if model.fit_intercept else 1 :].norm().item())


@pytest.mark.parametrize("ridge", [0, 0.5])
def test_the_closed_forms_gradient_is_measured(ridge):
    assert 0 < Regressor(2, ridge=ridge).fit(normal(60, 3), normal(60, seed=1)).gradient_norm_ < 1e-13


@pytest.mark.parametrize("degree", [0, 1, 3])
def test_gradients_flow_through_features_and_predictions(degree):
    X = torch.tensor([[0.0, 2.0], [-1.5, 0.5]], dtype=torch.float64, requires_grad=True)
    model = Regressor(degree, link="exp").fit(normal(40, 2) + 1, 3 + normal(40, seed=1))
    for function in (lambda X: polynomial_features(X, degree), model.predict):
        torch.testing.assert_close(function(X), function(X.detach()))
        assert function(X).requires_grad and torch.autograd.gradcheck(function, X)
    assert polynomial_features(X.float()[0], 2).dtype == torch.float32


def test_metadata_routing():
    X, c = normal(60, 2), 1 + normal(60, seed=2) ** 2
    y = X[:, 0] * X[:, 1] + 0.1 * normal(60, seed=1)
    search = GridSearchCV(make_pipeline(StandardScaler(), Regressor()), {"regressor__degree": [1, 2]})
    without = search.fit(X, y).best_score_
    with sklearn.config_context(enable_metadata_routing=True):
        assert search.fit(X, y).best_score_ == without
        ours, theirs = (
            cross_validate(
                model.set_fit_request(sample_weight=True).set_score_request(sample_weight="c"),
                X,
                y,
                params={"sample_weight": c, "c": c[::-1]},
            )["test_score"]
            for model in (Regressor(), LinearRegression())
        )
    assert ours == pytest.approx(theirs)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("model", [Regressor(), Regressor(method="bgd", ridge=0.01)], ids=repr)
def test_scikit_learns_checks(model):
    check_estimator(model, expected_failed_checks={"check_fit1d": "a vector is one input"})


def test_the_closed_form_needs_no_heavy_library(python):
    script = """if True:
        import sys
        from torchhw.regression import Regressor
        Regressor("auto").fit(range(9), [1, 3, 2, 5, 4, 7, 9, 8, 9]).summary()
        print({"torch", "numba", "sklearn", "pandas", "pyarrow", "scipy.stats"} & set(sys.modules))
    """
    assert python("-c", script).stdout == "set()\n"
