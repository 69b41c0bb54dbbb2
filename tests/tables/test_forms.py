"""Kinds of file, and kinds of column."""

import bz2
import datetime
import gzip
import json
import lzma
import zipfile
from itertools import zip_longest
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import xlwt
from pyarrow import parquet

from torchhw import InputError
from torchhw.regression import fit_table, read_table

TEXT = b"x,y\n1,3\n2,5\n4,9\n"
LINE = pytest.approx({"1": 1, "x": 2})
SHEET = [
    ["Report"],
    [],
    ["note", "x", "y", "on", "paid"],
    ["two\nlines", 1.125, 3.25, datetime.date(1970, 1, 3), True],
    ['"b', 2, "5", datetime.date(1970, 1, 4), False],
    ["c", None, 7, None, True],
    ["d", 4, 9, datetime.datetime(1970, 1, 5, 12), True],
]


def write_workbook(path, sheets):
    if path.endswith(".xls"):
        book, as_date = xlwt.Workbook(), xlwt.easyxf(num_format_str="yyyy-mm-dd hh:mm")
        for name, rows in sheets.items():
            sheet = book.add_sheet(name)
            for at, row in enumerate(rows):
                for column, value in enumerate(row):
                    sheet.write(at, column, value, *[as_date] * isinstance(value, datetime.date))
        return book.save(path)
    with pd.ExcelWriter(path) as writer:
        for name, rows in sheets.items():
            padded = list(zip(*zip_longest(*rows)))
            pd.DataFrame(padded, dtype=object).to_excel(writer, sheet_name=name, header=False, index=False)


@pytest.mark.parametrize("decimal", [None, ","])
@pytest.mark.parametrize("path", ["t.xlsx", "t.ods", "t.xls"])
def test_workbooks(path, decimal):
    write_workbook(path, {"About": [["Made by the survey team"]], "Data": SHEET})
    table = read_table(Path(path).rename("no suffix"), ["y"], decimal=decimal)
    fit = fit_table(table, "y", ["x"])
    assert (fit.model.coefficients_, list(fit.skipped), table.lines_above) == (LINE, [6], [1])
    assert list(map(table.kind, range(5))) == ["text", "number", "number", "date", "boolean"]
    np.testing.assert_array_equal(next(table.batches(dates=[3])).dates[3], [2, 3, np.nan, 4.5])


def test_a_sheet_is_picked_by_the_user_where_two_would_do(cli):
    write_workbook("t.xlsx", {"Old": [["x", "y"], [1, 1], [2, 2]], "New": SHEET})
    with pytest.raises(InputError, match="'Old', 'New'; pick one with sheet="):
        read_table("t.xlsx", ["y"])
    with pytest.raises(InputError, match="no sheet 'Next'"):
        read_table("t.xlsx", sheet="Next")
    for sheet in ("new", 2):
        assert (
            cli("regress", "fit", "t.xlsx", "--target=y", "--inputs=x", "--sheet", sheet)["coefficients"]
            == LINE
        )


@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress, lzma.compress])
def test_compressed_files(compress):
    parquet.write_table(pa.table({"x": [1, 2], "y": [3, 5]}), "p")
    for content in (TEXT, Path("p").read_bytes()):
        Path("t").write_bytes(compress(content))
        assert fit_table(read_table("t"), "y").model.coefficients_ == LINE


def test_standard_input_leaves_no_copy(python, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    done = python("-m", "torchhw", "regress", "fit", "-", "--target=y", "--json", input=TEXT.decode())
    assert json.loads(done.stdout)["coefficients"] == LINE and not list(tmp_path.iterdir())


def test_clean_files_are_read_without_pandas(python):
    nanoseconds = pa.array([86_400 * 10**9 + 1] * 2, pa.timestamp("ns"))
    parquet.write_table(pa.table({"x": [1, None], "on": nanoseconds, "n": ["a", "b"]}), "p")
    Path("t").write_text('x,on,n\n1,1970-01-02,"a"\nNA,1970-01-02,b\n2,1970-01-02,b\n')
    program = """
import sys
from torchhw.regression import read_table
for table in map(read_table, "tp"):
    batch = next(table.batches([0], levels=[2], dates=[1], skip_totals=True))
    print(table.kind(1), batch.dates[1][0].round(6), list(batch.faults().values()))
print(sorted({"pandas", "torch", "numba"} & set(sys.modules)))
"""
    assert python("-c", program).stdout == "date 1.0 ['x is missing or infinite']\n" * 2 + "[]\n"


def test_parquet_columns_of_any_type():
    columns = {"l": [[1], None], "b": [True, False], "d": pa.array(["u", "v"]).dictionary_encode()}
    parquet.write_table(pa.table(columns | {"f": pa.array([-99.9, 2], pa.float32())}), "p")
    table = read_table("p", missing=[-99.9])
    (batch,) = table.batches([3], levels=[1, 2])
    assert list(map(table.kind, range(4))) == ["text", "boolean", "text", "number"]
    assert (batch.levels[1].names, batch.levels[2].names) == (["True", "False"], ["u", "v"])
    assert batch.faults() == {1: "f is missing or infinite"}


def test_files_and_options_that_do_not_fit():
    Path("t").write_bytes(TEXT)
    parquet.write_table(pa.table({"x": [1]}), "p")
    Path("cut").write_bytes(Path("p").read_bytes()[:-9])
    with zipfile.ZipFile("z", "w") as archive:
        archive.write("t")
    for path, options, cause in [
        ("t", {"sheet": 1}, "sheet= does not apply"),
        ("p", {"header_line": 1}, "header_line= does not apply"),
        ("t", {"lines": (3, 2)}, "lines="),
        ("t", {"lines": (30, None)}, "no line 30"),
        ("cut", {}, "damaged Parquet"),
        ("z", {}, "archive"),
    ]:
        with pytest.raises(InputError, match=cause):
            read_table(path, **options)


def column(*cells, **options):
    Path("t").write_text("x|c\n" + "".join(f"1|{cell}\n" for cell in cells), encoding="utf-8")
    return read_table("t", ["x", "c"], **options)


@pytest.mark.parametrize(
    ("cells", "kind", "levels"),
    [
        (
            [" a ", "a", "NA", "", "None", "é", "e\u0301", "-9"],
            "text",
            ["a", "a", None, None, "None", "é", "é", None],
        ),
        (["TRUE", "false", "true", "F", "?"], "boolean", ["TRUE", "false", "TRUE", "false", None]),
        (["yes", "no", "Yes"], "boolean", ["yes", "no", "yes"]),
        (["4", "4.0", "6.5", "-9.0"], "number", ["4", "4", "6.5", None]),
    ],
)
def test_levels(cells, kind, levels):
    table = column(*cells, missing=[-9])
    (batch,) = table.batches(levels=[1], texts=[1])
    codes, names = batch.levels[1]
    assert (table.kind(1), [[*names, None][code] for code in codes]) == (kind, levels)
    assert [text or "" for text in batch.texts[1].to_pylist()] == cells


@pytest.mark.parametrize(
    "spelling",
    [
        *(
            "%Y-%m-%d",
            "%Y/%m/%d",
            "%d.%m.%Y",
            "%m/%d/%Y",
            "%d-%b-%Y",
            "%B %d, %Y",
            "%a, %d %b %Y",
            "%d-%b-%y",
        ),
        *("%Y-%m-%dT%H:%M:%S", "%Y-%m-%d %H:%M:%SZ", "%m/%d/%Y %I:%M %p", "%d/%m/%Y %H:%M:%S.%f"),
    ],
)
def test_dates(spelling):
    cells = [datetime.datetime(*parts).strftime(spelling) for parts in [(2024, 2, 1, 18, 30), (1999, 12, 31)]]
    seconds = [datetime.datetime.strptime(cell, spelling) - datetime.datetime(1970, 1, 1) for cell in cells]
    days = [each / datetime.timedelta(1) for each in seconds]
    for more in ([], ["soon"]):
        table = column(*cells, *more)
        (batch,) = table.batches(dates=[1])
        assert (table.kind(1), batch.dates[1][:2]) == ("date", pytest.approx(days, abs=1e-9))
    assert batch.faults() == {4: "c is 'soon', not a date"}


@pytest.mark.parametrize("more", [[], ["NA"]])
def test_an_offset_is_taken_away(more):
    (batch,) = column("1970-01-02T03:30:00-02:30", *more).batches(dates=[1])
    assert batch.dates[1][0] == 1.25


def test_ambiguous_dates_are_refused():
    for cells, cause in [
        (["01/01/1970", "01/02/1970"], "'01/02/1970' on line 3 is ambiguous.*dates="),
        (["13/01/1970", "01/13/1970"], "on line 3 is not a date in the order dmy"),
        (["24-01-15"], "ambiguous"),
    ]:
        with pytest.raises(InputError, match=cause):
            list(column(*cells).batches(dates=[1]))
    for order, days in [("dmy", 31), ("mdy", 1)]:
        assert next(column("01/02/1970", dates=order).batches(dates=[1])).dates[1] == [days]
