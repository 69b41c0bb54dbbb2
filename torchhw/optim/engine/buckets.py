"""A bucket: parameters that one call of a back end steps together.

A kernel checks no bounds. So each step first confirms that the bucket `fits`: that every tensor still has the
type, shape and strides for which the bucket was made. Its other methods are those of a `Backend`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from torchhw.optim.compiler.graph import G, Node, Program, X, in_order
from torchhw.optim.compiler.operations import replay
from torchhw.optim.compiler.stand_ins import state_dtype
from torchhw.optim.engine.backends import choose_route
from torchhw.optim.engine.eager import EagerStep, without_autocast
from torchhw.optim.engine.tensors import Precision, is_plain, staged
from torchhw.runtime.scratch import scratch
from torchhw.runtime.torch_private import layout_check, public_layout_check


class Bucket:
    """Parameters whose tensors go straight to the back end, without a copy."""

    def __init__(self, program: Program, tensors: list[Tensor], count: int, backend: str, lr: Any) -> None:
        self.program, self.fits = program, layout_check(tensors)
        precision, plain = Precision.of(tensors[0], tensors[count]), all(map(is_plain, tensors))
        chosen = choose_route(program, precision, tensors[0].device, plain, backend, lr).make(tensors[:count])
        self.backend = chosen
        self.locate, self.squared_norm, self.step = chosen.locate, chosen.squared_norm, chosen.step


class EagerBucket(EagerStep):
    """One parameter, whose tensors may have any form."""

    def __init__(self, program: Program, tensors: list[Tensor], lazy: bool) -> None:
        super().__init__(program, 1, lazy)
        self.fits = public_layout_check(tensors)


class StagedBucket:
    """Parameters that are sharded or oddly laid out. Each step stages them, and writes the copies back."""

    def __init__(self, program: Program, tensors: list[Tensor], count: int, backend: str, lr: Any) -> None:
        self.program, self.fits = program, layout_check(tensors)
        self.count, self.backend_name, self.lr = count, backend, lr
        self.inner: Bucket | None = None

    def locate(self, tensors: list[Tensor]) -> bool:
        return True

    def squared_norm(self, tensors: list[Tensor]) -> Tensor:
        bucket, ready, _ = self._stage(tensors)
        return bucket.squared_norm(ready)

    def step(self, tensors: list[Tensor], settings: Mapping[str, Any]) -> None:
        bucket, ready, copies = self._stage(tensors)
        bucket.step(ready, settings)
        with torch.no_grad():
            for original, copy in copies:
                original.copy_(copy)

    def _stage(self, tensors: list[Tensor]) -> tuple[Bucket, list[Tensor], list[tuple[Tensor, Tensor]]]:
        ready, copies = list(tensors), []
        scalar_states_start = len(self.program.tensors) * self.count
        for place in range(self.count):
            own = slice(place, scalar_states_start, self.count)
            pairs = staged(tensors[own], row_major=bool(self.program.streams))
            ready[own] = [tensor for _, tensor in pairs]
            for node, (original, tensor) in zip(self.program.tensors, pairs):
                if tensor is not original and node is not G:
                    copies.append((original, tensor))
        if self.inner is None or not self.inner.fits(*ready):
            self.inner = Bucket(self.program, ready, self.count, self.backend_name, self.lr)
        self.inner.locate(ready)
        return self.inner, ready, copies


class MatrixBucket:
    """Tensors of one shape, under a rule such as Muon's. Products of small matrices are quicker in a stack.

    One elementwise pass writes the matrix function's inputs into a stack, as if they were parameters. The
    function takes the whole stack. A second pass then reads its results as if they were the gradients.
    """

    def __init__(self, program: Program, tensors: list[Tensor], count: int, backend: str, lr: Any) -> None:
        self.program, self.count, self.fits = program, count, layout_check(tensors)
        self.before, self.after = (StagedBucket(half, [], count, backend, lr) for half in halves_of(program))

    def locate(self, tensors: list[Tensor]) -> bool:
        return True

    def squared_norm(self, tensors: list[Tensor]) -> Tensor:
        return self.before.squared_norm(self._first_pass(tensors)[1])

    @torch.no_grad()
    def step(self, tensors: list[Tensor], settings: Mapping[str, Any]) -> None:
        stack, first_tensors = self._first_pass(tensors)
        self.before.step(first_tensors, settings)
        (node,) = self.program.matrix_functions
        values = replay(in_order(node.operands[1:]), {}, settings)
        with without_autocast(stack.device):
            results = node.function(stack, *(values[number] for number in node.operands[1:]))
        own = self._by_node(tensors) | {G: results.unbind()}
        self.after.step(_tensors_for(self.after.program, own), settings)

    def _first_pass(self, tensors: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        own = self._by_node(tensors)
        first = own[X][0]
        stack = scratch("stack", (self.count, *first.shape), state_dtype(first.dtype), first.device)
        # Both passes would advance the count of steps, so the first gets a copy of it.
        own |= {node: [each.clone() for each in own[node]] for node in self.program.scalar_states}
        return stack, _tensors_for(self.before.program, own | {X: stack.unbind()})

    def _by_node(self, tensors: list[Tensor]) -> dict[Node, Sequence[Tensor]]:
        nodes = (*self.program.tensors, *self.program.scalar_states)
        return {node: tensors[place * self.count :][: self.count] for place, node in enumerate(nodes)}


@cache
def halves_of(program: Program) -> tuple[Program, Program]:
    """Split a program at its matrix function. The first half may read g but not x, and the second only x."""
    (node,) = program.matrix_functions
    later = {old for old, new in program.updates if node in in_order([new])}
    before = [(X, node.operands[0]), *((old, new) for old, new in program.updates if old not in later)]
    after = [(old, new) for old, new in program.updates if old in later or old in program.scalar_states]
    return Program(tuple(before)), replace(program, updates=tuple(after)).substituted({node: G})


def _tensors_for(program: Program, by_node: Mapping[Node, Sequence[Tensor]]) -> list[Tensor]:
    return [tensor for node in (*program.tensors, *program.scalar_states) for tensor in by_node[node]]
