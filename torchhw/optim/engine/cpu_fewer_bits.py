"""The functions of fewer_bits.py as machine operations, for the CPU's generated loop.

numba would widen all integer arithmetic to 64 bits, so they are written out for LLVM in 16 or 32. Those that
take one element are vectorised with the loop around them. Those that take a block are written as vectors,
since LLVM does not find that form by itself.
"""

from functools import cache, partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from torchhw.optim.compiler.graph import BLOCK_SIZE
from torchhw.optim.engine import fewer_bits
from torchhw.optim.engine.fewer_bits import Integers, random_bits

_LANES = 32  # integers of 16 bits in the widest registers. LLVM divides them among narrower ones
_I8, _I16, _I32 = ir.IntType(8), ir.IntType(16), ir.IntType(32)
_CODES, _HALVES, _INDICES = (ir.VectorType(integer, _LANES) for integer in (_I8, _I16, _I32))
_INSTRUCTIONS = {"+": "add", "-": "sub", "*": "mul", "&": "and_", "|": "or_", "^": "xor"}
_INSTRUCTIONS |= {"<<": "shl", ">>": "lshr"}


def _write(builder: Any, integer: Any, name: str, *operands: Any) -> Any:
    """One operation on unsigned integers of this type, or on vectors of them."""
    values = [integer(x) if isinstance(x, int) else x for x in operands]
    has_vector = any(isinstance(x.type, ir.VectorType) for x in values)
    if has_vector:
        values = [x if isinstance(x.type, ir.VectorType) else _in_every_lane(builder, x) for x in values]
    if name in _INSTRUCTIONS:
        return getattr(builder, _INSTRUCTIONS[name])(*values)
    if name == "where":
        return builder.select(*values)
    if name == "int":
        return builder.zext(values[0], _HALVES if has_vector else integer)
    if name in ("minimum", "maximum"):
        return builder.select(builder.icmp_unsigned("<" if name == "minimum" else ">", *values), *values)
    return builder.icmp_unsigned(name, *values)


def _in_every_lane(builder: Any, number: Any) -> Any:
    vector = ir.VectorType(number.type, _LANES)(ir.Undefined)
    return builder.shuffle_vector(builder.insert_element(vector, number, _I32(0)), vector, _INDICES(None))


def _integers(builder: Any, value: Any) -> Any:
    return Integers(value, partial(_write, builder, getattr(value.type, "element", value.type)))


def _last_16_bits(builder: Any, number: Any) -> Any:
    return _integers(builder, builder.trunc(number, _I16))


def _pointer(builder: Any, address: Any, kind: Any, skipped_bytes: int = 0) -> Any:
    start = builder.inttoptr(address, _I8.as_pointer())
    return builder.bitcast(builder.gep(start, [_I32(skipped_bytes)], inbounds=True), kind.as_pointer())


def _halves(builder: Any, floats: Any, first: int) -> list[Any]:
    """The upper and the lower halves of a vector of float32s. numba runs only on little-endian processors."""
    both = builder.load(_pointer(builder, floats, ir.VectorType(_I16, 2 * _LANES), 4 * first), align=4)
    picks = (_INDICES(list(range(start, 2 * _LANES, 2))) for start in (1, 0))
    return [_integers(builder, builder.shuffle_vector(both, both, each)) for each in picks]


@cache
def store_randomly(dtype: str, stream: int) -> Any:
    """`store(address, i, value, step)` rounds a value into an array of this dtype."""

    def store(typing: Any, address: Any, index: Any, value: Any, step: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
            address, index, value, step = args
            noise = random_bits(_last_16_bits(builder, index), _last_16_bits(builder, step), stream)
            bits, noise = builder.bitcast(value, _I32), builder.zext(noise.value, _I32)
            is_number = builder.fcmp_ordered("==", value, value)
            half = fewer_bits.ROUNDINGS[dtype](*(_integers(builder, x) for x in (bits, is_number, noise)))
            target = builder.gep(_pointer(builder, address, _I16), [index], inbounds=True)
            builder.store(builder.trunc(half.value, _I16), target)

        return types.void(types.int64, types.int64, types.float32, types.int64), emit

    return intrinsic(store)


def _header(builder: Any, block: Any) -> list[Any]:
    """A block's offset and layout."""
    return [
        _integers(builder, builder.load(_pointer(builder, block, _I16, BLOCK_SIZE + at))) for at in (0, 2)
    ]


def _read_codes(typing: Any, halves: Any, block: Any) -> Any:
    """Write the numbers of a block to an address, as bfloat16s."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        halves, block = args
        header = _header(builder, block)
        for first in range(0, BLOCK_SIZE, _LANES):
            codes = builder.zext(builder.load(_pointer(builder, block, _CODES, first), align=1), _HALVES)
            upper = fewer_bits.decode(_integers(builder, codes), *header)
            builder.store(upper.value, _pointer(builder, halves, _HALVES, 2 * first), align=2)

    return types.void(types.int64, types.int64), emit


def _write_format(typing: Any, floats: Any, block: Any) -> Any:
    """Give a block the offset and layout with which it can hold the float32s at an address."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        floats, block = args
        each = [
            fewer_bits.extents(_halves(builder, floats, first)[0]) for first in range(0, BLOCK_SIZE, _LANES)
        ]
        name, kind = f"llvm.vector.reduce.umax.v{_LANES}i16", ir.FunctionType(_I16, [_HALVES])
        largest_lane = builder.module.globals.get(name) or ir.Function(builder.module, kind, name)
        maxima = []
        for largest, *others in zip(*each):
            for other in others:
                largest = largest.clamp(min=other)
            maxima.append(_integers(builder, builder.call(largest_lane, [largest.value])))
        for skipped, part in zip((BLOCK_SIZE, BLOCK_SIZE + 2), fewer_bits.block_format(*maxima)):
            builder.store(part.value, _pointer(builder, block, _I16, skipped))

    return types.void(types.int64, types.int64), emit


read_codes, write_format = intrinsic(_read_codes), intrinsic(_write_format)


@cache
def write_codes(stream: int, is_divisor: bool) -> Any:
    """`write(floats, block, its first place, step)` fills a block that has its format already."""

    def write(typing: Any, floats: Any, block: Any, place: Any, step: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
            floats, block, place, step = args
            offset, layout = _header(builder, block)
            places = _integers(builder, _HALVES(list(range(_LANES)))) + _last_16_bits(builder, place)
            for first in range(0, BLOCK_SIZE, _LANES):
                noise = random_bits(places + first, _last_16_bits(builder, step), stream)
                upper, lower = _halves(builder, floats, first)
                codes = fewer_bits.encode(upper, lower, noise, offset, layout, is_divisor)
                builder.store(
                    builder.trunc(codes.value, _CODES), _pointer(builder, block, _CODES, first), align=1
                )

        return types.void(types.int64, types.int64, types.int64, types.int64), emit

    return intrinsic(write)
