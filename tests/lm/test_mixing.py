import itertools
import json
import math
import pickle
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from torchhw import InputError
from torchhw.lm import Corpus, LanguageModel, LinearLM, Vocabulary, fit, mix
from torchhw.lm.sources import help_topics

GENERAL = "the cat sat on the mat\nthe dog sat on the rug\na cat is on a mat\nthe cat is on the cat"
DOMAIN = "the pump is on\nthe valve is off\na pump is off\nthe pump sat"
WORDS = ["the", "cat", "pump", "is", "on", "off", "zebra", "né"]
KINDS = {
    "sparse": ({}, {"features": "ngram", "context": 2}),
    "recall": ({"recall": 6}, {"features": "onehot"}),
    "both recall": ({"recall": 3}, {"recall": 8}),
    "dense": ({}, {"dense": True}),
    "dense and recall": ({"dense": True}, {"recall": 5}),
    "classes": ({"classes": True}, {"context": 5}),
}
documents = st.lists(
    st.lists(st.sampled_from(WORDS), min_size=1, max_size=8).map(" ".join), min_size=1, max_size=4
).map("\n".join)
every_kind = pytest.mark.parametrize("kind", KINDS)


@cache
def models(kind):
    general, domain = (
        fit(Corpus.from_text(text), steps=15, **x) for text, x in zip((GENERAL, DOMAIN), KINDS[kind])
    )
    return general, domain, mix([general, domain], [0.7, 0.3])


def scores_of(model, text):
    return np.array([each.log_probability for each in model.token_scores(text)])


@every_kind
@given(documents)
def test_each_probability_is_the_weighted_sum_of_the_models_own(kind, text):
    general, domain, model = models(kind)
    expected = np.log(0.7 * np.exp(scores_of(general, text)) + 0.3 * np.exp(scores_of(domain, text)))
    assert scores_of(model, text) == pytest.approx(expected, abs=1e-5)
    assert model.score(text) == pytest.approx(expected.sum(), abs=1e-4)
    assert model.score(text, end=False) == pytest.approx(expected[:-1].sum(), abs=1e-4)
    state = model.start()
    for each, score in zip(model.token_scores(text), expected):
        if each.token in model.vocabulary:
            assert model.next_probabilities(state)[model.vocabulary.ids[each.token]] == pytest.approx(
                math.exp(score), rel=1e-4
            )
        state, found = model.advance(state, each.token)
        assert found == pytest.approx(score, abs=1e-5)


@every_kind
@given(documents)
def test_probabilities_add_up_to_at_most_1(kind, text):
    model = models(kind)[2]
    state, _ = model.advance(model.start(), text)
    assert model.next_probabilities(state).sum() == pytest.approx(1, abs=1e-9)
    known = [token for token in model.vocabulary if token != "<unk>"]
    short_words = {"".join(letters) for n in (1, 2) for letters in itertools.product("at", repeat=n)}
    for tokens in (model.vocabulary, {*known, *short_words, *WORDS}):
        assert sum(math.exp(model.advance(state, token)[1]) for token in tokens) <= 1 + 1e-5


@every_kind
@given(documents, st.sampled_from(WORDS), documents)
def test_no_score_depends_on_a_later_token(kind, start, word, rest):
    model = models(kind)[2]
    alone = scores_of(model, start)[:-1]
    assert scores_of(model, f"{start} {word} {rest}")[: len(alone)] == pytest.approx(alone, abs=1e-6)


@every_kind
def test_a_mixture_is_saved_pickled_and_streamed_whole(kind, monkeypatch):
    model, text = models(kind)[2], "the zebra is on\nthe pump is the zebra\n" * 3
    model.save("m")
    Path("t").write_text(text)
    for copy in (
        LanguageModel.load("m"),
        LanguageModel.load("m", mmap=True),
        pickle.loads(pickle.dumps(model)),
    ):
        assert (copy.weights, copy.vocabulary, repr(copy)) == ([0.7, 0.3], model.vocabulary, repr(model))
        assert copy.score(text) == model.score(text)
        assert copy.evaluate_files("t").loss == pytest.approx(model.evaluate(text).loss)


@every_kind
def test_samples_and_suggestions_follow_the_probabilities(kind):
    model = models(kind)[2]
    expected = dict(model.most_likely("the", 100))
    assert expected["pump"] == pytest.approx(math.exp(scores_of(model, "the pump")[1]), rel=1e-4)
    lines = model.sample(3000, "the", seed=0, max_tokens=1)
    for word in ("cat", "pump"):
        assert lines.count(f"the {word}") / 3000 == pytest.approx(
            expected[word] / sum(expected.values()), abs=0.03
        )


def test_long_texts_and_lists_score_as_short_ones():
    model, line = models("sparse")[2], " ".join(WORDS * 30)
    for end in (True, False):
        short = [model.score(each, end=end) for each in (line, "", "the")]
        assert model.score([line, "", "the"] * 30, end=end) == pytest.approx(short * 30)


def test_a_mixture_of_mixtures_is_the_mixture_of_all():
    general, domain, inner = models("recall")
    third, text = (
        fit(Corpus.from_text("the zebra is né"), steps=5),
        "the zebra sat <unk> pump\nan emu is the emu",
    )
    nested, flat = mix([inner, third], [0.5, 0.5]), mix([general, domain, third], [0.35, 0.15, 0.5])
    assert nested.weights == [0.5, 0.5]
    assert scores_of(nested, text) == pytest.approx(scores_of(flat, text))


def test_models_whose_arrays_have_different_types():
    large = fit(Corpus.from_tokens([range(70_000)]), "onehot", steps=1)
    small = models("sparse")[0]
    expected = np.logaddexp(scores_of(large, "the 69999"), scores_of(small, "the 69999")) - math.log(2)
    assert mix([large, small], [0.5, 0.5]).score("the 69999") == pytest.approx(expected.sum())


@every_kind
def test_a_weight_of_0_leaves_the_other_model(kind):
    general, domain, _ = models(kind)
    assert mix([general, domain], [0, 1]).score("the cat is zebra") == pytest.approx(
        domain.score("the cat is zebra")
    )


def test_fitted_weights_are_the_best_on_a_fine_grid():
    general, domain, _ = models("sparse")
    text, grid = (
        "the pump is off\nthe cat is on the rug\nthe emu is on",
        np.linspace(0.001, 0.999, 999)[:, None],
    )
    losses = -np.log(
        grid * np.exp(scores_of(general, text)) + (1 - grid) * np.exp(scores_of(domain, text))
    ).sum(1)
    Path("valid.txt").write_text(text)
    for valid in (text, Path("valid.txt"), Corpus.from_text(text)):
        first, second = mix([general, domain], valid=valid).weights
        assert (first, first + second) == (
            pytest.approx(grid[losses.argmin(), 0], abs=1e-3),
            pytest.approx(1),
        )


@pytest.mark.parametrize("dense", [False, True])
def test_training_a_model_later_does_not_change_the_mixture(dense):
    first = fit(Corpus.from_text(GENERAL), steps=3, dense=dense)
    first.module.bias.data[1] += 1
    model = mix([first, first], [0.5, 0.5])
    before = first.score("the cat")
    first.module.bias.data[1] += 1
    assert model.score("the cat") == pytest.approx(before) != first.score("the cat")


def test_models_without_unk_mix_only_if_they_know_the_same_words():
    first, second, third = (LanguageModel(LinearLM(3), Vocabulary(("\n", *x))) for x in ("ab", "ba", "ac"))
    assert mix([first, second], [0.5, 0.5]).score("a b") == pytest.approx(3 * math.log(1 / 3))
    with pytest.raises(InputError, match="has no <unk>"):
        mix([first, third], [0.5, 0.5])


@pytest.mark.parametrize(
    "option", [{"unit": "char"}, {"lowercase": True}, {"split_punctuation": True}, {"paragraphs": True}]
)
def test_models_that_split_text_differently_are_refused(option):
    corpus, (general, domain, _) = Corpus.from_text(DOMAIN, **option), models("sparse")
    with pytest.raises(InputError, match=f"{next(iter(option))} is .* for model 1 and .* for model 2"):
        mix([general, fit(corpus, steps=1)], [0.5, 0.5])
    with pytest.raises(InputError, match="for the held-out text"):
        mix([general, domain], valid=corpus)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "either"),
        ({"weights": [0.5, 0.5], "valid": "a"}, "either"),
        ({"weights": [1]}, "2 weights"),
        ({"weights": [0.7, 0.4]}, "add up to 1"),
        ({"weights": [1.5, -0.5]}, "at least 0"),
        ({"weights": [math.nan, 1]}, "at least 0"),
        ({"weights": "a text"}, "list of numbers"),
        ({"valid": " \n"}, "blank"),
        ({"valid": "valid.txt"}, "Corpus.read"),
    ],
)
def test_bad_weights_are_refused(options, cause):
    Path("valid.txt").write_text("a")
    with pytest.raises(InputError, match=cause):
        mix(models("sparse")[:2], **options)


def test_what_is_not_several_models_is_refused():
    general, _, model = models("sparse")
    for given_models, cause in (
        ([general], "from 2"),
        (general, "from 2"),
        (["a", "b"], "load"),
        ([model] * 17, "34"),
    ):
        with pytest.raises(InputError, match=cause):
            mix(given_models, valid="a")
    with pytest.raises(InputError, match="no single module"):
        _ = model.module


@pytest.mark.parametrize(
    ("name", "place", "value"),
    [
        ("part1.ids", 3, 999),
        ("part1.ids", 3, -1),
        ("part0.ids", 0, 1),
        ("part0.log_shares", 2, 1),
        ("part0.log_shares", 2, math.nan),
    ],
)
def test_damaged_arrays_are_refused(name, place, value):
    models("sparse")[2].save("m")
    arrays = load_file("m")
    arrays[name][place] = value
    save_file(arrays, "damaged", safe_open("m", "numpy").metadata())
    with pytest.raises(InputError, match="damaged"):
        LanguageModel.load("damaged")


@pytest.mark.parametrize(
    "change", [{"weights": [0.5, 0.6]}, {"weights": None}, {"parts": []}, {"parts": [1, 2]}]
)
def test_damaged_settings_are_refused(change):
    models("sparse")[2].save("m")
    metadata = safe_open("m", "numpy").metadata()
    metadata["settings"] = json.dumps(json.loads(metadata["settings"]) | change)
    save_file(load_file("m"), "damaged", metadata)
    with pytest.raises(InputError, match="damaged"):
        LanguageModel.load("damaged")


def test_a_mixture_with_an_arpa_file_needs_no_torch(python):
    fit(Corpus.from_text(GENERAL), "ngram", steps=3).save("general.arpa")
    models("sparse")[1].save("domain")
    script = """
import sys
from torchhw import lm
lm.mix([lm.LanguageModel.load(name) for name in ("general.arpa", "domain")], valid="the pump is on").save("m")
model = lm.LanguageModel.load("m")
print(model.score("the emu") < 0, len(model.sample(2)), "torch" in sys.modules)
"""
    assert python("-c", script).stdout.split() == ["True", "2", "False"]


def ngrams_in(path):
    return [row.split("\t")[1].split() for row in Path(path).read_text().split("\n") if "\t" in row]


def test_as_arpa_it_lists_every_ngram_with_its_mixed_probability_and_adds_up_to_1():
    texts = (GENERAL + "\na <unk> sat", DOMAIN)
    parts = [fit(Corpus.from_text(text), "ngram", context, steps=15) for text, context in zip(texts, (3, 1))]
    model, union = mix(parts, [0.6, 0.4]), set()
    for part in parts:
        part.save("part.arpa")
        union |= set(map(tuple, ngrams_in("part.arpa")))
    model.save("m.arpa")
    written, listed = LanguageModel.load("m.arpa"), ngrams_in("m.arpa")
    assert sorted(map(tuple, listed)) == sorted(union)
    for *context, word in (each for each in listed if len(each) > 1):
        prompt = [each for each in context if each != "<s>"]
        assert written.next_probabilities(prompt).sum() == pytest.approx(1, abs=1e-5)
        if context[0] == "<s>" or len(context) == 3:  # the mixture sees no more than this
            token = word.replace("</s>", "\n")
            ours, theirs = (x.next_probabilities(prompt)[x.vocabulary.ids[token]] for x in (model, written))
            assert theirs == pytest.approx(ours, rel=1e-5)


def test_a_short_ngram_is_mixed_from_its_own_context_alone():
    """So a model mixed with itself is written as it would be alone."""
    model = fit(Corpus.from_text(GENERAL + "\na <unk> sat"), "ngram", steps=15)
    mix([model, model], [0.5, 0.5]).save("m.arpa")
    text = "the cat is a dog\nmat the cat sat on a rug\non the dog sat on the mat the"
    assert scores_of(LanguageModel.load("m.arpa"), text) == pytest.approx(scores_of(model, text), abs=1e-4)


def test_kenlm_gives_the_arpa_file_nearly_the_mixtures_perplexity():
    kenlm = pytest.importorskip("kenlm")
    corpus = help_topics("word")
    lines = [line.split() for line in " ".join(corpus.vocabulary.tokens[i] for i in corpus.ids).split("\n")][
        :-1
    ]
    half, kept = len(lines) // 2, [line for i, line in enumerate(lines) if i // 50 % 10]
    parts = [fit(Corpus.from_tokens(each), "ngram", steps=20) for each in (kept[:half], kept[half:])]
    model, held_out = (
        mix(parts, [0.5, 0.5]),
        [" ".join(line) for i, line in enumerate(lines) if not i // 50 % 10],
    )
    model.save("m.arpa")
    theirs = kenlm.Model("m.arpa")
    known = [score for line in held_out for score, _, is_new in theirs.full_scores(line) if not is_new]
    assert 10 ** -np.mean(known) == pytest.approx(
        model.evaluate("\n".join(held_out)).perplexity_known, rel=0.03
    )


@pytest.mark.parametrize(
    "options", [{}, {"features": "ngram", "classes": True}, {"features": "ngram", "recall": 3}]
)
def test_other_mixtures_have_no_arpa_form(options):
    parts = [
        fit(Corpus.from_text("2 3 2 3 2 3"), steps=1, **each) for each in ({"features": "ngram"}, options)
    ]
    with pytest.raises(InputError, match="can be written as ARPA"):
        mix(parts, [0.5, 0.5]).save("m.arpa")
    assert not list(Path().iterdir())
