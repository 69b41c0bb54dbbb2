"""A rule as a list of operations, recorded once by calling it on symbols.

The list lets a back end work out what depends only on hyperparameters once a step and in float64, as
torch does, and the rest in the parameter's own precision.
"""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

from torchhw.optim.symbols import RuleError, Symbol, as_symbol

Rule = Callable[..., Any]


@dataclass(frozen=True)
class Signature:
    """`rule(x, g, *states, k=…, **hyperparameters)`."""

    states: tuple[str, ...]
    hyperparameters: tuple[str, ...]
    defaults: Mapping[str, Any]
    counts_steps: bool


@cache
def signature_of(rule: Rule) -> Signature:
    arguments = inspect.signature(rule).parameters.values()
    positional = [each.name for each in arguments if each.kind is each.POSITIONAL_OR_KEYWORD]
    named = {each.name: each.default for each in arguments if each.kind is each.KEYWORD_ONLY}
    if len(positional) < 2 or "lr" not in named:
        raise RuleError(
            f"{rule.__qualname__} must take (x, g, any states, *, lr, any other hyperparameters); "
            "note the * before the hyperparameters"
        )
    counts_steps = named.pop("k", None) is not None
    defaults = {name: value for name, value in named.items() if value is not inspect.Parameter.empty}
    return Signature(tuple(positional[2:]), tuple(named), defaults, counts_steps)


@dataclass(frozen=True, eq=False)
class Program:
    tensors: tuple[Symbol, ...]  # x, g, then the states
    k: Symbol | None
    numbers: tuple[Symbol, ...]  # the hyperparameters, flattened
    operations: tuple[Symbol, ...]  # each after its operands
    results: tuple[Symbol, ...]  # the new x, then the new states


def program_for(rule: Rule, group: Mapping[str, Any]) -> tuple[Program, list[Any]]:
    """The program that runs `rule` with a parameter group's settings, and the values of its numbers."""
    numbers: list[Any] = []
    lengths = []
    names = signature_of(rule).hyperparameters
    for name in names:
        value = group[name]
        if isinstance(value, (tuple, list)):
            numbers += value
            lengths.append(len(value))
        else:
            numbers.append(value)
            lengths.append(0)
    # A rule that names weight_decay applies it in its own way.
    decay = "weight_decay" not in names and group["weight_decay"] != 0
    if decay:
        numbers.append(group["weight_decay"])
    return _record(rule, tuple(lengths), bool(decay), group["maximize"]), numbers


@cache
def _record(rule: Rule, lengths: tuple[int, ...], decay: bool, maximize: bool) -> Program:
    signature = signature_of(rule)
    tensors = tuple(Symbol(f"t{index}", elementwise=True) for index in range(2 + len(signature.states)))
    numbers: list[Symbol] = []

    def number() -> Symbol:
        numbers.append(Symbol(f"numbers[{len(numbers)}]"))
        return numbers[-1]

    named: dict[str, Any] = {
        name: tuple(number() for _ in range(length)) if length else number()
        for name, length in zip(signature.hyperparameters, lengths)
    }
    if signature.counts_steps:
        named["k"] = Symbol("k")
    inputs: tuple[Any, ...] = tensors
    x, g, *states = inputs
    if maximize:
        g = -g
    if decay:
        g = g + number() * x
    try:
        returned = rule(x, g, *states, **named)
        results = tuple(map(as_symbol, returned if isinstance(returned, (tuple, list)) else [returned]))
        if len(results) != 1 + len(states) or not all(result.elementwise for result in results):
            raise RuleError(f"it must return the new {', '.join(['x', *signature.states])}, each elementwise")
    except TypeError as error:
        raise RuleError(f"{rule.__qualname__} cannot be compiled: {error}") from error
    return Program(tensors, named.get("k"), tuple(numbers), _in_order(results), results)


def _in_order(results: tuple[Symbol, ...]) -> tuple[Symbol, ...]:
    ordered: dict[int, Symbol] = {}

    def visit(symbol: Symbol) -> None:
        if symbol.operands and id(symbol) not in ordered:
            for operand in symbol.operands:
                visit(operand)
            ordered[id(symbol)] = symbol

    for result in reversed(results):  # states first, so that the old ones can be overwritten early
        visit(result)
    return tuple(ordered.values())
