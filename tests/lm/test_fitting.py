import math
import runpy
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch

from torchhw.lm import Corpus, LanguageModel, LinearLM, fit, theta_star
from torchhw.lm.calibration import Calibration
from torchhw.lm.sources import help_topics

BENCHMARK = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "benchmarks" / "kneser_ney.py"))
corpora, kneser_ney = BENCHMARK["corpora"], BENCHMARK["perplexity"]


@cache
def help_lines(unit="word"):
    """The help topics without repeated lines, with every fifth 50 held out."""
    lines = list(dict.fromkeys(BENCHMARK["lines_of"](help_topics(unit))))
    return [
        [line for number, line in enumerate(lines) if (number // 50 % 5 == 0) == x] for x in (False, True)
    ]


def made_up_lines(count, seed):
    """Words with Zipf's frequencies, half of which follow from the word before."""
    chance = np.random.default_rng(seed)
    ids = chance.zipf(1.3, (count, 12)) % 300
    for place in range(1, 12):
        follows = chance.random(count) < 0.5
        ids[follows, place] = (31 * ids[follows, place - 1] + chance.zipf(2.0, follows.sum())) % 300
    return [" ".join(f"w{i}" for i in line) for line in ids.tolist()]


def ratio_to_kneser_ney(training, test, features="all", context=4, unit="word", steps=None):
    training, test = corpora(training, test, unit)
    model = fit(training, features, context, steps=steps)
    return model.evaluate(test).perplexity / kneser_ney(training, test, context + 1)


@pytest.mark.parametrize(
    ("features", "unit", "most"), [("all", "word", 0.965), ("ngram", "word", 0.98), ("all", "char", 1.01)]
)
def test_it_beats_kneser_ney_on_words_and_ties_on_letters(features, unit, most):
    assert ratio_to_kneser_ney(*help_lines(unit), features, unit=unit) < most


@pytest.mark.parametrize("features", ["all", "ngram"])
@pytest.mark.parametrize("context", [2, 3])
def test_short_contexts_beat_kneser_ney_too(features, context):
    assert ratio_to_kneser_ney(*help_lines(), features, context) < 1


AWKWARD = {
    "two subjects": lambda lines, test: (lines + made_up_lines(60, 0), made_up_lines(200, 1)),
    "uneven duplicates": lambda lines, test: (
        [x for i, x in enumerate(lines) for _ in range(1 + i % 5)],
        test,
    ),
    "a few lines often": lambda lines, test: (lines + lines[::20] * 30, test),
    "three copies": lambda lines, test: (lines * 3, test),
    "sorted": lambda lines, test: (sorted(lines)[:-100], sorted(lines)[-100:]),
    "short lines": lambda *texts: [[" ".join(line.split()[:3]) for line in lines] for lines in texts],
    "one long line": lambda *texts: [[" ".join(lines)] for lines in texts],
    "tiny": lambda lines, test: (lines[:20], test),
}


@pytest.mark.parametrize("kind", AWKWARD)
@pytest.mark.parametrize(("features", "most"), [("all", 1.03), ("ngram", 1.05)])
def test_it_keeps_up_with_kneser_ney_on_awkward_texts(kind, features, most):
    lines, test = help_lines()
    assert ratio_to_kneser_ney(*AWKWARD[kind](lines[:1200], test[:300]), features) < most


@pytest.mark.parametrize("features", ["all", "ngram"])
def test_every_context_converges_in_the_steps_that_a_large_text_gets(features, monkeypatch):
    monkeypatch.setattr("torchhw.lm.sparse.training.WEIGHT_UPDATES", 0)
    lines, test = help_lines()
    training, test = corpora(lines[:1500], test[:400])
    for context in range(1, 13):
        perplexity, converged = (
            fit(training, features, context, steps=steps).evaluate(test).perplexity for steps in (None, 300)
        )
        assert perplexity == pytest.approx(converged, rel=0.003)
        assert perplexity < 1.01 * kneser_ney(training, test, context + 1)


def test_passages_that_different_lines_share_are_expected_again_and_copied_lines_are_not():
    """As in a dictionary, where each synonym repeats the definition."""
    definitions = list(dict.fromkeys(line for line in help_lines()[0] if len(line.split()) > 9))
    drawn = np.random.default_rng(0).choice(definitions, 3000).tolist()
    entries = [f"entry{number // 2} {line}" for number, line in enumerate(drawn)]
    training, test = corpora(entries[:2500], entries[2500:])
    undone = 1 / Calibration(training).penalty_factor
    lighter, usual = (fit(training, penalty=each).evaluate(test).perplexity for each in (1, undone))
    assert lighter < 0.9 * usual
    assert Calibration(Corpus.from_text("\n".join(drawn))).penalty_factor > 0.9


def test_every_copy_of_a_line_counts_and_one_more_prompt_changes_little():
    prompts = list(dict.fromkeys(" ".join(line.split()[:6]) for line in made_up_lines(150, 0)))

    def loss(distinct, copies):
        model = fit(Corpus.from_text("\n".join(prompts[:distinct] * copies)))
        return model.evaluate("\n".join(prompts[:99])).loss

    assert loss(100, 50) == pytest.approx(loss(99, 50), abs=0.01)
    assert loss(100, 1) > loss(100, 2) > loss(100, 10) > loss(100, 50)


def test_the_order_of_the_lines_does_not_matter():
    lines = made_up_lines(100, 0) + help_lines()[0][:100]
    vocabulary = Corpus.from_text("\n".join(lines)).vocabulary
    first, second = (
        fit(Corpus.from_text("\n".join(x), vocabulary=vocabulary)) for x in (lines, sorted(lines))
    )
    assert torch.equal(first.module.weight, second.module.weight)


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
    assert loss == pytest.approx([at.values["loss"] for at in seen if at.run == "validation"][-1])


def test_cuda(cuda):
    corpus = help_topics("word")
    assert fit(corpus, device=cuda).training_loss == pytest.approx(fit(corpus).training_loss, rel=1e-3)


@pytest.mark.parametrize(
    "options", [{}, {"prune": [0, 1]}, {"backend": "tensor"}, {"features": "concat"}, {"dense": True}]
)
def test_the_validation_curve_ends_at_the_models_loss_and_does_not_disturb_training(options):
    corpus, runs = Corpus.from_text("a b c\na b d\nb a"), ([], [])
    valid = Corpus.from_text("c b z a\na b c\nb b a", vocabulary=corpus.with_unknown().vocabulary)
    fit(corpus, steps=18, callback=runs[0].append, **options)
    model = fit(corpus, steps=18, valid=valid, callback=runs[1].append, **options)
    plain, training = ([at for at in run if at.run == "training"] for run in runs)
    validation = {at.step: at.values["loss"] for at in runs[1] if at.run == "validation"}
    assert training == plain
    assert list(validation) == list(range(0, 19, 2))
    assert model.evaluate(valid).loss == pytest.approx(validation[18])
    assert model.evaluate(corpus.with_unknown()).loss == pytest.approx(model.training_loss)


def test_a_dense_fit_balances_the_loss_against_its_prior():
    corpus = Corpus.from_text("a b <unk>\na c\nb a")
    module = fit(corpus, dense=True, penalty=2.0).module
    (len(corpus) * module.loss(corpus) + 2.0 * module.weight.square().sum() / 8).backward()
    assert module.weight.grad.abs().max() < 0.02


def test_a_small_dense_model_starts_at_the_frequencies_and_takes_250_steps():
    seen = []
    fit(Corpus.from_text("a a a"), dense=True, callback=seen.append)
    assert [at.step for at in seen] == list(range(251))
    assert seen[0].values["loss"] == pytest.approx(-0.75 * math.log(0.75) - 0.25 * math.log(0.25))
