"""Tables of many batches and many files: the results do not depend on how the rows are cut."""

import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from torchhw.regression import Regressor, fit_table, predict_batches, read_table


def curve(rows):
    random = np.random.default_rng(0)
    x, g = random.uniform(-2, 2, rows), random.choice(["a", "b"], rows)
    return pd.DataFrame({"x": x, "g": g, "y": x**2 + (g == "b") + random.normal(size=rows)})


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr("torchhw.tables.text_file.BLOCK_BYTES", 2**15)


def test_held_out_rows_and_folds_are_the_same_from_one_file_or_three():
    frame = curve(100_000)
    frame.to_csv("all.csv", index=False)
    frame[:10].to_csv("a.csv", index=False)
    frame[10:70_000].to_parquet("b")
    frame[70_000:][["y", "g", "x"]].to_csv("c.csv.gz", index=False)
    one, three = (
        fit_table(read_table(files), "y", model=Regressor("auto", max_degree=3), holdout=0.3)
        for files in ("all.csv", ["a.csv", "b", "c.csv.gz"])
    )
    np.testing.assert_allclose(one.degrees, three.degrees, rtol=1e-8)
    (X, y), (held_X, held_y) = three.training, three.held_out
    assert (one.model.degree_, len(y), len(held_y)) == (2, 70_000, 30_000)

    def terms(inputs):
        x, g = inputs.T
        return np.column_stack([x**0, x, g, x**2, x * g])

    weights = np.linalg.lstsq(terms(X), y, rcond=None)[0]
    assert three.holdout_loss == pytest.approx(np.mean((terms(held_X) @ weights - held_y) ** 2))
    some, some_held = three.sample(500)
    assert np.isin(some.targets, y).sum() == np.isin(some_held.targets, held_y).sum() == 500
    assert three.plot().axes[0].collections[0].get_label() == "training (3,000 of 70,000)"


def test_skips_are_by_file_and_line(cli):
    Path("a.csv").write_text("x,y\n1,3\n2,NA\n")
    Path("b.csv").write_text("June\ny;x\n5;2\n?;3\n9;4\n")
    assert list(fit_table(read_table(["a.csv", "b.csv"]), "y").skipped) == [("a.csv", 3), ("b.csv", 4)]
    text = cli("regress", "fit", "a.csv", "b.csv", "--target", "y", "--out", "m", as_json=False)
    assert "(3 of a.csv, 4 of b.csv): y is missing" in text and "line 1 of b.csv: above the table" in text
    result = cli("regress", "predict", "m", "a.csv", "b.csv")
    assert result["predictions"] == pytest.approx([3, 5, 5, 7, 9])
    assert (result["lines"], result["files"]) == ([2, 3, 3, 4, 5], ["a.csv"] * 2 + ["b.csv"] * 3)


def test_memory_does_not_grow_with_the_rows_or_the_skips(small_blocks):
    def peak(rows):
        Path("t.csv").write_text("x,y\n" + "1.5,4\n2.5,6\n3.5,8\nNA,1\n" * (rows // 4))
        tracemalloc.start()
        fit = fit_table(read_table("t.csv"), "y", holdout=0.1)
        predicted = sum(len(each.lines) for each in predict_batches(fit.model, read_table("t.csv")))
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert (fit.n_skipped, len(fit.skipped), predicted) == (rows // 4, 10_000, rows)
        return most

    assert peak(200_000) * 1.5 > peak(1_000_000)
