"""What an optimizer's parameters are called in the log."""

from collections.abc import Iterator

from torch import Tensor, nn
from torch.optim import Optimizer

# Where torch.compile, the first FSDP and activation checkpointing keep the module that they wrap.
_WRAPPED = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
_PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)


def parameter_names(model: nn.Module, optimizer: Optimizer) -> dict[Tensor, str]:
    """A different name for each: the model's, or else the optimizer's, or else its place."""
    in_model: dict[Tensor, str] = {}
    for name, param in _without_wrappers(model, ""):
        in_model.setdefault(param, name)  # a tied parameter goes by its first
    names: dict[Tensor, str] = {}
    taken = set(in_model.values())
    for index, group in enumerate(optimizer.param_groups):
        given = dict(zip(group["params"], group.get("param_names", ())))
        for place, param in enumerate(group["params"]):
            if param in in_model:
                names[param] = in_model[param]
            elif param not in names:
                is_free = param in given and given[param] not in taken
                names[param] = given[param] if is_free else f"group {index} parameter {place}"
                taken.add(names[param])
    # An event file holds UTF-8, which has no lone surrogates, such as a file's name may bring.
    return {param: name.encode(errors="backslashreplace").decode() for param, name in names.items()}


def _without_wrappers(module: nn.Module, prefix: str) -> Iterator[tuple[str, Tensor]]:
    """`named_parameters`, as it was before the model was wrapped, so that runs can be compared."""
    for name, param in nn.Module.named_parameters(module, recurse=False):
        yield prefix + name, param
    for name, child in module.named_children():
        is_wrapped = name in _WRAPPED or (name == "module" and isinstance(module, _PARALLEL))
        yield from _without_wrappers(child, prefix if is_wrapped else f"{prefix}{name}.")
