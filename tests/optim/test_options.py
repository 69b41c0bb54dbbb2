"""Options are torch's where torch has them, and one that is not honoured is refused."""

import inspect

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from torchhw import InputError, optim
from torchhw.optim import GD, SGD, Adam, Lion, RMSProp
from torchhw.regression import bgd

SHARED_WITH_TORCH = (
    "SGD",
    "Adam",
    "AdamW",
    "NAdam",
    "RAdam",
    "Adamax",
    "Adadelta",
    "Adagrad",
    "RMSprop",
    "Adafactor",
    "Muon",
)


def one():
    return torch.ones(3, dtype=torch.float64)


@pytest.mark.parametrize("name", SHARED_WITH_TORCH)
def test_arguments_and_defaults_are_torchs(name):
    mine, theirs = (inspect.signature(getattr(module, name)).parameters for module in (optim, torch.optim))

    def positional(parameters):
        return [each.name for each in parameters.values() if each.kind is each.POSITIONAL_OR_KEYWORD]

    assert positional(mine) == positional(theirs)
    assert {key: mine[key].default for key in theirs} == {key: each.default for key, each in theirs.items()}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Adam", {"amsgrad": True, "decoupled_weight_decay": True, "weight_decay": 0.1, "fused": False}),
        ("NAdam", {"decoupled_weight_decay": True, "weight_decay": 0.1, "momentum_decay": 0.1}),
        ("RAdam", {"decoupled_weight_decay": True, "weight_decay": 0.1, "foreach": True}),
        ("SGD", {"momentum": 0.5, "nesterov": True, "maximize": True}),
    ],
)
@pytest.mark.parametrize("written", ["in the group", "after two steps"])
def test_an_option_is_honoured_wherever_it_is_written(name, options, written, drive):
    if written == "after two steps":
        options = {key: value for key, value in options.items() if key != "amsgrad"}  # torch's would fail
    results = []
    for module in (optim, torch.optim):
        optimizer = getattr(module, name)(
            [{"params": [one()], **(options if written == "in the group" else {})}]
        )
        drive(optimizer, 2)
        optimizer.param_groups[0].update(options)
        results.append(drive(optimizer, 8))
    assert_close(*results, rtol=0, atol=1e-8)


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        (GD, "momentum", 0.9),
        (GD, "betas", (0.9, 0.99)),
        (RMSProp, "alpha", 0.99),
        (RMSProp, "centered", True),
        (Adam, "nesterov", True),
        (Adam, "differentiable", True),
        (Lion, "eps", 1e-8),
    ],
)
def test_another_rules_option_is_refused_wherever_it_is_written(kind, name, value, drive):
    with pytest.raises((InputError, TypeError), match=name):
        kind([one()], lr=0.1, **{name: value})
    with pytest.raises(InputError, match=name):
        kind([{"params": [one()], name: value}], lr=0.1)
    optimizer = kind([{"params": [one()], "note": "kept", "nesterov": False}], lr=0.1)
    drive(optimizer)
    optimizer.param_groups[0][name] = value
    with pytest.raises(InputError, match=name):
        drive(optimizer)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"max_grad_norm": 0}, "max_grad_norm must be above 0"),
        ({"ema": 1}, "ema must be"),
        ({"lr": "1e-3"}, "lr must be a number"),
        ({"nesterov": True}, "nesterov needs"),
        ({"backend": "tensor"}, "whole optimizer"),
    ],
)
def test_bad_options_in_a_group(options, cause):
    with pytest.raises(InputError, match=cause):
        SGD([{"params": [one()], **options}])


def test_settings_from_a_config_or_numpy(drive):
    config = pytest.importorskip("omegaconf").OmegaConf.create({"lr": 0.1, "betas": [0.5, 0.75]})
    expected = drive(Adam([one()], lr=0.1, betas=(0.5, 0.75)))
    for optimizer in (
        Adam([one()], **config),
        Adam([{"params": [one()], **config}]),
        Adam([one()], lr=np.float64(0.1), betas=np.array([0.5, 0.75])),
    ):
        assert_close(drive(optimizer), expected)
        torch.save(optimizer.state_dict(), "checkpoint")
        assert torch.load("checkpoint", weights_only=True)["param_groups"][0]["betas"] == (0.5, 0.75)


def test_regression_clips_and_refuses_an_average_that_it_would_not_use():
    fit = bgd([0, 1], [100, 300], lr=1.0, epochs=1, init=[0, 0], optimizer_options={"max_grad_norm": 1.0})
    assert fit.weights == pytest.approx([0.8, 0.6])  # the gradient is -(400, 300)
    with pytest.raises(InputError, match="ema"):
        bgd([0, 1], [1, 3], lr=0.1, epochs=1, optimizer_options={"ema": 0.9})


@pytest.mark.parametrize("earlier", [{}, {"max_grad_norm": 1.0, "ema": 0.5, "weight_decay": 0.1}])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("max_grad_norm", -1.0), ("ema", 5.0), ("weight_decay", -1.0), ("lr", -0.1), ("lr", np.nan)],
        *[("eps", -1.0), ("betas", (0.9, 1.5)), ("betas", (0.9,))],
    ],
)
def test_an_option_that_is_set_between_steps_is_checked(earlier, name, value, drive):
    optimizer = Adam([x := one()], **earlier)
    before = drive(optimizer)[0].clone()
    optimizer.param_groups[0][name] = value
    for _ in range(2):
        with pytest.raises(InputError, match=name):
            drive(optimizer)
    assert x.equal(before)


def test_the_family_goes_by_name_too():
    fit = bgd([0, 1], [100, 300], lr=0.5, epochs=1, init=[0, 0], optimizer="Lion")
    assert fit.weights.tolist() == [0.5, 0.5]


def test_capturable_is_refused_when_it_is_asked_for():
    with pytest.raises(InputError, match="CUDA graphs"):
        Adam([one()], capturable=True)
    with pytest.raises(InputError, match="CUDA graphs"):
        Adam([{"params": [one()], "capturable": True}])


@pytest.mark.parametrize("kind", [Adam, optim.LAMB, optim.Adafactor])
@pytest.mark.parametrize("bits", [32, 16])
def test_a_cpu_step_size_of_one_element_serves_another_device(kind, bits, device, drive):
    mine = kind([torch.ones(3, 2, device=device)], lr=torch.tensor([0.125]), state_bits=bits)
    assert_close(
        drive(mine, 2)[0].cpu(),
        drive(kind([torch.ones(3, 2)], 0.125, state_bits=bits), 2)[0],
        rtol=0,
        atol=1e-3,
    )
