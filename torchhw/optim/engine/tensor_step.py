"""The back end for any device: each operation of a rule is one `torch._foreach_*` call on all tensors.

Nothing here reads a value from the device, so a step never waits for it.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchhw.optim.engine.recording import Program
from torchhw.optim.symbols import COMPARISONS, OPERATIONS, Constant, Symbol


class TensorBatch:
    """Steps parameters of one device and dtype."""

    def __init__(self, params: Sequence[Tensor]) -> None:
        self.count = len(params)
        self.is_complex = params[0].is_complex()

    @torch.no_grad()
    def step(self, program: Program, tensors: list[Tensor], numbers: list[Any]) -> None:
        rows = [tensors[start : start + self.count] for start in range(0, len(tensors), self.count)]
        columns_by_k: dict[int, list[int]] = defaultdict(list)
        if program.k is None:
            columns_by_k[0] = list(range(self.count))
        else:
            counters = rows.pop()  # always on the CPU
            counts = torch.stack(counters) + 1
            torch._foreach_copy_(counters, counts.unbind())
            for column, k in enumerate(counts.tolist()):
                columns_by_k[k].append(column)
        if self.is_complex:
            rows = [[torch.view_as_real(tensor) for tensor in row] for row in rows]
        numbers = [number.reshape(()) if isinstance(number, Tensor) else float(number) for number in numbers]
        for k, columns in columns_by_k.items():
            _run(program, [[row[column] for column in columns] for row in rows], float(k), numbers)


def _run(program: Program, rows: list[list[Tensor]], k: float, numbers: list[Any]) -> None:
    values: dict[int, Any] = {id(program.k): k, **dict(zip(map(id, program.numbers), numbers))}
    values |= dict(zip(map(id, program.tensors), rows))
    if rows[0][0].element_size() < 4:
        for symbol, row in zip(program.tensors[:2], rows):
            values[id(symbol)] = _copies(row, torch.float32)

    last_use = {id(operand): symbol for symbol in program.operations for operand in symbol.operands}
    for result in program.results:
        last_use.pop(id(result), None)
    for symbol in program.operations:
        operands = [x.value if isinstance(x, Constant) else values[id(x)] for x in symbol.operands]
        spent = [last_use.get(id(x)) is symbol and x.elementwise for x in symbol.operands]
        writable = [is_spent and x is not rows[1] for is_spent, x in zip(spent, operands)]
        values[id(symbol)] = _apply(symbol, operands, writable)
        for operand, is_spent in zip(symbol.operands, spent):
            if is_spent:
                values.pop(id(operand), None)

    targets = [rows[0], *rows[2:]]
    moves = [(target, values[id(result)]) for target, result in zip(targets, program.results)]
    # A result that lies in another target's memory must be read before that target is written.
    moves = [
        (target, _copies(value, value[0].dtype) if any(value is other for other in targets) else value)
        for target, value in moves
        if value is not target
    ]
    for target, value in moves:
        torch._foreach_copy_(target, value)


def _copies(tensors: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    copies = [torch.empty_like(tensor, dtype=dtype) for tensor in tensors]
    torch._foreach_copy_(copies, tensors)
    return copies


def _apply(symbol: Symbol, operands: list[Any], writable: list[bool]) -> Any:
    eager = OPERATIONS[symbol.name].eager
    if not symbol.elementwise:
        number = eager(*operands)
        return float(number) if isinstance(number, Tensor) and number.is_cpu else number
    if symbol.name in ("add", "mul") and writable[1] and not writable[0]:
        operands, writable = operands[::-1], writable[::-1]
    on_device = any(isinstance(operand, Tensor) and not operand.is_cpu for operand in operands)
    listed = symbol.name not in (*COMPARISONS, "where") and (not on_device or symbol.name == "mul")
    if listed and isinstance(operands[0], list):
        first, *rest = (float(x) if isinstance(x, Tensor) and x.is_cpu else x for x in operands)
        if not writable[0]:
            return list(getattr(torch, f"_foreach_{symbol.name}")(first, *rest))
        getattr(torch, f"_foreach_{symbol.name}_")(first, *rest)
        return first
    # torch has no list form of this operation.
    like = next(operand for operand in operands if isinstance(operand, list))
    return [
        eager(*(x[index] if isinstance(x, list) else x for x in operands)).to(tensor.dtype)
        for index, tensor in enumerate(like)
    ]
