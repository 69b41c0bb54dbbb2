"""Textbook optimizers and linear models for PyTorch."""

from torchhw.errors import DivergenceError, InputError

__all__ = ["DivergenceError", "InputError"]
__version__ = "0.1.0"
