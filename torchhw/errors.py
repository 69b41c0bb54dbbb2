"""The errors that a user can cure, and the checks that raise them."""

import math
from collections.abc import Collection
from numbers import Integral
from typing import Any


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

    Example:
        >>> from torchhw import DivergenceError
        >>> from torchhw.regression import bgd
        >>> try:
        ...     bgd([-1, 1], [-1, 1], lr=2.0, epochs=1000, init=[0, 0])
        ... except DivergenceError as error:
        ...     print(error.losses[:4].tolist())
        [1.0, 9.0, 81.0, 729.0]
    """

    def __init__(self, *args: object, losses: Any = ()) -> None:
        super().__init__(*args)
        self.losses = losses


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
