"""A device that needs no hardware. It goes by the name "meta", and keeps its numbers on the CPU.

Like a GPU it mixes with no CPU tensor but a single number, and gives numpy nothing. It counts the operations
for which a GPU's host would have to wait.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

META, CPU = torch.device("meta"), torch.device("cpu")
_COPIES = ("_to_copy", "copy_")
_SIZED_BY_DATA = ("nonzero", "masked_select", "bincount", "unique", "repeat_interleave")


class Away(torch.Tensor):
    def __new__(cls, numbers):
        layout = {"strides": numbers.stride(), "storage_offset": numbers.storage_offset()}
        tensor = cls._make_wrapper_subclass(cls, numbers.shape, **layout, dtype=numbers.dtype, device=META)
        tensor.numbers = numbers
        return tensor

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, *arguments):
        raise AssertionError("used outside PretendDevice")

    def tolist(self):
        return self.cpu().tolist()


class PretendDevice(TorchDispatchMode):
    waits = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, function.overloadpacket.__name__
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        from_away = any(isinstance(each, Away) for each in tensors)
        mixes = from_away and not all(isinstance(each, Away) or each.ndim == 0 for each in tensors)
        assert not mixes or name in _COPIES, f"{function} mixes devices"
        to_away = kwargs["device"] == META if kwargs.get("device") else from_away

        own_args, own_kwargs = tree_map_only(Away, lambda tensor: tensor.numbers, (args, kwargs))
        if kwargs.get("device"):
            own_kwargs["device"] = CPU
        result = function(*own_args, **own_kwargs)

        crosses = name in _COPIES and (mixes or to_away != from_away)
        is_queued = to_away and (kwargs.get("non_blocking") or (name == "copy_" and True in args[2:]))
        is_masked = name.startswith("index") and any(each.dtype == torch.bool for each in tensors)
        reads = isinstance(result, (bool, int, float)) or is_masked or any(x in name for x in _SIZED_BY_DATA)
        self.waits += bool((crosses and not is_queued) or (from_away and reads))

        if function._schema.is_mutable:
            return None if result is None else kwargs.get("out", args[0])
        if not to_away:
            return result
        result = tree_map_only(torch.Tensor, Away, result)
        return return_and_correct_aliasing(function, args, kwargs, result) if function.is_view else result
