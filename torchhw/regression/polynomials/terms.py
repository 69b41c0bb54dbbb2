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
    """Names such as `1`, `a`, `a^2` and `a*b`, in feature order. Unnamed inputs are x1, x2, …"""
    names = list(inputs) if not isinstance(inputs, int) else [f"x{index + 1}" for index in range(inputs)]
    spelled: dict[str, None] = {}
    for term in list_terms(len(names), degree):
        factors = (names[index] + f"^{power}" * (power > 1) for index, power in Counter(term).items())
        name = "*".join(factors) if term else "1"
        while name in spelled:  # a column may itself be called "1" or "a^2"
            name = f"({name})"
        spelled[name] = None
    return list(spelled)


def product_runs(inputs: int, degree: int) -> np.ndarray:
    """How terms above degree 1 follow from earlier ones, as rows of (target, source, length, factor).

    `length` terms from `target` on are those from `source` on, each times the term `factor`.
    """
    runs = []
    starts, end = list(range(1, inputs + 1)), inputs + 1  # where each input's run began in the last degree
    for _ in range(degree - 1):
        target = end
        for index, source in enumerate(starts):
            runs.append((target, source, end - source, 1 + index))
            starts[index] = target
            target += end - source
        end = target
    return np.array(runs, np.int64).reshape(-1, 4)
