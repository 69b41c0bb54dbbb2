"""Folding a rule's operations into those of torch that do several at once, to move less memory.

| recorded | folded |
|---|---|
| `a + s * b` | `add(a, b, alpha=s)` |
| `a + s * b * c` | `addcmul(a, b, c, value=s)` |
| `a + s * b / c` | `addcdiv(a, b, c, value=s)` |
| `(1 - s) * a + s * b`, `a + s * (b - a)` | `lerp(a, b, s)` |

Here `s` is a number and the rest are tensors. A folded node has `s` as its last operand.
"""

from collections import Counter
from functools import cache
from typing import NamedTuple

from torchhw.optim.engine.nodes import ONE, Level, Node, Program, operation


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
        self.shared = {node for node, count in uses.items() if count > 1}  # these have to exist as tensors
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
