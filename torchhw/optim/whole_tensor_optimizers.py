"""LAMB, Adafactor and Muon. Their rules are in whole_tensor_rules.py."""

import math
from collections.abc import Iterable, Mapping
from itertools import chain, cycle
from typing import Any, ClassVar, Unpack

import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from torchhw.errors import InputError, require_choice, require_count
from torchhw.optim import whole_tensor_rules
from torchhw.optim.base import RuleOptimizer
from torchhw.optim.muon_groups import groups_of
from torchhw.optim.options import FINITE, NON_NEGATIVE, TORCHS_RANGES, Range, Shared, arguments, switches_of


class LAMB(RuleOptimizer):
    """Adam's direction, in steps whose length is `lr` times the length of the tensor itself.

        u = (m / (1 - b1^k)) / (sqrt(v / (1 - b2^k)) + eps) + weight_decay * x
        x -= lr * u * ‖x‖ / ‖u‖      (the ratio is 1 if either norm is 0)

    Args:
        params: The tensors to optimize, or groups of them with options of their own.
        lr: The step size.
        betas: (b1, b2): the shares of Adam's `m` and `v` that each step keeps.
        eps: Keeps the divisor above zero.
        weight_decay: Adds `weight_decay * x` to the direction.
        trust_ratio: Without it the ratio is 1, which is AdamW. Turn it off for a group of biases and norms:
            a tensor that starts at zero could otherwise grow only by the share `lr` in each step.
        maximize, max_grad_norm, ema, lazy, state_bits, backend, foreach, fused: See `RuleOptimizer`.

    Example:
        >>> import torch
        >>> from torchhw.optim import LAMB
        >>> x = torch.tensor([10.0, 10.0])
        >>> x.grad = torch.tensor([4.0, -0.5])
        >>> LAMB([x], lr=0.1).step()
        >>> x
        tensor([ 9.0000, 11.0000])
    """

    rule = staticmethod(whole_tensor_rules.lamb)
    state_names = ("exp_avg", "exp_avg_sq")
    ranges = TORCHS_RANGES

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        *,
        trust_ratio: bool = True,
        **shared: Unpack[Shared],
    ) -> None:
        super().__init__(**arguments(locals()))

    def _adopt_group(self, saved: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
        if "foreach" in saved or "decoupled_weight_decay" in saved:
            raise InputError(
                "the checkpoint's options are those of Adam or one of its relatives, not of LAMB"
            )
        return super()._adopt_group(saved, own)


class Adafactor(RuleOptimizer):
    """RMSProp that keeps, for a matrix, only a mean square for each row and column. Equals torch's.

        u = g / sqrt(rows * columns / mean(rows))
        x -= max(eps[1], RMS(x)) * min(lr, 1 / sqrt(k)) * u / max(1, RMS(u) / d)

    Args:
        params: The tensors to optimize, or groups of them with options of their own.
        lr: The step size, relative to the size of the weights.
        beta2_decay: Step k gives its own squared gradient the share `k ** beta2_decay`.
        eps: The least divisor, by default the precision of the arithmetic; and the least size of the weights.
        d: The largest root mean square that `u` may have.
        weight_decay: Each step also multiplies x by `1 - lr * weight_decay`.
        maximize, max_grad_norm, ema, lazy, state_bits, backend, foreach, fused: See `RuleOptimizer`.

    Example:
        >>> import torch
        >>> from torchhw.optim import Adafactor
        >>> x = torch.ones(2, 3)
        >>> x.grad = torch.ones(2, 3)
        >>> optimizer = Adafactor([x])
        >>> optimizer.step()
        >>> x[0], optimizer.state[x]["row_var"].shape
        (tensor([0.9900, 0.9900, 0.9900]), torch.Size([2, 1]))
    """

    rule = staticmethod(whole_tensor_rules.adafactor)
    initial_states = staticmethod(whole_tensor_rules.adafactor_states)
    state_names = ("row_var", "col_var", "variance")
    ranges: ClassVar = TORCHS_RANGES | {
        "beta2_decay": Range("at most 0", lambda value: value <= 0),
        "eps": NON_NEGATIVE._replace(length=2),
        "d": Range("finite and at least 1", lambda value: 1 <= value < math.inf),
    }
    torch_options = switches_of(torch.optim.Adafactor)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 1e-3),
        d: float = 1.0,
        weight_decay: float = 0.0,
        **shared: Unpack[Shared],
    ) -> None:
        super().__init__(**arguments(locals()))


class Muon(RuleOptimizer):
    """Momentum whose step, as a matrix, has all its singular values near 1. Given parameters, it is torch's.

        velocity = momentum * velocity + (1 - momentum) * g
        x = x * (1 - lr * weight_decay) - lr * scale * orthogonalised(velocity)

    That suits a network's hidden matrices only. So given a module, its embeddings, its output layers and all
    that is not a matrix go into a second group, which takes AdamW's rule. Its norms and biases do not decay.
    `explain()` shows the choice. A group of your own may set:

    - `use_muon=False` for AdamW's rule, and with it `betas`, `eps`, and `decay_vectors=False`;
    - `matrices`, for tensors of more than two dimensions: a convolution's "filters" or "transposed filters"
      are one matrix with a row for each output channel, and a "stack" has a matrix for each expert.

    Args:
        params: A module, the matrices to optimize, or groups of parameters with options of their own.
        lr: The step size.
        weight_decay: How fast x shrinks, under either rule.
        momentum: The share of the velocity that each step keeps.
        nesterov: Orthogonalise the velocity as it will be after one more such gradient.
        ns_coefficients: Those of the polynomial that each Newton-Schulz step applies to the singular values.
        eps: Keeps the matrix's norm above zero.
        ns_steps: How many Newton-Schulz steps to take.
        adjust_lr_fn: With "match_rms_adamw", `scale` is `0.2 * sqrt(max(height, width))`, so that AdamW's
            step sizes suit. With None or "original", it is `sqrt(max(1, height / width))`.
        adamw_lr: The step size of the groups with `use_muon=False`; by default `lr`.
        adamw: Patterns such as "head.*", for the names of a module's further parameters that take AdamW.
        muon: Patterns for matrices that take Muon's rule, although they would usually not.
        maximize, max_grad_norm, ema, lazy, state_bits, backend, foreach, fused: See `RuleOptimizer`.

    Example:
        >>> from torch import nn
        >>> from torchhw.optim import Muon
        >>> model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 9))
        >>> optimizer = Muon(model, lr=0.01, adjust_lr_fn="match_rms_adamw")
        >>> [group["param_names"] for group in optimizer.param_groups]
        [['1.weight'], ['0.weight', '1.bias', '3.weight', '3.bias']]
    """

    rule = staticmethod(whole_tensor_rules.muon)
    initial_states = staticmethod(whole_tensor_rules.muon_states)
    state_names = ("momentum_buffer", "exp_avg", "exp_avg_sq")
    ranges: ClassVar = TORCHS_RANGES | {"ns_coefficients": FINITE._replace(length=3)}
    _beyond_torch: ClassVar = {
        "use_muon": True,
        "matrices": None,
        "betas": (0.9, 0.999),
        "decay_vectors": True,
        "maximize": False,
    }
    _adamw_defaults: Mapping[str, Any] = {}

    def __init__(
        self,
        params: ParamsT | nn.Module,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        adamw_lr: float | Tensor | None = None,
        adamw: str | Iterable[str] = (),
        muon: str | Iterable[str] = (),
        **shared: Unpack[Shared],
    ) -> None:
        options = arguments(locals())
        del options["adamw_lr"], options["adamw"], options["muon"]
        self._adamw_defaults = {"eps": 1e-8} | ({} if adamw_lr is None else {"lr": adamw_lr})
        if isinstance(params, nn.Module):
            options["params"] = groups_of(params, adamw, muon)
        elif adamw or muon:
            raise InputError("adamw and muon sort the parameters of a module; pass the module itself")
        super().__init__(**options)
        del self.defaults["betas"]  # a scheduler that found it there would cycle it instead of the momentum
        if adamw_lr is not None and all(group["use_muon"] for group in self.param_groups):
            raise InputError("adamw_lr would go unused: pass a module, or a group with use_muon=False")

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add parameters. Unless the group has `use_muon=False`, they must hold real matrices.

        Args:
            param_group: `"params"`, and any options that differ from the optimizer's.
        """
        if isinstance(param_group, dict):
            use_muon, usual = param_group.get("use_muon", True), {"betas": self._beyond_torch["betas"]}
            if use_muon and tuple(param_group.get("betas", usual["betas"])) != usual["betas"]:
                raise InputError("betas is an option of the groups with use_muon=False")
            usual |= {} if use_muon else self._adamw_defaults
            param_group |= {name: value for name, value in usual.items() if name not in param_group}
        super().add_param_group(param_group)

    def _check_parameters(self, group: Mapping[str, Any]) -> None:
        for param in group["params"] if group["use_muon"] else ():
            if param.dim() < 2 or (param.dim() > 2 and not group["matrices"]) or param.is_complex():
                raise InputError(
                    f"Muon only supports 2D parameters of real numbers; got the shape {tuple(param.shape)};"
                    " pass the module itself, or give its group `matrices` or use_muon=False"
                )
        super()._check_parameters(group)

    @classmethod
    def check(cls, group: Mapping[str, Any]) -> None:
        """As `RuleOptimizer.check`, and torch's conditions on `ns_steps` and `adjust_lr_fn`.

        Args:
            group: A parameter group, with the defaults filled in.
        """
        super().check(group)
        require_count("ns_steps", group["ns_steps"], 0, 99)
        if group["matrices"] is not None:
            require_choice("matrices", group["matrices"], [x for x in whole_tensor_rules.CHANNELS_AT if x])
        if group["adjust_lr_fn"] not in (None, "original", "match_rms_adamw"):
            raise InputError(
                f"adjust_lr_fn must be None, original or match_rms_adamw; got {group['adjust_lr_fn']!r}"
            )

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As `RuleOptimizer.load_state_dict`.

        Args:
            state_dict: One from release 0.3 may have sorted a module's parameters otherwise. Its groups then
                replace this optimizer's, so that each weight goes on under the rule that it had.
        """
        own_groups, saved = self.param_groups, state_dict["param_groups"]
        own = {
            name: x for group in own_groups for name, x in zip(group.get("param_names", ()), group["params"])
        }
        names = [list(group.get("param_names", ())) for group in saved if "decay_vectors" not in group]
        if own and len(names) == len(saved) and sorted(own) == sorted(chain(*names)):
            self.param_groups = [
                group | {"params": [own[name] for name in each], "param_names": each}
                for group, each in zip(cycle(own_groups), names)
            ]
        try:
            super().load_state_dict(state_dict)
        except BaseException:
            self.param_groups = own_groups
            raise

    def _choice_for(self, group: Mapping[str, Any]) -> str:
        if group["use_muon"]:
            return "Muon's rule" + (f" (matrices={group['matrices']!r})" if group["matrices"] else "")
        return "AdamW's rule" + ("" if group["decay_vectors"] else " (no decay for vectors)")

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_adamw_defaults": self._adamw_defaults}
