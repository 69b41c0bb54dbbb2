"""The CPU back end for a rule with norms, sums, means or extremes: one compiled pass between each two.

A pass works out some reductions, and only the last one writes the weights and the states. So each computes
what it needs from their old values again, and no pass makes a temporary.
The reduced values are few, so between the passes numpy computes with them. That takes longer than a pass
over a small tensor, so small parameters of one shape go together, and each value has a first axis for them.

A parameter counts as a stack of matrices, whose rows are divided into *chunks* for the threads. A pass leaves
a partial result for each row, or for each column of each chunk, so the threads never change the rounding.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchhw.optim.compiler.graph import (
    COLUMNS,
    REDUCTIONS,
    ROWS,
    Level,
    Node,
    Program,
    in_order,
    takes_a_pass,
)
from torchhw.optim.compiler.operations import OPERATIONS
from torchhw.optim.engine.cpu import GRAIN, CpuStep, run_over_range
from torchhw.optim.engine.cpu_source import (
    buffer_lines,
    element_lines,
    generate,
    loop,
    over_elements,
    record_lines,
    store_lines,
)
from torchhw.optim.engine.tensors import Precision
from torchhw.runtime.jit import range_kernel

# A chunk has about this many elements, and at least this many rows. Each chunk leaves a partial result for
# every column, so short chunks would leave too many.
_CHUNK, _LEAST_CHUNK_ROWS = 32_768, 32
# If the rule reduces only whole tensors, their elements are cut into rows of this length, which is a
# whole number of 8-bit blocks.
_FLAT_ROW = 2048
# The most elements in parameters that go together. More would not stay in the cache between passes.
_MOST_TOGETHER = 2**20
_COMBINE = {"sum": "add_in_any_order", "mean": "add_in_any_order", "amax": "np.maximum", "amin": "np.minimum"}
_STARTS = {"sum": 0.0, "mean": 0.0, "amax": -math.inf, "amin": math.inf}
_UFUNCS: dict[str, Any] = {"sum": np.add, "mean": np.add, "amax": np.maximum, "amin": np.minimum}


class _Grid(NamedTuple):
    """The first words of a pass's job. The addresses of its records, inputs and outputs follow."""

    size: int  # of each parameter
    matrices: int  # in each parameter
    rows: int  # of each matrix
    columns: int
    chunk_rows: int
    chunks: int  # of each matrix

    @classmethod
    def of(cls, shape: torch.Size, has_rows: bool) -> "_Grid":
        *stack, rows, columns = shape if has_rows else (-(-shape.numel() // _FLAT_ROW), _FLAT_ROW)
        chunk_rows = max(_LEAST_CHUNK_ROWS, _CHUNK // max(1, columns))
        return cls(shape.numel(), math.prod(stack), rows, columns, chunk_rows, -(-rows // chunk_rows))


class _Pass(NamedTuple):
    before: tuple[Node, ...]  # the reduced values that can be worked out just before it
    inputs: tuple[Node, ...]  # the reduced values that it reads
    reductions: tuple[Node, ...]
    kernel: Any


class _Job:
    """The arrays with which one pass runs on some parameters of one shape. They are made once."""

    def __init__(
        self, each: _Pass, shape: torch.Size, has_rows: bool, records: np.ndarray, dtype: str
    ) -> None:
        self.each, self.shape, self.records = each, (len(records), *shape), records
        grid, stack = _Grid.of(shape, has_rows), self.shape[:-2] if has_rows else self.shape[:1]
        self.ones = (len(records), *[1] * (len(stack) + 1))  # the shape of one number for each parameter

        def array(rows: int, columns: int, dtype: str = "float64") -> np.ndarray:
            return np.empty((*stack, rows, columns), dtype)

        self.inputs = {
            x: array(1, grid.columns, dtype) if x.axes == COLUMNS else array(grid.rows if x.axes else 1, 1)
            for x in each.inputs
        }
        self.outputs = {
            x: array(grid.chunks, grid.columns, dtype) if x.dim == -2 else array(grid.rows, 1)
            for x in each.reductions
        }
        arrays = (records, *self.inputs.values(), *self.outputs.values())
        self.words = np.array([*grid, *(array.ctypes.data for array in arrays)], np.int64)
        chunks = math.prod(stack) * grid.chunks
        self.range = chunks, 1 + GRAIN * chunks // max(1, 2 * math.prod(self.shape)), self.words.ctypes.data

    def run(self, values: dict[Node, Any]) -> None:
        """Run the pass, and add its reductions to `values`."""
        for node in self.each.before:
            values[node] = _compute(node, values)
        for node, array in self.inputs.items():
            array[...] = values[node]
        for node, output in self.outputs.items():
            if node.dim == -2:
                output.fill(_STARTS[node.op])
        run_over_range(self.each.kernel, *self.range)
        for node, output in self.outputs.items():
            values[node] = _reduce(node, output, self.shape)


class ReducingStep(CpuStep):
    """Steps contiguous real parameters of one dtype."""

    def __init__(self, program: Program, params: Sequence[Tensor], precision: Precision) -> None:
        super().__init__(program, params, precision)
        passes, self.count = _passes(program, precision), len(params)
        by_shape = defaultdict(list)
        for place, param in enumerate(params):
            by_shape[param.shape].append(place)
        self.together = []  # the places of parameters that go together, and their jobs
        for shape, alike in by_shape.items():
            most = max(1, _MOST_TOGETHER // max(1, shape.numel()))
            for places in np.split(np.array(alike), range(most, len(alike), most)):
                records = self.table_address + places * self.table.records.strides[0]
                jobs = [_Job(each, shape, program.has_rows, records, precision.working) for each in passes]
                self.together.append((places, jobs))
        self.factors = self.table.records[:, self.table.layout.first_factor :].view(np.float64).T

    @np.errstate(all="ignore")
    def step(self, tensors: list[Tensor], settings: Mapping[str, Any]) -> None:
        program = self.program
        self.advance(self.table.records, program.read_numbers(settings))
        reduced_states = {
            node: [x.numpy() for x in tensors[row * self.count :][: self.count]]
            for row, node in enumerate(program.tensors)
            if node.level == Level.REDUCED
        }
        for places, jobs in self.together:
            ones = jobs[0].ones
            values = dict(zip(program.factors, self.factors[:, places].reshape(-1, *ones)))
            for node, arrays in reduced_states.items():
                stacked = np.array([arrays[place] for place in places])
                values[node] = stacked if node.axes else stacked.reshape(ones)
            for job in jobs:
                job.run(values)
            for node, arrays in reduced_states.items():
                for place, value in zip(places, values[program.changes.get(node, node)]):
                    arrays[place][...] = value


def _compute(node: Node, values: dict[Node, Any]) -> Any:
    if node.op in REDUCTIONS:
        operand = values[node.operands[0]]
        return _reduce(node, operand, operand.shape)
    return OPERATIONS[node.op].on_numbers(*map(values.get, node.operands))


def _reduce(node: Node, parts: np.ndarray, shape: tuple[int, ...]) -> Any:
    """Finish a reduction of tensors stacked in this shape, from their elements or from partial results."""
    axes = node.dim or tuple(range(1, parts.ndim))
    total = _UFUNCS[node.op].reduce(parts, axes, keepdims=True, initial=_STARTS[node.op])
    return total / (shape[node.dim] if node.dim else math.prod(shape[1:])) if node.op == "mean" else total


@cache
def _passes(program: Program, precision: Precision) -> list[_Pass]:
    waits_for: dict[Node, int] = {}  # how many passes must run before each node's value is known
    for node in program.nodes:
        waits_for[node] = max(map(waits_for.__getitem__, node.operands), default=0) + takes_a_pass(node)
    passes, last = [], max(waits_for.values())
    not_elements = {node for node in program.nodes if node.level < Level.ELEMENT}
    computed = [node for node in program.nodes if node.level == Level.REDUCED and node.operands]
    new_elements = [new for old, new in program.changes.items() if old.level == Level.ELEMENT]
    for turn in range(last + 1):
        before = tuple(x for x in computed if waits_for[x] == turn and not takes_a_pass(x))
        reductions = tuple(x for x in computed if waits_for[x] == turn + 1 and takes_a_pass(x))
        results = new_elements if turn == last else [node.operands[0] for node in reductions]
        elements = in_order(results, not_elements)
        read = {*results, *(operand for node in elements for operand in node.operands)}
        inputs = tuple(node for node in program.nodes if node in read and node.level == Level.REDUCED)
        lines = _source(program, precision, inputs, elements, reductions)
        kernel = _kernel(*generate("first_chunk, last_chunk, job", lines, precision.working))
        passes.append(_Pass(before, inputs, reductions, kernel))
    return passes


def _kernel(function: Any, digest: str) -> Any:
    def run_pass(start: int, stop: int, job: int) -> None:
        function(start, stop, job)

    return range_kernel(run_pass, key=digest)


def _source(
    program: Program,
    precision: Precision,
    inputs: Sequence[Node],
    elements: Sequence[Node],
    reductions: Sequence[Node],
) -> list[str]:
    """The code of one pass. The pass without reductions is the last, which stores the new values.

    Its loops go over the chunks, a chunk's rows, and a row's elements `i`. Rows are numbered through all the
    matrices of all the parameters. The array of the input or reduction `v7` is at the address `v7_at`.
    """
    names, working = program.names, precision.working
    before_row, inside, after_row = [], ["column = i - start"], []
    for node in inputs:
        name = names[node]
        if node.axes == COLUMNS:
            inside.append(f"{name} = load_{working}({name}_at, matrix * columns + column)")
        else:
            before_row.append(
                f"{name} = real(load_float64({name}_at, {'row' if node.axes == ROWS else 'matrix'}))"
            )
    inside += element_lines(program, precision, elements)
    for node in reductions:
        name, combine, value = names[node], _COMBINE[node.op], names[node.operands[0]]
        if node.dim == -2:  # each column's partial result stays in memory
            place = f"{name}_at, chunk * columns + column"
            inside.append(f"store_{working}({place}, {combine}(load_{working}({place}), {value}))")
        else:  # and a row's in a variable, until the row is done
            before_row.append(f"{name} = real({_STARTS[node.op]})")
            inside.append(f"{name} = {combine}({name}, {value})")
            after_row.append(f"store_float64({name}_at, row, {name})")
    if not reductions:
        inside += store_lines(program, precision)

    row = ["start = (row - param * matrices * rows) * columns", "stop = min(start + columns, size)"]
    row += [*before_row, *over_elements(program, precision, inside, stores=not reductions), *after_row]
    chunk = ["matrix = chunk // chunks", "param = matrix // matrices", "record = load_int64(records, param)"]
    chunk += [*record_lines(program), "first_row = matrix * rows + chunk % chunks * chunk_rows"]
    chunk += loop("row in range(first_row, min(first_row + chunk_rows, (matrix + 1) * rows))", row)
    words = [*_Grid._fields, "records", *(f"{names[node]}_at" for node in (*inputs, *reductions))]
    job = [f"{word} = load_int64(job, {place})" for place, word in enumerate(words)]
    return job + buffer_lines(program) + loop("chunk in range(first_chunk, last_chunk)", chunk)
