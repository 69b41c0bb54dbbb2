"""SGD and Adadelta, with torch's arguments, defaults and state names, and Lion.

Their rules are in family_rules.py.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from torchhw.errors import InputError
from torchhw.optim import family_rules
from torchhw.optim.base import RuleOptimizer
from torchhw.optim.options import TORCHS_RANGES, arguments


class SGD(RuleOptimizer):
    """GD and Momentum in one, with torch's further options. Equals `torch.optim.SGD`.

        v = momentum * v + (1 - dampening) * g     (v = g in the first step)
        x -= lr * v                                (with nesterov, lr * (g + momentum * v))

    Args:
        params: The tensors to optimize, or groups of them with options of their own.
        lr: The step size.
        momentum: The share of the velocity that each step keeps. At 0 there is no velocity.
        dampening: The share of the gradient that the velocity leaves out.
        weight_decay: Adds `weight_decay * x` to the gradient.
        nesterov: Step along the velocity as it will be after one more such gradient.
        maximize, max_grad_norm, ema, lazy, backend, foreach, fused: See `RuleOptimizer`.
        capturable, differentiable: torch's options; only False is accepted.

    Example:
        >>> import torch
        >>> from torchhw.optim import SGD
        >>> x = torch.ones(2)
        >>> x.grad = torch.tensor([4.0, 0.5])
        >>> optimizer = SGD([x], lr=0.1, momentum=0.5, nesterov=True)
        >>> optimizer.step()
        >>> x
        tensor([0.4000, 0.9250])
    """

    rule = staticmethod(family_rules.sgd)
    state_names = ("momentum_buffer",)
    ranges = TORCHS_RANGES
    _checkpoints_count_steps = False

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        max_grad_norm: float | None = None,
        ema: float | None = None,
        lazy: bool = False,
        backend: str = "auto",
        foreach: bool | None = None,
        fused: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        super().__init__(**arguments(locals()))

    @classmethod
    def check(cls, group: Mapping[str, Any]) -> None:
        """As `RuleOptimizer.check`, and torch's condition on `nesterov`.

        Args:
            group: A parameter group, with the defaults filled in.
        """
        super().check(group)
        if group["nesterov"] and (not group["momentum"] or group["dampening"]):
            raise InputError("nesterov needs a momentum above 0, and no dampening")


class Adadelta(RuleOptimizer):
    """RMSProp whose step size is the size of its own past steps. Equals `torch.optim.Adadelta`.

        s = rho * s + (1 - rho) * g²
        delta = sqrt(u + eps) / sqrt(s + eps) * g
        u = rho * u + (1 - rho) * delta²
        x -= lr * delta

    Args:
        params: The tensors to optimize, or groups of them with options of their own.
        lr: The step size.
        rho: The share of `s` and of `u` that each step keeps.
        eps: Keeps the divisor above zero, and sets the size of the first steps.
        weight_decay: Adds `weight_decay * x` to the gradient.
        maximize, max_grad_norm, ema, lazy, backend, foreach, fused: See `RuleOptimizer`.
        capturable, differentiable: torch's options; only False is accepted.

    Example:
        >>> import torch
        >>> from torchhw.optim import Adadelta
        >>> x = torch.ones(2)
        >>> x.grad = torch.tensor([4.0, 0.5])
        >>> optimizer = Adadelta([x], rho=0.75)
        >>> optimizer.step()
        >>> x
        tensor([0.9980, 0.9980])
    """

    rule = staticmethod(family_rules.adadelta)
    state_names = ("square_avg", "acc_delta")
    ranges = TORCHS_RANGES
    _always_counts_steps = True  # torch's does, and cannot resume without the count

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        max_grad_norm: float | None = None,
        ema: float | None = None,
        lazy: bool = False,
        backend: str = "auto",
        fused: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        super().__init__(**arguments(locals()))


class Lion(RuleOptimizer):
    """Steps of one size, in the direction of a blend of the gradient and its moving average.

        x = x * (1 - lr * weight_decay) - lr * sign(b1 * m + (1 - b1) * g)
        m = b2 * m + (1 - b2) * g

    Args:
        params: The tensors to optimize, or groups of them with options of their own.
        lr: The step size.
        betas: (b1, b2): the shares of `m` in the blend and in the next `m`.
        weight_decay: How fast x shrinks.
        maximize, max_grad_norm, ema, lazy, backend, foreach, fused: See `RuleOptimizer`.

    Example:
        >>> import torch
        >>> from torchhw.optim import Lion
        >>> x = torch.ones(2)
        >>> x.grad = torch.tensor([4.0, 0.5])
        >>> optimizer = Lion([x], lr=0.1)
        >>> optimizer.step()
        >>> x
        tensor([0.9000, 0.9000])
    """

    rule = staticmethod(family_rules.lion)
    state_names = ("exp_avg",)
    ranges = TORCHS_RANGES

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.0,
        *,
        maximize: bool = False,
        max_grad_norm: float | None = None,
        ema: float | None = None,
        lazy: bool = False,
        backend: str = "auto",
        foreach: bool | None = None,
        fused: bool | None = None,
    ) -> None:
        super().__init__(**arguments(locals()))
