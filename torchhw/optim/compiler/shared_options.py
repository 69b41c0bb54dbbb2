"""The options that every optimizer has, written once for all rules and back ends.

In order: the gradient is clipped, turned round to maximize, and given weight decay; the rule runs; the
average follows the new weights; and a half-precision parameter keeps what rounding drops, unless it is
rounded stochastically. All of it joins the rule's recording, so it takes no further pass over memory.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchhw.optim.compiler import graph
from torchhw.optim.compiler.graph import STEPS_TAKEN, G, K, Node, Program, X
from torchhw.optim.compiler.symbols import Symbol, node_of

# Every optimizer has these options. A rule that names one applies it in its own way.
SHARED_DEFAULTS = {
    "weight_decay": 0.0,
    "maximize": False,
    "max_grad_norm": None,
    "ema": None,
    "lazy": False,
    "state_bits": None,
}
AVERAGE, REMAINDER = "ema_average", "rounding_remainder"  # keys in a parameter's state
HALF_PRECISION = {torch.float16: "round_float16", torch.bfloat16: "round_bfloat16"}
GRADIENT_NORM = "gradient norm"  # the key under which the norm is added to a step's settings
_NORM_EPS = 1e-6  # as in `clip_grad_norm_`


class SharedOptions(NamedTuple):
    """Which of the shared options a group has turned on."""

    clips: bool
    maximizes: bool
    decays: bool
    averages: bool
    lazy: bool

    @classmethod
    def of(cls, group: Mapping[str, Any], rules_own: Collection[str]) -> "SharedOptions":
        shared = {
            name: off if name in rules_own else group.get(name, off) for name, off in SHARED_DEFAULTS.items()
        }
        return cls(
            clips=shared["max_grad_norm"] is not None,
            maximizes=bool(shared["maximize"]),
            decays=bool(shared["weight_decay"]),
            averages=shared["ema"] is not None,
            lazy=bool(shared["lazy"]),
        )


@cache
def with_shared_options(rule: Program, shared: SharedOptions, dtype: torch.dtype = torch.float64) -> Program:
    """The program of a whole step, for parameters of this real dtype."""
    x, g = _symbol(X), _symbol(G)
    keeps_remainder = dtype in HALF_PRECISION and not rule.rounds_weights_randomly
    if keeps_remainder:
        x = _unrounded(x, _symbol(graph.state(REMAINDER)), dtype)
    if shared.clips:
        limit, norm = _setting("max_grad_norm"), _setting(GRADIENT_NORM)
        # An infinite limit only measures the norm. Dividing it by an infinite norm would give NaN.
        g = g * torch.where(limit == math.inf, 1, torch.clamp(limit / (norm + _NORM_EPS), max=1))
    if shared.maximizes:
        g = -g
    if shared.decays:
        g = g + _setting("weight_decay") * x

    updates = dict(rule.substituted({X: node_of(x), G: node_of(g)}).updates)
    x = _symbol(updates[X])
    if shared.averages:
        average = _symbol(graph.state(AVERAGE))
        updates[graph.state(AVERAGE)] = node_of(torch.lerp(average, x, 1 - _setting("ema")))
    if keeps_remainder:
        updates[graph.state(REMAINDER)] = node_of(x - _rounded(x, dtype))
    if dtype != torch.float64:  # a checkpoint can then hold the numbers on a device that has no float64
        numbers = (node for node in rule.scalar_states if node is not STEPS_TAKEN)
        updates |= {node: graph.operation("round_float32", updates[node]) for node in numbers}
    program = replace(rule, updates=tuple(updates.items()))
    if program.streams:  # the random bits depend on the step, so every rule has to count them
        program = replace(program, updates=tuple((updates | {STEPS_TAKEN: K}).items()))
    return program


@cache
def with_narrow_states(
    rule: Program, bits: int, states: tuple[tuple[Node, int, bool], ...], rounds_weights: bool
) -> Program:
    """The rule's program with some states stored in fewer bits.

    Each of `states` comes with its place among the rule's states, and whether it is a divisor.
    """
    narrow = {node: graph.narrow_state(node.name, bits, place, divides) for node, place, divides in states}
    updates = tuple((narrow.get(old, old), new) for old, new in rule.substituted(narrow).updates)
    return replace(rule, updates=updates, rounds_weights_randomly=rounds_weights)


def exact_weights(param: Tensor, state: Mapping[str, Any]) -> Tensor:
    """The weights as the rule sees them: for a half-precision parameter, with what rounding dropped."""
    remainder = state.get(REMAINDER)
    if remainder is None or param.dtype not in HALF_PRECISION:
        return param
    return _unrounded(param.float(), remainder.to(param.device), param.dtype)  # type: ignore[no-any-return]


def _unrounded(x: Any, remainder: Any, dtype: torch.dtype) -> Any:
    """Add the remainder back to a half-precision weight.

    A true remainder is too small to change the rounded weight. If this one does, the user has overwritten the
    weight since, and the remainder is ignored.
    """
    return torch.where(_rounded(x + remainder, dtype) == x, x + remainder, x)


def _symbol(node: Node) -> Any:
    return Symbol(node)


def _setting(name: str) -> Any:
    return Symbol(graph.setting(name))


def _rounded(x: Any, dtype: torch.dtype) -> Any:
    if isinstance(x, Tensor):
        return x.to(dtype).float()
    return Symbol(graph.operation(HALF_PRECISION[dtype], node_of(x)))
