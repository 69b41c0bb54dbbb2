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
    """Gives epoch t = 1, 2, … the step size `lr * exp(-rate * t)`: the first is already decayed.

    Each epoch multiplies the current step size by `exp(-rate)`, so it combines with other schedulers.

    Args:
        optimizer: Ours or torch's.
        rate: At least 0, which is a constant step size.
        last_epoch: As for torch's schedulers, when resuming without the scheduler's own checkpoint.

    Example:
        >>> import math, torch
        >>> from torchhw.optim import GD, ExponentialDecay
        >>> optimizer = GD([torch.zeros(1)], lr=1.0)
        >>> schedule = ExponentialDecay(optimizer, rate=math.log(2))
        >>> for epoch in range(3):
        ...     print(schedule.get_last_lr())
        ...     optimizer.step()
        ...     schedule.step()
        [0.5]
        [0.25]
        [0.125]
    """

    def __init__(self, optimizer: Optimizer, rate: float, last_epoch: int = -1) -> None:
        require_non_negative("rate", rate)
        self.rate = rate
        self._resumed_at = last_epoch + 1 if last_epoch >= 0 else None
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float | Tensor]:
        """Each group's step size for the epoch that begins."""
        if self.last_epoch == self._resumed_at:
            return self._get_closed_form_lr()
        return [decayed(group["lr"], self.rate, 1) for group in self.optimizer.param_groups]

    def _get_closed_form_lr(self) -> list[float | Tensor]:
        """torch asks for this where a schedule starts afresh, as at a milestone of `SequentialLR`."""
        return [decayed(lr, self.rate, self.last_epoch + 1) for lr in self.base_lrs]

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resume, whether the optimizer's own checkpoint is loaded before or after.

        Args:
            state_dict: From `state_dict`.
        """
        groups, own_lrs = self.optimizer.param_groups, self.get_last_lr()
        super().load_state_dict(state_dict)
        # Building this scheduler decayed a step size that may have been loaded already. But one that has
        # changed since came from the optimizer's checkpoint or from another scheduler, and is right.
        for group, own, saved in zip(groups, own_lrs, self.get_last_lr()):
            if group["lr"] != own:
                continue
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(float(saved))
            else:
                group["lr"] = saved
