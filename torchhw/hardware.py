"""Devices, and the processes that share a job."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from torchhw.errors import InputError, require_count

if TYPE_CHECKING:
    import numpy as np
    import torch

Item = TypeVar("Item")


def present_devices() -> list[str]:
    import torch

    return ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]


def resolve_device(device: "str | torch.device") -> "torch.device":
    """The named device, if it is present. Under torchrun, plain `cuda` is the rank's own GPU."""
    import torch

    name = str(device).lower()
    if name == "cuda":
        name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    if name != "cpu" and name not in present_devices():
        raise InputError(f"device {str(device)!r} is not available; present: {', '.join(present_devices())}")
    return torch.device(name)


class Ranks(NamedTuple):
    """This process's place among those that share a job. The default is one process, alone."""

    rank: int = 0
    size: int = 1

    @classmethod
    def of(cls, distributed: bool) -> "Ranks":
        """The ranks of torch's default process group if `distributed`, and otherwise this process."""
        if not distributed:
            return cls()
        import torch.distributed as dist

        return cls(dist.get_rank(), dist.get_world_size())

    def share(self, count: int) -> slice:
        """This rank's part of `count` items."""
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def add_up(self, *tensors: "torch.Tensor | None") -> None:
        """Replace each tensor with its sum over the ranks."""
        if self.size > 1:
            import torch.distributed as dist

            for tensor in tensors:
                dist.all_reduce(tensor)

    def gather(self, item: Item) -> list[Item]:
        """Every rank's item, in rank order."""
        items = [item] * self.size
        if self.size > 1:
            import torch.distributed as dist

            dist.all_gather_object(items, item)
        return items

    def generator(self, seed: int | None) -> "np.random.Generator":
        """A random generator of its own, the same on every rank."""
        import numpy as np

        if seed is not None:
            require_count("seed", seed, 0)
        return np.random.default_rng(self.gather(np.random.SeedSequence(seed))[0])


ALONE = Ranks()


@contextmanager
def torchrun_group(device: str) -> Iterator[bool]:
    """Join the process group if torchrun started several ranks, and yield whether it did."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield False
        return
    import torch
    import torch.distributed as dist

    resolved = resolve_device(device)
    if resolved.type == "cuda":
        torch.cuda.set_device(resolved)
    dist.init_process_group("cpu:gloo,cuda:nccl" if resolved.type == "cuda" else "gloo")
    yield True
    dist.destroy_process_group()
