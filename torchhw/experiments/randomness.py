"""Saving and restoring the global random generators, so that every copy of a model draws the same numbers."""

import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np
import torch


class RandomState:
    """Where the generators stand now: Python's, numpy's, and torch's on the CPU and on these devices."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        accelerator = torch.accelerator.current_accelerator()
        self._python, self._numpy, self._cpu = random.getstate(), np.random.get_state(), torch.get_rng_state()
        self._on_devices = {
            device: torch.get_device_module(device).get_rng_state(device)
            for device in devices
            if accelerator is not None and device.type == accelerator.type
        }

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        torch.set_rng_state(self._cpu)
        for device, state in self._on_devices.items():
            torch.get_device_module(device).set_rng_state(state, device)

    def same_on_the_cpu(self, other: "RandomState") -> bool:
        """Whether torch drew nothing on the CPU between the two."""
        return torch.equal(self._cpu, other._cpu)


@contextmanager
def rewinding(devices: Iterable[torch.device]) -> Iterator[None]:
    """After the block the generators stand where they stood before it."""
    before = RandomState(devices)
    try:
        yield
    finally:
        before.restore()
