"""exp and log for kernels. numba calls the C library for each number, whereas LLVM vectorises these."""

import math

import numpy as np

from torchhw.runtime.jit import summing_helper

_LOG_2, _LARGEST_EXPONENT = math.log(2), 88.0  # beyond that, a float32 overflows or loses digits
_ROOT_OF_HALF = int(np.float64(math.sqrt(0.5)).view(np.int64))


@summing_helper
def exp32(x: np.float32) -> float:
    """exp(x) to 8 digits, as 2ᵏ exp(r) with a small r and Taylor's series. It stops growing at x = 88."""
    bounded = min(max(np.float64(x), -_LARGEST_EXPONENT), _LARGEST_EXPONENT)
    k = np.rint(bounded * (1 / _LOG_2))
    r = bounded - k * _LOG_2
    series = 1 + r * (
        1 + r * (1 / 2 + r * (1 / 6 + r * (1 / 24 + r * (1 / 120 + r * (1 / 720 + r * (1 / 5040))))))
    )
    return series * np.int64((np.int64(np.int32(k)) + 1023) << 52).view(np.float64)  # type: ignore[no-any-return]


@summing_helper
def log64(x: float) -> float:
    """log(x) to 9 digits, as k log 2 + log(m) with m near 1. It is NaN unless x is positive and finite."""
    bits = np.float64(x).view(np.int64)
    k = (bits - _ROOT_OF_HALF) >> 52
    m = np.int64(bits - (k << 52)).view(np.float64)
    s = (m - 1) / (m + 1)
    square = s * s
    series = 2 * s * (1 + square * (1 / 3 + square * (1 / 5 + square * (1 / 7 + square * (1 / 9)))))
    return np.int32(k) * _LOG_2 + series if 0 < x < np.inf else np.nan
