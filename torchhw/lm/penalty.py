"""The sparse model's penalty on the summed loss: `λ sqrt(θ² + s²) + κ θ² / 2` for each weight.

At the optimum a pair's expected count is its count less the penalty's slope, so λ plays the part of
Kneser-Ney's discount. Rounding off |θ| at s lets Adam settle in a few dozen steps.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchhw.lm.sparse import SparseLM
from torchhw.optim import RuleOptimizer, rules
from torchhw.optim.rules import Updated

SMOOTHING = 0.2


class PenalisedAdam(RuleOptimizer):
    """Adam on the loss plus the penalty, in one pass. Each weight's λ and κ ride along as state."""

    @staticmethod
    def rule(x: Tensor, g: Tensor, m: Tensor, v: Tensor, discount: Tensor, precision: Tensor, *, k: int, lr: float, betas: Any, eps: float) -> Updated:
        g = g + x * (discount / torch.sqrt(x**2 + SMOOTHING**2) + precision)
        return *rules.adam(x, g, m, v, k=k, lr=lr, betas=betas, eps=eps), discount, precision


def penalties(model: SparseLM, scale: float) -> dict[str, Tensor]:
    w = model.weight.detach()
    return {"discount": torch.full_like(w, 0.4 * scale).index_fill_(0, torch.arange(model.vocab_size), 0), "precision": torch.full_like(w, 0.3 * scale).index_fill_(0, torch.arange(model.vocab_size), 0)}
