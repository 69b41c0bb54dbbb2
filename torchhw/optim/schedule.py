"""Exponential decay of the step size."""

import math
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from torchhw.errors import require_non_negative


def decayed(lr: Any, rate: float, epoch: int) -> Any:
    """The step size of an epoch, counted from 1."""
    return lr * math.exp(-rate * epoch)


class ExponentialDecay(LRScheduler):
    """Epoch t = 1, 2, … has the step size `lr * exp(-rate * t)`: the first is already decayed."""

    def __init__(self, optimizer: Optimizer, rate: float, last_epoch: int = -1) -> None:
        require_non_negative("rate", rate)
        self.rate = rate
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float | Tensor]:
        return [decayed(lr, self.rate, self.last_epoch + 1) for lr in self.base_lrs]

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        # Building this scheduler overwrote the step size, which the optimizer may have loaded already.
        for group, lr in zip(self.optimizer.param_groups, self.get_last_lr()):
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(float(lr))
            else:
                group["lr"] = lr
