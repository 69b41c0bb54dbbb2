"""The user's batches, drawn once and kept, so that every copy of a model is given the same ones."""

import copy
from collections import UserDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import cycle, islice
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from torchhw.errors import InputError


class Batches:
    """One batch for each of `steps` steps, round and round. Every loop over it gives the same ones.

    A loss may change its batch, as `batch.pop("labels")` and `x /= 255` do. So each step gets containers of
    its own, and also tensors of its own if the first step was seen to write to them.
    """

    def __init__(self, kept: list[Any], steps: int) -> None:
        self._kept = kept
        self.steps = steps
        self._are_written_to: bool | None = None  # not known before the first step

    @classmethod
    def draw(cls, source: Iterable[Any], steps: int) -> Self:
        """Go through the source once, and no further than `steps` batches."""
        looks_like_one_batch = isinstance(source, (Tensor, np.ndarray, Mapping, str))
        is_iterable = isinstance(source, Iterable) or hasattr(source, "__getitem__")
        if looks_like_one_batch or not is_iterable:
            raise InputError(
                "batches must be a list, a DataLoader or a generator of batches;"
                f" got {type(source).__name__}. For a single batch, write [batch]"
            )
        drawn: Iterable[Any] = islice(source, steps)
        if isinstance(source, Iterator):  # a generator may fill the same tensor again and again
            drawn = (map_tensors(torch.clone, batch) for batch in drawn)
        kept = list(drawn)
        if not kept:
            raise InputError("batches is empty; a generator can be used only once")
        return cls(kept, steps)

    def to(self, device: torch.device) -> "Batches":
        return Batches([_moved(batch, device) for batch in self._kept], self.steps)

    def __iter__(self) -> Iterator[Any]:
        for batch in islice(cycle(self._kept), self.steps):
            if self._are_written_to is None:
                trial = map_tensors(torch.clone, batch)
                pairs = list(zip(_tensors_in(batch), _tensors_in(trial)))
                yield trial
                self._are_written_to = not all(_surely_equal(*pair) for pair in pairs)
            else:
                yield map_tensors(torch.clone if self._are_written_to else _itself, batch)


def map_tensors(change: Callable[[Tensor], Any], batch: Any) -> Any:
    """The batch with each tensor changed, in new tuples, lists and dicts. Anything else stays as it is."""
    if isinstance(batch, Tensor):
        return change(batch)
    if isinstance(batch, PackedSequence):  # its `batch_sizes` must stay on the CPU
        data, sizes, *orders = batch
        return PackedSequence(change(data), sizes, *map_tensors(change, orders))
    if isinstance(batch, (tuple, list)):
        parts = [map_tensors(change, part) for part in batch]
        is_named_tuple = hasattr(batch, "_fields")
        return type(batch)(*parts) if is_named_tuple else type(batch)(parts)
    if isinstance(batch, (dict, UserDict)):  # Hugging Face's tokenizers give a UserDict
        changed = copy.copy(batch)
        for key, part in batch.items():
            changed[key] = map_tensors(change, part)
        return changed
    return batch


def _moved(batch: Any, device: torch.device) -> Any:
    return map_tensors(lambda tensor: tensor.to(device), batch)


def _tensors_in(batch: Any) -> list[Tensor]:
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(note, batch)
    return found


def _surely_equal(first: Tensor, second: Tensor) -> bool:
    can_be_compared = first.layout == torch.strided and not first.is_nested
    return can_be_compared and torch.equal(first, second)


def _itself(tensor: Tensor) -> Tensor:
    return tensor
