"""What became of a run on a surface: "diverges" or "converges" where that is plain, and otherwise a number.

`Path.outcome` has the definitions.
"""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchhw.landscape.runners import Descent
from torchhw.progress import read_back

DIVERGES = "diverges"

_BLOWN_UP = 1e6  # a value this many times the function's size near the start has diverged
_LEAST_SIZE = 1.0  # a start where the function is nearly 0 and flat says nothing of its size
_FEWEST_VALUES = 3  # with fewer, one cannot tell whether a rise is speeding up
_LOOK_AHEAD = 200  # a run that is rising ever faster is followed for up to this many more steps
_VANISHED = 1e-4  # a gradient counts as zero below this, and below this share of the first one


class Run(NamedTuple):
    """A run up to its last finite point. Row t of each array is after t steps."""

    points: np.ndarray
    values: np.ndarray
    gradients: np.ndarray


def outcomes(
    runs: Sequence[Run], steps: int, is_noisy: bool, start_again: Callable[[list[int]], Descent]
) -> list[str]:
    """Each run's outcome. `start_again` gives a new descent of the runs at the given places in `runs`."""
    with np.errstate(all="ignore"):  # a diverged run's numbers may overflow
        words = [DIVERGES if len(run.values) <= steps else _seen(run, is_noisy) for run in runs]
        # An adaptive rule often rises like this for a while, and then shrinks its steps and comes back.
        rising = [place for place, run in enumerate(runs) if words[place] != DIVERGES and _speeds_up(run)]
        for place, keeps_rising in zip(rising, _keep_rising(start_again(rising), steps) if rising else ()):
            words[place] = DIVERGES if keeps_rising else words[place]
    return words


def blown_up(values: Tensor, slopes: Tensor, first_value: Tensor, first_slope: Tensor) -> Tensor:
    """Whether a value is not finite, or a million times the size of the function near the start.

    A slope is a gradient's norm. A run that lies lower and flatter than its start has found a valley,
    however deep that is.
    """
    size = (first_value.abs() + first_slope).clamp(min=_LEAST_SIZE)
    in_a_valley = (values < first_value) & (slopes < first_slope)
    return ~values.isfinite() | ((values.abs() > _BLOWN_UP * size) & ~in_a_valley)


def _seen(run: Run, is_noisy: bool) -> str:
    """The outcome of a run whose values are all finite, from its own steps alone."""
    values, slopes = run.values, np.linalg.norm(run.gradients, axis=1)
    if blown_up(*torch.from_numpy(np.array([values[-1], slopes[-1], values[0], slopes[0]]))):
        return DIVERGES
    if len(values) == 1:
        return ""
    quarter = max(1, (len(values) - 1) // 4)
    if not is_noisy and slopes[-quarter:].max() <= _VANISHED * min(1, slopes[0]):
        return "converges"
    before, after = values[-1 - quarter], values[-1]
    change = f"× {after / before:.4g}" if min(before, after) > 0 else f"changed by {after - before:+.3g}"
    return f"f {change} in the last {f'{quarter:,} steps' if quarter > 1 else 'step'}"


def _speeds_up(run: Run) -> bool:
    """Whether the value has risen ever faster through the second half of the run, to above its start."""
    if len(run.values) < _FEWEST_VALUES or run.values[-1] <= run.values[0]:
        return False
    rises = np.diff(run.values[-max(_FEWEST_VALUES, len(run.values) // 2) :])
    return bool((rises > 0).all() and (np.diff(rises) > 0).all())


def _keep_rising(descent: Descent, steps: int) -> list[bool]:
    """For each run, whether its value goes on rising after `steps`, until it blows up or we stop looking."""
    rows = read_back(torch.stack([values, gradients.norm(dim=0)]) for _, values, gradients in descent)
    first_value, first_slope = next(rows)
    before, _ = next(islice(rows, steps - 1, None))
    has_blown_up = has_fallen = torch.zeros_like(before, dtype=torch.bool)
    for values, slopes in islice(rows, _LOOK_AHEAD):
        has_fallen = has_fallen | ((values <= before) & ~has_blown_up)
        has_blown_up = has_blown_up | blown_up(values, slopes, first_value, first_slope)
        if (has_fallen | has_blown_up).all():
            break
        before = values
    return (~has_fallen).tolist()
