"""The optimizer of the sparse model: the textbook's Adam, which also adds the penalty's gradient."""

from typing import Any

import torch
from torch import Tensor

from torchhw.lm.sparse.penalty import BETAS, EPS, SMOOTHING
from torchhw.optim import RuleOptimizer, rules
from torchhw.optim.rules import Updated

# Adam's eps grows by this share of an entry's count. Without it the weights of frequent entries never stop
# swinging, and rounding errors grow until two devices disagree.
_DAMPING = 0.1


class PenalisedAdam(RuleOptimizer):
    """Each weight's count, λ and κ are states that never change."""

    @staticmethod
    def rule(
        x: Tensor,
        g: Tensor,
        m: Tensor,
        v: Tensor,
        count: Any,
        discount: Tensor,
        precision: Tensor,
        *,
        k: int,
        lr: float,
        betas: Any = BETAS,
        eps: float = EPS,
    ) -> Updated:
        g = g + x * (discount / torch.sqrt(x**2 + SMOOTHING**2) + precision)
        x, m, v = rules.adam(x, g, m, v, k=k, lr=lr, betas=betas, eps=eps + _DAMPING * count)
        return x, m, v, count, discount, precision

    def fix(self, weights: Tensor, **states: Any) -> None:
        """Set the count, the discount and the precision, from arrays."""
        self.state[weights] |= {name: torch.from_numpy(x).to(weights.device) for name, x in states.items()}
