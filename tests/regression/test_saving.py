"""Model files. Those in tests/stored were saved once, and must never be written again."""

import datetime as dt
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from sklearn.linear_model import Ridge

from torchhw import InputError
from torchhw.regression import Regressor

STORED = Path(__file__).parents[1] / "stored"
DAYS, SOLD = [0, 1, 3, 4, 7, 8, 9, 12], pd.Series([3, 8, 5, 11, 12, 13, 19, 17], name="sold")
FRAME = pd.DataFrame(
    {
        "day": [dt.date(1970, 1, 1) + dt.timedelta(days) for days in DAYS],
        "shop": ["café", "bar"] * 4,
        "tills": [2, 2, 10, 10, 2, 10, 2, 10],
        "sale": [False, False, True, False, True, True, False, False],
    }
)


def fitted():
    model = Regressor(categorical=["tills"]).fit(FRAME, SOLD)
    model.table_width_ = 5
    return model


def test_version_2():
    model = Regressor.load(STORED / "regression-2.safetensors")
    terms = np.c_[np.ones(8), DAYS, FRAME.shop == "café", FRAME.tills == 10, FRAME.sale]
    theirs = sm.OLS(SOLD.to_numpy(), terms).fit()
    assert model.terms_ == ["1", "day", "shop=café", "tills=10", "sale=True"]
    assert (model.target_name_, model.table_width_, model.dates_) == ("sold", 5, ["day"])
    assert model.predict(FRAME) == pytest.approx(theirs.fittedvalues)
    assert model.standard_errors_ == pytest.approx(theirs.bse)
    assert model.predict_interval(FRAME) == pytest.approx(theirs.get_prediction().conf_int(obs=True))


def test_version_3():
    """A logistic fit of words, with robust errors, formulas and a chosen base."""
    model = Regressor.load(STORED / "regression-3.safetensors")
    frame = pd.DataFrame({"age": np.arange(1.0, 25), "shop": ["café", "bar"] * 12})
    came_back = np.arange(24) % 5 < 2
    terms = np.c_[
        np.ones(24), np.log(frame.age), frame.shop == "bar", np.log(frame.age) * (frame.shop == "bar")
    ]
    theirs = sm.GLM(came_back, terms, sm.families.Binomial()).fit(cov_type="HC0", tol=1e-13)
    assert model.terms_ == ["1", "log(age)", "shop=bar", "log(age)*shop=bar"]
    assert (model.scale_, model.outcomes_, model.errors) == ("P(back=Yes)", ["No", "Yes"], "robust")
    assert model.predict(frame) == pytest.approx(theirs.fittedvalues)
    assert model.standard_errors_ == pytest.approx(theirs.bse)
    assert model.predict_interval(frame) == pytest.approx(theirs.get_prediction().conf_int())


def test_version_4():
    """Counts with an exposure, and the errors that allow for their dispersion."""
    model, years = Regressor.load(STORED / "regression-4.safetensors"), np.array([1, 2, 1, 4, 1, 3, 1, 2])
    terms = np.c_[np.ones(8), DAYS, FRAME.shop == "café"]
    theirs = sm.GLM(SOLD.to_numpy(), terms, sm.families.Poisson(), exposure=years).fit(tol=1e-13)
    assert model.predict(FRAME[["day", "shop"]]) == pytest.approx(theirs.fittedvalues / years)
    assert model.standard_errors_ == pytest.approx(theirs.bse * (theirs.pearson_chi2 / 5) ** 0.5)
    assert (model.exposure_name_, model.aic_) == ("years", pytest.approx(theirs.aic))


def test_counts_of_version_3_keep_their_classical_errors():
    model, terms = Regressor.load(STORED / "regression-3-counts.safetensors"), np.c_[np.ones(8), DAYS]
    theirs = sm.GLM(SOLD.to_numpy() ** 2, terms, sm.families.Poisson()).fit(tol=1e-13)
    assert model.standard_errors_ == pytest.approx(theirs.bse)
    assert model.aic_ is None and "AIC" not in repr(model.summary())


def test_models_that_gave_the_base_level_no_weight_predict_as_they_were_fitted():
    """Both lack an intercept. In the second, staff is twice tills, a relation that its file lacks."""
    terms = np.c_[DAYS, FRAME.shop == "café", FRAME.tills, FRAME.sale]
    ridge = Regressor.load(STORED / "regression-2-ridge.safetensors")
    theirs = Ridge(0.5 * 8, fit_intercept=False).fit(terms / terms.std(axis=0), SOLD)
    assert ridge.terms_ == ["1", "day", "shop=café", "tills", "sale=True"] and ridge.dates_ == ["day"]
    assert ridge.predict(FRAME) == pytest.approx(theirs.predict(terms / terms.std(axis=0)))
    Regressor.load(STORED / "regression-2-dependent.safetensors").save("again")
    for path in (STORED / "regression-2-dependent.safetensors", "again"):
        model, expected = Regressor.load(path), sm.OLS(SOLD, terms).fit().get_prediction().conf_int(obs=True)
        assert model.dependent_ == {"staff": ["tills"]}
        assert model.predict_interval(FRAME.assign(staff=7)) == pytest.approx(expected)


def test_version_1_has_no_intervals_and_can_be_saved_again():
    Regressor.load(STORED / "regression-1.safetensors").save("again")
    for path in (STORED / "regression-1.safetensors", "again"):
        model = Regressor.load(path)
        assert model.equation() == "y = 1 + 2 * x + 3 * x^2"
        assert model.standard_errors_ is None and "version 1" in repr(model.summary())
        with pytest.raises(InputError, match=r"version 1.*fit it again"):
            model.predict_interval([10])


@pytest.mark.parametrize("model", [fitted(), Regressor("auto", ridge=0.1).fit(FRAME, SOLD)])
def test_all_that_a_fit_found_comes_back(model):
    def found(model):
        return {name: repr(value) for name, value in vars(model).items() if name.endswith("_")}

    model.save("m")
    loaded = Regressor.load("m")
    assert found(loaded) == found(model) and repr(loaded.summary()) == repr(model.summary())
    assert (loaded.predict(FRAME) == model.predict(FRAME)).all()


@pytest.mark.parametrize(
    "change",
    [
        {"levels": {"1": ["bar"]}},
        {"dates": [9]},
        {"degree": 2},
        {"inputs": ["a"]},
        {"uncertainty": {}},
        {"formulas": [0, 1, 2, 9]},
        {"formulas": [0, 1, 2, "log(a)"]},
        {"formulas": [0]},
    ],
)
def test_a_file_that_contradicts_itself_is_damaged(change):
    fitted().save("m")
    with safe_open("m", "numpy") as file:
        metadata = file.metadata()
    save_file(
        load_file("m"), "bad", metadata | {"settings": json.dumps(json.loads(metadata["settings"]) | change)}
    )
    with pytest.raises(InputError, match="damaged"):
        Regressor.load("bad")


def saved_parts():
    Regressor().fit(FRAME.assign(staff=2 * FRAME.tills), SOLD).save("m")
    with safe_open("m", "numpy") as file:
        return load_file("m"), file.metadata()


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("name", ["weights", "centres", "scales", "covariance_root", "relations"])
def test_a_number_that_is_not_finite_is_damage(name, value):
    arrays, metadata = saved_parts()
    arrays[name].flat[0] = value
    save_file(arrays, "bad", metadata)
    with pytest.raises(InputError, match=r"damaged.*not all finite"):
        Regressor.load("bad")


def test_a_scale_of_zero_is_damage():
    arrays, metadata = saved_parts()
    save_file(arrays | {"scales": 0 * arrays["scales"]}, "bad", metadata)
    with pytest.raises(InputError, match=r"damaged.*scales"):
        Regressor.load("bad")


def test_any_setting_of_a_wrong_type_is_damage():
    arrays, metadata = saved_parts()
    described = json.loads(metadata["settings"])
    groups = [described, described["params"], described["results"], described["uncertainty"]]
    for group, name in [(each, key) for each in groups for key in each]:
        right = group[name]
        is_text = isinstance(right, str) or name in ("no_uncertainty_", "categorical", "exposure_name_")
        for wrong in ([[2.5]], 2.5 if is_text else "no"):
            group[name] = wrong
            save_file(arrays, "bad", metadata | {"settings": json.dumps(described)})
            with pytest.raises(InputError, match="damaged"):
                Regressor.load("bad")
        group[name] = right
