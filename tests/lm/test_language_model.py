import json
import math
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from torchhw import InputError
from torchhw.lm import Corpus, LanguageModel, SparseLM, fit


def normalisers(scores):
    return scores.events, scores.unknown, scores.loss, scores.perplexity, scores.perplexity_known


@pytest.fixture(params=[False, True], ids=["sparse", "dense"])
def model(request):
    return fit(Corpus.from_text("a b\na c\na b a\nb"), dense=request.param)


@pytest.mark.parametrize("prompt", ["", "a", "c c", "z a b"])
def test_probabilities_sum_to_1(model, prompt):
    place = len(prompt.split())
    lines = [f"{prompt} {token}" for token in model.vocabulary.tokens[1:]] + [prompt] * bool(prompt)
    scores = [
        model.module.log_probabilities(Corpus.from_text(x, vocabulary=model.vocabulary))[place] for x in lines
    ]
    ending = 0 if prompt else dict(model.most_likely())["\n"]  # a blank line is not a sequence
    assert np.exp(scores).sum() + ending == pytest.approx(1, abs=1e-6)


@pytest.mark.parametrize("prompt", ["", "a", "c c", "z a b"])
def test_the_next_probabilities_are_the_modules_softmax(model, prompt):
    line = Corpus.from_text(prompt + " a", vocabulary=model.vocabulary)
    context = line.examples(model.module.context)[0][-2]
    expected = model.module(context[None])[0].softmax(0).tolist()
    for given in (prompt, prompt.split(), model.advance(model.start(), prompt)[0]):
        assert model.next_probabilities(given) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    "text", ["", "a", "a z", "a b\n\nc\n\n", "a " * 63, "a " * 64, "z b " * 6000], ids=range(7)
)
def test_a_score_without_the_end_leaves_out_the_last_event(model, text):
    expected = sum(each.log_probability for each in model.token_scores(text)[:-1])
    assert model.score(text, end=False) == pytest.approx(expected)
    assert model.score([text, "b", text], end=False)[::2] == pytest.approx([expected] * 2)


def test_unknown_words_and_pairs_are_finite(model):
    scores = model.evaluate("a z\n\nc a")
    assert (scores.events, scores.unknown) == (6, 1)
    assert max(scores.perplexity, scores.perplexity_known) < 100
    assert scores.line_numbers.tolist() == [1, 3]
    assert scores.line_log_probabilities[1] == pytest.approx(-3 * model.evaluate("c a").loss)
    assert model.training_loss == pytest.approx(model.evaluate("a b\na c\na b a\nb").loss, rel=1e-5)


def test_a_literal_unk_is_the_unknown_word():
    model = fit(Corpus.from_text("a <unk>\na c"))
    assert model.evaluate("a z").perplexity_unspelt == model.evaluate("a <unk>").perplexity
    assert len(model.vocabulary) == 4


@pytest.mark.parametrize(("temperature", "top_k"), [(1, None), (0.5, None), (2, 2)])
def test_samples_follow_the_probabilities(model, temperature, top_k):
    likely = [(token, p ** (1 / temperature)) for token, p in model.most_likely("a") if token != "<unk>"][
        :top_k
    ]
    drawn = Counter(model.sample(20_000, "a", temperature, top_k, seed=0, max_tokens=1))
    assert len(drawn) <= len(likely)
    for token, weight in likely:
        assert drawn[f"a {token}".strip()] / 20_000 == pytest.approx(
            weight / sum(w for _, w in likely), abs=0.012
        )


def test_sampling_is_seeded_and_keeps_the_prompt(model):
    assert (
        model.sample(20, "z  a", seed=1) == model.sample(20, "z a", seed=1) != model.sample(20, "z a", seed=2)
    )
    assert model.sample(1, "z", temperature=0) == model.sample(1, "z", top_k=1)
    assert all(line.startswith("z a") and "\n" not in line for line in model.sample(20, "z a"))


def test_a_saved_model_scores_the_same(model):
    model.save("m")
    loaded = LanguageModel.load("m")
    assert normalisers(loaded.evaluate("a b z")) == normalisers(model.evaluate("a b z"))
    assert loaded.sample(5, seed=0) == model.sample(5, seed=0)


@pytest.mark.parametrize("spare_bytes", [1, 2**24])
def test_a_model_of_any_size_outlives_its_file_being_written_over(model, spare_bytes):
    model.save("small")
    arrays = load_file("small") | {"spare": np.zeros(spare_bytes, np.uint8)}
    save_file(arrays, "m", safe_open("small", "numpy").metadata())
    loaded = LanguageModel.load("m")
    Path("m").write_bytes(bytes(Path("m").stat().st_size))
    assert loaded.score("a b z") == model.score("a b z")


def test_a_model_is_mapped_on_request(model):
    model.save("m")
    loaded = LanguageModel.load("m", mmap=True)
    assert loaded.score("a b z") == model.score("a b z")
    if Path("/proc/self/maps").exists() and isinstance(model.module, SparseLM):
        assert str(Path("m").resolve()) in Path("/proc/self/maps").read_text()


@pytest.mark.parametrize(
    "change",
    [
        {"sparse": "false"},
        {"sparse": False},
        {"context": "4"},
        {"context": 4.0},
        {"context": None},
        {"features": ["all"]},
        {"unit": "wrod"},
        {"lowercase": "no"},
        {"added_unknown": 1},
        {"recall": True},
        {"recall": 0},
        {"training_loss": "1.5"},
        {"training_loss": 10**400},
    ],
    ids=lambda change: str(change)[:24],
)
def test_a_mistyped_setting_is_damage(change):
    fit(Corpus.from_text("a b\na c"), recall=3, steps=1).save("m")
    metadata = safe_open("m", "numpy").metadata()
    settings, (name,) = json.loads(metadata["settings"]), change
    misspelt = {key.upper() if key == name else key: value for key, value in settings.items()}
    for damaged in (settings | change, misspelt):
        save_file(load_file("m"), "bad", metadata | {"settings": json.dumps(damaged)})
        with pytest.raises(InputError, match="bad is damaged"):
            LanguageModel.load("bad")


@pytest.mark.parametrize("name", ["totals", "weight", "spelling.totals", "spelling.weight"])
@pytest.mark.parametrize("value", [0, -np.inf, 1e30])
def test_totals_that_do_not_match_the_weights_are_damage(name, value):
    fit(Corpus.from_text("a b\na c"), steps=1).save("m")
    arrays = load_file("m")
    arrays[name][:] = value
    save_file(arrays, "bad", safe_open("m", "numpy").metadata())
    with pytest.raises(InputError, match="bad is damaged"):
        LanguageModel.load("bad")


@pytest.mark.parametrize(("name", "value"), [("totals", 0), ("totals", -1), ("weight", np.nan)])
def test_one_bad_number_is_damage(name, value):
    fit(Corpus.from_text("a b\na c"), steps=1).save("m")
    arrays = load_file("m")
    arrays[name][-1] = value
    save_file(arrays, "bad", safe_open("m", "numpy").metadata())
    with pytest.raises(InputError, match="bad is damaged"):
        LanguageModel.load("bad")


def test_bad_model_files():
    fit(Corpus.from_text("a b\na c"), recall=3).save("m")
    arrays, metadata = load_file("m"), safe_open("m", "numpy").metadata()
    Path("cut").write_bytes(Path("m").read_bytes()[:-9])
    save_file(arrays, "foreign")
    save_file(arrays, "newer", metadata | {"version": "5"})
    save_file(arrays, "odd", metadata | {"version": "two"})
    causes = {"cut": "cut off", "foreign": "not a torchhw", "newer": "upgrade", "odd": "damaged"}
    for name, cause in causes.items():
        with pytest.raises(InputError, match=cause):
            LanguageModel.load(name)
    for name, array in arrays.items():
        for damaged in (array[:-1], array * np.nan if array.dtype.kind == "f" else array + 200):
            save_file(arrays | {name: damaged}, "damaged", metadata)
            if not (name.endswith("vocabulary") and len(damaged) < len(array)):  # that only respells a word
                with pytest.raises(InputError, match="damaged"):
                    LanguageModel.load("damaged")


def test_an_evaluation_sums_up_the_events(model):
    corpus = Corpus.from_text("a z\nb", vocabulary=model.vocabulary)
    scores, each = model.evaluate(corpus), model.module.log_probabilities(corpus)
    assert scores.line_events.tolist() == [3, 2]
    assert scores.perplexity_known == pytest.approx(math.exp(-np.delete(each, 1).mean()))
    assert scores.perplexity_unspelt == pytest.approx(math.exp(-each.mean()))


def test_a_sample_goes_on_from_its_own_tokens_and_stops():
    model = fit(Corpus.from_text("a b c d\n" * 9))
    assert model.sample(temperature=0) == ["a b c d"]
    assert model.sample(prompt="a", temperature=0, max_tokens=2) == ["a b c"]


def test_a_prompts_accents_are_composed_as_the_texts_are():
    model = fit(Corpus.from_text("caf\u00e9 noir\nvin rouge"))
    assert model.most_likely("cafe\u0301") == model.most_likely("caf\u00e9")


def test_a_tree_out_of_order_is_refused():
    fit(Corpus.from_text("a b\na c")).save("m")
    arrays = load_file("m")
    arrays["outcomes"][[0, 1]] = 1, 0
    save_file(arrays, "damaged", safe_open("m", "numpy").metadata())
    with pytest.raises(InputError, match="out of order"):
        LanguageModel.load("damaged")
