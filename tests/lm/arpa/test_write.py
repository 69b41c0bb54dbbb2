import math
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from torchhw import InputError
from torchhw.lm import Corpus, LanguageModel, fit
from torchhw.lm.sources import help_topics

kenlm = pytest.importorskip("kenlm")
texts = st.lists(
    st.lists(st.sampled_from(["a", "b", "é", "<unk>"]), min_size=1, max_size=9), min_size=1, max_size=9
)


def assert_kenlm_agrees(model, path, lines):
    model.save(path)
    theirs = kenlm.Model(path)
    for line in lines:
        expected = [each.log_probability / math.log(10) for each in model.token_scores(line)]
        np.testing.assert_allclose([score for score, _, _ in theirs.full_scores(line)], expected, atol=2e-5)


@given(texts, texts, st.integers(1, 5), st.integers(0, 2))
def test_kenlm_scores_as_we_do(training, other, context, prune):
    corpus = Corpus.from_tokens([["a", "b", "é", "<unk>"], *training])
    model = fit(corpus, "ngram", context, prune=prune if context > 1 else 0, steps=8)
    assert_kenlm_agrees(model, "m.arpa", ["", *map(" ".join, training + other)])


@pytest.mark.parametrize(("prune", "path"), [(0, "m.ARPA"), (1, "m.arpa.gz")])
def test_kenlm_on_real_text(prune, path):
    corpus = help_topics("word")
    words = [corpus.vocabulary.tokens[i] for i in corpus.ids[:3000] if i]
    lines = [" ".join(words[start : start + 30]) for start in range(0, len(words), 30)]
    assert_kenlm_agrees(fit(corpus, "ngram", prune=prune, steps=10), path, lines + lines[0].split())


@pytest.mark.parametrize("max_vocabulary", [None, 1000])
def test_kenlm_prefers_a_sentence_to_the_same_with_a_typo(max_vocabulary):
    corpus = help_topics("word")
    lines = [line.split() for line in " ".join(corpus.vocabulary.tokens[i] for i in corpus.ids).split("\n")]
    model = fit(Corpus.from_tokens(lines[:-1500]), "ngram", max_vocabulary=max_vocabulary, steps=20)
    model.save("m.arpa")
    theirs, wins = kenlm.Model("m.arpa"), []
    for line in lines[-1500:]:
        for place in [place for place, word in enumerate(line) if word in model.vocabulary]:
            with_typo = [*line[:place], line[place] + "zq", *line[place + 1 :]]
            wins.append(theirs.score(" ".join(line)) > theirs.score(" ".join(with_typo)))
    assert len(wins) > 1000 and np.mean(wins) > 0.95


@pytest.mark.parametrize(
    ("is_listed", "max_vocabulary"), [(False, None), (False, 3), (True, None), (True, 3)]
)
def test_an_unknown_word_is_a_tenth_as_likely_as_the_rarest_known_one(is_listed, max_vocabulary):
    corpus = Corpus.from_text("a b c d\na b e\nc a f a")
    if is_listed:
        corpus, max_vocabulary = corpus.with_unknown(max_vocabulary), None
    model = fit(corpus, "ngram", max_vocabulary=max_vocabulary)
    assert_kenlm_agrees(model, "m.arpa", ["a b c", "c c a"])
    theirs = kenlm.Model("m.arpa")
    known = [word.replace("\n", "</s>") for word in model.vocabulary if word != "<unk>"]
    rarest = min(theirs.score(word, bos=False, eos=False) for word in known)
    assert theirs.score("zebra", bos=False, eos=False) == pytest.approx(rarest - 1, abs=1e-5)
    lowered = [  # by the same factor after every context
        list(theirs.full_scores(line))[-2][0] - model.token_scores(line)[-2].log_probability / math.log(10)
        for line in ("<unk>", "a b <unk>", "c a <unk>")
    ]
    assert np.ptp(lowered) < 1e-5


# NFC changes all but the first two: it composes e and its accent, decomposes U+09DC, and replaces U+212B.
@given(
    st.lists(
        st.lists(st.sampled_from(["a", "\xe9", "e\u0301", "\u09ac\u09dc", "\u212b", "A\u030a"]), min_size=1),
        min_size=1,
    )
)
def test_kenlm_knows_each_word_as_the_text_wrote_it(training):
    lines = [" ".join(line) for line in training]
    fit(Corpus.from_text("\n".join(lines)), "ngram", 2, steps=4).save("m")
    model = LanguageModel.load("m")
    model.save("m.arpa")
    theirs, forms = kenlm.Model("m.arpa"), Counter(map(model.vocabulary.tidy, set(" ".join(lines).split())))
    for line in lines:  # a word's forms share its probability
        shares = sum(math.log(forms[word]) for word in model.vocabulary.tidy(line).split())
        assert theirs.score(line) * math.log(10) == pytest.approx(model.score(line) - shares, abs=1e-3)
    unigrams = Path("m.arpa").read_text(encoding="utf-8").split("\n\n")[1].split("\n")[1:]
    expected = [*set(" ".join(lines).split()), "<s>", "</s>", "<unk>"]
    assert sorted(row.split("\t")[1] for row in unigrams) == sorted(expected)


def test_written_forms_have_the_options_applied():
    corpus = Corpus.from_text("\ufeffCAFE\u0301, noir", lowercase=True, split_punctuation=True)
    assert corpus.vocabulary.written_forms == {"caf\xe9": ["cafe\u0301"]}


@pytest.mark.parametrize(
    ("text", "unit", "options", "cause"),
    [
        ("a b", "word", {}, "ngram features"),
        ("a b", "word", {"features": "outer"}, "ngram features"),
        ("a b", "word", {"features": "ngram", "recall": 5}, "no recall"),
        ("a b", "word", {"features": "onehot", "dense": True}, "sparse"),
        ("a </s>", "word", {"features": "ngram"}, "</s>"),
        ("a <UNK>", "word", {"features": "ngram"}, "<UNK> for the unknown word"),
        ("a <eps>", "word", {"features": "ngram"}, "<eps>"),
        ("a #0", "word", {"features": "ngram"}, "#0"),
        ("red\0fox", "word", {"features": "ngram"}, "cannot hold"),
        ("half \ud800", "word", {"features": "ngram"}, "cannot hold"),
        ("a b", "char", {"features": "ngram"}, "spaces"),
    ],
)
def test_what_arpa_cannot_hold_is_refused(text, unit, options, cause):
    with pytest.raises(InputError, match=cause):
        fit(Corpus.from_text(text, unit), steps=1, **options).save("m.arpa")
    assert not list(Path().iterdir())


def test_names_that_promise_other_formats():
    model = fit(Corpus.from_text("a b"), "ngram", steps=1)
    with pytest.raises(InputError, match="cannot write the format"):
        model.save("m.klm")


@pytest.mark.parametrize("name", ["x.bin", "x.lm", "x.BINARY"])
def test_a_name_that_decoders_take_for_kenlms_is_refused(name):
    with pytest.raises(InputError, match=r"use \.safetensors"):
        fit(Corpus.from_text("a b"), "ngram").save(name)
    assert not Path(name).exists()


def test_options_that_arpa_cannot_keep_give_a_warning():
    with pytest.warns(UserWarning, match="cannot keep lowercase"):
        fit(Corpus.from_text("A b", lowercase=True), "ngram").save("m.arpa")
