"""A data frame is taken as a file is."""

import re

import numpy as np
import pandas as pd
import polars as pl
import pytest

from torchhw import InputError
from torchhw.regression import Regressor, fit_table, predict_table, read_table

DATA = {
    "wage": [9.0, 12.5, 0.0, 20.0, 15.5, 11.0, 30.0, 18.0, 14.0],
    "school": [10, 12, 9, 16, None, 11, 18, 14, 13],
    "sex": ["f", "m", "f", "m", "f", "f", "m", "f", "m"],
    "union": [True, False, False, True, False, True, False, False, True],
}
ARGUMENTS = {"target": "log(wage)", "inputs": ["school", "sex", "union"], "base": {"sex": "m"}}


@pytest.mark.parametrize(
    "frame",
    [
        pd.DataFrame(DATA, index=[*"ihgfedcba"]),
        pd.DataFrame(DATA).convert_dtypes(),
        pd.DataFrame(DATA).astype({"sex": "category", "school": object}),
        pd.DataFrame(DATA | {"school": [10, "12", 9, 16, "n/a", 11, 18, 14.0, 13]}),
        pl.DataFrame(DATA),
        pl.DataFrame(DATA).with_columns(pl.col("sex").cast(pl.Categorical)),
    ],
)
def test_the_fit_and_the_predictions_are_the_files(frame):
    pd.DataFrame(DATA).to_csv("t.csv", index=False)
    fit, expected = fit_table(frame, **ARGUMENTS), fit_table(read_table("t.csv"), **ARGUMENTS)
    assert fit.model.coefficients_ == pytest.approx(expected.model.coefficients_)
    assert fit.skipped == {line - 2: why for line, why in expected.skipped.items()} != {}
    assert "Skipped row 4: school is missing" in repr(fit) and len(fit.plot().axes) == 2
    predicted = predict_table(fit.model, frame, keep=["sex"], interval=0.9)
    np.testing.assert_allclose(predicted.lower, predict_table(fit.model, read_table("t.csv"), (), 0.9).lower)
    assert predicted.kept["sex"].to_pylist() == DATA["sex"] and list(predicted.skipped) == [4]


def test_a_categorical_type_is_a_category_and_a_period_a_date():
    frame = pd.DataFrame({"gears": pd.Categorical([4, 10, 4, 10, 5, 5]), "y": [1, 4, 2, 6, 3, 3.5]})
    frame["month"] = pd.period_range("1970-01", periods=6, freq="M")
    assert fit_table(frame, "y").model.terms_ == ["1", "gears=5", "gears=10"]
    assert fit_table(frame, "y", ["month"]).training.inputs[:2, 0].tolist() == [0, 31]


def test_advice_is_python_in_python_and_works():
    frame = pd.DataFrame({"x": [1, 2, -999, 3], "y": [2, 4, 5, 6]})
    with pytest.raises(InputError, match="line 2: x is -999") as error:
        fit_table(frame, "y")
    assert "--" not in str(error.value) and re.findall(r"missing=\S+(?=,)", str(error.value)) == [
        "missing=['-999']"
    ]
    assert fit_table(read_table(frame, missing=["-999"]), "y").model.coef_ == pytest.approx([2])
    with pytest.raises(InputError, match="separator= does not apply"):
        read_table(frame, separator=";")
    with pytest.raises(InputError, match="come from read_table; got str"):
        fit_table("t.csv", "y")


def test_a_fit_outlives_the_next_fit_of_its_model_and_a_failed_one_changes_nothing():
    frame, model = pd.DataFrame(DATA), Regressor()
    first = fit_table(frame, "wage", ["school"], model)
    report = repr(first)
    assert first.model is model
    model.warnings_.append("changed")
    with pytest.raises(InputError, match="no row can be held out"):
        fit_table(frame[:2], "wage", ["sex"], model, holdout=0.5, categorical=["sex"])
    assert model.terms_ == ["1", "school"]
    fit_table(frame, "school", ["sex"], model)
    assert repr(first) == report and first.model.terms_ != model.terms_
