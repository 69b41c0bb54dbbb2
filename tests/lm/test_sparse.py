import math
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from torch.nn import functional as F
from torch.testing import assert_close

from torchhw import InputError
from torchhw.lm import Corpus, LanguageModel, LinearLM, SparseLM, fit, theta_star
from torchhw.lm.sources import help_topics

texts = st.lists(st.text("abcd", min_size=1, max_size=12), min_size=1, max_size=8).map("\n".join)
shapes = st.sampled_from([("onehot", 1), ("concat", 2), ("outer", 2), *(("all", n) for n in (1, 2, 3, 4))])


def random_model(corpus, shape=("all", 4), spread=1.0):
    model = SparseLM(corpus, *shape).double()
    torch.nn.init.normal_(model.weight, std=spread)
    return model


@given(texts, shapes, st.sampled_from(["auto", "tensor"]))
def test_loss_and_gradient_equal_the_dense_models(text, shape, backend):
    corpus = Corpus.from_text(text, "char").with_unknown()
    model = random_model(corpus, shape)
    dense, (contexts, outcomes) = model.to_dense(), corpus.examples(model.context)
    loss, dense_loss = model.objective(corpus, backend=backend)(), F.cross_entropy(dense(contexts), outcomes)
    assert_close(loss, dense_loss)
    (3 * loss).backward()
    (3 * dense_loss).backward()
    model.weight.data = model.weight.grad  # to_dense then lays the gradient out like the dense one
    laid_out, exists = model.to_dense(), dense.weight != 0
    assert_close(laid_out.weight, dense.weight.grad * exists)
    assert_close(laid_out.bias, dense.bias.grad)
    seen = dense.feature_map.explicit(contexts).T @ F.one_hot(outcomes, dense.vocab_size).float()
    assert torch.equal(exists, seen.T > 0)


@given(texts, texts, shapes)
def test_new_text_scores_as_under_the_dense_model(text, other, shape):
    corpus = Corpus.from_text(text, "char").with_unknown()
    model, new = random_model(corpus, shape), Corpus.from_text(other + "z", vocabulary=corpus.vocabulary)
    contexts, outcomes = new.examples(model.context)
    logits = model.to_dense()(contexts)
    assert_close(model(contexts), logits)
    assert_close(
        torch.from_numpy(model.log_probabilities(new)), -F.cross_entropy(logits, outcomes, reduction="none")
    )
    assert_close(model.loss(new), F.cross_entropy(logits, outcomes))


def test_threads_and_pieces_on_real_text():
    corpus = help_topics("word")
    model = random_model(corpus, spread=2.0)
    losses = [model.objective(corpus, backend=backend)() for backend in ("auto", "tensor")]
    assert_close(*(torch.autograd.grad(loss, model.weight) for loss in losses), rtol=1e-7, atol=1e-13)
    scores = model.log_probabilities(corpus)
    assert losses[0].item() == pytest.approx(-scores.mean(), rel=1e-12)
    contexts, outcomes = (x[::97] for x in corpus.examples(4))
    assert_close(
        torch.from_numpy(scores[::97]), -F.cross_entropy(model(contexts), outcomes, reduction="none")
    )
    assert model.float().loss(corpus).item() == pytest.approx(losses[0].item(), rel=1e-6)


@pytest.fixture(params=[False, True], ids=["sparse", "dense"])
def model(request):
    return fit(Corpus.from_text("a b\na c\na b a\nb"), dense=request.param)


@pytest.mark.parametrize("prompt", ["", "a", "c c", "z a b"])
def test_probabilities_sum_to_1(model, prompt):
    place = len(prompt.split())
    lines = [f"{prompt} {token}" for token in model.vocabulary.tokens[1:]] + [prompt] * bool(prompt)
    scores = [
        model.module.log_probabilities(Corpus.from_text(x, vocabulary=model.vocabulary))[place] for x in lines
    ]
    ending = 0 if prompt else dict(model.most_likely())["\n"]  # a blank line is not a sequence
    assert np.exp(scores).sum() + ending == pytest.approx(1, abs=1e-6)


def test_unknown_words_and_pairs_are_finite(model):
    scores = model.evaluate("a z\n\nc a")
    assert (scores.events, scores.unknown) == (6, 1)
    assert max(scores.perplexity, scores.perplexity_known) < 100
    assert scores.line_numbers.tolist() == [1, 3]
    assert scores.line_log_probabilities[1] == pytest.approx(-3 * model.evaluate("c a").loss)
    assert model.training_loss == pytest.approx(model.evaluate("a b\na c\na b a\nb").loss, rel=1e-5)


def test_a_literal_unk_is_the_unknown_word():
    model = fit(Corpus.from_text("a <unk>\na c"))
    assert model.evaluate("a z")[:5] == model.evaluate("a <unk>")[:5]
    assert len(model.vocabulary) == 4


@pytest.mark.parametrize("text", ["a", "a a a a"])
def test_a_tiny_corpus(text):
    model = fit(Corpus.from_text(text))
    assert model.evaluate(text).loss < model.evaluate("b b").loss < math.inf


@pytest.mark.parametrize(("temperature", "top_k"), [(1, None), (0.5, None), (2, 2)])
def test_samples_follow_the_probabilities(model, temperature, top_k):
    likely = [(token, p ** (1 / temperature)) for token, p in model.most_likely("a") if token != "<unk>"][
        :top_k
    ]
    drawn = Counter(model.sample(20_000, "a", temperature, top_k, seed=0, max_tokens=1))
    assert len(drawn) <= len(likely)
    for token, weight in likely:
        assert drawn[f"a {token}".strip()] / 20_000 == pytest.approx(
            weight / sum(w for _, w in likely), abs=0.012
        )


def test_sampling_is_seeded_and_keeps_the_prompt(model):
    assert (
        model.sample(20, "z  a", seed=1) == model.sample(20, "z a", seed=1) != model.sample(20, "z a", seed=2)
    )
    assert model.sample(1, "z", temperature=0) == model.sample(1, "z", top_k=1)
    assert all(line.startswith("z a") and "\n" not in line for line in model.sample(20, "z a"))


def test_it_beats_smoothed_bigrams_on_held_out_text():
    whole = help_topics("char")
    lines = "".join(whole.vocabulary.tokens[i] for i in whole.ids).split("\n")
    corpus = Corpus.from_text("\n".join(lines[:3000]), "char").with_unknown()
    valid, seen = Corpus.from_text("\n".join(lines[-500:]), vocabulary=corpus.vocabulary), []
    model = fit(corpus, valid=valid, callback=seen.append)
    bigrams = LinearLM(len(corpus.vocabulary)).load_theta(theta_star(corpus, "onehot", add_k=0.1))
    loss = model.evaluate(valid).loss
    assert loss < 0.7 * LanguageModel(bigrams, corpus.vocabulary).evaluate(valid).loss
    assert loss == pytest.approx(min(at.values["loss"] for at in seen if at.run == "validation"))


def test_a_saved_model_scores_the_same(model):
    model.save("m")
    loaded = LanguageModel.load("m")
    assert loaded.evaluate("a b z")[:5] == model.evaluate("a b z")[:5]
    assert loaded.sample(5, seed=0) == model.sample(5, seed=0)


def test_bad_model_files():
    fit(Corpus.from_text("a b\na c")).save("m")
    arrays, metadata = load_file("m"), safe_open("m", "numpy").metadata()
    Path("cut").write_bytes(Path("m").read_bytes()[:-9])
    save_file(arrays, "foreign")
    save_file(arrays, "newer", metadata | {"version": "2"})
    for name, cause in {"cut": "cut off", "foreign": "not a torchhw", "newer": "upgrade"}.items():
        with pytest.raises(InputError, match=cause):
            LanguageModel.load(name)
    for name, array in arrays.items():
        for damaged in (array[:-1], array * np.nan if name == "weight" else array + 200):
            save_file(arrays | {name: damaged}, "damaged", metadata)
            if not (name == "vocabulary" and len(damaged) < len(array)):  # that only respells a word
                with pytest.raises(InputError, match="damaged"):
                    LanguageModel.load("damaged")


def test_cuda(cuda):
    corpus = help_topics("word")
    assert fit(corpus, device=cuda).training_loss == pytest.approx(fit(corpus).training_loss, rel=1e-3)
