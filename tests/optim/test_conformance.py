"""What torch asks of an optimizer, for every rule on every back end."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.testing import assert_close

from torchhw import InputError
from torchhw.optim import GD, Adadelta, AdaGrad, Adagrad, Adam, RMSProp
from torchhw.testing import check_optimizer

exactly = partial(assert_close, rtol=0, atol=0)
DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128)


def ones(*shape, dtype=torch.float64):
    return torch.ones(shape, dtype=dtype)


def test_dtypes_mixed_in_one_group(ours, peer, drive):
    mine = drive(ours([ones(67, dtype=dtype) for dtype in DTYPES], lr=0.1), steps=1)
    theirs = drive(
        peer([ones(67, dtype=torch.promote_types(dtype, torch.float64)) for dtype in DTYPES], lr=0.1), steps=1
    )
    assert_close(mine, [x.to(dtype) for x, dtype in zip(theirs, DTYPES)])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_float32_rounded_once(ours, dtype):
    narrow = torch.cat(
        [torch.randn(4_001) * 10.0 ** torch.randint(-7, 4, (4_001,)), torch.tensor([torch.inf, torch.nan])]
    ).to(dtype)
    wide = narrow.float()
    narrow.grad = torch.randn_like(narrow)
    wide.grad = narrow.grad.float()
    ours([narrow, wide], lr=0.1, state_bits=32).step()
    exactly(narrow, wide.to(dtype), equal_nan=True)


def test_half_precision_state_neither_underflows_nor_stalls(backend):
    x, y = ones(2, dtype=torch.float16), ones(1, dtype=torch.bfloat16)
    x.grad, y.grad = torch.tensor([0, 0.001]).half(), torch.ones_like(y)
    Adam([x], lr=0.1, state_bits=32, backend=backend).step()
    assert x.tolist() == [1, 0.89990234375]
    optimizer = AdaGrad([y], lr=0.1, state_bits=32, backend=backend)
    for _ in range(300):
        optimizer.step()
    assert optimizer.state[y]["sum"].item() == 300


LAYOUTS = {
    "transposed": lambda: ones(3, 2).T,
    "channels_last": lambda: ones(2, 3, 4, 5).to(memory_format=torch.channels_last),
    "slice": lambda: ones(6, 7)[1:5, ::2],
    "scalar": ones,
    "empty": lambda: ones(0, 3),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides(ours, peer, drive, layout):
    x = LAYOUTS[layout]()
    assert_close(drive(ours([x, ones(3)], lr=0.1)), drive(peer([ones(*x.shape), ones(3)], lr=0.1)))
    if layout == "slice":
        assert (x._base == 1).sum() == x._base.numel() - x.numel()


@pytest.mark.parametrize(
    "gradient",
    [
        lambda: torch.sparse_coo_tensor([[0, 0]], [1.0, 2.0], (2,), check_invariants=True),
        lambda: torch.tensor(2.0).expand(2),
        lambda: torch.tensor([3 + 4j, 1j]).conj(),
        lambda: torch.tensor([3 + 4j, 1j]).conj().imag,
    ],
    ids=["sparse", "expanded", "conjugate", "negative"],
)
def test_a_gradient_counts_as_its_plain_form(ours, gradient):
    x, y = (ones(2, dtype=gradient().dtype) for _ in range(2))
    optimizers = ours([x], lr=0.1), ours([y], lr=0.1)
    for odd in (False, True, True, False):
        y.grad = torch.empty_like(y).copy_(gradient().to_dense())
        x.grad = gradient() if odd else y.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    exactly(x, y)
    assert x[0] != 1


def test_autograd_sees_the_step(ours):
    x = torch.tensor(2.0, requires_grad=True)
    optimizer = ours([x], lr=0.1)
    for _ in range(2):  # the second step takes the cached plan
        square = x * x
        x.grad = torch.ones(())
        optimizer.step()
        with pytest.raises(RuntimeError, match="inplace"):
            square.backward()


def test_replaced_storage_and_state_are_followed(ours, peer, drive):
    results = []
    for make in (ours, peer):
        x = ones(2, 2)
        optimizer = make([x], lr=0.1)
        drive(optimizer, 2)
        x.data = torch.arange(4.0).double().view(2, 2)
        drive(optimizer, 2)
        x.data = x.data.T  # the same address
        drive(optimizer, 2)
        for key, value in optimizer.state[x].items():
            optimizer.state[x][key] = value * 2
        results += drive(optimizer, 2)
    assert_close(*results)


def test_a_resized_parameter_is_an_error_not_a_stray_write(backend, drive):
    optimizer = Adam([x := ones(2)], backend=backend)
    drive(optimizer)
    x.data = ones(5000)
    with pytest.raises(InputError, match="shape"):
        drive(optimizer)
    optimizer.state.clear()
    assert drive(optimizer, 1)[0].sub(1).abs().max().item() == pytest.approx(1e-3)


@pytest.mark.parametrize("gradient", [torch.Tensor.clone, torch.Tensor.to_sparse])
def test_a_gradient_left_from_another_shape_is_an_error(gradient):
    x = ones(2)
    x.grad = gradient(x)
    x.data = ones(5000)
    with pytest.raises(InputError, match=r"\(5000,\) has a gradient of shape \(2,\)"):
        GD([x], lr=0.1).step()


def test_freed_storage_is_an_error(drive):
    optimizer = GD([x := ones(8)], lr=0.1)
    drive(optimizer)
    x.grad.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="freed"):
        optimizer.step()


def test_missed_steps_frozen_and_late_parameters(ours, peer):
    results = []
    for make in (ours, peer):
        a, b, frozen, late = ones(1), ones(1), ones(1), ones(1)
        groups = [{"params": [a, b, frozen]}, {"params": [late], "lr": 0.5}]
        optimizer = make(groups[: 1 if make is ours else 2], lr=0.1)  # torch 2.11's Adagrad cannot add one
        a.grad = 2 * ones(1)
        optimizer.step()
        optimizer.step()
        if make is ours:
            optimizer.add_param_group(groups[1])
        b.grad, late.grad = ones(1), ones(1)
        optimizer.step()
        results.append([a, b, frozen, late])
    assert_close(*results)


def test_step_counts_that_differ_while_no_tensor_moves(backend):
    results = []
    for make in (partial(Adam, backend=backend), partial(torch.optim.Adam, foreach=False)):
        early, late = ones(2), ones(2)
        optimizer = make([early, late], lr=0.1)
        early.grad = ones(2)
        optimizer.step()
        late.grad = ones(2)
        for _ in range(3):
            optimizer.step()
        results.append([early, late])
    assert_close(*results)


def test_look_alikes_that_take_turns_to_have_a_gradient(ours, peer):
    params = []

    def watched(given, lr):
        params.extend(given)
        return ours(given, lr=lr)

    report = check_optimizer(watched, peer, situations="a missing gradient", steps=6, tolerance=1e-8)
    assert report.ok, report
    assert all(param._version >= 4 for param in params[:3])


def test_every_situation_of_the_check(make, peer):
    report = check_optimizer(make, peer, steps=4, tolerance=1e-8)
    assert report.ok and "in 9 situations" in report.message, report


def test_parameters_that_share_memory_get_both_updates(backend):
    a = ones(300_000 if backend == "auto" else 3000)  # enough for threads, or for several blocks
    b = a.view(-1)
    a.grad = b.grad = torch.ones_like(a)
    GD([a, b], lr=0.25, backend=backend).step()
    assert (a == 0.5).all()


def test_two_parameters_may_have_one_gradient_tensor(backend):
    a, b = ones(2), ones(2)
    optimizer = GD([a, b], lr=0.25, backend=backend)
    for shared in (True, False, True):
        a.grad = ones(2)
        b.grad = a.grad if shared else ones(2)
        optimizer.step()
    assert a.tolist() == b.tolist() == [0.25, 0.25]


def test_parameters_that_are_tied_after_the_first_step_take_turns(backend):
    size = 2_000_000 if backend == "auto" else 3000
    a, b = ones(size), ones(size)
    a.grad = b.grad = ones(size)
    optimizer = GD([a, b], lr=0.25, weight_decay=1.0, backend=backend)
    optimizer.step()
    b.data = a.data
    expected = 0.5
    for _ in range(2 * 5):
        expected -= 0.25 * (1 + expected)
    for _ in range(5):
        optimizer.step()
    assert_close(a, torch.full_like(a, expected))
    assert len(optimizer._stepper.plans[0].buckets) == 2  # a race would show only now and then


def test_closure(backend):
    x = torch.tensor(3.0, requires_grad=True)

    def closure():
        (loss := x * x).backward()
        return loss

    with torch.no_grad():
        assert GD([x], lr=0.1, backend=backend).step(closure).item() == 9
    assert x.item() == pytest.approx(2.4)


SCHEDULES = {
    "LambdaLR": {"lr_lambda": lambda epoch: 1 / (1 + epoch)},
    "MultiplicativeLR": {"lr_lambda": lambda epoch: 0.9},
    "StepLR": {"step_size": 2},
    "MultiStepLR": {"milestones": [2, 4]},
    "ConstantLR": {},
    "LinearLR": {},
    "ExponentialLR": {"gamma": 0.8},
    "PolynomialLR": {},
    "CosineAnnealingLR": {"T_max": 5},
    "CosineAnnealingWarmRestarts": {"T_0": 3},
    "ReduceLROnPlateau": {"patience": 1},
    "CyclicLR": {"base_lr": 0.01, "max_lr": 0.1, "step_size_up": 3},
    "OneCycleLR": {"max_lr": 0.1, "total_steps": 9},
    "SequentialLR": {"milestones": [3]},
    "ChainedScheduler": {},
}


def test_the_table_has_every_scheduler():
    assert set(SCHEDULES) == set(lr_scheduler.__all__) - {"LRScheduler"}


@pytest.mark.parametrize("name", SCHEDULES)
def test_schedulers(kind, make, peer, drive, name):
    results = []
    for each in (make, peer):
        optimizer, options = each([ones(3)], lr=0.1), dict(SCHEDULES[name])
        if name in ("CyclicLR", "OneCycleLR"):
            options["cycle_momentum"] = kind not in (GD, AdaGrad, Adagrad, RMSProp, Adadelta)
        if name in ("SequentialLR", "ChainedScheduler"):
            options["schedulers"] = [lr_scheduler.LinearLR(optimizer), lr_scheduler.StepLR(optimizer, 2)]
        schedule = getattr(lr_scheduler, name)(optimizer=optimizer, **options)
        results += drive(optimizer, 8, after=partial(schedule.step, *[1.0] * (name == "ReduceLROnPlateau")))
    assert_close(*results)


def test_a_tensor_as_the_step_size(ours, drive):
    results = []
    for lr in (0.125, torch.tensor(0.125), torch.tensor([0.125])):
        optimizer = ours([ones(3)], lr=lr)
        results += drive(optimizer, after=lr_scheduler.ExponentialLR(optimizer, 0.5).step)
    assert_close(results[1:], results[:2])


def test_grad_scaler_skips_an_infinite_gradient(ours, peer):
    x, y = nn.Parameter(torch.ones(1)), torch.ones(1)
    optimizer, scaler = ours([x], lr=0.1), torch.amp.GradScaler(x.device.type)
    for slope in (torch.inf, 1.0):
        assert x.item() == 1
        optimizer.zero_grad()
        scaler.scale((slope * x).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    y.grad = torch.ones(1)
    peer([y], lr=0.1).step()
    assert_close(x.detach(), y)


def test_hooks_and_the_profiler(make, drive):
    optimizer, calls = make([ones(1)], lr=0.1), []
    names = [
        "step_pre",
        "step_post",
        "state_dict_pre",
        "state_dict_post",
        "load_state_dict_pre",
        "load_state_dict_post",
    ]
    for name in names:
        getattr(optimizer, f"register_{name}_hook")(lambda *_, name=name: calls.append(name))
    drive(optimizer, 1)
    optimizer.load_state_dict(optimizer.state_dict())
    assert calls == names
    plain = make([ones(1)], lr=0.1)
    with register_optimizer_step_post_hook(lambda *_: calls.append("global")):
        drive(plain, 1)
    assert calls[-1] == "global"
    with torch.autograd.profiler.profile() as profile:
        drive(plain, 1)
    assert any(event.name.startswith("Optimizer.step#") for event in profile.function_events)


@pytest.mark.parametrize("lr", [0.1, "on the device"])
def test_the_tensor_path_never_reads_from_the_device(make, lr):
    """Reading a value from the meta device is an error."""
    optimizer = make(
        [torch.ones(3, device="meta", dtype=dtype) for dtype in DTYPES],
        lr=0.1,
        weight_decay=0.1,
        max_grad_norm=1.0,
        ema=0.9,
    )
    if lr != 0.1:
        optimizer.param_groups[0]["lr"] = torch.tensor(0.1, device="meta")
    params = optimizer.param_groups[0]["params"]
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer.step()
    assert all(param._version for param in params)


def test_a_gradient_of_another_dtype(ours, peer):
    x, y = torch.zeros(3), torch.zeros(3)
    x.grad_dtype = torch.float16
    x.grad = torch.full((3,), 1e-4, dtype=torch.float16)
    y.grad = x.grad.float()
    ours([x], lr=0.1).step()
    peer([y], lr=0.1).step()
    assert_close(x, y)


def test_a_lazily_zero_gradient(backend):
    x = ones(3).requires_grad_()
    optimizer = Adam([x], lr=0.1, backend=backend)
    for _ in range(2):
        optimizer.zero_grad()
        x.sgn().sum().backward()
        optimizer.step()
    assert x.tolist() == [1, 1, 1]


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_parameter_listed_twice_takes_one_step(backend):
    x = ones(1)
    x.grad = ones(1)
    GD([x, x], lr=0.1, backend=backend).step()
    assert x.item() == 0.9


def test_an_error_in_a_later_group_changes_no_parameter(backend, drive):
    optimizer = Adam([{"params": [x := ones(2)]}, {"params": [y := ones(2)]}], backend=backend)
    drive(optimizer)
    before, y.data = x.clone(), ones(3)
    with pytest.raises(InputError, match="shape"):
        drive(optimizer)
    exactly(x, before)


def test_a_default_device_changes_nothing(ours, drive):
    optimizers = [ours([ones(3), ones(2, dtype=torch.bfloat16)], lr=0.1, max_grad_norm=1.0) for _ in range(2)]
    expected = drive(optimizers[0], steps=1)
    params = optimizers[1].param_groups[0]["params"]
    for param, twin in zip(params, expected):
        param.grad = twin.grad
    with torch.device("meta"):
        optimizers[1].step()
    exactly(params, expected)
