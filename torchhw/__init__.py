"""Textbook optimizers and linear models for PyTorch."""

from torchhw.errors import DivergenceError, FallbackWarning, InputError
from torchhw.runtime import threads  # noqa: F401  # now, so that it can tell a forked child from this process

__all__ = ["DivergenceError", "FallbackWarning", "InputError"]
__version__ = "0.4.0"
