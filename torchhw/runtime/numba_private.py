"""All that torchhw uses of numba's private interfaces. Check this file when numba has a new release."""

import pickle
from collections.abc import Callable
from typing import Any, Protocol

import numba
from numba.core.caching import NullCache
from numba.core.ccallback import CFunc
from numba.core.compiler import CompileResult
from numba.core.runtime import rtsys
from numba.core.serialize import dumps

WITHOUT_REFERENCE_COUNTS = {"_nrt": False}


class Shelf(Protocol):
    """Where one function's machine code is kept, by a key that names its types and the processor."""

    def read(self, key: str) -> bytes | None: ...

    def write(self, key: str, code: bytes) -> None: ...


def cached_function(function: Callable[..., Any], options: dict[str, Any], shelf: Shelf) -> Any:
    """`numba.njit`, with `shelf` in place of numba's cache."""
    compiled: Any = numba.njit(**options)(function)
    compiled._cache = _Cache(shelf)
    return compiled


def cached_c_function(
    function: Callable[..., Any], signature: Any, options: dict[str, Any], shelf: Shelf
) -> Any:
    """`numba.cfunc`, with `shelf` in place of numba's cache."""
    compiled: Any = CFunc(function, (signature.args, signature.return_type), locals={}, options=options)
    compiled._cache = _Cache(shelf)
    compiled.compile()
    return compiled


class _Cache(NullCache):  # type: ignore[misc]
    def __init__(self, shelf: Shelf) -> None:
        self.shelf = shelf

    def load_overload(self, signature: Any, context: Any) -> Any:
        code = self.shelf.read(_key(signature, context))
        if code is None:
            return None
        rtsys.initialize(context)  # all that compiled code needs; numba's full start-up takes far longer
        return CompileResult._rebuild(context, *pickle.loads(code))

    def save_overload(self, signature: Any, result: Any) -> None:
        self.shelf.write(_key(signature, result.target_context), dumps(result._reduce()))


def _key(signature: Any, context: Any) -> str:
    return f"{signature} {context.codegen().magic_tuple()}"
