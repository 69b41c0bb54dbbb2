"""The one door through which other packages use a rule outside an optimizer.

`RecordedRule` is an elementwise rule under given options. A `Replay` applies it to plain tensors, and a
`CompiledRule` is the same rule as two functions for a numba loop to call. The two functions at the end read
what a real optimizer holds, in whatever form it stores that.
"""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchhw.optim.base import RuleOptimizer
from torchhw.optim.compiler.analysis import effective_rate
from torchhw.optim.compiler.graph import STEPS_TAKEN, G, Node, Program, X, in_order, setting
from torchhw.optim.compiler.operations import OPERATIONS, replay
from torchhw.optim.compiler.outside import undoing_random_draws as undoing_random_draws
from torchhw.optim.compiler.recording import Recorder
from torchhw.optim.compiler.shared_options import (
    GRADIENT_NORM,
    HALF_PRECISION,
    SharedOptions,
    with_shared_options,
)
from torchhw.optim.compiler.shared_options import SHARED_DEFAULTS as SHARED_DEFAULTS
from torchhw.optim.compiler.shared_options import exact_weights as exact_weights
from torchhw.optim.compiler.stand_ins import state_dtype as state_dtype
from torchhw.optim.engine.fewer_bits import unpacked
from torchhw.optim.engine.state import stored_state
from torchhw.optim.engine.tensors import Precision
from torchhw.optim.engine.tensors import is_sharded as is_sharded

Settings = Mapping[str, Any]
_NORM, _LR = setting(GRADIENT_NORM), setting("lr")


@dataclass(frozen=True)
class RecordedRule:
    """One step of an optimizer, with its shared options. Two are equal if they take the same branches."""

    kind: type[RuleOptimizer]
    program: Program
    states: tuple[tuple[str, Node], ...]  # those that are in use, with the rule's names for them

    @classmethod
    def of(
        cls, kind: type[RuleOptimizer], settings: Settings, like: Tensor | None = None
    ) -> "RecordedRule | None":
        """The rule for a parameter `like` this one, by default a vector.

        It is None unless the rule can be recorded, is elementwise, and has states that start at zero.
        """
        recorder = Recorder(kind)
        recording = recorder.recording(settings, *([] if like is None else [like]))
        if not (recording.kept.starts_at_zero and recording.program.is_elementwise):
            return None
        program = with_shared_options(
            recording.program, SharedOptions.of(settings, recorder.signature.hyperparameters)
        )
        in_use = dict(program.updates)
        return cls(
            kind, program, tuple((name, node) for name, node in recorder.states.items() if node in in_use)
        )

    @property
    def clips(self) -> bool:
        """Whether it needs the norm of the whole gradient, for `max_grad_norm`."""
        return _NORM in self.program.numbers

    @property
    def options_read(self) -> set[str]:
        """The names of the hyperparameters that enter its arithmetic."""
        return {node.name for node in self.program.numbers}

    @property
    def state_keys(self) -> tuple[str, ...]:
        """The keys under which an optimizer keeps its states."""
        return self.program.state_keys


class Replay:
    """Applies a rule to matrices with a column for each run, or to vectors, and keeps the states.

    Args:
        settings: If `lr` is a tensor with a value for each run, others may be so too.
        start: Arrays or numbers to begin from, by the optimizer's keys. The other states begin as usual.
    """

    def __init__(self, rule: RecordedRule, settings: Settings, start: Settings | None = None) -> None:
        self.rule, self.settings, self._first_lr = rule, dict(settings), settings["lr"]
        start = start or {}
        self._taken = int(start.get(STEPS_TAKEN.name, 0))
        self._is_one_run, self._clips = not isinstance(settings["lr"], Tensor), rule.clips
        self._values: dict[Node, Any] = {}  # the value of every node in the last step
        self._kept = {old: start.get(old.name, old.value) for old, _ in rule.program.updates}
        self._rate = effective_rate(rule.program) if self._is_one_run else None

        # What depends on the hyperparameters alone is worked out once, not in every step.
        needed = in_order(filter(None, [*rule.program.nodes, self._rate]))
        changing = {G, _NORM, *self._kept}
        for node in needed:
            if not changing.isdisjoint(node.operands):
                changing.add(node)
        self._fixed_nodes = [node for node in needed if node not in changing]
        self._fixed = replay(self._fixed_nodes, {}, self.settings)
        self._step_nodes = [node for node in needed if node in changing and node.operands]
        self._in_numpy = [
            (node, OPERATIONS[node.op].on_numbers, itemgetter(*node.operands)) for node in self._step_nodes
        ]

    def scale_lr(self, factor: float) -> None:
        """From now on, the step size is the first one times this factor."""
        self.settings["lr"] = self._first_lr * factor
        self._fixed = replay(self._fixed_nodes, {}, self.settings)

    @np.errstate(all="ignore")
    def step(self, x: Tensor, g: Tensor, norm: Tensor | None = None) -> Tensor:
        """The points after one step from x. `norm` is the whole gradient's, if g is only a part of that."""
        values, inputs = self._fixed | self._kept, {X: x, G: g}
        if self._clips:
            inputs[_NORM] = g.norm(dim=0) if norm is None else norm
        if self._is_one_run and x.is_cpu:  # for a few numbers, a bare loop over numpy is 2.5 times as fast
            for node, tensor in inputs.items():
                values[node] = tensor.numpy()
            for node, function, read in self._in_numpy:
                values[node] = function(*read(values)) if len(node.operands) > 1 else function(read(values))
        else:
            values = replay(self._step_nodes, values | inputs, self.settings)
        self._values, self._kept = values, {old: values[new] for old, new in self.rule.program.updates}
        self._taken += 1
        return _spread(self._kept[X], x)

    def states(self, like: Tensor) -> list[Tensor]:
        """The rule's states, each with the shape of `like`."""
        return [_spread(self._kept[node], like) for _, node in self.rule.states]

    def effective_lr(self, like: Tensor) -> Tensor | None:
        """The factor on the gradient in the last step, if the rule states one or its formula has one."""
        kind, rate = self.rule.kind, None
        if kind.effective_lr is not RuleOptimizer.effective_lr:
            rate = kind.effective_lr(*self.states(like), k=self._taken, **self.settings)
        if rate is None and self._rate:
            rate = self._values[self._rate]
        return None if rate is None else _spread(rate, like)


def _spread(value: Tensor | np.ndarray | float, like: Tensor) -> Tensor:
    if isinstance(value, np.ndarray):
        value = torch.from_numpy(value)
    if not isinstance(value, Tensor):
        return torch.full_like(like, value)
    return value if value.shape == like.shape else value.expand_as(like)


class CompiledRule:
    """A rule that does not clip, for a kernel that steps vectors of one dtype.

    A kernel gives it `record_words` words of memory, and calls `begin(record, vectors, stride, steps taken)`.
    `vectors` is the address of x, and g and each state follow `stride` bytes after the one before. A step is
    then `advance(record, numbers)` and `update(record, start, stop)`. `key` tells rules apart in the cache.
    """

    def __init__(self, rule: RecordedRule, dtype: str) -> None:
        from torchhw.optim.engine import cpu_source  # this imports numba, which is slow

        self._program = program = rule.program
        (self.begin, begin_key), self.record_words = cpu_source.compile_begin(program)
        self.advance, advance_key = cpu_source.compile_advance(program)
        self.update, update_key = cpu_source.compile_update(program, Precision(dtype, dtype, dtype))
        self.key = begin_key + advance_key + update_key
        self.vector_count = len(program.tensors)
        self.lr_place = (*program.numbers, _LR).index(_LR)  # in `numbers`

    def numbers(self, settings: Settings) -> np.ndarray:
        """The hyperparameters. A spare place at the end takes the step size of a rule that ignores it."""
        return np.array([*self._program.read_numbers(settings), 0.0])


def read_state(state: Mapping[str, Any], key: str, param: Tensor) -> Any:
    """One of a parameter's states, unpacked if it has 8 bits, or None."""
    stored = stored_state(state, key)
    return unpacked(stored, param) if isinstance(stored, Tensor) else stored


@torch.no_grad()
def step_before_rounding(optimizer: Any, group: Settings, param: Tensor, norm: Tensor) -> Tensor | None:
    """`x - new x` for the step that comes next, if stochastic rounding would hide it in the weights.

    It is taken on float32 copies. `norm` is that of the whole gradient.
    """
    if not (
        isinstance(optimizer, RuleOptimizer) and param.dtype in HALF_PRECISION and param.grad is not None
    ):
        return None
    stepper = copy.copy(optimizer._stepper)
    if not stepper.recorder.program(group, param).rounds_weights_randomly:
        return None
    x, stepper.plans = param.detach().float(), {}
    x.grad = param.grad.float()
    state = {
        key: value.clone() if isinstance(value, Tensor) else value
        for key, value in optimizer.state.get(param, {}).items()
    }
    with undoing_random_draws():
        stepper.step(
            [{**group, "params": [x], "state_bits": 32}], {x: state}, overrides={GRADIENT_NORM: norm}
        )
    return x.neg_().add_(param)
