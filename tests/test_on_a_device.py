"""Every training function on the pretend device, and on a GPU if there is one, beside the CPU."""

import numpy as np
import pytest
import torch

from torchhw import lm
from torchhw.landscape import sweep, trace
from torchhw.lm.sources import random_source
from torchhw.optim import AdamW
from torchhw.regression import Regressor, bgd, mbgd

X = np.random.default_rng(0).normal(size=(40, 3))
Y = np.exp(X @ [0.3, -0.2, 0.1]) + 0.1 * np.cos(np.arange(40))
TEXT = lm.Corpus.from_text("a b c a b\na c c b a d\nb a b c")


def own_loop(steps, device):
    model = lm.LinearLM(len(TEXT.vocabulary), "concat", device=device)
    optimizer = AdamW(model.parameters(), lr=0.1, max_grad_norm=0.1, ema=0.5)
    contexts, outcomes = (tensor.to(device) for tensor in TEXT.examples())
    for _ in range(steps):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(contexts), outcomes).backward()
        optimizer.step()
    with optimizer.averaged():
        return model.loss(TEXT).item()


def dense(steps, device, **options):
    return lm.train(lm.LinearLM(4, "concat", device=device), random_source(4), steps, **options)


def fitted(steps, device, **options):
    model = lm.fit(TEXT, steps=steps, lr=0.3, device=device, **options)
    assert model.sample(2, seed=0, max_tokens=3)
    return model.training_loss, model.evaluate("a b d").loss


JOBS = {
    "a loop of one's own": own_loop,
    "train": dense,
    "train in mini-batches": lambda steps, device: dense(steps, device, batch_size=8),
    "compare": lambda steps, device: [x.loss for x in lm.compare(random_source(3), device, steps=steps)],
    "fit": fitted,
    "fit with validation": lambda steps, device: fitted(steps, device, valid=TEXT.with_unknown()),
    "fit a dense model": lambda steps, device: fitted(steps, device, dense=True),
    "bgd": lambda steps, device: bgd(X, Y, 0.1, steps, seed=0, device=device).weights,
    "mbgd": lambda steps, device: (
        mbgd(X, Y, 0.01, steps, 16, seed=0, optimizer="adam", device=device).weights
    ),
    "Regressor": lambda steps, device: (
        Regressor(2, "mbgd", link="exp", lr=0.01, epochs=steps, batch_size=16, device=device).fit(X, Y).coef_
    ),
    "trace": lambda steps, device: trace(steps=steps, device=device).runs["adam"].points,
    "sweep": lambda steps, device: sweep(steps=steps, lrs=[0.01], device=device).maps["adam"].residuals,
}


@pytest.mark.parametrize("job", JOBS)
def test_it_equals_the_cpu(job, device):
    np.testing.assert_allclose(JOBS[job](18, device), JOBS[job](18, "cpu"), rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("job", JOBS)
def test_more_steps_do_not_wait_more(job, pretend):
    def waits(steps):
        pretend.waits = 0
        JOBS[job](steps, "meta")
        return pretend.waits

    assert 0 < waits(54) == waits(18)


def test_a_regressor_that_picks_its_own_steps(device):
    on_device, on_cpu = (Regressor(loss="quartic", device=at).fit(X, Y) for at in (device, "cpu"))
    np.testing.assert_allclose(on_device.coef_, on_cpu.coef_, rtol=1e-6)


def test_the_pretend_device_is_as_strict_as_a_gpu(pretend):
    x = torch.ones(3, device="meta")
    with pytest.raises(AssertionError, match="mixes"):
        x + torch.ones(3)
    x.sum().item(), x.cpu(), x[x > 0], torch.ones(3).to("meta"), torch.ones(3).to("meta", non_blocking=True)
    assert pretend.waits == 4
