"""A file gives the right fit, or a refusal that names the line and the option: never another answer."""

import re
import shlex
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from torchhw import InputError
from torchhw.regression import read_table

LINE = {"1": 1, "x": 2}


@pytest.fixture
def fit(cli):
    def run(text, *options, target="y", inputs="x", encoding="utf-8", as_json=True):
        Path("t").write_bytes(text.encode(encoding))
        return cli("regress", "fit", "t", "--target", target, "--inputs", inputs, *options, as_json=as_json)

    return run


def weights(result):
    return list(result["coefficients"].values())


@pytest.mark.parametrize(
    ("text", "rows", "skipped", "noted"),
    [
        ("x,y,z\n1,3,8,\n2,5,1,redo\n3,7,4,\n4,9,2,", 4, [], []),
        ("x,y,z\n1,3,8,ok\n1,3,1,redo\n3,7,4,ok\n", 3, [], []),
        ("x,y,z\n1,3\n2,5\n3,7,4\n4,9\n", 4, [], []),
        ("x,y\n1,3\n2,5\n3,7\n4,9,,", 4, [], []),
        ("x,y\n1,3\n2,5,,\n3,7,,\n4,9,,", 4, [], []),
        ("x,y,n\n1,3,\n2,5,a\n1,234,2469,\n4,9,\n", 3, [4], []),
        ("x y\n1 3\n2 5\n3 7\n4 9 *", 4, [], ["5"]),
        ("x y\n1 3\n2 5 # checked 2 times\n3 7\n4 9 (est.)", 4, [], ["3", "5"]),
        ("x y\n1 3\n2 5\n3 7\n4 * 9\n1 000 2001", 3, [5, 6], []),
        ("x,y\n1,3†\n2,5\n3,7\n4,9 *", 4, [], ["2", "5"]),
        ("k,x,y\n#1,1,3\n#2,2,5\n#N/A,3,7\n4,4,9\n5,5,11\n6,6,13", 6, [], []),
        ("k,x,y\n#1,1,3\n#2,2,5\n#3,3,7", 3, [], []),
        ("x,y\n1,3\n\n1900,3801\n2,5", 3, [], []),
        ("x y\n1 3 *\n2 5 *\n4 9 **\n", 3, [], ["2", "3", "4"]),
        ("n,x,y\nGood,1,3\nPoor,2,5\nAverage,3,7\n", 3, [], []),
        ("x,y\n1,3\n2,5\n3,7,redo\n", 3, [], ["4"]),
        ("   x  y\n0  1  3\n1  2  5\n2  4  9\n", 3, [], []),
        ("x,y\nAna,1,3\nBo,2,5\nCy,4,9\n", 3, [], []),
        ('"x","y","n"\n"1",1,3,"a"\n"2",2,5,""\n"3",4,9,"b"\n', 3, [], []),
        ("Model: y = a + b x + e\n3 rows\n1 input\n\nData: y x\n3 1\n5 2\n9 4\n", 3, [], []),
        ("target,y\nx,y\nm,s\n1,3\n2,5\n4,9\n", 3, [3], []),
        ("n,x,y\na,1,3\nb,2,5\nc,4,9\nTotal,7,17\nSource: survey,,", 3, [5, 6], []),
        ("n,x,y\nGood,1,3\nPoor,3,7\nAverage,2,5\nTotal,9,19\nGood,5,11\n", 5, [], []),
        ('x,y,n\n1,3,5" nail\n2,5,ok\n4,9,2" nail\n', 3, [], []),
        ('"\nx,y\n1,3\n2,5\n3,7', 3, [], []),
        ('"Draft\n"x","y"\n1,3\n2,5\n3,7', 3, [], []),
        ("x,y\n1,3\n# two words, or more\n2,5\n---,---\nn.d.,n.d.\n4,9\nend,of file\n", 3, [3, 5, 6, 8], []),
        ("x,y\n1,3\n2,5\n\nname,kind,size\na,1,2\nb,3,4\nc,5,6\n", 2, [5, 6, 7, 8], []),
    ],
)
def test_what_is_read_rightly(fit, text, rows, skipped, noted):
    result = fit(text)
    assert result["coefficients"] == pytest.approx(LINE)
    assert (result["rows"], result["skipped_lines"], list(result["notes"])) == (rows, skipped, noted)


BY_NUMBER = {"target": "3", "inputs": "2"}


@pytest.mark.parametrize(
    ("text", "columns", "line", "cure", "rows"),
    [
        ("x,y\n1,3,8\n2,5,1\n3,7,4\n", {}, 1, "--no-row-names", 3),
        ("x,y\n8,1,3\n1,2,5\n4,3,7\n", {}, 1, "--row-names", 3),
        ("60,125 121,25\n70,125 141,25\n", {"target": "2", "inputs": "1"}, 1, "--separator ' '", 2),
        ("x,y,z\n1,1,3,8\n2,2,5,\n3,4,9,1\n", {}, 1, "--row-names", 3),
        ("n,x,y\na,1,3,8\nb,2,5,1\nc,3,7,4\n", {}, 1, "--no-row-names", 3),
        ("x y st. dev\n1 3 0.1\n2 5 0.1\n3 7 0.1\n", {}, 1, "--no-row-names", 3),
        ("place,2019,2020\na,1,3\nb,2,5\nc,3,7", BY_NUMBER, 1, "--header-line 1", 3),
        ("Sales\nt,2019,2020\n7,1,3\n8,2,5\n9,3,7", BY_NUMBER, 2, "--header-line 2", 3),
        ("0,1,2\n9,1,3\n5,2,5\n7,3,7", {"target": "2", "inputs": "1"}, 1, "--header-line 1", 3),
        ("place,4,5\na,1,3\nb,2,5\nc,3,7", BY_NUMBER, 1, "--header-line 1", 3),
        ("site,0.5,1.5\ns9,1,3\ns10,2,5\ns11,3,7", BY_NUMBER, 1, "--header-line 1", 3),
        ("to,2019.0,2020.0\nRome,1,3\nBonn,2,5\nLinz,3,7", BY_NUMBER, 1, "--header-line 1", 3),
        ("n,x,y\na,1,3\nb,2,5\n\nplace,2019,2020\nc,60,900", {}, 5, "--lines 1-4", 2),
        ("dose,10,20\na,1.1,3.2\nb,2.2,5.4\nc,3.3,7.6", BY_NUMBER, 1, "--header-line 1", 3),
        ("x,y\n1,3\n2,5\n3,7\n\nu,v\n60,900\n", {}, 6, "--lines 1-5", 3),
        ("x,y\n1,3\n2,5\n3,7\ny,x\n60,900\n", {}, 5, "--lines 1-4", 3),
        ("x,y\n9,9\n8,7\n\ny,x\n3,1\n5,2\n", {}, 5, "--lines 5-", 2),
        ("x,y,n\n1,3,a\n2,5,b\n\ny,x,\n60,900,\n", {}, 5, "--lines 1-4", 2),
        ("x,y\n1,3\n2,5\n\nu,v,w\n60,900,a\n70,9,b\n", {}, 5, "--lines 1-4", 2),
        ("x y\n1 3\n2 5\n\nu v w\n60 900 a\n", {}, 5, "--lines 1-4", 2),
        ("x,y\n1,3\n2,5\n\nk,v\nmean,4\nsd,2\nmax,3\n7,900\n", {}, 5, "--lines 1-4", 2),
        ("# x y\n1 3\n2 5\n# y x\n60 900\n", {}, 4, "--lines 1-3", 2),
        (
            'x\ty\tnote\n1\t3\t"big\n2\t5\tok\n3\t7\tok\n4\t9\tsmall"\n5\t11\tok\n6\t13\tok',
            {},
            2,
            "--no-quotes",
            6,
        ),
        ('x,y,n\n1,3,"\n2,5,"\n3,7,a\n', {}, 2, "--no-quotes", 3),
        ('x,y,n\n1,3,"see\n8,8,8"\n3,7,a\n', {}, 2, "--quotes", 2),
        ('x y n\n1 3 "a\n2 5 b\n3 7 c\n', {}, 2, "--no-quotes", 3),
    ],
)
def test_a_refusal_names_the_line_and_the_option_that_settles_it(fit, text, columns, line, cure, rows):
    with pytest.raises(InputError, match=rf"line {line}\b.*{cure}"):
        fit(text, **columns)
    result = fit(text, *shlex.split(cure), **columns)
    assert (weights(result), result["rows"]) == (pytest.approx([1, 2]), rows)


@pytest.mark.parametrize("name", ["st. dev", "st. dev  z"])
@pytest.mark.parametrize("years", [(2001, 2001, 2001), (2001, 2002, 2003)])
def test_aligned_names_are_not_moved(fit, years, name):
    rows = [
        f"{year}  {other}  {x}  {1 + 2 * x}  0.1\n" for year, other, x in zip(years, (7, 2, 9), (1, 2, 3))
    ]
    with pytest.raises(InputError, match="line 1"):
        fit(f"#        x  y  {name}\n" + "".join(rows))


def test_a_second_header_over_one_column_of_numbers():
    Path("t").write_text("name,y\na,3\nb,5\nc,unknown\nd,7\n\ncity,size\ne,900\n")
    with pytest.raises(InputError, match="line 7 looks like the header"):
        read_table("t").numbers(1)


def test_joined_tables_are_reported_and_can_be_picked(fit):
    text = "x,y\n1,3\n2,5\n3,7\n\nYearly totals\nx,y\n60,900\n70,950"
    assert re.search("Line 7: a second table.*joined.*--lines 1-6.*--lines 7-", fit(text, as_json=False))
    assert fit(text)["rows"] == 5
    assert weights(fit(text, "--lines", "1-6")) == pytest.approx([1, 2])
    assert weights(fit(text, "--lines", "7-")) == pytest.approx([600, 5])
    assert weights(fit(text, "--lines", "8-9", "--header-line", "1")) == pytest.approx([600, 5])


def test_lines_above_the_table_are_reported(fit):
    prose = "# readings taken by hand on the roof\n1 3\n2 5\n3 7"
    result = fit(prose, target="2", inputs="1")
    assert (weights(result), result["lines_above"]) == (pytest.approx([1, 2]), [1])
    assert not read_table("t").has_header
    assert "Skipped lines 1 to 3: above" in fit("Title\n\nMade,2024\nx,y\n1,3\n2,5\n", as_json=False)
    assert fit('"\nx,y\n1,3\n2,5\n3,7', "--header-line", "2")["lines_above"] == [1]


def test_an_unused_column_does_not_set_the_decimal_mark(fit):
    text = "tags\tx\ty\n1,2\t1.125\t3\n3,4\t2.125\t5\n5\t4.125\t9"
    assert weights(fit(text)) == pytest.approx([0.75, 2])
    for doubtful, inputs in [(text, "tags,x"), ("v\tx\ty\n1.2\t1,125\t3\n3.4\t2,125\t5\n", "x")]:
        with pytest.raises(InputError, match=r"line 2.*--decimal"):
            fit(doubtful, inputs=inputs)


def test_one_name_twice(fit):
    text = "t,t,y\n1,8,3\n2,8,5\n3,1,7"
    assert fit(text, inputs="1")["coefficients"] == pytest.approx({"1": 1, "t": 2})
    with pytest.raises(InputError, match="columns 1 and 2 are both called"):
        fit(text, inputs="1,2")


def test_garbled_names_point_to_the_encoding(fit):
    text, columns = "키,몸무게\n1,3\n2,5\n", {"target": "몸무게", "inputs": "키", "encoding": "cp949"}
    with pytest.raises(InputError, match=r"--encoding.*cp949"):
        fit(text, **columns)
    assert weights(fit(text, "--encoding", "cp949", **columns)) == pytest.approx([1, 2])


@pytest.mark.parametrize(
    ("name", "encoding"), [("身高", "gbk"), ("身長", "cp932"), ("рост", "cp1251"), ("größe", "mac_roman")]
)
def test_the_advice_lists_the_usual_encodings(fit, name, encoding):
    text, columns = f"{name},y\n1,3\n2,5\n", {"inputs": name, "encoding": encoding}
    with pytest.raises(InputError, match=f"--encoding.*{encoding}"):
        fit(text, **columns)
    assert weights(fit(text, "--encoding", encoding, **columns)) == pytest.approx([1, 2])


def test_codes_for_missing_values(fit):
    result = fit(
        "x,y\n1,3\n-999.0,4\n2,5\n7,-999\n4,9\nlost,gone\n5,11\n", *["--missing=-999", "--missing=LOST"]
    )
    assert (weights(result), result["skipped_lines"]) == (pytest.approx([1, 2]), [3, 5, 7])


@st.composite
def written_tables(draw):
    """A file's text, the columns to ask for, and the x of each line that holds a row of y = 1 + 2x."""

    def one_of(*choices):
        return draw(st.sampled_from(choices))

    separator = one_of(",", ";", "\t", "|", " ", ", ")
    decimal = one_of(".", ",") if "," not in separator else "."
    xs = [each / one_of(1, 8) for each in draw(st.lists(st.integers(-50, 900), min_size=4, max_size=9))]
    others = {
        "name": ["ab", "c-d", "ef"],
        "z": ["7", "12", "3"],
        "when": ["2024-01-02"],
        "note": ["ok", "NA"],
    }
    names = draw(st.permutations(["x", "y", *draw(st.lists(st.sampled_from(list(others)), unique=True))]))
    has_header = one_of(True, True, False)
    labels = one_of(None, None, '"{}"', "{}", "r{}") if has_header else None
    ending = one_of("", "", separator.strip())

    def row(number, x, y):
        cells = {"x": f"{x:g}".replace(".", decimal), "y": f"{y:g}".replace(".", decimal)}
        cells = [cells.get(name) or one_of(*others[name]) for name in names]
        return separator.join([labels.format(number)] * bool(labels) + cells if labels else cells) + ending

    header = separator.join(f'"{name}"' if labels == '"{}"' else name for name in names)
    lines = list(one_of((), ("Report",), ("# taken by hand on the roof",), ("Sales, by day", ""), ('"',)))
    lines += [one_of("", "# ") * (labels is None) + header] * has_header
    rows = {}
    for number, x in enumerate(xs, 1):
        if number > 3:
            lines += one_of((), (), ("",), ("# a remark",), (header,) * has_header)
        lines.append(row(number, x, 1 + 2 * x) + (one_of("", "", separator + "*") if number == 4 else ""))
        rows[len(lines)] = x
    lines += one_of((), ("",), ("Source: survey",))
    wanted = ["x", "y"] if has_header else [str(names.index(name) + 1) for name in "xy"]
    return one_of("\n", "\r\n").join(lines), wanted, rows


def test_any_ordinary_table_is_read_rightly_or_refused_and_seldom_refused():
    were_read = []

    @settings(max_examples=400)
    @given(written_tables())
    def check(written):
        were_read.append(is_read_rightly(*written))

    check()
    assert sum(were_read) >= 0.75 * len(were_read)


def is_read_rightly(text, wanted, rows):
    """False if the table is refused. A wrong reading fails an assertion."""
    Path("t").write_bytes(text.encode())
    try:
        table = read_table("t", wanted)
        x, y = map(table.find, wanted)
        (batch,) = table.batches(numbers=[x, y], skip_totals=True)
    except InputError as error:
        assert re.search(r"line \d+.*\w+=", str(error))
        return False
    usable = batch.is_usable
    assert dict(zip(batch.lines[usable], batch.numbers[x][usable])) == rows
    assert list(batch.numbers[y][usable]) == [1 + 2 * each for each in rows.values()]
    filled = {number for number, line in enumerate(text.splitlines(), 1) if line.strip()}
    unexplained = filled - {*table.lines_above, *batch.lines, *batch.broken}
    assert len(unexplained) == table.has_header
    return True


@pytest.mark.parametrize("title", ["", "y\n", "y,\n", "Answers, by x\n\n"])
@pytest.mark.parametrize("xs", ["1 1 2 2 2 1", "NA 1 2 2 2 1", "a a b b b a"])
@pytest.mark.parametrize("ys", ["y y n y n n", "n y n y n y", "y n n n n n"])
def test_a_value_that_is_spelled_as_its_column_is_not_the_header(title, xs, ys):
    Path("t").write_text(title + "\n".join(["x,y", *map(",".join, zip(xs.split(), ys.split()))]))
    table = read_table("t", ["y"])
    assert table.names == ["x", "y"]
    (batch,) = table.batches(levels=[1])
    codes, names = batch.levels[1]
    assert [names[code] for code in codes] == ys.split()
