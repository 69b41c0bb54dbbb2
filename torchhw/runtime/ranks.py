"""The processes that share a job under torchrun."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from torchhw.errors import InputError, require_count
from torchhw.runtime.device_choice import resolve_device

if TYPE_CHECKING:
    import numpy as np
    import torch

Item = TypeVar("Item")


class Ranks(NamedTuple):
    """This process's place among those that share a job. The default is one process, alone."""

    rank: int = 0
    size: int = 1

    @classmethod
    def current(cls) -> "Ranks":
        """Return this process's place in torch's default process group.

        Before it joins one, the place comes from torchrun's environment variables.
        """
        if _in_group():
            import torch.distributed as dist

            return cls(dist.get_rank(), dist.get_world_size())
        size = int(os.environ.get("WORLD_SIZE", 1))
        return cls(int(os.environ.get("RANK", 0)), size) if size > 1 else cls()

    @classmethod
    def of(cls, distributed: bool) -> "Ranks":
        """The ranks of torch's default process group if `distributed`, and otherwise this process alone."""
        if not distributed:
            return cls()
        if not _in_group():
            raise InputError("distributed=True needs a process group: call init_process_group first")
        return cls.current()

    @property
    def is_first(self) -> bool:
        """Whether this is the rank that prints and writes."""
        return self.rank == 0

    def share(self, count: int) -> slice:
        """This rank's part of `count` items."""
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def add_up(self, *tensors: "torch.Tensor | np.ndarray | None") -> None:
        """Replace each tensor or array with its sum over the ranks."""
        if self.size > 1:
            import numpy as np
            import torch.distributed as dist

            for tensor in tensors:
                if isinstance(tensor, np.ndarray):
                    _exchange(dist.all_reduce, tensor)
                else:
                    dist.all_reduce(tensor)

    def backward(self, local_loss: "torch.Tensor", parameters: Iterable["torch.Tensor"]) -> None:
        """`loss.backward()` for a loss that is the sum of every rank's `local_loss`.

        The gradients must have been cleared. Every rank gets the whole gradient.
        """
        local_loss.backward()
        if self.size > 1:
            self.add_up(*(parameter.grad for parameter in parameters))

    def gather(self, item: Item) -> list[Item]:
        """Every rank's item, in rank order."""
        items = [item] * self.size
        if self.size > 1:
            import torch.distributed as dist

            dist.all_gather_object(items, item)
        return items

    def generator(self, seed: int | None) -> "np.random.Generator":
        """Make a new random generator that gives the same numbers on every rank."""
        import numpy as np

        if seed is not None:
            require_count("seed", seed, 0)
        return np.random.default_rng(self.gather(np.random.SeedSequence(seed))[0])


ALONE = Ranks()


def _exchange(collective: Callable[["torch.Tensor"], object], array: "np.ndarray") -> None:
    """Run a collective on an array, in place. A group that has only NCCL cannot send from the CPU."""
    import torch
    import torch.distributed as dist

    tensor = torch.from_numpy(array)
    sent = tensor.cuda() if dist.get_backend() == "nccl" else tensor
    collective(sent)
    tensor.copy_(sent)


def _in_group() -> bool:
    dist = sys.modules.get("torch.distributed")  # a command that never imported torch has no group
    return dist is not None and dist.is_available() and dist.is_initialized()


@contextmanager
def torchrun_group(device: str) -> Iterator[bool]:
    """Join the process group if torchrun started several ranks, and yield whether it did.

    Plain `cuda` becomes the rank's own GPU, which is the first if the rank sees only one.
    """
    if Ranks.current().size == 1:
        yield False
        return
    import torch
    import torch.distributed as dist

    if device.lower() == "cuda" and torch.cuda.device_count() > 1:
        device = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    resolved = resolve_device(device)
    if resolved.type == "cuda":
        torch.cuda.set_device(resolved)
    dist.init_process_group("cpu:gloo,cuda:nccl" if resolved.type == "cuda" else "gloo")
    yield True
    dist.destroy_process_group()
