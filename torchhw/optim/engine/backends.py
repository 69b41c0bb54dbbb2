"""Choosing the back end that runs a program.

The candidates are tried from the fastest down: a compiled kernel, torch's list operations, and the eager
back end. Before one is first used, it takes a step on small tensors, which must equal the eager step. So a
compiler that is broken, or a new release of one, costs speed and never the step.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from importlib.util import find_spec
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from torchhw.errors import InputError, describe, require_choice, warn_of_fallback
from torchhw.optim.compiler import graph
from torchhw.optim.compiler.graph import BLOCK_BYTES, BLOCK_SIZE, STEPS_TAKEN, G, Level, Program, X
from torchhw.optim.compiler.shared_options import GRADIENT_NORM, REMAINDER
from torchhw.optim.compiler.stand_ins import sample_values, shape_of, trial_shape
from torchhw.optim.engine.eager import EagerStep
from torchhw.optim.engine.fewer_bits import store_randomly, unpacked
from torchhw.optim.engine.foreach import ForeachStep
from torchhw.optim.engine.tensors import Precision

BACKENDS = ("auto", "tensor", "triton", "eager")
_OLDEST_GPU = (8, 0)  # the compute capability from which Triton supports NVIDIA's
_CPU = torch.device("cpu")
_TRIAL_SIZES = (1024 + 67, 3)  # a GPU's kernel has one path for a whole tile, and one for the rest


class Backend(Protocol):
    """Each method takes a flat list: the parameters, their gradients, and then each state in turn."""

    def locate(self, tensors: list[Tensor]) -> bool:
        """Begin a step. Returns whether the parameters may lie at other addresses than in the last."""

    def squared_norm(self, tensors: list[Tensor]) -> Tensor:
        """The sum of the squared gradients."""

    def step(self, tensors: list[Tensor], settings: Mapping[str, Any]) -> None: ...


Maker = Callable[[Program, Sequence[Tensor], Precision], Backend]


def _compiled_loop(program: Program, params: Sequence[Tensor], precision: Precision) -> Backend:
    from torchhw.optim.engine.cpu import CpuStep  # importing a compiler is slow, and may fail

    return CpuStep(program, params, precision)


def _compiled_passes(program: Program, params: Sequence[Tensor], precision: Precision) -> Backend:
    from torchhw.optim.engine.cpu_reductions import ReducingStep

    return ReducingStep(program, params, precision)


def _triton_kernel(program: Program, params: Sequence[Tensor], precision: Precision) -> Backend:
    from torchhw.optim.engine.gpu import GpuStep

    return GpuStep(program, params, precision)


def _eager(program: Program, params: Sequence[Tensor], precision: Precision) -> Backend:
    return EagerStep(program, len(params))


COMPILED_LOOP, TRITON_KERNEL = "a compiled loop", "a Triton kernel"
COMPILED_PASSES = "a compiled pass between each two reductions"
LIST_OPERATIONS, EAGER = "torch's list operations", "eager tensor operations"
_MAKERS: dict[str, Maker] = {
    COMPILED_LOOP: _compiled_loop,
    COMPILED_PASSES: _compiled_passes,
    TRITON_KERNEL: _triton_kernel,
    LIST_OPERATIONS: ForeachStep,
    EAGER: _eager,
}


class Route(NamedTuple):
    """How some parameters are stepped."""

    backend: str  # a key of _MAKERS
    program: Program
    precision: Precision
    reason: str  # why no faster back end is used

    def make(self, params: Sequence[Tensor]) -> Backend:
        return _MAKERS[self.backend](self.program, params, self.precision)


def require_backend(name: str) -> None:
    require_choice("backend", name, BACKENDS)
    if name == "triton" and not find_spec("triton"):
        raise InputError("backend 'triton' needs Triton, which is not installed")


def choose_route(
    program: Program, precision: Precision, device: torch.device, plain: bool, asked: str, lr: Any
) -> Route:
    """The fastest back end that works for a recorded program. `plain` is false for a subclass of Tensor."""
    lr_on_device = isinstance(lr, Tensor) and lr.device == device
    return _route(program, precision, device, plain, asked, lr_on_device)


@cache
def _route(
    program: Program, precision: Precision, device: torch.device, plain: bool, asked: str, lr_on_device: bool
) -> Route:
    reason = _why_no_kernel(device, plain, asked)
    if reason and asked == "triton":
        raise InputError(f"backend 'triton' cannot be used: {reason}")
    candidates = []
    if not program.is_elementwise:
        if reason or asked != "auto" or device.type != "cpu":
            reason = reason or "reductions are compiled only for the CPU's loop"
        elif program.packed and program.has_rows:
            reason = "blocks of 8-bit codes take no notice of rows"
        else:
            candidates.append((COMPILED_PASSES, program, _CPU))
    else:
        on_device = _reading_on_device(program, lr_on_device)
        if not reason:
            is_loop = asked == "auto" and device.type == "cpu"
            candidates.append(
                (COMPILED_LOOP, program, _CPU) if is_loop else (TRITON_KERNEL, on_device, device)
            )
        # The list operations cannot round stochastically. They are the same code on every device, so they are
        # tried out on the CPU, where that makes nothing wait.
        if not program.streams:
            candidates.append((LIST_OPERATIONS, on_device, _CPU))

    chosen, failure = Route(EAGER, program, precision, ""), ""
    for backend, own_program, trial_device in candidates:
        route = Route(backend, own_program, precision, "")
        try:
            _try_out(route, trial_device)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # compilers and drivers fail in many ways
            failure = failure or f"{backend} failed ({describe(error)})"
        else:
            chosen = route
            break
    if failure:
        warn_of_fallback(f"steps on {device} use {chosen.backend}, which are slower, since {failure}")
    return chosen._replace(reason=failure or reason)


def _why_no_kernel(device: torch.device, plain: bool, asked: str) -> str:
    if asked == "tensor":
        return 'backend="tensor" was asked for'
    if not plain:
        return "a kernel cannot read this subclass of Tensor"
    if device.type == "cpu":
        return ""
    if device.type != "cuda":
        return f"there is no kernel for {device.type}"
    if not find_spec("triton"):
        return "Triton is not installed"
    return "the GPU is too old for Triton" if torch.cuda.get_device_capability(device) < _OLDEST_GPU else ""


def _reading_on_device(program: Program, lr_too: bool) -> Program:
    """Change a program to read the gradient's norm on the device, and with `lr_too` the step size too."""
    needed_on_the_host = graph.in_order(new for old, new in program.updates if old.op == "scalar_state")
    names = [GRADIENT_NORM]
    if lr_too and graph.setting("lr") not in needed_on_the_host:
        names.append("lr")
    return program.substituted({graph.setting(x): graph.setting(x, None, Level.DEVICE_NUMBER) for x in names})


@torch.no_grad()
def _try_out(route: Route, device: torch.device) -> None:
    """Raise an error unless a step on made-up tensors gives what the eager back end gives on the CPU."""
    program, count = route.program, len(_TRIAL_SIZES)
    expected = _trial_tensors(program, route.precision)
    on_host = count * len(program.tensors)  # where the scalar states begin
    tensors = [x.to(device if place < on_host else _CPU, copy=True) for place, x in enumerate(expected)]
    settings = _trial_settings(program)
    backend, reference = route.make(tensors[:count]), EagerStep(program, count)
    backend.locate(tensors)
    if GRADIENT_NORM in settings:
        tensors.append(backend.squared_norm(tensors))
        expected.append(reference.squared_norm(expected))
    own = count * (len(program.tensors) + len(program.scalar_states))
    backend.step(tensors[:own], settings)
    reference.step(expected[:own], settings)
    # The back ends may round differently, and in half precision that can decide the last digit.
    tolerance = max(1e-4, 2 * torch.finfo(expected[0].dtype).eps)
    tolerance = 0.15 if program.packed else 0.02 if program.streams else tolerance
    for place, pair in enumerate(zip(tensors, expected)):
        result, right = (unpacked(x.cpu(), expected[place % count]) for x in pair)
        if program.packed:  # 8 bits store a NaN as an infinity, of either sign
            result, right = (x.where(x.isfinite(), torch.nan) for x in (result, right))
        if not torch.allclose(result, right, tolerance, tolerance, equal_nan=True):
            raise ArithmeticError("it gives another result than the rule")


def _trial_tensors(program: Program, precision: Precision) -> list[Tensor]:
    tensors = []
    for seed, node in enumerate(program.tensors):
        for size in _TRIAL_SIZES:
            shape = (
                (size,) if program.is_elementwise else shape_of(node, trial_shape(program.ndim or 0, size))
            )
            values = sample_values(torch.empty(shape, device=_CPU), seed)
            if node not in (X, G):  # a state may be a sum of squares, so it is positive
                values = (values + 1.5) * (1e-6 if node.name == REMAINDER else 0.4)
            tensors.append(values.to(getattr(torch, precision.stored(node))))
            if node in program.packed:
                tensors[-1] = torch.zeros(
                    -(-values.numel() // BLOCK_SIZE), BLOCK_BYTES, dtype=torch.uint8, device=_CPU
                )
                store_randomly(tensors[-1], values, 0, 0, node.is_divisor)
    for node in program.scalar_states:
        starts = [9.0, 2.0] if node is STEPS_TAKEN else [node.value] * 2
        tensors += [torch.tensor(start, dtype=torch.float64, device=_CPU) for start in starts]
    return tensors


def _trial_settings(program: Program) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for place, node in enumerate(node for node in program.nodes if node.op == "setting"):
        value = 0.9 - 0.6 * (0.618 * place % 1)
        if node.index is not None:
            settings.setdefault(node.name, {})[node.index] = value
        elif node.name == GRADIENT_NORM or node.level == Level.DEVICE_NUMBER:
            settings[node.name] = torch.tensor(value + (node.name == GRADIENT_NORM), device=_CPU)
        else:
            settings[node.name] = value
    return settings
