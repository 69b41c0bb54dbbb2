"""What stands in `.grad` after a parameter has stepped in the backward pass.

Clipping, a GradScaler, DDP and a second optimizer all skip a gradient that is None, so they would silently do
nothing. A `UsedGradient` takes no memory either, but raises an error when anything computes with it. So none
of those has to be known here.
"""

import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from torch import Tensor
from torch.utils.hooks import unserializable_hook
from torch.utils.weak import WeakIdKeyDictionary

from torchhw.errors import InputError
from torchhw.optim.engine.tensors import is_sharded
from torchhw.runtime import torch_private

Owner = Callable[[], Tensor | None]  # a weak reference to a parameter
_hooked = WeakIdKeyDictionary()  # the parameters whose next gradient clears the placeholder


class UsedGradient(Tensor):
    """It allows only what `zero_grad` and `model.to` do to a gradient."""

    owner: Owner

    @classmethod
    def of(cls, owner: Owner, like: Tensor, dtype: Any = None, device: Any = None) -> "UsedGradient":
        placeholder: UsedGradient = torch_private.without_memory(
            cls, like.shape, dtype=dtype or like.dtype, device=device or like.device
        )
        placeholder.owner = owner
        return placeholder

    @classmethod
    def __torch_dispatch__(cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        name, kwargs = operation.overloadpacket.__name__, kwargs or {}
        if name == "zero_":
            _clear(args[0].owner)
            return args[0]
        if name in ("detach", "_to_copy"):
            return cls.of(args[0].owner, args[0], kwargs.get("dtype"), kwargs.get("device"))
        raise InputError(
            f"step_in_backward has already stepped with this gradient and freed it, so {name} cannot read "
            "it. Clipping, logging the gradient's norm, a GradScaler, DDP and a second optimizer need the "
            "gradients before the step: turn that off, or take an ordinary step"
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return f"UsedGradient(shape={tuple(self.shape)})"


class _UsedShard(UsedGradient):
    """FSDP2 does not call a parameter's hooks before it adds a new gradient to its shard."""

    def __iadd__(self, gradient: Any) -> Any:  # type: ignore[misc]
        return gradient


def mark_used(param: Tensor) -> None:
    """Free a parameter's gradient. The placeholder lasts until `zero_grad` or the next backward pass."""
    owner, gradient = weakref.ref(param), param.grad
    assert gradient is not None
    if is_sharded(gradient):
        torch_private.set_shard(gradient, _UsedShard.of(owner, torch_private.shard_of(gradient)))
        return
    param.grad = UsedGradient.of(owner, gradient)
    if param.requires_grad and param not in _hooked:
        _hooked[param] = param.register_hook(unserializable_hook(partial(_clear, owner)))


def clear_used(params: Iterable[Tensor]) -> None:
    for param in params:
        if is_used(param.grad):
            param.grad = None


def is_used(gradient: Any) -> bool:
    return isinstance(torch_private.shard_of(gradient) if is_sharded(gradient) else gradient, UsedGradient)


def _clear(owner: Owner, _new_gradient: object = None) -> None:
    if (param := owner()) is not None:
        clear_used([param])
