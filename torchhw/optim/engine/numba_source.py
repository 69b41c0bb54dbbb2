"""Turning a recorded rule into one numba loop over raw memory."""

import hashlib
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from torchhw.optim.engine.recording import Program
from torchhw.optim.symbols import COMPARISONS, OPERATIONS, Symbol
from torchhw.runtime.intrinsics import ACCESS
from torchhw.runtime.jit import helper


class Update(NamedTuple):
    """`run(table, column, start, stop, k, numbers)` applies a rule to elements `start:stop` of one tensor.

    `table[:, column]` holds the addresses of its x, g and states. A kernel that calls `run` adds
    `digest` to its own name, which keys its cache.
    """

    run: Callable[..., None]
    digest: str


@cache
def compile_update(program: Program, stored: str) -> Update:
    """`stored` is the type of x and g in memory. State and arithmetic are at least float32."""
    working = "float64" if stored == "float64" else "float32"
    source = _source(program)
    digest = hashlib.sha256(f"{stored} {source}".encode()).hexdigest()[:32]
    scope: dict[str, Any] = {"__name__": __name__, "np": np, "inf": np.inf, "nan": np.nan}
    scope["real"] = getattr(np, working)
    scope["load"], scope["store"] = ACCESS[stored]
    scope["load_state"], scope["store_state"] = ACCESS[working]
    exec(source, scope)  # made of OPERATIONS' templates, numbered names and floats: no outside text
    scope["update"].__qualname__ = f"update_{digest}"  # numba links compiled functions by name
    return Update(helper(scope["update"]), digest)


def _source(program: Program) -> str:
    names = {id(symbol): f"v{index}" for index, symbol in enumerate(program.operations)}

    def name(symbol: Symbol) -> str:
        return names.get(id(symbol), symbol.name)

    before = [f"a{row} = table[{row}, column]" for row in range(len(program.tensors))]
    inside = [
        f"t{row} = {'load' if row < 2 else 'load_state'}(a{row}, i)" for row in range(len(program.tensors))
    ]
    for symbol in program.operations:
        operands = [name(operand) for operand in symbol.operands]
        for position, operand in enumerate(symbol.operands):
            if symbol.elementwise and not operand.elementwise:
                before.append(f"{name(symbol)}_{position} = real({operands[position]})")
                operands[position] = f"{name(symbol)}_{position}"
        value = OPERATIONS[symbol.name].source.format(*operands)
        if symbol.name in COMPARISONS:
            value = f"real({value})"
        (inside if symbol.elementwise else before).append(f"{name(symbol)} = {value}")
    x, *states = program.results
    inside.append(f"store(a0, i, {name(x)})")
    changed = [(row, state) for row, state in enumerate(states, 2) if state is not program.tensors[row]]
    inside += [f"store_state(a{row}, i, {name(state)})" for row, state in changed]
    return "\n".join(
        [
            "def update(table, column, start, stop, k, numbers):",
            *(f"    {line}" for line in before),
            "    for i in range(start, stop):",
            *(f"        {line}" for line in inside),
        ]
    )
