"""The five optimizers. Their states have torch's names, so that checkpoints and tools carry over.

Each also takes `weight_decay=0.0`, `maximize=False` and `backend="auto"`: see `RuleOptimizer`.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from torchhw.errors import InputError, require_choice
from torchhw.optim import rules
from torchhw.optim.base import RuleOptimizer


class GD(RuleOptimizer):
    """Gradient descent: `x -= lr * g`. Equals `torch.optim.SGD`."""

    rule = staticmethod(rules.gd)

    @staticmethod
    def effective_lr(*states: Tensor, **settings: Any) -> Any:
        return settings["lr"]


class Momentum(RuleOptimizer):
    """`v = momentum * v + g`, then `x -= lr * v`. Equals `torch.optim.SGD(momentum=…)`."""

    rule = staticmethod(rules.momentum)
    state_names = ("momentum_buffer",)
    effective_lr = staticmethod(GD.effective_lr)

    def __init__(self, params: ParamsT, lr: float | Tensor, momentum: float = 0.9, **options: Any) -> None:
        super().__init__(params, lr, momentum=momentum, **options)


class AdaGrad(RuleOptimizer):
    """`s += g²`, then `x -= lr * g / sqrt(s + eps)`. torch's Adagrad adds `eps` outside the root."""

    rule = staticmethod(rules.adagrad)
    state_names = ("sum",)

    def __init__(self, params: ParamsT, lr: float | Tensor, eps: float = 1e-8, **options: Any) -> None:
        super().__init__(params, lr, eps=eps, **options)

    @staticmethod
    def effective_lr(*states: Tensor, **settings: Any) -> Any:
        return settings["lr"] / torch.sqrt(states[0] + settings["eps"])


class RMSProp(RuleOptimizer):
    """`s = gamma * s + (1 - gamma) * g²`, then `x -= lr * g / sqrt(s + eps)`.

    torch's RMSprop adds `eps` outside the root, and calls `gamma` `alpha`, with a default of 0.99.
    """

    rule = staticmethod(rules.rmsprop)
    state_names = ("square_avg",)
    effective_lr = staticmethod(AdaGrad.effective_lr)

    def __init__(
        self, params: ParamsT, lr: float | Tensor, gamma: float = 0.9, eps: float = 1e-8, **options: Any
    ) -> None:
        super().__init__(params, lr, gamma=gamma, eps=eps, **options)


class Adam(RuleOptimizer):
    """Moving averages `m` of g and `v` of g², each corrected for starting at zero.

    `x -= lr * (m / (1 - b1^k)) / (sqrt(v / (1 - b2^k)) + eps)`. Equals `torch.optim.Adam`.
    """

    rule = staticmethod(rules.adam)
    state_names = ("exp_avg", "exp_avg_sq")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        **options: Any,
    ) -> None:
        super().__init__(params, lr, betas=betas, eps=eps, weight_decay=weight_decay, **options)

    @classmethod
    def check(cls, group: Mapping[str, Any]) -> None:
        if not isinstance(group["betas"], (tuple, list)) or len(group["betas"]) != 2:
            raise InputError(f"betas must be two numbers; got {group['betas']!r}")
        super().check(group)

    @staticmethod
    def effective_lr(*states: Tensor, **settings: Any) -> Any:
        correction = 1 - settings["betas"][1] ** settings["k"]
        return settings["lr"] / (torch.sqrt(states[1] / correction) + settings["eps"])


OPTIMIZERS: dict[str, type[RuleOptimizer]] = {
    kind.__name__.lower(): kind for kind in (GD, Momentum, AdaGrad, RMSProp, Adam)
}
OptimizerLike = str | type[RuleOptimizer]


def optimizer_class(optimizer: OptimizerLike) -> type[RuleOptimizer]:
    """One of the five by name, in any letter case, or any subclass of `RuleOptimizer`."""
    if isinstance(optimizer, type) and issubclass(optimizer, RuleOptimizer):
        return optimizer
    name = optimizer.lower() if isinstance(optimizer, str) else optimizer
    require_choice("optimizer", name, OPTIMIZERS)
    return OPTIMIZERS[name]


def settings_of(kind: type[RuleOptimizer], lr: float, options: Mapping[str, Any]) -> dict[str, Any]:
    """An optimizer's checked hyperparameters, with its defaults filled in."""
    return kind([torch.zeros(1)], lr=lr, **options).defaults
