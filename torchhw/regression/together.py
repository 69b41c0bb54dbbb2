"""Ranks read different rows, so one may refuse while the others wait for it. Then all give its message."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

from torchhw.errors import DivergenceError, InputError
from torchhw.runtime.ranks import Ranks

Item = TypeVar("Item")


class _Refusal(NamedTuple):
    message: str


class _SharedError(InputError):
    """Every rank knows of it."""


def gather(ranks: Ranks, item: Item) -> list[Item]:
    """Every rank's item, unless one has come with a refusal in place of it."""
    items = ranks.gather(item)
    for each in items:
        if isinstance(each, _Refusal):
            raise _SharedError(each.message)
    return items


@contextmanager
def refusing_together(ranks: Ranks) -> Iterator[None]:
    """A rank that refuses in this block meets the others at their next `gather`, and all raise."""
    try:
        yield
    except (_SharedError, DivergenceError):  # all ranks diverge at once
        raise
    except InputError as error:
        if ranks.size == 1:
            raise
        gather(ranks, _Refusal(str(error)))
    else:
        gather(ranks, None)
