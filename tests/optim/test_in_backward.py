"""`step_in_backward` beside an ordinary step. DDP and FSDP2 are in tests/two_ranks.py."""

import copy
import gc
import sys
import warnings
from functools import partial
from itertools import count
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from torchhw import FallbackWarning, InputError
from torchhw.optim import GD, AdamW
from torchhw.optim.used_gradient import is_used
from torchhw.report import watch

pytestmark = pytest.mark.filterwarnings("error:Detected call of")


class Tied(nn.Module):
    """One matrix serves three times, the first time in a part that may be checkpointed."""

    def __init__(self, reentrant=None):
        super().__init__()
        self.embedding, self.sparse = nn.Embedding(6, 6), nn.Embedding(6, 6, sparse=True)
        self.inner, self.head, self.sometimes = nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 6)
        self.head.weight, self.reentrant = self.embedding.weight, reentrant

    def forward(self, ids, extra=False):
        def block(x):
            return self.inner(self.head(x).tanh()).tanh()

        x = self.embedding(ids) + self.sparse(ids)
        x = block(x) if self.reentrant is None else checkpoint(block, x, use_reentrant=self.reentrant)
        return self.head(self.sometimes(x) if extra else x).float().square().mean()


def trained(model, make, in_backward):
    params = list(model.parameters())
    optimizer = make([{"params": params[:3]}, {"params": params[3:], "lr": 0.02}], lr=0.1)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9, cycle_momentum=False)
    for step in range(4):
        model(torch.tensor([step, 5]), extra=step == 1).backward()  # an earlier pass, to accumulate
        loss = model(torch.tensor([0, 2, 2]))
        if in_backward:
            with optimizer.step_in_backward():
                loss.backward()
            assert all(param.grad is None or is_used(param.grad) for param in params)
        else:
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        schedule.step()
    return params, [optimizer.state[param] for param in params]


def assert_as_ordinary(model, make):
    assert_close(trained(copy.deepcopy(model), make, True), trained(model, make, False), rtol=0, atol=0)


def test_every_rule(make):
    assert_as_ordinary(Tied(), partial(make, weight_decay=0.1, ema=0.5))


@pytest.mark.parametrize("bits", [32, 8])
def test_every_back_end_in_half_precision(backend, bits):
    assert_as_ordinary(Tied().bfloat16(), partial(AdamW, backend=backend, state_bits=bits))


@pytest.mark.filterwarnings("ignore::torchhw.FallbackWarning")
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant):
    assert_as_ordinary(Tied(reentrant), AdamW)


def test_parameters_that_share_memory_wait_for_each_other():
    a = nn.Parameter(torch.tensor([2.0]))
    b = nn.Parameter(a.data)
    with GD([a, b], lr=0.125).step_in_backward():
        (a * a * b * b).backward()
    assert a.item() == 2 - 0.125 * (16 + 16)


def test_states_are_made_before_the_first_pass_and_kept_only_for_what_steps():
    used, left_out, _ = params = [torch.ones(2, requires_grad=True) for _ in range(3)]
    optimizer, seen = AdamW(params), []
    loss = (used * left_out).sum()
    loss.register_hook(lambda _: seen.extend(optimizer.state))
    with optimizer.step_in_backward():
        loss.backward(inputs=[used])
    assert set(seen) == {used, left_out}
    assert set(optimizer.state) == {used}


def test_only_one_layers_gradients_exist_at_a_time():
    model, alive = nn.Sequential(*(nn.Linear(3, 3, bias=False) for _ in range(5))), []
    for param in model.parameters():
        param.register_post_accumulate_grad_hook(
            lambda _: alive.append(sum(type(x.grad) is torch.Tensor for x in model.parameters()))
        )
    with AdamW(model.parameters()).step_in_backward():
        torch.autograd.backward([model(torch.ones(3)).sum()])
    assert alive == [1] * 5


def stepped_once(**options):
    x = nn.Parameter(torch.ones(2))
    with (optimizer := GD([x], lr=0.25, **options)).step_in_backward():
        x.sum().backward()
    return x, optimizer


def test_our_own_clipping_is_refused_before_a_weight_moves():
    with pytest.raises(InputError, match="max_grad_norm"):
        stepped_once(max_grad_norm=1.0)


READERS = {
    "clip_grad_norm_": lambda x: nn.utils.clip_grad_norm_([x], 1),
    "clip_grad_value_": lambda x: nn.utils.clip_grad_value_([x], 1),
    "torch's optimizer": lambda x: torch.optim.Adam([x]).step(),
    "torch's fused optimizer": lambda x: torch.optim.Adam([x], fused=True).step(),
    "another of ours": lambda x: AdamW([x]).step(),
    "a norm": lambda x: x.grad.data.norm(),
    "adding to it": lambda x: x.grad.__iadd__(x.detach()),
}


@pytest.mark.parametrize("reader", READERS)
def test_whatever_reads_a_freed_gradient_is_stopped(reader):
    x, optimizer = stepped_once()
    with pytest.raises(InputError, match="already stepped"):
        READERS[reader](x)
    with pytest.raises(InputError, match="already stepped"), optimizer.step_in_backward():
        x.sum().backward()
        READERS[reader](x)
    assert x.tolist() == [0.5, 0.5]


def test_a_scaler_is_stopped_in_the_first_iteration():
    x, scaler = nn.Parameter(torch.ones(1)), torch.amp.GradScaler("cpu")
    with (optimizer := GD([x], lr=0.5)).step_in_backward():
        scaler.scale(x.sum()).double().backward()
    with pytest.raises(InputError, match="GradScaler"):
        scaler.step(optimizer)


@pytest.mark.parametrize("to_none", [True, False])
@pytest.mark.parametrize("by", ["model", "optimizer", "backward"])
def test_the_placeholder_is_cleared_and_ordinary_steps_go_on(by, to_none):
    model = nn.ParameterDict({"x": torch.ones(2), "y": torch.ones(2)})
    optimizer = GD(model.parameters(), lr=0.25)
    for _ in range(2):
        with optimizer.step_in_backward():
            (model.x + model.y).sum().backward()
    torch.save(copy.deepcopy(model.double().float()), "whole")
    if by != "backward":
        {"model": model, "optimizer": optimizer}[by].zero_grad(to_none)
        assert model.x.grad is None
    model.x.sum().backward()
    optimizer.step()
    assert (model.x.tolist(), model.y.tolist()) == ([0.25] * 2, [0.5] * 2)


def test_a_frameworks_step_does_nothing_after_one_block_and_is_an_error_after_several():
    x, optimizer = stepped_once(ema=0.5)
    optimizer.step()

    def closure():
        with optimizer.step_in_backward():
            x.sum().backward()

    optimizer.step(closure)
    assert (x[0], optimizer.state[x]["ema_average"][0]) == (0.5, 0.625)
    closure(), closure()
    with pytest.raises(InputError, match="2 steps"):
        optimizer.step()


@pytest.mark.parametrize("source", ["autograd.grad", "before the block"])
def test_gradients_from_elsewhere_are_stepped_when_the_block_ends(source):
    x, optimizer = stepped_once()
    if source == "before the block":
        x.sum().backward()
    with optimizer.step_in_backward():
        if source == "autograd.grad":
            (x.grad,) = torch.autograd.grad(x.sum(), x)
    assert x.tolist() == [0.5, 0.5] and is_used(x.grad)


@pytest.mark.parametrize("compiled", ["model", "each layer", "loop"])
def test_torch_compile(compiled):
    torch.compiler.reset()
    model, inputs = nn.Sequential(*(nn.Linear(3, 3) for _ in range(3))), torch.randn(4, 3)
    twin, compile_ = copy.deepcopy(model), partial(torch.compile, backend="aot_eager")
    optimizer, ordinary = (AdamW(each.parameters()) for each in (model, twin))
    layers = {"model": [compile_(model)], "each layer": map(compile_, model), "loop": model}[compiled]
    forward = nn.Sequential(*layers)

    def step(batch):
        with optimizer.step_in_backward():
            forward(batch).square().mean().backward()

    with warnings.catch_warnings(record=True, action="always", category=FallbackWarning) as caught:
        for size in (4, 4, 3):  # a new size compiles again, beside the placeholders
            (compile_(step) if compiled == "loop" else step)(inputs[:size])
            twin(inputs[:size]).square().mean().backward()
            ordinary.step(), ordinary.zero_grad()
    assert_close(list(model.parameters()), list(twin.parameters()))
    if compiled != "loop":
        assert any("torch.compile" in str(each.message) for each in caught) == (compiled == "model")


def undo_interrupts():
    while torch.overrides._get_current_function_mode():
        torch.overrides._pop_mode()
    torch.set_grad_enabled(True)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_after_ctrl_c_at_any_call_a_later_backward_pass_moves_no_weight():
    """Python raises KeyboardInterrupt as a function starts, or as a built-in one returns."""
    errors = []  # as a notebook does, keep each traceback and all that it refers to
    for moment in count():
        (x, optimizer), events = stepped_once(), count()

        def interrupt(frame, event, _, events=events, moment=moment):
            if event in ("call", "c_return") and next(events) == moment:
                raise KeyboardInterrupt

        loss = x.sum()
        try:
            sys.setprofile(interrupt)
            with optimizer.step_in_backward():
                loss.backward()
            sys.setprofile(None)
        except KeyboardInterrupt as error:
            errors.append(error)
        before = x.detach().clone()
        with torch.enable_grad():
            x.sum().backward()
        assert x.equal(before), moment
        undo_interrupts()
        if next(events) <= moment:
            break
    assert len(errors) > 100
    # Once they are collected, torch's interrupted generators put their modes back. That must not happen
    # during a later test.
    errors.clear()
    gc.collect()
    undo_interrupts()


def test_an_offloaded_shard_is_refused_on_an_older_torch(monkeypatch):
    monkeypatch.setattr(
        "torchhw.optim.in_backward.sharding_of", lambda _: (SimpleNamespace(device_type="cuda"), ())
    )
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.12.1"))
    with pytest.raises(InputError, match="CPUOffloadPolicy"):
        stepped_once()
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.13.0"))
    assert stepped_once()[0].tolist() == [0.75, 0.75]


def test_a_scaler_that_is_off_or_a_weighted_loss_is_no_obstacle():
    x, off, _unused = (
        nn.Parameter(torch.ones(1)),
        torch.amp.GradScaler("cpu", enabled=False),
        torch.amp.GradScaler("cpu"),
    )
    with GD([x], lr=0.5).step_in_backward():
        off.scale(x.sum() * torch.tensor(3.0)).backward()
    assert x.item() == -0.5


def test_a_second_pass_in_the_block_is_refused_and_no_hook_stays():
    x = nn.Parameter(torch.ones(1))
    with pytest.raises(InputError, match="one backward pass"), GD([x], lr=0.5).step_in_backward():
        x.sum().backward()
        x.sum().backward()
    x.sum().backward()
    assert (x.item(), x.grad.item()) == (0.5, 1)


def test_watch_sees_the_steps(curve):
    model = nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    with watch(model, optimizer := GD(model.parameters(), lr=0.25), "log", every=2):
        for _ in range(3):
            with optimizer.step_in_backward():
                model.weight.square().sum().backward()
            optimizer.step()  # a framework's own, which is no step
    assert curve("log", "gradient_norm/weight") == {0: 2, 2: 0.5}
    assert model.weight.item() == 0.125 and is_used(model.weight.grad)
