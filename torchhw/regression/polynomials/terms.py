"""The monomials of a polynomial: their number, order and names.

A term is a product of *variables*. A number is one variable, and a category has one indicator for each level
but its base. `followers[i]` is the first variable that may come after i in a term: i itself for a number,
and for an indicator the first of the next column. So no term has two indicators of one category.
"""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from torchhw.errors import InputError, require_count

MAX_DEGREE = 100
MAX_TERMS = 1_000_000
MAX_FITTED_TERMS = 5_000  # a fit holds a triangle of terms², and takes terms² operations a row
MAX_CELLS = 2**30  # of an expanded matrix: 8 GiB

Term = tuple[int, ...]  # the variables that it multiplies, with repeats


def number_of_terms(numbers: int, degree: int, indicators: Sequence[int] = ()) -> int:
    """C(numbers + degree, degree), if there is no category. `indicators` has how many each category has."""
    products = [1] + [0] * degree  # of 0, 1, 2, … indicators, each from another category
    for count in indicators:
        products = [ways + count * shorter for ways, shorter in zip(products, [0, *products])]
    return sum(ways * math.comb(numbers + degree - used, numbers) for used, ways in enumerate(products))


def count_terms(numbers: int, degree: int, limit: int = MAX_TERMS, indicators: Sequence[int] = ()) -> int:
    """`number_of_terms`, or an error if that is above `limit`."""
    require_count("degree", degree, 0, MAX_DEGREE)
    if (count := number_of_terms(numbers, degree, indicators)) > limit:
        inputs = f"{numbers} inputs" + (
            f" and {sum(indicators):,} indicators of levels" if indicators else ""
        )
        shown = f"{count:,}" if count < 10**30 else "over 10^30"
        raise InputError(
            f"{inputs} at degree {degree} make {shown} terms; the limit is {limit:,}. "
            "Lower the degree or use fewer inputs"
        )
    return count


def require_cells(rows: int, terms: int) -> None:
    if rows * terms > MAX_CELLS:
        raise InputError(f"{rows:,} rows of {terms:,} terms are more than the limit of {MAX_CELLS:,} numbers")


def list_terms(followers: Sequence[int], degree: int) -> list[Term]:
    """By degree, and within a degree in dictionary order: (), (0,), (1,), (0, 0), (0, 1), (1, 1), …"""
    terms: list[Term] = [()]
    highest = terms
    for _ in range(degree):
        highest = [
            (*term, variable)
            for term in highest
            for variable in range(followers[term[-1]] if term else 0, len(followers))
        ]
        terms = terms + highest
    return terms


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
    count_terms(len(names), degree)
    return distinct_names(list_terms(range(len(names)), degree), names)


def distinct_names(terms: Sequence[Term], variables: Sequence[str]) -> list[str]:
    spelled: dict[str, None] = {}  # a set that keeps its order
    for term in terms:
        name = spell(term, variables)
        while name in spelled:  # a column may itself be called "1" or "a^2"
            name = f"({name})"
        spelled[name] = None
    return list(spelled)


def spell(term: Term, names: Sequence[str]) -> str:
    if not term:
        return "1"
    powers = Counter(term).items()
    return "*".join(names[index] if power == 1 else f"{names[index]}^{power}" for index, power in powers)


def product_runs(followers: Sequence[int], degree: int) -> np.ndarray:
    """How terms above degree 1 follow from earlier ones, as rows of (target, source, length, factor).

    The terms of a degree that begin with variable i are i times those of the degree below that begin with
    its follower or later. Both lie side by side: `length` terms from `target` on are those from `source` on,
    each times the term `factor`. For numbers a and b, (a², ab) = a · (a, b) and (b²) = b · (b).
    """
    runs = []
    # In the degree below: where the terms that begin with each variable do, and last where they all end.
    starts = list(range(1, len(followers) + 2))
    for _ in range(degree - 1):
        end = starts[-1]
        targets = [end]
        for variable, follower in enumerate(followers):
            length = end - starts[follower]
            runs.append((targets[-1], starts[follower], length, 1 + variable))
            targets.append(targets[-1] + length)
        starts = targets
    return np.array(runs, np.int64).reshape(-1, 4)
