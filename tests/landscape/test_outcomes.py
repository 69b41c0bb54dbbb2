"""What is said of a run."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from torchhw.landscape import trace


def outcome(function, optimizer, lr, steps, start=None, **settings):
    (run,) = trace(function, start, lr, steps, optimizer, **settings).runs.values()
    assert run.diverged == (run.outcome == "diverges")
    return run.outcome


def factor(text):
    assert text.startswith("f × ")
    return float(text.split()[2])


@given(st.floats(0.5, 50), st.integers(12, 60))
def test_gd_on_a_quadratic_follows_the_theory(a, steps):
    """Each step multiplies x by 1 - 2 a lr."""
    fast, slow, stuck, wild = (outcome(f"{a} x^2", "gd", share / a, steps) for share in (0.45, 0.99, 1, 1.01))
    assert (fast, wild) == ("converges", "diverges")
    assert [factor(slow), factor(stuck)] == pytest.approx([0.98 ** (2 * (steps // 4)), 1], rel=1e-3)


@pytest.mark.parametrize("start", [None, [-20, 20]])
def test_a_gradient_that_has_only_shrunk_is_not_convergence(start):
    assert factor(outcome("rosenbrock", "momentum", 1e-6 if start else None, 200 if start else 50, start)) > 0


@pytest.mark.parametrize("seed", range(6))
def test_noise_gets_no_word(seed):
    assert factor(outcome("x^2", "gd", None, 50, [0], noise=1, seed=seed)) > 0


def test_a_negative_value_has_a_difference_and_no_factor():
    assert outcome("x", "gd", 0.5, 8) == "f changed by -1 in the last 2 steps"
    assert outcome("x", "gd", 0.5, 0) == ""


@pytest.mark.parametrize(
    ("optimizer", "lr", "settings"), [("adam", 4, {"betas": (0.3, 0.999)}), ("gd", 0.022, {"decay": 0.002})]
)
def test_a_run_that_will_come_back_does_not_diverge(optimizer, lr, settings):
    assert factor(outcome("bowl", optimizer, lr, 20, **settings)) > 1
    assert trace("bowl", None, lr, 1000, optimizer, **settings).runs[optimizer].values.min() < 1e-6
