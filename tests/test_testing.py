"""`check_optimizer` names each planted bug, and passes a rule however it is written."""

import math
import re
import sys
from functools import partial

import pytest
import torch
from torch.optim import Optimizer

from torchhw import InputError, optim
from torchhw.testing import check_optimizer


class PlantedAdam(Optimizer):
    """Adam in place, with at most one bug."""

    def __init__(self, params, lr, bug=None, eps=1e-8):
        super().__init__(params, {"lr": lr, "eps": eps})
        self.bug, self.counts = bug, {}

    @torch.no_grad()
    def step(self):
        bug = self.bug
        for group in self.param_groups:
            for p in group["params"]:
                if p.grad is None and bug == "stops at None":
                    break
                if p.grad is None and bug not in ("reads None", "None as zero"):
                    continue
                g = torch.zeros_like(p) if p.grad is None and bug == "None as zero" else p.grad
                if bug == "skips zeros" and not g.any():
                    continue
                state = self.state[group["params"][0] if bug == "shared state" else p]
                if not state:
                    state.update(m=torch.zeros_like(p), v=torch.zeros_like(p), lr=group["lr"])
                counts, key = (self.counts, p) if bug == "count outside the state" else (state, "k")
                k = counts[key] = counts.get(key, 0) + 1
                k -= bug == "counts from 0"
                m = state["m"].mul_(0.9).add_(0.1 * g)
                v = state["v"].mul_(0.999).add_(0.001 * g * g)
                if bug != "no correction":
                    m, v = m / (1 - 0.9**k), v / (1 - 0.999**k)
                eps = {"no eps": 0, "ignores eps": 1e-8}.get(bug, group["eps"])
                if bug == "overwrites grad":
                    g.square_()
                if bug == "exits":
                    sys.exit(0)
                lr = {"default lr": self.defaults["lr"], "first lr": state["lr"]}.get(bug, group["lr"])
                p -= lr * m / ((v + eps).sqrt() if bug == "eps inside" else v.sqrt() + eps)


def with_gradients(optimizer):
    for group in optimizer.param_groups:
        for p in group["params"]:
            if p.grad is not None:
                yield group, p, optimizer.state[p]


class Plain(Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})


class AliasingMomentum(Plain):
    def step(self):
        for group, p, state in with_gradients(self):
            state["v"] = 0.9 * state["v"] + p.grad if state else p.grad
            p.data -= group["lr"] * state["v"]


class AdamWithOneCount(Plain):
    """It counts the group's steps, which are not those of a parameter that has missed some."""

    def step(self):
        for group in self.param_groups:
            group["k"] = group.get("k", 0) + 1
        for group, p, state in with_gradients(self):
            m = state["m"] = 0.9 * state.get("m", 0) + 0.1 * p.grad
            v = state["v"] = 0.999 * state.get("v", 0) + 0.001 * p.grad**2
            p.data -= (
                group["lr"] * m / (1 - 0.9 ** group["k"]) / ((v / (1 - 0.999 ** group["k"])) ** 0.5 + 1e-8)
            )


def planted(bug):
    return partial(PlantedAdam, bug=bug), "adam"


@pytest.mark.parametrize(
    ("pair", "situation", "step", "words"),
    [
        (planted("no correction"), "one parameter", 1, "bias correction"),
        (planted("counts from 0"), "one parameter", 1, "is nan"),
        (planted("eps inside"), "tiny gradients", 1, "Adam, with eps inside"),
        (planted("no eps"), "tiny gradients", 1, "Adam, without eps"),
        (planted("skips zeros"), "tiny gradients", 11, "by hand"),
        (
            (partial(torch.optim.Adagrad, eps=1e-8), "adagrad"),
            "tiny gradients",
            1,
            "AdaGrad, with eps outside",
        ),
        (
            (partial(torch.optim.RMSprop, alpha=0.9), "rmsprop"),
            "tiny gradients",
            1,
            "RMSProp, with eps outside",
        ),
        ((AliasingMomentum, "momentum"), "a reused .grad", 2, ".grad itself"),
        (planted("shared state"), "two parameters", 1, "states of its own"),
        (planted("count outside the state"), "a checkpoint", 11, "loads the state_dict"),
        (planted("reads None"), "a missing gradient", 1, "raised TypeError"),
        (planted("stops at None"), "a missing gradient", 1, "without a gradient"),
        (planted("None as zero"), "a missing gradient", 2, "without a gradient"),
        ((AdamWithOneCount, "adam"), "a missing gradient", 2, "its own step count"),
        (planted("default lr"), "parameter groups", 1, "own lr"),
        (planted("first lr"), "a changing lr", 2, "schedule"),
        ((torch.optim.AdamW, "adam"), "one parameter", 1, "own options, weight_decay=0.01"),
        (planted("ignores eps"), "other options", 1, "ignores the ones that it is given"),
        (planted("overwrites grad"), "one parameter", 1, "changed .grad"),
        (planted("exits"), "one parameter", 1, "raised SystemExit"),
    ],
)
def test_a_bug_is_caught_and_named(pair, situation, step, words):
    report = check_optimizer(*pair)
    assert (report.ok, bool(report), report.situation, report.step) == (False, False, situation, step)
    assert words in report.message and f'"{situation}", at step {step}.' in report.message
    assert (report.error is not None) == ("raised" in words)


def momentum_with(update):
    """`update(v, g)` gives the new velocity and the direction of the step."""

    class Mistaken(Plain):
        def step(self):
            for group, p, state in with_gradients(self):
                state["v"], direction = update(state.get("v", 0), p.grad)
                p.data -= group["lr"] * direction

    return Mistaken


@pytest.mark.parametrize(
    ("update", "words"),
    [
        (lambda v, g: (0.9 * v + g, -(0.9 * v + g)), "Momentum, with the sign of the step flipped"),
        (lambda v, g: (0.9 * v + g, g + 0.9 * (0.9 * v + g)), "Nesterov"),
        (lambda v, g: (0.9 * v + g, v), "old velocity"),
        (lambda v, g: (0.9 * v + 0.1 * g,) * 2, "(1 - momentum) * g"),
        (lambda v, g: (v, g), "plain gradient descent"),
    ],
)
def test_a_known_mistake_is_named(update, words):
    message = check_optimizer(momentum_with(update), "momentum").message
    assert words in message and "bias" not in message and "by hand" not in message


def test_an_unknown_mistake_gets_numbers_that_redo_the_step():
    message = check_optimizer(momentum_with(lambda v, g: (0.8 * v + g,) * 2), "momentum").message
    assert "Its steps are" not in message and "lr=0.1, momentum=0.9" in message
    right = float(re.search(r"should be (\S+):", message)[1])
    start, first, second = map(
        float, re.search(r"began at (\S+), .* were (\S+), (\S+)\.\n", message).groups()
    )
    assert right == pytest.approx(start - 0.1 * first - 0.1 * (0.9 * first + second))


def test_the_report_gives_the_value_and_the_move():
    """Without its correction, Adam's first step is 0.1 / sqrt(0.001) times lr."""
    assert "0.316228, and not by " in check_optimizer(*planted("no correction")).message
    assert "Element [0, 0] of parameter 1 is " in check_optimizer(*planted("default lr")).message


class AdamOnData(Plain):
    """Nothing is done in place, the states start as numbers, and the counts are in the group."""

    def step(self, closure=None):
        for group in self.param_groups:
            counts = group.setdefault("counts", [0] * len(group["params"]))
            for place, p in enumerate(group["params"]):
                if p.grad is not None:
                    counts[place] += 1
                    first, second = self.state[p].get("moments", (0, 0))
                    first, second = 0.9 * first + 0.1 * p.grad, 0.999 * second + 0.001 * p.grad**2
                    self.state[p]["moments"] = first, second
                    root = torch.sqrt(second / (1 - 0.999 ** counts[place]))
                    p.data = p.data - group["lr"] * first / (1 - 0.9 ** counts[place]) / (root + 1e-8)


class ForeachAdam(Optimizer):
    """Its states are made at once, in the default dtype."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})
        for p in (p for group in self.param_groups for p in group["params"]):
            self.state[p] = {"t": 0, "m": torch.zeros(p.shape), "v": torch.zeros(p.shape)}

    @torch.no_grad()
    def step(self):
        groups, params, states = zip(*with_gradients(self))
        gradients, m, v = [p.grad for p in params], [s["m"] for s in states], [s["v"] for s in states]
        for state in states:
            state["t"] += 1
        torch._foreach_lerp_(m, gradients, 0.1)
        torch._foreach_lerp_(v, torch._foreach_mul(gradients, gradients), 0.001)
        roots = torch._foreach_div(torch._foreach_sqrt(v), [math.sqrt(1 - 0.999 ** s["t"]) for s in states])
        rates = [-group["lr"] / (1 - 0.9 ** s["t"]) for group, s in zip(groups, states)]
        torch._foreach_addcdiv_(params, m, torch._foreach_add(roots, 1e-8), rates)


class Float32Adam(Plain):
    @torch.no_grad()
    def step(self):
        for group, p, state in with_gradients(self):
            g, k = p.grad.float(), state.setdefault("step", torch.zeros((), dtype=torch.float32)).add_(1)
            m = state["m"] = 0.9 * state.get("m", 0) + 0.1 * g
            v = state["v"] = 0.999 * state.get("v", 0) + 0.001 * g * g
            p.copy_(p.float() - group["lr"] * m / (1 - 0.9**k) / ((v / (1 - 0.999**k)).sqrt() + 1e-8))


class AdamOfUnbiasedMeans(Plain):
    """It keeps the corrected averages."""

    @torch.no_grad()
    def step(self):
        for group, p, state in with_gradients(self):
            k = state["k"] = state.get("k", 0) + 1
            m = state.setdefault("m", torch.zeros_like(p)).lerp_(p.grad, 0.1 / (1 - 0.9**k))
            v = state.setdefault("v", torch.zeros_like(p)).lerp_(p.grad.square(), 0.001 / (1 - 0.999**k))
            p.addcdiv_(m, v.sqrt() + 1e-8, value=-group["lr"])


@pytest.mark.parametrize(
    "pair",
    [
        *(
            (kind, "adam")
            for kind in (PlantedAdam, AdamOnData, ForeachAdam, Float32Adam, AdamOfUnbiasedMeans)
        ),
        (PlantedAdam, torch.optim.Adam),
        (PlantedAdam, optim.Adam),
        (partial(torch.optim.Adam, foreach=True), "Adam"),
        (torch.optim.SGD, "gd"),
        (partial(torch.optim.SGD, momentum=0.9), "momentum"),
        (partial(torch.optim.Adagrad, eps=0, initial_accumulator_value=1e-8), "adagrad"),
        *(
            (getattr(torch.optim, name), getattr(optim, name))
            for name in ("AdamW", "NAdam", "RAdam", "Adamax", "Adadelta", "Adagrad", "RMSprop", "Adafactor")
        ),
    ],
)
def test_a_right_rule_passes(pair):
    report = check_optimizer(*pair)
    assert report.ok and report and re.search("in (9|10) situations", str(report)), report


def test_amsgrad_is_not_adam():
    assert not check_optimizer(partial(torch.optim.Adam, amsgrad=True), "adam").ok


def test_options_are_compared_and_can_be_given_to_both():
    mine = partial(PlantedAdam, eps=1e-6)
    assert "with its own options, eps=1e-06" in check_optimizer(mine, "adam").message
    assert check_optimizer(PlantedAdam, "adam", {"eps": 1e-3}).ok


def test_situations_can_be_chosen():
    assert check_optimizer(AdamWithOneCount, "adam", situations=["a checkpoint", "parameter groups"]).ok
    assert not check_optimizer(AdamWithOneCount, "adam", situations="a missing gradient").ok


def test_what_the_reference_cannot_run_is_named():
    report = check_optimizer(torch.optim.Muon, torch.optim.Muon, steps=2)
    assert report.ok and "in 9 situations" in report.message and 'cannot run "other shapes"' in report.message


def test_an_optimizer_that_cannot_be_built_fails_and_leaves_torch_as_it_was():
    random = torch.get_rng_state()
    report = check_optimizer(lambda params: None, "adam")
    assert (report.ok, report.step) == (False, 0) and "lr" in str(report.error)
    assert torch.get_default_dtype() == torch.float32 and torch.equal(torch.get_rng_state(), random)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"reference": "adan"}, "must be one of"),
        ({"reference": torch.optim.LBFGS}, "closure"),
        ({"optimizer": torch.optim.Adam([torch.zeros(1)])}, "a class"),
        ({"optimizer_options": {"beta": 0.5}}, "beta"),
        ({"situations": []}, "empty"),
        ({"situations": ["groups"]}, "parameter groups"),
        ({"steps": 1}, "steps"),
        ({"tolerance": math.nan}, "tolerance"),
    ],
)
def test_wrong_settings(options, words):
    with pytest.raises(InputError, match=words):
        check_optimizer(**{"optimizer": PlantedAdam, "reference": "adam"} | options)
