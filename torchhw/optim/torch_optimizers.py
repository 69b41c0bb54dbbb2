"""The optimizers that have torch's names, arguments, defaults and state names, and Lion.

Their rules are in torch_rules.py. Where torch takes one of the shared options by position, a constructor
lists it too, and mypy is told to allow that.
"""

from collections.abc import Mapping
from typing import Any, ClassVar, Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from torchhw.errors import InputError
from torchhw.optim import torch_rules
from torchhw.optim.base import RuleOptimizer
from torchhw.optim.options import TORCHS_RANGES, Shared, arguments, is_scheduled, switches_of
from torchhw.optim.textbook import Adam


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
        maximize, max_grad_norm, ema, lazy, state_bits, backend, foreach, fused: See `RuleOptimizer`.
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

    rule = staticmethod(torch_rules.sgd)
    state_names = ("momentum_buffer",)
    ranges = TORCHS_RANGES
    torch_options = switches_of(torch.optim.SGD)
    _checkpoints_count_steps = False
    initial_states = staticmethod(torch_rules.sgd_states)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        *,
        capturable: bool = False,
        differentiable: bool = False,
        **shared: Unpack[Shared],
    ) -> None:
        super().__init__(**arguments(locals()))

    @classmethod
    def check(cls, group: Mapping[str, Any]) -> None:
        """As `RuleOptimizer.check`, and torch's condition on `nesterov`.

        Args:
            group: A parameter group, with the defaults filled in.
        """
        super().check(group)
        has_momentum = is_scheduled(group) or group["momentum"]  # a scheduler may take it down to 0
        if group["nesterov"] and (not has_momentum or group["dampening"]):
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
        maximize, max_grad_norm, ema, lazy, state_bits, backend, foreach, fused: See `RuleOptimizer`.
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

    rule = staticmethod(torch_rules.adadelta)
    state_names = ("square_avg", "acc_delta")
    ranges = TORCHS_RANGES
    torch_options = switches_of(torch.optim.Adadelta)
    _always_counts_steps = True  # torch's does, and cannot resume without the count

    def __init__(  # type: ignore[misc]
        self,
        params: ParamsT,
        lr: float | Tensor = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        foreach: bool | None = None,
        *,
        capturable: bool = False,
        differentiable: bool = False,
        **shared: Unpack[Shared],
    ) -> None:
        super().__init__(**arguments(locals()))


class Adagrad(RuleOptimizer):
    """torch's form of AdaGrad, with `eps` outside the root. Equals `torch.optim.Adagrad`.

        s += g²
        x -= lr / (1 + (k - 1) * lr_decay) * g / (sqrt(s) + eps)

    `AdaGrad`, with a capital G, is the textbook's.

    Args:
        params: The tensors to optimize, or groups of them with options of their own.
        lr: The step size.
        lr_decay: How fast the step size falls with the count of steps.
        weight_decay: Adds `weight_decay * x` to the gradient.
        initial_accumulator_value: Where `s` starts.
        eps: Keeps the divisor above zero.
        maximize, max_grad_norm, ema, lazy, state_bits, backend, foreach, fused: See `RuleOptimizer`.
        differentiable: torch's option; only False is accepted.

    Example:
        >>> import torch
        >>> from torchhw.optim import Adagrad
        >>> x = torch.ones(2)
        >>> x.grad = torch.tensor([4.0, 0.5])
        >>> Adagrad([x], lr=0.1, initial_accumulator_value=9).step()
        >>> x
        tensor([0.9200, 0.9836])
    """

    rule = staticmethod(torch_rules.adagrad)
    initial_states = staticmethod(torch_rules.adagrad_states)
    state_names = ("sum",)
    ranges = TORCHS_RANGES
    torch_options = switches_of(torch.optim.Adagrad)

    def __init__(  # type: ignore[misc]
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0.0,
        weight_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        differentiable: bool = False,
        **shared: Unpack[Shared],
    ) -> None:
        super().__init__(**arguments(locals()))

    def _adopt_group(self, saved: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
        if "lr_decay" not in saved:
            raise InputError("the checkpoint is not Adagrad's: it has no lr_decay")
        return super()._adopt_group(saved, own)


class RMSprop(RuleOptimizer):
    """torch's form of RMSProp, with `eps` outside the root. Equals `torch.optim.RMSprop`.

        s = alpha * s + (1 - alpha) * g²
        x -= lr * g / (sqrt(s) + eps)

    `RMSProp`, with a capital P, is the textbook's.

    Args:
        params: The tensors to optimize, or groups of them with options of their own.
        lr: The step size.
        alpha: The share of `s` that each step keeps.
        eps: Keeps the divisor above zero.
        weight_decay: Adds `weight_decay * x` to the gradient.
        momentum: Step along a velocity that adds up `g / (sqrt(s) + eps)`, and keeps this share of itself.
        centered: Take the square of the gradient's moving average from `s`, which leaves its variance.
            It needs `state_bits=32`.
        maximize, max_grad_norm, ema, lazy, state_bits, backend, foreach, fused: See `RuleOptimizer`.
        capturable, differentiable: torch's options; only False is accepted.

    Example:
        >>> import torch
        >>> from torchhw.optim import RMSprop
        >>> x = torch.ones(2)
        >>> x.grad = torch.tensor([4.0, 0.5])
        >>> RMSprop([x]).step()
        >>> x
        tensor([0.9000, 0.9000])
    """

    rule = staticmethod(torch_rules.rmsprop)
    initial_states = staticmethod(torch_rules.rmsprop_states)
    state_names = ("square_avg", "grad_avg", "momentum_buffer")
    ranges = TORCHS_RANGES
    torch_options = switches_of(torch.optim.RMSprop)
    _always_counts_steps = True  # torch's does, and cannot resume without the count

    def __init__(  # type: ignore[misc]
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum: float = 0.0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        **shared: Unpack[Shared],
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
        maximize, max_grad_norm, ema, lazy, state_bits, backend, foreach, fused: See `RuleOptimizer`.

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

    rule = staticmethod(torch_rules.lion)
    state_names = ("exp_avg",)
    ranges = TORCHS_RANGES

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.0,
        **shared: Unpack[Shared],
    ) -> None:
        super().__init__(**arguments(locals()))


class AdamW(Adam):
    """Adam whose weight decay bypasses the moving averages. Equals `torch.optim.AdamW`.

    Each step first does `x *= 1 - lr * weight_decay`.

    Args:
        params: The tensors to optimize, or groups of them with options of their own.
        lr: The step size.
        betas: (b1, b2): the shares of `m` and of `v` that each step keeps.
        eps: Keeps the divisor above zero.
        weight_decay: How fast x shrinks.
        amsgrad: Divide by the largest `v` so far.
        decoupled_weight_decay: Without it, this is Adam.
        maximize, max_grad_norm, ema, lazy, state_bits, backend, foreach, fused: See `RuleOptimizer`.
        capturable, differentiable: torch's options; only False is accepted.

    Example:
        >>> import torch
        >>> from torchhw.optim import AdamW
        >>> x = torch.ones(2)
        >>> x.grad = torch.tensor([4.0, 0.5])
        >>> optimizer = AdamW([x], lr=0.1, weight_decay=0.5)
        >>> optimizer.step()
        >>> x
        tensor([0.8500, 0.8500])
    """

    ranges = TORCHS_RANGES

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        *,
        decoupled_weight_decay: bool = True,
        capturable: bool = False,
        differentiable: bool = False,
        **shared: Unpack[Shared],
    ) -> None:
        super().__init__(**arguments(locals()))

    def _adopt_group(self, saved: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
        group = super()._adopt_group(saved, own)
        # Before torch 2.6, its AdamW did not record this option.
        was_decoupled = saved.get("decoupled_weight_decay", "amsgrad" in saved)
        if group["weight_decay"] and own["decoupled_weight_decay"] and not was_decoupled:
            raise InputError("the checkpoint is Adam's: it has no decoupled_weight_decay")
        return (
            group
            if group["weight_decay"]
            else group | {"decoupled_weight_decay": own["decoupled_weight_decay"]}
        )


class NAdam(RuleOptimizer):
    """Adam with Nesterov's momentum, on a schedule. Equals `torch.optim.NAdam`.

    Let `mu(t) = b1 * (1 - 0.96^(t * momentum_decay) / 2)`, and `P(t)` be the product of `mu(1)` to `mu(t)`.
    Adam's corrected mean becomes

        mu(k + 1) * m / (1 - P(k + 1)) + (1 - mu(k)) * g / (1 - P(k))

    Args:
        params: The tensors to optimize, or groups of them with options of their own.
        lr: The step size.
        betas: (b1, b2): the shares of `m` and of `v` that each step keeps.
        eps: Keeps the divisor above zero.
        weight_decay: Adds `weight_decay * x` to the gradient.
        momentum_decay: How fast `mu` rises from `b1 / 2` to `b1`.
        decoupled_weight_decay: Multiply x by `1 - lr * weight_decay` instead, as AdamW does.
        maximize, max_grad_norm, ema, lazy, state_bits, backend, foreach, fused: See `RuleOptimizer`.
        capturable, differentiable: torch's options; only False is accepted.

    Example:
        >>> import torch
        >>> from torchhw.optim import NAdam
        >>> x = torch.ones(2)
        >>> x.grad = torch.tensor([4.0, 0.5])
        >>> optimizer = NAdam([x], lr=0.1)
        >>> optimizer.step()
        >>> x
        tensor([0.8944, 0.8944])
    """

    rule = staticmethod(torch_rules.nadam)
    state_names = ("exp_avg", "exp_avg_sq", "mu_product")
    number_states: ClassVar = {"mu_product": 1.0}
    ranges = TORCHS_RANGES
    torch_options = switches_of(torch.optim.NAdam)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum_decay: float = 4e-3,
        decoupled_weight_decay: bool = False,
        *,
        capturable: bool = False,
        differentiable: bool = False,
        **shared: Unpack[Shared],
    ) -> None:
        super().__init__(**arguments(locals()))


class RAdam(RuleOptimizer):
    """Adam with a warm-up of its own. Equals `torch.optim.RAdam`.

    While `v` stands for five gradients or fewer, `x -= lr * m / (1 - b1^k)`. Later steps are Adam's, times a
    factor that rises to 1 as `v` becomes reliable.

    Args:
        params: The tensors to optimize, or groups of them with options of their own.
        lr: The step size.
        betas: (b1, b2): the shares of `m` and of `v` that each step keeps.
        eps: Keeps the divisor above zero.
        weight_decay: Adds `weight_decay * x` to the gradient.
        decoupled_weight_decay: Multiply x by `1 - lr * weight_decay` instead, as AdamW does.
        maximize, max_grad_norm, ema, lazy, state_bits, backend, foreach, fused: See `RuleOptimizer`.
        capturable, differentiable: torch's options; only False is accepted.

    Example:
        >>> import torch
        >>> from torchhw.optim import RAdam
        >>> x = torch.ones(2)
        >>> x.grad = torch.tensor([4.0, 0.5])
        >>> optimizer = RAdam([x], lr=0.1)
        >>> optimizer.step()
        >>> x
        tensor([0.6000, 0.9500])
    """

    rule = staticmethod(torch_rules.radam)
    state_names = ("exp_avg", "exp_avg_sq")
    ranges = TORCHS_RANGES
    torch_options = switches_of(torch.optim.RAdam)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        decoupled_weight_decay: bool = False,
        *,
        capturable: bool = False,
        differentiable: bool = False,
        **shared: Unpack[Shared],
    ) -> None:
        super().__init__(**arguments(locals()))

    def _adopt_group(self, saved: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
        # torch's RAdam had decoupled_weight_decay before it had maximize.
        if "amsgrad" in saved or ("maximize" in saved and "decoupled_weight_decay" not in saved):
            raise InputError("the checkpoint's options are those of Adam or Adamax, not of RAdam")
        return super()._adopt_group(saved, own)


class Adamax(RuleOptimizer):
    """Adam with a fading maximum of the gradient's size as its divisor. Equals `torch.optim.Adamax`.

        m = b1 * m + (1 - b1) * g
        u = max(b2 * u, |g| + eps)
        x -= lr * (m / (1 - b1^k)) / u

    Args:
        params: The tensors to optimize, or groups of them with options of their own.
        lr: The step size.
        betas: (b1, b2): the shares of `m` and of `u` that each step keeps.
        eps: Keeps the divisor above zero.
        weight_decay: Adds `weight_decay * x` to the gradient.
        maximize, max_grad_norm, ema, lazy, state_bits, backend, foreach, fused: See `RuleOptimizer`.
        capturable, differentiable: torch's options; only False is accepted.

    Example:
        >>> import torch
        >>> from torchhw.optim import Adamax
        >>> x = torch.ones(2)
        >>> x.grad = torch.tensor([4.0, 0.5])
        >>> optimizer = Adamax([x], lr=0.1)
        >>> optimizer.step()
        >>> x
        tensor([0.9000, 0.9000])
    """

    rule = staticmethod(torch_rules.adamax)
    state_names = ("exp_avg", "exp_inf")
    ranges = TORCHS_RANGES
    torch_options = switches_of(torch.optim.Adamax)

    def __init__(  # type: ignore[misc]
        self,
        params: ParamsT,
        lr: float | Tensor = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        foreach: bool | None = None,
        *,
        capturable: bool = False,
        differentiable: bool = False,
        **shared: Unpack[Shared],
    ) -> None:
        super().__init__(**arguments(locals()))
