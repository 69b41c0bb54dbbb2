"""One step of an optimizer, from its groups to the back ends."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from torchhw.errors import InputError
from torchhw.optim.engine.norm import gradient_norm
from torchhw.optim.engine.plan import Plan, Work
from torchhw.optim.engine.recording import Recorder
from torchhw.optim.options import require_honoured, require_shared_ranges
from torchhw.optim.state import State, follow_with_average
from torchhw.optim.whole_update import AVERAGE, GRADIENT_NORM
from torchhw.runtime.torch_private import (
    with_function_overrides,
    without_function_overrides,
)

Group = dict[str, Any]


class Stepper:
    """Keeps a plan for each group. All groups are checked before any parameter changes."""

    def __init__(self, recorder: Recorder, backend: str, optimizer_name: str) -> None:
        self.recorder, self.backend, self.optimizer_name = recorder, backend, optimizer_name
        self.plans: dict[int, Plan] = {}
        self.grad_norm: Tensor | None = None
        self._refusal = ""
        self._rule_takes_ema = "ema" in recorder.signature.hyperparameters

    @contextmanager
    def refusing(self, reason: str) -> Iterator[None]:
        """A step inside this block is an error."""
        earlier, self._refusal = self._refusal, reason
        try:
            yield
        finally:
            self._refusal = earlier

    def averaging(self, groups: list[Group]) -> list[Group]:
        """The groups that keep an average of their weights."""
        return [] if self._rule_takes_ema else [group for group in groups if group["ema"] is not None]

    def step(self, groups: list[Group], state: State) -> None:
        if self._refusal:
            raise InputError(self._refusal)
        with without_function_overrides():  # they would run in Python for every tensor that is looked at
            overrides: dict[str, Any] = {}
            if (averaging := self.averaging(groups)) and _has_no_average(averaging, state):
                overrides["ema"] = 0.0
            jobs, clips = [], False
            for index, group in enumerate(groups):
                if job := self._prepare(index, group, state):
                    jobs.append(job)
                    clips |= job[1].extras.clips
            self.grad_norm = None
            if clips:
                all_work = [batch for _, _, work in jobs for batch in work]
                self.grad_norm = overrides[GRADIENT_NORM] = gradient_norm(all_work)

            for group, plan, work in jobs:
                for batch, tensors in work:
                    batch.step(tensors, group | overrides if overrides else group)
                increment_version(plan.params)
            for group in averaging:
                unvisited = [x for x in group["params"] if x.grad is None or x.grad.layout != torch.strided]
                follow_with_average(dict.fromkeys(unvisited), state, (group | overrides)["ema"])

    def _prepare(self, index: int, group: Group, state: State) -> tuple[Group, Plan, Work] | None:
        params = group["params"]
        gradients = [gradient for param in params if (gradient := param.grad) is not None]
        if not gradients:
            return None
        if len(gradients) < len(params):
            params = [param for param in params if param.grad is not None]
        if params[0].is_cuda and torch.cuda.is_current_stream_capturing():
            raise InputError("a step cannot be captured in a CUDA graph, which would freeze k and lr")
        plan = self.plans.get(index)
        if plan is None or not (work := plan.work(group, params, gradients, state)):
            own = self.recorder.signature.hyperparameters
            require_honoured(group, own, self.optimizer_name)  # an option may have been written since
            require_shared_ranges(group, own)
            with with_function_overrides():  # through which symbols take part in torch's functions
                plan = self.plans[index] = Plan(group, params, state, self.recorder, self.backend, plan)
            work = plan.work(group, params, gradients, state)
        return group, plan, work


def _has_no_average(groups: list[Group], state: State) -> bool:
    """The first step sets the average to the weights, as a decay of zero does."""
    return not any(AVERAGE in state.get(param, ()) for group in groups for param in group["params"])
