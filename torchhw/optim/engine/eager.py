"""The eager back end: it runs a program node by node, on one parameter at a time, with torch's functions.

With a program that calls the rule, this is the definition of a step, against which the others are checked.
It takes tensors in any form. A sparse gradient is made dense and a sharded tensor is gathered, since such a
rule may look at the whole tensor.

Each operation makes a temporary. So under a recorded rule, a large parameter is stepped in parts: first each
reduction is gathered from all the parts, and then each part is written.
"""

from collections.abc import Collection, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from torchhw.optim.compiler.graph import STEPS_TAKEN, G, Level, Node, Program, X, in_order, takes_a_pass
from torchhw.optim.compiler.operations import reduced, replay
from torchhw.optim.compiler.stand_ins import real_shape, state_dtype
from torchhw.optim.engine.fewer_bits import store_randomly, unpacked
from torchhw.optim.engine.tensors import (
    as_real,
    cut,
    first_place,
    gathered,
    local_part,
    parts_of,
    scattered,
    widest_float,
)
from torchhw.runtime.torch_private import with_function_overrides

Settings = Mapping[str, Any]
Values = dict[Node, Any]


class EagerStep:
    """Steps `count` parameters. With `lazy`, elements that a sparse gradient lacks are left as they are."""

    def __init__(self, program: Program, count: int, lazy: bool = False) -> None:
        self.program, self.count, self.lazy = program, count, lazy

    def locate(self, tensors: list[Tensor]) -> bool:
        return True

    @torch.no_grad()
    def squared_norm(self, tensors: list[Tensor]) -> Tensor:
        params, gradients = tensors[: self.count], tensors[self.count : 2 * self.count]
        wholes = (as_real(_dense(local_part(gradient, param))) for param, gradient in zip(params, gradients))
        parts = (cut(whole, rows, whole) for whole in wholes for rows in parts_of(whole))
        return torch.stack([part.to(widest_float(part.device)).square().sum() for part in parts]).sum()

    def step(self, tensors: list[Tensor], settings: Settings) -> None:
        with torch.no_grad(), with_function_overrides(), without_autocast(tensors[0].device):
            for place in range(self.count):
                self.step_one(tensors[place :: self.count], settings)

    def step_one(self, tensors: list[Tensor], settings: Settings, places: Tensor | int = 0) -> None:
        """Step one parameter.

        If the tensors hold only some of its elements, `places` gives their positions for the random bits.
        """
        program, (param, gradient, *_) = self.program, tensors
        stored = dict(zip((*program.tensors, *program.scalar_states), tensors))
        known = {node: stored[node].item() for node in program.scalar_states}
        for node in program.numbers:
            value = settings[node.name] if node.index is None else settings[node.name][node.index]
            is_on_a_device = isinstance(value, Tensor) and not value.is_cpu  # where reading it would wait
            known[node] = value.reshape(()).to(param.device) if is_on_a_device else float(value)

        is_opaque = program.calls_rule or program.matrix_functions or param.is_complex()
        if (
            is_opaque
            or gradient.layout != torch.strided
            or isinstance(places, Tensor)
            or len(parts := parts_of(param)) == 1
        ):
            values = self._compute(dict(program.updates).values(), stored, known, settings)
            self._write(stored, stored, values, places)
            return
        known = self._reduced_values(stored, known, settings, parts)
        elements = {old: new for old, new in program.changes.items() if old.level == Level.ELEMENT}
        for rows in parts:
            part, own = _cut_all(stored, rows, param), _cut_all(known, rows, param)
            self._write(
                elements,
                part,
                self._compute(elements.values(), part, own, settings),
                first_place(rows, param),
            )
        self._write(stored.keys() - elements.keys(), stored, known, 0)

    def _reduced_values(
        self, stored: Values, known: Values, settings: Settings, parts: list[slice]
    ) -> Values:
        """`known`, with the value of each node that is not one number for every element."""
        param = stored[X]
        known = known | {node: x.clone() for node, x in stored.items() if node.level == Level.REDUCED}
        for node in self.program.nodes:
            if takes_a_pass(node):
                (operand,), partial_results = node.operands, []
                for rows in parts:
                    part, own = _cut_all(stored, rows, param), _cut_all(known, rows, param)
                    partial_results.append(
                        reduced(node, self._compute([operand], part, own, settings)[operand])
                    )
                known[node] = _joined(
                    node, partial_results, [len(param[rows]) / len(param) for rows in parts]
                )
            elif node.level < Level.ELEMENT:
                known = replay([node], known, settings)
        return known

    def _compute(
        self, results: Collection[Node], stored: Values, known: Values, settings: Settings
    ) -> Values:
        """Compute these nodes, reading each input that they need whole, dense and in at least float32."""
        param, nodes, inputs = stored[X], in_order(results, known), {}
        for node in filter(stored.__contains__, nodes):
            whole = _dense(gathered(unpacked(stored[node], param)))
            inputs[node] = as_real(
                whole.to(state_dtype(param.dtype)) if node.level == Level.ELEMENT else whole
            )
        values = replay(nodes, known | inputs, settings, keeping={*results, *known})
        # A result that is one of the inputs has to be copied before that input is overwritten.
        return values | {node: inputs[node].clone() for node in results if node in inputs}

    def _write(self, olds: Iterable[Node], stored: Values, values: Values, places: Tensor | int) -> None:
        """Store the new value of each of these inputs."""
        program, param, gradient = self.program, stored[X], stored[G]
        moves = _entries_of(gradient) if self.lazy and gradient.layout != torch.strided else None
        updates = dict(program.updates)
        for old in (old for old in olds if updates.get(old, old) is not old):
            target, new = stored[old], values[updates[old]]
            if old.level == Level.NUMBER:
                target.fill_(float(new))
                continue
            new = _in_the_form_of(param if old.level == Level.ELEMENT else target, new)
            if old.level == Level.ELEMENT:
                new = scattered(new if moves is None else new.where(moves, unpacked(target, param)), param)
            if old in program.streams:
                target, new, step = (
                    local_part(target, param),
                    local_part(new, param),
                    int(values[updates[STEPS_TAKEN]]),
                )
                store_randomly(target, new, step, program.streams[old], old.is_divisor, places)
            else:
                target.copy_(new)


def _cut_all(values: Values, rows: slice, param: Tensor) -> Values:
    return {node: cut(value, rows, param) for node, value in values.items()}


def _joined(node: Node, partial_results: list[Tensor], shares: list[float]) -> Any:
    """A reduction, from its result for each part and that part's share of the rows."""
    if node.dim not in (None, -partial_results[0].dim()):  # each row has a result of its own
        return torch.cat(partial_results)
    if node.op == "mean":
        return sum(result * share for result, share in zip(partial_results, shares))
    return getattr(torch.stack(partial_results), node.op)(0)


def _in_the_form_of(old: Tensor, result: Tensor | float) -> Tensor:
    """Give a result the shape of the tensor that it replaces.

    A rule works on real numbers even for a complex parameter, and may return one number for all elements.
    """
    shape = real_shape(old)
    if isinstance(result, Tensor):
        new = result.to(old.device)
    else:
        new = torch.full((), result, dtype=state_dtype(old.dtype).to_real(), device=old.device)
    new = new.reshape(shape) if new.numel() == shape.numel() else new.expand(shape)
    return torch.view_as_complex(new.contiguous()) if old.is_complex() else new


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    """Autocast would run a rule's matrix products in half precision."""
    is_on = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if is_on else nullcontext()


def _dense(tensor: Tensor) -> Tensor:
    return tensor if tensor.layout == torch.strided else tensor.to_dense()


def _entries_of(sparse: Tensor) -> Tensor:
    """True where a sparse tensor has an entry, even one of zero."""
    mask = torch.zeros(sparse.shape, dtype=torch.bool, device=sparse.device)
    mask[tuple((sparse if sparse.is_sparse else sparse.to_sparse_coo()).coalesce().indices())] = True
    return mask
