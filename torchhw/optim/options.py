"""Checking an optimizer's options. One that would not be honoured is refused, wherever it is written."""

import inspect
import math
from collections.abc import Callable, Collection, Mapping
from numbers import Real
from typing import Any, NamedTuple, TypedDict

from torch import Tensor
from torch.optim import Optimizer

from torchhw.errors import InputError
from torchhw.optim.compiler.shared_options import SHARED_DEFAULTS


class Range(NamedTuple):
    words: str
    holds: Callable[[float], bool]
    length: int | None = None  # how many numbers there must be, if that is fixed


NON_NEGATIVE = Range("finite and at least 0", lambda value: 0 <= value < math.inf)
POSITIVE = Range("finite and above 0", lambda value: 0 < value < math.inf)
FRACTION = Range("at least 0 and below 1", lambda value: 0 <= value < 1)
FINITE = Range("finite", math.isfinite)

# For a rule's own hyperparameters, by name, and for the options that every optimizer shares.
USUAL_RANGES = {
    "lr": NON_NEGATIVE,
    "weight_decay": NON_NEGATIVE,
    "eps": POSITIVE,
    "momentum": FRACTION,
    "gamma": FRACTION,
    "betas": FRACTION,
}
ADAMS_RANGES = USUAL_RANGES | {"betas": FRACTION._replace(length=2)}
# These ranges are wider, so that our classes take whatever a script gave torch's.
TORCHS_RANGES = ADAMS_RANGES | {
    "eps": NON_NEGATIVE,
    "momentum": NON_NEGATIVE,
    "momentum_decay": NON_NEGATIVE,
    "dampening": FINITE,
    **dict.fromkeys(("alpha", "lr_decay", "initial_accumulator_value"), NON_NEGATIVE),
    "rho": Range("from 0 to 1", lambda value: 0 <= value <= 1),
}
SCHEDULED = frozenset({"lr", "momentum", "betas"})  # what torch's schedulers set
SHARED_RANGES = {
    "weight_decay": NON_NEGATIVE,
    "max_grad_norm": Range("above 0", lambda value: value > 0),
    "ema": FRACTION,
}

# The options that change a rule in one optimizer or another. A group that sets another rule's option is
# refused, unless it is one of the first kind and is zero, which turns it off.
_OFF_AT_ZERO = frozenset(
    {"amsgrad", "centered", "dampening", "decoupled_weight_decay", "initial_accumulator_value"}
    | {"lr_decay", "momentum", "nesterov"}
)
_NEVER_OFF = frozenset(
    {"alpha", "beta2_decay", "betas", "eps", "etas", "gamma", "history_size", "lambd", "momentum_decay"}
    | {"ns_steps", "rho", "step_sizes", "t0"}
)
RULE_OPTIONS = _OFF_AT_ZERO | _NEVER_OFF
IMPLEMENTATIONS = ("foreach", "fused")  # they choose how torch runs a rule; here the back end does
UNSUPPORTED = {"capturable": "CUDA graphs", "differentiable": "gradients through a step"}
TORCH_OPTIONS = RULE_OPTIONS.union(UNSUPPORTED)


class Shared(TypedDict, total=False):
    """The keyword arguments that every optimizer takes. `RuleOptimizer` describes them."""

    maximize: bool
    max_grad_norm: float | None
    ema: float | None
    lazy: bool
    state_bits: int | None
    backend: str
    foreach: bool | None
    fused: bool | None


def arguments(scope: Mapping[str, Any]) -> dict[str, Any]:
    """Pass on all of a constructor's arguments, given its `locals()`.

    Each class lists its arguments in its signature, so that `help` shows them. This spares it a second list.
    """
    own = {name: value for name, value in scope.items() if name not in ("self", "__class__", "shared")}
    return own | dict(scope["shared"])


def with_shared_spelt_out(constructor: Callable[..., None]) -> inspect.Signature:
    """A constructor's signature, with each option and its default in place of `**shared`."""
    signature, defaults = inspect.signature(constructor), SHARED_DEFAULTS | {"backend": "auto"}
    own = {name: each for name, each in signature.parameters.items() if name != "shared"}
    shared = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=defaults.get(name), annotation=kind)
        for name, kind in Shared.__annotations__.items()
        if name not in own
    ]
    return signature.replace(parameters=[*own.values(), *shared])


def switches_of(theirs: type[Optimizer]) -> dict[str, Any]:
    """The options that choose how one of torch's classes runs. Its checkpoints must have exactly these."""
    taken = inspect.signature(theirs).parameters
    return {name: taken[name].default for name in (*IMPLEMENTATIONS, *UNSUPPORTED) if name in taken}


def is_scheduled(group: Mapping[str, Any]) -> bool:
    """Whether one of torch's schedulers drives the group. Some overshoot, for instance to a negative lr."""
    return "initial_lr" in group


def range_in(group: Mapping[str, Any], name: str, ranges: Mapping[str, Range]) -> Range | None:
    allowed = ranges.get(name)
    if allowed and name in SCHEDULED and is_scheduled(group):
        return allowed._replace(holds=lambda _: True)
    return allowed


def require_numbers(name: str, value: Any, allowed: Range | None, default: Any = 0) -> None:
    """A hyperparameter is a number, a tensor of one, or a tuple of those.

    If its `default` is None or text, it may be None or text too.
    """
    numbers, usual = (x if isinstance(x, (tuple, list)) else [x] for x in (value, default))
    if allowed and allowed.length not in (None, len(numbers)):
        raise InputError(f"{name} must be {allowed.length} numbers; got {value!r}")
    for number in numbers:
        if isinstance(number, (str, type(None))) and any(isinstance(x, (str, type(None))) for x in usual):
            continue
        if isinstance(number, Tensor) and number.numel() != 1:
            raise InputError(f"{name} must be one number; got a tensor of {number.numel()}")
        if not isinstance(number, (Real, Tensor)):
            raise InputError(f"{name} must be a number; got {value!r}")
        if isinstance(number, Tensor) and not number.is_cpu:
            continue  # reading it would wait for the device
        if allowed and not allowed.holds(number.item() if isinstance(number, Tensor) else float(number)):
            raise InputError(f"{name} must be {allowed.words}; got {value!r}")


def require_shared_ranges(group: Mapping[str, Any], own: Collection[str]) -> None:
    """Check the options that every optimizer has, unless the rule takes them as its own."""
    for name, allowed in SHARED_RANGES.items():
        is_off = group.get(name) is None and name != "weight_decay"
        if name not in own and not is_off:
            require_numbers(name, group[name], allowed)
    if (bits := group.get("state_bits")) not in (None, 32, 16, 8) or isinstance(bits, Tensor):
        raise InputError(f"state_bits must be 32, 16 or 8; got {bits!r}")


def foreign_options(group: Mapping[str, Any], own: Collection[str]) -> list[str]:
    """The options in a group that belong to another rule, and would change this one."""
    given = [name for name in group if name in RULE_OPTIONS and name not in own and group[name] is not None]
    return [name for name in given if name in _NEVER_OFF or group[name]]


def require_honoured(
    group: Mapping[str, Any], own: Collection[str], optimizer: str, is_new: bool = False
) -> None:
    """Refuse an option that this optimizer would ignore.

    Keys that no optimizer knows are allowed, because schedulers and users keep their own notes in a group.
    """
    if foreign := foreign_options(group, own):
        raise InputError(f"{optimizer} has no option {', '.join(foreign)}")
    for name, feature in UNSUPPORTED.items():
        # torch.compile writes `capturable` into any group that it sees. A capture itself is refused anyway.
        if group.get(name) and (is_new or name != "capturable"):
            raise InputError(f"{name}=True is for {feature}, which {optimizer} does not support")
    if "backend" in group:
        raise InputError("backend is an option of the whole optimizer, not of a group")
