"""Without a kernel, a large tensor is stepped in parts: the result is the same, and the temporaries small."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from torchhw.optim import LAMB, Adafactor, AdamW, Momentum, RuleOptimizer

pytestmark = pytest.mark.filterwarnings("error::torchhw.FallbackWarning")
SHAPES = [(5000,), (700, 7), (9, 512), (4, 16, 32), (1, 3000), (3,), ()]


class Extremes(RuleOptimizer):
    @staticmethod
    def rule(x, g, v, *, lr):
        v = 0.5 * v + g / g.abs().max()
        if x.dim() > 1:
            v = v - g.amin(-2, keepdim=True) / 8 + g.sum(-1, keepdim=True) / 64
        return x - lr * v, v


@pytest.fixture
def small_parts(monkeypatch):
    for module in ("tensors", "foreach"):
        monkeypatch.setattr(f"torchhw.optim.engine.{module}.part_size", lambda _: 1024)


@pytest.mark.parametrize("kind", [AdamW, LAMB, Adafactor, Extremes])
def test_parts_give_what_the_rule_gives(kind, small_parts, drive):
    results = []
    for backend in ("tensor", "eager"):
        params = [torch.ones(shape, dtype=torch.float64) for shape in SHAPES]
        optimizer = kind(params, lr=0.1, max_grad_norm=20.0, ema=0.5, backend=backend)
        results.append([drive(optimizer, 3), optimizer.state_dict()["state"]])
    assert_close(*results)


@pytest.mark.parametrize("bits", [16, 8])
@pytest.mark.parametrize("backend", ["tensor", "eager"])
def test_parts_get_the_kernels_random_bits(bits, backend, small_parts, drive):
    results = []
    for name in ("auto", backend):
        params = [torch.ones(shape, dtype=torch.bfloat16) for shape in SHAPES]
        optimizer = Momentum(params, lr=0.125, momentum=0.5, state_bits=bits, backend=name)
        results.append([drive(optimizer, 3), optimizer.state_dict()["state"]])
    assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("bits", [16, 8])
@pytest.mark.parametrize("kind", [LAMB, Adafactor])
def test_compiled_reductions_round_as_the_rule_does(kind, bits, drive):
    mine, eager = (
        kind(
            [torch.ones(shape, dtype=torch.bfloat16) for shape in SHAPES], 0.01, state_bits=bits, backend=name
        )
        for name in ("auto", "eager")
    )
    assert "a compiled pass" in mine.explain()
    for x, y in zip(drive(mine, 3), drive(eager, 3)):
        assert (x != y).float().mean() < 0.01  # float32's last digit seldom decides a rounding


class Temporaries(TorchDispatchMode):
    largest = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if not (function.is_view or function._schema.is_mutable):
            made = sum(x.numel() for x in tree_leaves(result) if isinstance(x, torch.Tensor))
            self.largest = max(self.largest, made)
        return result


@pytest.mark.parametrize("bits", [32, 16, 8])
@pytest.mark.parametrize("kind", [AdamW, LAMB, Adafactor])
def test_no_temporary_is_as_large_as_a_large_parameter(kind, bits, drive):
    params = [torch.ones(2000, 500, dtype=torch.bfloat16)]
    drive(optimizer := kind(params, state_bits=bits, max_grad_norm=1.0, backend="tensor"), 1)
    with Temporaries() as temporaries:
        optimizer.step()
    assert 0 < temporaries.largest <= 2**18
