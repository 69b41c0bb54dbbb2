"""What a device's name means, on machines that are only described."""

import pytest
import torch

from torchhw import InputError
from torchhw.runtime.device_choice import present_devices, resolve_device
from torchhw.runtime.ranks import Ranks, torchrun_group


@pytest.fixture
def gpus(monkeypatch):
    machine = {"count": 4, "current": 0}
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: machine["count"])
    monkeypatch.setattr(torch.cuda, "current_device", lambda: machine["current"])
    monkeypatch.setattr(torch.cuda, "set_device", lambda at: machine.update(current=getattr(at, "index", at)))
    return machine


def test_plain_cuda_is_the_current_gpu(gpus):
    torch.cuda.set_device(2)
    assert (str(resolve_device("cuda")), str(resolve_device("CUDA:1"))) == ("cuda:2", "cuda:1")
    with pytest.raises(InputError, match="cuda:3"):
        resolve_device("cuda:4")


@pytest.mark.parametrize(("count", "expected"), [(4, "cuda:3"), (1, "cuda:0")])
def test_each_rank_takes_its_own_gpu(gpus, monkeypatch, count, expected):
    gpus["count"] = count
    for name, value in {"WORLD_SIZE": "4", "RANK": "3", "LOCAL_RANK": "3"}.items():
        monkeypatch.setenv(name, value)
    for name in ("init_process_group", "destroy_process_group"):
        monkeypatch.setattr(torch.distributed, name, lambda *_: None)
    with torchrun_group("cuda"):
        assert (str(resolve_device("cuda")), Ranks.current()) == (expected, (3, 4))


def test_mps_is_refused_before_any_work(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("mps"))
    assert present_devices() == ["cpu"]
    with pytest.raises(InputError, match="float64"):
        resolve_device("mps")


def test_distributed_needs_a_group():
    with pytest.raises(InputError, match="init_process_group"):
        Ranks.of(True)
