"""Checking a recording against the rule itself, on small tensors.

Python lets a function do things that symbols never notice, such as asking for a value's type.
"""

import warnings
from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchhw.optim.compiler.calling import RuleCall, RuleError
from torchhw.optim.compiler.graph import STEPS_TAKEN, G, Node, Program, X
from torchhw.optim.compiler.operations import replay
from torchhw.optim.compiler.outside import undoing_random_draws
from torchhw.optim.compiler.stand_ins import sample_values, shape_of, trial_shape
from torchhw.optim.compiler.symbols import CannotRecord, ParameterForm

Group = Mapping[str, Any]
_GRADIENT_SIZES = (0, 1e-9, 1e-4, 1, 1, 1, 1, 1, 1, 3, 30, 1e4, 1e9)


def check_recording(
    program: Program,
    call: RuleCall,
    states: Sequence[Node | None],
    form: ParameterForm,
    settings: Group,
    branches: Mapping[str, bool],
) -> None:
    """Raise CannotRecord unless the program gives what the rule gives.

    They are compared under the user's settings, and under large ones: a tiny `lr` would hide any difference.
    """
    failures = []
    like = torch.empty(trial_shape(form.ndim), dtype=form.dtype, device="cpu")
    with undoing_random_draws(), warnings.catch_warnings(action="ignore"):
        for large in (True, False):
            try:
                _compare(program, call, states, like, trial_settings(settings, branches, large))
            except RuleError as error:  # a rule may be undefined under one of the two settings
                failures.append(error)
    if len(failures) == 2:
        raise CannotRecord(str(failures[-1]))


def _compare(
    program: Program, call: RuleCall, states: Sequence[Node | None], like: Tensor, settings: Group
) -> None:
    def start(node: Node | None) -> Any:
        if node is None or node.op == "scalar_state":
            return node and node.value
        return sample_values(like.new_empty(shape_of(node, like.shape)), 7) + 1.5

    olds = [sample_values(like, 0), *map(start, states)]
    sizes = torch.from_numpy(np.resize(_GRADIENT_SIZES, like.shape)).to(like.dtype)
    for k in (1, 2, 3, 50):
        g = sample_values(like, k) * (sizes if k > 2 else 1)
        expected = call([olds[0], g, *olds[1:], k], settings)
        inputs = {node: old for node, old in zip([X, *states], olds) if node}
        values = replay(program.nodes, inputs | {G: g, STEPS_TAKEN: k - 1.0}, settings)
        recorded = inputs | {old: values[new] for old, new in program.updates}
        for node, old, new in zip([X, *states], olds, expected):
            if node and not _are_close(recorded[node], new, old, like.dtype):
                raise CannotRecord("its recording gives another result than the rule itself")
        olds = expected


def _are_close(recorded: Any, expected: Any, old: Any, dtype: torch.dtype) -> bool:
    """Compare two results, at best to float32's precision.

    On tensors, `0.1 * (g > 0)` is a float32 whatever the dtype of g, whereas a recording keeps g's precision.
    """
    recorded, expected, old = (x.numpy() if isinstance(x, Tensor) else x for x in (recorded, expected, old))
    tolerance = 1e-6 if dtype == torch.float64 else 1e-4
    with np.errstate(all="ignore"):
        is_near = abs(recorded - expected) <= tolerance * (abs(expected) + abs(old) + 1e-6)
    both_nan = np.isnan(recorded) & np.isnan(expected)
    return bool(np.all((is_near & np.isfinite(expected)) | (recorded == expected) | both_nan))


def trial_settings(settings: Group, branches: Mapping[str, bool], large: bool) -> Group:
    """Settings for a trial, which have the user's types and take the same branches.

    With `large`, each float is replaced by one between 0.3 and 0.9. A tensor always is, since reading it
    could make us wait for a GPU.
    """
    numbers = (0.3 + 0.6 * (0.618 * place % 1) for place in count(1))

    def trial(value: Any, is_zero: bool) -> Any:
        if isinstance(value, (tuple, list)):
            return tuple(trial(each, False) for each in value)
        if isinstance(value, Tensor):
            return torch.tensor(0 if is_zero else next(numbers), dtype=torch.float64, device="cpu")
        return next(numbers) if large and isinstance(value, float) and not is_zero else value

    return {name: trial(value, branches.get(name) is False) for name, value in settings.items()}
