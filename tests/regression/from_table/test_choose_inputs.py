"""Which columns a table's fit takes, in a short file and in one whose head misleads."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from hypothesis import given
from hypothesis import strategies as st

from torchhw import InputError
from torchhw.regression import Regressor, fit_table, read_table

LONG = 40_000  # rows, of which the head holds a fifth at most


def frame_with(rows=60, **columns):
    random = np.random.default_rng(0)
    x = random.normal(size=rows)
    return pd.DataFrame({"x": x, **columns, "y": 1 + 2 * x + random.normal(size=rows)})


def fit_of(frame, *arguments, **options):
    frame.to_csv("t.csv", index=False)
    return fit_table(read_table("t.csv"), "y", *arguments, **options)


def assert_same(fit, theirs):
    """statsmodels puts categories first, and spells their terms otherwise."""
    model = fit.model
    assert model.n_rows_ == theirs.nobs
    assert model.adjusted_r2_ == pytest.approx(theirs.rsquared_adj)
    order, their_order = np.argsort(list(model.coefficients_.values())), np.argsort(theirs.params.to_numpy())
    np.testing.assert_allclose(model.intervals()[order], theirs.conf_int().to_numpy()[their_order], rtol=1e-6)


def test_categories_booleans_and_weights_match_statsmodels():
    frame = frame_with(soil=["clay", "sand", "loam"] * 20, wet=[True] * 25 + [False] * 35, gears=[10, 9] * 30)
    frame["n"] = np.arange(60) % 7
    fit = fit_of(frame, categorical=["gears"], weights="n")
    assert fit.model.terms_ == ["1", "x", "soil=loam", "soil=sand", "wet=True", "gears=10"]
    assert fit.skipped == dict.fromkeys(range(2, 62, 7), "its weight, n, is 0")
    frame = frame[frame.n > 0]
    assert_same(fit, smf.wls("y ~ x + soil + wet + C(gears)", frame, weights=frame.n).fit())


@pytest.mark.parametrize(
    ("name", "cells", "why"),
    [
        ("id", range(60), "identifier"),
        ("PassengerId", range(60, 0, -1), "identifier"),
        ("store_id", [7, 12, 40] * 20, "identifier"),
        ("rownames", range(60), "identifier"),
        ("name", [f"car {n % 50}" for n in range(60)], "50 different values in 60 rows"),
        ("length", [f"{10 + n} mm" for n in range(60)], "60 rows, such as '10 mm'"),
        ("day", pd.date_range("2020-01-01", periods=60), "only if named"),
        ("rare", [1, None, None, None, None] * 12, "a value in 12 of 60 rows"),
        ("unit", ["kg"] * 60, "same text"),
        ("year", range(1, 61), None),
        ("acid", range(60), None),
        ("customerid", range(60), "identifier"),
        ("wine_no", range(60, 0, -1), "identifier"),
        ("week_no", range(60), None),
        ("mach_number", range(0, 120, 2), None),
        ("ID", np.linspace(0.5, 2, 60), None),  # an inner diameter
        ("index", [3, 5, 8] * 20, None),
        ("half", [1, None, 2, None] * 15, None),
    ],
)
def test_default_inputs(name, cells, why):
    fit = fit_of(frame_with(**{name: cells}))
    assert list(fit.model.feature_names_in_) == (["x"] if why else ["x", name])
    assert why in fit.ignored[name] if why else not fit.ignored


def test_a_named_date_is_in_days():
    Path("t.csv").write_text("on,y\n01/02/1970,63\n02/02/1970,65\n05/02/1970,71\n")
    with pytest.raises(InputError, match="dates="):
        fit_table(read_table("t.csv"), "y", ["on"])
    fit = fit_table(read_table("t.csv", dates="dmy"), "y", ["on"])
    assert fit.model.coefficients_ == pytest.approx({"1": 1, "on": 2})


def changing(first, later, at=LONG // 4):
    return [first(row) if row < at else later(row) for row in range(LONG)]


@pytest.mark.parametrize(
    ("cells", "formula"),
    [
        (changing(lambda row: row % 9, lambda row: None), "y ~ x"),
        (changing(lambda row: None, lambda row: row * 0.37), "y ~ x + z"),
        (changing(lambda row: None, lambda row: "abc"[row % 3]), "y ~ x + z"),
        (changing(lambda row: "ab"[row % 2], lambda row: None), "y ~ x"),
        (changing(lambda row: "ab"[row % 2], lambda row: f"w{row}"), "y ~ x"),
        (changing(lambda row: "a", lambda row: "ab"[row % 2]), "y ~ x + z"),
        (changing(lambda row: str(row % 2), lambda row: "ab"[row % 2]), "y ~ x + z"),
    ],
)
def test_the_whole_file_decides(cells, formula):
    frame = frame_with(LONG, z=cells)
    fit = fit_of(frame)
    assert list(fit.ignored) == ([] if "z" in formula else ["z"])
    assert_same(fit, smf.ols(formula, frame).fit())


@pytest.mark.parametrize("words", [range(LONG // 4), range(LONG - 5, LONG)])
def test_a_column_of_numbers_with_some_words_is_an_input_only_if_named(words):
    frame = frame_with(LONG, z=["pending" if row in words else row % 13 for row in range(LONG)])
    by_default = fit_of(frame)
    assert "words among its numbers, such as 'pending'" in by_default.ignored["z"]
    assert_same(by_default, smf.ols("y ~ x", frame).fit())
    fit = fit_of(frame, ["x", "z"])
    assert fit.n_skipped == len(words) and "'pending', not a number" in fit.skipped[words[0] + 2]
    assert_same(fit, smf.ols("y ~ x + z", frame.assign(z=pd.to_numeric(frame.z, "coerce"))).fit())


def test_one_word_among_very_many_different_numbers_is_seen(monkeypatch):
    monkeypatch.setattr("torchhw.tables.text_file.BLOCK_BYTES", 2**18)
    fit = fit_of(frame_with(LONG, z=[*np.arange(LONG - 1) / 7, "A-17"]))
    assert (list(fit.ignored), fit.model.n_rows_) == (["z"], LONG)


@pytest.mark.parametrize("categorical", [[], ["z"]])
def test_spellings_further_down_are_merged(categorical):
    frame = frame_with(LONG, z=changing(lambda row: ["north", "South"][row % 2], lambda row: "south."))
    frame.loc[LONG - 3 :, "z"] = ["East", "east", "East"]
    fit = fit_of(frame, categorical=categorical)
    assert fit.merged_levels == {"z": {"South": "south.", "east": "East"}}
    assert_same(fit, smf.ols("y ~ x + z", frame.assign(z=frame.z.str.lower().str.rstrip("."))).fit())


@given(st.lists(st.sampled_from("abc"), min_size=12, max_size=30), st.integers(0, 99))
def test_no_level_is_only_held_out(levels, seed):
    frame = frame_with(len(levels) + 1, g=[*levels, "rare"])
    fit = fit_of(frame, model=Regressor(seed=seed), holdout=0.4, categorical=["g"])
    assert set(fit.training.inputs[:, 1]) == set(range(len(set(frame.g))))
    assert len(fit.held_out.targets) == round(0.4 * len(frame))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"inputs": ["size"]}, "60 different values in 60 rows; categorical="),
        ({"weights": "x"}, r"t.csv, line 3: x is -0.13\d+, but a weight cannot be negative"),
        ({"weights": "y"}, "is the target"),
        ({"categorical": ["y"]}, "is the target"),
        ({"categorical": ["none"]}, "no column 'none'"),
    ],
)
def test_refusals(options, cause):
    with pytest.raises(InputError, match=cause):
        fit_of(frame_with(size=[f"{n} kg" for n in range(60)], z=range(60)), **options)
