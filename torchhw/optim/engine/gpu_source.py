"""Writing a recorded rule as a Triton kernel, in which each program steps one *tile* of one tensor.

`owners[tile]` is the tile's record in the table. The kernel has two copies of the rule. A whole tile of
tensors that all lie on 16-byte boundaries takes the first, whose loads and stores are 128 bits wide. A
tensor's last tile, and a misaligned view, take the second, which is masked and promises nothing.

The factors come as arguments, so that a step whose tensors have not moved sends nothing to the device. Only
if they differ between the parameters are they read from the records.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from torchhw.optim.compiler.graph import BLOCK_BYTES, BLOCK_SIZE, G, K, Level, Node, Program
from torchhw.optim.compiler.operations import OPERATIONS
from torchhw.optim.engine.address_table import SIZE, START, RecordLayout
from torchhw.optim.engine.fewer_bits import (
    ROUNDINGS,
    Integers,
    block_format,
    decode,
    encode,
    extents,
    random_bits,
)
from torchhw.optim.engine.tensors import Precision

# This gives each thread eight numbers, which fill a 128-bit load even in half precision.
TILE, WARPS = 1024, 4
_POINTER_TYPES = {"float32": "*fp32", "float64": "*fp64"}
_INTEGER_FUNCTIONS = {
    "where": "tl.where({0}, {1}, {2})",
    "minimum": "tl.minimum({0}, {1})",
    "maximum": "tl.maximum({0}, {1})",
    "int": "{0}.to(tl.int32)",
}
_TABLE_ARGUMENTS = {"table": "*i64", "owners": "*i32"}


class KernelSource(NamedTuple):
    text: str
    arguments: tuple[tuple[str, str], ...]  # each one's name and Triton type


def step_source(program: Program, precision: Precision) -> KernelSource:
    """`kernel(table, owners, factors_differ, *factors as the bits of float64, *device numbers)`."""
    layout = RecordLayout.of(program)
    names = program.names
    arguments = _TABLE_ARGUMENTS | {"factors_differ": "i32"}
    lines = _find_tile(layout, program.tensors, in_rows=bool(program.packed))
    for node, word in layout.factors.items():
        arguments[f"factor{word}"] = "i64"
        bits = f"tl.load(record + {word}, mask=factors_differ != 0, other=factor{word}.to(tl.int64))"
        lines.append(f"{names[node]} = {bits}.to(tl.float64, bitcast=True).to(tl.{precision.working})")
        if node is K and program.streams:
            lines.append(f"step = ({bits}.to(tl.float64, bitcast=True).to(tl.int64) & 0xFFFF).to(tl.int32)")
            lines.append("places = (first & 0xFFFF).to(tl.int32) + lanes")
    for place, node in enumerate(program.device_numbers):
        arguments[f"number{place}"] = _POINTER_TYPES[precision.working]
        lines.append(f"{names[node]} = tl.load(number{place})")
    on_device = (node for node in program.nodes if node.level == Level.DEVICE_NUMBER and node.operands)
    lines += [f"{names[node]} = {_expression(node, names)}" for node in on_device]

    def body(whole: bool) -> list[str]:
        branch = _Branch(layout, precision, whole)
        for node in filter(names.__contains__, program.tensors):
            branch.load(node, names[node])
        computed = (node for node in program.nodes if node.level == Level.ELEMENT and node.operands)
        branch.lines += [f"{names[node]} = {_expression(node, names)}" for node in computed]
        for old, new in program.changes.items():
            branch.store(old, names[new], program.streams.get(old))
        return branch.lines or ["pass"]

    return _kernel(arguments, lines + _whole_or_masked(layout, program.tensors, body))


def squares_source(program: Program, precision: Precision) -> KernelSource:
    """`kernel(table, owners, sums)` writes each tile's sum of squared gradients, in float64."""
    layout = RecordLayout.of(program)

    def body(whole: bool) -> list[str]:
        branch = _Branch(layout, precision, whole)
        branch.load(G, "g")
        return [*branch.lines, "g = g.to(tl.float64)", "tl.store(sums + tile, tl.reduce(g * g, 0, plus))"]

    arguments = _TABLE_ARGUMENTS | {"sums": "*fp64"}
    return _kernel(arguments, _find_tile(layout, [G]) + _whole_or_masked(layout, [G], body))


class _Branch:
    """The lines of one of the kernel's two branches, and how it reads and writes its elements."""

    def __init__(self, layout: RecordLayout, precision: Precision, whole: bool) -> None:
        self.layout, self.precision, self.whole = layout, precision, whole
        self.lines: list[str] = []

    def load(self, tensor: Node, name: str) -> None:
        if tensor.bits == 8:
            parts = (
                self._integers(f"{self._load(*part)}.to(tl.int32)") for part in self._block_parts(tensor)
            )
            loaded = f"{(decode(*parts) << 16).value}.to(tl.float32, bitcast=True)"
        else:
            loaded = self._load(self._pointers(tensor), "lanes < left")
        self.lines.append(
            f"{name} = {_widened(loaded, self.precision.stored(tensor), self.precision.working)}"
        )

    def store(self, tensor: Node, value: str, stream: int | None) -> None:
        """With a `stream` of random bits, it rounds stochastically."""
        stored = self.precision.stored(tensor)
        if stream is None:
            return self._store(self._pointers(tensor), "lanes < left", _narrowed(value, stored))
        noise = random_bits(self._integers("places"), self._integers("step"), stream)
        bits = self._integers(f"{value}.to(tl.float32).to(tl.int32, bitcast=True)")
        if tensor.bits != 8:
            halves = ROUNDINGS[stored](bits, self._integers(f"{value} == {value}"), noise).value
            as_stored = ".to(tl.float16, bitcast=True)" if stored == "float16" else ""
            return self._store(self._pointers(tensor), "lanes < left", f"{halves}.to(tl.uint16){as_stored}")
        bits = bits.where(self._integers("lanes < left"), 0)
        upper = bits >> 16 & 0xFFFF
        maxima = (self._integers(f"tl.reduce({x.value}, 1, larger, keep_dims=True)") for x in extents(upper))
        header = block_format(*maxima)
        for part, values in zip(
            self._block_parts(tensor),
            (encode(upper, bits & 0xFFFF, noise, *header, tensor.is_divisor), *header),
        ):
            self._store(*part, values.value)

    def _load(self, pointers: str, mask: str) -> str:
        return f"tl.load({pointers})" if self.whole else f"tl.load({pointers}, mask={mask}, other=0)"

    def _store(self, pointers: str, mask: str, value: str) -> None:
        self.lines.append(f"tl.store({pointers}, {value}{'' if self.whole else f', mask={mask}'})")

    def _pointers(self, tensor: Node) -> str:
        stored = self.precision.stored(tensor).replace("bfloat16", "uint16")
        pointer = f"address{self.layout.addresses[tensor]}.to(tl.pointer_type(tl.{stored}))"
        if self.whole:
            return f"tl.multiple_of({pointer} + first, 16) + lanes"
        return f"{pointer} + first + lanes"

    def _block_parts(self, tensor: Node) -> list[tuple[str, str]]:
        """The pointers and masks of a packed state's codes, offsets and layouts. Each row is a block."""
        address, exists = f"address{self.layout.addresses[tensor]}", f"rows * {BLOCK_SIZE} < left"
        blocks = f"{address}.to(tl.pointer_type(tl.uint8)) + first // {BLOCK_SIZE} * {BLOCK_BYTES}"
        blocks = f"(tl.multiple_of({blocks}, 4) + rows * {BLOCK_BYTES})"
        header = f"({blocks} + {BLOCK_SIZE}).to(tl.pointer_type(tl.uint16))"
        return [(f"{blocks} + columns", exists), (header, exists), (f"{header} + 1", exists)]

    def _integers(self, expression: str) -> Any:
        return Integers(self._assign(expression), self._write)

    def _write(self, name: str, *operands: Any) -> str:
        return self._assign(_INTEGER_FUNCTIONS.get(name, f"{{0}} {name} {{1}}").format(*operands))

    def _assign(self, expression: str) -> str:
        name = f"{'whole' if self.whole else 'masked'}{len(self.lines)}"
        self.lines.append(f"{name} = {expression}")
        return name


def _widened(value: str, stored: str, working: str) -> str:
    return f"{f'widen_bfloat16({value})' if stored == 'bfloat16' else value}.to(tl.{working})"


def _narrowed(value: str, stored: str) -> str:
    return f"narrow_bfloat16({value})" if stored == "bfloat16" else f"{value}.to(tl.{stored})"


def _expression(node: Node, names: dict[Node, str]) -> str:
    return OPERATIONS[node.op].triton.format(*(names[operand] for operand in node.operands))


def _find_tile(layout: RecordLayout, tensors: Iterable[Node], in_rows: bool = False) -> list[str]:
    words = [layout.addresses[tensor] for tensor in tensors]
    lanes = [f"lanes = tl.arange(0, {TILE})"]
    if in_rows:
        lanes = [
            f"rows = tl.arange(0, {TILE // BLOCK_SIZE})[:, None]",
            f"columns = tl.arange(0, {BLOCK_SIZE})[None, :]",
        ]
        lanes.append(f"lanes = rows * {BLOCK_SIZE} + columns")
    return [
        "tile = tl.program_id(0)",
        f"record = table + tl.load(owners + tile) * {layout.words}",
        f"first = tile.to(tl.int64) * {TILE} - tl.load(record + {START})",
        f"left = tl.load(record + {SIZE}) - first",
        *lanes,
        *(f"address{word} = tl.load(record + {word})" for word in words),
    ]


def _whole_or_masked(
    layout: RecordLayout, tensors: Iterable[Node], body: Callable[[bool], list[str]]
) -> list[str]:
    addresses = " | ".join(f"address{layout.addresses[tensor]}" for tensor in tensors)
    test = f"if (left >= {TILE}) & (({addresses}) % 16 == 0):"
    return [test, *_indented(body(True)), "else:", *_indented(body(False))]


def _kernel(arguments: dict[str, str], lines: list[str]) -> KernelSource:
    text = "\n".join([f"def torchhw_kernel({', '.join(arguments)}):", *_indented(lines), ""])
    return KernelSource(text, tuple(arguments.items()))


def _indented(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]
