"""Kernels that start without numba, and can be called in well under a microsecond.

Importing numba takes longer than scoring a small text, and its dispatcher longer than scoring a sentence. So
`native_source` compiles such a kernel once to plain machine code. Later processes load that from the cache
with llvmlite alone, and call it through ctypes.

A kernel's arguments are whole numbers, contiguous vectors, and named tuples of these. They travel as one
table of 64-bit words: a number as itself, and a vector as its address and length. A kernel returns one
number, makes no arrays, and raises nothing.
"""

import ctypes
import threading
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import llvmlite
import numpy as np

from torchhw.runtime.kernel_cache import KernelFiles

Index = np.uint32  # positions in arrays are unsigned, so that numba does not test each for a negative value
MAX_INDEX = 2**31 - 1  # torch reads the same arrays as int32
MOST_BOUND_BYTES = 2**31 - 1
_ENTRY_NAME = "torchhw_entry"
_ENTRY = ctypes.CFUNCTYPE(ctypes.c_double)
_loading = threading.RLock()  # so that threads which want the same kernel compile it once
_engines: list[Any] = []  # machine code lives as long as its engine

# An argument's type: None for a number, a dtype for a vector, and a class with its fields' for a named tuple.
Shape = None | np.dtype[Any] | tuple[Any, ...]


class Native:
    """Calls the kernel `name` of `module`, without holding the GIL.

    The module is imported only to compile it.
    """

    def __init__(self, module: str, name: str) -> None:
        self.module, self.name = module, name

    def __call__(self, *arguments: Any) -> float:
        return self._bound(arguments, takes_bytes=False)(b"", 0)

    def bind(self, *arguments: Any) -> Callable[[bytes, int], float]:
        """Fix every argument but the last, which is a vector of bytes.

        Call the result as `f(data, len(data))`.
        """
        return self._bound(arguments, takes_bytes=True)

    def _bound(self, arguments: tuple[Any, ...], takes_bytes: bool) -> Callable[[bytes, int], float]:
        words: list[int] = []
        shapes = tuple(_pack(argument, words) for argument in arguments)
        with _loading:
            entry = _entry(self.module, self.name, shapes, takes_bytes)
        bound = partial(entry, np.array(words).tobytes())
        bound.keeps_alive = arguments  # type: ignore[attr-defined]
        return bound


def addresses_of(kernels: Sequence[Any]) -> np.ndarray:
    """List results of `bind` for another kernel to call: each one's machine code, and then its words.

    So that kernel is compiled only once, however many these are and whatever types their arrays have.
    """
    table: Any = (ctypes.c_int64 * (2 * len(kernels)))()
    table[::2] = [ctypes.cast(each.func, ctypes.c_void_p).value for each in kernels]
    table[1::2] = [np.frombuffer(each.args[0], np.int64).ctypes.data for each in kernels]
    table.keeps_alive = kernels
    return np.frombuffer(table, np.int64)


def _pack(value: Any, words: list[int]) -> Shape:
    """Append an argument's words to `words`, and return its shape."""
    if isinstance(value, np.ndarray):
        assert value.ndim == 1 and value.flags.c_contiguous
        words += (value.ctypes.data, len(value))
        return np.dtype(value.dtype)
    if isinstance(value, tuple):
        return (type(value), *[_pack(field, words) for field in value])
    words.append(int(value))
    return None


@cache
def _entry(module: str, name: str, shapes: tuple[Shape, ...], takes_bytes: bool) -> Any:
    """Load a kernel's machine code for these shapes, compiling it first if the cache lacks it."""
    from llvmlite import binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    processor, features = llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        processor, features, opt=3, jit=True
    )
    files = KernelFiles(module, name, (llvmlite.__version__, processor, features))
    key = repr((shapes, takes_bytes))
    code = files.read(key)
    if code is None:
        from torchhw.runtime.native_source import compile_entry

        code = machine.emit_object(compile_entry(module, name, shapes, takes_bytes, _ENTRY_NAME))
        files.write(key, code)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    _engines.append(engine)
    entry = _ENTRY(engine.get_function_address(_ENTRY_NAME))
    # Without declared types, ctypes passes bytes as an address and an int as 32 bits. That is what the kernel
    # takes, and a call then needs half the time.
    entry.argtypes = None  # type: ignore[assignment]
    return entry
