"""What can be read off a recorded rule without running it."""

from functools import cache

from torchhw.optim.compiler import graph
from torchhw.optim.compiler.graph import ONE, ZERO, G, Level, Node, Program, X, operation

_LR = graph.setting("lr")


@cache
def rests_at_zero_gradient(program: Program) -> bool:
    """Whether a gradient of zero leaves x and its states as they are, as with GD and AdaGrad."""
    simplest: dict[Node, Node] = {}
    for node in program.nodes:
        operands = [simplest[operand] for operand in node.operands]
        simplest[node] = _without_zeros(node.op, operands) if operands else ZERO if node is G else node
    return all(simplest[new] is old for old, new in program.changes.items())


def _without_zeros(op: str, operands: list[Node]) -> Node:
    first, last = operands[0], operands[-1]
    if op in ("add", "sub") and last is ZERO:
        return first
    if op == "add" and first is ZERO:
        return last
    keeps_zero = op in ("div", "neg", "abs", "sqrt", "sign", "tanh")
    if (op == "mul" and ZERO in operands) or (keeps_zero and first is ZERO):
        return ZERO
    return operation(op, *operands)


@cache
def effective_rate(program: Program) -> Node | None:
    """The factor on the gradient: `rate` in `x -= rate * direction`, or None if the step has no such form.

    A *direction* is as large a part of the formula as is linear in the gradient, x and the states, and free
    of `lr`: the gradient itself, Momentum's velocity, or Adam's corrected mean.
    """
    linear: set[Node] = set()
    with_gradient, with_lr = {G}, {_LR}
    rates: dict[Node, Node] = {}  # each node's factor on a direction, if it has one
    for node in program.nodes:
        for marked in (with_gradient, with_lr):
            if not marked.isdisjoint(node.operands):
                marked.add(node)
        if _is_linear(node, linear):
            linear.add(node)
        if node in linear and node in with_gradient and node not in with_lr:
            rates[node] = ONE
        elif rate := _rate_from_operands(node, rates):
            rates[node] = rate
    rate = rates.get(dict(program.updates)[X])
    return rate and operation("neg", rate)


def _is_linear(node: Node, linear: set[Node]) -> bool:
    if not node.operands:
        return node.level == Level.ELEMENT
    if node.op == "mul":
        return node.operands[0] in linear and node.operands[1].level == Level.NUMBER
    if node.op == "where":
        return node.operands[0].level == Level.NUMBER and linear.issuperset(node.operands[1:])
    return node.op in ("add", "sub", "neg") and linear.issuperset(node.operands)


def _rate_from_operands(node: Node, rates: dict[Node, Node]) -> Node | None:
    operands = node.operands
    has_rate = [operand in rates for operand in operands]
    if node.op in ("add", "sub", "neg") and any(has_rate):
        return operation(node.op, *(rates.get(operand, ZERO) for operand in operands))
    if node.op == "where" and any(has_rate[1:]):
        return operation("where", operands[0], *(rates.get(operand, ZERO) for operand in operands[1:]))
    if (node.op == "mul" and sum(has_rate) == 1) or (node.op == "div" and has_rate == [True, False]):
        return operation(node.op, *(rates.get(operand, operand) for operand in operands))
    return None
