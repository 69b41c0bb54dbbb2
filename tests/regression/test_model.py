"""`RegressionModel`, and the loss that it shares with the compiled loop."""

import numpy as np
import pytest
import torch

from torchhw.optim import GD
from torchhw.regression import RegressionModel, bgd
from torchhw.regression.losses import Loss


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def test_the_module_does_not_broadcast_a_column():
    model = RegressionModel(1).load_weights([1.0, 2.0])
    X = torch.tensor([[1.0], [2.0]])
    assert model.loss(X, 2 * X + 1) == 0


@pytest.mark.parametrize("loss", ["squared", "quartic"])
@pytest.mark.parametrize("link", ["identity", "exp"])
def test_a_loop_of_ones_own_is_bgd(loss, link):
    X, y, start = torch.from_numpy(normal(20, 2)), torch.from_numpy(normal(20, seed=1)), [0.1, -0.2, 0.3]
    model = RegressionModel(2, loss, link, dtype=torch.float64).load_weights(start)
    optimizer = GD(model.parameters(), lr=0.001)
    for _ in range(3):
        optimizer.zero_grad()
        model.loss(X, y).backward()
        optimizer.step()
    expected = bgd(X, y, 0.001, 3, loss=loss, link=link, init=start).weights
    torch.testing.assert_close(model.weights, expected, rtol=1e-12, atol=0)


def test_without_a_bias_there_is_no_intercept():
    assert RegressionModel(2, bias=False).load_weights([3, 4]).weights.tolist() == [3, 4]


@pytest.mark.parametrize("loss", ["squared", "quartic"])
@pytest.mark.parametrize("link", ["identity", "exp"])
def test_the_curvature_is_autograds_where_predictions_are_too_high(loss, link):
    named, targets = Loss.named(loss, link), np.array([0.1, 0.2, -1.0])
    linear = torch.tensor([0.5, 1.0, 2.0], dtype=torch.float64, requires_grad=True)
    total = (named.predict(linear) - torch.from_numpy(targets)).pow(named.power).sum()
    (slopes,) = torch.autograd.grad(total, linear, create_graph=True)
    (curvatures,) = torch.autograd.grad(slopes.sum(), linear)
    assert named.curvature(linear.detach().numpy(), targets) == pytest.approx(curvatures.numpy())
