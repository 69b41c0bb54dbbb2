"""Every function that makes its own optimizers reads the user's choice in the same way."""

import warnings
from functools import partial

import numpy as np
import pytest
import torch

from torchhw import FallbackWarning, InputError, lm, optim
from torchhw.experiments import race
from torchhw.landscape import sweep, trace
from torchhw.lm.sources import xor_source
from torchhw.optim import GD, Momentum, RuleOptimizer
from torchhw.optim.spec import OptimizerSpec
from torchhw.regression import bgd


class Plain(torch.optim.Optimizer):
    """Gradient descent, written as a user would without torchhw."""

    def __init__(self, params, lr, scale=1.0):
        super().__init__(params, {"lr": lr, "scale": scale})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for x in group["params"]:
                x -= group["lr"] * group["scale"] * x.grad


class Unrecordable(RuleOptimizer):
    @staticmethod
    def rule(x, g, *, lr):
        return x - lr * g.flip(0).flip(0)


# Each takes two steps of size 0.125 on x² from x = 1, and returns the last x of each optimizer by name.
def traced(optimizers):
    return {name: run.points[-1, 0] for name, run in trace("x^2", [1], 0.125, 2, optimizers).runs.items()}


def swept(optimizers):
    maps = sweep("x^2", [1], 2, optimizers, lrs=[0.125, 0.25], coefficients=[0]).maps
    return {name: each.residuals[0, 0] for name, each in maps.items()}


def raced(optimizers):
    model = torch.nn.ParameterList([torch.ones(1)])
    result = race(model, lambda model, _: model[0].square().sum(), [0], optimizers, [0.25, 0.125], steps=3)
    return {run.optimizer: run.losses[-1] ** 0.5 for run in result.runs}


def fitted(optimizer, **options):
    return bgd([1], [0], 0.125, 2, intercept=False, init=[1], optimizer=optimizer, **options).weights[0]


def trained(optimizer, **options):
    return [each.loss for each in lm.compare(xor_source(), steps=3, optimizer=optimizer, **options)]


several = pytest.mark.parametrize("run", [traced, swept, raced])
CHOICES = [
    (Plain, "Plain", 0.75**2),
    (partial(Plain, scale=2), "Plain(scale=2)", 0.5**2),
    (torch.optim.SGD, "torch.SGD", 0.75**2),
    (partial(Momentum, momentum=0.5), "momentum(momentum=0.5)", 0.75 - 0.125 * (1.5 + 1)),
    (lambda params, lr: Plain(params, lr), "<lambda>", 0.75**2),
]


@several
@pytest.mark.parametrize(("optimizer", "name", "expected"), CHOICES)
def test_a_class_a_partial_and_a_function_run_alone_in_a_list_or_in_a_dict(run, optimizer, name, expected):
    assert run(optimizer) == pytest.approx({name: expected})
    assert run([optimizer, optimizer]) == pytest.approx({name: expected, f"{name} (2)": expected})
    assert run({"mine": optimizer}) == pytest.approx({"mine": expected})


@pytest.mark.parametrize(("optimizer", "name", "expected"), CHOICES)
def test_regression_takes_the_same_choices(optimizer, name, expected):
    assert fitted(optimizer) == pytest.approx(expected)


def test_a_language_model_takes_the_same_choices():
    assert trained(partial(Plain, scale=2), lr=0.5) == pytest.approx(trained(torch.optim.SGD, lr=1.0))
    with pytest.raises(InputError, match="needs a closure"):
        trained(torch.optim.LBFGS)


def test_regression_gives_lbfgs_its_closure():
    fit = bgd([0, 0.2, 0.4, 0.6], [1, 1.4, 1.8, 2.2], 1.0, 3, seed=0, optimizer=torch.optim.LBFGS)
    np.testing.assert_allclose(fit.weights, [1, 2], atol=1e-4)


@several
@pytest.mark.parametrize("empty", [[], (), {}])
def test_no_optimizer_at_all_is_refused(run, empty):
    with pytest.raises(InputError, match="optimizers is empty"):
        run(empty)


def test_an_option_that_is_given_twice_or_cannot_be_honoured_is_refused():
    with pytest.raises(InputError, match="already sets scale"):
        fitted(partial(Plain, scale=2), optimizer_options={"scale": 3})
    with pytest.raises(InputError, match="already sets backend"):
        fitted(partial(GD, backend="eager"), backend="tensor")
    with pytest.raises(InputError, match="with Plain, backend must be"):
        fitted(Plain, backend="triton")


def paged(optimizer):
    return trace("x^2", [1], [0.125, 0.25], 2, optimizer).page()


@pytest.mark.parametrize("run", [paged, swept, raced, fitted, trained])
@pytest.mark.parametrize(
    ("optimizer", "count"), [(Unrecordable, 1), (partial(Unrecordable, backend="eager"), 0)]
)
def test_a_rule_that_cannot_be_recorded_warns_once_unless_eager_was_asked_for(run, optimizer, count):
    with warnings.catch_warnings(record=True, action="always") as caught:
        run(optimizer)
    assert [each.category for each in caught].count(FallbackWarning) == count


@pytest.mark.parametrize("backend", ["eager", "tensor"])
def test_a_chosen_back_end_is_the_one_that_steps(backend):
    seen = set()

    class Watched(GD):
        def step(self):
            seen.add(self.backend)
            super().step()

    chosen = partial(Watched, backend=backend)
    by_options = partial(fitted, optimizer_options={"backend": backend})
    for run, optimizer in [(paged, chosen), (swept, chosen), (fitted, chosen), (by_options, Watched)]:
        seen.clear()
        run(optimizer)
        assert seen == {backend}


def test_the_exact_name_of_a_class_means_that_class():
    made = [OptimizerSpec.of(name).make for name in ("RMSprop", "Adagrad", "RMSProp", "rmsprop", "adagrad")]
    assert made == [optim.RMSprop, optim.Adagrad, optim.RMSProp, optim.RMSProp, optim.AdaGrad]
