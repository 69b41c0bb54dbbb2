import gzip
import json
import sys
import unicodedata
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from torchhw import InputError
from torchhw.lm import Corpus, LanguageModel, Vocabulary, fit
from torchhw.storage.reading import TextBlocks

SPACES = "".join(chr(code) for code in range(sys.maxunicode) if chr(code).isspace())


def spelt(corpus):
    tokens = (*corpus.vocabulary.tokens, *corpus.new_tokens)
    return [tokens[i] for i in corpus.open_ids]


@given(
    st.text(SPACES + "abé中😀\u0301\u200b\u2010\x00\x1b\ud800", max_size=60),
    st.sampled_from(["word", "char"]),
)
def test_splitting_is_pythons(text, unit):
    text = "x\n" + text
    lines = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    kept = {number: line for number, line in enumerate(lines, 1) if line.strip()}
    split = (lambda line: unicodedata.normalize("NFC", line).split()) if unit == "word" else list
    for vocabulary in (None, Vocabulary(("\n", "a", "<unk>"), unit)):
        corpus = Corpus.from_text(text, unit, vocabulary)
        assert spelt(corpus) == [token for line in kept.values() for token in [*split(line), "\n"]]
        assert corpus.line_numbers.tolist() == list(kept)


def test_every_kind_of_space_parts_words():
    assert spelt(Corpus.from_text("a".join(SPACES.replace("\n", "").replace("\r", "")))) == ["a"] * 26 + [
        "\n"
    ]


def test_the_table_of_new_tokens_grows():
    words = [f"word{number}" * (1 + number % 7) for number in range(5000)] + ["long" * 50_000]
    assert spelt(Corpus.from_text(" ".join(words * 2))) == [*words * 2, "\n"]


def test_files_folders_and_compression_give_one_text():
    Path("books/more").mkdir(parents=True)
    Path("books/a.txt").write_text("one two\n\nthree")
    Path("books/more/b.txt.gz").write_bytes(gzip.compress(b"four\n"))
    Path("books/empty.txt").touch()
    Path("books/.DS_Store").write_bytes(bytes(99))
    for source in ("books", ["books/a.txt", Path("books/more/b.txt.gz")]):
        corpus = Corpus.read(source)
        assert spelt(corpus) == ["one", "two", "\n", "three", "\n", "four", "\n"]
        assert corpus.line_numbers.tolist() == [1, 3, 1]
        assert set(corpus.document_starts) == {0, 5}


@pytest.mark.parametrize("name", ["t.jsonl", "t.json", "t"])
def test_json_lines(name):
    records = [
        {"id": 1, "text": "a b\nc", "title": "T"},
        {"text": None, "title": "U"},
        {"text": "d", "title": "V"},
    ]
    Path(name).write_text("\n\n".join(map(json.dumps, records)))
    corpus = Corpus.read(name)
    assert spelt(corpus) == ["a", "b", "\n", "c", "\n", "d", "\n"]
    assert corpus.line_numbers.tolist() == [1, 1, 5]
    assert set(corpus.document_starts) == {0, 5}
    assert spelt(Corpus.read(name, field="title")) == ["T", "\n", "U", "\n", "V", "\n"]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("t", '{"body": "a", "id": 1}', "line 1.*'body', 'id' with field="),
        ("t", '{"text": "a"}\n{"text": "b', "line 2.*not a JSON object"),
        ("t", '{"text": 3}', "does not hold text"),
        ("t.json", '[\n{"text": "a"}\n]', "not JSON Lines"),
        ("t.jsonl", "[" * 100_000, "line 1.*not a JSON object"),
    ],
    ids=["field", "cut off", "number", "array", "nested"],
)
def test_json_that_cannot_be_used(name, content, cause):
    Path(name).write_text(content)
    with pytest.raises(InputError, match=cause):
        Corpus.read(name)


def test_a_field_is_not_ignored_on_plain_text():
    Path("t").write_text("plain")
    with pytest.raises(InputError, match="not a JSON object"):
        Corpus.read("t", field="text")


def test_a_byte_order_mark_in_a_string_of_joined_files():
    assert Corpus.from_text("\ufeffwe\n\ufeffwe").vocabulary.tokens == ("\n", "we")


def test_tokens_and_ids():
    assert spelt(Corpus.from_tokens([["New York", " ", "é"], [], ("a",)])) == [
        "New York",
        " ",
        "é",
        "\n",
        "a",
        "\n",
    ]
    for lines in ([[7, 0], [7, 0]], np.array([[7, 0], [7, 0]]), torch.tensor([[7, 0], [7, 0]])):
        assert spelt(Corpus.from_tokens(lines)) == ["7", "0", "\n"] * 2
    for bad in (["a b"], [["a\nb"]], [[""]], [[1.5]], [1, 2], []):
        with pytest.raises(InputError):
            Corpus.from_tokens(bad)


def test_a_model_of_ids_scores_ids():
    model = fit(Corpus.from_tokens([[5, 0, 9], [5, 0, 7]]))
    expected = model.score("5 0 8")
    assert model.score([5, 0, 8]) == model.score(np.array([5, 0, 8])) == pytest.approx(expected)
    assert model.score([[5, 0, 8], []]) == pytest.approx([expected, model.score("")])
    assert model.advance(model.start(), 5) == model.advance(model.start(), "5")


@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        ('"Don\'t," said well-known Al...', '" Don\'t , " said well-known Al . . .'),
        ("pay $3,000.50 (<unk>)—now", "pay $ 3,000.50 ( <unk> ) — now"),
        ("नमस्ते, दुनिया।", "नमस्ते , दुनिया ।"),
    ],
)
def test_punctuation(text, tokens):
    assert spelt(Corpus.from_text(text, split_punctuation=True)) == [*tokens.split(), "\n"]


@pytest.mark.parametrize("block_bytes", [3, 7, 1000])
def test_paragraphs_wherever_the_blocks_end(block_bytes, monkeypatch):
    monkeypatch.setattr("torchhw.lm.text.files.TextBlocks", partial(TextBlocks, block_bytes=block_bytes))
    Path("t").write_text("\nab \n  c\nd\n \ne\n\n\nf\ng")
    corpus = Corpus.read("t", "char", paragraphs=True)
    assert "".join(spelt(corpus)) == "ab c d\ne\nf g\n"
    assert corpus.line_numbers.tolist() == [2, 6, 9]


def test_a_saved_model_tidies_what_it_scores():
    options = {"lowercase": True, "split_punctuation": True, "paragraphs": True}
    fit(Corpus.from_text("The cat,\nthe dog.\n\nA cat.", **options)).save("m")
    model, plain = LanguageModel.load("m"), fit(Corpus.from_text("the cat , the dog .\na cat ."))
    expected = pytest.approx(plain.score("a cat , the emu ."))
    assert model.score("A Cat,\nthe EMU.") == expected
    assert model.score(["A Cat,\nthe EMU.", "b"])[0] == expected
    assert model.most_likely("THE", prefix="C") == plain.most_likely("the", prefix="c")
    state, log_probability = model.advance(model.start(), "A Cat,")
    assert log_probability == pytest.approx(sum(x.log_probability for x in plain.token_scores("a cat ,")[:3]))
    assert state == model.advance(model.advance(model.start(), "a cat")[0], ",")[0]


def test_options_that_would_be_ignored_are_refused():
    with pytest.raises(InputError, match="for words"):
        Corpus.from_text("a", "char", split_punctuation=True)
    with pytest.raises(InputError, match="lowercase"):
        Corpus.from_text("a", vocabulary=Vocabulary(("\n", "a")), lowercase=True)


@pytest.mark.parametrize("rare", ["d", "<unk>"])
def test_a_limited_vocabulary_trains_the_unknown_word_on_the_rest(rare):
    model = fit(Corpus.from_text(f"a b a c\na b {rare}"), max_vocabulary=2)
    by_hand = fit(Corpus.from_text("a b a <unk>\na b <unk>"))
    assert model.vocabulary == by_hand.vocabulary
    assert model.score("a b <unk>") == pytest.approx(by_hand.score("a b <unk>"))
    assert ("<unk>" in " ".join(model.sample(50, seed=0))) == (rare == "<unk>")


def test_text_may_begin_with_empty_braces():
    Path("code").write_text("{}\nreturn\n")
    assert Corpus.read("code").vocabulary.tokens == ("\n", "{}", "return")


@pytest.mark.parametrize("unit", ["word", "char"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_nul_is_kept_in_a_file_as_in_a_string(unit, encoding):
    text = "the red\0fox ran\0\n\0and hid in the woods\n"
    Path("t").write_text(text + "\0\0", encoding)  # those at the very end are padding
    assert spelt(Corpus.read("t", unit)) == spelt(Corpus.from_text(text, unit))
    assert "red\0fox" in "".join(spelt(Corpus.read("t", unit)))
