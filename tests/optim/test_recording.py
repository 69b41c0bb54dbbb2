"""The rule is the definition: whatever it does, every back end gives what calling it on tensors gives."""

import inspect
import itertools
import math
import random
import types
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from torchhw import FallbackWarning
from torchhw.landscape import sweep, trace
from torchhw.optim import Adam, RuleError, RuleOptimizer, rules
from torchhw.regression import bgd
from torchhw.report import watch

pytestmark = pytest.mark.filterwarnings("ignore:This overload", "ignore:__array_wrap__")
quiet = pytest.mark.filterwarnings("ignore::torchhw.FallbackWarning")


def optimizer_of(rule):
    return type("Own", (RuleOptimizer,), {"rule": staticmethod(rule)})


def start():
    return torch.linspace(-2, 2, 12, dtype=torch.float64).reshape(3, 4)


def gradient(x, k):
    return 4 * torch.sin(3 * x + k)


def by_hand(rule, steps=4, **options):
    """The plain loop that defines a rule."""
    arguments = inspect.signature(rule).parameters
    count = sum(each.kind is each.POSITIONAL_OR_KEYWORD for each in arguments.values()) - 2
    x, *states = start(), *(torch.zeros_like(start()) for _ in range(count))
    for k in range(1, steps + 1):
        result = rule(x, gradient(x, k), *states, **({"k": k} if "k" in arguments else {}), **options)
        x, *states = map(torch.as_tensor, result if isinstance(result, tuple) else [result])
    return x


def stepped(optimizer, steps=4):
    (x,) = optimizer.param_groups[0]["params"]
    for k in range(1, steps + 1):
        x.grad = gradient(x, k)
        optimizer.step()
    return x


def reads_the_old_name(x, g, m, *, lr):
    old = m
    m += g
    return x - lr * (m + old) / 2, m


def scales_the_gradient_in_place(x, g, *, lr):
    return x.sub_(g.mul_(lr))


def matrix_step(x, g, m, *, lr):
    m = 0.5 * m + g
    return x - lr * (m @ m.T) @ m / m.norm() ** 3, m


NOT_RECORDED = {
    "three operands": lambda x, g, *, lr: x.sub(lr, g),
    "numpy's norm": lambda x, g, *, lr: x - lr * g / np.linalg.norm(g.cpu()),
    "numpy's reduction": lambda x, g, *, lr: x - lr * g / float(np.maximum.reduce(np.asarray(g.cpu()), None)),
    "a type": lambda x, g, *, lr, c=0.5: x - lr * (g.clamp(-c, c) if isinstance(c, float) else g),
    "a type, far off": lambda x, g, *, lr, c=1e30: x - lr * (g.clamp(-c, c) if type(c) is float else g),
    "a tensor's type": lambda x, g, *, lr: x - lr * g * (2 if torch.is_tensor(g) else 1),
    "a set": lambda x, g, *, k, lr: x - lr * g * (0.5 if k in {1, 2} else 1),
    "a dictionary": lambda x, g, *, k, lr: x - lr * g * {3: 0.5}.get(k, 1),
    "text": lambda x, g, *, k, lr: x - lr * g * str(k).count("2"),
    "a branch": lambda x, g, *, k, lr: x - lr * g if k % 2 else x,
    "math": lambda x, g, *, k, lr: x - lr * g / math.sqrt(k),
    "a shape": lambda x, g, *, lr: x - lr * g * g.shape[-1],
    "a tensor from outside": lambda x, g, *, lr: x - lr * g * torch.arange(4),
    "or": lambda x, g, *, lr: x - lr * ((g > 0) + (g > 1)),
    "alpha": lambda x, g, *, lr: torch.add(x, g, alpha=-lr),
    "an alias": reads_the_old_name,
    "in place": scales_the_gradient_in_place,
    "matrices": matrix_step,
}


@pytest.mark.parametrize("name", NOT_RECORDED)
def test_what_cannot_be_recorded_is_called_with_one_warning(name, backend):
    rule = NOT_RECORDED[name]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", FallbackWarning)
        optimizer = optimizer_of(rule)([start()], lr=0.125, backend=backend)
        x = stepped(optimizer)
    assert_close(x, by_hand(rule, lr=0.125))
    assert [each.category for each in caught].count(FallbackWarning) == (backend != "eager")
    assert "eager call" in optimizer.explain()


@quiet
def test_a_called_rule_cannot_change_the_gradient():
    x = torch.ones(2)
    x.grad = torch.ones(2)
    optimizer_of(scales_the_gradient_in_place)([x], lr=0.25).step()
    assert (x.tolist(), x.grad.tolist()) == ([0.75, 0.75], [1, 1])


@pytest.mark.parametrize(
    ("rule", "why"),
    [
        (lambda x, g, *, lr: x - lr * g.pow(2, 3), "fails on tensors: TypeError: pow"),
        (lambda x, g, *, lr: x - lr if g > 0 else x, "fails on tensors.*ambiguous"),
        (lambda x, g, *, lr: x - lr * math.sqrt(g), "fails on tensors"),
        (lambda x, g, *, lr: x - lr * torch.maximum(g, 0.5), "fails on tensors: TypeError: maximum"),
        (lambda x, g, *, lr: (x - lr * g).sum(), r"the new x \(\)"),
        (lambda x, g, v, *, lr: x - lr * g, "return the new x, v"),
        (lambda x, g, lr: x - lr * g, r"note the \*"),
    ],
)
def test_a_rule_that_fails_on_tensors_is_refused(rule, why):
    with pytest.raises(RuleError, match=why):
        optimizer_of(rule)([torch.zeros(1), start()], lr=0.1)
    with pytest.raises(RuleError, match=why):
        stepped(optimizer_of(rule)([start()], lr=0.1, backend="eager"))


@quiet
@pytest.mark.parametrize(
    "draw",
    [
        lambda: random.gauss(0, 1),
        lambda: 5.0 * (random.random() < 0.2),
        lambda: np.random.normal(),
        lambda: torch.rand(1).item(),
        lambda: torch.randn(3, 4),
    ],
)
def test_random_numbers_are_drawn_in_each_step_and_only_then(draw, backend):
    def rule(x, g, *, lr):
        return x - lr * (g + draw())

    def seeded(run):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        return run()

    mine = seeded(lambda: stepped(optimizer_of(rule)([start()], lr=0.01, backend=backend), 30))
    assert_close(mine, seeded(lambda: by_hand(rule, 30, lr=0.01)))


def helper_that_reads(config):
    return lambda: config.factor


@pytest.mark.parametrize("holder", ["closure", "list", "object", "module", "helper"])
def test_a_variable_from_outside_is_read_in_each_step(holder, backend):
    factor, factors = 2, [2]
    config, module = types.SimpleNamespace(factor=2), types.ModuleType("config")
    module.factor, helper = 2, helper_that_reads(config)
    rule = {
        "closure": lambda x, g, *, lr: x - factor * lr * g,
        "list": lambda x, g, *, lr: x - factors[0] * lr * g,
        "object": lambda x, g, *, lr: x - config.factor * lr * g,
        "module": lambda x, g, *, lr: x - module.factor * lr * g,
        "helper": lambda x, g, *, lr: x - helper() * lr * g,
    }[holder]
    x = torch.zeros(1)
    x.grad = torch.ones(1)
    with warnings.catch_warnings(action="error", category=FallbackWarning):
        optimizer = optimizer_of(rule)([x], lr=1.0, backend=backend)
        optimizer.step()
    with warnings.catch_warnings(action="ignore", category=FallbackWarning):
        for factor in (30, 400):
            factors[0] = config.factor = module.factor = factor
            optimizer.step()
    assert x.item() == -432


@quiet
def test_a_rule_that_counts_its_calls_is_not_frozen():
    calls = itertools.count()
    optimizer = optimizer_of(lambda x, g, *, lr: x - lr * next(calls) + 0 * g)([x := torch.zeros(1)], lr=1.0)
    first = next(calls) + 1
    stepped(optimizer, 3)
    assert x.item() == -(3 * first + 3)


def test_an_option_of_another_type_or_length_is_recorded_anew(backend):
    def rule(x, g, *, lr, boost=True, factors=(1.0,)):
        return x - lr * boost * sum(factors) * g

    x, y = torch.zeros(1), torch.zeros(1)
    x.grad = y.grad = torch.ones(1)
    optimizer = optimizer_of(rule)([{"params": [x]}, {"params": [y], "boost": 5.0}], lr=1.0, backend=backend)
    optimizer.step()
    assert (x.item(), y.item()) == (-1, -5)
    first, second = optimizer.param_groups
    first["factors"], second["factors"] = (1.0, 10.0), [1.0]
    optimizer.step()
    first["boost"] = 2.0
    second["factors"].append(2.0)
    optimizer.step()
    assert (x.item(), y.item()) == (-1 - 11 - 22, -5 - 5 - 15)


def test_eager_calls_the_textbooks_function_on_real_tensors_only(monkeypatch):
    seen, adam = [], rules.adam

    def listening(x, g, m, v, *, k, lr, **others):
        seen.append((type(x), type(v), k, lr))
        return adam(x, g, m, v, k=k, lr=lr, **others)

    monkeypatch.setattr(rules, "adam", listening)
    optimizer = Adam([start()], lr=0.5, backend="eager")
    stepped(optimizer, 2)
    assert seen == [(torch.Tensor, torch.Tensor, 1, 0.5), (torch.Tensor, torch.Tensor, 2, 0.5)]
    assert set(optimizer.state_dict()["state"][0]) == {"step", "exp_avg", "exp_avg_sq"}


@quiet
def test_the_shared_options_surround_a_called_rule():
    own = optimizer_of(lambda x, g, *, lr: x - lr * g / g.abs().sort().values[-1])
    x = torch.tensor([100.0, 0.0], dtype=torch.bfloat16)
    x.grad = torch.tensor([-30.0, 40.0], dtype=torch.bfloat16).to_sparse()
    optimizer = own(
        [x], lr=0.125, max_grad_norm=5.0, maximize=True, weight_decay=0.05, ema=0.5, state_bits=32
    )
    optimizer.step()  # the rule sees -(-3, 4) + (5, 0)
    assert_close(optimizer.state[x]["ema_average"], torch.tensor([99.875, 0.0625]))
    assert (x[0], optimizer.grad_norm) == (100, 50)


@quiet
def test_a_called_rule_drives_trace_sweep_regression_and_watch(curve):
    own = optimizer_of(lambda x, g, *, lr: x - lr * g / g.norm())
    traced = trace("3x + 4y", lr=0.5, steps=2, optimizers=own)
    assert traced.runs["own"].points[2] == pytest.approx([0.4, 0.2])
    assert "own" in traced.page().html
    # Each run has a norm of its own: only steps of 1 arrive at the minimum, which is 5 away.
    swept = sweep("x^2 + y^2", start=[3, 4], steps=5, optimizers=own, lrs=[0.5, 1.0]).maps["own"]
    assert swept.residuals[0] == pytest.approx([0.5, 0], abs=1e-12)
    fit = bgd([0, 1], [100, 300], lr=1.0, epochs=1, init=[0, 0], optimizer=own)
    assert fit.weights == pytest.approx([0.8, 0.6])  # the gradient is -(400, 300)
    model = torch.nn.Linear(2, 1, bias=False)
    with watch(model, optimizer := own(model.parameters(), lr=0.5), "log"):
        model(torch.tensor([3.0, 4.0])).backward()
        optimizer.step()
    assert curve("log", "effective_lr/weight") == pytest.approx({0: 0.1})


def test_explain_tells_each_group_apart():
    groups = [{"params": [torch.zeros(5)]}, {"params": [torch.zeros(7).bfloat16()], "ema": 0.9}]
    first, second, *code = Adam(groups).explain().split("\n\n")
    assert "5 weights of float32" in first and "a compiled loop" in first and "16 bytes" in first
    assert "7 weights of bfloat16" in second and "12 bytes" in second
    assert len(code) == 2 and "is 1 / (1 - (betas[0] ** k))" in code[0] and "for i in range" in code[0]
    assert 'list operations, because backend="tensor"' in Adam([start()], backend="tensor").explain()


# Each operation as an operator or function of torch's, as a method, and in numpy's spelling. Arguments are
# kept inside each function's domain, and away from its poles.
SPELLINGS = [
    ["({0} + {1})", "torch.add({0}, {1})", "{0}.add({1})", "np.add({0}, {1})", "{0}.add({1}, alpha=lr)"],
    ["({0} - {1})", "torch.subtract({0}, {1})", "{0}.sub({1})", "np.subtract({0}, {1})", "{0}.sub(lr, {1})"],
    ["({0} * {1})", "torch.mul({0}, {1})", "{0}.multiply({1})", "np.multiply({0}, {1})"],
    ["({0} / (1 + abs({1})))", "{0}.div(2 + {1}.tanh())", "np.divide({0}, 1 + np.square({1}))"],
    ["{0} ** 2", "torch.square({0})", "{0}.pow(3)", "np.power({0}, 2)", "(1 + abs({0})) ** -lr"],
    ["(-{0})", "torch.neg({0})", "{0}.negative()", "np.negative({0})"],
    ["torch.sqrt(1 + abs({0}))", "(1 + {0}.abs()).rsqrt()", "np.sqrt(1 + np.abs({0}))"],
    ["torch.exp(-abs({0}))", "(1 + {0}.abs()).log()", "np.tanh({0})", "{0}.sin()"],
    ["torch.maximum({0}, {1})", "{0}.minimum({1})", "np.maximum({0}, {1})", "np.minimum({0}, lr)"],
    ["torch.clamp({0}, -lr, 1)", "{0}.clamp(max=lr)", "{0}.clip(min=-1)", "torch.lerp({0}, {1}, lr)"],
    [
        "torch.where(g > 0, {0}, {1})",
        "{0}.where(g.lt(lr), {1})",
        "torch.as_tensor(np.where(g > 0, {0}, {1}))",
    ],
    ["({0} * torch.sign(g))", "({0} * (g >= 1))", "({0} * np.sign(g))"],
    ["({0} / k)", "({0} * (1 - lr**k))", "({0} * (k > 2))", "({0} / np.sqrt(k))", "({0} * min(k, 2))"],
    ["({0} - {1}.mean())", "({0} / (1 + {1}.norm()))", "({0} * torch.sum({1}, 0, keepdim=True))"],
    [
        "({0} - {1}.amax(-1, keepdim=True))",
        "({0} + torch.min({1}))",
        "({0} * {1}.norm(1, dim=1, keepdim=True))",
    ],
    ["({0} - {1}.std())", "({0} / (1 + np.linalg.norm({1})))", "{0}.flip(0)"],
]
FORMULAS = st.recursive(
    st.sampled_from(["x", "g", "m"]),
    lambda inner: st.builds(
        lambda form, a, b: form.format(f"({a})", f"({b})"),
        st.sampled_from(SPELLINGS).flatmap(st.sampled_from),
        inner,
        inner,
    ),
    max_leaves=5,
)


@quiet
@pytest.mark.parametrize("backend", ["auto", "tensor", "triton", "eager"])
@settings(max_examples=40)
@given(direction=FORMULAS, state=FORMULAS)
def test_random_rules_equal_their_plain_call(backend, direction, state):
    if backend == "triton":
        pytest.importorskip("triton")
    source = f"lambda x, g, m, *, k, lr: (x - lr * torch.tanh({direction}), torch.tanh({state}))"
    rule = eval(source, {"torch": torch, "np": np})
    mine = stepped(optimizer_of(rule)([start()], lr=0.25, backend=backend), 3)
    assert_close(mine, by_hand(rule, 3, lr=0.25), rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("row", SPELLINGS[:-1])
def test_the_usual_spellings_are_recorded(row):
    for form in row[:2]:
        rule = eval(f"lambda x, g, *, k, lr: x - {form.format('g', 'x')}", {"torch": torch})
        assert "call" not in optimizer_of(rule)([start()], lr=0.5, backend="tensor").explain()


def hands_states_on(x, g, m, previous_m, previous_x, late, *, lr):
    """Its passes read old states after new ones are known, and write states that are copies of others."""
    new_m = 0.5 * m + g
    scale = (new_m + previous_m).norm() + (x - previous_x).abs().mean(0, keepdim=True)
    step = (new_m - previous_m / scale) / scale
    return x - lr * (step + late) / step.abs().max(), new_m, m, x, step


def test_passes_between_reductions_see_the_old_states():
    optimizer = optimizer_of(hands_states_on)([start()], lr=0.25)
    assert "runs as a compiled pass" in optimizer.explain()
    assert_close(stepped(optimizer), by_hand(hands_states_on, lr=0.25))
