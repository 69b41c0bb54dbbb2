"""The one callback through which every training function reports."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

PIECES = "pieces"  # a run that counts the pieces of a sparse model, and so is no curve
STEPS_PER_READ = 100  # few waits for an accelerator, and a progress bar that still moves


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


def read_back(tensors: Iterable["Tensor"], batch_size: int = STEPS_PER_READ) -> Iterator["Tensor"]:
    """Bring tensors of one shape, such as the losses of successive steps, to the CPU.

    Each read waits for an accelerator to finish its work, so its tensors are read `batch_size` at a time.
    A tensor that is on the CPU already is passed on at once, before the next one is computed.
    """
    import torch

    waiting = []
    for tensor in tensors:
        if tensor.is_cpu:
            yield tensor
            continue
        waiting.append(tensor)
        if len(waiting) == batch_size:
            yield from torch.stack(waiting).cpu()
            waiting.clear()
    if waiting:
        yield from torch.stack(waiting).cpu()
