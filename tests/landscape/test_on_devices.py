"""`trace`, `sweep` and their pictures away from the CPU: on a pretend accelerator, and on a GPU if any."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from torchhw.landscape import sweep, trace
from torchhw.report.sweep_plot import sweep_figure
from torchhw.report.trace_plot import trace_figure

META, CPU = torch.device("meta"), torch.device("cpu")


class Away(torch.Tensor):
    """A tensor that says it is on the meta device, and keeps its numbers on the CPU."""

    def __new__(cls, numbers):
        tensor = cls._make_wrapper_subclass(
            cls, numbers.shape, numbers.stride(), dtype=numbers.dtype, device=META
        )
        tensor.numbers = numbers
        return tensor

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, *arguments):
        raise AssertionError("used outside PretendAccelerator")


class PretendAccelerator(TorchDispatchMode):
    """Like a GPU, it mixes with no CPU tensor but a single number. It counts the copies that would wait."""

    waits = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        comes_from_away = any(isinstance(each, Away) for each in tensors)
        if comes_from_away:
            assert all(isinstance(each, Away) or each.ndim == 0 for each in tensors), (
                f"{function} mixes devices"
            )
        ends_away = kwargs["device"] == META if kwargs.get("device") else comes_from_away
        if kwargs.get("device"):
            kwargs["device"] = CPU
        args, kwargs = tree_map_only(Away, lambda tensor: tensor.numbers, (args, kwargs))
        result = function(*args, **kwargs)
        is_copy = bool(tensors) and ends_away != comes_from_away
        self.waits += is_copy or (comes_from_away and isinstance(result, (bool, int, float)))
        return tree_map_only(torch.Tensor, Away, result) if ends_away else result


@pytest.fixture
def pretend(monkeypatch):
    monkeypatch.setattr("torchhw.landscape.surface.resolve_device", torch.device)
    with PretendAccelerator() as accelerator:
        yield accelerator


@pytest.fixture(params=["meta", "cuda"])
def device(request):
    request.getfixturevalue("pretend" if request.param == "meta" else "cuda")
    return request.param


def bowl_on(device):
    scales = torch.tensor([50.0, 1.0], dtype=torch.float64).to(device)
    return lambda point: (scales * point * point).sum()


def test_a_trace_of_a_function_that_holds_a_tensor(device):
    reports, expected_reports = [], []
    traced = trace(bowl_on(device), [1, 1], 0.1, 170, ["gd", "adam"], device=device, callback=reports.append)
    expected = trace(bowl_on("cpu"), [1, 1], 0.1, 170, ["gd", "adam"], callback=expected_reports.append)
    assert len(expected.runs["gd"].points) < 170  # it overflows in the middle of a batch
    for name, run in traced.runs.items():
        for field in ("points", "values", "gradients", "effective_lrs", "diverged"):
            np.testing.assert_allclose(getattr(run, field), getattr(expected.runs[name], field), 1e-6)
    assert [(each.run, each.step) for each in reports] == [(each.run, each.step) for each in expected_reports]
    assert trace_figure(traced).axes[0].collections  # the contours


def test_a_sweep_of_a_function_that_holds_a_tensor(device):
    settings = {"start": [1, 1], "steps": 125, "optimizers": "momentum", "lrs": [0.01, 0.021, 0.05]}
    swept = sweep(bowl_on(device), device=device, **settings).maps["momentum"]
    expected = sweep(bowl_on("cpu"), **settings).maps["momentum"]
    for field in ("steps", "diverged", "theory"):
        np.testing.assert_allclose(getattr(swept, field), getattr(expected, field))


@pytest.mark.parametrize("run", [trace, sweep])
def test_a_hundred_more_steps_wait_once_more(pretend, run):
    def waits(steps):
        pretend.waits = 0
        run("50x^2 + y^2", steps=steps, optimizers="adam", device="meta", callback=lambda progress: None)
        return pretend.waits

    assert waits(150) == waits(50) + 1


@pytest.mark.parametrize("function", ["bowl", lambda x, y: 50 * x**2 + y**2])
def test_torchs_default_device_is_not_used(function):
    with torch.device("meta"):
        traced, swept = trace(function, steps=2), sweep(function, steps=2)
        trace_figure(traced)
        sweep_figure(swept)
    assert traced.runs["gd"].points[2] == pytest.approx([81, 0.64])
    assert swept.maps["gd"].theory == pytest.approx([0.02])
