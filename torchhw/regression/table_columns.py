"""Choosing a table's columns, with the reason for each that is left out."""

from collections import Counter
from collections.abc import Sequence

from torchhw.errors import InputError
from torchhw.tables.table import Table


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
        is_empty = table.kind(index) == "empty"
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


def distinct_names(table: Table, used: list[int]) -> list[str]:
    """The names for the model. Two inputs of one name could not be told apart in its terms."""
    names = [table.names[index] for index in used]
    for name, count in Counter(names).items():
        if count > 1:
            places = " and ".join(str(index + 1) for index in used if table.names[index] == name)
            raise InputError(
                f"columns {places} are both called {name!r}; rename one, or use only one of them"
            )
    return names
