"""The loop that trains a language model's module: autograd, one of our optimizers, and a decaying step."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from torchhw.errors import DivergenceError, require_finite_loss
from torchhw.optim import ExponentialDecay
from torchhw.progress import Callback, Progress
from torchhw.runtime.ranks import Ranks


def take_steps(
    local_loss: Callable[[], Tensor],
    optimizer: torch.optim.Optimizer,
    *,
    steps: int,
    decay: float,
    ranks: Ranks,
    read_every: int,
) -> Iterator[tuple[int, float]]:
    """Minimise the sum of every rank's `local_loss()`, and yield (steps taken, loss) for each step.

    Reading a loss makes the host wait for the device. So losses are read together, every `read_every` steps
    and at the last one. They are yielded before the optimizer steps, so the weights belong to the latest
    loss.
    """
    lr = optimizer.param_groups[0]["lr"]
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    schedule = ExponentialDecay(optimizer, decay)
    unread: list[Tensor] = []
    for step in range(steps):
        optimizer.zero_grad()
        with torch.enable_grad():
            term = local_loss()
            ranks.backward(term, parameters)
        unread.append(term.detach())
        if step % read_every == 0 or step == steps - 1:
            yield from enumerate(read_losses(unread, ranks, lr), step + 1 - len(unread))
            unread = []
        optimizer.step()
        schedule.step()


def read_losses(local_losses: list[Tensor], ranks: Ranks, lr: float) -> Iterator[float]:
    """Sum each loss over the ranks, and read them all from the device at once.

    One that is not finite raises.
    """
    losses = torch.stack(local_losses)
    ranks.add_up(losses)
    return (require_finite_loss(loss, lr) for loss in losses.tolist())


@contextmanager
def losses_on_divergence(callback: Callback, run: str) -> Iterator[Callback]:
    """Wrap a callback, so that a `DivergenceError` from the block gets the losses of `run` so far."""
    losses: list[float] = []

    def report(progress: Progress) -> None:
        if progress.run == run:
            losses.append(progress.values["loss"])
        callback(progress)

    try:
        yield report
    except DivergenceError as error:
        error.losses = np.array(losses)
        raise
