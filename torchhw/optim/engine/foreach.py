"""The back end for any device: each folded operation of a rule is one call of torch on a list of tensors.

An operation works in place if its first operand is not needed again. Nothing here reads a value from the
device, so a step never waits for it.

To move less memory, operations are first *folded* into those of torch's that do several at once. Here `s` is
a number and the rest are tensors. A folded node has `s` as its last operand.

| recorded | folded |
|---|---|
| `a + s * b` | `add(a, b, alpha=s)` |
| `a + s * b * c` | `addcmul(a, b, c, value=s)` |
| `a + s * b / c` | `addcdiv(a, b, c, value=s)` |
| `(1 - s) * a + s * b`, `a + s * (b - a)` | `lerp(a, b, s)` |
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchhw.optim.compiler.graph import ONE, G, Level, Node, Program, X, operation
from torchhw.optim.compiler.operations import COMPARISONS, OPERATIONS, replay
from torchhw.optim.compiler.shared_options import HALF_PRECISION
from torchhw.optim.engine.tensors import Precision, as_real, cut, part_size, parts_of, widest_float
from torchhw.runtime.torch_private import foreach

Row = list[Tensor]  # one tensor for each parameter
_ROUNDINGS = {op: dtype for dtype, op in HALF_PRECISION.items()}


class ForeachStep:
    """Steps parameters of one device and dtype."""

    def __init__(self, program: Program, params: Sequence[Tensor], precision: Precision) -> None:
        self.program, self.count, self.device = folded(program), len(params), params[0].device
        self.working: torch.dtype = getattr(torch, precision.working)
        nodes = self.program.nodes
        self.per_step = [node for node in nodes if node.level < Level.ELEMENT]
        self.per_element = [node for node in nodes if node.level == Level.ELEMENT and node.operands]
        self.last_reader = {
            x: node for node in self.per_element for x in node.operands if x.level == node.level
        }
        for _, result in self.program.updates:
            self.last_reader.pop(result, None)
        # An operation makes a temporary for each tensor of its list, so the lists have a limited size.
        self.batches: list[list[tuple[int, slice]]] = []  # of parameters' places, and rows of them
        room = 0
        for place, param in enumerate(params):
            for rows in parts_of(param):
                size = cut(param, rows, param).numel()
                if size > room or not self.batches:
                    self.batches.append([])
                    room = part_size(self.device)
                self.batches[-1].append((place, rows))
                room -= size

    def locate(self, tensors: list[Tensor]) -> bool:
        return True

    @torch.no_grad()
    def squared_norm(self, tensors: list[Tensor]) -> Tensor:
        gradients = _as_real(tensors[self.count : 2 * self.count])
        parts = [
            cut(gradients[place], rows, gradients[place]) for batch in self.batches for place, rows in batch
        ]
        norms = foreach("norm")(parts, 2, dtype=widest_float(self.device))
        return torch.stack(norms).square().sum()

    @torch.no_grad()
    def step(self, tensors: list[Tensor], settings: Mapping[str, Any]) -> None:
        program = self.program
        inputs = (*program.tensors, *program.scalar_states)
        rows = {x: _as_real(tensors[place * self.count :][: self.count]) for place, x in enumerate(inputs)}
        numbers: dict[Node, Any] = dict(zip(program.numbers, program.read_numbers(settings)))
        for node in program.device_numbers:
            numbers[node] = settings[node.name].to(self.device, self.working).reshape(())
        for scalar_states, places in self._by_scalar_states(rows).items():
            values = replay(
                self.per_step, numbers | dict(zip(program.scalar_states, scalar_states)), settings
            )
            for batch in self.batches:
                if own := [(place, part) for place, part in batch if place in places]:
                    parts = {
                        node: [cut(row[place], part, rows[X][place]) for place, part in own]
                        for node, row in rows.items()
                    }
                    self._run(parts, dict(values))

    def _by_scalar_states(self, rows: dict[Node, Row]) -> dict[tuple[float, ...], set[int]]:
        """Group the parameters by their counts of steps, on which factors such as `1 - b1**k` depend."""
        columns = [torch.stack(rows[node]).tolist() for node in self.program.scalar_states]
        places: dict[tuple[float, ...], set[int]] = defaultdict(set)
        for place in range(self.count):
            places[tuple(column[place] for column in columns)].add(place)
        return places

    def _run(self, rows: dict[Node, Row], values: dict[Node, Any]) -> None:
        for node in self.program.tensors:
            row = rows[node]
            values[node] = row if row[0].dtype == self.working else _copies(row, row, self.working)
        for node in self.per_element:
            operands = [values[operand] for operand in node.operands]
            spent = [self.last_reader.get(operand) is node for operand in node.operands]
            writable = [is_spent and x is not rows[G] for is_spent, x in zip(spent, operands)]
            values[node] = self._apply(node.op, operands, writable, rows[X])
            for operand, is_spent in zip(node.operands, spent):
                if is_spent:
                    values.pop(operand, None)
        _write_back([(rows[old], values[new]) for old, new in self.program.updates])

    def _apply(self, op: str, operands: list[Any], writable: list[bool], like: Row) -> Row:
        if op in _ROUNDINGS:
            return _copies(_copies(operands[0], like, _ROUNDINGS[op]), like, self.working)
        if op == "where" and isinstance(operands[0], float):
            return _copies(operands[1] if operands[0] else operands[2], like, self.working)
        if op in ("add", "mul") and writable[1] and not writable[0]:
            operands, writable = operands[::-1], writable[::-1]
        if not _has_list_form(op, operands):
            each = ([x[place] if isinstance(x, list) else x for x in operands] for place in range(len(like)))
            return [OPERATIONS[op].on_tensors(*own) for own in each]
        named = {}
        if op == "add_scaled":
            op, operands, named = "add", operands[:2], {"alpha": operands[2]}
        if not writable[0]:
            return list(foreach(op)(*operands, **named))
        foreach(f"{op}_")(*operands, **named)
        return operands[0]  # type: ignore[no-any-return]


def _has_list_form(op: str, operands: list[Any]) -> bool:
    has_device_number = any(isinstance(operand, Tensor) for operand in operands)
    if op in (*COMPARISONS, "where") or (has_device_number and op != "mul"):
        return False
    return isinstance(operands[0], list)


def _write_back(moves: list[tuple[Row, Any]]) -> None:
    """Copy each new value into its tensor.

    A new value may itself be one of the old tensors, as when a state keeps the previous x. Such a value is
    copied before anything is overwritten.
    """
    targets = [target for target, _ in moves]
    moves = [
        (target, _copies(value, value, value[0].dtype) if any(value is x for x in targets) else value)
        for target, value in moves
        if value is not target
    ]
    for target, value in moves:
        _assign(target, value)


def _copies(value: Any, like: Row, dtype: torch.dtype) -> Row:
    copies = [torch.empty_like(tensor, dtype=dtype) for tensor in like]
    _assign(copies, value)
    return copies


def _assign(target: Row, value: Row | Tensor | float) -> None:
    if isinstance(value, float):
        value = target[0].new_full((), value)
    foreach("copy_")(target, value if isinstance(value, list) else [value] * len(target))


def _as_real(row: Row) -> Row:
    return list(map(as_real, row)) if row[0].is_complex() else row


class _Scaled(NamedTuple):
    scale: Node
    tensor: Node


@cache
def folded(program: Program) -> Program:
    return program.rewritten(_Folder(program).fold)


class _Folder:
    def __init__(self, program: Program) -> None:
        uses = Counter(operand for node in program.nodes for operand in node.operands)
        uses.update(new for _, new in program.updates)
        # A node that is used twice must be computed as a tensor, so it cannot be folded into another.
        self.shared = {node for node, count in uses.items() if count > 1}
        self.done: dict[Node, Node] = {}

    def fold(self, node: Node) -> Node:
        if node.level != Level.ELEMENT or not node.operands:
            return node
        if node not in self.done:
            if node.op in ("add", "sub") and _all_tensors(node):
                self.done[node] = self._fold_sum(node)
            else:
                self.done[node] = operation(node.op, *map(self.fold, node.operands))
        return self.done[node]

    def _fold_sum(self, node: Node) -> Node:
        left, right = node.operands
        scale, added = self._scaled(right)
        if node.op == "sub":
            scale = operation("neg", scale)
        if added.op in ("mul", "div") and self._can_dissolve(added):
            return operation(f"addc{added.op}", self.fold(left), *map(self.fold, added.operands), scale)
        if added.op == "sub" and self._can_dissolve(added) and added.operands[1] is left:
            return operation("lerp", self.fold(left), self.fold(added.operands[0]), scale)
        kept = self._scaled(left)
        if scale is operation("sub", ONE, kept.scale) or kept.scale is operation("sub", ONE, scale):
            return operation("lerp", self.fold(kept.tensor), self.fold(added), scale)
        return operation("add_scaled", self.fold(left), self.fold(added), scale)

    def _can_dissolve(self, node: Node) -> bool:
        return node not in self.shared and _all_tensors(node)

    def _scaled(self, node: Node) -> _Scaled:
        """The node as a number times a tensor, with as much as possible in the number."""
        if (
            node in self.shared
            or node.op not in ("neg", "mul", "div")
            or node.operands[0].level != Level.ELEMENT
        ):
            return _Scaled(ONE, node)
        (scale, tensor), last = self._scaled(node.operands[0]), node.operands[-1]
        if node.op == "neg":
            return _Scaled(operation("neg", scale), tensor)
        if node.op == "mul" and last.level == Level.NUMBER:
            return _Scaled(last if scale is ONE else operation("mul", scale, last), tensor)
        return _Scaled(scale, operation(node.op, tensor, last))


def _all_tensors(node: Node) -> bool:
    return all(operand.level == Level.ELEMENT for operand in node.operands)
