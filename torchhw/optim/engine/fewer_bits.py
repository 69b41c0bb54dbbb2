"""Storing states in 16 or 8 bits, and half-precision weights without a remainder, by stochastic rounding.

A number is rounded up or down at random, so that its mean is exact. On a float's bit pattern that is easy:
add a random integer to the bits that will be dropped, and drop them.

**16 bits** are a bfloat16, which is the upper half of a float32. **8 bits** pack 256 numbers into a *block*:

    256 codes of one byte    offset (2 bytes)    layout (2 bytes)

The upper half of a positive float, read as an integer, rises by 128 each time that the float doubles. A code
is that integer without its last `shift` bits, less the block's offset. `layout` holds `shift`, and whether
the codes' first bit is a sign. Each block takes the smallest shift that spans its numbers, so similar numbers
keep up to 6 bits of fraction, and very different ones 2. The codes then span a factor of 2³¹, or without a
sign 2⁶³, which suits a gradient and its square. Code 0 is zero, and the last code is infinity, so a NaN harms
no neighbour. Each shift's grid contains the coarser ones, so a number that does not change stays exact.

The functions that say this use only integer operations, with the names that torch gives them. So they run on
tensors as they are, and on `Integers` they write the same operations into the CPU's and the GPU's kernels.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchhw.optim.compiler.graph import BLOCK_BYTES, BLOCK_SIZE
from torchhw.optim.engine.tensors import as_shard_of, cut, first_place, is_packed, local_part, parts_of

_MOST_SHIFT = 5
_HAS_SIGN = 8  # the bit of a block's layout that says that its codes have signs
_ALL_16 = 0xFFFF  # `& _ALL_16` makes wider integers wrap round as those of 16 bits do
# The upper half of a float32 has its sign, 8 bits of exponent and 7 of fraction.
_WITHOUT_SIGN, _INFINITY, _DOUBLING = 0x7FFF, 0x7F80, 0x80
_SIGN_OF_CODE = 0x80
# Each stream of random numbers has its own multiplier. They were chosen so that their multiples spread evenly
# over the 65,536 values, each alone and any two together.
_STRIDES = (46073, 19147, 40447, 47061, 46395, 18373, 38755, 24811, 40755)


def random_bits(place: Any, step: Any, stream: int) -> Any:
    """16 random bits for the element at `place`, from the last 16 bits of that and of the step.

    From place to place they look independent. From step to step they spread evenly, so that the errors of
    many small updates cancel instead of adding up as a random walk.
    """
    scrambled = (place * 0x88B5) & _ALL_16
    turn = ((scrambled ^ (scrambled >> 7)) + step) & _ALL_16
    return (turn * _STRIDES[stream % len(_STRIDES)]) & _ALL_16


def round_to_bfloat16(bits: Any, is_number: Any, noise: Any) -> Any:
    """Round a float32's bit pattern to a bfloat16's. A NaN gets no noise, which could overflow it to zero."""
    return ((bits + noise.where(is_number, 0)) >> 16) & _ALL_16


def round_to_float16(bits: Any, is_number: Any, noise: Any) -> Any:
    """From the bit pattern of a float32 to that of a float16, which has 13 bits of fraction fewer."""
    size = bits & 0x7FFFFFFF
    exponent = size >> 23
    normal = size - (112 << 23)  # the two exponents' biases differ by 112
    subnormal = ((size & 0x7FFFFF) | 0x800000) >> (113 - exponent.clamp(max=113)).clamp(max=31)
    half = ((normal.where(exponent > 112, subnormal) + (noise >> 3)) >> 13).clamp(max=0x7C00)
    return half.where(is_number, 0x7E00) | ((bits >> 16) & 0x8000)


ROUNDINGS = {"bfloat16": round_to_bfloat16, "float16": round_to_float16}


def extents(upper: Any) -> tuple[Any, Any, Any]:
    """Three measures of a float's upper half, whose maxima over a block tell `block_format` what it holds.

    The numbers that must not count are dropped without a comparison: their measure overflows 16 bits, and
    wraps round to about 0. Only an infinity or a NaN overflows when its exponent rises by one.
    """
    twice = upper + upper  # which pushes the sign out
    size = (twice + 2 * _DOUBLING) & _ALL_16  # largest for the largest finite number
    smallness = (0 - twice) & _ALL_16  # largest for the smallest number that is not zero
    sign = (upper + _DOUBLING) & upper  # its first bit is set for a finite negative number
    return size, smallness, sign


def block_format(size: Any, smallness: Any, sign: Any) -> tuple[Any, Any]:
    """A block's offset and layout, from the maxima of its `extents`."""
    # Undo the measures, which gives upper halves again.
    above_largest = (size.clamp(min=2 * _DOUBLING) - 2 * (_DOUBLING - 1)) >> 1
    smallest, has_sign = ((_ALL_16 - smallness) >> 1) + 1, sign >> 15
    last = _last_finite_code(has_sign)
    too_fine = (
        _rounded_up(above_largest, bits) >= (smallest >> bits) + last for bits in range(1, _MOST_SHIFT)
    )
    shift = 1 + sum(each.int() for each in too_fine)
    return _rounded_up(above_largest, shift).clamp(min=last) - last, shift + _HAS_SIGN * has_sign


def encode(upper: Any, lower: Any, noise: Any, offset: Any, layout: Any, is_divisor: bool) -> Any:
    """The code for the two halves of a float32. Like the two functions above, it stays within 16 bits.

    A number that is too small for its block's codes must not lengthen a step. So it becomes 0, unless it
    belongs to a divisor: then it gets the smallest code, 1.
    """
    shift, has_sign = _read_layout(layout)
    size = upper & _WITHOUT_SIGN
    dropped = ((upper << (16 - shift)) & _ALL_16) | (lower >> shift)  # the first 16 of the bits that go
    code = ((size >> shift) + (dropped > noise).int()).clamp(min=offset) - offset
    if is_divisor:
        code = code.clamp(min=size.clamp(max=1))
    return code.clamp(max=_last_finite_code(has_sign) + 1) | ((upper >> 8) & _SIGN_OF_CODE)


def decode(code: Any, offset: Any, layout: Any) -> Any:
    """The upper half of the float32 that a code stands for. Its lower half is zero."""
    shift, has_sign = _read_layout(layout)
    last = _last_finite_code(has_sign)
    size = code & (last + 1)
    upper = ((size + offset) << shift).where(size > 0, 0).where(size <= last, _INFINITY)
    return upper | ((code << 8) & (has_sign << 15))


def _read_layout(layout: Any) -> tuple[Any, Any]:
    """A block's shift, and 1 if its codes have signs."""
    return layout & (_HAS_SIGN - 1), layout >> 3


def _last_finite_code(has_sign: Any) -> Any:
    return 254 - 128 * has_sign


def _rounded_up(pattern: Any, shift: Any) -> Any:
    return (pattern + (1 << shift) - 1) >> shift


class Integers:
    """Stands in for a tensor of integers. Each operation on it calls `write(name, *operands)`."""

    def __init__(self, value: Any, write: Callable[..., Any]) -> None:
        self.value, self._write = value, write

    def _apply(self, name: str, *operands: Any) -> "Integers":
        values = (x.value if isinstance(x, Integers) else x for x in operands)
        return Integers(self._write(name, *values), self._write)

    def where(self, condition: Any, other: Any) -> "Integers":
        return self._apply("where", condition, self, other)

    def clamp(self, min: Any = None, max: Any = None) -> "Integers":
        return self._apply("minimum", self, max) if min is None else self._apply("maximum", self, min)

    def int(self) -> "Integers":
        return self._apply("int", self)


def _define_operators() -> None:
    signs = {"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^", "lshift": "<<"}
    for name, sign in (signs | {"rshift": ">>", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}).items():
        setattr(Integers, f"__{name}__", lambda a, b, sign=sign: a._apply(sign, a, b))
        setattr(Integers, f"__r{name}__", lambda b, a, sign=sign: b._apply(sign, a, b))


_define_operators()


def unpacked(stored: Tensor, param: Tensor) -> Tensor:
    """Unpack an 8-bit state into floats in its parameter's shape. Any other state is returned as it is."""
    if not is_packed(stored):
        return stored
    stored, like = local_part(stored, param), local_part(param, param)
    floats = torch.empty(like.shape, dtype=torch.float32, device=stored.device)
    for rows in parts_of(floats):
        blocks, part = cut(stored, rows, floats).reshape(-1, BLOCK_BYTES), cut(floats, rows, floats).view(-1)
        offset, layout = blocks[:, BLOCK_SIZE:].contiguous().view(torch.int16).int().split(1, dim=1)
        bits = decode(blocks[:, :BLOCK_SIZE].int(), offset, layout) << 16
        part[:] = bits.view(torch.float32).flatten()[: len(part)]
    return as_shard_of(param, floats)


def store_randomly(
    target: Tensor, values: Tensor, step: int, stream: int, is_divisor: bool, places: Tensor | int = 0
) -> None:
    """Round `values` into a half-precision tensor, or into a contiguous one of blocks.

    If they are only a part of their parameter, `places` has each one's place in it, or that of the first.
    """
    for rows in parts_of(values):
        floats = cut(values, rows, values).float().contiguous().view(-1)
        if isinstance(places, Tensor):
            own = (places[rows] & _ALL_16).int()
        else:
            first = (places + first_place(rows, values)) & _ALL_16
            own = torch.arange(first, first + len(floats), dtype=torch.int32, device=floats.device)
        _store_part(cut(target, rows, values), floats, random_bits(own, step & _ALL_16, stream), is_divisor)


def _store_part(target: Tensor, floats: Tensor, noise: Tensor, is_divisor: bool) -> None:
    bits = floats.view(torch.int32)
    if not is_packed(target):
        rounded = ROUNDINGS[str(target.dtype).removeprefix("torch.")](bits, ~floats.isnan(), noise)
        target.copy_(rounded.short().view(target.dtype).view(target.shape))
        return
    filling = (0, -len(bits) % BLOCK_SIZE)
    bits, noise = (torch.nn.functional.pad(x, filling).view(-1, BLOCK_SIZE) for x in (bits, noise))
    upper = (bits >> 16) & _ALL_16
    offset, layout = block_format(*(each.amax(1, keepdim=True) for each in extents(upper)))
    codes = encode(upper, bits & _ALL_16, noise, offset, layout, is_divisor)
    blocks = target.view(-1, BLOCK_BYTES)[: len(codes)]
    blocks[:, :BLOCK_SIZE] = codes
    blocks[:, BLOCK_SIZE:] = torch.cat([offset, layout], dim=1).short().view(torch.uint8)
