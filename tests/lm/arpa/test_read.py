import bz2
import gzip
import itertools
import lzma
import math
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from torchhw import InputError
from torchhw.lm import Corpus, LanguageModel, fit, mix
from torchhw.lm.sources import help_topics

SMALL = """\\data\\
ngram 1=5
ngram 2=3
ngram 3=1

\\1-grams:
-1.5\t<unk>\t0
-99\t<s>\t-0.25
-0.7\t</s>
-0.4\ta\t-0.5
-0.6\tcafé\t-0.125

\\2-grams:
-0.3\t<s> a\t-0.75
-0.2\ta café\t-1
-0.1\tcafé </s>

\\3-grams:
-0.05\t<s> a café

\\end\\
"""
# By hand: a 2-gram, a 3-gram, "a café" and "café" back off to "a", and "a" backs off to </s>.
SMALL_SCORES = [-0.3, -0.05, -1 - 0.125 - 0.4, -0.5 - 0.7]


def load(content, name="m.arpa"):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return LanguageModel.load(name)


def log10_scores(model, line):
    return [each.log_probability / math.log(10) for each in model.token_scores(line)]


def as_arpa(grams, order):
    """`grams` has the log probability and the back-off weight of each tuple of words."""
    sections = [[each for each in grams if len(each) == length] for length in range(1, order + 1)]
    lines = ["\\data\\", *(f"ngram {n}={len(each)}" for n, each in enumerate(sections, 1))]
    for n, section in enumerate(sections, 1):
        lines += ["", f"\\{n}-grams:"]
        lines += [
            f"{grams[x][0]}\t{' '.join(x)}" + (f"\t{grams[x][1]}" if n < order else "") for x in section
        ]
    return "\n".join([*lines, "", "\\end\\", ""])


def backed_off(grams, context, word):
    """The format's definition."""
    if (*context, word) in grams:
        return grams[(*context, word)][0]
    return grams.get(context, (0, 0))[1] + backed_off(grams, context[1:], word)


WORDS = ["a", "b", "c", "<unk>"]
numbers = st.tuples(st.floats(-6, 0).map(lambda x: round(x, 4)), st.sampled_from([0, -0.25, -1.5, 0.5, -99]))
any_ngram = st.lists(st.sampled_from([*WORDS, "<s>", "</s>"]), min_size=2, max_size=4).map(tuple)
lines = st.lists(st.lists(st.sampled_from(WORDS), max_size=7), max_size=6)


@given(
    st.lists(numbers, min_size=6, max_size=6),
    st.dictionaries(any_ngram, numbers, max_size=60),
    st.integers(1, 5),
    lines,
)
def test_any_set_of_ngrams_scores_by_the_definition(unigrams, longer, order, others):
    """They need not add up to 1, may lack their shorter n-grams, and may reach across a line's end."""
    grams = dict(zip([(word,) for word in [*WORDS, "<s>", "</s>"]], unigrams)) | longer
    model = load(as_arpa(grams, order))
    model.save("m")
    for line in [*others, *([word for word in each if word in WORDS] for each in longer)]:
        words = ("<s>", *line, "</s>")
        expected = [
            backed_off(grams, words[max(0, i - order + 1) : i], words[i]) for i in range(1, len(words))
        ]
        assert log10_scores(model, " ".join(line)) == pytest.approx(expected, abs=2e-5)
        assert model.score(" ".join(line)) / math.log(10) == pytest.approx(sum(expected), abs=1e-4)
        assert model.next_probabilities(line)[0] == pytest.approx(10 ** expected[-1], rel=1e-4)
    assert LanguageModel.load("m").score("a b c a") == model.score("a b c a")


def test_the_highest_order():
    line = ("<s>", *"abcabcabcabc")
    grams = {(word,): (-1, -0.5) for word in [*WORDS, "<s>", "</s>"]} | {line: (-0.125, 0)}
    assert log10_scores(load(as_arpa(grams, 13)), " ".join(line[1:]))[-3:] == pytest.approx(
        [-1.5, -0.125, -1.5]
    )
    with pytest.raises(InputError, match=r"line 15: the limit of a model's order is 13"):
        load(as_arpa(grams, 14))


@pytest.mark.parametrize("prune", [0, 1])
def test_real_text_scores_as_in_kenlm_and_as_before_it_was_written(prune):
    """The file has several blocks."""
    kenlm = pytest.importorskip("kenlm")
    corpus = help_topics("word")
    original = fit(corpus, "ngram", prune=prune, steps=10)
    original.save("m.arpa")
    model, theirs = LanguageModel.load("m.arpa"), kenlm.Model("m.arpa")
    model.save("again.arpa")
    again = kenlm.Model("again.arpa")
    words = [corpus.vocabulary.tokens[i] for i in corpus.ids[:3000] if i]
    for start in range(0, len(words), 30):
        line = " ".join(words[start : start + 20] + words[start + 30 : start + 20 : -1])
        assert log10_scores(model, line) == pytest.approx(log10_scores(original, line), abs=2e-5)
        for peer in (theirs, again):
            expected = [score for score, _, _ in peer.full_scores(line + " <unk>")]
            assert log10_scores(model, line + " <unk>") == pytest.approx(expected, abs=2e-5)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("m.arpa", SMALL),
        ("m.lm", "Made by a toolkit\n\n" + SMALL),
        ("m.arpa", SMALL.replace("ngram 1=5", "ngram  1=         5").replace("\n\n\\end", "\n\\end")),
        ("m.arpa", SMALL.replace("\t", "  ").replace("\n-", "\n -").rstrip()),
        ("m.arpa", SMALL.replace("\n", "\r\n")),
        (
            "m.arpa",
            SMALL.replace("\n\n", "\n")
            .replace("-0.05", "-5E-02")
            .replace("-0.3", "-.3")
            .replace("-1\n", "-1.\n"),
        ),
        ("m.arpa", SMALL.replace("-99", "-inf").replace("<unk>", "<UNK>")),
        ("m.ARPA", SMALL.encode("utf_16")),
        ("m.arpa", SMALL.encode("utf_8_sig")),
        ("m.arpa", SMALL.encode("cp1252")),
        ("m.lm.gz", gzip.compress(SMALL.encode())),
        ("m.arpa.bz2", bz2.compress(SMALL.encode())),
        ("m", lzma.compress(SMALL.encode())),
    ],
    ids=itertools.count(),
)
def test_files_as_toolkits_and_people_save_them(name, content):
    model = load(content, name)
    assert model.vocabulary.tokens == ("\n", "a", "café", "<unk>")
    assert log10_scores(model, "a café a") == pytest.approx(SMALL_SCORES, abs=1e-6)


def test_an_unknown_word_has_the_files_probability_and_is_spelt_only_in_a_mixture():
    load(SMALL).save("m")
    for model in (load(SMALL), LanguageModel.load("m")):
        scores = [model.score("zebra"), model.score("zebra " * 4000, end=False) / 4000]
        scores.append(model.advance(model.start(), "zebra")[1])
        assert np.divide(scores, math.log(10)) == pytest.approx([-0.25 - 1.5 - 0.7, -1.5, -1.75], abs=1e-4)
        assert mix([model, model], [0.5, 0.5]).score("zebra") < model.score("zebra") - 5


@pytest.mark.parametrize("word", ["10\xa0km", "cafe\u0301", "x\x1fy"])
def test_a_word_is_taken_byte_for_byte(word):
    load(SMALL.replace("café", word)).save("m")
    for model in (LanguageModel.load("m.arpa"), LanguageModel.load("m")):
        assert log10_scores(model, f"a\t{word} a") == pytest.approx(SMALL_SCORES, abs=1e-6)
        assert model.score(f"a {word} a") / math.log(10) == pytest.approx(sum(SMALL_SCORES))
        assert model.most_likely(f"a {word}", 1)[0][0] == "\n" and model.evaluate("café").unknown == 1
        model.save("again.arpa")
        assert LanguageModel.load("again.arpa").score(word) == pytest.approx(model.score(word))


def test_a_mixture_composes_its_words():
    mixture = mix([load(SMALL.replace("é", "e\u0301")), load(SMALL)], [0.5, 0.5])
    assert log10_scores(mixture, "a café a") == pytest.approx(SMALL_SCORES, abs=1e-6)


def test_a_file_without_unk_scores_it_as_kenlm_does():
    model = load(SMALL.replace("-1.5\t<unk>\t0\n", "").replace("1=5", "1=4"))
    assert log10_scores(model, "<unk>") == pytest.approx([-100.25, -0.7])


def test_more_words_than_two_bytes_can_number():
    grams = {(word,): (-5, -0.5) for word in ["<s>", "</s>", *map(str, range(70_000))]} | {
        ("69999", "69998"): (-1, 0)
    }
    assert log10_scores(load(as_arpa(grams, 2)), "69999 69998") == pytest.approx([-5.5, -1, -5.5])


def test_it_suggests_and_samples_without_the_marks():
    model = load(SMALL)
    assert model.most_likely("a", 1) == [("café", pytest.approx(10**-0.05))]
    assert set(" ".join(model.sample(300, seed=0)).split()) == {"a", "café"}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("-0.2\ta café", "x\ta café", "line 15: it does not begin with a log probability"),
        ("-0.2\ta café", "0.2\ta café", "line 15: it does not begin with a log probability"),
        ("-0.2\ta café", "nan\ta café", "line 15: it does not begin with a log probability"),
        ("-0.2\ta café", "-0,2\ta café", "line 15: it does not begin with a log probability"),
        ("-0.2\ta café", "-ion\ta café", "line 15: it does not begin with a log probability"),
        ("-0.4\ta", "-0.4e\ta", "line 10: it does not begin with a log probability"),
        ("-0.7\t</s>", "-0.7", "line 9: it has too few words for a 1-gram"),
        ("café </s>", "café", "line 16: it has too few words for a 2-gram"),
        ("café </s>", "tea </s>", "line 16: it has a word that is not among the 1-grams"),
        ("café </s>", "café a </s>", "line 16: only a finite back-off weight may follow"),
        ("café\t-1\n", "café\t-1 -1\n", "line 15: only a finite back-off weight may follow"),
        ("café </s>", "a café", "line 16: this 2-gram is listed twice"),
        ("-1.5\t<unk>", "-1.5\ta", "line 10: this 1-gram is listed twice"),
        ("-0.7\t</s>", "-0.7\tb", "line 6: the 1-grams lack </s>, which a model of lines needs$"),
        ("2=3", "2=4", "line 13: the header promises 4 2-grams, and this section has 3"),
        ("2=3", "2=1", "line 13: the header promises 1 2-grams, and this section has 3"),
        ("1=5", "1=6", "line 6: the header promises 6 1-grams"),
        ("2=3", "2=99999999999", "line 3: the n-grams may have at most"),
        ("ngram 2=3\n", "", "line 3: 'ngram 2=COUNT' should come here"),
        ("ngram 3=1\n", "", r"line 17: this is .*3-grams.*, where .end. should come"),
        ("\\end\\\n", "", "the file is cut off, where .end. should come"),
        ("\\end\\\n", "\\end\\\n" + SMALL, "line 21: there is more text"),
        ("\\data\\", "iARPA\n\n\\data\\", "compile-lm"),
        ("\\data\\", "data", "not an ARPA file"),
        ("\\data\\", "mmap lm http", "KenLM's binary format"),
    ],
    ids=itertools.count(),
)
def test_damage_is_refused_with_its_line(old, new, message):
    with pytest.raises(InputError, match=f"m.arpa.*{message}"):
        load(SMALL.replace(old, new))


def test_a_file_cut_off_anywhere_is_refused():
    for length in range(len(SMALL) - 1):
        with pytest.raises(InputError, match=r"m\.arpa"):
            load(SMALL[:length])
    with pytest.raises(InputError, match="cut off"):
        load(gzip.compress(SMALL.encode())[:-20])


def test_the_line_of_a_fault_far_into_the_file():
    fit(help_topics("word"), "ngram", steps=1).save("whole.arpa")
    rows = Path("whole.arpa").read_text(encoding="utf-8").split("\n")
    assert sum(map(len, rows)) > 2**22
    for row, fault in (("oops", "does not begin"), (rows[-11], "listed twice")):
        with pytest.raises(InputError, match=f"line {len(rows) - 9}: .*{fault}"):
            load("\n".join([*rows[:-10], row, *rows[-9:]]))


def test_it_cannot_be_mapped():
    fit(Corpus.from_text("a b"), "ngram", steps=1).save("m.arpa")
    with pytest.raises(InputError, match="cannot be mapped"):
        LanguageModel.load("m.arpa", mmap=True)


def test_its_module_can_be_trained_further():
    model = load(SMALL)
    model.module.bias.data[1] += 1
    assert np.sum(model.next_probabilities("a")) == pytest.approx(1)
    model.save("m")
    assert LanguageModel.load("m").score("a a") == pytest.approx(model.score("a a"))


def test_sphinxs_back_off_weight():
    model = load(SMALL.replace("-0.125", "99.999"))
    assert log10_scores(model, "café a") == pytest.approx([-0.25 - 0.6, 99.999 - 0.4, -1.2], abs=2e-5)


def test_an_order_without_ngrams_needs_no_section():
    model = load(SMALL.replace("3=1", "3=0").replace("\\3-grams:\n-0.05\t<s> a café\n", ""))
    assert log10_scores(model, "a café") == pytest.approx([-0.3, -0.75 - 0.2, -1 - 0.1])


def test_a_false_count_takes_no_memory():
    load(SMALL)
    tracemalloc.start()
    with pytest.raises(InputError, match="damaged"):
        load(SMALL.replace("2=3", "2=500000000"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10**8


@pytest.mark.parametrize(("name", "start"), [("m.arpa", "A toolkit's remark\n"), ("m.txt", "# remark\n\n")])
def test_it_is_not_read_as_a_text(name, start):
    Path(name).write_text(start + SMALL, encoding="utf-8")
    with pytest.raises(InputError, match="a language model in the ARPA format"):
        Corpus.read(name)
    Path("manual.txt").write_text("The format is this:\n" + SMALL, encoding="utf-8")
    assert "format" in Corpus.read("manual.txt").vocabulary


def test_a_word_in_two_forms_counts_once():
    text = "caf\xe9 noir\ncafe\u0301 au lait\nun caf\xe9"
    original = fit(Corpus.from_text(text), "ngram", 2)
    original.save("m.arpa")
    model = LanguageModel.load("m.arpa")
    assert model.score(text) == pytest.approx(original.score(text) - 3 * math.log(2), abs=1e-4)
    assert all(model.next_probabilities(prompt).sum() < 1 + 1e-6 for prompt in ("", "un"))
    other = fit(Corpus.from_tokens([["cafe\u0301", "vert"]]), "ngram", 2)  # given tokens are not composed
    mix([model, other], [0.5, 0.5]).save("mixed.arpa")
    assert LanguageModel.load("mixed.arpa").next_probabilities("un").sum() < 1 + 1e-6
