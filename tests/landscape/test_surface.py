import pytest

from torchhw import InputError
from torchhw.landscape import NAMED, Surface, sweep, trace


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


def test_the_variables_of_python_functions():
    assert Surface.of(lambda a, b, scale=2: scale * a * b).variables == ("a", "b")
    assert Surface.of(lambda p: p.square().sum(), [1, 2, 3]).variables == ("p1", "p2", "p3")
    assert Surface.of(lambda *p: p[0] * p[1], [1, 2]).variables == ("p1", "p2")


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: 1.0, "one number"),
        (lambda x: x.repeat(2), "one number"),
        (lambda x: x.detach(), "no gradient"),
    ],
)
def test_bad_python_functions(function, cause):
    with pytest.raises(InputError, match=cause):
        Surface.of(function)


def test_a_start_with_a_finite_value_and_no_finite_gradient_is_refused():
    with pytest.raises(InputError, match="not finite"):
        Surface.of("sqrt(x)", [0])


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("x^2 + 3x*y + 4y^2 - x", (5 - 18**0.5, 5 + 18**0.5)),
        ("(x + y)^2", (0, 4)),
        ("x + y", None),
        ("x^2 - y^2", None),
        ("x^2 + relu(x - 100)", None),  # a quadratic only near the start
    ],
)
def test_curvatures(formula, expected):
    assert Surface.of(formula).curvatures() == pytest.approx(expected)
