import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from torchhw import InputError
from torchhw.landscape import NAMED, Formula, sweep, trace
from torchhw.optim import OPTIMIZERS


def value(text, *point):
    return Formula.parse(text)(*torch.tensor(point, dtype=torch.float64)).item()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("50*x**2 + y**2", 209),
        ("50x^2 + y^2", 209),
        ("50x² + y²", 209),
        ("-x^2 − y", -7),
        ("x^y^2 / 2x", 512),
        ("2(x + 1)(y - 1)", 12),
        ("x^-1 + 1e-1y", 0.8),
        ("x10 - x2", 1),
        ("max(x, y) + sin(pi/2) + ln(e) + SQRT(2x)", 7),
    ],
)
def test_formulas(text, expected):
    assert value(text, 2, 3) == pytest.approx(expected)


expressions = st.recursive(
    st.sampled_from([("x", 0.7), ("2", 2.0), ("0.5", 0.5)]),
    lambda inner: st.one_of(
        st.tuples(inner, inner).map(lambda ab: (f"({ab[0][0]} - {ab[1][0]})", ab[0][1] - ab[1][1])),
        st.tuples(inner, inner).map(lambda ab: (f"{ab[0][0]} * {ab[1][0]}", ab[0][1] * ab[1][1])),
        inner.map(lambda a: (f"-cos({a[0]})^2", -(math.cos(a[1]) ** 2))),
    ),
    max_leaves=12,
)


@given(expressions)
def test_random_formulas(expression):
    assert value(f"x + {expression[0]}", 0.7) == pytest.approx(0.7 + expression[1])


@pytest.mark.parametrize(
    ("formula", "start", "cause"),
    [
        ("__import__('os').system('touch made')", None, "character 1"),
        ("x + foo(y)", None, "unknown function 'foo'.*character 5"),
        ("x + xy", None, "unknown name 'xy'"),
        ("rosenbrok", None, "rosenbrock"),
        ("x + * y", None, "syntax error.*character 5"),
        ("(x", None, r"expected '\)'"),
        ("x.real", None, "unexpected"),
        ("x + y", [1], "1 coordinates.*x, y"),
        ("9^9^9^9", None, "no variable"),
        ("log(x)", [-1], "not finite"),
        ("(" * 200 + "x" + ")" * 200, None, "nesting"),
        ("x+" * 6000, None, "limit"),
    ],
    ids=lambda x: str(x)[:20],
)
def test_bad_formulas(formula, start, cause):
    with pytest.raises(InputError, match=cause):
        trace(formula, start)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_paths_equal_the_optimizer_classes(name):
    x = torch.tensor([-1.2, 1], dtype=torch.float64, requires_grad=True)
    optimizer, run = OPTIMIZERS[name]([x], lr=1e-3), trace("rosenbrock", optimizers=name).runs[name]
    for point in run.points[1:]:
        optimizer.zero_grad()
        ((1 - x[0]) ** 2 + 100 * (x[1] - x[0] ** 2) ** 2).backward()
        optimizer.step()
        assert x.tolist() == pytest.approx(point, abs=1e-12)


def test_effective_rates():
    runs = trace(steps=40).runs
    assert runs["adagrad"].effective_lrs[1] == pytest.approx([0.0009999999999995, 0.0499999999375], rel=1e-13)
    assert (np.diff(runs["adagrad"].effective_lrs[1:], axis=0) <= 0).all()
    assert (np.diff(runs["rmsprop"].effective_lrs[1:], axis=0) > 0).any()
    directions = {name: run.gradients[:-1] for name, run in runs.items()}
    directions["momentum"] = runs["momentum"].states["v"][1:]
    directions["adam"] = runs["adam"].states["m"][1:] / (1 - 0.9 ** np.arange(1, 41))[:, None]
    for name, run in runs.items():
        np.testing.assert_allclose(
            -np.diff(run.points, axis=0), run.effective_lrs[1:] * directions[name], 1e-9
        )


@pytest.mark.parametrize("steps", [3, 20, 2000])
def test_a_diverged_run_is_marked_and_finite(steps):
    runs = trace(steps=steps).runs
    assert [name for name, run in runs.items() if run.diverged] == ["gd", "momentum"]
    assert np.isfinite(runs["gd"].values).all() and len(runs["adam"].points) == steps + 1


@pytest.mark.parametrize("name", NAMED)
def test_named_functions_descend(name):
    values = trace(name, optimizers="adam").runs["adam"].values
    assert values[-1] < values[0]


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: 50 * x**2 + y**2,
        lambda p: 50 * p[0] ** 2 + p[1] ** 2,
        lambda x, y: 50 * x**2 + (y**2 if y else y),
    ],
)
def test_python_functions(function):
    assert trace(function, [1, 1], steps=2).runs["gd"].points[2] == pytest.approx([81, 0.64])
    assert sweep(function, [1, 1], 100, "gd", lrs=[0.019, 0.021]).maps["gd"].diverged.tolist() == [
        [False, True]
    ]


def test_the_sweep_finds_the_theory():
    maps = sweep(optimizers=["gd", "momentum"]).maps
    spacing = maps["gd"].lrs[1] / maps["gd"].lrs[0]
    assert maps["gd"].best["lr"] == pytest.approx(1 / 51, rel=0.05)
    assert (maps["gd"].theory[0], maps["momentum"].theory[18]) == pytest.approx((0.02, 0.038))
    for result in maps.values():
        assert (result.limits <= result.theory).all() and (result.theory < result.limits * spacing).all()


def test_best_rates_of_gd_and_momentum():
    gd = trace(lr=1 / 51, optimizers="gd").runs["gd"].points
    assert abs(gd[1:] / gd[:-1]) == pytest.approx(49 / 51)
    factor = (50**0.5 - 1) / (50**0.5 + 1)
    run = trace(lr=4 / (10 + 2**0.5) ** 2, steps=1000, optimizers="momentum", momentum=factor**2).runs[
        "momentum"
    ]
    assert abs(run.points[-1] / run.points[-2]) == pytest.approx(0.7522, abs=1e-3)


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
