"""The shape and dtype in which a rule sees a parameter, and made-up tensors of that form for trials."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from torchhw.optim.compiler.graph import COLUMNS, ROWS, Level, Node


def state_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of a parameter's states.

    It is at least float32, because in half precision a sum of squares stops growing or underflows.
    """
    return torch.promote_types(dtype, torch.float32)


def real_size(tensor: Tensor) -> int:
    """How many numbers a tensor holds. A complex element counts as two."""
    return tensor.numel() * (2 if tensor.is_complex() else 1)


def real_shape(tensor: Tensor) -> torch.Size:
    """The shape in which a rule gets a tensor. A complex one gains a last dimension of 2."""
    return torch.Size([*tensor.shape, 2]) if tensor.is_complex() else tensor.shape


def stand_in_for(param: Tensor) -> Tensor:
    """Zeros in the shape and dtype in which a rule gets the parameter, which take no memory."""
    return torch.zeros((), dtype=state_dtype(param.dtype).to_real(), device="cpu").expand(real_shape(param))


def shape_of(node: Node, whole: Sequence[int]) -> tuple[int, ...]:
    """The shape of a state or other value, for a parameter of the shape `whole`."""
    if node.level == Level.ELEMENT:
        return tuple(whole)
    if node.axes == ROWS:
        return (*whole[:-1], 1)
    return (*whole[:-2], 1, whole[-1]) if node.axes == COLUMNS else ()


def trial_shape(ndim: int, columns: int = 27) -> tuple[int, ...]:
    """A small shape whose last dimensions all differ."""
    return (*[1] * ndim, 2, 3, columns)[3:]


def sample_values(like: Tensor, seed: int) -> Tensor:
    """Made-up numbers between -1 and 1, in the shape and dtype in which a rule would get `like`."""
    values = np.sin(np.arange(1, 1 + real_size(like)) * (12.9898 + seed)).reshape(real_shape(like))
    return torch.from_numpy(values).to(like.device, state_dtype(like.dtype).to_real())
