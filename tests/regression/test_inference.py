"""Tests of inputs, likelihoods, exposures and quasi errors, against statsmodels."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score
from sklearn.utils.estimator_checks import check_estimator

from torchhw import InputError
from torchhw.regression import Regressor, fit_table

X, COUNTS, YEARS = [1, 2, 3, 4, 5, 6], [0, 9, 1, 14, 3, 30], [1, 2, 1, 2, 1, 4]


def close(expected):
    return pytest.approx(np.asarray(expected, float), rel=1e-7, abs=1e-12)


def sample(seed, rows=150):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame({"x": random.uniform(1, 3, rows), "z": random.normal(5, 1, rows)})
    frame["g"], frame["c"] = random.choice([*"abc"], rows), random.integers(1, 4, rows)
    frame["years"], linear = random.uniform(0.5, 4, rows), 0.4 * frame.x - 0.3 * (frame.g == "b")
    frame["squared"] = linear + frame.x * random.normal(size=rows)
    frame["logistic"] = 1.0 * (linear + random.logistic(size=rows) > 0.7)
    frame["poisson"] = random.poisson(frame.years * np.exp(linear) * random.gamma(2, size=rows))
    return frame


def design(frame, terms):
    """The columns of terms that are named as ours are."""
    columns = {
        "1": 1.0,
        "x": frame.x,
        "z": frame.z,
        "x^2": frame.x**2,
        "z^2": frame.z**2,
        "log(x)": np.log(frame.x),
    }
    columns |= {f"g={level}": 1.0 * (frame.g == level) for level in "abc"}
    ones = np.ones(len(frame))
    return np.column_stack([np.prod([ones * columns[x] for x in term.split("*")], axis=0) for term in terms])


def in_statsmodels(frame, terms, loss, errors, weights):
    y, matrix, weights = frame[loss].to_numpy(), design(frame, terms), weights.to_numpy()
    if loss == "squared":
        return sm.WLS(y, matrix, weights).fit(
            cov_type="HC3" if errors == "robust" else "nonrobust", use_t=True
        )
    family = sm.families.Binomial() if loss == "logistic" else sm.families.Poisson()
    exposure = frame.years.to_numpy() if loss == "poisson" else None
    if errors == "robust":  # each row is one observation, whatever its weight
        return sm.GLM(y, matrix, family, exposure=exposure, var_weights=weights).fit(
            tol=1e-13, cov_type="HC0"
        )
    model = sm.GLM(y, matrix, family, exposure=exposure, freq_weights=weights)
    # Its covariance is of the step before the last, so it starts again from the answer.
    return model.fit(model.fit(tol=1e-13).params)


@pytest.mark.parametrize("loss", ["squared", "logistic", "poisson"])
@given(
    seed=st.integers(0, 99),
    errors=st.sampled_from(["auto", "classical", "robust"]),
    is_weighted=st.booleans(),
    shape=st.sampled_from(["plain", "quadratic", "formulas", "no intercept"]),
)
def test_every_new_figure_is_statsmodels(loss, seed, errors, is_weighted, shape):
    frame = sample(seed)
    inputs = ["x", "log(x)", "z", "g", "z*g"] if shape == "formulas" else ["x", "z", "g"]
    model = Regressor(
        1 + (shape == "quadratic"), loss=loss, errors=errors, fit_intercept=shape != "no intercept"
    )
    exposure = "years" if loss == "poisson" else None
    fit_table(frame, loss, inputs, model, weights="c" if is_weighted else None, exposure=exposure)
    model.save("m")
    model, first = Regressor.load("m"), int(shape == "no intercept")
    terms, weights = model.terms_[first:], frame.c if is_weighted else frame.c * 0 + 1
    theirs = in_statsmodels(frame, terms, loss, "classical", weights)
    assert [model.log_likelihood_, model.aic_] == close([theirs.llf, theirs.aic])
    assert model.deviance_ == close(theirs.ssr if loss == "squared" else theirs.deviance)
    if loss != "logistic":
        assert model.dispersion_ == close(
            theirs.scale if loss == "squared" else theirs.pearson_chi2 / theirs.df_resid
        )
    covariance = in_statsmodels(frame, terms, loss, errors, weights).cov_params()
    covariance *= max(1, model.dispersion_) if (loss, errors) == ("poisson", "auto") else 1
    assert model.covariance_[first:, first:] == pytest.approx(covariance, rel=1e-7, abs=1e-9)

    own = {"x": {"x", "x^2", "log(x)"}, "z": {"z", "z^2"}, "g": {"g=a", "g=b", "g=c"}}
    own |= {"z*g": {"z*g=b", "z*g=c"}} if shape == "formulas" else {}
    assert model.input_tests_.keys() == own.keys()
    for name, test in model.input_tests_.items():
        rows = np.eye(len(terms))[[term in own[name] for term in terms]]
        expected = theirs.wald_test(rows, cov_p=covariance, use_f=loss == "squared", scalar=True)
        assert list(test) == close([expected.statistic, len(rows), expected.pvalue])


@pytest.mark.parametrize("method", ["exact", "bgd"])
def test_the_worked_examples_of_counts(method):
    plain = Regressor(loss="poisson", method=method).fit(X, COUNTS)
    assert [plain.intercept_, *plain.coef_] == pytest.approx([0.16371407, 0.49950848], rel=1e-6)
    assert [plain.dispersion_, *plain.standard_errors_] == pytest.approx([7.46495089, 1.2934251, 0.26022316])
    rates = Regressor(loss="poisson", method=method).fit(X, COUNTS, exposure=YEARS)
    assert [rates.dispersion_, *rates.standard_errors_] == pytest.approx([2.45236398, 0.66606791, 0.13263973])
    assert [rates.deviance_, rates.log_likelihood_] == pytest.approx([12.6141169, -15.6965208])
    assert rates.predict([0, 1]) == pytest.approx(np.exp([0.5817015, 0.5817015 + 0.23918501]))
    assert "The dispersion is 2.45236, and the quasi" in repr(rates.summary())


def test_counts_that_vary_little_keep_their_classical_errors():
    model = Regressor(loss="poisson").fit(X, [0, 1, 1, 4, 6, 13])
    assert model.dispersion_ < 1 and model.standard_errors_ == pytest.approx([0.92399896, 0.17482447])


def test_noise_is_seldom_significant_in_overdispersed_counts():
    random, p_values = np.random.default_rng(0), []
    for _ in range(1000):
        counts = random.poisson(random.gamma(10 / 12, 12, 200))  # the variance is 13 times the mean
        p_values.append(Regressor(loss="poisson").fit(random.normal(size=200), counts).p_values_[1])
    assert 0.03 < np.mean(np.array(p_values) < 0.05) <= 0.07


@pytest.mark.parametrize(("loss", "y"), [("poisson", [3, 5, 4, 4, 2]), ("logistic", [0, 1, 1, 0, 0.5])])
def test_a_levels_only_row_has_no_robust_error(loss, y):
    model = Regressor(loss=loss, errors="robust").fit(pd.DataFrame({"g": [*"aaaab"]}), y)
    assert model.p_values_ is None and "single row" in model.no_uncertainty_


@pytest.mark.parametrize(
    ("errors", "meaning"), [("classical", "counts as c such rows"), ("robust", "as one observation")]
)
def test_the_report_says_what_a_weight_counts_as(errors, meaning):
    model = Regressor(loss="logistic", errors=errors)
    assert meaning in repr(model.fit([0, 0, 1, 1], [0, 1, 0, 1], [90, 70, 80, 100]).summary())
    assert meaning not in repr(model.fit([0, 0, 1, 1], [0, 1, 0, 1]).summary())


def test_held_out_rows_add_nothing_to_the_likelihood():
    frame = sample(0)
    fit = fit_table(frame, "poisson", ["x"], Regressor(loss="poisson"), 0.3, weights="c", exposure="years")
    kept = frame[frame.x.isin(fit.training.inputs[:, 0])]
    assert fit.model.aic_ == close(in_statsmodels(kept, ["1", "x"], "poisson", "auto", kept.c).aic)


def test_the_powers_of_a_year_are_tested_without_losing_digits():
    y = np.random.default_rng(0).normal(size=30)
    near, far = (Regressor(6).fit(start + np.arange(30), y).input_tests_["x1"] for start in (0, 2000))
    assert list(far) == close(near)


def test_where_the_figures_are_not_defined():
    for model in (Regressor(ridge=0.1), Regressor(loss="quartic")):
        model.fit(X, COUNTS)
        assert (model.aic_, model.covariance_, model.input_tests_) == (None, None, {})
    assert "dispersion" in Regressor(loss="poisson").fit([1, 2], [3, 4]).no_uncertainty_


@pytest.mark.parametrize(
    ("options", "exposure", "message"),
    [
        ({}, YEARS, "loss='poisson'"),
        ({"loss": "poisson"}, [1, 0, 1, 1, 1, 1], "is 0 at row 1"),
        ({"loss": "poisson"}, [-1, 1, 1, 1, 1, 1], "cannot be negative"),
        ({"loss": "poisson"}, [np.nan, 1, 1, 1, 1, 1], "exposure has a missing"),
        ({"errors": "quasi"}, None, "for the poisson loss"),
    ],
)
def test_refusals(options, exposure, message):
    with pytest.raises(InputError, match=message):
        Regressor(**options).fit(X, COUNTS, exposure=exposure)


def test_the_command_with_an_exposure(cli):
    pd.DataFrame({"x": [*X, 7], "y": [*COUNTS, 0], "years": [*YEARS, 0]}).to_csv("t", index=False)
    result = cli("regress", "fit", "t", "--target", "y", "--loss", "poisson", "--exposure", "years")
    assert (result["errors"], result["scale"], result["skipped_lines"]) == ("quasi", "y / years", [8])
    assert [result["dispersion"], result["deviance"]] == pytest.approx([2.45236398, 12.6141169])
    bounds = np.exp(0.23918501 + 1.959964 * 0.13263973 * np.array([-1, 1]))
    assert result["rate_ratio_intervals"]["x"] == pytest.approx(bounds)


@pytest.mark.parametrize("library", [pd, pl])
def test_the_table_of_weights_goes_into_a_frame(library):
    frame = sample(1)
    table = library.DataFrame(
        Regressor(loss="logistic").fit(frame[["x", "g"]], frame.logistic).summary().columns
    )
    theirs = in_statsmodels(frame, list(table["term"]), "logistic", "auto", frame.c * 0 + 1)
    assert table[["odds_ratio_lower", "odds_ratio_upper"]].to_numpy() == close(np.exp(theirs.conf_int()))
    assert table["p_value"].to_numpy() == close(theirs.pvalues)


def test_the_roc_curve_has_scikit_learns_area():
    frame = sample(2).round()  # so that predictions are tied
    fit = fit_table(frame, "logistic", ["x", "g"], Regressor(loss="logistic"), weights="c")
    area = roc_auc_score(frame.logistic, fit.model.predict(frame), sample_weight=frame.c)
    curve = fit.plot().axes[1].lines[0]
    assert curve.get_label() == f"training: area {area:.3f}"
    assert np.trapezoid(curve.get_ydata(), curve.get_xdata()) == pytest.approx(area)


@pytest.mark.filterwarnings("ignore")
def test_scikit_learns_checks_pass_with_the_poisson_loss():
    results = check_estimator(Regressor(loss="poisson"), on_fail=None)
    assert [each["check_name"] for each in results if each["status"] == "failed"] == ["check_fit1d"]
