"""Reading a checkpoint, ours or torch's, and refusing one that was written for another rule.

torch's distributed checkpoints load in another way. `get_state_dict` first takes a *dummy step*, with zero
gradients and a step size of zero, so that the optimizer makes its states. The state dict is then a
*template*. `dcp.load` refuses a checkpoint that lacks one of its entries, and `set_state_dict` refuses a full
state dict that has more. So a checkpoint must have the same entries as torch's. An option that only we have
is therefore written as `{}` while it is off: both functions flatten nested dicts, so they see no entry there.
"""

from collections.abc import Collection, Iterable, Mapping
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from torchhw.errors import InputError
from torchhw.optim.compiler import graph
from torchhw.optim.compiler.calling import plain
from torchhw.optim.compiler.graph import PACKED, STEPS_TAKEN, Level, Program
from torchhw.optim.compiler.recording import Recorder
from torchhw.optim.compiler.shared_options import (
    AVERAGE,
    REMAINDER,
    SHARED_DEFAULTS,
)
from torchhw.optim.compiler.stand_ins import state_dtype
from torchhw.optim.engine.state import OptimizerState, as_scalar_state, convert_state, stored_state
from torchhw.optim.engine.tensors import gathered
from torchhw.optim.options import IMPLEMENTATIONS, TORCH_OPTIONS, foreign_options

_ONLY_OURS = ("max_grad_norm", "ema", "lazy", "state_bits")
_USUAL = {name: SHARED_DEFAULTS[name] for name in _ONLY_OURS}
_TORCH_STATES = frozenset(
    {"acc_delta", "ax", "col_var", "exp_avg", "exp_avg_sq", "exp_inf", "grad_avg", "max_exp_avg_sq"}
    | {"momentum_buffer", "mu_product", "prev", "row_var", "square_avg", "step_size", "sum", "variance"}
)


def written_group(
    group: Mapping[str, Any], beyond_torch: Mapping[str, Any], torchs: Mapping[str, Any]
) -> dict[str, Any]:
    """A group as a checkpoint holds it: with torch's options, and `{}` for each of ours that is off."""
    off: dict[str, Any] = {
        name: {}
        for name, usual in {**_USUAL, **beyond_torch}.items()
        if name in group and group[name] == usual
    }
    own = {name: value for name, value in group.items() if name != "capturable"}  # torch.compile sets that
    return {**torchs, **own, **off}


def written_state(state: Mapping[str, Any], param: Tensor, keys: Iterable[str]) -> dict[str, Any]:
    """A parameter's state, with the numbers under these keys in float32: Apple's GPUs have no float64.

    A count that float32 cannot hold exactly, and the numbers of a float64 parameter, stay as they are.
    """
    is_double = param.dtype.to_real() == torch.float64
    numbers = {key: state[key] for key in keys if isinstance(state.get(key), Tensor) and not is_double}
    return {**state, **{key: x.float() for key, x in numbers.items() if x.float().item() == x.item()}}


def read_group(saved: Mapping[str, Any], beyond_torch: Mapping[str, Any]) -> dict[str, Any]:
    """Undo `written_group`."""
    ours = {**_USUAL, **beyond_torch}
    return {**beyond_torch, **{x: value for x, value in saved.items() if not (x in ours and value == {})}}


def has_32_bits(state: Mapping[str, Any], program: Program) -> bool:
    """Whether a saved state holds more than the program would keep of it."""
    narrow = [state.get(node.name) for node in program.states if node.bits < 32]
    is_wide = any(isinstance(each, Tensor) and each.dtype == torch.float32 for each in narrow)
    return is_wide or (REMAINDER in state and program.rounds_weights_randomly)


def adopt_group(
    saved: Mapping[str, Any], own: Mapping[str, Any], hyperparameters: Collection[str], optimizer: str
) -> dict[str, Any]:
    """Read a saved group. Drop the options that only torch uses, and take missing ones from `own`."""
    foreign = foreign_options(saved, hyperparameters)
    if "decoupled_weight_decay" in foreign and (
        "weight_decay" in hyperparameters or not saved["weight_decay"]
    ):
        foreign.remove("decoupled_weight_decay")  # the rule decays in its own way, or there is no decay
    missing = [name for name in hyperparameters if name not in saved and not _may_be_absent(name, own[name])]
    if missing:
        raise InputError(f"the checkpoint is not {optimizer}'s: it has no {', '.join(missing)}")
    if foreign:
        raise InputError(f"the checkpoint uses {', '.join(foreign)}, which {optimizer} does not have")

    torchs_own = TORCH_OPTIONS.union(IMPLEMENTATIONS).difference(hyperparameters)
    group = {name: value for name, value in saved.items() if name not in torchs_own}
    for name in (*hyperparameters, *SHARED_DEFAULTS):
        # An option of ours stays on even if it was off in the checkpoint. `state_bits` is always our own,
        # since the states are converted to it.
        is_off = name in _ONLY_OURS and saved.get(name) is SHARED_DEFAULTS[name]
        keeps_own = is_off or name not in saved or name == "state_bits"
        group[name] = own.get(name, SHARED_DEFAULTS.get(name)) if keeps_own else plain(saved[name])
    return group


def in_order_of_names(
    saved: Mapping[str, Any], own: Mapping[str, Any], all_own: Iterable[str]
) -> dict[str, Any]:
    """The saved group with its parameters in the order of `own`, where both know their names."""
    if "param_names" not in saved or "param_names" not in own:
        return dict(saved)
    keys, saved_names, own_names = saved["params"], saved["param_names"], own["param_names"]
    is_matched = all(isinstance(key, str) for key in keys)  # a distributed checkpoint's keys are names
    if not is_matched and saved_names != own_names:
        # A wrapper, such as DDP, puts a prefix before every name.
        for theirs, ours in ((saved_names, own_names), map(_without_prefix, (saved_names, own_names))):
            if len(set(ours)) == len(ours) and sorted(theirs) == sorted(ours):
                keys = list(map(dict(zip(theirs, keys)).__getitem__, ours))
                break
        else:
            known = set(all_own)
            if moved := [
                name for name, there in zip(saved_names, own_names) if name != there and name in known
            ]:
                raise InputError(
                    f"the checkpoint has the parameter {moved[0]!r} in another group or place; build the "
                    "optimizer with the same groups, or delete the saved param_names to load by position"
                )
    return {**saved, "params": keys, "param_names": list(own_names)}


def _without_prefix(names: list[str]) -> list[str]:
    parts = [name.split(".") for name in names]
    while parts and all(len(each) > 1 and each[0] == parts[0][0] for each in parts):
        parts = [each[1:] for each in parts]
    return [".".join(each) for each in parts]


def _may_be_absent(name: str, own_value: Any) -> bool:
    is_zero = isinstance(own_value, Real) and own_value == 0
    return name in SHARED_DEFAULTS or isinstance(own_value, bool) or is_zero


def adopt_state(
    saved: Mapping[str, Any], param: Tensor, group: Mapping[str, Any], recorder: Recorder, needs_step: bool
) -> dict[str, Any]:
    """A copy of one parameter's saved state, in the form that a step needs."""
    state = {key: value for key, value in saved.items() if value is not None}
    names = {key.removesuffix(PACKED) if isinstance(key, str) else key for key in state}
    known = {node.name: node for node in (STEPS_TAKEN, *recorder.states.values())}
    if foreign := sorted(_TORCH_STATES.intersection(names).difference(known)):
        raise InputError(f"the checkpoint is another rule's: its state has {', '.join(foreign)}")
    needed = [
        key for key in recorder.recording(group, param).program.state_keys if needs_step or key != "step"
    ]
    missing = [key for key in needed if key not in names]
    if missing and not names.isdisjoint(known):
        raise InputError(f"the checkpoint's state has no {', '.join(missing)}")

    program = recorder.step_program(group, param)
    if program.rounds_weights_randomly:
        state.pop(REMAINDER, None)
    for node in (
        known | {x.name: x for x in (*map(graph.state, (AVERAGE, REMAINDER)), *program.states)}
    ).values():
        if node.op == "scalar_state" and node.name in state:
            state[node.name] = as_scalar_state(state[node.name])
        elif node.level == Level.REDUCED and node.name in state:
            start = recorder.starts_by_key(group, param)[node.name]
            if state[node.name].shape != start.shape:
                shapes = f"shape {tuple(state[node.name].shape)}, not {tuple(start.shape)}"
                raise InputError(f"optimizer state {node.name!r} has {shapes}")
            state[node.name] = gathered(state[node.name]).to(
                param.device, state_dtype(param.dtype).to_real(), copy=True
            )
        elif stored_state(state, node.name) is not None:
            convert_state(state, node, param, program)
    _drop_placeholder(state)
    return state


def is_dummy_step(groups: list[dict[str, Any]]) -> bool:
    """Whether every step size and every gradient is zero."""
    lrs = [group["lr"] for group in groups]
    if not all(isinstance(lr, Real) or (isinstance(lr, Tensor) and lr.is_cpu) for lr in lrs) or any(lrs):
        return False
    gradients = [param.grad for group in groups for param in group["params"] if param.grad is not None]
    return all(x.layout == torch.strided and not x.is_meta and not gathered(x.any()) for x in gradients)


def make_template(state: OptimizerState) -> None:
    """Mark the averages as not yet begun."""
    for own in state.values():
        if AVERAGE in own:
            own[AVERAGE].fill_(torch.nan)


def undo_template(state: OptimizerState) -> None:
    for own in state.values():
        _drop_placeholder(own)


def _drop_placeholder(state: dict[str, Any]) -> None:
    """Drop an average that still holds a template's NaNs, so that it starts afresh at the next step."""
    average = state.get(AVERAGE)
    if average is not None and average.numel() and not average.is_meta and gathered(average.isnan().all()):
        del state[AVERAGE]
