import copy
from itertools import cycle, islice

import pytest
import torch
from torch import nn


@pytest.fixture
def model():
    return nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1))


@pytest.fixture
def noisy_model():
    """With dropout, and with buffers that training changes."""
    return nn.Sequential(nn.Linear(3, 8, bias=False), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.Linear(8, 1))


@pytest.fixture
def batches():
    return [(inputs, inputs.sum(1, keepdim=True)) for inputs in torch.randn(3, 6, 3)]


@pytest.fixture
def loss():
    return lambda model, batch: (model(batch[0]) - batch[1]).square().mean()


@pytest.fixture
def plain_loop(loss):
    """The losses of the loop that a user would write."""

    def run(model, batches, kind, lr, steps):
        model, losses = copy.deepcopy(model), []
        optimizer = kind(model.parameters(), lr=lr)
        for batch in islice(cycle(batches), steps):
            optimizer.zero_grad()
            value = loss(model, batch)
            value.backward()
            optimizer.step()
            losses.append(value.item())
        return pytest.approx(losses, rel=1e-4)

    return run


@pytest.fixture
def square():
    """A model x = 1, and the loss batch * x². GD multiplies x by 1 - 2 * lr * batch."""
    return nn.ParameterList([torch.ones((), dtype=torch.float64)]), lambda model, batch: batch * model[0] ** 2
