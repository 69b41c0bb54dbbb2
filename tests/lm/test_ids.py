"""Models of a tokenizer's ids."""

from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from torchhw import InputError, lm

SIZE = 60
OPTIONS = {
    "default": {},
    "ngram": {"features": "ngram", "context": 2},
    "classes": {"classes": True},
    "recall": {"recall": 6},
    "both": {"classes": True, "recall": 6},
    "dense": {"dense": True},
}


def sequences(seed=0):
    """The ids from 40 on are never used, and 17 always follows 0."""
    rows = np.random.default_rng(seed).zipf(1.3, (200, 12)) % 40
    for column in range(1, 12):
        rows[rows[:, column - 1] == 0, column] = 17
    return rows


@cache
def model_of(kind, end=50):
    if kind == "mixture":
        other = lm.fit(lm.Corpus.from_ids(sequences(1), SIZE, end), recall=3)
        return lm.mix([model_of("classes", end), other], valid=lm.Corpus.from_ids(sequences(2), SIZE, end))
    return lm.fit(lm.Corpus.from_ids(sequences(), SIZE, end), **OPTIONS[kind])


KINDS = [*OPTIONS, "mixture"]


@pytest.mark.parametrize("kind", KINDS)
def test_column_i_is_id_i_and_stays_so_in_a_file(kind):
    model_of(kind).save("m")
    for model in (model_of(kind), lm.LanguageModel.load("m")):
        logs = model.next_log_probabilities(torch.tensor([[5, 0], [0, 17]]))
        assert (logs.shape, logs.dtype, logs[0].argmax()) == ((2, SIZE), torch.float32, 17)
        assert logs.isfinite().all() and logs[1, 50] > logs[1, 51] == pytest.approx(logs[1, 59].item())
        assert_close(logs.exp().sum(1), torch.ones(2))
        assert model.most_likely([5, 0], 1)[0][0] == model.next_probabilities([5, 0]).argmax() == 17
        assert [each.token for each in model.token_scores([0, 55])] == [0, 55, 50]


@pytest.mark.parametrize("kind", KINDS)
@given(
    st.sampled_from([0, 50]),
    st.lists(st.lists(st.sampled_from([0, 1, 2, 17, 45, 50]), max_size=9), min_size=1, max_size=4),
)
def test_a_padded_batch_agrees_with_scoring_one_id_at_a_time(kind, end, rows):
    model = model_of(kind, end)
    batch = model.next_log_probabilities([[end] * (9 - len(row)) + row for row in rows])
    for row, logs in zip(rows, batch):
        state = model.start()
        for each in row[next((i for i, x in enumerate(row) if x != end), 9) :]:
            state, _ = model.advance(state, each)
        assert logs.tolist() == pytest.approx([model.advance(state, i)[1] for i in range(SIZE)], abs=2e-5)


def test_it_is_the_modules_softmax_for_a_model_of_words_and_a_batch_for_several_threads():
    corpus = lm.Corpus.from_tokens(np.random.default_rng(0).zipf(1.1, (400, 50)).astype(str))
    model, contexts = lm.fit(corpus, steps=5), corpus.examples(4)[0][:300]
    logs = model.next_log_probabilities(contexts)
    assert not model._has_module
    assert_close(logs, model.module(contexts).log_softmax(1), atol=1e-4, rtol=0)


def test_the_end_closes_a_sequence_once():
    corpus = lm.Corpus.from_ids([[9, 9, 1, 0, 9], [], np.array([2, 9, 9, 3]), torch.tensor([4])], 10, end=9)
    assert corpus.ids.tolist() == [1, 9, 0, 2, 0, 3, 0, 4, 0]
    assert (corpus.line_numbers.tolist(), corpus.document_starts.tolist()) == ([1, 3, 3, 4], [0, 3, 7])
    model = lm.fit(corpus)
    assert model.score([1, 0, 9]) == pytest.approx(model.score([1, 0]))
    assert model.score([[2, 9, 3], [4]]) == pytest.approx(
        [model.score([2]) + model.score([3]), model.score([4])]
    )


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda model: lm.Corpus.from_ids([[60]], SIZE, 50), "from 0 to 59; got 60"),
        (lambda model: lm.Corpus.from_ids([[-100]], SIZE, 50), "got -100"),
        (lambda model: lm.Corpus.from_ids([[1.5]], SIZE, 50), "whole numbers"),
        (lambda model: lm.Corpus.from_ids([1, 2], SIZE, 50), r"pass \[ids\]"),
        (lambda model: lm.Corpus.from_ids([[50]], SIZE, 50), "empty"),
        (lambda model: lm.Corpus.from_ids([[1]], SIZE, 60), "end must be"),
        (lambda model: lm.fit(lm.Corpus.from_ids([[1]], SIZE, 50), max_vocabulary=5), "no <unk>"),
        (lambda model: lm.fit(lm.Corpus.from_ids([[1]], SIZE, 50), prune=[1, 1]), "no <unk>"),
        (lambda model: model.score([60]), "'60' is not in the vocabulary"),
        (lambda model: model_of("recall").most_likely([60]), "'60' is not in the vocabulary"),
        (lambda model: model.next_log_probabilities([1, 2]), r"\(batch, time\)"),
        (lambda model: model.next_log_probabilities([[1, 2], [1]]), "pad them"),
        (lambda model: model.next_log_probabilities([model.start()]), "a state is not"),
        (lambda model: lm.mix([model, model_of("default", 0)], [0.5, 0.5]), "end is 50"),
        (lambda model: lm.mix([model, lm.fit(lm.Corpus.from_ids([[1]], 70, 50))], [0.5, 0.5]), "has 70"),
    ],
)
def test_refusals(use, message):
    with pytest.raises(InputError, match=message):
        use(model_of("default"))
