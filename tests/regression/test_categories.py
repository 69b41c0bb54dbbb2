"""Text, booleans and dates as inputs, against statsmodels and known answers."""

import datetime as dt
from itertools import combinations_with_replacement

import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.formula.api as smf
from hypothesis import given
from hypothesis import strategies as st

from torchhw import InputError
from torchhw.regression import Batch, Regressor
from torchhw.regression.polynomials.scaled import Basis
from torchhw.regression.polynomials.terms import number_of_terms


def plants(rows=120):
    random = np.random.default_rng(0)
    X = {
        "soil": random.choice(["sand", "clay", "loam"], rows).tolist(),
        "rain": random.normal(50, 10, rows).tolist(),
        "shade": (random.random(rows) < 0.4).tolist(),
    }
    return X, 5 + 0.1 * np.array(X["rain"]) + (np.array(X["soil"]) == "loam") + random.normal(size=rows)


def in_our_order(values, terms):
    def spelled(name):
        name = name.replace("[T.", "=").replace("]", "").replace("I(rain ** 2)", "rain^2")
        return frozenset(name.replace("Intercept", "1").split(":"))

    by_factors = {spelled(name): value for name, value in values.items()}
    assert len(by_factors) == len(terms)
    return [by_factors[frozenset(term.split("*"))] for term in terms]


FRAMES = {
    "pandas": pd.DataFrame,
    "objects": lambda X: pd.DataFrame(X, dtype=object),
    "nullable": lambda X: pd.DataFrame(X).convert_dtypes(),
    "own order": lambda X: pd.DataFrame(X).astype(
        {"soil": pd.CategoricalDtype(["sand", "bog", "loam", "clay"])}
    ),
    "polars": pl.DataFrame,
    "polars categories": lambda X: pl.DataFrame(X).cast({"soil": pl.Categorical}),
    "polars enum": lambda X: pl.DataFrame(X).cast({"soil": pl.Enum(["sand", "bog", "loam", "clay"])}),
}


@pytest.mark.parametrize("frame", FRAMES.values(), ids=FRAMES)
@pytest.mark.parametrize(
    ("degree", "formula"), [(1, "soil + rain + shade"), (2, "(soil + rain + shade) ** 2 + I(rain ** 2)")]
)
def test_the_fit_is_statsmodels(frame, degree, formula):
    X, y = plants()
    model = Regressor(degree).fit(frame(X), y)
    theirs = smf.ols(f"y ~ {formula}", pd.DataFrame(X | {"y": y})).fit()
    assert model.terms_[:5] == ["1", "soil=loam", "soil=sand", "rain", "shade=True"]
    assert list(model.coefficients_.values()) == pytest.approx(in_our_order(theirs.params, model.terms_))
    assert model.standard_errors_ == pytest.approx(in_our_order(theirs.bse, model.terms_))
    assert model.predict(frame(X)[3:5]) == pytest.approx(theirs.fittedvalues[3:5].to_numpy())


@pytest.mark.parametrize("method", ["bgd", "mbgd"])
@pytest.mark.parametrize("link", ["identity", "exp"])
def test_descent_finds_each_levels_mean(method, link):
    X, y = plants()
    frame = pd.DataFrame(X)[["soil"]]
    means = pd.Series(y).groupby(frame.soil).transform("mean").to_numpy()
    assert Regressor(method=method, link=link).fit(frame, y).predict(frame) == pytest.approx(means, rel=2e-3)


@given(st.lists(st.none() | st.integers(0, 3), min_size=1, max_size=4), st.integers(0, 4))
def test_no_term_has_two_indicators_of_one_column(kinds, degree):
    indicators = {place: count for place, count in enumerate(kinds) if count is not None}
    cells = np.random.default_rng(0).integers(4, size=(9, len(kinds))).astype(float)
    owners, values = [], []
    for place, count in enumerate(kinds):
        own = [cells[:, place]] if count is None else [cells[:, place] == code + 1 for code in range(count)]
        owners, values = owners + [place] * len(own), values + own
    expected = [
        term
        for power in range(degree + 1)
        for term in combinations_with_replacement(range(len(owners)), power)
        if all([owners[variable] for variable in term].count(place) <= 1 for place in indicators)
    ]
    basis = Basis(np.zeros(len(kinds)), np.ones(len(kinds)), degree, indicators)
    assert basis.terms == expected
    assert number_of_terms(kinds.count(None), degree, list(indicators.values())) == len(expected)
    products = [np.prod([np.ones(9), *(values[variable] for variable in term)], axis=0) for term in expected]
    assert (basis.expand(cells) == products).all()


@pytest.mark.parametrize("column", ["gears", 0, ["gears"], np.array([0])])
@pytest.mark.parametrize("kind", [list, np.array, pd.Series, pl.Series])
def test_numbers_can_be_named_as_categories_and_sort_by_size(kind, column):
    model = Regressor(categorical=column).fit(kind([10, 4, 8, 4]), [7, 1, 4, 3], names=["gears"])
    assert model.coefficients_ == pytest.approx({"1": 2, "gears=8": 2, "gears=10": 5})
    assert model.predict([8.0, 10.0]) == pytest.approx([4, 7])


def test_rows_of_a_list_may_mix_text_and_numbers():
    model = Regressor(categorical=[0]).fit([["b", 1], ["a", 1], ["a", 2], ["b", 5]], [12, 2, 4, 20])
    assert model.coefficients_ == pytest.approx({"1": 0, "x1=b": 10, "x2": 2}, abs=1e-12)


DAYS = [dt.date(1970, 1, 2), dt.date(1970, 1, 11), dt.date(1969, 12, 31)]


@pytest.mark.parametrize(
    "column",
    [
        pd.Series(DAYS),
        pd.to_datetime(pd.Series(DAYS)),
        pd.to_datetime(pd.Series(DAYS)).astype("datetime64[ns]"),
        pd.to_datetime(pd.Series(DAYS), utc=True).dt.tz_convert("Asia/Tokyo"),
        pl.Series(DAYS),
        pl.Series(DAYS).cast(pl.Datetime("ms")),
    ],
)
def test_a_date_is_days_since_1970(column):
    model = Regressor().fit(column, [5, 23, 1], names=["day"])
    assert (model.coefficients_, model.dates_) == (pytest.approx({"1": 3, "day": 2}), ["day"])
    assert model.predict(pd.DataFrame({"day": [dt.datetime(1970, 1, 1, 12)]})) == pytest.approx([4])


def test_a_level_never_seen_is_an_error_or_a_row_to_skip():
    model = Regressor().fit(pd.DataFrame({"g": ["a", "b", "a"]}), [1, 5, 3])
    new = pd.DataFrame({"g": ["b", "c", "a"]})
    with pytest.raises(InputError, match=r"g is 'c' at row 1.*never saw. It knows a, b"):
        model.predict(new)
    recoded = Batch.of(new, [0, 0, 0]).inputs.recoded(model.schema_)
    is_known = np.isfinite(recoded.values).all(axis=1)
    assert is_known.tolist() == [True, False, True]
    assert model.predict(recoded.take(is_known)) == pytest.approx([5, 2])


def test_a_level_whose_rows_weigh_nothing_is_absent():
    model = Regressor().fit(pd.DataFrame({"g": list("abcb")}), [9, 1, 2, 1], sample_weight=[0, 1, 1, 1])
    assert (model.levels_, model.n_rows_) == ({"g": ["b", "c"]}, 3)


@pytest.mark.parametrize(
    ("X", "options", "cause"),
    [
        (pd.DataFrame({"g": ["a", None, "b"]}), {}, "g is missing at row 1"),
        (pl.DataFrame({"g": [True, False, None]}), {}, "g is missing at row 2"),
        (pl.DataFrame({"g": [1.0, np.nan, 2.0]}), {"categorical": "g"}, "g is missing at row 1"),
        (pd.DataFrame({"t": pd.to_datetime(["2020-01-01", None, "2020-01-02"])}), {}, "row 1"),
        (pd.DataFrame({"g": ["a", 1, "b"]}), {}, "g must hold just one of"),
        (pd.DataFrame({"t": pd.to_timedelta([1, 2, 3], "D")}), {}, "t must hold just one of"),
        (pd.DataFrame({"g": [1, 2, 3]}), {"categorical": ["h"]}, "categorical has 'h'"),
        (pd.DataFrame({"id": list(map(str, range(1001)))}), {}, "id has more than 1,000 levels"),
        (pd.DataFrame({"a": range(99), "b": range(99)}), {"categorical": [0, 1], "degree": 2}, "9,801 terms"),
    ],
)
def test_bad_columns(X, options, cause):
    with pytest.raises(InputError, match=cause):
        Regressor(**options).fit(X, np.arange(len(X)))


@pytest.mark.parametrize("column", [["1", "2"], DAYS])
def test_a_number_cannot_become_another_kind(column):
    model = Regressor().fit(pd.DataFrame({"x": [1, 2]}), [1, 2])
    with pytest.raises(InputError, match="x is of another kind"):
        model.predict(pd.DataFrame({"x": column}))
