"""All that torchhw uses of numba's private interfaces, which is mostly the way to put in our own cache.

If a release of numba changes them, each process compiles its kernels afresh.
"""

import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import numba

from torchhw.errors import describe, warn_of_fallback

WITHOUT_REFERENCE_COUNTS = {"_nrt": False}


class CodeStore(Protocol):
    """Where one function's machine code is kept, by a key that names its types and the processor."""

    def read(self, key: str) -> bytes | None: ...

    def write(self, key: str, code: bytes) -> None: ...


@contextmanager
def _or_without_the_cache() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        warn_of_fallback(f"this release of numba has changed, so kernels are not cached ({describe(error)})")


def cached_function(function: Callable[..., Any], options: dict[str, Any], store: CodeStore) -> Any:
    """`numba.njit`, with `store` in place of numba's cache."""
    compiled: Any = numba.njit(**options)(function)
    _use_store(compiled, store)
    return compiled


def cached_c_function(
    function: Callable[..., Any], signature: Any, options: dict[str, Any], store: CodeStore
) -> Any:
    """`numba.cfunc`, with `store` in place of numba's cache."""
    with _or_without_the_cache():
        from numba.core.ccallback import CFunc

        compiled = CFunc(function, (signature.args, signature.return_type), locals={}, options=options)
        _use_store(compiled, store)
        compiled.compile()
        return compiled
    return numba.cfunc(signature, **options)(function)


def _use_store(compiled: Any, store: CodeStore) -> None:
    """Make a compiled function load its machine code from `store`, and save it there."""

    def load_overload(signature: Any, context: Any) -> Any:
        with _or_without_the_cache():
            from numba.core.compiler import CompileResult
            from numba.core.runtime import rtsys

            if (code := store.read(_key(signature, context))) is not None:
                # This is all that compiled code needs of numba's slow start-up. It still runs the compiler,
                # which takes time and memory, so it is left out if the code calls nothing in that runtime.
                if b"NRT_" in code:
                    rtsys.initialize(context)
                return CompileResult._rebuild(context, *pickle.loads(code))
        return None

    def save_overload(signature: Any, result: Any) -> None:
        with _or_without_the_cache():
            from numba.core.serialize import dumps

            store.write(_key(signature, result.target_context), dumps(result._reduce()))

    with _or_without_the_cache():
        compiled._cache.load_overload, compiled._cache.save_overload = load_overload, save_overload


def _key(signature: Any, context: Any) -> str:
    return f"{signature} {context.codegen().magic_tuple()}"
