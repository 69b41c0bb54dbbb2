import math
import random
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from torchhw import InputError
from torchhw.lm import Corpus, LanguageModel, fit
from torchhw.lm.recall.weights import score_events
from torchhw.lm.sources import help_topics

LENGTH = 12
documents = st.lists(st.sampled_from(["a", "a", "b", "b", "c", "<unk>", "emu", "gnu", "\n"]), max_size=40)


@cache
def random_model():
    """Recall's weights are large and all different, so that a wrong feature shows."""
    model = fit(Corpus.from_text("a b a b a c\nb a a a a\nc a b a a"), recall=LENGTH, steps=20)
    weights = model._mixture.only.recall.weights
    weights[:] = np.random.default_rng(0).normal(size=len(weights))
    return model


def advanced(model, tokens):
    state = model.start()
    for token in tokens:
        state, _ = model.advance(state, token)
    return state


def by_definition(model, earlier):
    """The masses of the vocabulary's tokens, and what recalled unknown words have beside <unk>'s, over Z."""
    recall, ids = model._mixture.only.recall, model.vocabulary.ids
    by_distance, by_count, by_match, by_last = (
        x.reshape(16, -1) for x in np.split(recall.weights, [256, 512, 576])
    )
    line = " ".join(earlier).split("\n")[-1].split()
    context = ([0] * 4 + model.vocabulary.encode(line).tolist())[-4:]
    plain = dict(zip(ids, model.module(torch.tensor(context)).double().exp().tolist()))
    masses, window = dict(plain), earlier[-LENGTH:]

    def rarity(word):
        return recall.rarities[ids[word]] if word in ids else 15

    def bucket(number):
        return number - 1 if number <= 4 else 1 + math.ceil(math.log2(number))

    for word in set(window):
        uses = [place for place, token in enumerate(window) if token == word]
        match = max(
            n
            for use in uses
            for n in range(min(use, 3) + 1)
            if window[use - n : use] == window[len(window) - n :]
        )
        logit = (
            by_distance[rarity(word), bucket(len(window) - uses[-1])]
            + by_count[rarity(word), bucket(len(uses))]
        )
        logit += by_match[rarity(word), match] + by_last[rarity(window[-1]), match]
        masses[word] = plain.get(word, plain["<unk>"]) * math.exp(logit)
    total = sum(masses.values())
    return {word: mass / total for word, mass in masses.items()}


@given(documents)
def test_probabilities_are_the_definitions_and_sum_to_1(earlier):
    model, without_recall = random_model(), LanguageModel(random_model().module, random_model().vocabulary)
    expected, state, total = by_definition(model, earlier), advanced(model, earlier), 0
    for word in {*expected, "yak"}:
        probability = math.exp(model.advance(state, word)[1])
        if word not in model.vocabulary.ids:  # its share of <unk> is counted with that
            spelling = without_recall.token_scores(word)[0][1] - without_recall.token_scores("<unk>")[0][1]
            probability -= expected["<unk>"] * math.exp(spelling)
        assert probability == pytest.approx(expected.get(word, 0), rel=1e-4, abs=1e-12)
        total += probability
    assert total == pytest.approx(1, abs=1e-5)


@given(documents.map(lambda tokens: " ".join(tokens)))
def test_suggestions_are_the_same_probabilities(prompt):
    model = random_model()
    *finished, line = prompt.split("\n")
    earlier = [token for each in finished if each.strip() for token in [*each.split(), "\n"]] + line.split()
    expected = by_definition(model, earlier)
    del expected["<unk>"]
    assert dict(model.most_likely(prompt, 99)) == pytest.approx(expected, rel=1e-4)


@given(documents, documents, documents)
def test_a_later_token_never_changes_an_earlier_score(start, one_end, other_end):
    model, start = random_model(), " ".join([*start, "a "])
    first, second = (model.token_scores(start + " ".join(end)) for end in (one_end, other_end))
    shared = len(model.token_scores(start)) - 1
    assert first[:shared] == second[:shared]


def test_recall_stays_within_a_document_and_its_length():
    model = random_model()
    assert model.score(["emu a b", "emu a"])[1] == pytest.approx(model.score("emu a"))
    assert model.score("emu a b\nemu a") != pytest.approx(model.score("emu a b") + model.score("emu a"))
    Path("t.jsonl").write_text('{"text": "emu a b"}\n{"text": "emu a"}')
    scores = model.evaluate(Corpus.read("t.jsonl", vocabulary=model.vocabulary))
    assert scores.line_log_probabilities[1] == pytest.approx(model.score("emu a"))
    assert advanced(model, ["c", *"a" * LENGTH]) == advanced(model, ["emu", *"a" * LENGTH])


def test_samples_follow_the_probabilities():
    model, prompt = random_model(), "emu a b\nc a"
    likely = dict(model.most_likely(prompt, 99))
    drawn = model.sample(20_000, prompt, seed=0, max_tokens=1)
    for token, probability in likely.items():
        share = drawn.count(f"c a {token}".strip()) / len(drawn)
        assert share == pytest.approx(probability / sum(likely.values()), abs=0.012)


def test_a_sample_recalls_its_own_tokens():
    model, line = random_model(), "b"
    for _ in range(3 * LENGTH):
        ((token, _),) = model.most_likely(f"emu c\n{line}", 1)
        if token == "\n":
            break
        line += f" {token}"
    assert len(line.split()) > 2
    assert model.sample(1, "emu c\nb", temperature=0, max_tokens=3 * LENGTH) == [line]


def test_the_gradient_is_the_losss():
    model = random_model()
    sparse, recall = model._mixture.only.sparse, model._mixture.only.recall
    text = Corpus.from_text("a emu b <unk> a emu gnu\nb a emu c a", vocabulary=model.vocabulary)

    def found(weights):
        events = np.arange(len(text))
        result = score_events(
            sparse, recall._replace(weights=weights), text.open_ids, text.document_starts, events, True
        )
        return -np.where(result.recalled > -np.inf, result.recalled, result.scores).sum(), result.gradient

    for direction in np.random.default_rng(1).normal(size=(3, len(recall.weights))).astype(np.float32):
        above, below = (found(recall.weights + sign * np.float32(3e-3) * direction)[0] for sign in (1, -1))
        assert (above - below) / 6e-3 == pytest.approx(found(recall.weights)[1] @ direction, rel=5e-3)


def test_long_rows_and_threads_on_real_text():
    corpus = help_topics("word")
    model = fit(corpus, recall=LENGTH, steps=10)
    tokens = [corpus.vocabulary.tokens[i] for i in corpus.ids[:900]]
    scores = model.token_scores(" ".join(tokens))
    for place in range(0, 900, 13):
        expected = by_definition(model, tokens[:place])[tokens[place]]
        assert scores[place].log_probability == pytest.approx(math.log(expected), abs=1e-4)


def test_it_learns_that_a_documents_names_come_back_and_is_saved():
    chance = random.Random(0)

    def story(names):
        cast = chance.sample(names, 2)
        return "\n".join(f"{chance.choice(cast)} met {chance.choice(cast)}" for _ in range(10))

    corpus = Corpus.from_text("\n".join(story([f"n{i}" for i in range(400)]) for _ in range(150)))
    fit(corpus, recall=40).save("m")
    model, plain = LanguageModel.load("m"), fit(corpus)
    assert model.recall == 40
    for names in (list(corpus.vocabulary.tokens[2:]), ["Ann", "Bob"]):
        text = story(names)
        assert model.evaluate(text).perplexity < plain.evaluate(text).perplexity / 2
    assert model.most_likely("Ann met Ann\nAnn met", prefix="A")[0][0] == "Ann"


@pytest.mark.parametrize("text", ["a", "a\nb", "a b c " * 400])
def test_a_text_of_few_lines(text):
    assert math.isfinite(fit(Corpus.from_text(text), recall=9).score("a a z z"))


@pytest.mark.parametrize("options", [{"recall": -1}, {"recall": 10_001}, {"recall": 5, "dense": True}])
def test_bad_settings(options):
    with pytest.raises(InputError, match="recall"):
        fit(Corpus.from_text("a b"), **options)
