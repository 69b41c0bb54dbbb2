"""Compiling with numba, through a disk cache that is never stale and never in the way.

numba's own cache misses edits to a function's callees, cannot hold generated code, fails on a full or
read-only disk, and shares one index among processes. This one keeps each compiled function in a file of
its own, written atomically and named by a digest of all that went into it.
"""

import hashlib
import os
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.runtime import rtsys
from numba.core.serialize import dumps
from platformdirs import user_cache_path

from torchhw.errors import InputError
from torchhw.storage.files import replacing

Function = TypeVar("Function", bound=Callable[..., Any])
_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}


def kernel(function: Function, **options: Any) -> Function:
    """Compile `function` on its first call. One that calls generated code has its digest in its name."""
    compiled = numba.njit(**_OPTIONS | options)(function)
    compiled._cache = _DiskCache(f"{function.__module__}.{function.__qualname__}")
    return cast(Function, compiled)


def summing_kernel(function: Function, **options: Any) -> Function:
    """A kernel whose sums may be reordered, so that they vectorise."""
    return kernel(function, fastmath={"reassoc", "contract"}, **options)


def helper(function: Function) -> Function:
    """A function that only kernels call, and that is compiled into them."""
    return cast(Function, numba.njit(**_OPTIONS, no_cpython_wrapper=True, forceinline=True)(function))


def cache_folder() -> Path:
    chosen = os.environ.get("NUMBA_CACHE_DIR")
    return Path(chosen) / "torchhw" if chosen else user_cache_path("torchhw")


@cache
def _source_digest() -> str:
    """A digest of the package, less the parts that no kernel can call."""
    paths = sorted(Path(__file__).parents[1].rglob("*.py"))
    sources = (path.read_bytes() for path in paths if path.parent.name not in ("cli", "report"))
    return hashlib.sha256(b"".join(sources)).hexdigest()


class _DiskCache(NullCache):  # type: ignore[misc]
    def __init__(self, identity: str) -> None:
        self.identity = identity

    def _path(self, signature: Any, context: Any) -> Path:
        versions = (sys.version, numba.__version__, np.__version__, numba.config.BOUNDSCHECK)
        key = (self.identity, _source_digest(), str(signature), context.codegen().magic_tuple(), versions)
        return cache_folder() / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}.kernel"

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            parts = pickle.loads(self._path(signature, context).read_bytes())
        except (OSError, EOFError, pickle.UnpicklingError):
            return None
        rtsys.initialize(context)  # all that compiled code needs; numba's full start-up takes far longer
        return CompileResult._rebuild(context, *parts)

    def save_overload(self, signature: Any, result: Any) -> None:
        # Without a cache the next process only compiles again.
        with suppress(OSError, InputError), replacing(self._path(signature, result.target_context)) as draft:
            draft.write_bytes(dumps(result._reduce()))
