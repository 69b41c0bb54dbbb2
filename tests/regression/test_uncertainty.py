"""Standard errors, intervals, row weights, ridge and the choice of a degree."""

import math

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import sympy
from scipy.optimize import minimize
from sklearn.linear_model import Ridge
from sklearn.preprocessing import PolynomialFeatures

from torchhw import InputError
from torchhw.regression import Regressor

X4, Y4 = [1, 2, 3, 4], [3, 5, 7, 12]


def examples(rows=80, seed=0):
    random = np.random.default_rng(seed)
    Z = random.normal(size=(rows, 2))
    y = np.exp(1 + Z @ [0.4, -0.3]) + 0.3 * random.normal(size=rows)
    return Z * [3, 0.1] + [10, -1], y, random.uniform(0.2, 3, rows)


def weights_of(model):
    return np.r_[model.intercept_, model.coef_]


def test_known_answers():
    weighted = Regressor().fit(X4, Y4, sample_weight=[1, 1, 1, 5])
    assert weights_of(weighted) == pytest.approx([-0.97368421, 3.18421053])
    assert weighted.standard_errors_ == pytest.approx([1.48223553, 0.43241255])
    assert weights_of(Regressor(ridge=0.5).fit(X4, Y4)) == pytest.approx([1.91666667, 1.93333333])


@pytest.mark.parametrize("method", ["exact", "bgd"])
@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("is_weighted", [True, False])
def test_everything_is_statsmodels(method, intercept, is_weighted):
    (X, y, c), (new, _, new_c) = examples(), examples(9, seed=1)
    expand = PolynomialFeatures(2, include_bias=intercept).fit_transform
    model = Regressor(2, method, fit_intercept=intercept).fit(X, y, sample_weight=c if is_weighted else None)
    theirs, used = sm.WLS(y, expand(X), c if is_weighted else 1.0).fit(), slice(0 if intercept else 1, None)
    assert weights_of(model)[used] == pytest.approx(theirs.params)
    assert model.standard_errors_[used] == pytest.approx(theirs.bse, rel=1e-9)
    assert model.p_values_[used] == pytest.approx(theirs.pvalues, rel=1e-5, abs=0)
    assert model.intervals(0.9)[used] == pytest.approx(theirs.conf_int(0.1), rel=1e-5)
    expected = theirs.get_prediction(expand(new), weights=new_c).conf_int(obs=True, alpha=0.2)
    assert model.predict_interval(new, 0.8, new_c) == pytest.approx(expected)
    if intercept:
        assert (model.r2_, model.adjusted_r2_) == pytest.approx((theirs.rsquared, theirs.rsquared_adj))
        assert model.score(X, y, c if is_weighted else None) == pytest.approx(theirs.rsquared)


@pytest.mark.parametrize(("x", "degree"), [(np.arange(-88, -31) / 8, 10), (np.arange(1990.0, 2025), 5)])
def test_ill_conditioned_errors_are_those_of_exact_arithmetic(x, degree):
    y = np.round(1000 * np.sin(x / 2) + np.random.default_rng(0).normal(size=len(x)) * 10)
    terms = sympy.Matrix([[sympy.Rational(value) ** power for power in range(degree + 1)] for value in x])
    targets, inverse = sympy.Matrix([int(value) for value in y]), (terms.T * terms).inv()
    residuals = targets - terms * (inverse * (terms.T * targets))
    variance = residuals.dot(residuals) / (len(x) - degree - 1)
    expected = [math.sqrt(variance * entry) for entry in inverse.diagonal()]
    assert Regressor(degree).fit(x, y).standard_errors_ == pytest.approx(expected, rel=1e-10, abs=0)


def test_a_redundant_term_has_no_error_and_costs_no_freedom():
    X, y, _ = examples()
    model = Regressor().fit(np.c_[X[:, 0], 2 * X[:, 0], X[:, 1]], y)
    first, second, third = sm.OLS(y, sm.add_constant(X)).fit().bse
    assert model.standard_errors_ == pytest.approx([first, second, math.nan, third], nan_ok=True)
    assert repr(model.summary()).splitlines()[4].split() == ["x2", "0", "-", "-", "-", "-"]


@pytest.mark.filterwarnings("ignore::torchhw.regression.FitWarning")
@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"ridge": 0.1}, "ridge"),
        ({"link": "exp"}, "exp link"),
        ({"loss": "quartic"}, "quartic"),
        ({"degree": 3}, "degrees of freedom"),
        ({"degree": 5}, "degrees of freedom"),
        ({"method": "bgd", "epochs": 1}, "not converged"),
    ],
)
def test_where_there_is_no_uncertainty_it_says_why(options, why):
    model = Regressor(**options).fit(X4, Y4)
    assert model.standard_errors_ is model.p_values_ is model.adjusted_r2_ is None
    assert why in repr(model.summary()) and "std. error" not in repr(model.summary())
    for call in (model.intervals, lambda: model.predict_interval([1])):
        with pytest.raises(InputError, match=why):
            call()


def test_a_long_summary_is_cut_and_names_stay_text():
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"<b>g": random.integers(200, size=2000).astype(str)})
    summary = Regressor().fit(frame, random.normal(size=2000)).summary()
    assert len(summary.terms) == 200 and len(repr(summary).splitlines()) < 45
    assert "&lt;b&gt;g=1" in summary._repr_html_() and "<b>g" not in summary._repr_html_()


@pytest.mark.parametrize("method", ["auto", "bgd", "mbgd"])
@pytest.mark.parametrize("loss", ["squared", "quartic"])
@pytest.mark.parametrize("link", ["identity", "exp"])
def test_weights_and_ridge_by_every_method(method, loss, link):
    X, y, c = examples()
    mean = np.average(X, axis=0, weights=c)
    terms = PolynomialFeatures(2).fit_transform(
        (X - mean) / np.average((X - mean) ** 2, axis=0, weights=c) ** 0.5
    )
    power, predict = 2 if loss == "squared" else 4, np.exp if link == "exp" else np.asarray

    def objective(w):
        return np.average((predict(terms @ w) - y) ** power, weights=c) + 0.3 * w[1:] @ w[1:]

    best = minimize(objective, np.zeros(6), tol=1e-10)
    model = Regressor(2, method, loss, link, ridge=0.3).fit(X, y, sample_weight=c)
    assert model.converged_ and model.loss_ + model.penalty_ == pytest.approx(best.fun, rel=3e-5)
    assert model.predict(X) == pytest.approx(predict(terms @ best.x), abs=0.05 if method == "mbgd" else 1e-4)
    assert model.loss_ == pytest.approx(model.mean_loss(X, y, c))


@pytest.mark.filterwarnings("ignore::torchhw.regression.FitWarning")
@pytest.mark.parametrize("method", ["bgd", "mbgd"])
def test_weights_and_ridge_on_a_device(device, method):
    X, y, c = examples()
    losses = {device: [], "cpu": []}
    for at, reports in losses.items():
        model = Regressor(method=method, lr=0.1, epochs=3, ridge=0.3, device=at)
        model.fit(X, y, sample_weight=c, callback=reports.append)
    on_device, on_cpu = ([report.values["loss"] for report in reports] for reports in losses.values())
    assert on_device == pytest.approx(on_cpu, rel=1e-10)


@pytest.mark.parametrize("intercept", [True, False])
def test_ridge_is_scikit_learns_on_standardised_indicators_and_twins(intercept):
    X, y, _ = examples()
    frame = pd.DataFrame({"a": X[:, 0], "twin": X[:, 0], "g": np.resize(list("uuvw"), len(y))})
    numbers = pd.get_dummies(frame).to_numpy(float)
    theirs = Ridge(0.2 * len(y), fit_intercept=intercept).fit(numbers / numbers.std(axis=0), y)
    model = Regressor(ridge=0.2, fit_intercept=intercept).fit(frame, y)
    assert model.coef_[:2] == pytest.approx((theirs.coef_ / numbers.std(axis=0))[:2])
    assert model.predict(frame) == pytest.approx(theirs.predict(numbers / numbers.std(axis=0)))


@pytest.mark.parametrize("noise", [0, 0.3])
@pytest.mark.parametrize("degree", [0, 1, 2, 3, 5])
def test_auto_finds_the_degree_and_no_higher(degree, noise):
    for seed in range(8):
        random = np.random.default_rng(seed)
        x = random.uniform(-1, 1, 300)
        y = np.cos(degree * np.arccos(x)) + noise * random.normal(size=300)
        model = Regressor("auto").fit(2000 + 10 * x, y)
        assert (model.degree_, model.degree) == (degree, "auto")
    assert model.coef_ == pytest.approx(Regressor(degree).fit(2000 + 10 * x, y).coef_)


@pytest.mark.parametrize("seed", range(5))
def test_auto_keeps_an_effect_that_is_small_beside_the_folds_differences(seed):
    visits = sm.datasets.randhie.load_pandas().data
    assert sm.OLS(visits.mdvis, sm.add_constant(visits.disea)).fit().pvalues["disea"] < 1e-200
    assert Regressor("auto", seed=seed).fit(visits.disea, visits.mdvis).degree_ >= 1
    random = np.random.default_rng(seed)
    x = random.normal(size=5000)
    assert Regressor("auto").fit(x, 0.15 * x + random.normal(size=5000)).degree_ == 1


def test_row_weights_are_the_third_argument():
    assert Regressor().fit(X4, Y4, [1, 1, 1, 5]).coef_ == pytest.approx([3.18421053])
    with pytest.raises(InputError, match="names="):
        Regressor().fit([[1, 2], [3, 5]], [1, 2], ["2020", "2021"])


def test_auto_by_descent():
    x = np.linspace(-2, 2, 60)
    y = np.exp(1 - x * x) + 0.05 * np.random.default_rng(0).normal(size=60)
    assert Regressor("auto", link="exp", max_degree=4).fit(x, y).degree_ == 2


@pytest.mark.parametrize(("ridge", "loss"), [(0, "squared"), (0.1, "squared"), (0, "quartic")])
def test_a_fold_for_each_row_is_leave_one_out(ridge, loss):
    X, y, c = examples(12)
    model = Regressor(1, loss=loss, ridge=ridge, folds=12).fit(X, y, sample_weight=c)
    for score in model.degrees_:
        other = Regressor(score.degree, loss=loss, ridge=ridge)
        losses = [other.fit(X, y, sample_weight=c * ~out).mean_loss(X[out], y[out]) for out in np.eye(12) > 0]
        expected = np.average(losses, weights=c), np.std(losses, ddof=1) / math.sqrt(12)
        assert (score.cv_loss, score.cv_error) == pytest.approx(expected, rel=1e-5)
    assert [score.degree for score in model.degrees_] == [0, 1]


def test_auto_tries_no_more_terms_than_the_rows_can_bear():
    assert Regressor("auto").fit(range(6), [0, 1, 4, 9, 16, 25]).degrees_[-1].degree == 3
    assert Regressor("auto").fit([1, 2, 3], [3, 5, 7]).predict([10]) == pytest.approx([21])
    with pytest.raises(InputError, match="degrees cannot be compared"):
        Regressor("auto").fit([1, 2], [3, 5])


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: Regressor().fit(X4, Y4, sample_weight=[1, -1, 1, 1]), "negative"),
        (lambda: Regressor().fit(X4, Y4, sample_weight=[1, math.nan, 1, 1]), "sample_weight.*row 1"),
        (lambda: Regressor().fit(X4, Y4, sample_weight=[0] * 4), "zero for every row"),
        (lambda: Regressor(ridge=-1).fit(X4, Y4), "ridge"),
        (lambda: Regressor("best").fit(X4, Y4), "'auto'"),
        (lambda: Regressor("auto", folds=1).fit(X4, Y4), "folds"),
        (lambda: Regressor("auto", folds=5).fit(X4, Y4), "needs 5 rows"),
        (lambda: Regressor("auto").fit(X4, np.multiply(Y4, 1e-200)), "rescale the target"),
        (lambda: Regressor(9).fit(np.multiply(X4, 1e100), Y4), "overflow"),
        (lambda: Regressor(max_degree=3).fit(X4, Y4), "degree='auto'"),
        (lambda: Regressor().fit(X4, Y4).intervals(95), "below 1"),
    ],
)
def test_bad_input(call, cause):
    with pytest.raises(InputError, match=cause):
        call()
