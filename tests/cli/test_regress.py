"""What `regress fit` reports, and what `regress predict` writes."""

import csv
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

from torchhw import InputError
from torchhw.regression import Regressor, predict_table, read_table


@pytest.fixture
def plots():
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"rain": random.normal(50, 9, 40), "soil": ["clay", "sand"] * 20})
    frame["crop"] = 0.1 * frame.rain - (frame.soil == "sand") + random.normal(size=40)
    frame.to_csv("plots.csv", index=False)
    return smf.ols("crop ~ rain + soil", frame).fit()


def test_the_fits_json_matches_statsmodels(cli, plots):
    result = cli("regress", "fit", "plots.csv", "--target", "crop")
    names = {"1": "Intercept", "rain": "rain", "soil=sand": "soil[T.sand]"}
    for ours, theirs in names.items():
        assert result["standard_errors"][ours] == pytest.approx(plots.bse[theirs])
        assert result["p_values"][ours] == pytest.approx(plots.pvalues[theirs])
        assert result["intervals"][ours] == pytest.approx(list(plots.conf_int().loc[theirs]))
    assert (result["degree"], result["adjusted_r2"]) == (1, pytest.approx(plots.rsquared_adj))
    assert result["equation"].startswith("crop = ") and "(soil=sand)" in result["equation"]


def test_ridge_has_no_standard_errors(cli):
    Path("t.csv").write_text("x,y\n1,3\n2,5\n3,7\n4,12\n")
    result = cli("regress", "fit", "t.csv", "--target", "y", "--ridge", 0.5, "--out", "m")
    assert result["coefficients"] == pytest.approx({"1": 23 / 12, "x": 29 / 15})
    assert result["standard_errors"] is None
    with pytest.raises(InputError, match="ridge"):
        cli("regress", "predict", "m", "t.csv", "--interval", 0.9)


def test_a_long_report_is_cut_and_a_warning_is_a_plain_line(cli, recwarn):
    pd.DataFrame(np.random.default_rng(0).normal(size=(20, 200))).add_prefix("c").to_csv("t.csv", index=False)
    lines = cli("regress", "fit", "t.csv", "--target", "c0", as_json=False).splitlines()
    assert len(lines) < 45 and not recwarn.list
    assert any(line.startswith("Warning: ") and "rows" in line for line in lines)


def test_a_level_that_looks_missing_is_kept_on_request_and_then_predicted(cli):
    Path("t.csv").write_text("region,y\nAS,1\nAS,3\nEU,5\nEU,7\nNA,10\nNA,12\n")
    command = ["regress", "fit", "t.csv", "--target", "y", "--categorical", "region", "--out", "m"]
    assert "lines (6, 7): region is missing; if 'NA' is a level, give --literal NA" in cli(
        *command, as_json=False
    )
    assert cli(*command, "--literal", "NA")["rows"] == 6
    assert cli("regress", "predict", "m", "t.csv")["predictions"] == pytest.approx([2, 2, 6, 6, 11, 11])


def test_intervals_and_an_unseen_level(cli, plots):
    cli("regress", "fit", "plots.csv", "--target", "crop", "--out", "m")
    Path("new.csv").write_text("soil,rain,plot\nsand,40,A\nchalk,50,B\nbroken\nclay,60,C\n")
    result = cli("regress", "predict", "m", "new.csv", "--interval", 0.9, "--keep", "plot")
    new = pd.DataFrame({"soil": ["sand", "clay"], "rain": [40, 60]})
    (first, last) = plots.get_prediction(new).conf_int(obs=True, alpha=0.1)
    assert result["lower"] == pytest.approx([first[0], None, None, last[0]])
    assert result["upper"] == pytest.approx([first[1], None, None, last[1]])
    assert (result["skipped_lines"], result["kept"]) == ([3, 4], {"plot": ["A", "B", None, "C"]})
    skipped = predict_table(Regressor.load("m"), read_table("new.csv")).skipped
    assert skipped[3] == "soil is 'chalk', a level that the fit never saw"


def test_levels_may_be_spelled_otherwise_than_in_the_fit():
    frame = pd.DataFrame({"wet": [True, False, True, False], "gears": [4, 4, 5, 5]})
    model = Regressor(categorical=["gears"]).fit(frame, [1, 0, 11, 10])
    Path("t.csv").write_text("wet,gears\nyes,5.0\nNO,4\n")
    assert predict_table(model, read_table("t.csv")).values == pytest.approx([11, 0])


def test_kept_text_cannot_act_as_a_formula(cli):
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\t=1", "\uff1d1", '=T("a,b")']
    harmless = ["-3", "+4.5", "-1e-3", "-5%", "a=b", "007", "two\nlines"]
    pd.DataFrame({"x": 1, "=h": formulas + harmless, "line": "own"}).to_csv("t.csv", index=False)
    Regressor().fit([0, 1], [2, 2], names=["x"]).save("m")
    cli("regress", "predict", "m", "t.csv", "--keep", "=h,line", "--out", "p.csv")
    with Path("p.csv").open(newline="", encoding="utf-8") as file:
        header, *rows = csv.reader(file)
    assert header == ["line", "'=h", "line_", "prediction"]
    assert [row[1] for row in rows] == [f"'{cell}" for cell in formulas] + harmless


def test_a_refusal_far_down_leaves_the_earlier_predictions(cli, monkeypatch):
    monkeypatch.setattr("torchhw.tables.text_file.BLOCK_BYTES", 2**12)
    Regressor().fit([0, 1], [2, 3], names=["x"]).save("m")
    Path("t.csv").write_text("x;z\n" + "1.5;1\n" * 100_000 + "1,5;1\n")
    Path("p.csv").write_text("earlier")
    with pytest.raises(InputError, match="line 100002"):
        cli("regress", "predict", "m", "t.csv", "--out", "p.csv")
    assert Path("p.csv").read_text() == "earlier" and len(list(Path().iterdir())) == 3


def test_without_a_header_the_widths_must_agree(cli):
    Path("t.csv").write_text("3,1,50\n5,2,70\n9,4,20\n")
    Path("new.csv").write_text("1,50\n2,70\n")
    cli("regress", "fit", "t.csv", "--target", 1, "--inputs", 2, "--out", "m")
    assert cli("regress", "predict", "m", "t.csv")["predictions"] == pytest.approx([3, 5, 9])
    with pytest.raises(InputError, match=r"widths differ.* 3 columns.* has 2"):
        cli("regress", "predict", "m", "new.csv")
    cli("regress", "fit", "t.csv", "--target", 1, "--out", "m")
    Regressor().fit([1, 2], [3, 5], names=["column3"]).save("unknown width")
    for model in ("m", "unknown width"):
        with pytest.raises(InputError, match="widths differ"):
            cli("regress", "predict", model, "new.csv")


def test_without_a_header_a_last_target_may_be_left_off(cli):
    Path("t.csv").write_text("1,3\n2,5\n4,9\n")
    Path("new.csv").write_text("10\n20\n")
    cli("regress", "fit", "t.csv", "--target", 2, "--out", "m")
    assert cli("regress", "predict", "m", "new.csv")["predictions"] == pytest.approx([21, 41])


def test_repeated_lists_of_columns_are_joined(cli):
    Path("t").write_text("a,b,c,y\n1,1,1,2\n2,1,2,3\n1,2,2,5\n2,2,1,7\n2,2,2,6\n")
    fit = ("regress", "fit", "t", "--target", "y")
    assert list(cli(*fit, "--inputs", "a", "--inputs", "b", "--out", "m")["coefficients"]) == ["1", "a", "b"]
    assert list(cli(*fit, "--categorical", "a", "--categorical", "b,c")["levels"]) == ["a", "b", "c"]
    assert list(cli("regress", "predict", "m", "t", "--keep", "c", "--keep", "y")["kept"]) == ["c", "y"]


def test_the_table_comes_first_and_skips_are_counted_by_their_reason(cli):
    rows = (
        [f"{n % 9},g{n % 12},{n % 7}" for n in range(60)] + [",g1,1"] * 11_000 + ["1,g1,x", "1,g1,z", "1,,1"]
    )
    Path("t").write_text("\n".join(["x,g,y", *rows]))
    fit = ("regress", "fit", "t", "--target", "y", "--inputs", "x,g")
    lines = cli(*fit, as_json=False).splitlines()
    assert lines[0].startswith("Fit of y to 60 rows") and len(lines) < 32
    assert "Skipped 11,000 lines (62, 63, 64, 65, 66, …): x is missing or infinite" in lines
    assert cli(*fit)["skipped_reasons"] == {
        "x is missing or infinite": 11_000,
        "y is not a number": 2,
        "g is missing": 1,
    }


def test_the_options_of_descent_have_a_section_of_their_own(cli):
    usual, descent = cli("regress", "fit", "--help", as_json=False).split("Gradient descent:")
    assert (
        "--exposure" in usual
        and "--epochs" not in usual
        and "--epochs" in descent.split("Reading the table:")[0]
    )
