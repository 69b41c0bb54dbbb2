"""Compiling a `Native` kernel: a C function that unpacks its table of words, and calls the kernel."""

from importlib import import_module
from itertools import count
from typing import Any

import numba
import numpy as np
from llvmlite import binding as llvm
from numba import types

from torchhw.runtime.intrinsics import vector_at
from torchhw.runtime.numba_private import WITHOUT_REFERENCE_COUNTS

_SIGNATURE = types.float64(types.CPointer(types.int64), types.int64, types.int32)
_NUMBAS_OWN = ("numba_", "NRT_", "Py", "_Py")  # functions that a process without numba could not link


def compile_entry(module: str, name: str, shapes: tuple[Any, ...], takes_bytes: bool, entry_name: str) -> Any:
    """The LLVM module whose function `entry_name` runs the kernel on arguments of these shapes."""
    names = {"kernel": getattr(import_module(module), name), "vector_at": vector_at, "np": np}
    places = count()

    def unpacked(shape: Any) -> str:
        if shape is None:
            return f"words[{next(places)}]"
        if isinstance(shape, np.dtype):
            return f"vector_at(words[{next(places)}], words[{next(places)}], np.{shape.name})"
        kind, *fields = shape
        names[kind.__name__] = kind
        return f"{kind.__name__}({', '.join(map(unpacked, fields))})"

    arguments = [*map(unpacked, shapes), *(["vector_at(data, size, np.uint8)"] if takes_bytes else [])]
    exec(f"def entry(words, data, size):\n    return kernel({', '.join(arguments)})", names)
    compiled = numba.cfunc(_SIGNATURE, error_model="numpy", **WITHOUT_REFERENCE_COUNTS)(names["entry"])
    code = llvm.parse_assembly(compiled.inspect_llvm())
    code.get_function(compiled.native_name).name = entry_name
    needed = [each.name for each in code.functions if each.is_declaration]
    assert not any(each.startswith(_NUMBAS_OWN) for each in needed), f"{name} raises or allocates: {needed}"
    return code
