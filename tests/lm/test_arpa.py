import math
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
    corpus = Corpus.from_tokens([["a", "b", "é"], *training])
    model = fit(corpus, "ngram", context, prune=prune if context > 1 else 0, steps=8)
    assert_kenlm_agrees(model, "m.arpa", ["", *map(" ".join, training + other)])


@pytest.mark.parametrize(("prune", "path"), [(0, "m.ARPA"), (1, "m.arpa.gz")])
def test_kenlm_on_real_text(prune, path):
    corpus = help_topics("word")
    words = [corpus.vocabulary.tokens[i] for i in corpus.ids[:3000] if i]
    lines = [" ".join(words[start : start + 30]) for start in range(0, len(words), 30)]
    assert_kenlm_agrees(fit(corpus, "ngram", prune=prune, steps=10), path, lines + lines[0].split())


@pytest.mark.parametrize(
    ("text", "unit", "options", "cause"),
    [
        ("a b", "word", {}, "ngram features"),
        ("a b", "word", {"features": "outer"}, "ngram features"),
        ("a b", "word", {"features": "ngram", "recall": 5}, "no recall"),
        ("a b", "word", {"features": "onehot", "dense": True}, "sparse"),
        ("a </s>", "word", {"features": "ngram"}, "</s>"),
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
    model.save("m.arpa")
    with pytest.raises(InputError, match="for KenLM"):
        LanguageModel.load("m.arpa")
