"""What someone who checks an exercise needs: the rows in order, and the losses of a run that blew up."""

import pickle

import numpy as np
import pytest
import torch

from torchhw import DivergenceError
from torchhw.regression import Regressor, bgd, mbgd

BACKENDS = pytest.mark.parametrize("backend", ["auto", "tensor"])


@BACKENDS
@pytest.mark.parametrize("drop_last", [True, False])
def test_unshuffled_batches_are_those_of_torchs_loader(backend, drop_last):
    X, y = torch.randn(11, 2, dtype=torch.float64), torch.randn(11, dtype=torch.float64)
    w = torch.zeros(3, dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.SGD([w], lr=0.1)
    for _ in range(3):
        for inputs, targets in torch.utils.data.DataLoader(list(zip(X, y)), 4, drop_last=drop_last):
            optimizer.zero_grad()
            (w[0] + inputs @ w[1:] - targets).square().mean().backward()
            optimizer.step()
    fit = mbgd(X, y, 0.1, 3, 4, shuffle=False, drop_last=drop_last, init=[0, 0, 0], backend=backend)
    torch.testing.assert_close(fit.weights, w.detach())


@BACKENDS
@pytest.mark.parametrize(("epochs", "finite"), [(5, 6), (1000, 323)])
def test_a_divergence_has_the_losses_so_far(backend, epochs, finite):
    """Each epoch multiplies both residuals by 1 - 2 lr = -3. Their summed squares, 2 * 9^323, overflow."""
    with pytest.raises(DivergenceError) as caught:
        bgd([-1, 1], [-1, 1], lr=2.0, epochs=epochs, init=[0, 0], backend=backend)
    error = pickle.loads(pickle.dumps(caught.value))
    assert str(error) == str(caught.value) and str(error).startswith("descent diverged")
    assert error.losses == pytest.approx(9.0 ** np.arange(finite))


def test_a_regressors_losses_are_in_the_targets_units():
    with pytest.raises(DivergenceError) as caught:
        Regressor(method="bgd", lr=2.0, epochs=5).fit([-1, 1], [-10, 10])
    assert caught.value.losses == pytest.approx(100 * 9.0 ** np.arange(6))
