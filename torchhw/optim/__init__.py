"""GD, Momentum, AdaGrad, RMSProp and Adam as torch optimizers, and the base class for a rule of your own."""

from torchhw.optim.base import RuleOptimizer
from torchhw.optim.optimizers import GD, OPTIMIZERS, AdaGrad, Adam, Momentum, RMSProp
from torchhw.optim.schedule import ExponentialDecay
from torchhw.optim.symbols import RuleError

__all__ = [
    "GD",
    "OPTIMIZERS",
    "AdaGrad",
    "Adam",
    "ExponentialDecay",
    "Momentum",
    "RMSProp",
    "RuleError",
    "RuleOptimizer",
]
