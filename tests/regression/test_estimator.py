import math

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize
from sklearn.base import clone, is_regressor
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures, StandardScaler

from torchhw import InputError
from torchhw.regression import Regressor, least_squares, polynomial_features, term_names

METHODS = ("exact", "bgd", "mbgd")


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


@given(st.integers(1, 6), st.integers(0, 4))
def test_features_are_scikit_learns(inputs, degree):
    X, theirs = normal(9, inputs), PolynomialFeatures(degree)
    assert polynomial_features(X, degree) == pytest.approx(theirs.fit_transform(X))
    names = list("abcdef"[:inputs])
    assert term_names(names, degree) == [
        name.replace(" ", "*") for name in theirs.get_feature_names_out(names)
    ]


def test_features_of_many_rows_and_of_tensors():
    X = normal(70_001, 3)
    np.testing.assert_allclose(polynomial_features(X, 3), PolynomialFeatures(3).fit_transform(X))
    torch.testing.assert_close(
        polynomial_features(torch.tensor([[2.0, 3.0]]), 2), torch.tensor([[1.0, 2, 3, 4, 6, 9]])
    )
    assert term_names(["1", "a"], 1) == ["1", "(1)", "a"]


@pytest.mark.parametrize("link", ["identity", "exp"])
def test_the_classes_nest(link):
    X, y = normal(60, 2), np.exp(normal(60, seed=1) / 2)
    assert (polynomial_features(X, 3)[:, :6] == polynomial_features(X, 2)).all()
    assert (np.diff([Regressor(degree, link=link).fit(X, y).loss_ for degree in range(5)]) < 0).all()


@pytest.mark.parametrize(("rows", "inputs"), [(5, 2), (300, 70), (50_001, 7)])
def test_least_squares_is_numpys(rows, inputs):
    X, y = normal(rows, inputs), normal(rows, seed=1)
    assert least_squares(X, y) == pytest.approx(np.linalg.lstsq(np.c_[np.ones(rows), X], y)[0])
    assert least_squares(X, y, intercept=False)[1:] == pytest.approx(np.linalg.lstsq(X, y)[0])


def test_an_ill_conditioned_polynomial_with_a_huge_residual():
    """Alternating binomial coefficients of order 20 are orthogonal to every lower polynomial."""
    x = np.arange(21.0)
    y = np.polyval(np.ones(6), x) + 100 * np.array([(-1) ** i * math.comb(20, i) for i in range(21)])
    assert list(Regressor(5).fit(x, y).coefficients_.values()) == pytest.approx([1] * 6, rel=1e-8)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("X", "y", "options", "expected"),
    [
        ([100, 200, 300, 400], [250, 450, 650, 850], {}, [50, 2]),
        ([[0, 1, 1], [0, 1, 2], [0, 1, 3]], [3, 5, 7], {}, [1, 0, 0, 2]),
        ([[0.1, 1], [0.1, 2], [0.1, 3]], [3, 5, 7], {}, [1, 0, 2]),
        ([4, 5, 9], [1, 2, 6], {"degree": 0}, [3]),
        ([1, 2, 3], [[1], [2], [3]], {}, [0, 1]),
        ([1, 2], [3, 4], {"fit_intercept": False}, [0, 2.2]),
        ([1, 2, 3], [5, 5, 5], {}, [5, 0]),
        ([7], [2], {}, [2, 0]),
        ([0, 1, 0, 1], [1, 3, 1, 3], {"degree": 2}, [1, 2, 0]),
    ],
)
def test_known_answers(method, X, y, options, expected):
    model = Regressor(method=method, **options).fit(X, y)
    assert [model.intercept_, *model.coef_] == pytest.approx(expected, abs=1e-7)
    assert model.converged_


@pytest.mark.parametrize("method", METHODS)
def test_dependent_columns_are_named(method):
    x = np.array([0.1, 0.2, 0.3, 0.4])
    model = Regressor(method=method).fit(X := np.c_[x, x + 100], [1, 3, 2, 5])
    assert model.predict(X) == pytest.approx([1.1, 2.2, 3.3, 4.4])
    assert (model.loss_, model.dependent_) == (pytest.approx(0.675), {"x2": ["x1"]})


@given(st.integers(2, 40), st.integers(1, 5), st.integers(1, 12))
def test_any_rank_gives_the_projection(rows, rank, inputs):
    X, y = normal(rows, rank) @ normal(rank, inputs, seed=1), normal(rows, seed=2)
    full = np.c_[np.ones(rows), X]
    assert Regressor().fit(X, y).predict(X) == pytest.approx(
        full @ np.linalg.lstsq(full, y, rcond=1e-10)[0], abs=1e-7
    )


@pytest.mark.parametrize("method", ["bgd", "mbgd"])
@pytest.mark.parametrize("loss", ["squared", "quartic"])
@pytest.mark.parametrize("link", ["identity", "exp"])
@pytest.mark.parametrize("units", [1e-9, 1e9])
def test_any_units_and_correlation_need_no_tuning(method, loss, link, units):
    Z = normal(333, 3)
    y = np.exp(Z @ [0.5, -0.3, 0.2]) + 0.2 * normal(333, seed=1)
    power, predict = 2 if loss == "squared" else 4, np.exp if link == "exp" else np.asarray
    best = minimize(lambda w: np.mean((predict(w[0] + Z @ w[1:]) - y) ** power), np.zeros(4), tol=1e-10).fun
    X = (Z @ [[1, 1, 1], [0, 1e-3, 0], [0, 0, 1e-4]] + 1000) * [1e6, 1, 1e-6]
    model = Regressor(method=method, loss=loss, link=link).fit(X, y * units)
    assert model.converged_
    assert [model.loss_ / units**power, model.mean_loss(X, y * units) / units**power] == pytest.approx(
        [best] * 2, rel=1e-4
    )


def test_the_quartic_optimum():
    model = Regressor(0, loss="quartic").fit([1, 2, 3], [0, 0, 3])
    assert (model.intercept_, model.loss_) == pytest.approx((3 / (1 + 2 ** (1 / 3)), 4.67857890))
    assert model.best_loss_ is None


@pytest.mark.parametrize("loss", ["squared", "quartic"])
@pytest.mark.parametrize("intercept", [True, False])
def test_exact_growth_over_many_orders(loss, intercept):
    x = np.arange(30.0)
    model = Regressor(link="exp", loss=loss, fit_intercept=intercept).fit(x, np.exp(2 * intercept + 0.5 * x))
    assert model.converged_ and [model.intercept_, *model.coef_] == pytest.approx(
        [2 * intercept, 0.5], abs=1e-6
    )


def test_a_fit_cut_short_says_so():
    assert not Regressor(method="bgd", epochs=2).fit([0, 0.2, 0.4, 0.6], [1, 1.4, 1.8, 2.2]).converged_


def test_scikit_learn_accepts_it():
    X = normal(90, 2)
    y = X[:, 0] * X[:, 1] + 1
    assert is_regressor(Regressor()) and repr(clone(Regressor(2))) == "Regressor(degree=2)"
    assert cross_val_score(make_pipeline(StandardScaler(), Regressor(2)), X, y) == pytest.approx([1] * 5)
    search = GridSearchCV(Regressor(), {"degree": np.arange(3)}).fit(X, y)
    assert search.best_params_ == {"degree": 2}
    search.best_estimator_.save("m")
    assert (Regressor.load("m").predict(X) == search.predict(X)).all()


def test_data_frames_are_matched_by_name():
    frame = pd.DataFrame({"a": [1, 2, 4], "b": [1, 0, 0]})
    model = Regressor().fit(frame, frame.a - frame.b)
    assert model.predict(frame[["b", "a"]]) == pytest.approx([0, 2, 4])
    with pytest.raises(InputError, match="no column 'b'"):
        model.predict(frame[["a"]])


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: Regressor(5).fit(np.zeros((3, 100)), [1, 2, 3]), "96,560,646"),
        (lambda: polynomial_features(np.zeros((3, 100)), 5), "96,560,646"),
        (lambda: Regressor().fit([1, 2, math.nan, 4], [3, 5, 7, 9]), "row 2"),
        (lambda: least_squares([1, 2, math.inf, 4], [3, 5, 7, 9]), "row 2"),
        (lambda: Regressor().fit(pd.DataFrame({"a": pd.array([1, None]), "b": [1.0, 2]}), [1, 2]), "row 1"),
        (lambda: Regressor().fit(["a"], [1]), "real numbers"),
        (lambda: Regressor(method="exact", link="exp").fit([1], [1]), "closed form"),
        (lambda: Regressor(link="exp").fit([1, 2], [-1, 0]), "positive"),
        (lambda: Regressor(method="bgd", lr=5).fit([1, 2], [1, 3]), "lr=5"),
        (lambda: Regressor().predict([1]), "not fitted"),
    ],
)
def test_bad_input(call, cause):
    with pytest.raises(InputError, match=cause):
        call()
