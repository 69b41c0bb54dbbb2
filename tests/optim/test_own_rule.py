import math
from functools import partial

import pytest
import torch
from torch.testing import assert_close

from torchhw.landscape import sweep, trace
from torchhw.optim import RuleError, RuleOptimizer
from torchhw.regression import bgd


def optimizer_of(rule):
    return type("Own", (RuleOptimizer,), {"rule": staticmethod(rule)})


def adamw(x, g, m, v, *, k, lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.01):
    b1, b2 = betas
    m = b1 * m + (1 - b1) * g
    v = b2 * v + (1 - b2) * g**2
    step = lr / (1 - b1**k) * m / (torch.sqrt(v / (1 - b2**k)) + eps)
    return x * (1 - lr * weight_decay) - step, m, v


def nesterov(x, g, v, *, lr, momentum=0.9):
    v = momentum * v + g
    return x - lr * (g + momentum * v), v


def every_operation(x, g, previous_x, previous_g, *, k, lr=0.1):
    scale = torch.where(g * previous_g > 0, 2**-k + g.abs().rsqrt().clamp(0.5, 2), torch.exp(-abs(g)))
    pull = torch.maximum(previous_x, x) - torch.minimum(x, g).tanh() + g.square() / (1 + torch.log(1 + g**4))
    return x - lr * torch.sign(g) * scale - 0.01 * pull * (k <= 3) * (g != 0) / torch.sqrt(k), x, g


@pytest.mark.parametrize(
    ("rule", "theirs"),
    [(adamw, torch.optim.AdamW), (nesterov, partial(torch.optim.SGD, momentum=0.9, nesterov=True))],
)
def test_against_torch(rule, theirs, backend, drive):
    start = torch.randn(67, dtype=torch.float64)
    mine = optimizer_of(rule)([start.clone()], lr=0.01, backend=backend)
    assert_close(drive(mine, 40), drive(theirs([start], lr=0.01, foreach=False), 40))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_compiled_rule_equals_calling_it(backend, dtype):
    x = torch.randn(67, dtype=dtype)
    expected, states = x.clone(), [torch.zeros_like(x)] * 2
    optimizer = optimizer_of(every_operation)([x], backend=backend)
    for k in range(1, 6):
        x.grad = torch.randn_like(x)
        optimizer.step()
        expected, *states = every_operation(expected, x.grad, *states, k=torch.tensor(k, dtype=dtype))
    assert_close([x, optimizer.state[x]["previous_x"], optimizer.state[x]["previous_g"]], [expected, *states])


def test_it_drives_trace_sweep_and_regression():
    own = optimizer_of(nesterov)
    assert trace(lr=0.001, steps=1, optimizers=own).runs["own"].points[1] == pytest.approx([0.81, 0.9962])
    limits = sweep(optimizers=[own], coefficients=[0.5]).maps["own"].limits
    assert limits[0] == pytest.approx(2 * 1.5 / (100 * 2), rel=0.03)  # 2(1 + β) / (L(1 + 2β))
    assert bgd([0, 1], [1, 3], lr=0.1, epochs=500, optimizer=own).weights == pytest.approx([1, 2])


@pytest.mark.parametrize(
    ("rule", "why"),
    [
        (lambda x, g, *, lr: x - lr if g > 0 else x, "branches"),
        (lambda x, g, *, lr: x - lr * math.sqrt(g), "torch.sqrt"),
        (lambda x, g, *, lr: x - lr * g / g.norm(), "'norm'"),
        (lambda x, g, *, lr: x - torch.ones(3) * g, "Tensor"),
        (lambda x, g, v, *, lr: x - lr * g, "return the new x, v"),
        (lambda x, g, lr: x - lr * g, r"note the \*"),
    ],
)
def test_a_rule_that_cannot_be_compiled_says_why(rule, why):
    with pytest.raises(RuleError, match=why):
        optimizer_of(rule)([torch.zeros(1)], lr=0.1)
