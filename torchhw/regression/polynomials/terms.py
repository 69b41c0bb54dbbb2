"""The monomials of a polynomial: their number, order and names."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import combinations_with_replacement

import numpy as np

from torchhw.errors import InputError, require_count

MAX_DEGREE = 100
MAX_TERMS = 1_000_000
MAX_FITTED_TERMS = 5_000  # a fit holds a triangle of terms², and takes terms² operations a row
MAX_CELLS = 2**30  # of an expanded matrix: 8 GiB

Term = tuple[int, ...]  # the inputs that it multiplies, with repeats


def count_terms(inputs: int, degree: int, limit: int = MAX_TERMS) -> int:
    """C(inputs + degree, degree), or an error if that is above `limit`."""
    require_count("degree", degree, 0, MAX_DEGREE)
    if (count := math.comb(inputs + degree, degree)) > limit:
        shown = f"{count:,}" if count < 10**30 else "over 10^30"
        raise InputError(
            f"{inputs} inputs at degree {degree} make {shown} terms; the limit is {limit:,}. "
            "Lower the degree or use fewer inputs"
        )
    return count


def require_cells(rows: int, terms: int) -> None:
    if rows * terms > MAX_CELLS:
        raise InputError(f"{rows:,} rows of {terms:,} terms are more than the limit of {MAX_CELLS:,} numbers")


def list_terms(inputs: int, degree: int) -> list[Term]:
    """By degree, and within a degree in dictionary order: (), (0,), (1,), (0, 0), (0, 1), (1, 1), …"""
    count_terms(inputs, degree)
    return [
        term for power in range(degree + 1) for term in combinations_with_replacement(range(inputs), power)
    ]


def term_names(inputs: Sequence[str] | int, degree: int) -> list[str]:
    """The names of a polynomial's terms, in the order of `polynomial_features`' columns.

    Args:
        inputs: The inputs' names, or how many there are: they are then called x1, x2, …
        degree: The highest total power.

    Returns:
        Names such as `1`, `a`, `a^2` and `a*b`. One that would repeat an earlier name is put in brackets.

    Example:
        >>> from torchhw.regression import term_names
        >>> term_names(["a", "b"], 2)
        ['1', 'a', 'b', 'a^2', 'a*b', 'b^2']
    """
    names = [f"x{index + 1}" for index in range(inputs)] if isinstance(inputs, int) else list(inputs)
    spelled: dict[str, None] = {}  # a set that keeps its order
    for term in list_terms(len(names), degree):
        name = _spell(term, names)
        while name in spelled:  # a column may itself be called "1" or "a^2"
            name = f"({name})"
        spelled[name] = None
    return list(spelled)


def _spell(term: Term, names: list[str]) -> str:
    if not term:
        return "1"
    powers = Counter(term).items()
    return "*".join(names[index] if power == 1 else f"{names[index]}^{power}" for index, power in powers)


def product_runs(inputs: int, degree: int) -> np.ndarray:
    """How terms above degree 1 follow from earlier ones, as rows of (target, source, length, factor).

    The terms of a degree that begin with input i are i times those of the degree below that begin with i
    or a later input. Both lie side by side: `length` terms from `target` on are those from `source` on,
    each times the term `factor`. For inputs a and b, (a², ab) = a · (a, b) and (b²) = b · (b).
    """
    runs = []
    starts = list(range(1, inputs + 1))  # in the degree below: where the terms that begin with each input do
    end = inputs + 1  # of the degree below
    for _ in range(degree - 1):
        target = end
        for index, source in enumerate(starts):
            runs.append((target, source, end - source, 1 + index))
            starts[index] = target
            target += end - source
        end = target
    return np.array(runs, np.int64).reshape(-1, 4)
