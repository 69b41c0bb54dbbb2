import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.testing import assert_close

from torchhw import InputError
from torchhw.lm import Corpus, SparseLM
from torchhw.lm.sources import help_topics
from torchhw.runtime.ranks import Ranks

texts = st.lists(st.text("abcd", min_size=1, max_size=12), min_size=1, max_size=8).map("\n".join)
shapes = st.sampled_from(
    [("onehot", 1), ("concat", 2), ("outer", 2), ("ngram", 3), *(("all", n) for n in (1, 2, 3, 4))]
)


def random_model(corpus, shape=("all", 4), spread=1.0):
    model = SparseLM(corpus, *shape).double()
    torch.nn.init.normal_(model.weight, std=spread)
    return model


@given(texts, shapes)
def test_loss_and_gradient_equal_the_dense_models(text, shape):
    corpus = Corpus.from_text(text, "char").with_unknown()
    model = random_model(corpus, shape)
    dense, (contexts, outcomes) = model.to_dense(), corpus.examples(model.context)
    loss, dense_loss = model.loss(corpus), F.cross_entropy(dense(contexts), outcomes)
    assert_close(loss, dense_loss)
    (3 * loss).backward()
    (3 * dense_loss).backward()
    model.weight.data = model.weight.grad  # to_dense then lays the gradient out like the dense one
    laid_out, exists = model.to_dense(), dense.weight != 0
    assert_close(laid_out.weight, dense.weight.grad * exists)
    assert_close(laid_out.bias, dense.bias.grad)
    seen = dense.feature_map.explicit(contexts).T @ F.one_hot(outcomes, dense.vocab_size).float()
    assert torch.equal(exists, seen.T > 0)


@given(texts, texts, shapes)
def test_new_text_scores_as_under_the_dense_model(text, other, shape):
    corpus = Corpus.from_text(text, "char").with_unknown()
    model, new = random_model(corpus, shape), Corpus.from_text(other + "z", vocabulary=corpus.vocabulary)
    contexts, outcomes = new.examples(model.context)
    logits = model.to_dense()(contexts)
    assert_close(model(contexts), logits)
    assert_close(
        torch.from_numpy(model.log_probabilities(new)), -F.cross_entropy(logits, outcomes, reduction="none")
    )
    losses = model.loss(new), F.cross_entropy(model(contexts), outcomes)
    assert_close(*losses)
    assert_close(*(torch.autograd.grad(loss, model.weight) for loss in losses))


def test_the_loss_on_other_text_keeps_no_logits():
    corpus = help_topics("word")
    model, kept = SparseLM(corpus), []
    other = Corpus.from_tokens([corpus.vocabulary.tokens[1:3000]], corpus.vocabulary)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.numel()) or x, lambda x: x):
        model.loss(other)
    assert sum(kept) == len(model.weight)


@pytest.mark.parametrize("text", ["b a", "a b c"])
def test_a_corpus_of_another_vocabulary_is_refused(text):
    model = SparseLM(Corpus.from_text("a b"))
    for use in (model.loss, model.log_probabilities):
        with pytest.raises(InputError, match="vocabulary"):
            use(Corpus.from_text(text))


def test_the_loss_and_the_scores_agree_on_real_text():
    corpus = help_topics("word")
    model = random_model(corpus, spread=2.0)
    loss, scores = model.loss(corpus).item(), model.log_probabilities(corpus)
    assert loss == pytest.approx(-scores.mean(), rel=1e-12)
    contexts, outcomes = (x[::97] for x in corpus.examples(4))
    assert_close(
        torch.from_numpy(scores[::97]), -F.cross_entropy(model(contexts), outcomes, reduction="none")
    )
    assert model.float().loss(corpus).item() == pytest.approx(loss, rel=1e-6)


def assert_terms_add_up(model, corpus, size):
    whole = model.loss(corpus)
    summed = sum(model.objective(corpus, Ranks(rank, size))() for rank in range(size))
    assert_close(summed, whole)
    assert_close(
        *(torch.autograd.grad(loss, model.weight) for loss in (summed, whole)), rtol=1e-7, atol=1e-13
    )


@given(texts, shapes, st.sampled_from([2, 9]))
def test_the_ranks_terms_add_up_to_the_loss(text, shape, size):
    corpus = Corpus.from_text(text, "char").with_unknown()
    model = random_model(corpus, shape)
    assert_terms_add_up(model, corpus, size)
    assert_terms_add_up(model, Corpus.from_text("abz", vocabulary=corpus.vocabulary), size)


def test_an_objective_and_the_scores_follow_the_weights():
    corpus = Corpus.from_text("a b\na c a")
    model = SparseLM(corpus)
    loss_of = model.objective(corpus)
    for dtype in (torch.float32, torch.float32, torch.float64):
        torch.nn.init.normal_(model.to(dtype).weight)
        contexts, outcomes = corpus.examples(4)
        expected = F.cross_entropy(model(contexts), outcomes).item()
        tolerance = 10 * torch.finfo(dtype).eps
        assert loss_of().item() == pytest.approx(expected, rel=tolerance)
        assert -model.log_probabilities(corpus).mean() == pytest.approx(expected, rel=tolerance)


def test_the_loss_reads_nothing_back_from_a_device():
    corpus = Corpus.from_text("a b\na c a")
    model = SparseLM(corpus).to("meta")
    model.loss(corpus).backward()
    assert model.weight.grad.is_meta


def test_the_tree_in_the_tries_docstring():
    trie = SparseLM(Corpus.from_text("a a"), context=2).trie
    assert trie.tokens.tolist() == [0, 0, 1, 0, 1, 0, 0, 1]
    assert trie.child_starts.tolist() == [5, 5, 5, 5, 6, 8]
    assert trie.entry_starts.tolist() == [0, 2, 3, 4, 5, 7, 8, 9, 10]
    assert trie.outcomes.tolist() == [0, 1, 1, 0, 1, 0, 1, 1, 1, 0]
