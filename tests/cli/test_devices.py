"""`torchhw devices`, and the comparison behind it."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from torchhw import InputError, devices
from torchhw.devices import Measurement, Placement, compare_devices
from torchhw.progress import silent


def test_the_command(cli, curve):
    result = cli("devices")
    assert result["devices"][0] == "cpu" and Path(result["plot"]).exists()
    assert all(job["largest_difference"] < 5e-3 for job in result["jobs"])
    assert len(curve(Path(result["logdir"], "cpu"), "dense language model")) == 201


def test_speed_and_difference_on_a_made_up_clock(monkeypatch):
    """The pretend GPU works only when it is waited for. Every run moves its result further from the CPU's."""
    clock = SimpleNamespace(now=0.0, queued=0.0)

    def synchronize(device):
        assert device == "xpu:0"
        clock.now, clock.queued = clock.now + clock.queued, 0.0

    def job(target, seed):
        durations, result = iter([100, 4, 40, 2]), torch.zeros(2)

        def run(callback):
            if target.device == "cpu":
                clock.now += next(durations)
                return result
            clock.queued += next(durations) / 2
            return result.add_(torch.tensor([1, -seed]))

        return run

    monkeypatch.setattr(devices, "_jobs", lambda: {"job": job})
    monkeypatch.setattr(devices, "present_devices", lambda: ["cpu", "xpu:0"])
    monkeypatch.setattr(devices, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(torch.accelerator, "synchronize", synchronize)
    assert compare_devices(seed=3) == [
        Measurement("job", "cpu", seconds=4, speed_ratio=1, largest_difference=0),
        Measurement("job", "xpu:0", seconds=2, speed_ratio=2, largest_difference=3),
    ]


@pytest.mark.parametrize("name", devices._jobs())
def test_each_job_stays_on_its_target_whatever_the_default_device(name):
    with torch.device("meta"):
        result = devices._jobs()[name](Placement("cpu"), 0)(silent)
    assert result.is_cpu and result.isfinite().all()


@pytest.mark.parametrize("name", devices._jobs())
def test_each_job_passes_on_its_back_end(name):
    with pytest.raises(InputError, match="backend must be"):
        devices._jobs()[name](Placement("cpu", "no such back end"), 0)(silent)
