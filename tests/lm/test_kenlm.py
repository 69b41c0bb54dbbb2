import copy
import math
import pickle
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from torchhw import InputError, lm
from torchhw.lm import kenlm
from torchhw.lm.sources import help_topics

real = pytest.importorskip("kenlm")

# With a no-break space, a separator that Python splits at, and a word in both of its Unicode forms.
WORDS = ["a", "b", "10\xa0km", "x\x1cy", "caf\xe9", "cafe\u0301", "\u212b", "<unk>"]
numbers = st.tuples(st.integers(-4000, -2000), st.sampled_from([0, -250, -1500, 300]))
sentences = st.lists(
    st.tuples(
        st.sampled_from(
            [*WORDS, *WORDS[:2] * 4, "zebra", "\xc5", "<UNK>", "<s>", "</s>", "\u2003", "\ufeffa"]
        ),
        st.sampled_from([" ", " ", " ", "  ", "\t", "\n", "\r", "\x0b", "\x0c", "\xa0"]),
    ).map("".join),
    max_size=8,
).map("".join)


@st.composite
def arpa_files(draw):
    """Each n-gram's prefixes are listed, as KenLM requires. Its suffixes may have been pruned."""
    order, words = draw(st.integers(2, 5)), draw(st.sampled_from([WORDS, WORDS[:-1], WORDS[:4], WORDS[::5]]))
    inner = st.lists(st.sampled_from(words + words[:2] * 3), max_size=order)
    grams = {(word,) for word in [*words, "<s>", "</s>"]}
    for opens, middle, closes in draw(st.lists(st.tuples(st.booleans(), inner, st.booleans()), max_size=30)):
        gram = (*["<s>"] * opens, *middle, *["</s>"] * closes)[:order]
        grams |= {gram[:length] for length in range(1, len(gram) + 1)}
    sections = [sorted(x for x in grams if len(x) == length) for length in range(1, order + 1)]
    lines = ["\\data\\", *(f"ngram {n}={len(each)}" for n, each in enumerate(sections, 1))]
    for n, section in enumerate(sections, 1):
        lines += ["", f"\\{n}-grams:"]
        for gram in section:
            probability, back_off = (x / 1000 for x in draw(numbers))
            ending = f"\t{back_off}" if n < order and gram[-1] != "</s>" else ""
            lines.append(f"{probability}\t{' '.join(gram)}{ending}")
    return "\n".join([*lines, "", "\\end\\", ""]), [" ".join(each) for each in sections[-1]]


def their_model(path):
    config = real.Config()
    config.show_progress = False
    return real.Model(path, config)


def word_by_word(module, model, words, bos):
    state, results = module.State(), []
    (model.BeginSentenceWrite if bos else model.NullContextWrite)(state)
    for word in words:
        earlier, state = copy.copy(state), module.State()
        full = model.BaseFullScore(earlier, word, module.State())
        results += [model.BaseScore(earlier, word, state), full.log_prob, full.ngram_length, full.oov]
    return results


def assert_same_numbers(ours, theirs, sentence):
    def close(expected):
        return pytest.approx(expected, rel=1e-6, abs=5e-5)

    for bos, eos in ((True, True), (True, False), (False, True), (False, False)):
        assert ours.score(sentence, bos, eos) == close(theirs.score(sentence, bos, eos))
        mine, expected = (np.array([*x.full_scores(sentence, bos, eos)]).ravel() for x in (ours, theirs))
        assert mine == close(expected)
        words = sentence.split(" ")
        assert word_by_word(kenlm, ours, words, bos) == close(word_by_word(real, theirs, words, bos))
    assert ours.perplexity(sentence.encode()) == pytest.approx(theirs.perplexity(sentence), rel=1e-4)
    assert [word in ours for word in words] == [word in theirs for word in words]


@given(arpa_files(), st.lists(sentences, min_size=1, max_size=4))
def test_every_number_is_kenlms_under_any_arpa_file(file, others):
    content, listed = file
    Path("m.arpa").write_bytes(content.encode())
    try:
        theirs = their_model("m.arpa")
    except OSError as error:  # its table has little room for the n-grams that pruning has removed
        assert "probing_multiplier" in str(error)
        return
    ours = kenlm.Model("m.arpa")
    assert ours.order == theirs.order
    for sentence in others + listed[:4]:
        assert_same_numbers(ours, theirs, sentence)


def test_real_text_under_our_file_and_after_it_is_saved_in_our_format():
    corpus = help_topics("word")
    lm.fit(corpus, "ngram", prune=1, steps=10).save("m.arpa")
    lm.LanguageModel.load("m.arpa").save("m.safetensors")
    theirs, words = their_model("m.arpa"), [corpus.vocabulary.tokens[i] for i in corpus.ids[:600] if i]
    for ours in map(kenlm.Model, ("m.arpa", b"m.safetensors")):
        for start in range(0, len(words), 30):
            assert_same_numbers(ours, theirs, " ".join([*words[start : start + 20], "zebra", words[start]]))


@cache
def model_of(kind):
    corpus = lm.Corpus.from_text(
        "the cat sat on the mat\nthe dog sat\na cat ran", lowercase=kind == "lowercase"
    )
    options = {"recall": {"recall": 9}, "classes": {"classes": True}, "dense": {"dense": True}}
    return lm.fit(corpus, **options.get(kind, {}))


KINDS = ["default", "lowercase", "recall", "classes", "dense"]


@pytest.mark.parametrize("kind", KINDS)
def test_our_own_models_keep_their_scores(kind):
    native, sentence = model_of(kind), "The cat sat on the zebra zebra"
    model = pickle.loads(pickle.dumps(kenlm.Model(native)))
    expected = [each.log_probability / math.log(10) for each in native.token_scores(sentence)]
    assert [each.log_prob for each in model.full_scores(sentence)] == pytest.approx(expected, abs=1e-5)
    assert word_by_word(kenlm, model, [*sentence.split(), "</s>"], True)[::4] == pytest.approx(
        expected, abs=1e-5
    )
    assert model.score(sentence) == pytest.approx(model.score(sentence + " </s>", eos=False))
    assert model.score(sentence, eos=False) == pytest.approx(sum(expected[:-1]))
    assert ("The" in model, "zebra" in model, "</s>" in model) == (kind == "lowercase", False, True)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("fragment", ["", "cat", "cat sat", "the zebra sat", "cat sat on the mat"])
def test_what_follows_a_fragment_is_a_distribution(kind, fragment):
    model, before = kenlm.Model(model_of(kind)), kenlm.Model(model_of(kind)).score(fragment, False, False)
    words = ["</s>", *model_of(kind).vocabulary.tokens[1:]]
    total = sum(10 ** (model.score(f"{fragment} {word}", False, False) - before) for word in words)
    assert total == pytest.approx(1, abs=1e-5)


def test_the_lengths_of_ngrams_stop_at_the_start_and_ignore_classes():
    for kind in ("default", "recall", "classes"):
        model = kenlm.Model(model_of(kind))
        assert [x.ngram_length for x in model.full_scores("the cat sat on the dog ran")] == [
            2,
            3,
            4,
            5,
            5,
            2,
            1,
            2,
        ]
        assert [x.ngram_length for x in model.full_scores("the cat", bos=False, eos=False)] == [1, 2]


def test_another_models_state_is_refused():
    large, small = kenlm.Model(lm.fit(help_topics("word"), steps=0)), kenlm.Model(model_of("default"))
    for start in (large.BeginSentenceWrite, large.NullContextWrite):
        start(state := kenlm.State())
        large.BaseScore(state, "generator", state)
        for use in (small.BaseScore, small.BaseFullScore):
            with pytest.raises(InputError, match="not this model's"):
                use(state, "cat", kenlm.State())
