"""`compare_devices` on a model of the user's own."""

import copy
import io
from collections import UserDict, namedtuple
from itertools import count

import numpy as np
import pytest
import torch
from torch import nn

from torchhw import InputError, devices
from torchhw.devices import compare_devices


@pytest.fixture
def other(device, monkeypatch):
    """A device besides the CPU. torch cannot wait for the pretend one."""
    if device == "meta":
        monkeypatch.setattr(torch.accelerator, "synchronize", lambda device: None)
    return device


def test_each_device_equals_a_plain_loop(model, loss, batches, plain_loop, other):
    result = compare_devices(other, model=model, loss=loss, batches=iter(batches), steps=7, lr=0.01)
    assert [run.target.partition(":")[0] for run in result.runs] == ["cpu", other]
    for run in result.runs:
        assert run.losses == plain_loop(model, batches, torch.optim.Adam, 0.01, 7)
        assert run.drift.shape == (7,) and run.largest_difference < 1e-4


def test_the_drift_is_the_largest_difference_after_each_step(other):
    """Away from the CPU two gradients are larger, by 1 and by 3."""

    def loss(model, batch):
        return model[0].sum() + (0 if batch.is_cpu else model[1] @ batch)

    model, reports = nn.ParameterList([torch.zeros(2), torch.zeros(2)]), []
    given = {"model": model, "loss": loss, "batches": [torch.tensor([1.0, 3.0])], "callback": reports.append}
    result = compare_devices(other, **given, steps=3, optimizer="gd", lr=0.5)
    assert [run.drift.tolist() for run in result.runs] == [[0, 0, 0], [1.5, 3, 4.5]]
    assert [report.values["drift"] for report in reports if report.run != "cpu"] == [1.5, 3, 4.5]
    assert result.plot().axes[1].lines[0].get_xydata().tolist() == [[1, 1.5], [2, 3], [3, 4.5]]


def test_nested_batches_are_moved(model, other):
    Pair = namedtuple("Pair", "inputs name")
    seen = set()

    def loss(model, batch):
        pair, (targets,) = batch["pair"], batch["more"]["targets"]
        seen.add((pair.name, pair.inputs.device.type, targets.device.type))
        return (model(pair.inputs) - targets).square().mean()

    batch = {"pair": Pair(torch.ones(2, 3), "a"), "more": UserDict(targets=[torch.ones(2, 1)])}
    compare_devices(other, model=model, loss=loss, batches=[batch], steps=2)
    assert seen == {("a", "cpu", "cpu"), ("a", other, other)} and batch["more"]["targets"][0].is_cpu


def test_dropout_is_off_for_the_drift_and_the_model_is_left_alone(noisy_model, loss, batches, plain_loop):
    state, generator, rates = copy.deepcopy(noisy_model.state_dict()), torch.get_rng_state(), []

    def noting(model, batch):
        rates.append(model[2].p)
        return loss(model, batch)

    result = compare_devices("cpu", model=noisy_model, loss=noting, batches=batches, steps=4)
    assert rates == [0] * 2 * 4 + [0.5] * 2 * 3 * 4
    assert result.had_dropout and not result.drew_random_numbers and "Dropout" in repr(result)
    assert torch.equal(torch.get_rng_state(), generator) and noisy_model[2].p == 0.5
    torch.testing.assert_close(noisy_model.state_dict(), state, rtol=0, atol=0)
    noisy_model[2].p = 0
    assert result.runs[1].losses == plain_loop(noisy_model, batches, torch.optim.Adam, 1e-3, 4)


@pytest.mark.parametrize("where", ["cpu", "cuda"])
@pytest.mark.parametrize("kind", ["attention", "recurrent"])
def test_dropout_inside_other_layers_is_off_too(kind, where, request):
    if where == "cuda":
        request.getfixturevalue("cuda")
    model = nn.TransformerEncoderLayer(4, 2, 8, 0.5) if kind == "attention" else nn.LSTM(4, 4, 2, dropout=0.5)
    given = {"loss": lambda model, batch: model(batch)[0][..., 0].mean(), "batches": [torch.randn(3, 2, 4)]}
    result = compare_devices(where, model=model, **given, steps=3, optimizer="gd", lr=0.1)
    assert result.had_dropout and not result.drew_random_numbers and result.runs[1].largest_difference < 1e-3


def test_other_random_numbers_are_noted_and_go_on_from_step_to_step(square):
    model, _ = square
    given = {"model": model, "loss": lambda model, batch: model[0] * torch.rand(()), "batches": [None]}
    result = compare_devices("cpu", seed=5, **given, steps=3, lr=0)
    assert result.drew_random_numbers and "random numbers" in result._repr_html_()
    torch.manual_seed(5)
    expected = [torch.rand(()).item() for _ in range(3)]
    assert [run.losses.tolist() for run in result.runs] == [expected] * 2


def test_speed_is_the_median_on_a_made_up_clock(square, monkeypatch):
    model, loss = square
    readings = iter([0, 4, 0, 40, 0, 2, 0, 1, 0, 9, 0, 2])
    monkeypatch.setattr(devices, "_clock", lambda device: next(readings))
    result = compare_devices(
        "cpu", model=model, loss=loss, batches=count(), steps=2, optimizer=torch.optim.SGD
    )
    rows = [(run.target, run.seconds, run.speed_ratio) for run in result.runs]
    assert rows == [("cpu", 4, 1), ("cpu (again)", 2, 2)]
    assert [bar.get_width() for bar in result.plot().axes[0].patches] == [2000, 1000]


@pytest.mark.filterwarnings("error")
def test_divergence_is_a_result(square):
    model, loss = square
    result = compare_devices("cpu", model=model, loss=loss, batches=[1], steps=9, optimizer="gd", lr=1e100)
    assert np.isnan(result.runs[1].largest_difference) and "diverged" in repr(result)
    result.plot().savefig(io.BytesIO())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"loss": None}, "all three"),
        ({"model": None}, "all three"),
        ({"steps": 0}, "steps must be"),
        ({"seed": -1}, "seed must be"),
        ({"lr": [0.1, 1]}, "step size must be"),
        ({"optimizer": "adma"}, "optimizer must be"),
        ({"device": "tpu"}, "not available"),
        ({"batches": []}, "empty"),
    ],
)
def test_bad_input(model, loss, batches, change, message):
    with pytest.raises(InputError, match=message):
        compare_devices(**{"model": model, "loss": loss, "batches": batches} | change, callback=pytest.fail)
