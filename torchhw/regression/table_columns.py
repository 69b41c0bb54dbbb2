"""Choosing a table's columns and reading them as numbers, with the reason for all that is left out."""

import re
from collections.abc import Sequence

import numpy as np

from torchhw.errors import InputError
from torchhw.runtime.threads import over_ranges
from torchhw.tables.numbers import is_text
from torchhw.tables.table import Table

_CELLS_FOR_A_THREAD = 100_000  # fewer take less time than starting one
_MOST_QUOTED_CHARACTERS = 40
_TOTAL = re.compile(r"((grand|sub)[ -]?)?(totals?|sum|summe|gesamt|average|mean)\s*:?", re.IGNORECASE)
_TOTAL_TOLERANCE = 1e-3  # a printed total is rounded


def named_inputs(table: Table, target: int, names: Sequence[str]) -> list[int]:
    """The columns with these names, each once."""
    used = list(dict.fromkeys(table.find(name) for name in names))
    if target in used:
        raise InputError(f"{table.names[target]!r} is the target, so it cannot be an input too")
    return used


def numeric_inputs(table: Table, target: int) -> tuple[list[int], dict[str, str]]:
    """The numeric columns beside the target, and why each of the others is left out."""
    used, ignored = [], {}
    for index, name in enumerate(table.names):
        is_empty = table.columns[index].null_count == len(table.lines)
        is_unnamed = index in table.unnamed
        is_padding = is_empty and is_unnamed  # as from a separator at the end of each line
        if index == target or is_padding:
            continue
        if is_empty:
            ignored[name] = "it is empty"
        elif is_unnamed:
            ignored[name] = "it has no name, like an index"
        elif not table.is_numeric(index):
            ignored[name] = "it is not numeric"
        else:
            used.append(index)
    return used, ignored


def read_columns(table: Table, used: list[int]) -> tuple[np.ndarray, dict[int, str]]:
    """The used columns as a matrix with a row for each of the table's, and why each unusable line is so."""
    values = np.empty((len(table.lines), len(used)), order="F")

    def parse(start: int, stop: int) -> None:
        for place in range(start, stop):
            values[:, place] = table.numbers(used[place])

    over_ranges(parse, len(used), _CELLS_FOR_A_THREAD // max(1, len(values)))
    is_bad = ~np.isfinite(values)
    skipped = dict(table.broken)
    for row in np.flatnonzero(is_bad.any(axis=1)).tolist():
        first_bad = used[is_bad[row].argmax()]
        skipped[int(table.lines[row])] = f"{table.names[first_bad]} {_fault(table.cell(first_bad, row))}"
    return values, skipped


def _fault(cell: str) -> str:
    if is_text(cell):
        return f"is {cell[:_MOST_QUOTED_CHARACTERS]!r}, not a number"
    return "is missing or infinite"


def ends_with_totals(table: Table, values: np.ndarray) -> bool:
    """Whether the last row is labelled "Total" or the like, and holds a sum or a mean of the rows above."""
    last = len(values) - 1
    if last < 2:  # one row is its own sum
        return False
    if not any(_TOTAL.fullmatch(table.cell(index, last)) for index in range(len(table.names))):
        return False
    sums = np.nan_to_num(values[:last], posinf=0, neginf=0).sum(axis=0)
    means = sums / last
    return bool(np.isclose(values[last], [sums, means], rtol=_TOTAL_TOLERANCE).any())
