"""What a rule reads or changes outside its arguments: variables, and the generators of random numbers.

Symbols notice neither, so a recording would freeze what they gave when it was made.
"""

import inspect
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from types import CodeType
from typing import Any

import numpy as np
import torch
from torch import Tensor

_LIBRARIES = ("torchhw", "torch", "numpy", "math")  # whose functions do not change while a program runs


@contextmanager
def undoing_random_draws() -> Iterator[Callable[[], bool]]:
    """Keeps a trial from using up the user's seeded numbers. Yields a test for whether any were drawn."""
    generators: list[tuple[Any, Any]] = [(random.getstate, random.setstate)]
    generators.append((torch.get_rng_state, torch.set_rng_state))
    if "numpy.random" in sys.modules:
        generators.append((np.random.get_state, np.random.set_state))
    before = [get() for get, _ in generators]

    def changed() -> list[tuple[Any, Any]]:
        pairs = zip(generators, before)
        return [(restore, state) for (get, restore), state in pairs if not _same_state(get(), state)]

    try:
        yield lambda: bool(changed())
    finally:
        for restore, state in changed():
            restore(state)


def _same_state(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor):
        return a.equal(b)
    return all(np.array_equal(x, y) if isinstance(x, np.ndarray) else x == y for x, y in zip(a, b))


def outside_values(function: Any, seen: set[int]) -> Iterator[tuple[Callable[[], Any], Any]]:
    """Find the globals and closure variables that a function, or any that it calls, may read.

    For each, this yields a function that reads it, and its present value.
    """
    if is_from_a_library(function) or id(function) in seen:
        return
    seen.add(id(function))
    if not inspect.isfunction(function):
        yield (lambda: function), function
        return
    names, looked_into = set(_names_in(function.__code__)), set()

    def reads_from(namespace: dict[str, Any]) -> list[Callable[[], Any]]:
        return [partial(namespace.get, name) for name in names.intersection(namespace)]

    reads = [partial(_content, cell) for cell in function.__closure__ or ()] + reads_from(
        function.__globals__
    )
    while reads:
        read = reads.pop()
        value = read()
        if (inspect.ismodule(value) or inspect.isfunction(value)) and id(value) not in looked_into:
            looked_into.add(id(value))
            reads += reads_from(vars(value))
        if not (inspect.ismodule(value) or is_from_a_library(value)):
            yield read, value
            if inspect.isfunction(value):
                yield from outside_values(value, seen)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _content(cell: Any) -> Any:
    with suppress(ValueError):  # it has not been filled yet
        return cell.cell_contents


def is_from_a_library(value: Any) -> bool:
    package, _, _ = str(getattr(value, "__module__", "")).partition(".")
    return isinstance(value, np.ufunc) or (inspect.isroutine(value) and package in _LIBRARIES)


def is_constant(value: Any) -> bool:
    """Whether a value is immutable, so that it changes only if its variable is assigned again."""
    if isinstance(value, tuple):
        return all(map(is_constant, value))
    return value is None or isinstance(value, (int, float, str)) or inspect.isfunction(value)
