from functools import partial

import pytest
import torch

from torchhw.optim import GD, OPTIMIZERS, AdaGrad, Adam, Momentum


class TextbookRMSProp(torch.optim.Optimizer):
    """torch has no RMSProp with eps inside the root, so this is the formula in plain tensor code."""

    def __init__(self, params, lr, weight_decay=0.0, maximize=False):
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "maximize": maximize})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for param in (param for param in group["params"] if param.grad is not None):
                x, g = (torch.view_as_real(t) if t.is_complex() else t for t in (param, param.grad))
                g = (-g if group["maximize"] else g).add(x, alpha=group["weight_decay"])
                average = self.state[param].setdefault("square_avg", torch.zeros_like(x)).lerp_(g * g, 0.1)
                x.addcdiv_(g, (average + 1e-8).sqrt(), value=-float(group["lr"]))


PEERS = {
    GD: partial(torch.optim.SGD, foreach=False),
    Momentum: partial(torch.optim.SGD, momentum=0.9, foreach=False),
    AdaGrad: partial(torch.optim.Adagrad, eps=0, initial_accumulator_value=1e-8, foreach=False),
    Adam: partial(torch.optim.Adam, foreach=False),
}


@pytest.fixture(params=["auto", "tensor"])
def backend(request):
    return request.param


@pytest.fixture(params=OPTIMIZERS.values(), ids=OPTIMIZERS)
def kind(request):
    return request.param


@pytest.fixture
def ours(kind, backend):
    return partial(kind, backend=backend)


@pytest.fixture
def peer(kind):
    return PEERS.get(kind, TextbookRMSProp)


@pytest.fixture
def drive():
    """Steps an optimizer on seeded random gradients that do not depend on dtype or layout."""

    def run(optimizer, steps=5, seed=0, after=lambda: None):
        random = torch.Generator().manual_seed(seed)
        params = [param for group in optimizer.param_groups for param in group["params"]]
        for _ in range(steps):
            for param in params:
                noise = torch.randn(*param.shape, 2, generator=random).bfloat16().half().double()
                param.grad = (
                    (torch.view_as_complex(noise) if param.is_complex() else noise[..., 0])
                    .to(param)
                    .contiguous()
                )
            optimizer.step()
            after()
        return params

    return run
