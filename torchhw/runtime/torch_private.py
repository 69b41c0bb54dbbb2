"""All that torchhw uses of torch's private interfaces. Check this file when torch has a new release."""

import ctypes
import inspect
import sys
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards
from torch._compile import _disable_dynamo
from torch.autograd import profiler
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

without_function_overrides = torch._C.DisableTorchFunction  # `torch.set_default_device` is one
with_function_overrides = torch._C._EnableTorchFunction


def outside_compiled_graphs(method: Callable[[Any], None]) -> Callable[[Any], None]:
    """`torch.compiler.disable`, without importing the compiler."""
    return _disable_dynamo(method)


def foreach(name: str) -> Callable[..., Any]:
    """The form of a torch function that takes lists of tensors. A name ending in "_" works in place."""
    return getattr(torch, f"_foreach_{name}")  # type: ignore[no-any-return]


def layout_check(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A test that other tensors have the same types, devices, dtypes, shapes and strides as these.

    It is torch.compile's own, and takes one call into C++.
    """
    return TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def is_lazily_zero(tensor: Tensor) -> bool:
    """Whether autograd made this a tensor of zeros that has no memory."""
    return tensor._is_zerotensor()


def sparse_entries(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """A COO tensor's indices and values as they are, with any repeats."""
    return tensor._indices(), tensor._values()


def is_flat_shard(param: Tensor) -> bool:
    """Whether the first version of FSDP has cut this parameter, which leaves no record of the other ranks."""
    return getattr(param, "_fsdp_flattened", False) or getattr(param, "_is_flat_param", False)


def current_stream(gpu: int) -> int:
    """`torch.cuda.current_stream(gpu).cuda_stream`, which itself takes as long as a launch."""
    return torch._C._cuda_getCurrentRawStream(gpu)


def is_profiling() -> bool:
    return profiler._is_profiler_enabled


def step_is_observed(optimizer: Optimizer) -> bool:
    """Whether a hook or the profiler wants to hear of this optimizer's steps."""
    return bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _global_optimizer_pre_hooks
        or _global_optimizer_post_hooks
        or profiler._is_profiler_enabled
    )


def optimizer_method(name: str) -> Callable[..., Any]:
    """`Optimizer`'s method, without the wrapper that spends a second importing torch.compile."""
    method = getattr(Optimizer, name)
    return method if "torch._dynamo" in sys.modules else inspect.unwrap(method)  # type: ignore[no-any-return]


@cache
def parallel_for() -> Callable[[int, int, int, int, int], int]:
    """`parallel_for(start, stop, grain, function, context)` from torch's stable C interface.

    It calls the C function `function(start, stop, context)` on parts of the range, on torch's own threads.
    """
    # Windows looks a name up in one library only; the other systems also search what it depends on.
    windows_library = str(Path(torch.__file__).with_name("lib") / "torch_cpu.dll")
    function = ctypes.CDLL(
        windows_library if sys.platform == "win32" else torch._C.__file__
    ).torch_parallel_for
    function.argtypes = [ctypes.c_int64] * 3 + [ctypes.c_void_p] * 2
    return function


def edit_count(tensor: torch.Tensor) -> int:
    """Rises whenever the tensor is changed in place, unless that is done through `.data` or numpy."""
    return 0 if tensor.is_inference() else tensor._version
