"""`race` beside the loop that a user would write."""

import copy
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import cycle, islice, product

import torch
from timing import Row, print_table, versus
from torch import Tensor, nn

from torchhw.experiments import race

LRS, STEPS = (1e-3, 1e-2), 200
TORCHS = (torch.optim.SGD, torch.optim.Adam, torch.optim.NAdam)
OURS = ("gd", "adam", "nadam")  # the same three rules

Batch = tuple[Tensor, Tensor]


def loss(model: nn.Module, batch: Batch) -> Tensor:
    inputs, targets = batch
    return nn.functional.mse_loss(model(inputs), targets)


def users_loop(
    model: nn.Module, batches: list[Batch], kinds: Sequence[Callable[..., torch.optim.Optimizer]]
) -> list[float]:
    losses = []
    for kind, lr in product(kinds, LRS):
        own = copy.deepcopy(model)
        optimizer = kind(own.parameters(), lr=lr)
        for batch in islice(cycle(batches), STEPS):
            optimizer.zero_grad()
            value = loss(own, batch)
            value.backward()
            optimizer.step()
            losses.append(value.item())
    return losses


def rows() -> Iterator[Row]:
    torch.manual_seed(0)
    batches = [(torch.randn(64, 32), torch.randn(64, 1)) for _ in range(16)]
    for width in (32, 512):
        model = nn.Sequential(
            nn.Linear(32, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 1)
        )
        peers = {"torch.optim loop": partial(users_loop, model, batches, TORCHS)}
        for whose, optimizers in (("torch's", TORCHS), ("our", OURS)):
            ours = partial(race, model, loss, batches, optimizers, LRS, STEPS)
            yield versus(f"MLP of width {width}, {whose} optimizers", ours, peers)


if __name__ == "__main__":
    print_table(f"A race of {len(OURS) * len(LRS)} runs of {STEPS} steps", rows())
