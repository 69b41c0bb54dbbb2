"""The one callback through which every training function reports."""

from collections.abc import Callable, Mapping
from typing import NamedTuple


class Progress(NamedTuple):
    """One report to a callback. Every training function takes a `callback`, and calls it with these.

    Attributes:
        run: Which of the job's runs this is about, such as an optimizer's name.
        step: How many steps the run has taken.
        total: The most steps that it may take.
        values: The height of each of the run's curves at this step, such as "loss".
        optimum: The lowest possible loss, where that is known.

    Example:
        >>> from torchhw.landscape import trace
        >>> reports = []
        >>> traced = trace("x^2", lr=0.25, steps=2, optimizers="gd", callback=reports.append)
        >>> [(report.run, report.step, float(report.values["loss"])) for report in reports]
        [('gd', 0, 1.0), ('gd', 1, 0.25), ('gd', 2, 0.0625)]
    """

    run: str
    step: int
    total: int
    values: Mapping[str, float]
    optimum: float | None = None


Callback = Callable[[Progress], None]


def silent(progress: Progress) -> None:
    """The default callback."""
