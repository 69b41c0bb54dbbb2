"""Sorting a group's parameters into batches, and knowing when they have to be sorted again."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from operator import is_, itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchhw.errors import InputError
from torchhw.optim.engine.analysis import rests_at_zero_gradient
from torchhw.optim.engine.backends import is_plain
from torchhw.optim.engine.batches import Batch, StagedBatch
from torchhw.optim.engine.nodes import Program
from torchhw.optim.engine.recording import Recorder
from torchhw.optim.engine.sparse_step import SparseBatch
from torchhw.optim.engine.staging import is_sharded, needs_staging
from torchhw.optim.options import TORCH_OPTIONS
from torchhw.optim.state import State, conform
from torchhw.optim.whole_update import Extras, whole_update

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
AnyBatch = Batch | StagedBatch | SparseBatch
Work = list[tuple[AnyBatch, list[Tensor]]]  # each batch, and its tensors in this step


class _Kind(NamedTuple):
    """What the parameters of a batch have in common."""

    device: torch.device
    dtype: torch.dtype
    gradient_dtype: torch.dtype
    plain: bool
    staged: bool
    sharding: Hashable
    turn: int  # among parameters that share memory: two in one batch would lose each other's updates


class Plan:
    """The batches for those parameters of a group that have a gradient."""

    def __init__(
        self, group: Mapping[str, Any], params: list[Tensor], state: State, recorder: Recorder, backend: str
    ) -> None:
        recording = recorder.recording(group)
        self.params, self.extras = list(params), Extras.of(group, recorder.signature.hyperparameters)
        self.batches: list[tuple[AnyBatch, list[int] | None]] = []  # with its places; None for all

        foreign = TORCH_OPTIONS.intersection(group).difference(recorder.signature.hyperparameters)
        switches = ("weight_decay", "maximize", "lazy", *recording.branches, *foreign)
        self._switches = itemgetter(*switches)
        self._options = self._options_of(group)
        self._sort(recording.program, state, backend, group["lr"])

    def work(
        self, group: Mapping[str, Any], params: list[Tensor], gradients: list[Tensor], state: State
    ) -> Work:
        """This step's work, or none if the plan no longer holds."""
        same_params = len(params) == len(self.params) and all(map(is_, params, self.params))
        if not same_params or self._options_of(group) != self._options:
            return []
        work = []
        for batch, places in self.batches:
            if places is None:
                tensors = _flat(batch.program, params, gradients, state)
            else:
                tensors = _flat(
                    batch.program, [params[i] for i in places], [gradients[i] for i in places], state
                )
            if not batch.fits(*tensors):
                return []
            work.append((batch, tensors))
        return work

    def _options_of(self, group: Mapping[str, Any]) -> tuple[Any, ...]:
        """All about a group's options that the plan depends on."""
        types = type(group["lr"]), type(group["max_grad_norm"]), type(group["ema"])  # None's means "off"
        return len(group), types, *map(bool, self._switches(group))

    def _sort(self, rule: Program, state: State, backend: str, lr: Any) -> None:
        places_by_kind: dict[_Kind, list[int]] = defaultdict(list)
        for place, turn in _turns(self.params).items():
            param = self.params[place]
            gradient = param.grad
            assert gradient is not None
            program = self._program(rule, param)
            if gradient.shape != param.shape:
                shapes = tuple(param.shape), tuple(gradient.shape)
                raise InputError("a parameter of shape {} has a gradient of shape {}".format(*shapes))
            if program.state_keys:
                conform(state[param], param, program)
            if gradient.layout != torch.strided:
                self.batches.append((self._sparse_batch(rule, param, gradient, state, backend, lr), [place]))
                continue
            own = [param, gradient, *(state[param][node.name] for node in program.states)]
            form = (all(map(is_plain, own)), needs_staging(own), sharding_of(param))
            places_by_kind[_Kind(param.device, param.dtype, gradient.dtype, *form, turn)].append(place)

        for kind, places in sorted(places_by_kind.items(), key=lambda item: item[0].turn):
            params = [self.params[place] for place in places]
            program = self._program(rule, params[0])
            tensors = _flat(program, params, [param.grad for param in params], state)
            batch = (StagedBatch if kind.staged else Batch)(program, tensors, len(params), backend, lr)
            self.batches.append((batch, None if len(places) == len(self.params) else places))

    def _program(self, rule: Program, param: Tensor, averages: bool = True) -> Program:
        extras = self.extras if averages else self.extras._replace(averages=False)
        return whole_update(rule, extras, param.dtype.to_real().itemsize < 4)

    def _sparse_batch(
        self, rule: Program, param: Tensor, gradient: Tensor, state: State, backend: str, lr: Any
    ) -> SparseBatch:
        """It leaves the average to the optimizer, since that moves in every row."""
        if is_sharded(param):
            raise InputError("cannot step a sharded parameter whose gradient is sparse")
        program = self._program(rule, param, averages=False)
        others_rest = self.extras.lazy or (not self.extras.decays and rests_at_zero_gradient(rule))
        return SparseBatch(program, _flat(program, [param], [gradient], state), others_rest, backend, lr)


def sharding_of(param: Any) -> tuple[Any, tuple[int, ...]] | None:
    """A DTensor's mesh, and those of the mesh's dimensions along which the ranks hold different parts."""
    if not is_sharded(param):
        return None
    dims = tuple(dim for dim, placement in enumerate(param.placements) if not placement.is_replicate())
    return param.device_mesh, dims


def _flat(program: Program, params: list[Tensor], gradients: list[Any], state: State) -> list[Any]:
    tensors = params + gradients
    if program.state_keys:
        states = list(map(state.__getitem__, params))
        tensors += [own.get(key) for key in program.state_keys for own in states]
    return tensors


def _turns(params: list[Tensor]) -> dict[int, int]:
    """For each parameter's place, its turn among those whose memory overlaps. A repeat gets none."""
    first_places: dict[Tensor, int] = {}
    for place, param in enumerate(params):
        if param.dtype.to_real() not in _DTYPES or param.layout != torch.strided:
            raise InputError(f"cannot optimize a parameter of dtype {param.dtype} and layout {param.layout}")
        first_places.setdefault(param, place)
    turns = dict.fromkeys(first_places.values(), 0)
    in_memory = [place for place in turns if is_plain(params[place]) and params[place].data_ptr()]
    ends: list[int] = []  # of the memory that each turn has reached
    for place in sorted(in_memory, key=lambda place: params[place].data_ptr()):
        start = params[place].data_ptr()
        turns[place] = turn = next((turn for turn, end in enumerate(ends) if end <= start), len(ends))
        ends[turn : turn + 1] = [start + _span(params[place])]
    return turns


def _span(tensor: Tensor) -> int:
    """The bytes from its first element to the end of its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return (last + 1) * tensor.element_size() if tensor.numel() else 0
