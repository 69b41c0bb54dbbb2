import math

import numpy as np
import pytest

from torchhw import InputError
from torchhw.landscape import sweep, trace
from torchhw.optim import RuleOptimizer


def test_the_sweep_finds_the_theory():
    maps = sweep(optimizers=["gd", "momentum"]).maps
    spacing = maps["gd"].lrs[1] / maps["gd"].lrs[0]
    assert maps["gd"].best["lr"] == pytest.approx(1 / 51, rel=0.05)
    assert (maps["gd"].theory[0], maps["momentum"].theory[18]) == pytest.approx((0.02, 0.038))
    for result in maps.values():
        assert (result.limits <= result.theory).all() and (result.theory < result.limits * spacing).all()


@pytest.mark.parametrize(
    ("name", "options"), [("momentum", {"momentum": 0.5}), ("adam", {"betas": (0.5, 0.999)})]
)
def test_a_sweep_cell_is_a_trace(name, options):
    steps = sweep(optimizers=name, lrs=[0.001, 0.025], coefficients=[0.2, 0.5]).maps[name].steps
    norms = np.linalg.norm(
        trace(lr=0.025, steps=500, optimizers=name, **options).runs[name].gradients, axis=1
    )
    assert steps[1, 1] == 1 + np.flatnonzero(norms > 1e-4 * norms[0])[-1]


def test_theory_is_only_for_quadratics():
    assert sweep("x^2 + 3x*y + 4y^2 - x", steps=1).maps["gd"].theory == pytest.approx([2 / (5 + 18**0.5)])
    for formula in ("rosenbrock", "saddle", "x^2 + abs(x)"):
        assert sweep(formula, steps=1).maps["gd"].theory is None


def test_a_sweep_keeps_adams_second_beta_and_eps():
    settings = {"steps": 20, "optimizers": "adam", "betas": (0.5, 0.7), "eps": 0.1}
    swept = sweep(lrs=[0.1], coefficients=[0.5], **settings).maps["adam"]
    norms = np.linalg.norm(trace(lr=0.1, **settings).runs["adam"].gradients, axis=1)
    assert (swept.coefficient, swept.residuals.item()) == ("b1", pytest.approx(norms[-1] / norms[0]))


def test_growing_peaks_are_divergence_and_circling_is_not():
    # GD multiplies x^2 by (1 - 2 lr)^2 at each step: by 1, and by 1.04, which is far from a million in all.
    assert sweep("x^2", steps=100, optimizers="gd", lrs=[1, 1.01]).maps["gd"].diverged.tolist() == [
        [False, True]
    ]
    circling = sweep("x^2", steps=200, optimizers="rmsprop", lrs=[5, 10], coefficients=[0.5]).maps["rmsprop"]
    assert (circling.residuals > 1).all() and not circling.diverged.any()


@pytest.mark.parametrize(("steps", "expected"), [(14, math.nan), (15, 14), (200, 14)])
def test_a_run_must_stay_small_for_a_while(steps, expected):
    # The gradient halves at each step, and 2^-14 is the first power below 1e-4.
    np.testing.assert_equal(
        sweep("x^2", steps=steps, optimizers="gd", lrs=[0.25]).maps["gd"].steps, [[expected]]
    )


def test_a_plateau_above_the_start_is_not_convergence():
    gd = sweep("-exp(-x^2)", steps=50, optimizers="gd", lrs=[0.5, 100]).maps["gd"]
    assert (gd.residuals < 1e-4).all() and np.isnan(gd.steps).tolist() == [[False, True]]


def test_every_tenth_step_and_the_last_are_reported():
    reports = []
    sweep("x^2", steps=25, optimizers="gd", lrs=[0.25, 0.5, 0.001, 2], callback=reports.append)
    assert {each.step: each.values["share converged"] for each in reports} == {10: 0.25, 20: 0.5, 25: 0.5}


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"lrs": [0, 1]}, "step sizes"),
        ({"lrs": [1, math.nan]}, "step sizes"),
        ({"lrs": []}, "step sizes"),
        ({"coefficients": [0, 1]}, "coefficients"),
        ({"tolerance": 1}, "tolerance"),
        ({"start": [0, 0]}, "no run would move"),
        ({"lrs": np.arange(1, 10_000), "coefficients": np.arange(5000) / 5000}, "the limit is"),
    ],
)
def test_bad_settings(settings, cause):
    with pytest.raises(InputError, match=cause):
        sweep(steps=1, **settings)


def test_a_last_gradient_that_is_not_a_number_is_divergence():
    assert sweep("sqrt(abs(x))", steps=1, optimizers="gd", lrs=[2]).maps["gd"].diverged.all()


@pytest.mark.parametrize(("jump_at", "diverged"), [(7, False), (8, True)])
def test_a_late_peak_is_forgiven_if_the_run_comes_back(jump_at, diverged):
    class Jump(RuleOptimizer):
        @staticmethod
        def rule(x, g, *, k, lr):
            return 0 * x + lr + 3 * (k == jump_at)

    assert sweep("x^2", steps=8, optimizers=Jump, lrs=[0.5]).maps["jump"].diverged.item() == diverged


@pytest.mark.parametrize("scale", [1, 1e9])
def test_a_fall_from_a_hilltop_into_a_valley_is_convergence(scale):
    gd = sweep(f"{scale} * (x^4 - x^2)", [1e-8], 200, "gd", lrs=[0.1 / scale]).maps["gd"]
    assert not gd.diverged.item() and gd.steps.item() < 200
