"""AdamW and torch's other relatives of Adam, with torch's arguments, defaults and state names.

Their rules are in family_rules.py.
"""

from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor
from torch.optim.optimizer import ParamsT

from torchhw.errors import InputError
from torchhw.optim import family_rules
from torchhw.optim.base import RuleOptimizer
from torchhw.optim.optimizers import Adam
from torchhw.optim.options import TORCHS_RANGES, arguments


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
        maximize, max_grad_norm, ema, lazy, backend, foreach, fused: See `RuleOptimizer`.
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
        maximize, max_grad_norm, ema, lazy, backend, foreach, fused: See `RuleOptimizer`.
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

    rule = staticmethod(family_rules.nadam)
    state_names = ("exp_avg", "exp_avg_sq", "mu_product")
    number_states: ClassVar = {"mu_product": 1.0}
    ranges = TORCHS_RANGES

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
        maximize, max_grad_norm, ema, lazy, backend, foreach, fused: See `RuleOptimizer`.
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

    rule = staticmethod(family_rules.radam)
    state_names = ("exp_avg", "exp_avg_sq")
    ranges = TORCHS_RANGES

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        decoupled_weight_decay: bool = False,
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
        maximize, max_grad_norm, ema, lazy, backend, foreach, fused: See `RuleOptimizer`.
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

    rule = staticmethod(family_rules.adamax)
    state_names = ("exp_avg", "exp_inf")
    ranges = TORCHS_RANGES

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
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
