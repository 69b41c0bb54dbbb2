"""Checkpoints: our own, torch's here, ours in torch, and those of other rules."""

import copy
import io
import pickle
from functools import partial

import pytest
import torch
from torch.optim import lr_scheduler
from torch.testing import assert_close

from torchhw import InputError, optim
from torchhw.optim import GD, AdaGrad, Adam, AdamW, Lion, Momentum, RMSProp

exactly = partial(assert_close, rtol=0, atol=0)
ones = partial(torch.ones, dtype=torch.float64)
DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64)
NOT_TORCHS = (AdaGrad, RMSProp, Lion)


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def test_resuming_is_bit_for_bit(ours, drive):
    named = [(f"p{place}", ones(3, 67, dtype=dtype)) for place, dtype in enumerate(DTYPES)]
    first = ours(named, lr=0.01, weight_decay=0.1, max_grad_norm=1e6, ema=0.5)
    params = drive(first, steps=2)
    second = ours([param.T.contiguous().T for param in params], lr=1.0)  # in another layout
    second.load_state_dict(through_a_file(first.state_dict()))
    assert second.param_groups[0]["param_names"][0] == "p0"
    copies = [copy.deepcopy(first), pickle.loads(pickle.dumps(first))]
    expected = drive(first, steps=2, seed=1)
    for optimizer in (second, *copies):
        exactly(drive(optimizer, steps=2, seed=1), expected)
        exactly(optimizer.state_dict()["state"], first.state_dict()["state"])


def test_loaded_state_is_a_copy(backend, drive):
    first, second = (Adam([ones(2, dtype=torch.float16)], backend=backend) for _ in range(2))
    drive(first)
    before = copy.deepcopy(first.state_dict()["state"])
    second.load_state_dict(first.state_dict())
    exactly(second.state_dict()["state"], before)
    drive(second)
    exactly(first.state_dict()["state"], before)


def test_a_wrong_checkpoint_changes_nothing(drive):
    small, large = Adam([ones(2)], lr=0.5), Adam([ones(5)])
    drive(small), drive(large)
    before = copy.deepcopy(large.state_dict())
    with pytest.raises(InputError, match=r"shape \(2,\).*\(5,\)"):
        large.load_state_dict(small.state_dict())
    exactly(large.state_dict(), before)


def test_taking_over_from_torch(kind, ours, peer, drive):
    if kind in NOT_TORCHS:
        pytest.skip("torch has no such rule")
    theirs = peer([ones(5)], lr=0.1, weight_decay=0.01)
    mine = ours([drive(theirs)[0].clone()], lr=1.0)
    mine.load_state_dict(through_a_file(theirs.state_dict()))
    assert_close(drive(mine, seed=1), drive(theirs, seed=1))


@pytest.mark.parametrize("foreach", [False, True])
def test_handing_over_to_torch(kind, make, peer, drive, foreach):
    if kind in NOT_TORCHS:
        pytest.skip("torch has no such rule")
    mine = make([ones(5)], lr=0.1, weight_decay=0.01)
    theirs = peer([drive(mine)[0].clone()], lr=1.0)
    theirs.load_state_dict(through_a_file(mine.state_dict()))
    theirs.param_groups[0]["foreach"] = foreach
    assert_close(drive(theirs, seed=1), drive(mine, seed=1))


THEIRS = {
    name: getattr(torch.optim, name)
    for name in ("ASGD", "Adadelta", "Adafactor", "Adagrad", "Adam", "AdamW", "Adamax", "NAdam", "RAdam")
} | {
    "RMSprop": torch.optim.RMSprop,
    "Rprop": torch.optim.Rprop,
    "SGD": torch.optim.SGD,
    "momentum": partial(torch.optim.SGD, momentum=0.9),
    "nesterov": partial(torch.optim.SGD, momentum=0.9, nesterov=True),
    "Lion": Lion,
}
ACCEPTED = {
    "GD": {"SGD"},
    "Momentum": {"SGD", "momentum"},
    "SGD": {"SGD", "momentum", "nesterov"},
    "AdaGrad": set(),
    "RMSProp": set(),
    "Adam": {"Adam", "AdamW"},  # as in torch, it takes over the decoupled decay
    **{name: {name} for name in ("AdamW", "NAdam", "RAdam", "Adamax", "Adadelta", "Lion")},
    **{name: {name} for name in ("Adagrad", "RMSprop", "Adafactor")},
    "LAMB": set(),
}


@pytest.mark.parametrize("name", ACCEPTED)
def test_every_other_rules_checkpoint_is_refused(name, drive):
    accepted = set()
    for other, make in THEIRS.items():
        theirs = make([ones(2)], lr=0.1, **({} if other == "Rprop" else {"weight_decay": 0.1}))
        drive(theirs, steps=1)
        try:
            getattr(optim, name)([ones(2)], lr=0.1).load_state_dict(theirs.state_dict())
        except InputError:
            continue
        accepted.add(other)
    assert accepted == ACCEPTED[name]


@pytest.mark.parametrize("absent", ["maximize", "weight_decay", "decoupled_weight_decay", "ema"])
def test_an_older_checkpoint_steps(absent, drive):
    first, second = AdamW([ones(2)]), AdamW([ones(2)])
    saved = first.state_dict()
    del saved["param_groups"][0][absent]
    second.load_state_dict(saved)
    exactly(drive(second), drive(first))


def test_clipping_and_the_average_can_be_added_on_resuming(drive):
    for earlier in (torch.optim.SGD([ones(2)], lr=0.1), GD([ones(2)], lr=0.1)):
        optimizer = GD([x := ones(2)], lr=1.0, max_grad_norm=1e-3, ema=0.5)
        optimizer.load_state_dict(earlier.state_dict())
        drive(optimizer, steps=1)
        assert (optimizer.state[x]["ema_average"] - 1).norm() == pytest.approx(1e-4, rel=1e-4)


def test_a_state_that_is_missing_is_refused(drive):
    first = Momentum([ones(2)], lr=0.1)
    saved = first.state_dict() | {"state": {0: {"step": torch.tensor(3.0)}}}
    with pytest.raises(InputError, match="momentum_buffer"):
        first.load_state_dict(saved)


def named_optimizer(names, *sizes):
    """Each parameter's gradient is its name's length, so its state tells whose it is."""
    params = [(name, ones(2)) for name in names]
    groups = [{"params": params[: sizes[0]]}, {"params": params[sizes[0] :]}] if sizes else params
    for name, param in params:
        param.grad = len(name.removeprefix("module.")) * ones(2)
    return Momentum(groups, lr=1.0, ema=0.5), dict(params)


@pytest.mark.parametrize("saved_names", [("a", "bb"), ("module.a", "module.bb")])
def test_named_parameters_are_matched_by_name(saved_names):
    first, _ = named_optimizer(saved_names)
    first.step()
    second, params = named_optimizer(["bb", "a"])
    second.load_state_dict(first.state_dict())
    assert second.param_groups[0]["param_names"] == ["bb", "a"]
    for name, param in params.items():
        state = second.state[param]
        assert (state["momentum_buffer"][0], state["ema_average"][0]) == (len(name), 1 - len(name))


def test_a_named_parameter_in_another_group_is_refused():
    saved = named_optimizer(["a", "bb"], 1)[0].state_dict()
    with pytest.raises(InputError, match="'a' in another group"):
        named_optimizer(["bb", "a"], 1)[0].load_state_dict(saved)


@pytest.mark.parametrize(
    "schedule",
    [
        lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, 8, anneal_strategy="linear"),
        lambda optimizer: lr_scheduler.CyclicLR(optimizer, 0.01, 0.1, 4, base_momentum=0, max_momentum=1),
        lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 7),
    ],
)
@pytest.mark.parametrize("make", [Adam, Momentum, partial(optim.SGD, momentum=0.5, nesterov=True)])
def test_whatever_a_scheduler_leaves_loads(schedule, make, drive):
    first = make([ones(2)], lr=0.1)
    scheduler = schedule(first)

    def next_step_and_load():
        scheduler.step()
        second = make([ones(2)], lr=0.1)
        second.load_state_dict(first.state_dict())
        assert second.state_dict()["param_groups"] == first.state_dict()["param_groups"]

    drive(first, steps=8, after=next_step_and_load)


def through_dcp(save, load, dtype=torch.float32, steps=3, partly=False, **how):
    """Two models of one weight that starts at 50: one that trained and saved, and one that has loaded."""
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

    def start(make):
        model = torch.nn.ParameterDict({"x": torch.full((2,), 50, dtype=dtype)})
        return model, make(model.parameters(), lr=0.1)

    def step(model, optimizer):
        model["x"].grad = torch.ones(2, dtype=dtype)
        optimizer.step()
        optimizer.zero_grad()

    first, second, options = start(save), start(load), StateDictOptions(**how)
    for _ in range(steps):
        step(*first)
    dcp.save(dict(zip("mo", get_state_dict(*first, options=options))), checkpoint_id="dcp", no_dist=True)
    state = dict(zip("mo", get_state_dict(*second, options=options)))
    dcp.load(
        state, checkpoint_id="dcp", no_dist=True, planner=dcp.DefaultLoadPlanner(allow_partial_load=partly)
    )
    set_state_dict(*second, model_state_dict=state["m"], optim_state_dict=state["o"], options=options)
    step(*first), step(*second)
    return [(model["x"], optimizer.state[model["x"]]) for model, optimizer in (first, second)]


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize(
    "name", ["AdamW", "SGD", "NAdam", "RAdam", "Adamax", "Adadelta", "Adagrad", "RMSprop", "Adafactor"]
)
def test_distributed_checkpoints_go_both_ways(name, flat):
    pair = getattr(torch.optim, name), getattr(optim, name)
    for save, load in (pair, pair[::-1]):
        (expected, _), (resumed, _) = through_dcp(save, load, flatten_optimizer_state_dict=flat)
        assert_close(resumed, expected)


def test_distributed_checkpoints_in_half_precision():
    ours = partial(AdamW, ema=0.5, max_grad_norm=1.0)
    exactly(*through_dcp(ours, ours, torch.bfloat16))
    for save, load in ((AdamW, torch.optim.AdamW), (torch.optim.AdamW, AdamW)):
        (_, expected), (_, resumed) = through_dcp(save, load, torch.bfloat16, partly=load is AdamW)
        assert resumed["step"] == 4
        assert_close(resumed["exp_avg"].float(), expected["exp_avg"].float(), rtol=0.01, atol=0)


def test_an_average_that_is_added_to_a_distributed_checkpoint_starts_at_the_weights():
    _, (x, state) = through_dcp(torch.optim.AdamW, partial(AdamW, ema=0.999), partly=True)
    exactly(state["ema_average"], x.detach())


def test_training_goes_on_after_a_template_that_was_never_filled():
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    model = torch.nn.ParameterDict({"x": torch.full((2,), 50.0)})
    get_optimizer_state_dict(model, optimizer := GD(model.parameters(), lr=1.0, ema=0.9))
    model["x"].grad = torch.ones(2)
    optimizer.step()
    assert optimizer.state[model["x"]]["ema_average"].tolist() == [49, 49]
    assert optimizer.param_groups[0]["max_grad_norm"] is None


@pytest.mark.parametrize("fresh", [True, False])
@pytest.mark.parametrize("how", [{"full_state_dict": True}, {"flatten_optimizer_state_dict": True}])
@pytest.mark.parametrize(
    "name", ["AdamW", "SGD", "NAdam", "Adadelta", "Adagrad", "RMSprop", "Adafactor", "Muon"]
)
def test_a_full_or_flat_state_dict_loads_back(name, how, fresh, drive):
    from torch.distributed.checkpoint import state_dict as dcp

    options = {"lr": 0.1} | ({"momentum": 0.5} if name == "SGD" else {})
    ours, theirs = (partial(getattr(module, name), **options) for module in (optim, torch.optim))
    averaging = partial(ours, ema=0.5, max_grad_norm=9.0)
    pairs = [
        (ours, ours),
        (averaging, averaging),
        (ours, theirs),
        *[(theirs, ours)] * ("full_state_dict" in how),
    ]
    for save, load in pairs:
        models = [torch.nn.Linear(3, 2, bias=False) for _ in range(2)]
        first, second = save(models[0].parameters()), load(models[1].parameters())
        drive(first), drive(second, steps=0 if fresh else 1)
        models[1].load_state_dict(models[0].state_dict())
        saved = dcp.get_optimizer_state_dict(models[0], first, options=dcp.StateDictOptions(**how))
        dcp.set_optimizer_state_dict(
            models[1], second, copy.deepcopy(saved), options=dcp.StateDictOptions(**how)
        )
        assert_close(
            drive(second, 1, seed=1), drive(first, 1, seed=1), rtol=0, atol=0.01 if name == "Muon" else 1e-6
        )


def test_a_checkpoint_of_float32_weights_has_no_float64(make, drive):
    """Apple's GPUs have none, so such a checkpoint could not be moved there."""
    drive(optimizer := make([torch.ones(2), torch.ones(2, dtype=torch.bfloat16)], lr=0.1))
    dtypes = {x.dtype for state in optimizer.state_dict()["state"].values() for x in state.values()}
    assert torch.float64 not in dtypes


def test_a_count_of_steps_beyond_float32_is_saved_exactly(drive):
    (x,) = drive(optimizer := Adam([torch.ones(2)]), steps=1)
    optimizer.state[x]["step"].fill_(2**24 + 1)
    assert optimizer.state_dict()["state"][0]["step"].item() == 2**24 + 1
