"""A recorded rule, as a graph of nodes.

A node is an input, a constant, or an operation on other nodes. Equal nodes are one object, so `is` compares
formulas, and what a rule writes twice is computed once. `x - lr * g` is `sub(X, mul(G, lr))`.

A rule that is not recorded is a graph too: one `call` node, and a `result` node for each value that it
returns. So the shared options are put around it as they are around any other.
"""

from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cache, cached_property, reduce
from operator import or_
from typing import Any

# A reduced value may have one number for each row of the parameter, or one for each column. These flags say
# which. The last marks a state whose shape has nothing to do with the parameter's.
ROWS, COLUMNS, ANY_SHAPE = 1, 2, 4
REDUCTIONS = ("sum", "mean", "amax", "amin")
PACKED = "_8bit"
BLOCK_SIZE, BLOCK_BYTES = 256, 260  # of an 8-bit state: see engine/fewer_bits.py
_MOST_MULTIPLIED = 8  # whole powers up to this become products, which vectorise


class Level(IntEnum):
    """How often a node's value has to be worked out. An operation has its operands' highest level."""

    NUMBER = 0  # once a step, by the host and in float64, as torch does
    DEVICE_NUMBER = 1  # once a step, on the device, since the host would have to wait to read it
    REDUCED = 2  # once a step for each parameter, or for each of its rows or columns, such as a norm
    ELEMENT = 3  # for every element, in the parameter's precision but at least float32


@dataclass(frozen=True, eq=False)
class Node:
    op: str  # a key of OPERATIONS, or the kind of an input
    level: Level
    operands: tuple["Node", ...] = ()
    name: str = ""  # an input's key in the optimizer's state or in its group
    index: int | None = None  # a place in a tuple, in a call's results or in a rule's states
    dim: int | None = None  # along which a reduction goes, or None for all
    value: float = 0.0  # of a constant; the start of a scalar state
    axes: int = 0  # for a reduced value, ROWS, COLUMNS or 0 if it is one number
    function: Any = None  # of a call or a matrix function
    # How many bits a state is stored in. 32 stands for the precision of the arithmetic.
    bits: int = 32
    is_divisor: bool = False  # for a state in fewer bits: whether a smaller value makes a longer step

    @property
    def key(self) -> str:
        """The key in the optimizer's state.

        An 8-bit state has a key of its own, so that torch's optimizers cannot mistake its codes for floats.
        """
        return self.name + PACKED if self.bits == 8 else self.name


_node = cache(Node)
X, G = _node("parameter", Level.ELEMENT), _node("gradient", Level.ELEMENT)


def state(name: str) -> Node:
    """A state with the parameter's shape."""
    return _node("state", Level.ELEMENT, name=name)


def reduced_state(name: str, axes: int) -> Node:
    """A state of another shape than the parameter's, such as one number for each row."""
    return _node("state", Level.REDUCED, name=name, axes=axes)


def narrow_state(name: str, bits: int, index: int, is_divisor: bool) -> Node:
    """The rule's state at this index, stored in 16 or 8 bits."""
    return _node("state", Level.ELEMENT, name=name, bits=bits, index=index, is_divisor=is_divisor)


def scalar_state(name: str, start: float) -> Node:
    """A state of one number for each parameter, such as its count of steps. It stays on the host."""
    return _node("scalar_state", Level.NUMBER, name=name, value=start)


def setting(name: str, index: int | None = None, level: Level = Level.NUMBER) -> Node:
    """A hyperparameter."""
    return _node("setting", level, name=name, index=index)


def constant(value: float) -> Node:
    return _node("constant", Level.NUMBER, value=float(value))


ZERO, ONE = constant(0), constant(1)
NOTHING = _node("nothing", Level.NUMBER)  # in a call, for a state that is not kept
STEPS_TAKEN = scalar_state("step", 0.0)


def operation(op: str, *operands: Node) -> Node:
    """The node for an operation, in the form that is cheapest to run."""
    first, last = operands[0], operands[-1]
    if op == "pow" and last.op == "constant":
        if last.value == 0.5:
            return operation("sqrt", first)
        if last.value in range(1, _MOST_MULTIPLIED + 1):
            lower = constant(last.value - 1)
            return first if last is ONE else operation("mul", operation("pow", first, lower), first)
    if op == "div" and first.level > last.level and last.level == Level.NUMBER:
        # Multiplying by the reciprocal takes one division for each step, instead of one for each element.
        return operation("mul", first, operation("div", ONE, last))
    if op in ("add", "mul", "maximum", "minimum") and first.level < last.level:
        operands = (last, first)  # torch's list operations take the tensors first
    level, axes = max(operand.level for operand in operands), reduce(or_, (x.axes for x in operands))
    if level == Level.ELEMENT or axes == ROWS | COLUMNS:
        return _node(op, Level.ELEMENT, operands)
    return _node(op, level, operands, axes=axes)


def reduction(op: str, operand: Node, dim: int | None) -> Node:
    """One of `REDUCTIONS` over all elements, or along the dimension -1 or -2, which it keeps."""
    axes = ROWS | COLUMNS if operand.level == Level.ELEMENT else operand.axes
    remaining = {None: 0, -1: ROWS, -2: COLUMNS}[dim]
    return _node(op, Level.REDUCED, (operand,), dim=dim, axes=axes & remaining)


K = operation("add", STEPS_TAKEN, ONE)


def call(function: Callable[..., Any], operands: Iterable[Node], levels: Iterable[Level]) -> list[Node]:
    """The results of `function(values of the operands, settings)`, which have these levels."""
    called = Node("call", Level.ELEMENT, tuple(operands), function=function)
    return [Node("result", level, (called,), index=index) for index, level in enumerate(levels)]


def matrix(function: Callable[..., Any], operands: Iterable[Node]) -> Node:
    """`function(a stack of tensors, *numbers)`, which gives a stack of the same shape."""
    return _node("matrix", Level.ELEMENT, tuple(operands), function=function)


def takes_a_pass(node: Node) -> bool:
    """Whether it is a reduction that has to visit every element."""
    return node.op in REDUCTIONS and node.operands[0].level == Level.ELEMENT


def in_order(results: Iterable[Node], known: Container[Node] = ()) -> tuple[Node, ...]:
    """Every node that `results` need beyond those that are `known`, each after its operands."""
    ordered: dict[Node, None] = {}

    def visit(node: Node) -> None:
        if node not in ordered and node not in known:
            # Visit the first operand last. It is then the newest temporary, which this node may overwrite.
            for operand in reversed(node.operands):
                visit(operand)
            ordered[node] = None

    for result in results:
        visit(result)
    return tuple(ordered)


@dataclass(frozen=True)
class Program:
    """What a step does: each of `updates` is an input (X first, then the states) and its new value.

    A back end gets a parameter's tensors in the order of `tensors`, followed by `scalar_states`.
    """

    updates: tuple[tuple[Node, Node], ...]
    rounds_weights_randomly: bool = False
    ndim: int | None = None  # set if the program suits only parameters with this many dimensions

    @cached_property
    def nodes(self) -> tuple[Node, ...]:
        """All nodes, in the order in which to compute them.

        The states come before x, so that the list operations can update them in place.
        """
        return in_order(new for _, new in reversed(self.updates))

    @cached_property
    def names(self) -> dict[Node, str]:
        """Each node's variable in generated code."""
        return {node: f"v{place}" for place, node in enumerate(self.nodes)}

    @cached_property
    def calls_rule(self) -> bool:
        """Whether it calls the rule itself, instead of holding a recording of it."""
        return any(node.op == "call" for node in self.nodes)

    @cached_property
    def matrix_functions(self) -> tuple[Node, ...]:
        return tuple(node for node in self.nodes if node.op == "matrix")

    @cached_property
    def is_elementwise(self) -> bool:
        reduces = any(node.level == Level.REDUCED for node in (*self.nodes, *self.states))
        return not (reduces or self.calls_rule or self.matrix_functions)

    @cached_property
    def has_rows(self) -> bool:
        """Whether it tells rows and columns apart, instead of reducing only whole tensors."""
        return any(node.axes or node.dim for node in self.nodes)

    @cached_property
    def states(self) -> tuple[Node, ...]:
        return tuple(old for old, _ in self.updates if old.op == "state")

    @cached_property
    def scalar_states(self) -> tuple[Node, ...]:
        return tuple(old for old, _ in self.updates if old.op == "scalar_state")

    @cached_property
    def tensors(self) -> tuple[Node, ...]:
        return (X, G, *self.states)

    @cached_property
    def state_keys(self) -> tuple[str, ...]:
        return tuple(node.key for node in (*self.states, *self.scalar_states))

    @cached_property
    def changes(self) -> dict[Node, Node]:
        """The new value of each tensor that has to be written."""
        return {old: new for old, new in self.updates if old.level >= Level.REDUCED and new is not old}

    @cached_property
    def streams(self) -> dict[Node, int]:
        """The stream of random bits for each tensor that is rounded stochastically."""
        streams = {X: 0} if self.rounds_weights_randomly else {}
        return streams | {node: 1 + (node.index or 0) for node in self.states if node.bits < 32}

    @cached_property
    def packed(self) -> tuple[Node, ...]:
        """The states that are stored in blocks of 8-bit codes."""
        return tuple(node for node in self.states if node.bits == 8)

    @cached_property
    def numbers(self) -> tuple[Node, ...]:
        """The hyperparameters that the host reads."""
        return tuple(node for node in self.nodes if node.op == "setting" and node.level == Level.NUMBER)

    @cached_property
    def device_numbers(self) -> tuple[Node, ...]:
        return tuple(node for node in self.nodes if node.op == "setting" and node.level > Level.NUMBER)

    @cached_property
    def factors(self) -> tuple[Node, ...]:
        """The numbers that the host hands to a kernel, such as `1 - b1` and `1 / (1 - b1**k)`."""
        read = [operand for node in self.nodes if node.level > Level.NUMBER for operand in node.operands]
        read += [*self.changes.values(), *([K] if self.streams else [])]
        return tuple(dict.fromkeys(x for x in read if x.level == Level.NUMBER))

    def read_numbers(self, settings: Mapping[str, Any]) -> tuple[float, ...]:
        """The values of `numbers`."""
        return tuple(
            [
                float(settings[node.name] if node.index is None else settings[node.name][node.index])
                for node in self.numbers
            ]
        )

    def rewritten(self, rewrite: Callable[[Node], Node]) -> "Program":
        """A copy of the program with `rewrite` applied to each new value."""
        return replace(self, updates=tuple((old, rewrite(new)) for old, new in self.updates))

    def substituted(self, replacements: Mapping[Node, Node]) -> "Program":
        """The program that reads other formulas in place of some nodes."""
        built: dict[Node, Node] = {}
        for node in self.nodes:
            operands = [built[operand] for operand in node.operands]
            if node in replacements:
                built[node] = replacements[node]
            elif node.op == "matrix":
                built[node] = matrix(node.function, operands)
            elif node.op in ("call", "result"):
                built[node] = replace(node, operands=tuple(operands))
            elif node.op in REDUCTIONS:
                built[node] = reduction(node.op, operands[0], node.dim)
            else:
                built[node] = operation(node.op, *operands) if operands else node
        return self.rewritten(built.__getitem__)
