"""Compiling functions with numba, through the kernel cache.

The cache tells functions apart by name. Where one function is compiled in several versions, such as once for
each rule, `key` says which version this is.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba import types

from torchhw.runtime.kernel_cache import KernelFiles
from torchhw.runtime.numba_private import WITHOUT_REFERENCE_COUNTS, cached_c_function, cached_function

Function = TypeVar("Function", bound=Callable[..., Any])
Whole = int | np.integer[Any]  # an integer in a kernel, of any width and sign
_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
_REORDERED_SUMS = {"reassoc", "contract"}


def kernel(function: Function, allocates: bool = True, key: str = "", **options: Any) -> Function:
    """Compile `function` on its first call. One that makes no arrays is quicker with `allocates=False`."""
    options = _OPTIONS | options | ({} if allocates else WITHOUT_REFERENCE_COUNTS)
    return cast(Function, cached_function(_keyed(function, key), options, _files(function)))


def summing_kernel(function: Function, allocates: bool = True, **options: Any) -> Function:
    """A kernel whose sums may be reordered, so that they vectorise."""
    return kernel(function, allocates, fastmath=_REORDERED_SUMS, **options)


def helper(function: Function, key: str = "", **options: Any) -> Function:
    """A function that only kernels call, and that is compiled into them. It makes no arrays."""
    options = _OPTIONS | WITHOUT_REFERENCE_COUNTS | options
    compile_ = numba.njit(**options, no_cpython_wrapper=True, forceinline=True)
    return cast(Function, compile_(_keyed(function, key)))


def summing_helper(function: Function) -> Function:
    """A helper whose sums may be reordered."""
    return helper(function, fastmath=_REORDERED_SUMS)


def range_kernel(function: Callable[[int, int, int], None], key: str, summing: bool = False) -> Any:
    """Compile `function(start, stop, address)` now, as a C function that torch's threads can call."""
    options = {"error_model": "numpy", "fastmath": _REORDERED_SUMS if summing else False}
    signature = types.void(types.int64, types.int64, types.int64)
    options |= WITHOUT_REFERENCE_COUNTS
    return cached_c_function(_keyed(function, key), signature, options, _files(function))


def _keyed(function: Function, key: str) -> Function:
    """Add the key to a function's name, by which both our cache and numba tell functions apart."""
    function.__qualname__ += key
    return function


def _files(function: Callable[..., Any]) -> KernelFiles:
    tools = (numba.__version__, np.__version__, numba.config.BOUNDSCHECK)
    return KernelFiles(function.__module__, function.__qualname__, tools)
