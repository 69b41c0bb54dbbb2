import math

import pytest
import torch
from torch.testing import assert_close

from torchhw import InputError
from torchhw.lm import Corpus, LinearLM, compare, optimum, theta_star, train
from torchhw.lm.sources import random_source, xor_source

FEATURES = ("onehot", "concat", "outer")


@pytest.mark.parametrize("features", FEATURES)
def test_training_reaches_theta_star(features):
    source = random_source(4)
    trained, best = LinearLM(4, features), LinearLM(4, features).load_theta(theta_star(source, features))
    assert train(trained, source) == pytest.approx(optimum(source, features).loss, abs=1e-4)
    assert_close(trained(source.contexts).softmax(-1), best(source.contexts).softmax(-1), atol=5e-3, rtol=0)


def test_mini_batches_approach_the_optimum():
    source = random_source(4)
    losses = [train(LinearLM(4, "outer"), source, 600, 0.1, batch_size=256, seed=seed) for seed in (0, 0, 1)]
    assert losses[0] == losses[1] != losses[2]
    assert losses[0] == pytest.approx(source.entropy(), abs=5e-3)


def test_xor_costs_concat_ln_2():
    for model, error in zip(compare(xor_source()), (math.log(2), math.log(2), 0)):
        assert model.best.approximation_error == pytest.approx(error, abs=1e-12)
        assert model.loss == pytest.approx(error, abs=1e-4)


def test_cuda(cuda):
    for model in compare(random_source(4), cuda):
        assert model.loss == pytest.approx(model.best.loss, abs=1e-4)


def test_each_step_has_a_new_batch_and_reports_its_mean_loss():
    source, seen = random_source(4), []
    best = LinearLM(4, "outer").load_theta(theta_star(source, "outer"))
    train(best, source, steps=7, lr=0.0, batch_size=100_000, callback=seen.append)
    losses = [progress.values["loss"] for progress in seen]
    assert len(set(losses)) == 8
    assert losses == pytest.approx([source.entropy()] * 8, abs=0.02)


@pytest.mark.parametrize(("decay", "rate"), [(None, 3), (0.5, 0.5)])
def test_a_step_of_gradient_descent_by_hand(decay, rate):
    source, model = random_source(4), LinearLM(4, "outer")
    (gradient,) = torch.autograd.grad(model.loss(source), model.weight)
    train(model, source, 1, 2.0, decay, optimizer="gd")
    assert_close(model.weight, -2.0 * math.exp(-rate) * gradient)


def test_compare_passes_on_every_option():
    source, seen = random_source(4), []
    options = {"steps": 5, "lr": 0.2, "decay": 0.1, "batch_size": 9, "seed": 3}
    options |= {"optimizer": "momentum", "optimizer_options": {"momentum": 0.5}}
    models = compare(source, callback=seen.append, **options)
    assert [model.loss for model in models] == [train(LinearLM(4, f), source, **options) for f in FEATURES]
    assert {(at.run, at.optimum) for at in seen} == {(model.features, model.best.loss) for model in models}


def test_a_device_that_cannot_train_is_refused_before_the_work():
    with pytest.raises(InputError, match="meta"):
        train(LinearLM(4, device="meta"), random_source(4), callback=pytest.fail)


def test_a_model_over_the_limit_is_not_trained():
    models = compare(random_source(4), max_cells=16, steps=1)
    assert [(model.weights, model.loss is None) for model in models] == [(16, False), (32, True), (64, True)]


def test_batches_of_a_text_follow_its_counts():
    corpus = Corpus.from_text("a b\na b\na b\na c")
    loss = train(LinearLM(4), corpus, 200, batch_size=256)
    assert loss == pytest.approx(optimum(corpus, "onehot").loss, abs=5e-3)
