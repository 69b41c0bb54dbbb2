"""One step of an optimizer, from its groups to the back ends."""

import inspect
import math
import sys
from collections.abc import Hashable, Iterable, Mapping
from itertools import compress, count
from operator import is_, is_not, itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from torchhw.errors import InputError
from torchhw.optim.compiler.calling import form_of
from torchhw.optim.compiler.graph import Program
from torchhw.optim.compiler.recording import Recorder
from torchhw.optim.compiler.shared_options import AVERAGE, GRADIENT_NORM, SHARED_DEFAULTS, SharedOptions
from torchhw.optim.compiler.stand_ins import state_dtype
from torchhw.optim.engine.plan import Plan, Work
from torchhw.optim.engine.state import OptimizerState, follow_with_average
from torchhw.optim.engine.tensors import sharding_of
from torchhw.optim.options import SCHEDULED, TORCH_OPTIONS, is_scheduled
from torchhw.runtime.torch_private import is_flat_shard, with_function_overrides, without_function_overrides

Group = dict[str, Any]


class CheckedOptions:
    """A group's options as they were last checked, and the programs that they call for."""

    def __init__(self, group: Mapping[str, Any], recorder: Recorder) -> None:
        self._check = recorder.kind.check
        self._check(group)
        own = recorder.signature.hyperparameters
        self.recorder, self.shared = recorder, SharedOptions.of(group, own)
        self._rules: dict[tuple[torch.Size, torch.dtype], Program] = {}

        # The rule and its `initial_states` may ask of any hyperparameter whether it is on or off.
        foreign = TORCH_OPTIONS.intersection(group).difference(own)
        self._switches = {"weight_decay", "maximize", "lazy", *own, *foreign} - {"lr"}
        self._names = tuple(dict.fromkeys([*own, *SHARED_DEFAULTS, *foreign]))
        self._read, self._size = itemgetter(*self._names), len(group)
        self._forms = [self._form(name, group[name]) for name in self._names]
        self._values = [self._remembered(name, group[name]) for name in self._names]

    def rule_for(self, group: Mapping[str, Any], param: Tensor) -> Program:
        """The rule's program, which may depend on the parameter's shape."""
        key = param.shape, param.dtype
        if key not in self._rules:
            self._rules[key] = self.recorder.program(group, param)
            recording = self.recorder.recording(group, param)
            self.recorder.warn_of(recording)
            if "lr" in recording.branches:
                self._switches.add("lr")
                self._forms[self._names.index("lr")] = self._form("lr", group["lr"])
        return self._rules[key]

    def hold(self, group: Mapping[str, Any]) -> bool:
        """Whether the options call for the same program still. Raises InputError if one is out of range."""
        if len(group) != self._size:
            return False
        values = self._read(group)
        if all(map(is_, values, self._values)):
            return True
        for place in compress(count(), map(is_not, values, self._values)):
            name, value = self._names[place], values[place]
            if self._form(name, value) != self._forms[place]:
                return False
            # A schedule changes the step size at every step, so that gets only a quick check.
            is_usual = name == "lr" and type(value) is float and 0 <= value < math.inf
            if not (is_usual or (name in SCHEDULED and is_scheduled(group))):
                self._check(group)
            self._values[place] = self._remembered(name, value)
        return True

    def _form(self, name: str, value: Any) -> tuple[Any, Any]:
        """All that the program depends on in an option's value. While this stays, the program does."""
        if name == "state_bits":
            return form_of(value), value
        is_on = name in self._switches and bool(value)
        return form_of(value), is_on

    def _remembered(self, name: str, value: Any) -> Any:
        """What `hold` compares the option with next time.

        A list or a tensor can change in place. For those, a dummy makes the comparison fail, so that they are
        looked at again in every step.
        """
        is_mutable = isinstance(value, list) or (isinstance(value, Tensor) and name in self._switches)
        return object() if is_mutable else value


class Stepper:
    """Keeps a plan for each group. All groups are checked before any parameter changes."""

    def __init__(self, kind: Any, backend: str) -> None:
        self.recorder, self.backend = Recorder(kind, eager=backend == "eager"), backend
        self.plans: dict[Hashable, Plan] = {}
        self.grad_norm: Tensor | None = None
        self._rule_takes_ema = "ema" in self.recorder.signature.hyperparameters

    def averaging(self, groups: list[Group]) -> list[Group]:
        """The groups that keep an average of their weights."""
        return [] if self._rule_takes_ema else [group for group in groups if group.get("ema") is not None]

    def overrides(self, groups: list[Group], state: OptimizerState) -> dict[str, Any]:
        """The options that differ in the next step: the first with an average sets that to the weights."""
        averaging = self.averaging(groups)
        has_begun = not averaging or any(
            AVERAGE in state.get(x, ()) for group in averaging for x in group["params"]
        )
        return {} if has_begun else {"ema": 0.0}

    def clips(self, groups: Iterable[Mapping[str, Any]]) -> bool:
        return any(SharedOptions.of(group, self.recorder.signature.hyperparameters).clips for group in groups)

    def check(self, groups: list[Group]) -> None:
        """Raise InputError for an option that is out of range."""
        for group in groups:
            self.recorder.kind.check(group)

    def step(
        self,
        groups: list[Group],
        state: OptimizerState,
        part: Hashable = None,
        overrides: dict[str, Any] | None = None,
    ) -> None:
        """Step every parameter that has a gradient.

        `step_in_backward` takes one step in many calls. It gives each call a key, `part`, under which its
        plan is kept, and decides on the `overrides` beforehand.
        """
        if self.recorder.outside_values and self.recorder.is_outdated():
            self.plans.clear()
        # An override of torch's functions would run Python code each time that we look at a tensor.
        with without_function_overrides():
            averaging = self.averaging(groups)
            if overrides is None:
                overrides = self.overrides(groups, state) if averaging else {}
            jobs, clips = [], False
            for index, group in enumerate(groups):
                if job := self._prepare(index if part is None else (part, index), group, state):
                    jobs.append(job)
                    clips |= job[1].options.shared.clips
                elif averaging:
                    self.check([group])  # its average moves even without a gradient
            self.grad_norm = None
            if clips and GRADIENT_NORM not in overrides:
                all_work = [bucket for _, _, work in jobs for bucket in work]
                self.grad_norm = overrides[GRADIENT_NORM] = _gradient_norm(all_work)

            for group, plan, work in jobs:
                for bucket, tensors in work:
                    bucket.step(tensors, group | overrides if overrides else group)
                increment_version(plan.params)
            for group in averaging:
                unvisited = [x for x in group["params"] if x.grad is None or x.grad.layout != torch.strided]
                follow_with_average(dict.fromkeys(unvisited), state, (group | overrides)["ema"])

    def _prepare(self, key: Hashable, group: Group, state: OptimizerState) -> tuple[Group, Plan, Work] | None:
        params = group["params"]
        gradients = [gradient for param in params if (gradient := param.grad) is not None]
        if not gradients:
            return None
        if len(gradients) < len(params):
            params = [param for param in params if param.grad is not None]
        if params[0].is_cuda and torch.cuda.is_current_stream_capturing():
            raise InputError("a step cannot be captured in a CUDA graph, which would freeze k and lr")
        plan = self.plans.get(key)
        options = plan.options if plan and plan.options.hold(group) else None
        if not (plan and options and (work := plan.work(group, params, gradients, state))):
            # Recording needs the overrides, because that is how torch's functions accept symbols.
            with with_function_overrides():
                options = options or CheckedOptions(group, self.recorder)
                plan = self.plans[key] = Plan(group, params, state, options, self.backend, plan)
            work = plan.work(group, params, gradients, state)
            assert work, "a new plan must fit the tensors that it was made for"
        return group, plan, work


def _gradient_norm(work: Work) -> Tensor:
    """The 2-norm over every group, device and rank. It stays on the device, so nothing waits for it."""
    by_sharding: dict[Any, list[Tensor]] = {}
    for bucket, tensors in work:
        by_sharding.setdefault(sharding_of(tensors[0]), []).append(bucket.squared_norm(tensors))
    totals = []
    for sharding, parts in by_sharding.items():
        totals.append(_sum(parts))
        if sharding:
            mesh, dims = sharding
            for dim in dims:
                torch.distributed.all_reduce(totals[-1], group=mesh.get_group(dim))
    is_double = any(state_dtype(tensors[0].dtype).to_real() == torch.float64 for _, tensors in work)
    norm = _sum(totals).sqrt()
    return norm if is_double else norm.float()


def _sum(parts: list[Tensor]) -> Tensor:
    """Add up tensors that may be on several devices. The sum is on a GPU if any of them is."""
    total, *rest = sorted(parts, key=lambda part: part.is_cpu)
    for part in rest:
        total = total + (part if part.is_cpu else part.to(total.device))
    return total


def require_whole_gradient(params: Iterable[Tensor]) -> None:
    """Refuse to clip where a wrapper shows this optimizer only a part of the gradient, without saying so."""
    if any(map(is_flat_shard, params)):
        raise InputError(
            "max_grad_norm cannot see the other ranks' shards; use FSDP2 or model.clip_grad_norm_"
        )
    if _called_by_zero_redundancy():
        raise InputError(
            "under ZeroRedundancyOptimizer, max_grad_norm would see only one rank's parameters; "
            "call torch.nn.utils.clip_grad_norm_ before the step"
        )


def _called_by_zero_redundancy() -> bool:
    wrapper = getattr(sys.modules.get("torch.distributed.optim"), "ZeroRedundancyOptimizer", None)
    frame = inspect.currentframe() if wrapper else None
    while frame and wrapper:
        if isinstance(frame.f_locals.get("self"), wrapper):
            return True
        frame = frame.f_back
    return False
