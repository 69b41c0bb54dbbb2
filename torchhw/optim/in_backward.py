"""Stepping each parameter during the backward pass, as soon as its gradient is complete.

A `Block` catches the call of `backward`, and runs that pass as the closure of an ordinary `optimizer.step`,
which keeps schedulers and step hooks working. A hook on each parameter steps it and frees its gradient.
Whatever wants that gradient afterwards meets the placeholder of used_gradient.py.

Ctrl-C can stop any cleaning up half way. So a hook or a mode that stays behind checks that its block is still
open, and otherwise does nothing.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torchhw.errors import FallbackWarning, InputError
from torchhw.optim.compiler.recording import Recorder
from torchhw.optim.engine.plan import sharing_memory
from torchhw.optim.engine.state import OptimizerState, conform
from torchhw.optim.engine.tensors import sharding_of
from torchhw.optim.stepping import Group, Stepper
from torchhw.optim.used_gradient import clear_used, is_used, mark_used
from torchhw.runtime.torch_private import is_flat_shard, leave_mode, never_compiled_alone, uncompiled


class Block:
    """The context manager of `step_in_backward`, for one step."""

    def __init__(self, optimizer: Any) -> None:
        self.optimizer, self.is_open, self.has_stepped = optimizer, False, False

    def __enter__(self) -> None:
        self._open()
        self.is_open = True

    def __exit__(self, error_type: object, *_: object) -> None:
        self.is_open = False
        self._close(error_type is None)

    @uncompiled
    def _open(self) -> None:
        self._params = params_of(self.optimizer.param_groups)
        if self.optimizer._stepper.clips(self.optimizer.param_groups):
            raise InputError(
                "max_grad_norm needs every gradient before a step, so it cannot step in backward"
            )
        if any(map(is_flat_shard, self._params)):
            raise InputError("the first FSDP cannot step in backward; use FSDP2 or an ordinary step")
        if torch.__version__ < "2.13" and any(map(_is_offloaded, self._params)):
            raise InputError(
                "before torch 2.13, CPUOffloadPolicy hands over a gradient while it is still being copied, "
                "so it cannot step in backward"
            )
        clear_used(self._params)
        self.has_stepped, self._mode = False, _CatchingBackward(self)
        self._mode.__enter__()  # type: ignore[no-untyped-call]

    @uncompiled
    def _close(self, has_succeeded: bool) -> None:
        leave_mode(self._mode)
        del self._mode  # a cycle would keep the states in memory until the next collection
        if has_succeeded and not self.has_stepped:
            self._step(None)
        elif has_succeeded and _have_gradients(self._params):
            self.optimizer.zero_grad()
            raise InputError(
                "step_in_backward takes one backward pass; run the earlier ones before the block"
            )

    @uncompiled
    def run(self, backward: Callable[[], None], roots: Any) -> None:
        """Take the block's step, in the backward pass from these tensors if that can save memory."""
        roots = [roots] if isinstance(roots, Tensor) else roots
        graph = list(
            _graph_below([root.grad_fn if isinstance(root, Tensor) else root.node for root in roots])
        )
        obstacle = _why_no_memory_is_saved(graph, self._params)
        if obstacle:
            warnings.warn(f"step_in_backward saves no memory {obstacle}", FallbackWarning, stacklevel=2)
        self._step(backward if obstacle else BackwardPass(self, backward, set(_leaves_of(graph))))

    def _step(self, closure: Callable[[], None] | None) -> None:
        self.has_stepped = True
        earlier, self.optimizer._blocks_since_step = self.optimizer._blocks_since_step, 0
        self.optimizer.step(closure)
        self.optimizer._blocks_since_step = earlier + 1
        for param in self._params:
            if param.grad is not None and not is_used(param.grad):
                mark_used(param)


class _CatchingBackward(TorchFunctionMode):
    def __init__(self, block: Block) -> None:
        super().__init__()
        self._block = block

    # Compiled by itself, this would repeat the first function that it saw in place of later ones.
    @never_compiled_alone
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_backward = function is Tensor.backward or function is torch.autograd.backward
        if is_backward and self._block.is_open and not self._block.has_stepped:
            return self._block.run(partial(function, *args, **(kwargs or {})), args[0])
        return function(*args, **(kwargs or {}))


class BackwardPass:
    """A closure that `step` recognises. If a hook such as `watch` wraps it, the step is an ordinary one."""

    def __init__(self, block: Block, backward: Callable[[], None], reached: set[Tensor]) -> None:
        self._block, self._backward, self._reached = block, backward, reached

    def __call__(self) -> None:
        self._backward()

    def step(self, stepper: Stepper, groups: list[Group], state: OptimizerState) -> None:
        """Run the pass with a hook on each parameter, and then step those that no hook has."""
        stepper.check(groups)
        block, overrides, stepped = self._block, stepper.overrides(groups, state), set[Tensor]()

        def step_and_free(group: Group, param: Tensor) -> None:
            if not block.is_open:
                return
            if param in stepped:
                raise InputError(
                    "a parameter got more gradient after it had stepped, from a nested backward pass"
                )
            stepped.add(param)
            stepper.step([group | {"params": [param]}], state, id(param), overrides)
            mark_used(param)

        # Stepping one of two parameters that share memory would change the other while autograd needs it.
        waiting = sharing_memory(params_of(groups))
        with ExitStack() as hooks:
            if not stepper.plans:
                hooks.enter_context(
                    _states_made_early(self._reached, stepper.recorder, groups, state, stepped)
                )
            for group in groups:
                hook = partial(step_and_free, group)
                for param in dict.fromkeys(group["params"]):
                    if param.requires_grad and param not in waiting:
                        hooks.enter_context(param.register_post_accumulate_grad_hook(hook))
            self()
        others = [group | {"params": [x for x in group["params"] if x not in stepped]} for group in groups]
        stepper.step(others, state, "after backward", overrides)


def params_of(groups: list[Group]) -> list[Tensor]:
    return [param for group in groups for param in group["params"]]


def has_nothing_left(groups: list[Group], blocks: int) -> bool:
    """Whether a `step()` after so many blocks is only a framework's own, which the block has replaced."""
    if _have_gradients(params_of(groups)):
        return False
    if blocks > 1:
        raise InputError(
            f"step_in_backward has taken {blocks} steps where step() expects one; to accumulate gradients, "
            "put only the last backward pass inside the block"
        )
    return True


def _have_gradients(params: list[Tensor]) -> bool:
    return any(param.grad is not None and not is_used(param.grad) for param in params)


def _is_offloaded(param: Tensor) -> bool:
    sharding = sharding_of(param)
    return sharding is not None and param.is_cpu and sharding[0].device_type != "cpu"


def _why_no_memory_is_saved(graph: list[Any], params: list[Tensor]) -> str:
    for node in graph:
        # Such a checkpoint runs a backward pass of its own, so a gradient that looks complete may not be.
        if "CheckpointFunction" in node.name():
            return "unless checkpoints have use_reentrant=False"
        if node.name() == "CompiledFunctionBackward":
            at_once = set(_leaves_of(below for below, _ in node.next_functions if below)).intersection(params)
            if 2 * sum(map(Tensor.numel, at_once)) > sum(x.numel() for x in params if x.requires_grad):
                return "if torch.compile makes most gradients at once; compile each layer by itself"
    return ""


@contextmanager
def _states_made_early(
    reached: set[Tensor], recorder: Recorder, groups: list[Group], state: OptimizerState, stepped: set[Tensor]
) -> Iterator[None]:
    """Make the states before the first pass, and drop those of parameters that it does not step after all.

    Made during the pass, they would split the memory of freed gradients into pieces too small for reuse.
    """
    new = {x: group for group in groups for x in group["params"] if x in reached and x not in state}
    try:
        for param, group in new.items():
            if (program := recorder.step_program(group, param)).state_keys:
                conform(state[param], param, program, partial(recorder.starts_by_key, group))
        yield
    finally:
        for param in new.keys() - stepped:
            state.pop(param, None)


def _graph_below(roots: list[Any]) -> Iterator[Any]:
    """autograd's nodes, from these down to the parameters."""
    seen, waiting = set(), list(roots)
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [below for below, _ in node.next_functions]
            yield node


def _leaves_of(nodes: Iterable[Any]) -> Iterator[Tensor]:
    return (node.variable for node in nodes if node.name().endswith("AccumulateGrad"))
