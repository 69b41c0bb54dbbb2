"""No row or value is left out, or changed, on a guess. Where there is doubt, each piece of advice works."""

import datetime
import re
import shlex
import zipfile
from decimal import Decimal
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from torchhw import InputError
from torchhw.regression import Regressor, fit_table, predict_table, read_table
from torchhw.tables import text_file

EPOCH = datetime.date(1970, 1, 1)


@pytest.fixture
def fit(cli):
    """Fits the file t, after writing `rows` to it, with a space for each line end."""

    def run(rows, *options, inputs="x", as_json=True):
        if rows is not None:
            Path("t").write_text(rows if "\n" in rows else rows.replace(" ", "\n"), encoding="utf-8")
        named = ["--inputs", inputs] if inputs else []
        return cli("regress", "fit", "t", "--target", "y", *named, *options, as_json=as_json)

    return run


def advice(error, option):
    """Each use of an option in a message, as a shell would pass it on."""
    return shlex.split(" ".join(re.findall(rf"{option} (?:'[^']*'|[^\s,]+)", str(error.value))))


def assert_fits(result, points):
    x, y = np.array(points, float).T
    assert result["rows"] == len(points)
    assert list(result["coefficients"].values()) == pytest.approx(np.polyfit(x, y, 1)[::-1], abs=1e-7)


def labelled(rows):
    return "n,x,y\n" + "".join(f'"{label}",{x},{y}\n' for label, x, y in rows)


THREE = [("a", 1, 3), ("b", 2, 6), ("c", 4, 9)]


@pytest.mark.parametrize(
    "rows",
    [
        [("People, total", *each) for each in [(10, 12), (20, 23), (30, 41), (7, 9), (31, 33)]],
        [("People, total", *each) for each in [(10, 12), (20, 23), (30, 35), (7, 9)]],
        [("Ana", 1, 1), ("Ben", 2, 4), ("Cy", 3, 5), ("Dee", 6, 10)],
        [("Ana", 1, 1), ("Ben", 2, 4), ("Cy", 3, 7), ("Max", 2, 4)],
        [*THREE, ("", 7, 18)],
        [*THREE, ("Total Recall", 7, 30)],
        [*THREE, ("Total", 10, 30), ("d", 5, 8)],
        [("a", 1, 3), ("Total", 1, 3), ("b", 5, 8), ("c", 2, 2)],
        [("#1", 1, 3), ("#2", 2, 4), ("#3", 3, 8), (4, 4, 9), (5, 5, 10), (6, 6, 14)],
    ],
)
def test_every_row_is_fitted(fit, rows):
    assert_fits(fit(labelled(rows)), [row[1:] for row in rows])


@pytest.mark.parametrize("label", ["Total", "TOTAL:", "Grand total", "**Sum**", "All", "Gesamt", "合計"])
def test_a_last_total_that_adds_up_is_skipped(fit, label):
    result = fit(labelled([*THREE, (label, 7, 18)]) + "Source: survey,,\n")
    assert_fits(result, [row[1:] for row in THREE])
    assert result["skipped_lines"] == [5, 6]
    assert fit(None, "--literal", label)["rows"] == 4


def test_a_last_total_does_not_cost_a_column_its_place(fit):
    result = fit("year,x,y 2001,1,3 2002,2,6 2004,4,9 2003,9,9 Total,16,27", inputs=None)
    assert (list(result["coefficients"]), result["skipped_lines"]) == (["1", "year", "x"], [6])
    assert fit("x,t,y 1,1,3 2,2,5 4,3,9 7,Total,17")["skipped_lines"] == [5]


def test_a_last_total_that_is_far_from_the_sums_is_used_and_noted(fit):
    result = fit(labelled([*THREE, ("Total", 10, 30)]))
    assert result["rows"] == 4 and "does not add up" in result["notes"]["5"]


@pytest.mark.parametrize(
    ("rows", "line"),
    [
        ([*THREE, ("Subtotal", 7, 18), ("d", 5, 8), ("e", 6, 1)], 5),
        ([*THREE, ("North Total", 7, 18), ("d", 5, 8), ("South Total", 5, 8)], 5),
        ([("Total", 7, 18), *THREE], 2),
        ([("Total", 12, 26), ("Total North", 7, 18), *THREE, ("Total South", 5, 8), ("d", 5, 8)], 2),
        ([*THREE, ("Total", 2.33, 18)], 5),
        ([*THREE, ("Total", 7.2, 18.5)], 5),
        ([*THREE, ("Total of all regions", 7, 18)], 5),
    ],
)
def test_any_other_total_is_refused_and_both_ways_out_work(fit, rows, line):
    with pytest.raises(InputError, match=f"line {line},.*total of other rows") as error:
        fit(labelled(rows))
    assert_fits(fit(None, *advice(error, "--skip")), [row[1:] for row in rows if len(row[0]) == 1])
    assert_fits(fit(None, *advice(error, "--literal")), [row[1:] for row in rows])


@given(
    st.lists(
        st.tuples(st.sampled_from(["a", "Total", "All total", "Mean", "#1", ""]), *[st.integers(0, 3)] * 2)
    )
)
def test_only_a_last_total_is_ever_dropped(rows):
    rows = [("a", 1, 1), ("b", 0, 2), *rows]
    Path("t").write_text(labelled(rows))
    try:
        skipped = fit_table(read_table("t", ["x", "y"]), "y", ["x"]).skipped
    except InputError as error:
        assert "skip=" in str(error) and "literal=" in str(error)
        assert any(label in ("Total", "All total", "Mean") for label, _, _ in rows)
        return
    assert not skipped or (list(skipped), rows[-1][0]) == ([len(rows) + 1], "Total")


def test_a_last_total_under_very_many_labels():
    Path("t").write_text(
        labelled([("People, total", n % 7, n % 5) for n in range(35_000)] + [("Total", 105_000, 70_000)])
    )
    assert list(fit_table(read_table("t"), "y", ["x"]).skipped) == [35_002]


POINTS = [(1, 2.1), (2, 3.9), (3, 6.1), (4, 8), (5, 9.9)]


@pytest.mark.parametrize(
    "odd", [[(6, -999)], [(-99.9, 7)], [(6, 9999), (7, 9999)], [(999.9, 1), (6, -9999), (7, -999)], [(6, 99)]]
)
def test_a_code_for_a_missing_value_is_refused_and_both_ways_out_work(fit, odd):
    with pytest.raises(InputError, match=r"line 7.*code for a missing") as error:
        fit("x,y\n" + "".join(f"{x},{y}\n" for x, y in POINTS + odd))
    assert_fits(fit(None, *advice(error, "--missing")), POINTS)
    assert_fits(fit(None, *advice(error, "--literal")), POINTS + odd)


@pytest.mark.parametrize(
    "ys", [(500, 999, 700), (-800, -999, 30), (20, 99, 45), (5, 999, 4000), (1, 2, 5000)]
)
def test_a_value_that_is_no_code_or_is_among_its_like_is_fitted(fit, ys):
    assert_fits(fit("x,y\n" + "".join(f"{x},{y}\n" for x, y in enumerate(ys))), list(enumerate(ys)))


def test_a_code_is_judged_against_all_the_batches(fit, monkeypatch):
    monkeypatch.setattr(text_file, "BLOCK_BYTES", 256)
    rows = "x,y\n" + "1,2\n2,3\n" * 300 + "3,999\n" + "1,2\n2,3\n" * 300
    with pytest.raises(InputError, match="line 602: y is 999"):
        fit(rows)
    assert fit(rows + "4,1500\n")["rows"] == 1202


@pytest.mark.parametrize(
    ("cells", "code"),
    [
        (pa.array(map(Decimal, ["1", "2", "4", "-999.9"]), pa.decimal128(9, 1)), "-999.9"),
        (pa.array(map(Decimal, ["1", "2", "4", "-99.99"]), pa.decimal128(38, 18)), "-99.99"),
        (pa.array([1, 2, 4, -999.9], pa.float32()), "-999.9"),
        (pa.array([*(EPOCH + datetime.timedelta(n) for n in (1, 2, 4)), datetime.date.max]), "9999-12-31"),
        (
            pa.array(
                [*(datetime.datetime(1970, 1, n) for n in (2, 3, 5)), datetime.datetime(9999, 12, 31, 23)]
            ),
            "9999-12-31",
        ),
    ],
)
def test_codes_in_parquet(fit, cells, code):
    parquet.write_table(pa.table({"x": cells, "y": [3, 5, 9, 1]}), "t")
    with pytest.raises(InputError, match=f"--missing {code},"):
        fit(None)
    assert_fits(fit(None, "--missing", code), [(1, 3), (2, 5), (4, 9)])


@pytest.mark.parametrize("mark", [":", "..", "#DIV/0!", "n.d.", "x"])
def test_a_mark_in_most_of_the_rows_does_not_make_numbers_a_category(fit, mark):
    result = fit("x,y " + " ".join(f"{mark},{y}" for y in (1, 2, 3, 2)) + " 10,21 20,39 10,22")
    assert (result["rows"], result["coefficients"]["x"]) == (3, pytest.approx(1.75))


def test_a_half_numeric_code_is_no_default_input(fit):
    refs = ["4471", "A-17", "9902", "1203", "B-22", "7755", "3001"]
    result = fit("a,ref,y " + " ".join(f"{a},{ref},{a * a}" for a, ref in enumerate(refs)), inputs=None)
    assert_fits(result, [(a, a * a) for a in range(7)])
    assert "words among its numbers" in result["ignored_columns"]["ref"]


def test_flags_and_missing_values_are_not_words(fit):
    assert_fits(fit("x,y 1,3 2*,5 NA,1 None,2 4,9 5,7", inputs=None), [(1, 3), (2, 5), (4, 9), (5, 7)])


@pytest.mark.parametrize("options", [[], ["--categorical", "g"], ["--holdout", 0.2]])
def test_a_level_typed_in_several_ways_is_one(fit, options):
    rows = "g,y Male,1 male,1 male.,1 Ｍａｌｅ,1 Male,1 Female,5 Female,5 FEMALE,5"
    result = fit(rows, *options, inputs=None)
    assert result["coefficients"] == pytest.approx({"1": 5, "g=Male": -4})
    merged = {"male": "Male", "male.": "Male", "Ｍａｌｅ": "Male", "FEMALE": "Female"}
    assert (result["merged_levels"], result["warnings"]) == ({"g": merged}, [])
    assert "Merged 'male' into 'Male' in g; --literal male" in fit(None, inputs=None, as_json=False)
    assert fit(None, "--literal", "male", inputs=None)["levels"] == {"g": ["Female", "Male", "male"]}


@pytest.mark.parametrize("codes", ["AA Aa aa", "AaBbCc AABBCC aabbcc", "MPa mPa", "CO Co", "Baa BAA"])
def test_short_codes_stay_apart(fit, codes):
    result = fit("g,y " + " ".join(f"{code},{y}" for y, code in enumerate(codes.split() * 2)), inputs="g")
    assert result["levels"] == {"g": sorted(codes.split())}


@pytest.mark.parametrize(
    "cells", [("$10", "¥4500", "€46"), ("10%", "20%", "30"), ("0.1", "20％"), ("$1", "2%")]
)
@pytest.mark.parametrize("repeats", [1, 500])
def test_mixed_units_are_refused(fit, monkeypatch, cells, repeats):
    monkeypatch.setattr(text_file, "BLOCK_BYTES", 256)
    with pytest.raises(InputError, match="'x' mixes units: line"):
        fit("x,y\n" + "".join(f"{cell},{y}\n" * repeats for y, cell in enumerate(cells)))


def test_one_unit_need_not_be_written_on_zero_or_on_every_amount(fit):
    assert_fits(fit("x,y 0,$1 50%,2 100%,4 -1,3", "--missing", -1), [(0, 1), (0.5, 2), (1, 4)])


@pytest.mark.parametrize(
    ("spelling", "order"), [("%Y%m%d", "ymd"), ("%d%m%Y", "dmy"), ("%m%d%Y", "mdy"), ("%y-%b-%d", "ymd")]
)
def test_the_order_of_dates_is_obeyed(fit, cli, spelling, order):
    days = [datetime.date(2023, 12, 29) + datetime.timedelta(n) for n in range(6)]
    rows = "x,y " + " ".join(f"{day.strftime(spelling).lstrip('0')},{y}" for y, day in enumerate(days, 1))
    assert fit(rows, "--dates", order, "--out", "m")["coefficients"]["x"] == pytest.approx(1)
    predicted = cli("regress", "predict", "m", "t", "--dates", order)["predictions"]
    assert predicted == pytest.approx([1, 2, 3, 4, 5, 6])


def test_an_order_of_dates_without_any_is_refused(fit):
    with pytest.raises(InputError, match="leave out --dates"):
        fit("x,y 1,3 2,5", "--dates", "ymd")


def test_a_century_is_not_guessed(fit):
    with pytest.raises(InputError, match=r"'15-Mar-62' on line 2 does not show its century.*four digits"):
        fit("x,y " + " ".join(f"15-Mar-{62 + y},{y}" for y in range(14)))
    result = fit("x,y " + " ".join(f"15-Mar-{1962 + y},{y}" for y in range(14)))
    assert result["coefficients"]["x"] == pytest.approx(1 / 365.25, rel=1e-4)


def test_a_timestamp_of_spark_keeps_its_century():
    cells = pa.array([datetime.datetime(1600, 1, 1)], pa.timestamp("us"))
    parquet.write_table(pa.table({"x": cells}), "t", use_deprecated_int96_timestamps=True, store_schema=False)
    assert next(read_table("t").batches(dates=[0])).dates[0] == [(datetime.date(1600, 1, 1) - EPOCH).days]


DAYS = pd.to_timedelta([0, 31, 59], unit="D")


@pytest.mark.parametrize(
    ("fitted", "other"),
    [
        (DAYS.as_unit("s"), DAYS.as_unit("ns")),
        (pd.period_range("1970-01", periods=3, freq="M"), (pd.Timestamp(0) + DAYS).to_period("h")),
    ],
)
def test_durations_and_periods_are_in_days(python, fit, cli, fitted, other):
    pd.DataFrame({"x": fitted, "y": [1, 63, 119]}).to_parquet("t")
    pd.DataFrame({"x": other}).to_parquet("new")
    assert_fits(fit(None, "--out", "m"), [(0, 1), (31, 63), (59, 119)])
    in_a_process_without_pandas = python("-m", "torchhw", "regress", "predict", "m", "new").stdout
    predicted = [float(line.split(",")[1]) for line in in_a_process_without_pandas.split()[1:]]
    assert predicted == pytest.approx([1, 63, 119])


def test_a_duration_as_the_target_is_in_days(fit):
    pd.DataFrame({"x": [1, 2, 4], "y": DAYS}).to_parquet("t")
    assert_fits(fit(None), [(1, 0), (2, 31), (4, 59)])


def test_a_model_that_took_a_duration_for_a_number_still_gets_its_ticks():
    pd.DataFrame({"x": pd.to_timedelta([5, None], unit="s").as_unit("s")}).to_parquet("t")
    model = Regressor().fit([0, 1], [1, 3], names=["x"])
    np.testing.assert_allclose(predict_table(model, read_table("t")).values, [11, np.nan])


def workbook(rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    return book


def january(day):
    return datetime.date(2024, 1, day)


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        ([january(1), january(2), january(3), 45295], "'45295' on line 5 is a number among dates"),
        ([january(1), 45293, 45294, 45295], "dates among its numbers"),
        ([datetime.date(2024, 11, 1), datetime.date(2024, 12, 1), "13/01/2024", "14/01/2024"], "swapped"),
    ],
)
def test_dates_of_two_types_are_refused(fit, cells, cause):
    workbook([["x", "y"], *zip(cells, range(4))]).save("t")
    with pytest.raises(InputError, match=cause):
        fit(None)


def test_dates_of_two_types_that_cannot_have_been_swapped(fit):
    workbook([["x", "y"], [january(2), 2], [january(13), 13], ["14/01/2024", 14]]).save("t")
    assert fit(None)["coefficients"]["x"] == pytest.approx(1)


@pytest.mark.parametrize("suffix", ["xlsx", "ods"])
def test_a_merged_cell_holds_for_each_of_its_rows(fit, suffix):
    rows = pd.MultiIndex.from_product([["Alta", "Bodø"], [1, 2, 4]], names=["site", "x"])
    pd.DataFrame({"y": [3, 5, 9, 13, 15, 19]}, rows).to_excel(f"t.{suffix}", startrow=2, startcol=1)
    Path(f"t.{suffix}").rename("t")
    assert fit(None, inputs=None)["coefficients"] == pytest.approx({"1": 1, "site=Bodø": 10, "x": 2})


def test_a_hidden_sheet_is_read_only_if_it_is_named(fit):
    book = workbook([["x", "y (kg)"], [1, 1], [2, 2]])
    hidden = book.create_sheet("Old")
    hidden.sheet_state = "hidden"
    for row in [["x", "y"], [1, 3], [2, 5]]:
        hidden.append(row)
    book.save("t")
    with pytest.raises(InputError, match=r"no column 'y'.*'y \(kg\)'"):
        fit(None)
    assert_fits(fit(None, "--sheet", "Old"), [(1, 3), (2, 5)])


@pytest.mark.parametrize("margin", [2, 5])
def test_a_table_that_starts_further_right(margin):
    workbook([[], *([None] * margin + row for row in [["x", "y"], [1, 3], [2, 5], [4, 9]])]).save("t")
    fitted = fit_table(read_table("t"), "y")
    assert (fitted.model.coefficients_, fitted.ignored) == (pytest.approx({"1": 1, "x": 2}), {})


@pytest.mark.parametrize("value", [b"<v />", b"<v>0</v>", b""])
def test_formulas_that_were_never_calculated(fit, value):
    workbook([["a", "x", "y"], *([a, f"=A{a + 1}^2", 2 * a] for a in (1, 2, 3))]).save("written")
    with zipfile.ZipFile("written") as written, zipfile.ZipFile("t", "w") as book:
        for name in written.namelist():
            book.writestr(name, re.sub(rb"<v ?/>|<v></v>", value, written.read(name)))
    with pytest.raises(InputError, match="x is a formula that was never calculated"):
        fit(None)
    assert "never calculated" in fit(None, inputs=None)["ignored_columns"]["x"]


def test_a_date_far_out_of_range(fit):
    book = workbook([["x", "y"], [-1e20, 1], [1, 2]])
    book.active["A2"].number_format = "yyyy-mm-dd"
    book.save("t")
    with pytest.raises(InputError, match="date far out of range"):
        fit(None)


def test_advice_for_names_over_the_last_of_several_columns(fit):
    rows = "".join(f"{2001 + n // 2} {1 + n % 2 * 6} {2001 + n / 2} {10 + n}\n" for n in range(6))
    with pytest.raises(InputError, match="--row-names if the names are those of the last columns"):
        fit("#  mid  mean\n#  x  y\n" + rows)
    assert fit(None, "--row-names")["coefficients"]["x"] == pytest.approx(2)


@pytest.mark.parametrize(
    ("code", "unit"),
    [("-999", "%"), ("-888", ""), ("1e+20", ""), ("9.969209968386869e36", ""), ("-999.9000244140625", "")],
)
def test_percentages_fill_values_and_widened_float32_are_codes_too(fit, code, unit):
    rows = "x,y " + " ".join(f"{x},{y}{unit}" for x, y in [(1, 2), (2, 5), (3, 6), (4, code)])
    scale = 100 if unit else 1
    with pytest.raises(InputError, match="line 5") as error:
        fit(rows)
    assert_fits(fit(rows, *advice(error, "--missing")), [(1, 2 / scale), (2, 5 / scale), (3, 6 / scale)])
    assert fit(rows, *advice(error, "--literal"))["rows"] == 4


def test_a_code_among_the_weights_is_refused(fit):
    rows = "x,y,w 1,2,1 2,5,1 3,6,1 4,1,9999"
    with pytest.raises(InputError, match="w is 9999") as error:
        fit(rows, "--weights", "w")
    assert_fits(fit(rows, "--weights", "w", *advice(error, "--missing")), [(1, 2), (2, 5), (3, 6)])


@pytest.mark.parametrize("code", [datetime.datetime.max, datetime.datetime(1900, 1, 1)])
def test_the_last_moment_of_9999_and_the_first_day_of_1900_are_codes(fit, code):
    times = [*(datetime.datetime(1970, 1, day) for day in (1, 2, 3)), code]
    parquet.write_table(pa.table({"x": times, "y": [2, 5, 6, 7]}), "t")
    with pytest.raises(InputError, match=str(code.date())) as error:
        fit(None)
    assert_fits(fit(None, *advice(error, "--missing")), [(0, 2), (1, 5), (2, 6)])


def test_a_last_total_of_zeros_that_adds_up_is_skipped(fit):
    rows = [("a", -1, 3), ("b", -2, 5), ("c", 3, -8)]
    assert_fits(fit(labelled([*rows, ("Total", 0, 0)])), [row[1:] for row in rows])


@pytest.mark.parametrize(("yes", "no"), [("Yes", "No"), ("On", "Off")])
def test_short_answers_typed_in_several_ways_are_one_level(fit, yes, no):
    cells = [yes, yes, f"{yes.lower()}.", no, no, f"{no.lower()}."]
    assert fit("x,y " + " ".join(f"{x},{y}" for y, x in enumerate(cells)))["levels"] == {"x": [no, yes]}


@pytest.mark.parametrize("cells", ["202311 202312 202401", "202312312200 202312312300 202401010000"])
def test_an_order_of_dates_is_not_ignored_because_an_unused_column_has_dates(fit, cells):
    rows = "on,x,y " + " ".join(f"2020-01-0{y},{x},{y}" for y, x in enumerate(cells.split(), 1))
    with pytest.raises(InputError, match="Write the dates like 2024-01-31"):
        fit(rows, "--dates", "ymd")


def test_open_age_groups_are_no_negative_numbers_but_a_ledgers_debits_are(fit):
    ages = "x,y " + " ".join(
        f"{age}-,{y + extra}" for y, age in enumerate((50, 55, 60)) for extra in (0, 0.1)
    )
    assert fit(ages)["levels"] == {"x": ["50-", "55-", "60-"]}
    assert_fits(fit("x,y 2.50-,1 1.00,3 4.25,4 0.75-,2"), [(-2.5, 1), (1, 3), (4.25, 4), (-0.75, 2)])


@pytest.mark.parametrize("bound", ["2+", "2-", "<2", "3-5", "2 or more"])
def test_a_bound_among_numbers_is_asked_about(fit, bound):
    rows = "x,y\n" + "".join(f"{x},{y}\n" for y, x in enumerate(["0", "1", bound] * 4))
    with pytest.raises(InputError, match=f"line 4 has '{re.escape(bound)}'") as error:
        fit(rows)
    as_category, skipping = (fit(None, *advice(error, each)) for each in ("--categorical", "--missing"))
    assert (as_category["rows"], len(as_category["levels"]["x"]), skipping["rows"]) == (12, 3, 8)


def test_numbers_with_units_are_shown_with_their_line(fit):
    with pytest.raises(InputError, match=r"'x' is not numeric \(line 3 has '125 b'\)"):
        fit("x,y\n3,1\n125 b,2\n39 mm,3\n40 mm,5\n41 mm,4\n")


@pytest.mark.parametrize(
    "rows", ["default,20,1 premium,10,0 basic,5,1", "default,a,yes premium,b,no basic,a,no"]
)
def test_a_value_that_spells_the_targets_name_is_no_header(rows):
    Path("t").write_text(f"plan,balance,default {rows}".replace(" ", "\n"))
    table = read_table("t", ["default"])
    assert (table.names, table.lines.tolist()) == (["plan", "balance", "default"], [2, 3, 4])


@pytest.mark.parametrize("seed", range(10))
def test_a_label_that_recurs_among_ordinary_rows_is_a_level(fit, seed):
    random = np.random.default_rng(seed)
    labels = [*random.choice(["AML", "ALL", "CML"], 59), "ALL"]
    frame = pd.DataFrame(random.integers(2, size=(60, 4)), pd.Index(labels, name="kind"), [*"abxy"])
    result = fit(frame.to_csv(), inputs=None)
    assert (result["rows"], result["notes"], result["levels"]["kind"]) == (60, {}, ["ALL", "AML", "CML"])


def test_subtotals_that_recur_are_still_asked_about(fit):
    sections = " ".join(f"a,{n},{2 * n} b,1,{n} All,{n + 1},{3 * n}" for n in range(1, 6))
    with pytest.raises(InputError, match="looks like a total"):
        fit(f"shop,x,y {sections}")


@pytest.mark.parametrize("code", [-200, -50, 300])
@pytest.mark.parametrize("block_bytes", [None, 200])
def test_a_far_value_that_recurs_is_asked_about(fit, code, block_bytes, monkeypatch):
    if block_bytes:
        monkeypatch.setattr(text_file, "BLOCK_BYTES", block_bytes)
    points = [(round(x, 2), round(4.8 * x, 2)) for x in np.random.default_rng(0).uniform(0, 12, 150)]
    rows = [f"{code if number % 40 == 39 else x},{y}" for number, (x, y) in enumerate(points)]
    with pytest.raises(InputError, match=f"line 41: x is {code}, which is far") as error:
        fit(" ".join(["x,y", *rows]))
    assert fit(None, *advice(error, "--missing"))["coefficients"]["x"] == pytest.approx(4.8, rel=1e-3)
    assert fit(None, *advice(error, "--literal"))["rows"] == 150


@pytest.mark.parametrize(
    "xs", [[1, 2, 10, 1000] * 5, [0] * 9 + [*range(990, 1010)], [-200, *range(12)], [-1, 0, 1] * 5]
)
def test_doses_zeros_and_a_single_outlier_are_fitted(fit, xs):
    assert fit(" ".join(["x,y", *(f"{x},{y % 7}" for y, x in enumerate(xs))]))["rows"] == len(xs)


@pytest.mark.parametrize("options", [(), ("--literal", "-")])
def test_plus_and_minus_are_two_levels(fit, options):
    result = fit("x,y +,3 -,1 +,5 -,1 +,4 -,1", *options, inputs=None)
    assert result["coefficients"] == pytest.approx({"1": 4, "x=-": -3})
