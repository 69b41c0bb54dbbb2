"""The 16-bit floats' conversions, against torch's on every value and beside every tie."""

import numpy as np
import pytest
import torch
from numba import njit
from torch.testing import assert_close

from torchhw.runtime.intrinsics import ACCESS


def converted(tensor, dtype):
    load, store = ACCESS[str(tensor.dtype)[6:]].load, ACCESS[str(dtype)[6:]].store

    @njit
    def copy(source, target, size):
        for i in range(size):
            store(target, i, load(source, i))

    result = torch.empty_like(tensor, dtype=dtype)
    copy(tensor.data_ptr(), result.data_ptr(), len(tensor))
    return result


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_conversions(dtype):
    every = torch.from_numpy(np.arange(2**16, dtype=np.uint16)).view(dtype)
    wide = every.float()
    assert_close(converted(every, torch.float32), wide, rtol=0, atol=0, equal_nan=True)
    ties = torch.cat([wide[:-1] / 2 + wide[1:] / 2, torch.tensor([65520.0, 1e30, 1e-30, 3.4e38])])
    samples = torch.cat([wide, ties, ties.nextafter(2 * ties), ties.nextafter(0 * ties)])
    assert_close(converted(samples, dtype), samples.to(dtype), rtol=0, atol=0, equal_nan=True)
