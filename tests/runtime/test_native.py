from typing import NamedTuple

import numpy as np
import pytest

from torchhw.runtime.jit import helper
from torchhw.runtime.native import Native


class Inner(NamedTuple):
    scale: int
    values: np.ndarray


class Outer(NamedTuple):
    inner: Inner
    out: np.ndarray


@helper
def weigh(outer, data):
    for place in range(len(data)):
        outer.out[place] = outer.inner.scale * outer.inner.values[place] * data[place]
    return outer.out[0] + len(outer.inner.values)


@helper
def raises(values):
    if values[0]:
        raise ValueError("no")
    return 0


@pytest.fixture(autouse=True)
def _own_cache(monkeypatch, tmp_path):
    """The cache's key covers the package's source, and not this file's."""
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))


@pytest.mark.parametrize("dtype", [np.float32, np.uint16])
def test_arguments_arrive_with_their_types(dtype):
    out = np.zeros(2)
    bound = Native(__name__, "weigh").bind(Outer(Inner(-2, np.array([3, 5, 7], dtype)), out))
    assert bound(b"\x01\xff", 2) == -6 + 3
    assert out.tolist() == [-6, -2550]


def test_a_kernel_that_would_need_numba_at_run_time_is_caught():
    with pytest.raises(AssertionError, match="raises or allocates"):
        Native(__name__, "raises")(np.zeros(1))
