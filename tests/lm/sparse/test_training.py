import math
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from torchhw import DivergenceError
from torchhw.lm import Corpus, LanguageModel, SparseLM, fit
from torchhw.lm.calibration import Calibration
from torchhw.lm.features import blocks_of
from torchhw.lm.sources import help_topics
from torchhw.lm.sparse import training
from torchhw.lm.sparse.compiled import CompiledPiece
from torchhw.lm.sparse.counting import count_tree
from torchhw.lm.sparse.penalty import penalties
from torchhw.lm.sparse.piece import piece_of
from torchhw.lm.sparse.shared import CLOSED_FORMS, Shared
from torchhw.lm.sparse.whole_tree import WholeTree

texts = st.lists(st.text("abc", min_size=1, max_size=40), min_size=1, max_size=8).map("\n".join)
shapes = st.sampled_from([("onehot", 1), ("outer", 2), ("ngram", 2), ("ngram", 4), ("all", 2), ("all", 4)])
thresholds = st.lists(st.integers(0, 3), min_size=1, max_size=4).map(lambda x: (0, *sorted(x)))
ZIPF = Corpus.from_tokens(np.random.default_rng(0).zipf(1.3, (300, 25)) % 200).with_unknown()


@given(texts, shapes, thresholds)
def test_the_kernels_loss_and_gradient_are_those_of_the_logits_under_autograd(text, shape, prune):
    corpus = Corpus.from_text(text, "char")
    tree = WholeTree.counted(corpus.ids, len(corpus.vocabulary), blocks_of(*shape), prune)
    model, first = SparseLM(tree.trie, *shape), len(tree.shared_counts)
    weights = torch.nn.init.normal_(model.weight).detach().numpy()
    contexts, outcomes = corpus.examples(model.context)
    expected = F.cross_entropy(model(contexts).double(), outcomes, reduction="sum")
    expected.backward()

    piece = CompiledPiece(piece_of(tree.levels, tree.shared), Shared.of(tree.shared, weights[:first]))
    piece.weights[1:] = weights[first:]
    loss = piece.train(np.zeros(1))[0] - tree.shared_counts @ weights[:first]
    assert loss == pytest.approx(expected.item(), rel=1e-5, abs=1e-4)
    np.testing.assert_allclose(piece.gradient[1:], model.weight.grad[first:], atol=1e-4)


def test_a_fit_balances_the_loss_against_its_penalty():
    corpus, blocks = Corpus.from_text("a b <unk>\na c\nb a"), blocks_of("all")
    module, size = fit(corpus, penalty=2.0).module, len(corpus.vocabulary)
    problem = training.Problem(corpus.ids, size, blocks, (0, 0), Calibration(corpus))
    levels = count_tree(problem.text, slice(0, size), blocks, (0, 0))
    discount, precision = torch.from_numpy(penalties(levels, problem.statistics, problem.roles, 2.0)[:, 1:])
    theta = module.weight[-len(discount) :]
    penalty = discount @ (theta**2 + 0.55**2).sqrt() + precision @ theta**2 / 2
    (len(corpus) * module.loss(corpus) + penalty).backward()
    assert module.weight.grad[-len(discount) :].abs().max() < 0.02


def test_the_shared_weights_follow_their_closed_form():
    corpus = Corpus.from_text("a b <unk> c\na c c\nb a b c\na b <unk>")
    dense, form = fit(corpus, context=2).module.to_dense(), CLOSED_FORMS["all"]
    events = list(zip(corpus.ids.tolist(), *corpus.history(2).tolist()))
    n, c = Counter(w for w, _, _ in events), Counter(w for w, _ in {event[:2] for event in events})
    smallness = (1 + len(events) / 10_000) ** -0.5
    power, prior = form.variety + form.small * smallness, form.prior * math.exp(form.small_prior * smallness)
    bias = [power * math.log(c[w]) + form.repeats * math.log(n[w] / c[w]) for w in sorted(n)]
    torch.testing.assert_close(dense.bias.data, torch.tensor(bias).log_softmax(0))

    seen, variety = (Counter((w, b) for w, _, b in each) for each in (events, set(events)))
    for (w, b), v in variety.items():
        of_w, of_b = (sum(x for key, x in variety.items() if key[i] == (w, b)[i]) for i in (0, 1))
        surprise = math.log((v + prior) / (of_w * of_b / variety.total() + prior))
        weight = form.skip_variety * surprise + form.skip_repeats * math.log(seen[w, b] / v)
        assert dense.weight[w, len(n) + b].item() == pytest.approx(weight, abs=1e-6)


@pytest.mark.parametrize("options", [{}, {"prune": [0, 1, 2]}, {"features": "outer"}])
def test_neither_the_pieces_size_nor_the_threads_change_the_model(options, monkeypatch):
    whole, seen = fit(ZIPF, steps=8, **options), []
    monkeypatch.setattr(training, "_PIECE_ON_THE_CPU", 200)
    for threads in (1, 3):
        monkeypatch.setattr(training, "thread_count", lambda threads=threads: threads)
        model = fit(ZIPF, steps=8, callback=seen.append, **options)
        assert all(map(np.array_equal, model.module.trie, whole.module.trie))
        torch.testing.assert_close(model.module.weight, whole.module.weight, rtol=0, atol=1e-4)
        assert model.training_loss == pytest.approx(model.evaluate(ZIPF).loss)
    curve = [at for at in seen if at.run == "training"]
    assert curve[:9] == curve[9:]
    assert seen[0].run == "pieces" and seen[0].total > 20


def test_tensor_operations_train_the_same_model():
    compiled, in_tensors = (fit(ZIPF, steps=8, backend=backend) for backend in ("auto", "tensor"))
    torch.testing.assert_close(in_tensors.module.weight, compiled.module.weight, rtol=0, atol=1e-3)
    assert in_tensors.evaluate(ZIPF).loss == pytest.approx(compiled.training_loss, rel=1e-5)


def test_a_saved_model_scores_as_the_one_in_memory():
    corpus = help_topics("word").with_unknown()
    model = fit(corpus, steps=5)
    model.save("m")
    assert LanguageModel.load("m").evaluate(corpus).loss == model.evaluate(corpus).loss


def test_divergence_is_reported():
    with pytest.raises(DivergenceError):
        fit(ZIPF, lr=1e4, steps=5)
