"""Machine operations that numba has no spelling for. They run only inside `torchhw.jit` kernels."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_I16, _I32, _F32 = ir.IntType(16), ir.IntType(32), ir.FloatType()


def _element(builder: Any, stored: Any, address: Any, index: Any) -> Any:
    return builder.gep(builder.inttoptr(address, stored.as_pointer()), [index], inbounds=True)


def _access(stored: Any, value: Any, widen: Callable[..., Any], narrow: Callable[..., Any]) -> Any:
    """`load(address, i)` and `store(address, i, value)` for raw memory that holds `stored` numbers."""

    def load(typing: Any, address: Any, index: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return widen(builder, builder.load(_element(builder, stored, *args)))

        return value(types.int64, types.int64), emit

    def store(typing: Any, address: Any, index: Any, number: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
            builder.store(narrow(builder, args[2]), _element(builder, stored, *args[:2]))

        return types.void(types.int64, types.int64, value), emit

    return intrinsic(load), intrinsic(store)


def _unchanged(builder: Any, number: Any) -> Any:
    return number


def _widen_bfloat16(builder: Any, bits: Any) -> Any:
    return builder.bitcast(builder.shl(builder.zext(bits, _I32), _I32(16)), _F32)


def _narrow_bfloat16(builder: Any, number: Any) -> Any:
    """Round to the nearest, ties to even, and keep NaN a NaN."""
    bits = builder.bitcast(number, _I32)
    odd = builder.and_(builder.lshr(bits, _I32(16)), _I32(1))
    rounded = builder.lshr(builder.add(bits, builder.add(odd, _I32(0x7FFF))), _I32(16))
    is_nan = builder.fcmp_unordered("uno", number, number)
    return builder.select(is_nan, _I16(0x7FC0), builder.trunc(rounded, _I16))


ACCESS = {
    "int64": _access(ir.IntType(64), types.int64, _unchanged, _unchanged),
    "float64": _access(ir.DoubleType(), types.float64, _unchanged, _unchanged),
    "float32": _access(_F32, types.float32, _unchanged, _unchanged),
    "bfloat16": _access(_I16, types.float32, _widen_bfloat16, _narrow_bfloat16),
    "float16": _access(
        ir.HalfType(),
        types.float32,
        lambda builder, half: builder.fpext(half, _F32),
        lambda builder, number: builder.fptrunc(number, ir.HalfType()),
    ),
}


def _prefetch(typing: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer = builder.inttoptr(args[0], cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [pointer.type, _I32, _I32, _I32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [pointer, _I32(0), _I32(3), _I32(1)])  # for reading, keep cached, data

    return types.void(types.int64), emit


prefetch = intrinsic(_prefetch)
