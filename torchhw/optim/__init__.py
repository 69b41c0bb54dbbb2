"""The five textbook optimizers, most of torch's, and the base class for a rule of your own.

`Optimizer`, `lr_scheduler` and `swa_utils` are torch's own, so a script has only its import to change.
"""

import sys
from typing import Any

import torch.optim
from torch.optim import Optimizer as Optimizer
from torch.optim import lr_scheduler, swa_utils

from torchhw.optim.base import RuleOptimizer
from torchhw.optim.compiler.calling import RuleError
from torchhw.optim.schedule import ExponentialDecay
from torchhw.optim.spec import OPTIMIZERS
from torchhw.optim.textbook import GD, AdaGrad, Adam, Momentum, RMSProp
from torchhw.optim.torch_optimizers import SGD, Adadelta, Adagrad, Adamax, AdamW, Lion, NAdam, RAdam, RMSprop
from torchhw.optim.whole_tensor_optimizers import LAMB, Adafactor, Muon

__all__ = [
    "GD",
    "LAMB",
    "OPTIMIZERS",
    "SGD",
    "AdaGrad",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "ExponentialDecay",
    "Lion",
    "Momentum",
    "Muon",
    "NAdam",
    "RAdam",
    "RMSProp",
    "RMSprop",
    "RuleError",
    "RuleOptimizer",
]

# For `from torchhw.optim.lr_scheduler import StepLR`.
sys.modules |= {f"{__name__}.lr_scheduler": lr_scheduler, f"{__name__}.swa_utils": swa_utils}


def __getattr__(name: str) -> Any:
    advice = f"; use torch.optim.{name}" if name in torch.optim.__all__ else ""
    advice += ", or Adam with lazy=True" if name == "SparseAdam" else ""
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}{advice}")
