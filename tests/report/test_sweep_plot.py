import math

import numpy as np
import pytest

from torchhw.landscape import sweep
from torchhw.report.sweep_plot import sweep_figure

LRS = [0.005, 0.5, 50]  # on x^2, GD crawls, arrives at once, and diverges


def test_a_rule_without_a_coefficient_gets_a_curve():
    (axes,) = sweep_figure(sweep("x^2", steps=20, optimizers="gd", lrs=LRS)).axes
    curve, theory, best = axes.lines
    (shades,) = axes.collections
    np.testing.assert_equal(curve.get_ydata(), [math.nan, 1, math.nan])
    assert shades.get_array().tolist() == [[0, None, 1]]
    assert (theory.get_xdata()[0], best.get_xydata().tolist()) == (1, [[0.5, 1]])
    assert axes.get_xlim() == pytest.approx((0.0005, 500))  # half a cell beyond, on the log scale


def test_a_rule_with_a_coefficient_gets_a_map():
    swept = sweep("x^2", steps=100, optimizers="momentum", lrs=LRS, coefficients=[0, 0.2, 0.6])
    axes, _colorbar = sweep_figure(swept).axes
    theory, best = axes.lines
    _shades, colors = axes.collections
    np.testing.assert_equal(colors.get_array().filled(math.nan), swept.maps["momentum"].steps)
    assert colors.get_coordinates()[:, 0, 1].tolist() == pytest.approx([-0.1, 0.1, 0.4, 0.8])
    np.testing.assert_allclose(theory.get_xydata(), [[1, 0], [1.2, 0.2], [1.6, 0.6]])
    assert best.get_xydata().tolist() == [[0.5, 0]]
    assert (colors.norm.vmin, colors.norm.vmax) == (1, 100)


def test_a_sweep_in_which_nothing_converges():
    (axes,) = sweep_figure(sweep("saddle", steps=5, optimizers="gd", lrs=[0.1])).axes
    assert axes.get_title() == "GD: none converged"
