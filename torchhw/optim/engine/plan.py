"""A plan: the buckets into which a group's parameters are sorted.

Sorting takes far longer than a small step, so a plan is kept from step to step. Users may change anything in
between: an option, a parameter's `.data`, a state, or which parameters have a gradient. So each step asks
`Options.hold` and `Plan.work` whether the plan is still right, and makes a new one if it is not.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from operator import is_
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from torchhw.errors import InputError
from torchhw.optim.compiler.analysis import rests_at_zero_gradient
from torchhw.optim.compiler.graph import Level, Program
from torchhw.optim.compiler.recording import Recorder
from torchhw.optim.compiler.shared_options import SharedOptions, with_shared_options
from torchhw.optim.engine.buckets import Bucket, EagerBucket, MatrixBucket, StagedBucket
from torchhw.optim.engine.sparse import SparseBlocksBucket, SparseBucket, sparse_bucket
from torchhw.optim.engine.state import OptimizerState, conform
from torchhw.optim.engine.tensors import is_plain, is_sharded, needs_staging, sharding_of
from torchhw.runtime.torch_private import layout_check

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
# The most elements in a stack of matrices. On the CPU, a larger one would not fit in the cache. On a GPU the
# limit only bounds the temporaries.
_STACK_ON_THE_CPU, _STACK_ELSEWHERE = 2**20, 2**26
AnyBucket = Bucket | EagerBucket | MatrixBucket | StagedBucket | SparseBucket | SparseBlocksBucket
Work = list[tuple[AnyBucket, list[Tensor]]]  # each bucket, and its tensors in this step


class Options(Protocol):
    """What a plan needs to know of a group's options."""

    recorder: Recorder
    shared: SharedOptions

    def rule_for(self, group: Mapping[str, Any], param: Tensor) -> Program: ...

    def hold(self, group: Mapping[str, Any]) -> bool: ...


class _Kind(NamedTuple):
    """What the parameters of a bucket have in common."""

    program: Program
    way: Literal["direct", "staged", "stacked", "sparse", "eager"]
    most_together: int  # the most parameters in one bucket, or 0 for no limit
    form: Hashable = None  # their device, dtypes and whatever else must agree


class Plan:
    """The buckets for those parameters of a group that have a gradient."""

    def __init__(
        self,
        group: Mapping[str, Any],
        params: list[Tensor],
        state: OptimizerState,
        options: Options,
        backend: str,
        last: "Plan | None",
    ) -> None:
        self.params, self.members, self.options = list(params), list(group["params"]), options
        # Each bucket, with the places of its parameters in `params`, or None if it has them all.
        self.buckets: list[tuple[AnyBucket, list[int] | None]] = []
        # Looking at a parameter is the slow part of planning, so the last plan hands on what it learnt.
        self.kinds: dict[Tensor, tuple[_Kind, Callable[..., bool]]] = {}
        if last and _same(self.members, last.members):
            self.kinds = last.kinds

        self._in_memory = _in_memory(self.members)
        self._addresses = list(map(Tensor.data_ptr, self._in_memory))
        self._turns = _turns(self._in_memory)
        # In a mixture of experts, other parameters of the same shapes have a gradient in each step. They can
        # reuse the buckets, unless that could put two that share memory together, or mix up shardings.
        self._interchangeable = (
            len(set(self.members)) == len(self.members)
            and not any(self._turns.values())
            and not any(map(is_sharded, self.members))
        )
        self._sort(group, state, backend)

    def work(
        self, group: Mapping[str, Any], params: list[Tensor], gradients: list[Tensor], state: OptimizerState
    ) -> Work:
        """This step's work, or none if the plan no longer holds."""
        if len(params) != len(self.params):
            return []
        if not all(map(is_, params, self.params)):
            if not (self._interchangeable and _same(group["params"], self.members)):
                return []
            self.params = list(params)
        work, moved = [], False
        for bucket, places in self.buckets:
            if places is None:
                tensors = _flat(bucket.program, params, gradients, state)
            else:
                tensors = _flat(
                    bucket.program, [params[i] for i in places], [gradients[i] for i in places], state
                )
            if not bucket.fits(*tensors):
                return []
            moved |= bucket.locate(tensors)
            work.append((bucket, tensors))
        return [] if moved and self._shares_memory_anew() else work

    def _shares_memory_anew(self) -> bool:
        """Whether the parameters overlap in another way than when they were sorted, as after tying two."""
        addresses = list(map(Tensor.data_ptr, self._in_memory))
        if addresses == self._addresses:
            return False
        self._addresses = addresses
        return _turns(self._in_memory) != self._turns

    def _sort(self, group: Mapping[str, Any], state: OptimizerState, backend: str) -> None:
        places_by_kind: dict[tuple[int, _Kind], list[int]] = defaultdict(list)
        # A parameter that is listed twice still takes one step.
        for param, place in {param: place for place, param in enumerate(self.params)}.items():
            assert param.grad is not None
            kind = self._kind(group, param, param.grad, state)
            places_by_kind[self._turns.get(param, 0), kind].append(place)

        # Parameters that share memory take turns: two in one bucket would lose each other's updates.
        for (_, kind), all_places in sorted(places_by_kind.items(), key=lambda item: item[0][0]):
            most = kind.most_together or len(all_places)
            for places in (all_places[start : start + most] for start in range(0, len(all_places), most)):
                params = [self.params[place] for place in places]
                tensors = _flat(kind.program, params, [param.grad for param in params], state)
                bucket = self._bucket(kind, group, tensors, len(params), backend)
                self.buckets.append((bucket, None if len(places) == len(self.params) else places))

    def _kind(
        self, group: Mapping[str, Any], param: Tensor, gradient: Tensor, state: OptimizerState
    ) -> _Kind:
        """Decide what kind of bucket a parameter needs, and give it any states that it lacks."""
        rule, shared, recorder = (
            self.options.rule_for(group, param),
            self.options.shared,
            self.options.recorder,
        )
        program = with_shared_options(rule, shared, param.dtype.to_real())
        if param in self.kinds:
            kind, fits = self.kinds[param]
            if kind.program is program and fits(*_flat(program, [param], [gradient], state)):
                return kind
        _require_steppable(param, gradient, program)
        if program.state_keys:
            conform(state[param], param, program, partial(recorder.starts_by_key, group))
        if gradient.layout != torch.strided:
            # The average moves in every row, so with a sparse gradient it is left to `follow_with_average`.
            program = with_shared_options(rule, shared._replace(averages=False), param.dtype.to_real())
            return _Kind(program, "sparse" if rule.is_elementwise else "eager", most_together=1)
        if rule.matrix_functions and not is_sharded(param):
            most = max(1, (_STACK_ON_THE_CPU if param.is_cpu else _STACK_ELSEWHERE) // max(1, param.numel()))
            return _Kind(program, "stacked", most, (param.device, param.dtype, gradient.dtype, param.shape))
        if rule.calls_rule:
            return _Kind(program, "eager", most_together=1)

        tensors = _flat(program, [param], [gradient], state)
        own = [x for x, node in zip(tensors, program.tensors) if node.level == Level.ELEMENT]
        staged = needs_staging(own, row_major=bool(program.streams) or not rule.is_elementwise)
        if not rule.is_elementwise and (staged or param.is_complex()):
            return _Kind(program, "eager", most_together=1)  # a reduction needs all shards, and their shape
        alike = param.device, param.dtype, gradient.dtype, all(map(is_plain, own)), sharding_of(param)
        kind = _Kind(program, "staged" if staged else "direct", 0, alike)
        self.kinds[param] = kind, layout_check(tensors)
        return kind

    def _bucket(
        self, kind: _Kind, group: Mapping[str, Any], tensors: list[Tensor], count: int, backend: str
    ) -> AnyBucket:
        program, shared, lr = kind.program, self.options.shared, group["lr"]
        if kind.way == "eager":
            return EagerBucket(program, tensors, shared.lazy)
        if kind.way != "sparse":
            make = Bucket if kind.way == "direct" else StagedBucket if kind.way == "staged" else MatrixBucket
            return make(program, tensors, count, backend, lr)
        rests = not shared.decays and rests_at_zero_gradient(self.options.rule_for(group, tensors[0]))
        return sparse_bucket(program, tensors, rests, shared.lazy, backend, lr)


def _same(these: list[Tensor], those: list[Tensor]) -> bool:
    return len(these) == len(those) and all(map(is_, these, those))


def _flat(program: Program, params: list[Tensor], gradients: list[Any], state: OptimizerState) -> list[Any]:
    tensors = params + gradients
    if program.state_keys:
        states = list(map(state.__getitem__, params))
        tensors += [own.get(key) for key in program.state_keys for own in states]
    return tensors


def _require_steppable(param: Tensor, gradient: Tensor, program: Program) -> None:
    if param.dtype.to_real() not in _DTYPES or param.layout != torch.strided:
        raise InputError(f"cannot optimize a parameter of dtype {param.dtype} and layout {param.layout}")
    if param.is_complex() and program.streams:
        raise InputError("state_bits must be 32 for complex parameters; put them in a group of their own")
    if gradient.shape != param.shape:
        raise InputError(
            f"a parameter of shape {tuple(param.shape)} has a gradient of shape {tuple(gradient.shape)}"
        )
    if gradient.layout != torch.strided and is_sharded(param):
        raise InputError("cannot step a sharded parameter whose gradient is sparse")


def sharing_memory(params: list[Tensor]) -> set[Tensor]:
    """The parameters whose memory overlaps that of another."""
    found: set[Tensor] = set()
    reach, farthest = 0, None
    for param in sorted(filter(Tensor.data_ptr, dict.fromkeys(_in_memory(params))), key=Tensor.data_ptr):
        if farthest is not None and param.data_ptr() < reach:
            found |= {param, farthest}
        if (end := param.data_ptr() + _span(param)) > reach:
            reach, farthest = end, param
    return found


def _in_memory(params: list[Tensor]) -> list[Tensor]:
    return [param for param in params if is_plain(param) and param.layout == torch.strided]


def _turns(params: list[Tensor]) -> dict[Tensor, int]:
    """A turn for each parameter, from 0, such that those with the same turn do not overlap in memory."""
    turns = dict.fromkeys(params, 0)
    ends: list[int] = []  # for each turn, the address at which its last parameter ends
    for param in sorted(filter(Tensor.data_ptr, turns), key=Tensor.data_ptr):
        start = param.data_ptr()
        turns[param] = turn = next((turn for turn, end in enumerate(ends) if end <= start), len(ends))
        ends[turn : turn + 1] = [start + _span(param)]
    return turns


def _span(tensor: Tensor) -> int:
    """How many bytes of memory a tensor stretches over, including any gaps."""
    if tensor.is_contiguous():
        return tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return (last + 1) * tensor.element_size()
