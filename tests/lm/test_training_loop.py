import math

import pytest
import torch

from torchhw import DivergenceError
from torchhw.lm.training_loop import take_steps
from torchhw.optim import GD
from torchhw.runtime.ranks import ALONE


def halving_steps(x, loss_of, read_every):
    return take_steps(loss_of, GD([x], lr=0.25), steps=8, decay=0.0, ranks=ALONE, read_every=read_every)


@pytest.mark.parametrize(("read_every", "read_at"), [(1, range(8)), (3, [0, 3, 3, 3, 6, 6, 6, 7])])
def test_losses_come_in_batches_and_none_is_lost(read_every, read_at):
    x = torch.ones((), requires_grad=True)
    seen = [(step, loss, x.item()) for step, loss in halving_steps(x, x.square, read_every)]
    assert seen == [(step, 0.25**step, 0.5**at) for step, at in enumerate(read_at)]
    assert x.item() == 0.5**8


@pytest.mark.parametrize("read_every", [1, 3, 100])
def test_the_steps_before_a_divergence_are_still_reported(read_every):
    x, seen = torch.ones((), requires_grad=True), []
    with pytest.raises(DivergenceError, match=r"lr=0\.25"):
        for step, _ in halving_steps(x, lambda: x.square() if x > 0.3 else x * math.inf, read_every):
            seen.append(step)
    assert seen == [0, 1]
