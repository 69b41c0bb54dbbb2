"""The five textbook optimizers, the rest of torch's family, and the base class for a rule of your own."""

from torchhw.optim.adam_family import Adamax, AdamW, NAdam, RAdam
from torchhw.optim.base import RuleOptimizer
from torchhw.optim.choice import OPTIMIZERS
from torchhw.optim.family import SGD, Adadelta, Lion
from torchhw.optim.optimizers import GD, AdaGrad, Adam, Momentum, RMSProp
from torchhw.optim.schedule import ExponentialDecay
from torchhw.optim.symbols import RuleError

__all__ = [
    "GD",
    "OPTIMIZERS",
    "SGD",
    "AdaGrad",
    "Adadelta",
    "Adam",
    "AdamW",
    "Adamax",
    "ExponentialDecay",
    "Lion",
    "Momentum",
    "NAdam",
    "RAdam",
    "RMSProp",
    "RuleError",
    "RuleOptimizer",
]
