"""ExponentialDecay beside torch's other schedulers."""

import math

import pytest
import torch
from torch.optim.lr_scheduler import ChainedScheduler, LinearLR, SequentialLR

from torchhw.optim import GD, ExponentialDecay


def step_sizes(optimizer, schedule, count):
    sizes = []
    for _ in range(count):
        sizes.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        schedule.step()
    return sizes


def chained(optimizer):
    return ChainedScheduler([LinearLR(optimizer, 0.01, total_iters=4), ExponentialDecay(optimizer, 0.1)])


def in_sequence(optimizer):
    return SequentialLR(
        optimizer, [LinearLR(optimizer, 0.1, total_iters=4), ExponentialDecay(optimizer, 0.5)], [4]
    )


EXPECTED = {
    chained: [(0.01 + 0.99 * min(t, 4) / 4) * math.exp(-0.1 * (t + 1)) for t in range(7)],
    in_sequence: [0.1, 0.325, 0.55, 0.775, *(math.exp(-0.5 * t) for t in (1, 2, 3))],
}


@pytest.mark.parametrize("build", EXPECTED)
@pytest.mark.parametrize("saved_after", [0, 2, 5])
@pytest.mark.parametrize("order", [1, -1], ids=["optimizer first", "schedule first"])
def test_it_combines_with_a_warm_up_and_resumes(build, saved_after, order):
    first, second = GD([torch.zeros(1)], 1.0), GD([torch.zeros(1)], 1.0)
    earlier, later = (first, build(first)), (second, build(second))
    sizes = step_sizes(*earlier, saved_after)
    for source, target in list(zip(earlier, later))[::order]:
        target.load_state_dict(source.state_dict())
    assert sizes + step_sizes(*later, 7 - saved_after) == pytest.approx(EXPECTED[build])


def test_resuming_by_last_epoch():
    optimizer = GD([{"params": [torch.zeros(1)], "initial_lr": 1.0}], 1.0)
    schedule = ExponentialDecay(optimizer, math.log(2), last_epoch=1)
    assert step_sizes(optimizer, schedule, 2) == pytest.approx([0.125, 0.0625])
