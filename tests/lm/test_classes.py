import math
import random
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from torchhw import InputError
from torchhw.lm import Corpus, Vocabulary, classes, fit

KINDS = {kind: [f"{kind}{i}" for i in range(40)] for kind in ("adjective", "noun", "verb")}
PATTERN = ["adjective", "noun", "verb", "adjective", "noun"]


def sentences(count, seed):
    """Any word of a kind can stand in any place of that kind."""
    chance = random.Random(seed)
    return "\n".join(" ".join(chance.choice(KINDS[kind]) for kind in PATTERN) for _ in range(count))


def log_likelihood(ids, of_word):
    """Of a bigram model of classes, from its definition. The text is a ring."""
    text = [of_word[i] for i in ids]
    pairs, totals, words = Counter(pairwise([text[-1], *text])), Counter(text), Counter(ids)
    of_classes = sum(n * math.log(n / totals[first]) for (first, _), n in pairs.items())
    return of_classes + sum(n * math.log(n / totals[of_word[word]]) for word, n in words.items())


@given(st.lists(st.integers(0, 8), min_size=5, max_size=60), st.integers(4, 6), st.sampled_from([1, 30_000]))
def test_once_it_settles_no_move_of_a_word_makes_the_text_likelier(ids, count, copies):
    """With many copies, the counts are beyond the table of n log n."""
    ids = [*ids, *range(9)]
    after, before = classes._neighbours_of(np.array(ids), 9)
    neighbours = tuple(side._replace(counts=side.counts * copies) for side in (after, before))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(classes, "_SWEEPS", 30)
        found = classes._cluster(neighbours, count).tolist()
    assert found[:2] == [0, 1] and min(found[2:]) >= 2
    for word in range(2, 9):
        for other in range(2, count):
            moved = [*found[:word], other, *found[word + 1 :]]
            assert log_likelihood(ids, moved) <= log_likelihood(ids, found) + 1e-7


def test_words_of_different_kinds_are_kept_apart_and_new_text_gains():
    corpus, test = Corpus.from_text(sentences(300, 0)), sentences(200, 1)
    plain, model = fit(corpus), fit(corpus, classes=True)
    for part in model._mixture.parts[1:]:
        of_kind = [set(part.ids[model.vocabulary.encode(words)]) - {1} for words in KINDS.values()]
        assert sum(map(len, of_kind)) == len(set.union(*of_kind))
    assert 40 ** (5 / 6) < model.evaluate(test).perplexity < 0.9 * plain.evaluate(test).perplexity


def test_a_text_that_repeats_itself_loses_under_1_percent():
    few = sentences(30, 0)
    corpus = Corpus.from_text("\n".join([few] * 20))
    assert fit(corpus, classes=True).evaluate(few).perplexity < 1.01 * fit(corpus).evaluate(few).perplexity


def test_a_validation_text_sets_the_weights():
    corpus = Corpus.from_text("\n".join([sentences(300, 0)] * 2)).with_unknown()
    valid, test = Corpus.from_text(sentences(50, 1), vocabulary=corpus.vocabulary), sentences(200, 2)
    guessed, fitted = fit(corpus, classes=True), fit(corpus, classes=True, valid=valid)
    assert fitted.weights[0] < 0.5 < 0.99 < guessed.weights[0]
    assert fitted.evaluate(test).perplexity < guessed.evaluate(test).perplexity


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"recall": 20},
        {"prune": 1},
        {"max_vocabulary": 30},
        {"features": "concat"},
        {"context": 1},
        {"context": 8},
    ],
)
@pytest.mark.parametrize("text", ["a", "a a a a <unk>", sentences(60, 0)], ids=["one word", "unk", "prose"])
def test_it_is_a_distribution_with_every_option(text, options):
    model = fit(Corpus.from_text(text), classes=True, steps=5, **options)
    state, _ = model.advance(model.start(), text.split()[0])
    each = [math.exp(model.advance(state, token)[1]) for token in model.vocabulary]
    assert len(model.weights) == 3 and min(each) > 0
    assert sum(each) == pytest.approx(1, abs=1e-5)
    assert model.next_probabilities(state) == pytest.approx(each, rel=1e-4)


def test_listed_and_new_words_keep_about_their_probability():
    text = sentences(60, 0)
    vocabulary = Vocabulary(("\n", "unused", *dict.fromkeys(text.split()), "<unk>"))
    plain, model = (fit(Corpus.from_text(text, vocabulary=vocabulary), classes=x) for x in (False, True))
    for word in ("unused", "zebra"):
        assert model.score(word, end=False) == pytest.approx(plain.score(word, end=False), abs=2)


def test_the_runs_are_reported_and_a_dense_model_is_refused():
    reports = []
    fit(Corpus.from_text("a b"), classes=True, steps=2, callback=reports.append)
    assert list(dict.fromkeys(each.run for each in reports)) == [
        "pieces",
        "training",
        "few classes",
        "many classes",
    ]
    with pytest.raises(InputError, match="classes are for the sparse model"):
        fit(Corpus.from_text("a b"), classes=True, dense=True)
