"""The five textbook optimizers. Their rules are in rules.py.

Their states have torch's names, so that checkpoints and tools carry over.
"""

from collections.abc import Mapping
from typing import Any, ClassVar, Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from torchhw.errors import InputError
from torchhw.optim import rules, torch_rules
from torchhw.optim.base import RuleOptimizer
from torchhw.optim.options import ADAMS_RANGES, Shared, arguments, switches_of


class GD(RuleOptimizer):
    """Gradient descent: `x -= lr * g`. Equals `torch.optim.SGD`.

    Args:
        params: The tensors to optimize, or groups of them with options of their own.
        lr: The step size.
        weight_decay: Adds `weight_decay * x` to the gradient.
        maximize, max_grad_norm, ema, lazy, state_bits, backend, foreach, fused: See `RuleOptimizer`.

    Example:
        >>> import torch
        >>> from torchhw.optim import GD
        >>> x = torch.ones(2)
        >>> x.grad = torch.tensor([4.0, 0.5])
        >>> optimizer = GD([x], lr=0.1)
        >>> optimizer.step()
        >>> x
        tensor([0.6000, 0.9500])
    """

    rule = staticmethod(rules.gd)
    torch_options: ClassVar = {
        "momentum": 0,
        "dampening": 0,
        "nesterov": False,
        **switches_of(torch.optim.SGD),
    }

    def __init__(
        self, params: ParamsT, lr: float | Tensor, *, weight_decay: float = 0.0, **shared: Unpack[Shared]
    ) -> None:
        super().__init__(**arguments(locals()))


class Momentum(RuleOptimizer):
    """Descent along a velocity, which adds up past gradients. Equals `torch.optim.SGD(momentum=…)`.

        v = momentum * v + g
        x -= lr * v

    Args:
        params: The tensors to optimize, or groups of them with options of their own.
        lr: The step size.
        momentum: The share of the velocity that each step keeps, in [0, 1).
        weight_decay: Adds `weight_decay * x` to the gradient.
        maximize, max_grad_norm, ema, lazy, state_bits, backend, foreach, fused: See `RuleOptimizer`.

    Example:
        >>> import torch
        >>> from torchhw.optim import Momentum
        >>> x = torch.ones(2)
        >>> x.grad = torch.tensor([4.0, 0.5])
        >>> optimizer = Momentum([x], lr=0.05, momentum=0.5)
        >>> for _ in range(2):
        ...     optimizer.step()
        >>> x
        tensor([0.5000, 0.9375])
    """

    rule = staticmethod(rules.momentum)
    state_names = ("momentum_buffer",)
    torch_options: ClassVar = {"dampening": 0, "nesterov": False, **switches_of(torch.optim.SGD)}

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor,
        momentum: float = 0.9,
        *,
        weight_decay: float = 0.0,
        **shared: Unpack[Shared],
    ) -> None:
        super().__init__(**arguments(locals()))


class AdaGrad(RuleOptimizer):
    """A step size for each element, which falls as its squared gradients add up.

        s += g²
        x -= lr * g / sqrt(s + eps)

    torch's Adagrad adds `eps` outside the root.

    Args:
        params: The tensors to optimize, or groups of them with options of their own.
        lr: The step size.
        eps: Keeps the divisor above zero.
        weight_decay: Adds `weight_decay * x` to the gradient.
        maximize, max_grad_norm, ema, lazy, state_bits, backend, foreach, fused: See `RuleOptimizer`.

    Example:
        >>> import torch
        >>> from torchhw.optim import AdaGrad
        >>> x = torch.ones(2)
        >>> x.grad = torch.tensor([4.0, 0.5])
        >>> optimizer = AdaGrad([x], lr=0.1)
        >>> for _ in range(2):
        ...     optimizer.step()
        >>> x
        tensor([0.8293, 0.8293])
    """

    rule = staticmethod(rules.adagrad)
    state_names = ("sum",)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor,
        eps: float = 1e-8,
        *,
        weight_decay: float = 0.0,
        **shared: Unpack[Shared],
    ) -> None:
        super().__init__(**arguments(locals()))

    def _adopt_group(self, saved: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
        if "lr_decay" in saved:
            raise InputError("the checkpoint is torch's Adagrad's, whose eps stands outside the root")
        return super()._adopt_group(saved, own)


class RMSProp(RuleOptimizer):
    """AdaGrad with a moving average in place of the sum, so that step sizes can rise again.

        s = gamma * s + (1 - gamma) * g²
        x -= lr * g / sqrt(s + eps)

    torch's RMSprop adds `eps` outside the root, and calls `gamma` `alpha`, with a default of 0.99.

    Args:
        params: The tensors to optimize, or groups of them with options of their own.
        lr: The step size.
        gamma: The share of `s` that each step keeps, in [0, 1).
        eps: Keeps the divisor above zero.
        weight_decay: Adds `weight_decay * x` to the gradient.
        maximize, max_grad_norm, ema, lazy, state_bits, backend, foreach, fused: See `RuleOptimizer`.

    Example:
        >>> import torch
        >>> from torchhw.optim import RMSProp
        >>> x = torch.ones(2)
        >>> x.grad = torch.tensor([4.0, 0.5])
        >>> optimizer = RMSProp([x], lr=0.1, gamma=0.75)
        >>> optimizer.step()
        >>> x
        tensor([0.8000, 0.8000])
    """

    rule = staticmethod(rules.rmsprop)
    state_names = ("square_avg",)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor,
        gamma: float = 0.9,
        eps: float = 1e-8,
        *,
        weight_decay: float = 0.0,
        **shared: Unpack[Shared],
    ) -> None:
        super().__init__(**arguments(locals()))


class Adam(RuleOptimizer):
    """Moving averages of g and g², each corrected for starting at zero. Equals `torch.optim.Adam`.

        m = b1 * m + (1 - b1) * g
        v = b2 * v + (1 - b2) * g²
        x -= lr * (m / (1 - b1^k)) / (sqrt(v / (1 - b2^k)) + eps)

    Args:
        params: The tensors to optimize, or groups of them with options of their own.
        lr: The step size.
        betas: (b1, b2): the shares of `m` and of `v` that each step keeps.
        eps: Keeps the divisor above zero.
        weight_decay: Adds `weight_decay * x` to the gradient.
        amsgrad: Divide by the largest `v` so far.
        decoupled_weight_decay: Multiply x by `1 - lr * weight_decay` instead, as AdamW does.
        maximize, max_grad_norm, ema, lazy, state_bits, backend, foreach, fused: See `RuleOptimizer`.
        capturable, differentiable: torch's options; only False is accepted.

    Example:
        >>> import torch
        >>> from torchhw.optim import Adam
        >>> x = torch.ones(2)
        >>> x.grad = torch.tensor([4.0, 0.5])
        >>> optimizer = Adam([x], lr=0.1)
        >>> optimizer.step()
        >>> x
        tensor([0.9000, 0.9000])
    """

    rule = staticmethod(torch_rules.adam)  # the textbook's rule, with torch's amsgrad and decoupled decay
    state_names = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
    ranges = ADAMS_RANGES
    torch_options = switches_of(torch.optim.Adam)
    initial_states = staticmethod(torch_rules.adam_states)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        decoupled_weight_decay: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        **shared: Unpack[Shared],
    ) -> None:
        super().__init__(**arguments(locals()))

    def _adopt_group(self, saved: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
        group = super()._adopt_group(saved, own)
        # Adam's checkpoints all have `amsgrad`, except our earliest, and those lack the other two options as
        # well.
        if "amsgrad" not in saved and ("foreach" in saved or "decoupled_weight_decay" in saved):
            raise InputError("the checkpoint has no amsgrad, so it is RAdam's or Adamax's, not Adam's")
        return group
