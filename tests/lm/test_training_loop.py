import math

import pytest
import torch

from torchhw import DivergenceError, lm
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


@pytest.mark.parametrize("steps", [1, 5], ids=["after the last step", "on the way"])
def test_a_divergence_has_the_losses_so_far(steps):
    """The first step overflows float32, so only the untrained model's loss is finite."""
    corpus, reports = lm.Corpus.from_text("a b\na c"), []
    with pytest.raises(DivergenceError) as dense:
        lm.train(lm.LinearLM(4), corpus, steps, lr=1e300)
    assert dense.value.losses.tolist() == pytest.approx([math.log(4)])
    with pytest.raises(DivergenceError) as fitted:
        lm.fit(
            corpus,
            dense=True,
            steps=steps + 1,
            lr=1e300,
            valid=corpus.with_unknown(),
            callback=reports.append,
        )
    assert fitted.value.losses.tolist() == [reports[0].values["loss"]]
