"""The one callback through which every training function reports."""

from collections.abc import Callable, Mapping
from typing import NamedTuple


class Progress(NamedTuple):
    """`values[name]` is the height of curve `name` of `run` after `step` of at most `total` steps."""

    run: str
    step: int
    total: int
    values: Mapping[str, float]
    optimum: float | None = None  # the lowest possible loss, where it is known


Callback = Callable[[Progress], None]


def silent(progress: Progress) -> None:
    """The default callback."""
