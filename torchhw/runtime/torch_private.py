"""All that torchhw uses of torch's private interfaces.

Each has a slower substitute that uses public ones only, so a release of torch that removes it costs speed.
"""

import ctypes
import inspect
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from functools import cache, partial
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import profiler
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from torchhw.errors import describe, warn_of_fallback


def _warn_of_change(error: Exception) -> None:
    warn_of_fallback(f"this release of torch has changed, so steps are slower ({describe(error)})")


def _find(*names: str, substitutes: Any) -> Any:
    """The attributes of `torch` with these dotted names, or `substitutes` if any is missing."""
    try:
        return attrgetter(*names)(torch)
    except AttributeError as error:
        _warn_of_change(error)
        return substitutes


# An override of torch's functions, such as `torch.set_default_device`, runs Python for every call of one.
without_function_overrides, with_function_overrides = _find(
    "_C.DisableTorchFunction", "_C._EnableTorchFunction", substitutes=(nullcontext, nullcontext)
)
_disable_compiler = _find("_disable_dynamo", substitutes=torch.compiler.disable)
# `without_memory(kind, shape, dtype=…, device=…)` makes a tensor of a subclass that needs no storage.
without_memory = _find(
    "Tensor._make_wrapper_subclass",
    substitutes=lambda kind, shape, **where: torch.empty((), **where).expand(shape).as_subclass(kind),
)
# Whether autograd made this a tensor of zeros that has no memory.
is_lazily_zero = _find("Tensor._is_zerotensor", substitutes=lambda tensor: not tensor.data_ptr())
# The two parts of a sparse tensor as they are, with any repeated indices.
sparse_indices, sparse_values = _find(
    "Tensor._indices",
    "Tensor._values",
    substitutes=(lambda tensor: tensor.coalesce().indices(), lambda tensor: tensor.coalesce().values()),
)


# A lazy clone marks a tensor's memory as copy-on-write. Whatever then asks for its address, even through
# `.data`, clears the mark. If the clone is gone by then, nothing is copied.
_lazy_clone, seems_unwritten = _find(
    "_lazy_clone", "_C._is_cow_tensor", substitutes=(lambda tensor: None, lambda tensor: False)
)


def watch_for_writes(tensor: Tensor) -> None:
    """Make `seems_unwritten(tensor)` true until torch next gives out the tensor's address."""
    with suppress(RuntimeError):  # memory that is not torch's own, such as numpy's, cannot be marked
        _lazy_clone(tensor.detach())


def foreach(name: str) -> Callable[..., Any]:
    """The form of a torch function that takes lists of tensors. A name ending in "_" works in place."""
    return getattr(torch, f"_foreach_{name}")  # type: ignore[no-any-return]


def layout_check(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A test that other tensors have the same types, devices, dtypes, shapes and strides as these.

    It is torch.compile's own, and takes one call into C++.
    """
    if len(set(map(id, tensors))) < len(tensors):  # torch's test fails if a tensor comes twice
        return public_layout_check(tensors)
    try:
        guards = torch._C._dynamo.guards.TensorGuards
        return guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    except Exception as error:
        _warn_of_change(error)
        return public_layout_check(tensors)


def public_layout_check(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """`layout_check`, written in Python."""
    expected = list(map(_layout, tensors))
    return lambda *others: list(map(_layout, others)) == expected


def _layout(x: object) -> object:
    if not isinstance(x, Tensor):
        return None
    in_memory = x.layout == torch.strided and (x.stride(), x.is_conj(), x.is_neg(), is_lazily_zero(x))
    return type(x), x.device, x.dtype, x.shape, x.layout, in_memory


def is_flat_shard(param: Tensor) -> bool:
    """Whether the first version of FSDP has cut this parameter, which leaves no record of the other ranks."""
    return getattr(param, "_fsdp_flattened", False) or getattr(param, "_is_flat_param", False)


def has_fast_bfloat16_products() -> bool:
    """Whether torch multiplies bfloat16 matrices on the CPU with instructions made for that."""
    return bool(torch.backends.mkldnn.enabled) and _onednn_has_bfloat16()


@cache
def _onednn_has_bfloat16() -> bool:
    # oneDNN also says yes where it emulates the instructions, so the processor is asked as well.
    in_hardware = any(present for name, present in torch.cpu.get_capabilities().items() if "bf16" in name)
    ask_onednn = getattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", torch.backends.mkldnn.is_available)
    return in_hardware and ask_onednn()


def shard_of(sharded: Any) -> Any:
    """This rank's part of a DTensor. Unlike `to_local`, this runs no operation on it."""
    return sharded._local_tensor


def set_shard(sharded: Any, shard: Tensor) -> None:
    sharded._local_tensor = shard


def uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keep torch.compile from tracing a function, without the second that it takes to import the compiler."""
    outside = _disable_compiler(partial(function))  # it refuses a bound method

    def call(*args: Any) -> Any:
        return (outside if torch.compiler.is_compiling() else function)(*args)

    return call


def never_compiled_alone(method: Callable[..., Any]) -> Callable[..., Any]:
    """torch.compile may trace this method as part of its caller, but does not compile it by itself."""
    try:
        frames = torch._C._dynamo.eval_frame
        skipping = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
        frames.set_code_exec_strategy(method.__code__, skipping)
    except (AttributeError, TypeError) as error:
        _warn_of_change(error)
        return uncompiled(method)
    return method


def leave_mode(mode: TorchFunctionMode) -> None:
    """Leave a mode, unless Ctrl-C has struck while torch had it off its stack."""
    if getattr(torch.overrides, "_get_current_function_mode", lambda: mode)() is mode:
        mode.__exit__(None, None, None)


def fully_sharded_modules() -> list[nn.Module]:
    """Every module of this process that FSDP2's `fully_shard` has been applied to."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp is None:
        return []
    try:
        candidates = list(sys.modules["torch.distributed._composable_state"]._module_state_mapping)
    except (KeyError, AttributeError) as error:
        import gc

        _warn_of_change(error)
        candidates = gc.get_objects()
    return [each for each in candidates if issubclass(type(each), fsdp.FSDPModule)]


def current_stream(gpu: int) -> int:
    """The handle of a GPU's current stream. The public way to get it takes as long as a launch."""
    try:
        return torch._C._cuda_getCurrentRawStream(gpu)
    except AttributeError as error:
        _warn_of_change(error)
        return int(torch.cuda.current_stream(gpu).cuda_stream)


def may_be_profiling() -> bool:
    return getattr(profiler, "_is_profiler_enabled", True)


_optimizer_module = sys.modules[Optimizer.__module__]


def step_may_be_observed(optimizer: Optimizer) -> bool:
    """Whether a hook or the profiler wants to hear of this optimizer's steps."""
    try:
        return bool(
            optimizer._optimizer_step_pre_hooks
            or optimizer._optimizer_step_post_hooks
            or _optimizer_module._global_optimizer_pre_hooks
            or _optimizer_module._global_optimizer_post_hooks
            or profiler._is_profiler_enabled
        )
    except AttributeError as error:
        _warn_of_change(error)
        return True


def optimizer_method(name: str) -> Callable[..., Any]:
    """`Optimizer`'s method, without the wrapper that spends a second importing torch.compile."""
    method = getattr(Optimizer, name)
    return method if "torch._dynamo" in sys.modules else inspect.unwrap(method)  # type: ignore[no-any-return]


@cache
def parallel_for() -> Callable[[int, int, int, int, int], int] | None:
    """`parallel_for(start, stop, grain, function, context)` from torch's stable C interface, if it is there.

    It calls the C function `function(start, stop, context)` on parts of the range, on torch's own threads.
    """
    # Windows looks a name up in one library only; the other systems also search what it depends on.
    windows_library = str(Path(torch.__file__).with_name("lib") / "torch_cpu.dll")
    try:
        library = ctypes.CDLL(windows_library if sys.platform == "win32" else torch._C.__file__)
        function = library.torch_parallel_for
    except (OSError, AttributeError) as error:
        _warn_of_change(error)
        return None
    function.argtypes = [ctypes.c_int64] * 3 + [ctypes.c_void_p] * 2
    return function
