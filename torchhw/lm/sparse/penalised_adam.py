"""The optimizer that trains the sparse model."""

from typing import Any

import torch
from torch import Tensor

from torchhw.lm.sparse.penalty import SMOOTHING
from torchhw.optim import RuleOptimizer, rules
from torchhw.optim.rules import Updated


class PenalisedAdam(RuleOptimizer):
    """Adam on the loss plus the penalty, in one pass. Each weight's λ, κ and extra eps are state."""

    @staticmethod
    def rule(
        x: Tensor,
        g: Tensor,
        m: Tensor,
        v: Tensor,
        discount: Tensor,
        precision: Tensor,
        damping: Any,
        *,
        k: int,
        lr: float,
        betas: Any,
        eps: float,
    ) -> Updated:
        g = g + x * (discount / torch.sqrt(x**2 + SMOOTHING**2) + precision)
        x, m, v = rules.adam(x, g, m, v, k=k, lr=lr, betas=betas, eps=eps + damping)
        return x, m, v, discount, precision, damping
