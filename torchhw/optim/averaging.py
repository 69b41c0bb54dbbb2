"""Putting the average of the weights in the parameters' place for a while.

Copying it there is not enough, since other things hold copies or views of the weights:

- Autocast keeps each weight's cast, and FSDP2 keeps gathered weights. Both are dropped on entry and exit.
- A model's state dict is made of views. One taken inside must keep the average after the block, so there the
  parameters point to memory of their own. Their usual memory holds the average too, for whatever reads it by
  its address: a CUDA graph, or another tensor that is tied to the parameter.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from torchhw.optim.compiler.shared_options import AVERAGE, exact_weights
from torchhw.optim.engine.fewer_bits import unpacked
from torchhw.optim.engine.state import OptimizerState, stored_state
from torchhw.optim.engine.tensors import gathered, is_sharded, local_part, scattered
from torchhw.optim.stepping import Group, Stepper
from torchhw.runtime.torch_private import fully_sharded_modules, is_flat_shard


@torch.no_grad()
def averages_of(stepper: Stepper, groups: list[Group], state: OptimizerState) -> dict[Tensor, Tensor]:
    """The moving average of each parameter that has one, or else what its rule gives for evaluation."""
    recorder, averages = stepper.recorder, {}
    for group in groups:
        settings = {name: group[name] for name in recorder.signature.hyperparameters}
        for param in group["params"]:
            own = state.get(param, {})
            if AVERAGE in own and stepper.averaging([group]):
                averages[param] = own[AVERAGE]
            elif own and recorder.kind.averaged_weights:
                stored = [
                    exact_weights(param, own),
                    *(stored_state(own, x.name) for x in recorder.states.values()),
                ]
                x, *states = (None if x is None else gathered(unpacked(x, param)).clone() for x in stored)
                averages[param] = scattered(recorder.kind.averaged_weights(x, *states, **settings), param)
    return averages


@contextmanager
def holding(averages: Mapping[Tensor, Tensor]) -> Iterator[None]:
    """Inside the block each parameter holds its average. Afterwards it is exactly as before."""
    fsdp_modules = fully_sharded_modules() if any(map(is_sharded, averages)) else []
    trained = {param: param.detach().clone() for param in averages}
    with ExitStack() as undo:
        undo.callback(_assign, trained, fsdp_modules)
        _assign(averages, fsdp_modules)
        # FSDP keeps track of where its parameters' memory is, so that must stay. Its modules can be found,
        # though, and told to copy what they put into a state dict.
        for module in {inner for outer in fsdp_modules for inner in outer.modules()}:
            undo.enter_context(module.register_state_dict_post_hook(_copy_parameters))
        for param in averages:
            if not is_flat_shard(param) and not (fsdp_modules and is_sharded(param)):
                with torch.no_grad():
                    local = local_part(param, param)
                undo.callback(setattr, local, "data", local.data)
                local.data = local.detach().clone()
        yield


@torch.no_grad()
def _assign(values: Mapping[Tensor, Tensor], fsdp_modules: list[Any]) -> None:
    for module in fsdp_modules:
        module.reshard()
    for param, value in values.items():
        param.copy_(value)
    torch.clear_autocast_cache()


def _copy_parameters(module: nn.Module, state_dict: dict[str, Any], prefix: str, metadata: object) -> None:
    for name, _ in module.named_parameters(recurse=False, remove_duplicate=False):
        if prefix + name in state_dict:
            state_dict[prefix + name] = state_dict[prefix + name].clone()
