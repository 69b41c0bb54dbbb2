from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from torchhw import InputError
from torchhw.lm import Corpus, LanguageModel, fit
from torchhw.lm.features import blocks_of
from torchhw.lm.sparse.piece import piece_of
from torchhw.lm.sparse.whole_tree import WholeTree

texts = st.lists(st.text("abc", min_size=1, max_size=40), min_size=1, max_size=8).map("\n".join)
shapes = st.sampled_from([("outer", 2), ("ngram", 2), ("ngram", 4), ("all", 2), ("all", 4)])
thresholds = st.lists(st.integers(0, 3), min_size=1, max_size=4).map(lambda x: (0, *sorted(x)))


def counted_by_hand(corpus, blocks, prune):
    history, counts = corpus.history(4).T.tolist(), Counter()
    for recent, outcome in zip(history, corpus.ids.tolist()):
        counts.update((block, *(recent[lag] for lag in block), outcome) for block in blocks)
    return sorted(n for (block, *_), n in counts.items() if n > prune[min(len(block), len(prune) - 1)])


@given(texts, shapes, thresholds)
def test_pruning_keeps_the_frequent_runs_of_each_order(text, shape, prune):
    corpus, blocks = Corpus.from_text(text, "char"), blocks_of(*shape)
    size = len(corpus.vocabulary)
    tree = WholeTree.counted(corpus.ids, size, blocks, prune)
    counts = np.concatenate([tree.shared_counts[size:], *(level.counts for level in tree.levels)])
    assert sorted(counts.tolist()) == counted_by_hand(corpus, blocks, prune)


def test_one_threshold_spares_the_bigrams_and_the_first_of_a_list_drops_words():
    corpus = Corpus.from_text("a b c a b\na b d\nc a b")
    assert fit(corpus, prune=1).weight_count == fit(corpus, prune=[0, 0, 1]).weight_count
    assert fit(corpus, prune=1).weight_count > fit(corpus, prune=[0, 1]).weight_count
    assert set(fit(corpus, prune=[1, 1]).vocabulary.tokens) == {"\n", "a", "b", "c", "<unk>"}


@pytest.mark.parametrize(
    ("features", "prune"),
    [
        ("onehot", 1),
        ("concat", 1),
        ("all", [0, 2, 1]),
        ("all", [0, 0, 0, 0, 0, 1]),
        ("all", []),
        ("all", [0, 0.5]),
    ],
)
def test_thresholds_that_cannot_be_followed_are_refused(features, prune):
    with pytest.raises(InputError, match="prune"):
        fit(Corpus.from_text("a b"), features, prune=prune)


def test_a_vocabulary_too_large_for_two_bytes():
    lines = np.append(np.arange(70_000), [69_999, 5, 69_998] * 10).reshape(-1, 10)
    fit(Corpus.from_tokens(lines), steps=10, penalty=0.1).save("m")
    model = LanguageModel.load("m")
    assert model.most_likely("69901 69902", 1)[0][0] == "69903"
    corpus = Corpus.from_text("69901 69902 5 69998 69990", vocabulary=model.vocabulary)
    contexts, outcomes = corpus.examples(4)
    assert model.evaluate(corpus).loss == pytest.approx(
        F.cross_entropy(model.module(contexts).double(), outcomes).item()
    )


def test_cross_terms_do_not_outgrow_a_flat_text():
    """Its 220,000 pairs have about 140 cross terms each, until skip entries seen once are dropped."""
    corpus = Corpus.from_tokens(np.random.default_rng(0).integers(700, size=(3000, 100)))
    size = len(corpus.vocabulary)
    tree = WholeTree.counted(corpus.ids, size, blocks_of("all"))
    assert len(piece_of(tree.levels, tree.shared).terms.left) < 32 * len(corpus)
    assert tree.shared_counts[size:].min() == 2
