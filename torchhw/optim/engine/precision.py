"""The types in which a step's numbers are stored and computed."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchhw.optim.engine.nodes import G, Node, X


def state_dtype(dtype: torch.dtype) -> torch.dtype:
    """At least float32: in half precision a sum of squares stalls or underflows."""
    return torch.promote_types(dtype, torch.float32)


def real_size(tensor: Tensor) -> int:
    """A complex element counts as two numbers, which a rule treats apart."""
    return tensor.numel() * (2 if tensor.is_complex() else 1)


class Precision(NamedTuple):
    """Names of real dtypes, such as "bfloat16"."""

    parameter: str
    gradient: str
    working: str  # of the states and of the arithmetic

    @classmethod
    def of(cls, param: Tensor, gradient: Tensor) -> "Precision":
        dtypes: Sequence[torch.dtype] = (param.dtype, gradient.dtype, state_dtype(param.dtype))
        return cls(*(str(dtype.to_real()).removeprefix("torch.") for dtype in dtypes))

    def stored(self, tensor: Node) -> str:
        return self.parameter if tensor is X else self.gradient if tensor is G else self.working
