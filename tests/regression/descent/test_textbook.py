"""What someone who checks an exercise needs: the rows in order, and the losses of a run that blew up."""

import math
import pickle
import re
from inspect import signature

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from torchhw import DivergenceError, InputError
from torchhw.optim import OPTIMIZERS
from torchhw.regression import FitWarning, Regressor, bgd, least_squares, mbgd, polynomial_features
from torchhw.regression.descent.problem import shuffle

RAW = ([100, 200, 300, 400], [250, 450, 650, 850])
SMALL = ([0, 0.2, 0.4, 0.6], [1, 1.4, 1.8, 2.2])


def data(rows=37, inputs=3):
    random = np.random.default_rng(0)
    return random.uniform(-1, 1, (rows, inputs)), random.uniform(0, 2, rows)


@given(
    st.integers(1, 40),
    st.integers(0, 20),
    st.sampled_from(["squared", "quartic"]),
    st.sampled_from(["identity", "exp"]),
)
def test_each_gradient_is_autograds(rows, inputs, loss, link):
    X, y = map(torch.from_numpy, data(rows, inputs))
    w = torch.linspace(-0.3, 0.3, inputs + 1, dtype=torch.float64, requires_grad=True)
    linear = w[0] + X @ w[1:]
    value = ((linear.exp() if link == "exp" else linear) - y).pow(2 if loss == "squared" else 4).mean()
    value.backward()
    fit = bgd(X, y, lr=1e-3, epochs=1, loss=loss, link=link, init=w)
    torch.testing.assert_close((w - fit.weights) / 1e-3, w.grad)
    assert fit.losses[0] == pytest.approx(value.item())
    assert bgd(X, y, 0, 0, loss=loss, link=link, init=w).gradient_norm == pytest.approx(w.grad.norm().item())


@pytest.mark.parametrize("batch_size", [8, None])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize(
    ("loss", "link", "drop_last"), [("squared", "identity", True), ("quartic", "exp", False)]
)
def test_the_compiled_loop_equals_autograds(optimizer, loss, link, drop_last, batch_size):
    options = {
        "loss": loss,
        "link": link,
        "drop_last": drop_last,
        "optimizer": optimizer,
        "decay": 0.1,
        "seed": 1,
    }
    options["optimizer_options"] = {"weight_decay": 0.1}
    compiled, module = (
        mbgd(*data(), 0.01, 6, batch_size, backend=backend, **options) for backend in ("auto", "tensor")
    )
    assert compiled.weights == pytest.approx(module.weights, rel=1e-10)
    assert compiled.losses == pytest.approx(module.losses, rel=1e-10)


@pytest.mark.parametrize(
    ("rows", "size", "drop_last", "batches"),
    [(8, 2, True, 4), (9, 2, True, 4), (9, 2, False, 5), (5, 8, False, 1)],
)
def test_steps_decay_and_the_short_batchs_mean(rows, size, drop_last, batches):
    """With every y equal to 1, a batch of any size shrinks 1 - b by the factor 1 - 2 lr."""
    fit = mbgd(
        np.zeros((rows, 1)), np.ones(rows), 0.1, 3, size, drop_last=drop_last, decay=math.log(2), init=[0, 0]
    )
    assert fit.steps == 3 * batches
    assert 1 - fit.weights[0] == pytest.approx(math.prod(1 - 0.2 / 2**t for t in (1, 2, 3)) ** batches)


def test_each_epoch_shuffles_afresh_and_fairly():
    generator, seen = np.array([7], np.uint64), []
    for _ in range(6000):
        shuffle(order := np.arange(3, dtype=np.uint32), generator)
        seen.append(order)
    assert np.unique(seen, axis=0, return_counts=True)[1] == pytest.approx([1000] * 6, abs=100)
    # A row that every epoch dropped would keep a weight of 0.
    assert mbgd(np.eye(3), [1, 2, 3], 0.1, 30, 2, init=np.zeros(4), seed=0).weights.all()


def test_one_batch_of_all_rows_is_bgd():
    assert (mbgd(*data(), 0.1, 5, 37, seed=3).weights == bgd(*data(), 0.1, 5, seed=3).weights).all()


@pytest.mark.parametrize("backend", ["auto", "tensor"])
def test_seeds_and_the_global_generators(backend):
    before = torch.get_rng_state(), np.random.get_state()[1].copy()
    first, again, other = (mbgd(*data(), 0.1, 2, 4, seed=seed, backend=backend).weights for seed in (1, 1, 2))
    assert (first == again).all() and (first != other).all()
    assert torch.equal(before[0], torch.get_rng_state()) and (before[1] == np.random.get_state()[1]).all()


@pytest.mark.parametrize("epochs", [1, 10, 1000])
def test_divergence_names_a_stable_step(epochs):
    with pytest.raises(DivergenceError, match=r"lr=0\.01") as error:
        bgd(*RAW, lr=0.01, epochs=epochs, seed=0)
    stable = float(re.search(r"Try lr=([^,]+)", str(error.value))[1])
    assert (np.diff(bgd(*RAW, lr=stable, epochs=100, seed=0).losses) < 0).all()


def test_the_stable_step_allows_for_one_long_row_in_a_small_batch():
    X, y = np.r_[np.ones(99), 30], np.ones(100)
    with pytest.raises(DivergenceError) as error:
        mbgd(X, y, 0.9, 20, 1, seed=0)
    stable = float(re.search(r"Try lr=([^,]+)", str(error.value))[1])
    assert 0.5 < stable * 2 * (1 + 30**2) <= 1  # that row's own curvature


def test_a_loss_that_only_rises_from_a_perfect_start_has_not_diverged():
    fit = bgd(*SMALL, lr=1.0, epochs=20, init=[1 + 1e-9, 2])
    assert fit.loss > 100 * fit.losses[0]


def test_the_exp_link_thrown_to_zero_has_diverged():
    with pytest.raises(DivergenceError):
        bgd([1, 2, 3], [1, 2, 3], lr=1, epochs=50, link="exp", init=[1, 1])


@pytest.mark.parametrize(("excess", "converged"), [(0.8e-5, True), (1.2e-5, False)])
@pytest.mark.parametrize("loss", ["squared", "quartic"])
def test_converged_means_within_a_thousandth_of_a_percent(loss, excess, converged):
    """Predicting b for y = ±1 costs 1 + b², or 1 + 6b² + b⁴. The input is constant, so H is singular."""
    b = math.sqrt(excess / (1 if loss == "squared" else 6))
    assert bgd([3, 3], [1, -1], 0, 0, loss=loss, init=[b, 0]).converged is converged


@pytest.mark.parametrize("backend", ["auto", "tensor"])
def test_pausing_for_reports_changes_nothing(monkeypatch, backend):
    options = {"optimizer": "adam", "decay": 0.1, "seed": 0, "backend": backend}
    whole, reports = mbgd(*data(), 0.1, 5, 8, **options), []
    monkeypatch.setattr("torchhw.regression.descent.textbook._CELLS_BETWEEN_REPORTS", 1)
    paused = mbgd(*data(), 0.1, 5, 8, callback=reports.append, **options)
    assert (paused.weights == whole.weights).all()
    assert [(report.step, report.values["loss"]) for report in reports] == list(enumerate(whole.losses))


def test_bgd_hands_on_each_of_its_options():
    assert set(signature(mbgd).parameters) - set(signature(bgd).parameters) == {
        "batch_size",
        "drop_last",
        "shuffle",
    }
    options = {"decay": 0.1, "seed": 0, "optimizer": "momentum", "optimizer_options": {"momentum": 0.5}}
    reports = []
    fit = bgd(*data(), 0.1, 3, callback=reports.append, **options)
    assert (fit.weights == mbgd(*data(), 0.1, 3, None, **options).weights).all() and len(reports) == 4
    with pytest.raises(InputError, match="process group"):
        bgd(*data(), 0.1, 3, distributed=True)


def test_convergence_is_reported_truly():
    done = bgd(*SMALL, lr=0.5, epochs=1000)
    assert done.converged and done.weights == pytest.approx([1, 2])
    assert not bgd(*SMALL, lr=0.5, epochs=10).converged
    assert not bgd(*SMALL, lr=0.5, epochs=1000, decay=1).converged
    assert not bgd(
        1e6 + np.arange(4), [1, 2, 3, 4], lr=4e-13, epochs=1000
    ).converged  # though its gradient is tiny
    noisy = bgd(*data(), lr=0.3, epochs=500)
    assert noisy.converged and noisy.weights == pytest.approx(least_squares(*data()))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: mbgd(*data(5), 0.1, 1, 8), "drop_last=False"),
        (lambda: bgd([1, 2, math.nan, 4], [3, 5, 7, 9], 0.01, 5), "row 2"),
        (lambda: bgd([1, 2], [3, math.inf], 0.01, 0), "row 1"),
        (lambda: bgd([1, 2], [1, 2, 3], 0.1, 1), "2 rows"),
        (lambda: bgd(*SMALL, -1, 1), "lr"),
        (lambda: bgd(*SMALL, 0.1, 1, init=[0]), "init"),
        (lambda: bgd(*SMALL, 0.1, 1, device="cuda:99"), "not available"),
    ],
)
def test_bad_input(call, cause):
    with pytest.raises(InputError, match=cause):
        call()


@pytest.mark.parametrize("backend", ["auto", "tensor"])
@pytest.mark.parametrize("descend", [bgd, mbgd])
def test_features_that_hold_the_constant_need_intercept_false(descend, backend):
    X, y = data(32, 2)
    features = polynomial_features(X, 2)
    for ones_anywhere, init in [(features, None), (features[:, ::-1], None), (features, np.zeros(6))]:
        with pytest.raises(InputError, match="intercept=False"):
            descend(ones_anywhere, y, 0.1, 3, init=init)
    weights = np.zeros(6)
    for _ in range(3):
        weights = weights - 0.1 * 2 / 32 * features.T @ (features @ weights - y)
    fit = descend(features, y, 0.1, 3, intercept=False, init=np.zeros(6), backend=backend)
    assert fit.weights == pytest.approx(weights)
    assert len(descend(features, y, 0.1, 3, intercept=True).weights) == 7


def test_without_an_intercept_the_best_line_passes_through_the_origin():
    fit = bgd([1, 2], [3, 4], 0.1, 100, intercept=False)
    assert (*fit.weights, fit.best_loss) == pytest.approx((11 / 5, (0.8**2 + 0.4**2) / 2))
    assert repr(fit).splitlines()[2].split() == ["X[:,", "0]", "2.2"]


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


@pytest.mark.parametrize("backend", ["auto", "tensor"])
@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": None},
        {"batch_size": 8},
        {"batch_size": 8, "drop_last": False, "intercept": False},
        {"batch_size": 8, "shuffle": False, "loss": "quartic"},
    ],
)
def test_a_history_can_be_followed_by_hand(options, backend, monkeypatch):
    monkeypatch.setattr(
        "torchhw.regression.descent.textbook._CELLS_BETWEEN_REPORTS", 4000
    )  # spans of 2 epochs
    X, y = data()
    fit, plain = (
        mbgd(X, y, 0.01, 5, decay=0.1, seed=0, backend=backend, history=h, **options) for h in (1, 0)
    )
    history, power = fit.history, 4 if "loss" in options else 2
    assert plain.history is None and (history.weights[-1] == plain.weights).all()
    assert len(history.rows) == len(history.losses) == len(history.weights) - 1 == fit.steps
    features = X if "intercept" in options else np.column_stack([np.ones(len(X)), X])
    in_an_epoch = fit.steps // 5
    for step, rows in enumerate(history.rows):
        r = features[rows] @ history.weights[step] - y[rows]
        gradient = power * r ** (power - 1) @ features[rows] / len(rows)
        lr = 0.01 * math.exp(-0.1 * (1 + step // in_an_epoch))
        assert history.losses[step] == pytest.approx(np.mean(r**power))
        assert history.weights[step + 1] == pytest.approx(history.weights[step] - lr * gradient)
    taken = np.concatenate(history.rows[-in_an_epoch:])
    assert len(set(taken)) == len(taken) == (32 if in_an_epoch == 4 else 37)


def test_a_history_of_no_steps_and_one_too_long():
    history = mbgd(*SMALL, 0.1, 0, 2, init=[3, 4], history=True).history
    assert (history.weights.tolist(), history.rows, len(history.losses)) == ([[3, 4]], [], 0)
    assert "start" in repr(history)
    with pytest.raises(InputError, match="leave out history"):
        mbgd(*data(), 0.1, 10**7, 1, history=True)


@pytest.mark.filterwarnings("ignore:descent has not converged")
def test_lr_or_epochs_asks_the_regressor_for_descent():
    for options in ({"lr": 0.1, "epochs": 3}, {"lr": 0.3}, {"epochs": 50}):
        model, by_name = (Regressor(method=method, **options).fit(*data()) for method in ("auto", "bgd"))
        assert model.method_ == "bgd" and (model.coef_ == by_name.coef_).all()
    assert Regressor().fit(*data()).method_ == "exact"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"method": "exact", "lr": 0.1}, "exact does not use lr"),
        ({"method": "exact", "epochs": 5}, "exact does not use epochs"),
        ({"batch_size": 4}, "exact does not use batch_size"),
        ({"method": "bgd", "batch_size": 4}, "bgd does not use batch_size"),
    ],
)
def test_an_option_that_the_method_does_not_use_is_named(options, words):
    with pytest.warns(FitWarning, match=words):
        Regressor(**options).fit(*data())
