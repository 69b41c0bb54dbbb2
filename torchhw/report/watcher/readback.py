"""Bringing many small tensors to the host, with one wait for each device."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

LaterArray = Callable[[], np.ndarray]
LaterNumber = Callable[[], float]


class Readback:
    """Each method returns a function that gives the value. The first call of one reads all that wait."""

    def __init__(self) -> None:
        self._waiting: dict[torch.device, dict[int, Tensor]] = defaultdict(dict)
        self._arrays: list[np.ndarray | None] = []

    def array(self, vector: Tensor) -> LaterArray:
        """A vector, in float64. Nothing may change it until it is read."""
        place = len(self._arrays)
        self._arrays.append(None)
        self._waiting[vector.device][place] = vector
        return partial(self._read, place)

    def number(self, value: Any) -> LaterNumber:
        """A number, or a tensor of one, as it is now."""
        if not isinstance(value, Tensor) or value.is_cpu:
            known = float(value.item() if isinstance(value, Tensor) else value)
            return lambda: known
        later = self.array(value.detach().reshape(1).clone())
        return lambda: float(later()[0])

    def _read(self, place: int) -> np.ndarray:
        while self._waiting:
            _, vectors = self._waiting.popitem()
            joined = torch.cat(list(vectors.values())).cpu().double().numpy()
            start = 0
            for own_place, vector in vectors.items():
                end = start + vector.numel()
                self._arrays[own_place], start = joined[start:end], end
        array = self._arrays[place]
        assert array is not None
        return array
