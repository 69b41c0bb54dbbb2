import math
import runpy
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from torchhw.lm import Corpus, Vocabulary, fit
from torchhw.lm.calibration import Calibration
from torchhw.lm.features import blocks_of
from torchhw.lm.sources import help_topics
from torchhw.lm.sparse.adam import PenalisedAdam
from torchhw.lm.sparse.counting import count_tree
from torchhw.lm.sparse.penalty import POWERS, laws_inputs, penalties
from torchhw.lm.sparse.training import Problem


def counted(corpus, *shape, prune=0):
    size, blocks = len(corpus.vocabulary), blocks_of(*shape)
    problem = Problem(corpus.ids, size, blocks, (0, 0, prune), Calibration(corpus))
    return problem, count_tree(problem.text, slice(0, size), blocks, problem.prune)


def law_by_hand(roles, which, **counts):
    """λ if `which` is 0, and κ if it is 1."""
    counts = {"log_factor": math.e, **counts}
    return math.prod(counts[name] ** pair[which] for role in roles for name, pair in POWERS[role].items())


@pytest.mark.parametrize("prune", [0, 1])
@pytest.mark.parametrize(
    ("features", "roles"),
    [
        ("all", ["two tokens of two"]),
        ("ngram", ["two tokens of two", "two tokens of two, in ngram"]),
        ("outer", ["the only block"]),
    ],
)
def test_a_pairs_strengths_by_hand(features, roles, prune):
    """The last weight is c's after "a b": 2 of that context's 3 events, of 2 kinds.

    c occurs 6 times, after 3 different tokens. "b c" occurs 3 times, after 2. b is followed by 2 kinds.
    """
    text = "a b c\na b c\na b a\nc a c a c\nb c"
    corpus = Corpus.from_text(text, vocabulary=Vocabulary(("\n", "a", "c", "b")))
    triples = np.unique(np.vstack([corpus.history(2), corpus.ids]), axis=1, return_counts=True)[1]
    once, twice = (triples == 1).sum(), (triples == 2).sum()
    counts = {"seen": 2, "variety": 2, "context": 3, "context_variety": 3, "kinds": 2, "word_variety": 3}
    counts |= {"shorter_seen": 6 if features == "outer" else 3, "shorter_variety": 2, "shorter_kinds": 2}
    counts |= {"rarity": max(0.5, (once + 1) / (once + 2 * twice + 2)), "length": 1}
    counts |= {"shorter_variety": 3} if features == "outer" else {}
    problem, levels = counted(corpus, features, 2, prune=prune)
    for which, strengths in enumerate(penalties(levels, problem.statistics, problem.roles, 3)):
        assert strengths[-1] == pytest.approx(3 * law_by_hand(roles, which, **counts), 1e-5)


@given(st.lists(st.text("abc", min_size=1, max_size=20), min_size=1, max_size=8), st.integers(1, 3))
def test_varieties_are_continuation_counts_however_often_the_text_is_repeated(lines, copies):
    corpus = Corpus.from_text("\n".join(lines * copies), "char")
    problem, levels = counted(corpus, "all", 3)
    last, pairs, _ = (np.exp(law.variety).round() for law in laws_inputs(levels, problem.statistics))
    events = np.vstack([corpus.ids, corpus.history(3)]).T.tolist()
    for length, varieties in enumerate([problem.statistics.varieties, last, pairs], 1):
        distinct = {tuple(event[: length + 1]) for event in events}
        assert sorted(varieties) == sorted(Counter(gram[:length] for gram in distinct).values())


def test_damping_shortens_the_step_of_a_frequent_entry():
    """Adam's first step is lr * g / (|g| + eps), and here |g| is what the damping adds to eps."""
    weight, counts = torch.zeros(3), np.array([1, 7, 300], np.float32)
    optimizer = PenalisedAdam([weight], 1.0, eps=1e-12)
    optimizer.fix(weight, count=counts, discount=counts, precision=counts)
    weight.grad = 0.1 * torch.from_numpy(counts)
    optimizer.step()
    assert weight.tolist() == pytest.approx([-0.5] * 3, rel=1e-5)


def test_the_searchs_gradient_is_the_slope_of_the_held_out_loss(monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    search = runpy.run_path(str(Path(__file__).parents[3] / "scripts" / "search_penalties.py"))
    lines = list(dict.fromkeys(search["lines_of"](help_topics("word"))))
    train, valid = search["corpora"](lines[:400], lines[400:600])
    law, discount, precision = POWERS["one token"], -4.0, 0.0  # far from the best, where the slope is clear
    monkeypatch.setitem(law, "log_factor", (discount, precision))
    trial = search["Trial"]("help", train, valid, ("all", 3), 1)
    gradient = trial.gradient(np.random.default_rng(0))
    assert trial.loss == pytest.approx(fit(train, "all", 3).evaluate(valid).loss, abs=1e-3)

    losses = []
    for change in (-0.1, 0.1):
        monkeypatch.setitem(law, "log_factor", (discount, precision + change))
        losses.append(fit(train, "all", 3).evaluate(valid).loss)
    slope = gradient[len(search["TERMS"]) + search["TERMS"].index(("one token", "log_factor"))]
    assert slope == pytest.approx((losses[1] - losses[0]) / 0.2, rel=0.2)
