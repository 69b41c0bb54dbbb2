"""Clipping, the average and the half-precision remainder, beside torch's separate calls."""

import math

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.testing import assert_close

from torchhw import InputError
from torchhw.optim import GD, Adam, AdamW


def parameters(*sizes, dtype=torch.float64):
    return nn.ParameterList(torch.linspace(-1, 1, size, dtype=dtype) for size in sizes)


def groups_of(params):
    return [{"params": list(params)[:2]}, {"params": list(params)[2:], "lr": 0.02}]


def test_clipping_and_the_average_equal_torchs_three_calls(ours, peer):
    mine, theirs = parameters(3, 1100, 5), parameters(3, 1100, 5)
    optimizer = ours(groups_of(mine), lr=0.1, weight_decay=0.1, max_grad_norm=2.0, ema=0.8)
    reference = peer(groups_of(theirs), lr=0.1, weight_decay=0.1)
    average = AveragedModel(theirs, multi_avg_fn=get_ema_multi_avg_fn(0.8))
    # Large gradients are clipped and small ones are not. One parameter starts late, and one misses a step.
    for scale, idle in ((1, 0), (0.01, 0), (1, None), (1, 2), (0.01, None)):
        gradients = [None if place == idle else scale * torch.randn_like(x) for place, x in enumerate(mine)]
        for x, y, gradient in zip(mine, theirs, gradients):
            x.grad, y.grad = (None, None) if gradient is None else (gradient.clone(), gradient.clone())
        optimizer.step()
        norm = nn.utils.clip_grad_norm_(theirs, 2.0)
        reference.step()
        average.update_parameters(theirs)
        assert_close([x.grad for x in mine], gradients, rtol=0, atol=0)
        assert_close(optimizer.grad_norm, norm)
        with optimizer.averaged():
            assert_close(list(mine), list(average.module))
        assert_close(list(mine), list(theirs))


def test_the_norm_spans_dtypes_chunks_and_groups_that_are_not_clipped(backend):
    dtypes = (torch.float16, torch.bfloat16, torch.float32, torch.float32, torch.float32, torch.complex64)
    params = [torch.zeros(size, dtype=dtype) for size, dtype in zip((9, 9, 70_001, 0, 5, 4), dtypes)]
    free = torch.zeros(7)
    for param in (*params, free):
        param.grad = 300 * torch.randn_like(param)  # the squares overflow float16
    expected = sum(x.grad.to(torch.complex128).abs().square().sum() for x in (*params, free)).sqrt()
    optimizer = GD([{"params": params, "max_grad_norm": 3.0}, {"params": [free]}], lr=1.0, backend=backend)
    assert optimizer.grad_norm is None
    optimizer.step()
    assert_close(optimizer.grad_norm, expected.float(), rtol=1e-5, atol=0)
    assert_close(params[2], -3 * params[2].grad / expected.float())
    assert_close(free, -free.grad)


def test_a_nan_gradient_shows_in_the_norm(backend):
    x = torch.zeros(2)
    x.grad = torch.tensor([1.0, torch.nan])
    optimizer = GD([x], lr=1.0, max_grad_norm=1.0, backend=backend)
    optimizer.step()
    assert optimizer.grad_norm.isnan() and x.isnan().all()  # as after clip_grad_norm_


def test_averaged_restores_the_weights_and_refuses_a_step(drive):
    optimizer = AdamW(params := parameters(5, dtype=torch.bfloat16), lr=0.1, ema=0.9)
    drive(optimizer)
    before = params[0].detach().clone()
    with pytest.raises(InputError, match="outside averaged"), optimizer.averaged():
        assert not params[0].equal(before)
        optimizer.step()
    assert params[0].equal(before)
    optimizer.step()
    with pytest.raises(InputError, match="ema"), AdamW(params).averaged():
        pass


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_follows_float32(ours, drive, dtype):
    (narrow,) = drive(first := ours([torch.ones(67, dtype=dtype)], lr=1e-3, ema=0.5, state_bits=32), steps=8)
    (wide,) = drive(second := ours([torch.ones(67)], lr=1e-3, ema=0.5), steps=8)
    assert_close(narrow + first.state[narrow]["rounding_remainder"], wide, rtol=0, atol=2e-7)
    assert_close(first.state[narrow]["ema_average"], second.state[wide]["ema_average"], rtol=0, atol=2e-7)


def test_small_updates_add_up_in_bfloat16():
    x = torch.ones(3, dtype=torch.bfloat16)
    x.grad = torch.ones_like(x)
    optimizer = Adam([x], lr=1e-4, state_bits=32)
    for _ in range(1000):
        optimizer.step()
    assert x.tolist() == [torch.tensor(0.9).bfloat16().item()] * 3


def test_an_overwritten_weight_forgets_its_remainder(backend):
    x = torch.ones(1, dtype=torch.bfloat16)
    x.grad = torch.ones_like(x)
    optimizer = GD([x], lr=1e-3, state_bits=32, backend=backend)
    optimizer.step()
    x.zero_()  # as pruning does
    x.grad.zero_()
    optimizer.step()
    assert x.item() == 0


@pytest.mark.parametrize("layout", [torch.Tensor.clone, torch.Tensor.to_sparse])
@pytest.mark.parametrize(("limit", "expected"), [(math.inf, -1e20), (2.0, -1.0)])
def test_a_norm_whose_square_overflows_float32(backend, layout, limit, expected):
    x = torch.zeros(4)
    x.grad = layout(torch.full((4,), 1e20))
    optimizer = GD([x], lr=1.0, max_grad_norm=limit, backend=backend)
    optimizer.step()
    assert_close([x, optimizer.grad_norm], [torch.full((4,), expected), torch.tensor(2e20)])


def test_measuring_an_infinite_norm_harms_no_other_weight(backend):
    x = torch.zeros(2)
    x.grad = torch.tensor([1.0, torch.inf])
    GD([x], lr=1.0, max_grad_norm=math.inf, backend=backend).step()
    assert x.tolist() == [-1, -math.inf]
