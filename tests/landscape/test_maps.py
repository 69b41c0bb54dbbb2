import math

import numpy as np
import pytest

from torchhw.landscape import Map


def map_of(steps, residuals, diverged):
    arrays = [np.array(each) for each in (steps, diverged, residuals)]
    return Map("Momentum", np.array([0.1, 0.2, 0.3]), "momentum", np.array([0.0, 0.5]), *arrays, theory=None)


def test_the_best_has_the_fewest_steps_and_then_the_least_residual():
    result = map_of([[math.nan, 7, 9], [8, 9, 7]], [[0, 3, 1], [1, 1, 2]], np.zeros((2, 3), bool))
    assert result.best == {"lr": 0.3, "momentum": 0.5, "steps": 7}


@pytest.mark.parametrize(
    ("diverged", "limits"),
    [([[0, 1, 0], [0, 0, 1]], [0.1, 0.2]), ([[0, 0, 0], [1, 1, 1]], [math.nan, math.nan])],
)
def test_limits_and_a_map_without_a_best(diverged, limits):
    result = map_of(np.full((2, 3), math.nan), np.ones((2, 3)), np.array(diverged, bool))
    np.testing.assert_equal(result.limits, limits)
    assert result.best == {"lr": None, "momentum": None, "steps": None}
