"""Writing a recorded rule as two numba functions, each of which takes the address of one record.

For Momentum in float32 they read, with the names spelled out:

    def advance(record, numbers):            def update(record, start, stop):
        store_float64(record, 5, momentum)       momentum = real(load_float64(record, 5))
        store_float64(record, 6, lr)             lr = real(load_float64(record, 6))
                                                 for i in range(start, stop):
                                                     v = real(load_float32(v_address, i)) * momentum + …
"""

import hashlib
import re
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch

from torchhw.optim.compiler.graph import BLOCK_BYTES, BLOCK_SIZE, STEPS_TAKEN, K, Level, Node, Program
from torchhw.optim.compiler.operations import OPERATIONS
from torchhw.optim.engine import cpu_fewer_bits
from torchhw.optim.engine.address_table import WORD_BYTES, RecordLayout
from torchhw.optim.engine.tensors import Precision
from torchhw.runtime.intrinsics import ACCESS, CACHE_LINE, prefetch, stack_words
from torchhw.runtime.jit import helper, kernel, summing_helper

_BLOCKS_AHEAD = 1


class Generated(NamedTuple):
    """A function for kernels to call. Such a kernel has the digest of its source as its key in the cache."""

    function: Callable[..., None]
    digest: str


@cache
def compile_advance(program: Program) -> Generated:
    """`advance(record, numbers)` begins a step: it updates the scalar states, and works out the factors."""
    layout, names = RecordLayout.of(program), program.names
    lines = []
    for node in program.nodes:
        if node.op == "setting" and node.level == Level.NUMBER:
            lines.append(f"{names[node]} = numbers[{program.numbers.index(node)}]")
        elif node.op == "constant":
            lines.append(f"{names[node]} = np.float64({node.value!r})")
        elif node.op == "scalar_state":
            lines.append(f"{names[node]} = load_float64(load_int64(record, {layout.addresses[node]}), 0)")
        elif node.level == Level.NUMBER:
            lines.append(f"{names[node]} = {_expression(node, names)}")
    for old, new in program.updates:
        if old.op == "scalar_state":
            lines.append(f"store_float64(load_int64(record, {layout.addresses[old]}), 0, {names[new]})")
    lines += [f"store_float64(record, {word}, {names[node]})" for node, word in layout.factors.items()]
    return generate("record, numbers", lines or ["pass"], "float64")


@cache
def compile_begin(program: Program) -> tuple[Generated, int]:
    """`begin(record, vectors, stride, taken)` fills in a record for vectors that lie end to end.

    The scalar states are kept after the record. The number is how many words both take together.
    """
    layout, lines = RecordLayout.of(program), []
    for row, node in enumerate(program.tensors):
        lines.append(f"store_int64(record, {layout.addresses[node]}, vectors + {row} * stride)")
    for word, node in enumerate(program.scalar_states, layout.words):
        lines.append(f"store_int64(record, {layout.addresses[node]}, record + {word * WORD_BYTES})")
        lines.append(
            f"store_float64(record, {word}, {'taken' if node is STEPS_TAKEN else repr(float(node.value))})"
        )
    return generate("record, vectors, stride, taken", lines, "float64"), layout.words + len(
        program.scalar_states
    )


@cache
def advance_kernel(program: Program) -> Callable[[np.ndarray, Any], bool]:
    """`advance` for every record of a table. It returns whether they all have the same factors."""
    advance, digest = compile_advance(program)
    first_factor = RecordLayout.of(program).first_factor

    def advance_all(records: np.ndarray, numbers: Any) -> bool:
        all_alike = True
        for param in range(len(records) - 1):
            advance(np.int64(records.ctypes.data) + param * records.strides[0], numbers)
            for word in range(first_factor, records.shape[1]):
                all_alike &= records[param, word] == records[0, word]
        return all_alike

    return kernel(advance_all, allocates=False, key=f"{digest}_{first_factor}")


@cache
def compile_update(program: Program, precision: Precision) -> Generated:
    """`update(record, start, stop)` applies the rule to these elements of the record's tensors."""
    return generate("record, start, stop", update_lines(program, precision), precision.working)


def update_lines(program: Program, precision: Precision) -> list[str]:
    """The body of `update`. With 8-bit states, `start` must be the first element of a block."""
    inside = element_lines(program, precision, program.nodes) + store_lines(program, precision)
    return (
        buffer_lines(program) + record_lines(program) + over_elements(program, precision, inside, stores=True)
    )


def buffer_lines(program: Program) -> list[str]:
    """Room on the stack for a block's old values, and for the new ones, on which its format depends."""
    words = {"halves": BLOCK_SIZE // 4, "floats": BLOCK_SIZE // 2}
    return [
        f"{_address(program, x)}_{name} = stack_words({words[name]})"
        for x in program.packed
        for name in words
    ]


def record_lines(program: Program) -> list[str]:
    """Read the addresses and the factors from a parameter's record."""
    layout, names = RecordLayout.of(program), program.names
    lines = [f"{_address(program, x)} = load_int64(record, {layout.addresses[x]})" for x in program.tensors]
    lines += [f"{names[node]} = real(load_float64(record, {word}))" for node, word in layout.factors.items()]
    if program.streams:
        lines.append(f"step = np.int64(load_float64(record, {layout.factors[K]}))")
    return lines


def element_lines(program: Program, precision: Precision, nodes: Iterable[Node]) -> list[str]:
    """Load or compute those of the nodes that have a value for the element `i`."""
    lines = []
    for node in (node for node in nodes if node.level == Level.ELEMENT):
        if node.operands:
            value = _expression(node, program.names)
        elif node in program.packed:
            value = f"real(load_bfloat16({_address(program, node)}_halves, i - first))"
        else:
            value = f"real(load_{precision.stored(node)}({_address(program, node)}, i))"
        lines.append(f"{program.names[node]} = {value}")
    return lines


def store_lines(program: Program, precision: Precision) -> list[str]:
    """Write the new values of the element `i`."""
    lines = []
    for old, new in program.changes.items():
        own, value = _address(program, old), program.names[new]
        if old in program.packed:
            lines.append(f"store_float32({own}_floats, i - first, {value})")
        elif old in program.streams:
            lines.append(
                f"store_randomly_{precision.stored(old)}_{program.streams[old]}({own}, i, {value}, step)"
            )
        elif old.level == Level.ELEMENT:
            lines.append(f"store_{precision.stored(old)}({own}, i, {value})")
    return lines


def over_elements(program: Program, precision: Precision, inside: list[str], stores: bool) -> list[str]:
    """The loop from `start` to `stop` around the lines for one element; with 8-bit states, by blocks."""
    if not program.packed:
        return loop("i in range(start, stop)", inside)
    block = [f"end = min(stop, first + {BLOCK_SIZE})"]
    for own in (_address(program, node) for node in program.packed):
        block.append(f"{own}_block = {own} + first // {BLOCK_SIZE} * {BLOCK_BYTES}")
        block.append(f"read_codes({own}_halves, {own}_block)")
    block += loop("i in range(first, end)", inside)
    # Packing reads no memory, so a later block is fetched meanwhile.
    for node in (node for node in program.tensors if node.level == Level.ELEMENT):
        size = (
            BLOCK_BYTES
            if node in program.packed
            else BLOCK_SIZE * getattr(torch, precision.stored(node)).itemsize
        )
        ahead = f"{_address(program, node)} + (first // {BLOCK_SIZE} + {_BLOCKS_AHEAD}) * {size}"
        block += loop(f"line in range(0, {size}, {CACHE_LINE})", [f"prefetch({ahead} + line)"])
    changed = {_address(program, node): node for node in program.packed if stores and node in program.changes}
    block += loop(
        f"i in range(end - first, {BLOCK_SIZE})", [f"store_float32({own}_floats, i, 0)" for own in changed]
    )
    block += [f"write_format({own}_floats, {own}_block)" for own in changed]
    for own, node in changed.items():
        write = f"write_codes_{program.streams[node]}_{node.is_divisor:d}"
        block.append(f"{write}({own}_floats, {own}_block, first, step)")
    return loop(f"first in range(start, stop, {BLOCK_SIZE})", block)


def _address(program: Program, tensor: Node) -> str:
    return f"a{program.tensors.index(tensor)}"


def loop(head: str, body: list[str]) -> list[str]:
    return [f"for {head}:", *(f"    {line}" for line in body or ["pass"])]


def _expression(node: Node, names: dict[Node, str]) -> str:
    return OPERATIONS[node.op].numba.format(*(names[operand] for operand in node.operands))


@summing_helper
def _add_in_any_order(total: float, term: float) -> float:
    """An addition that LLVM may reorder, so that a sum vectorises. The rest of the rule is not reordered."""
    return total + term


def generate(arguments: str, lines: list[str], real: str) -> Generated:
    source = "\n".join([f"def generated({arguments}):", *(f"    {line}" for line in lines)])
    digest = hashlib.sha256(f"{real} {source}".encode()).hexdigest()[:32]
    scope: dict[str, Any] = {"__name__": __name__, "np": np, "inf": np.inf, "nan": np.nan}
    scope["real"] = getattr(np, real)
    for dtype, access in ACCESS.items():
        scope |= {f"{verb}_{dtype}": function for verb, function in access._asdict().items()}
    scope |= {name: getattr(cpu_fewer_bits, name) for name in ("read_codes", "write_format")}
    scope |= {"prefetch": prefetch, "stack_words": stack_words, "add_in_any_order": _add_in_any_order}
    for name, dtype, stream in re.findall(r"(store_randomly_(\w+)_(\d+))", source):
        scope[name] = cpu_fewer_bits.store_randomly(dtype, int(stream))
    for name, stream, is_divisor in re.findall(r"(write_codes_(\d+)_(\d))", source):
        scope[name] = cpu_fewer_bits.write_codes(int(stream), is_divisor == "1")
    exec(source, scope)  # made of fixed templates, numbered names and floats: no outside text
    return Generated(helper(scope["generated"], key=digest), digest)
