import math
import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from torchhw.lm import Corpus, LanguageModel, LinearLM, Vocabulary, fit, theta_star
from torchhw.lm.sources import help_topics
from torchhw.lm.sparse.calibration import Calibration
from torchhw.lm.sparse.layout import count_text
from torchhw.lm.sparse.penalty import penalties

KNESER_NEY = Path(__file__).parents[2] / "scripts" / "benchmarks" / "kneser_ney.py"
kneser_ney = runpy.run_path(str(KNESER_NEY))["perplexity"]


def training_and_test(unit):
    """The help topics without repeated lines, every fifth 50 held out. Tokens seen once become <unk>."""
    whole = help_topics(unit)
    text = whole.vocabulary.join([whole.vocabulary.tokens[i] for i in whole.ids])
    lines = list(dict.fromkeys(text.split("\n")))
    training = "\n".join(line for number, line in enumerate(lines) if number // 50 % 5)
    test = "\n".join(line for number, line in enumerate(lines) if not number // 50 % 5)
    counted = Corpus.from_text(training, unit)
    kept = [token for token, times in zip(counted.vocabulary.tokens, np.bincount(counted.ids)) if times > 1]
    vocabulary = Vocabulary((*kept, "<unk>"), unit)
    return (replace(Corpus.from_text(x, vocabulary=vocabulary), new_tokens=()) for x in (training, test))


def test_it_beats_kneser_ney_on_words_and_the_calibration_adds_to_its_lead():
    training, test = training_and_test("word")
    model, yardstick = fit(training), kneser_ney(training, test)
    lead = 1 - model.evaluate(test).perplexity / yardstick
    assert lead > 0.035  # about 6%; with the penalties for letters it is below 1%

    correction = torch.from_numpy(
        Calibration(training, np.bincount(training.ids))(np.zeros(len(training.vocabulary)))
    )
    model.module.bias.data.sub_(2 * correction)
    lead_if_reversed = 1 - model.evaluate(test).perplexity / yardstick
    assert lead > lead_if_reversed + 0.003


def test_ngram_features_beat_kneser_ney_too():
    training, test = training_and_test("word")
    assert fit(training, "ngram").evaluate(test).perplexity < 0.98 * kneser_ney(training, test)


def test_it_ties_with_kneser_ney_on_letters():
    training, test = training_and_test("char")
    assert fit(training).evaluate(test).perplexity < 1.01 * kneser_ney(training, test)


@pytest.mark.parametrize("text", ["a", "a a a a"])
def test_a_tiny_corpus(text):
    model = fit(Corpus.from_text(text))
    assert model.evaluate(text).loss < model.evaluate("b b").loss < math.inf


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


def test_cuda(cuda):
    corpus = help_topics("word")
    assert fit(corpus, device=cuda).training_loss == pytest.approx(fit(corpus).training_loss, rel=1e-3)


@pytest.mark.parametrize("dense", [False, True])
def test_validation_keeps_the_best_weights_and_does_not_disturb_training(dense):
    corpus, runs = Corpus.from_text("a b c\na b d\nb a"), ([], [])
    valid = Corpus.from_text("c b z a", vocabulary=corpus.with_unknown().vocabulary)
    fit(corpus, dense=dense, steps=18, callback=runs[0].append)
    model = fit(corpus, dense=dense, steps=18, valid=valid, callback=runs[1].append)
    training = [at for at in runs[1] if at.run == "training"]
    validation = {at.step: at.values["loss"] for at in runs[1] if at.run == "validation"}
    assert training[:-1] == runs[0][:-1]
    assert list(validation) == list(range(0, 19, 2))
    assert model.evaluate(valid).loss == pytest.approx(min(validation.values()))
    assert min(validation.values()) < validation[18]


def test_a_dense_fit_balances_the_loss_against_its_prior():
    corpus = Corpus.from_text("a b <unk>\na c\nb a")
    module = fit(corpus, dense=True, penalty=2.0).module
    (len(corpus) * module.loss(corpus) + 2.0 * module.weight.square().sum() / 8).backward()
    assert module.weight.grad.abs().max() < 0.02


def test_a_sparse_fit_balances_the_loss_against_its_penalty():
    corpus = Corpus.from_text("a b <unk>\na c\nb a")
    module = fit(corpus, penalty=2.0).module
    blocks, theta = module.feature_map.blocks, module.weight
    state = penalties(count_text(corpus.ids, len(corpus.vocabulary), blocks), blocks, 2.0)
    state = {name: torch.from_numpy(array) for name, array in state.items()}
    penalty = state["discount"] @ (theta**2 + 0.55**2).sqrt() + state["precision"] @ theta**2 / 2
    (len(corpus) * (module.loss(corpus) + penalty)).backward()
    assert module.weight.grad.abs().max() < 0.02


@pytest.mark.parametrize("dense", [False, True])
def test_a_small_model_starts_at_the_frequencies_and_takes_250_steps(dense):
    seen = []
    fit(Corpus.from_text("a a a"), dense=dense, callback=seen.append)
    assert [at.step for at in seen] == list(range(251))
    assert seen[0].values["loss"] == pytest.approx(-0.75 * math.log(0.75) - 0.25 * math.log(0.25))
