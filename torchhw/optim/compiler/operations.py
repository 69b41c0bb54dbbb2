"""The elementwise operations that a rule can be made of, how each back end spells them, and `replay`,
which computes a graph's nodes one by one with torch's functions.
"""

import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchhw.optim.compiler.graph import REDUCTIONS, Node


class Operation(NamedTuple):
    numba: str  # source, in which `real` is the type of the arithmetic
    triton: str  # source, which may call the functions of gpu_functions.py
    on_numbers: Callable[..., Any]  # numpy's, which give NaN where Python's would raise
    on_tensors: Callable[..., Any]  # where at least one operand is a tensor

    @property
    def arity(self) -> int:
        """How many operands it takes."""
        return sum(f"{{{place}}}" in self.numba for place in range(3))


def _filling(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Wrap a torch function so that it also takes Python's numbers.

    Each number is filled into a tensor on the device. Copying it there would make the host wait.
    """

    def on_tensors(*operands: Any) -> Tensor:
        like = next(operand for operand in operands if isinstance(operand, Tensor))
        tensors = (x if isinstance(x, Tensor) else like.new_full((), x) for x in operands)
        return function(*tensors).to(like.dtype)

    return on_tensors


def _comparison(name: str, sign: str) -> Operation:
    """True is 1 and false is 0, in the type of the arithmetic."""
    compare = getattr(operator, name)
    return Operation(
        f"real({{0}} {sign} {{1}})",
        f"({{0}} {sign} {{1}}).to({{0}}.dtype)",
        lambda a, b: 1.0 * compare(a, b),
        _filling(compare),
    )


COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
OPERATIONS = {
    "add": Operation("{0} + {1}", "{0} + {1}", operator.add, operator.add),
    "sub": Operation("{0} - {1}", "{0} - {1}", operator.sub, operator.sub),
    "mul": Operation("{0} * {1}", "{0} * {1}", operator.mul, operator.mul),
    "div": Operation("{0} / {1}", "divide({0}, {1})", np.divide, operator.truediv),
    "pow": Operation("{0} ** {1}", "power({0}, {1})", np.power, operator.pow),
    "neg": Operation("-{0}", "-{0}", operator.neg, operator.neg),
    "abs": Operation("abs({0})", "tl.abs({0})", abs, torch.abs),
    "sqrt": Operation("np.sqrt({0})", "square_root({0})", np.sqrt, torch.sqrt),
    "exp": Operation("np.exp({0})", "tl.exp({0}.to(tl.float64)).to({0}.dtype)", np.exp, torch.exp),
    "log": Operation("np.log({0})", "tl.log({0}.to(tl.float64)).to({0}.dtype)", np.log, torch.log),
    "tanh": Operation("np.tanh({0})", "hyperbolic_tangent({0})", np.tanh, torch.tanh),
    "sign": Operation(
        "real({0} > 0) - real({0} < 0)",
        "({0} > 0).to({0}.dtype) - ({0} < 0).to({0}.dtype)",
        lambda x: 1.0 * (x > 0) - (x < 0),
        torch.sign,
    ),
    "maximum": Operation(
        "np.maximum({0}, {1})",
        "tl.where({0} != {0}, {0}, tl.where({0} > {1}, {0}, {1}))",
        np.maximum,
        _filling(torch.maximum),
    ),
    "minimum": Operation(
        "np.minimum({0}, {1})",
        "tl.where({0} != {0}, {0}, tl.where({0} < {1}, {0}, {1}))",
        np.minimum,
        _filling(torch.minimum),
    ),
    "where": Operation(
        "{1} if {0} else {2}",
        "tl.where({0} != 0, {1}, {2})",
        np.where,
        _filling(lambda test, a, b: torch.where(test != 0, a, b)),
    ),
    **{name: _comparison(name, sign) for name, sign in COMPARISONS.items()},
}
RULES_MAY_USE = frozenset(OPERATIONS)
# The shared options also round to the dtype in which a value is stored.
OPERATIONS |= {
    "round_float32": Operation("np.float32({0})", "{0}.to(tl.float32)", np.float32, Tensor.float),
    "round_float16": Operation(
        "rounded_float16({0})", "{0}.to(tl.float16).to(tl.float32)", np.float16, lambda x: x.half().float()
    ),
    "round_bfloat16": Operation(
        "rounded_bfloat16({0})",
        "widen_bfloat16(narrow_bfloat16({0}))",
        lambda x: torch.tensor(x).bfloat16(),
        lambda x: x.bfloat16().float(),
    ),
}


def evaluate(op: str, operands: list[Any]) -> Any:
    """One operation on Python floats, which may be mixed with tensors."""
    for operand in operands:
        if type(operand) is not float:
            return OPERATIONS[op].on_tensors(*operands)
    return float(OPERATIONS[op].on_numbers(*operands))


def reduced(node: Node, value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return getattr(value, node.op)() if node.dim is None else getattr(value, node.op)(node.dim, True)


def replay(
    ordered: Sequence[Node],
    inputs: Mapping[Node, Any],
    settings: Mapping[str, Any],
    keeping: Collection[Node] | None = None,
) -> dict[Node, Any]:
    """The value of each node, given those of x, g and the states. Tensors broadcast, settings too.

    With `keeping`, the other values are let go once they have been used, to save memory.
    """
    values = dict(inputs)
    last_readers = {x: node for node in ordered for x in node.operands if x not in keeping} if keeping else {}
    with np.errstate(all="ignore"):
        for node in ordered:
            if node.op == "call":
                values[node] = node.function([values[operand] for operand in node.operands], settings)
            elif node.op == "matrix":
                matrix, *numbers = (values[operand] for operand in node.operands)
                values[node] = node.function(matrix[None], *numbers)[0].to(matrix.dtype, copy=True)
            elif node.op == "result":
                values[node] = values[node.operands[0]][node.index]
            elif node.op in REDUCTIONS:
                values[node] = reduced(node, values[node.operands[0]])
            elif node.operands:
                values[node] = evaluate(node.op, [values[operand] for operand in node.operands])
            elif node.op in ("constant", "nothing"):
                values[node] = node.value if node.op == "constant" else None
            elif node not in values:
                value = settings[node.name] if node.index is None else settings[node.name][node.index]
                values[node] = value if isinstance(value, Tensor) else float(value)
            for operand in node.operands if last_readers else ():
                if last_readers.get(operand) is node:
                    values.pop(operand, None)
    return values
