"""Temporaries that keep their memory from one use to the next.

The allocator gives a large block back to the system when it is freed, and the next one then pays for a page
fault every 4 kB. That can take as long as a matrix product. A GPU's allocator keeps its blocks by itself.
"""

import math
import threading
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

_MOST_BYTES = 2**24  # a larger block is not worth holding between steps
_blocks = threading.local()


def scratch(name: str, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """An empty tensor, which is valid until this thread asks for the same name again."""
    size = math.prod(shape) * dtype.itemsize
    if device.type != "cpu" or not 0 < size <= _MOST_BYTES:
        return torch.empty(tuple(shape), dtype=dtype, device=device)
    if not hasattr(_blocks, name):
        setattr(_blocks, name, np.empty(_MOST_BYTES, np.uint8))  # only the pages that are used take memory
    return torch.from_numpy(getattr(_blocks, name)[:size]).view(dtype).view(tuple(shape))
