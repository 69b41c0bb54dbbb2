import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.testing import assert_close

from torchhw import InputError
from torchhw.lm import Corpus, Counts, LanguageModel, LinearLM, compare, optimum, theta_star, train
from torchhw.lm.sources import random_source, xor_source

FEATURES = ("onehot", "concat", "outer")
TWO_LINES = Corpus.from_text("a b\na c")


@given(
    features=st.sampled_from(FEATURES), size=st.integers(1, 7), shape=st.lists(st.integers(0, 3), max_size=2)
)
def test_gathered_logits_equal_explicit_features(features, size, shape):
    model, contexts = LinearLM(size, features), torch.randint(size, (*shape, 2))
    torch.nn.init.normal_(model.weight)
    before, last = F.one_hot(contexts, size).float().unbind(-2)
    outer = (last[..., :, None] * before[..., None, :]).flatten(-2)
    psi = {"onehot": last, "concat": torch.cat([last, before], -1), "outer": outer}[features]
    assert isinstance(model, torch.nn.Linear) and model.bias is None
    for logits in (model(contexts), model(psi)):
        assert_close(logits, F.linear(psi, model.weight))
    assert_close(model.feature_map.explicit(contexts), psi)


@pytest.mark.parametrize("features", FEATURES)
def test_the_loss_on_counts_is_the_loss_on_events(features):
    corpus = Corpus.from_text("the cat sat\nthe hat", "char")
    model = LinearLM(len(corpus.vocabulary), features, dtype=torch.float64)
    torch.nn.init.normal_(model.weight)
    contexts, outcomes = corpus.examples()
    losses = model.loss(corpus), F.cross_entropy(model(contexts), outcomes)
    assert_close(*losses)
    assert_close(*(torch.autograd.grad(loss, model.weight) for loss in losses))
    assert -model.log_probabilities(corpus).mean() == pytest.approx(losses[1].item())


@pytest.mark.parametrize(
    ("features", "add_k", "text", "perplexity"),
    [
        ("onehot", 0, "a b\na c", 2 ** (1 / 3)),
        ("onehot", 0, "b a", math.inf),
        ("onehot", 1, "b a", 5.646216),
        ("outer", 1, "b a", 4.578857),
        ("onehot", 1, "a b\na", 2.825235),
    ],
)
def test_theta_star_scores(features, add_k, text, perplexity):
    model = LinearLM(4, features).load_theta(theta_star(TWO_LINES, features, add_k))
    assert LanguageModel(model, TWO_LINES.vocabulary).evaluate(text).perplexity == pytest.approx(perplexity)


@pytest.mark.parametrize("features", FEATURES)
def test_theta_star_has_no_nan_in_any_context(features):
    model = LinearLM(4, features).load_theta(theta_star(TWO_LINES, features))
    contexts = torch.cartesian_prod(torch.arange(4), torch.arange(4))
    for inputs in (contexts, model.feature_map.explicit(contexts)):
        assert_close(model(inputs).softmax(-1).sum(-1), torch.ones(16))
    assert model.loss(TWO_LINES).item() == pytest.approx(math.log(2) / 3, abs=1e-6)


@pytest.mark.parametrize("features", FEATURES)
def test_training_reaches_theta_star(features):
    source = random_source(4)
    trained, best = LinearLM(4, features), LinearLM(4, features).load_theta(theta_star(source, features))
    assert train(trained, source) == pytest.approx(optimum(source, features).loss, abs=1e-4)
    assert_close(trained(source.contexts).softmax(-1), best(source.contexts).softmax(-1), atol=5e-3, rtol=0)


def test_theta_star_of_a_table_is_its_logarithm():
    table = torch.rand(3, 3, 3, dtype=torch.float64).softmax(-1)
    source = Counts.from_table(table, torch.rand(3, 3))
    assert_close(theta_star(source, "outer"), table.transpose(0, 1).reshape(9, 3).log())


def test_mini_batches_approach_the_optimum():
    source = random_source(4)
    losses = [train(LinearLM(4, "outer"), source, 600, 0.1, batch_size=256, seed=seed) for seed in (0, 0, 1)]
    assert losses[0] == losses[1] != losses[2]
    assert losses[0] == pytest.approx(source.entropy(), abs=5e-3)


def test_xor_costs_concat_ln_2():
    for model, error in zip(compare(xor_source()), (math.log(2), math.log(2), 0)):
        assert model.best.approximation_error == pytest.approx(error, abs=1e-12)
        assert model.loss == pytest.approx(error, abs=1e-4)


@given(st.lists(st.text("abc", min_size=1, max_size=8), min_size=1, max_size=6))
def test_richer_features_never_do_worse(lines):
    onehot, concat, outer = (optimum(Corpus.from_text("\n".join(lines), "char"), f).loss for f in FEATURES)
    assert onehot + 1e-9 >= concat >= outer >= 0


def test_a_last_token_source_needs_only_onehot():
    assert optimum(random_source(5, context=1), "onehot").approximation_error == pytest.approx(0, abs=1e-12)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: LinearLM(4, "outer")(torch.tensor([[0, 4]])), "token id 4"),
        (lambda: LinearLM(4, "concat")(torch.tensor([[-1, 0]])), "token id -1"),
        (lambda: LinearLM(4, "concat")(torch.tensor([[1]])), "shape"),
        (lambda: LinearLM(33_278, "outer"), "too large"),
        (lambda: LinearLM(4, "inner"), "features"),
        (lambda: Counts.from_table(torch.ones(2, 2)), "sum to 1"),
        (lambda: train(LinearLM(4), TWO_LINES, lr=1e39), "lr=1e"),
    ],
)
def test_bad_input(call, cause):
    with pytest.raises(InputError, match=cause):
        call()


def test_cuda(cuda):
    for model in compare(random_source(4), cuda):
        assert model.loss == pytest.approx(model.best.loss, abs=1e-4)
