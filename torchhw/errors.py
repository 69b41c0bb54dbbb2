"""The errors that a user can cure, and the checks that raise them."""

import math
import shlex
import warnings
from collections.abc import Collection
from functools import cache
from numbers import Integral
from typing import Any

_MOST_ADVISED = 100  # a message suggests an option for at most this many values


class Caller:
    """The command line sets this while it runs. It holds for every thread."""

    is_command = False


class InputError(ValueError):
    """Bad data or a bad setting. The message names the cause, and the command line prints it as one line.

    Example:
        >>> from torchhw import InputError
        >>> from torchhw.landscape import trace
        >>> try:
        ...     trace("x^2", steps=-1)
        ... except InputError as error:
        ...     print(error)
        steps must be a whole number from 0 to 1,000,000; got -1
    """


class DivergenceError(InputError):
    """Training blew up. The message names the step size, which was probably too large.

    Attributes:
        losses: An array of the loss at the start, and then after each epoch or step. It ends before the first
            that was not finite.
        history: For `bgd` and `mbgd` with `history=True`, the `History` of those epochs. Otherwise None.

    Example:
        >>> from torchhw import DivergenceError
        >>> from torchhw.regression import bgd
        >>> try:
        ...     bgd([-1, 1], [-1, 1], lr=2.0, epochs=1000, init=[0, 0])
        ... except DivergenceError as error:
        ...     print(error.losses[:4].tolist())
        [1.0, 9.0, 81.0, 729.0]
    """

    history: Any = None

    def __init__(self, *args: object, losses: Any = ()) -> None:
        super().__init__(*args)
        self.losses = losses


class FallbackWarning(UserWarning):
    """A step runs in a slower way than usual, and gives the same result. The message says why.

    Example:
        >>> import warnings
        >>> from torchhw import FallbackWarning
        >>> with warnings.catch_warnings():
        ...     warnings.simplefilter("error", FallbackWarning)  # insist on the fast path
    """


@cache
def warn_of_fallback(message: str) -> None:
    """Give each message once in a process."""
    warnings.warn(message, FallbackWarning, stacklevel=3)


def option(name: str, value: object = None) -> str:
    """An option as the caller would write it: `missing=['-9']` in Python, and `--missing -9` in a command."""
    if isinstance(value, list):
        value = list(dict.fromkeys(value))[:_MOST_ADVISED]
    if not Caller.is_command:
        return f"{name}=" if value is None else f"{name}={value!r}"
    flag = ("--no-" if value is False else "--") + name.replace("_", "-")
    if isinstance(value, dict):
        value = [f"{key}={each}" for key, each in value.items()]
    elif isinstance(value, tuple):  # a range
        value = "-".join(str(each or "") for each in value)
    if value is None or isinstance(value, bool):
        return flag
    return " ".join(f"{flag} {shlex.quote(str(x))}" for x in (value if isinstance(value, list) else [value]))


def describe(error: BaseException) -> str:
    """Its type and the first line of its message. A compiler's errors can fill pages."""
    first_line, _, _ = str(error).strip().partition("\n")
    return f"{type(error).__name__}: {first_line}"


def require_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}; got {value!r}")


def require_count(name: str, value: object, least: int = 1, most: float = math.inf) -> None:
    if not isinstance(value, Integral) or not least <= int(value) <= most:
        span = f"of at least {least:,}" if most == math.inf else f"from {least:,} to {most:,}"
        raise InputError(f"{name} must be a whole number {span}; got {value!r}")


def require_non_negative(name: str, value: float) -> None:
    if not 0 <= value < math.inf:
        raise InputError(f"{name} must be finite and at least 0; got {value!r}")


def require_finite_loss(loss: float, lr: float, earlier: Any = ()) -> float:
    if not math.isfinite(loss):
        raise DivergenceError(
            f"training diverged: the loss is {loss} with the step size lr={lr:g}; lower it", losses=earlier
        )
    return loss
