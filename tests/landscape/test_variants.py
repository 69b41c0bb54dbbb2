"""Several values at once, and the decay of the step size."""

import math

import numpy as np
import pytest
import torch

from torchhw import InputError
from torchhw.landscape import trace
from torchhw.optim import ExponentialDecay, RuleOptimizer


def test_a_run_for_each_combination():
    runs = trace("bowl", optimizers="momentum", lr=[0.003, 0.019], momentum=[0.5, 0.9], decay=0.0).runs
    assert len(runs) == 4
    for lr in (0.003, 0.019):
        for momentum in (0.5, 0.9):
            run, first = runs[f"momentum(lr={lr}, momentum={momentum})"], 1 - 100 * lr
            assert run.settings == {"lr": lr, "momentum": momentum}
            assert run.points[2, 0] == pytest.approx(first - lr * 100 * (momentum + first))


def test_an_optimizer_is_repeated_only_for_what_it_takes():
    betas = [(0.5, 0.9), [0.8, 0.9]]
    runs = trace(steps=1, lr={"gd": np.array([0.5, 1, 0.5])}, gamma=[0.5], betas=betas).runs
    assert list(runs) == [
        *("gd(lr=0.5)", "gd(lr=1.0)", "momentum", "adagrad", "rmsprop"),
        *("adam(betas=(0.5, 0.9))", "adam(betas=(0.8, 0.9))"),
    ]


def test_step_t_has_the_decayed_step_size():
    run = trace("x", [0], lr=1, steps=3, optimizers="gd", decay=math.log(2)).runs["gd"]
    assert run.points.ravel() == pytest.approx([0, -0.5, -0.75, -0.875])
    assert run.effective_lrs[1:].ravel() == pytest.approx([0.5, 0.25, 0.125])
    assert run.settings == {"lr": 1, "decay": math.log(2)}


def test_a_decayed_adamw_equals_torchs_under_the_schedule():
    x = torch.ones(2, dtype=torch.float64)
    optimizer = torch.optim.AdamW([x], lr=0.1)
    schedule = ExponentialDecay(optimizer, 0.2)
    for point in trace(lr=0.1, steps=10, optimizers="adamw", decay=0.2).runs["adamw"].points[1:]:
        x.grad = x * torch.tensor([100, 2])
        optimizer.step()
        schedule.step()
        assert point == pytest.approx(x.tolist(), abs=1e-12)


def test_a_rule_keeps_its_own_decay_and_its_own_tuples():
    class Own(RuleOptimizer):
        @staticmethod
        def rule(x, g, *, lr, decay, pair):
            return decay * x - lr * g * pair[1]

    runs = trace("x", [1], lr=1, steps=1, optimizers=Own, decay=0.5, pair=(1, 2)).runs
    assert runs["own"].points[1].item() == -1.5


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"lr": []}, "lr is empty"),
        ({"momentum": [0.5, -1]}, "momentum must be"),
        ({"decay": -1}, "decay must be"),
        ({"decay": "fast"}, "decay must be"),
        ({"lr": range(1, 14)}, "65 runs; the limit is 64"),
    ],
)
def test_bad_settings_are_refused_before_any_run(settings, cause):
    with pytest.raises(InputError, match=cause):
        trace(callback=pytest.fail, **settings)
