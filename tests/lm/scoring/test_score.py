import copy
import math
import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from torchhw import InputError
from torchhw.lm import Corpus, LanguageModel, LinearLM, SparseLM, fit
from torchhw.optim import GD
from torchhw.storage.reading import TextBlocks

TEXT = "a b c a b\nb c a\na a b café\nc\n" * 2 + "b a c c b a\n" * 3 + "a b c\nc a\nb b a"
KINDS = {
    "default": {},
    "ngram": {"features": "ngram", "context": 3},
    "pruned": {"prune": 2},
    "dense": {"dense": True},
    "recall": {"recall": 5},
    "char": {},
}
words = st.sampled_from(["a", "b", "c", "café", "cafe\u0301", "zebra", "中", "<unk>", "x" * 70])
lines = st.lists(words, max_size=80).map(" ".join)


@cache
def model_of(kind):
    return fit(Corpus.from_text(TEXT, "char" if kind == "char" else "word"), **KINDS[kind])


@pytest.mark.parametrize("kind", KINDS)
@given(line=lines)
@example(line="a b c " * 50 + "café" * 40)  # more tokens, and more letters, than a kernel takes at once
def test_every_way_to_score_a_line_agrees(kind, line):
    model, tolerance = model_of(kind), {"rel": 1e-6, "abs": 1e-5}
    scores, state = model.token_scores(line), model.start()
    total = pytest.approx(sum(each.log_probability for each in scores), **tolerance)
    assert model.score(line) == total
    assert model.score(line + "\r\n") == total
    assert model.score(["b a", line, ""])[1] == total
    if line:
        assert model.evaluate(line).line_log_probabilities[0] == total
    for each in scores:
        state, log_probability = model.advance(state, each.token)
        assert log_probability == pytest.approx(each.log_probability, **tolerance)
        hash(state)


@pytest.mark.parametrize("kind", ["default", "ngram", "pruned", "dense"])
@given(
    line=st.lists(st.sampled_from(["a", "b", "c", "café", "<unk>"]), min_size=1, max_size=150).map(" ".join)
)
def test_known_words_score_as_torchs_softmax_of_the_logits(kind, line):
    model = model_of(kind)
    contexts, outcomes = Corpus.from_text(line, vocabulary=model.vocabulary).examples(model.module.context)
    expected = -torch.nn.functional.cross_entropy(model.module(contexts), outcomes, reduction="sum")
    assert model.score(line) == pytest.approx(expected.item(), rel=1e-5)


def test_a_list_has_a_score_for_each_item():
    model = model_of("default")
    ends_at_once = math.log(dict(model.most_likely("", 99))["\n"])
    both = model.score("a b") + model.score("c")
    for times in (1, 3000):  # a long list takes another path
        assert model.score(["", "a b", " \n", "a b\n\nc", ""] * times) == pytest.approx(
            [ends_at_once, model.score("a b"), ends_at_once, both, ends_at_once] * times
        )
    for bad in (["a", None], b"a", [None]):
        with pytest.raises(InputError):
            model.score(bad)
    assert model.score("a b\n\nc") == pytest.approx(both)
    assert model.score([]).shape == (0,)
    assert model.score(np.array(["a b", "c"])).tolist() == model.score(iter(["a b", "c"])).tolist()
    assert model.score("a b\n" * 6000) == pytest.approx(6000 * model.score("a b"))


def test_states_merge_once_the_context_agrees():
    model = model_of("ngram")
    first, second = (model.advance(model.start(), text)[0] for text in ("c zebra a b", "b emu a b"))
    assert first == second != model.advance(model.start(), "c a b")[0]
    assert model.advance(first, "\n")[0] == model.start()


@pytest.mark.parametrize("kind", ["default", "recall"])
@pytest.mark.parametrize("state", [(0, 0, 0, 10**6), (0, 0, 0, -1), (0, 0, 0, 2**40)])
def test_another_models_state_is_refused(kind, state):
    model = model_of(kind)
    state = type(model.start())(state)
    for use in (partial(model.advance, state, "a"), partial(model.most_likely, state)):
        with pytest.raises(InputError, match="not this model's"):
            use()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("prompt", ["", "a", "c b zebra", "b c a a b c a b"])
def test_a_state_stands_for_its_prompt(kind, prompt):
    model = model_of(kind)
    state = model.start()
    for each in model.token_scores(prompt)[:-1]:
        state, _ = model.advance(state, each.token)
    for same in (state, pickle.loads(pickle.dumps(state)), model.advance(model.start(), prompt)[0]):
        assert model.most_likely(same, 99) == model.most_likely(prompt, 99)


def test_a_state_is_never_read_as_a_tokenizers_ids():
    model = fit(Corpus.from_tokens([[7, 1, 2], [7, 1, 2], [1, 7, 3]]))
    state, _ = model.advance(model.start(), [7, 1])
    assert model.most_likely(state) == model.most_likely((7, 1)) != model.most_likely(tuple(state))
    for use in (model.score, model.token_scores, partial(model.advance, state), model.plot):
        with pytest.raises(InputError, match=r"(?i)state"):
            use(state)
    with pytest.raises(InputError, match="not this model's"):
        model_of("ngram").most_likely(state)


def test_a_vocabulary_is_a_container_of_its_tokens():
    vocabulary = model_of("default").vocabulary
    assert "café" in vocabulary and "zebra" not in vocabulary
    assert sorted(vocabulary) == ["\n", "<unk>", "a", "b", "c", "café"]


@pytest.mark.parametrize(("kind", "line", "size"), [("default", " a  café中 ", 11), ("char", "é a", 5)])
def test_bits_per_byte(kind, line, size):
    scores = model_of(kind).evaluate(f"{line}\n\n{line}")
    assert scores.line_bytes.tolist() == [size, size]
    expected = pytest.approx(-model_of(kind).score(line) / math.log(2) / size)
    assert scores.bits_per_byte == expected
    assert scores.line_bits_per_byte[1] == expected


def test_suggestions_leave_out_the_unknown_word_and_complete_a_prefix():
    model = fit(Corpus.from_text("a <unk>\na <unk>\na <unk>\na cat\na cow\na cow\na dog"))
    suggested = dict(model.most_likely("a", 99))
    assert next(iter(suggested)) == "cow" and "<unk>" not in suggested
    assert model.most_likely("a", prefix="c") == [("cow", suggested["cow"]), ("cat", suggested["cat"])]
    assert model.most_likely("a", prefix="<") == []
    assert math.log(suggested["cat"]) == pytest.approx(model.token_scores("a cat")[1].log_probability)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("block_bytes", [5, 30])
def test_files_stream_to_the_same_scores(kind, block_bytes, monkeypatch):
    monkeypatch.setattr("torchhw.lm.text.files.TextBlocks", partial(TextBlocks, block_bytes=block_bytes))
    model, parts = model_of(kind), []
    texts = ["emu a\n\n\n\n\n\n\nb\nemu c gnu\ngnu a b\nc\n", "emu gnu\n"]
    for name, text in zip("12", texts):
        Path(name).write_text(text)
    total = model.evaluate_files(["1", "2"], each=parts.append)
    wholes = [model.evaluate(text) for text in texts]
    assert len(parts) > 2
    for name in ("line_numbers", "line_unknown", "line_log_probabilities"):
        streamed = np.concatenate([getattr(part.evaluation(), name) for part in parts])
        assert streamed == pytest.approx(np.concatenate([getattr(whole, name) for whole in wholes]))
    assert total.loss * total.events == pytest.approx(sum(whole.loss * whole.events for whole in wholes))


def test_a_record_of_several_lines_is_one_row():
    Path("t.jsonl").write_text('{"text": "a\\nb"}\n{"text": "c"}\n')
    model, parts = model_of("default"), []
    model.evaluate_files("t.jsonl", each=parts.append)
    assert parts[0].evaluation().line_log_probabilities == pytest.approx(model.score(["a\nb", "c"]))
    Path("one").write_text("a")
    assert len(model.evaluate(Corpus.read(["one", "one"], vocabulary=model.vocabulary)).line_numbers) == 2


def test_scores_follow_a_module_that_trains_on():
    corpus = Corpus.from_text(TEXT).with_unknown()
    model = fit(corpus, steps=1)
    before = model.score(TEXT)
    model.module.loss(corpus).backward()
    GD(model.module.parameters(), 1.0).step()
    assert before < model.score(TEXT) == pytest.approx(-len(corpus) * model.module.loss(corpus).item())


@pytest.mark.parametrize(
    "probability_of_a",
    [
        lambda model: math.exp(model.score("a") / 2),
        lambda model: math.exp(model.score(["a"])[0] / 2),
        lambda model: math.exp(model.token_scores("a")[0].log_probability),
        lambda model: math.exp(model.advance(model.start(), "a")[1]),
        lambda model: dict(model.most_likely())["a"],
        lambda model: 1 / model.evaluate("a").perplexity,
    ],
)
def test_every_call_sees_a_write_through_data(probability_of_a):
    model = fit(Corpus.from_text(TEXT), steps=1)
    weights = model.module.weight.data
    assert probability_of_a(model) != pytest.approx(1 / 6)
    weights.zero_()
    assert probability_of_a(model) == pytest.approx(1 / 6)  # uniform over the six tokens


@pytest.mark.parametrize("module", [lambda corpus: LinearLM(3), SparseLM])
def test_a_closed_vocabulary_refuses_a_new_word(module):
    corpus = Corpus.from_text("a b")
    model = LanguageModel(module(corpus), corpus.vocabulary)
    assert model.score("b a") == pytest.approx(3 * math.log(1 / 3))
    for use in (model.score, model.evaluate, model.most_likely, partial(model.advance, model.start())):
        with pytest.raises(InputError, match="'z' is not in the vocabulary"):
            use("z")


@pytest.mark.parametrize("kind", ["default", "recall"])
def test_threads_and_copies_score_alike(kind):
    model, texts = model_of(kind), [f"a zebra{number} b c" * 9 for number in range(200)]
    expected = [model.score(text) for text in texts]
    model.advance(model.start(), "zebra")
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(model.score, texts)) == expected
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert other.score(texts[0]) == expected[0]


@pytest.mark.parametrize("kind", ["default", "recall"])
def test_a_saved_sparse_model_scores_without_torch_or_numba(kind, python):
    model_of(kind).save("m")
    Path("t").write_text("a zebra")
    script = """
import sys
from torchhw import lm
model = lm.LanguageModel.load("m")
model.evaluate_files("t"), model.most_likely("a"), model.advance(model.start(), "zebra")
print(model.score("a zebra"), "torch" in sys.modules, "numba" in sys.modules)
"""
    python("-c", script)  # fills the kernel cache
    assert python("-c", script).stdout.split() == [str(model_of(kind).score("a zebra")), "False", "False"]


def advanced(model, pieces):
    state, total = model.start(), 0.0
    for piece in pieces:
        state, log_probability = model.advance(state, piece)
        total += log_probability
    return total


@pytest.mark.parametrize("kind", ["default", "recall", "char"])
@pytest.mark.parametrize(
    "pieces", [["a", "\r\n"], ["a", " \n"], ["a", "\nb\n"], [" \n", "a\n", "\n\nb", "\n"]]
)
def test_a_line_end_counts_wherever_the_text_is_cut(kind, pieces):
    model = model_of(kind)
    assert advanced(model, pieces) == pytest.approx(model.score("".join(pieces)))


def test_a_prompt_goes_on_with_its_wrapped_paragraph():
    model = fit(Corpus.from_text("a b\nc d\n\ne a b c d", paragraphs=True), recall=5)
    assert model.most_likely("e\n\na b\nc") == model.most_likely("e\n\na b c")
    assert model.most_likely("a b\nc", 1)[0][0] == "d"
    assert advanced(model, ["a b\nc", "\n"]) == pytest.approx(model.score("a b c"))


@pytest.mark.parametrize(("prefix", "token"), [("Don'", "don't"), ("well-", "well-known"), (",", ",")])
def test_a_prefix_may_end_in_a_mark(prefix, token):
    model = fit(Corpus.from_text("Don't, well-known dog", lowercase=True, split_punctuation=True))
    assert [offered for offered, _ in model.most_likely(prefix=prefix)] == [token]


def test_lists_of_tokens_are_put_in_lower_case_too():
    model = fit(Corpus.from_text("The cat\nthe dog", lowercase=True))
    assert model.score([["THE", "Cat"]])[0] == pytest.approx(model.score("the cat"))
    assert Corpus.from_tokens([["THE"]], model.vocabulary).ids[0] == model.vocabulary.ids["the"]


@pytest.mark.parametrize("make", [list, np.array, torch.tensor, lambda ids: list(torch.tensor(ids))])
def test_ids_of_any_type_serve_every_method(make):
    model, ids = fit(Corpus.from_tokens([[5, 0, 7], [5, 6, 7]])), make([5, 0, 8])
    expected = pytest.approx(model.score("5 0 8"))
    assert model.score(ids) == expected
    assert advanced(model, [*ids, "\n"]) == expected
    assert model.most_likely(ids) == model.most_likely("5 0 8")


def test_the_tokens_of_a_list_keep_their_spaces():
    model = fit(Corpus.from_tokens([["The", " cat", " sat"], ["emu", " dog"]]))
    assert advanced(model, ["The", [" emu"], "\n"]) == pytest.approx(model.score([["The", " emu"]])[0])
    assert model.most_likely(["The", " cat"], 1)[0][0] == " sat"


def test_numpys_string_is_one_line():
    assert model_of("default").score(np.str_("a b")) == pytest.approx(model_of("default").score("a b"))


@pytest.mark.parametrize(
    "text", [{"input_ids": [1]}, [{"input_ids": [1]}], None, 17, torch.tensor(17), [True], torch.ones(2)]
)
def test_what_is_not_text_or_ids_is_refused(text):
    model = model_of("default")
    for method in (model.score, model.evaluate, partial(model.sample, 1), Corpus.from_text, fit):
        with pytest.raises(InputError):
            method(text)


@pytest.mark.parametrize("stray", [-1, 3])
def test_a_corpus_cannot_have_ids_outside_its_vocabulary(stray):
    corpus = Corpus.from_text("a b")
    with pytest.raises(InputError, match="0 to 2"):
        Corpus(np.array([1, stray, 0], np.int32), corpus.vocabulary, corpus.line_numbers)


@pytest.mark.parametrize(("gap", "what"), [(" ", "line"), ("\n", "paragraph")])
def test_what_would_not_stream_is_refused_with_its_limit(gap, what):
    model = fit(Corpus.from_text(TEXT, paragraphs=True), steps=1)
    Path("t").write_text(f"abc{gap}" * (2**22 + 1))
    with pytest.raises(InputError, match=f"{what} .*limit of 16,777,216 bytes"):
        model.evaluate_files("t")


def test_the_end_mark_ends_a_line_unless_it_is_a_word():
    model = model_of("default")
    state, _ = model.advance(model.start(), "a")
    assert model.advance(state, "</s>") == model.advance(state, "\n")
    with pytest.raises(InputError, match=r"start\(\)"):
        model.advance(state, "<s>")
    marked = fit(Corpus.from_text("a </s>"))
    assert advanced(marked, ["a", "</s>", "\n"]) == pytest.approx(marked.score("a </s>"))


def test_a_plain_tuple_is_not_a_state():
    model = model_of("default")
    with pytest.raises(InputError, match="must come from start or advance"):
        model.advance(tuple(model.start()), "a")


def test_the_name_of_a_file_is_not_scored_as_text():
    Path("valid.txt").write_text("a b")
    with pytest.raises(InputError, match=r"evaluate_files.*add a line end"):
        model_of("default").evaluate("valid.txt")
    assert model_of("default").evaluate("valid.txt\n").unknown == 1


def test_a_module_is_compared_again_only_after_it_was_touched(monkeypatch):
    model, compared, equal = fit(Corpus.from_text(TEXT), steps=1), [], np.array_equal
    module = model.module
    monkeypatch.setattr(np, "array_equal", lambda *both: compared.append(1) or equal(*both))
    before = [model.advance(model.start(), "a")[1] for _ in range(5)]
    assert len(compared) == 1
    module.bias.data[model.vocabulary.ids["a"]] += 1
    assert all(model.advance(model.start(), "a")[1] > before[0] + 0.1 for _ in range(5))
    assert len(compared) == 2


@pytest.mark.parametrize("kind", [GD, partial(torch.optim.Adam, fused=True), torch.optim.SGD])
def test_scores_follow_every_step_of_an_optimizer(kind):
    corpus = Corpus.from_text(TEXT).with_unknown()
    model = fit(corpus, steps=1)
    optimizer, expected = kind(model.module.parameters(), 0.1), copy.deepcopy(model.module)
    model.module.weight.grad = torch.linspace(-1, 1, len(model.module.weight))
    for _ in range(5):
        model.score(TEXT)
        optimizer.step()
        score = model.score(TEXT)
        expected.load_state_dict(model.module.state_dict())
        assert score == pytest.approx(-len(corpus) * expected.loss(corpus).item())
