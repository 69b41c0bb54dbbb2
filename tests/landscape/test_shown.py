"""How a trace and a sweep show themselves."""

import math

import numpy as np
import pytest

from torchhw import InputError
from torchhw.landscape import sweep, trace


def test_a_trace_is_a_row_for_each_run():
    traced = trace("x^2", lr=[0.25, 2], steps=3, optimizers="gd")  # x is multiplied by 0.5, or by -3
    _, _, calm, wild = repr(traced).splitlines()
    assert calm.split()[:5] == ["GD", "lr", "0.25", "(0.125)", "0.01562"]
    assert calm.endswith("f × 0.25 in the last step")
    assert wild.split() == ["GD", "lr", "2", "(-27)", "729", "diverges"]
    assert traced._repr_html_().count("<tr>") == 3


def test_reprs_are_short_however_large_the_result():
    traced, swept = trace(lambda p: (p * p).sum(), [1] * 100, steps=100), sweep(steps=20)
    for result in (traced, swept):
        assert len(repr(result)) < 1000
    for part in (traced.runs["adam"], swept.maps["adam"]):
        assert "Adam" in repr(part) and len(repr(part)) < 200


@pytest.mark.parametrize("run", [trace, sweep])
def test_a_notebook_gets_names_as_text_and_a_picture(run):
    def function(x):
        return x**2

    function.__name__ = "a<script>b"
    result = run(function, steps=2, optimizers="gd")
    assert "a&lt;script&gt;b" in result._repr_html_()
    assert result.plot()._repr_png_().startswith(b"\x89PNG")


def test_limits_frame_the_paths_and_the_contours():
    traced = trace("bowl", lr=0.009, steps=400, optimizers="gd")
    paths = traced.plot(xlim=(-0.01, 0.01), ylim=(-0.02, 0.02)).axes[0]
    assert paths.axis() == (-0.01, 0.01, -0.02, 0.02)
    np.testing.assert_equal(paths.lines[0].get_xydata(), traced.runs["gd"].points)  # it starts far outside
    assert paths.collections[0].levels.max() <= 50 * 0.01**2 + 0.02**2


def test_wide_limits_show_more_of_a_diverged_run():
    paths = trace("bowl", optimizers=["gd", "adam"]).plot(xlim=(-1000, 1000)).axes[0]
    assert paths.lines[0].get_xdata()[:4] == pytest.approx([1, -9, 81, -729])


def test_with_one_variable_ylim_is_for_the_value():
    paths = trace("x^2", steps=2).plot(xlim=(-2, 2), ylim=(0, 3)).axes[0]
    assert paths.axis() == (-2, 2, 0, 3)


@pytest.mark.parametrize("limits", [(1, 1), (2, 1), (0, math.inf), (0,), 3, "ab"])
def test_bad_limits(limits):
    with pytest.raises(InputError, match="ylim must be two"):
        trace(steps=1).plot(ylim=limits)


@pytest.mark.parametrize("width", [40, 80, 200])
@pytest.mark.parametrize("start", [[1, 2], [1, 2, 3, 4, 5, 6, 7]])
def test_the_step_table_fits_and_loses_no_number(width, start):
    traced = trace(lambda p: (p**4).sum(), start, steps=120, optimizers="adam")
    lines = repr(traced.step_table(width=width)).splitlines()
    assert max(map(len, lines)) <= width
    run = traced.runs["adam"]
    arrays = [run.points, run.values, run.gradients, *run.states.values(), *run.corrected_moments.values()]
    expected = np.hstack([array[60] for array in [*arrays, run.effective_lrs]])
    cells = " ".join(line[3:] for line in lines if line.startswith("60 "))
    assert [float(cell.strip("(),")) for cell in cells.split()] == pytest.approx(expected, rel=1e-5)


def test_the_step_table_in_a_notebook_and_of_one_run():
    traced = trace(steps=150, lr=0.01, optimizers=["gd", "adam"])
    assert traced.step_table()._repr_html_().count("<tr>") == 2 * 152
    assert "GD" not in repr(traced.step_table("adam"))
    with pytest.raises(InputError, match="the runs are gd, adam"):
        traced.step_table("sgd")
