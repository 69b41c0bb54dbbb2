import pytest
import torch

from torchhw.lm import Corpus, SparseLM, Vocabulary
from torchhw.lm.sparse.penalty import PenalisedAdam, penalised_state


def strengths_of_last_weight(corpus, *shape, penalty=1.0):
    """λ and κ on the summed loss."""
    state = penalised_state(SparseLM(corpus, *shape), penalty)
    return [state[name][-1].item() * len(corpus) for name in ("discount", "precision")]


def test_a_pairs_strengths_by_hand():
    """The last weight is c's after "a b": 2 of that context's 3 events, of 2 kinds. c occurs 5 times."""
    corpus = Corpus.from_text("a b c\na b c\na b a\nc a c a c", vocabulary=Vocabulary(("\n", "a", "c", "b")))
    rarity = 6 / (6 + 2 * 3)
    discount = 0.45 * 3**-0.41 * 2**0.65 * 5**0.09 * rarity**1.9
    precision = 0.15 * 2**-0.175 * 3**0.075 * 5**0.075 * rarity**-0.7
    assert strengths_of_last_weight(corpus, "all", 2) == pytest.approx([discount, precision])
    assert strengths_of_last_weight(corpus, "all", 2, penalty=3) == pytest.approx(
        [3 * discount, 3 * precision]
    )
    assert strengths_of_last_weight(corpus, "outer") == pytest.approx([discount / 2, precision / 2])


@pytest.mark.parametrize(
    ("lines", "factor", "power"), [(299, 0.32, -0.41 + 0.09), (300, 0.68, 0.1 - 0.41 - 0.04)]
)
def test_a_few_tokens_count_as_letters_once_each_is_seen_often(lines, factor, power):
    discount, _ = strengths_of_last_weight(Corpus.from_text("a b\n" * lines), "all", 5)
    assert discount == pytest.approx(factor * lines**power * 0.2**1.9)


def test_the_bias_has_no_penalty():
    model = SparseLM(Corpus.from_text("a b\na c"))
    state = penalised_state(model, 1.0)
    for strength in (state["discount"], state["precision"]):
        assert not strength[:4].any() and strength[4:].all()


@pytest.mark.parametrize(("tokens", "factor"), [(90, 0.68), (110, 0.32)], ids=["letters", "words"])
def test_many_tokens_count_as_words_however_often_they_are_seen(tokens, factor):
    line = " ".join(map(str, range(tokens)))
    discount, _ = strengths_of_last_weight(Corpus.from_text(f"{line}\n" * 300), "all", 4)
    assert discount == pytest.approx(factor * 300**-0.335 * 0.2**1.9, rel=0.1)


def test_damping_shortens_the_step_of_a_frequent_entry():
    """Adam's first step is lr * g / (|g| + eps), and here |g| is what the damping adds to eps."""
    corpus = Corpus.from_text("a b\na c\na b")
    model = SparseLM(corpus)
    optimizer, start = (
        PenalisedAdam(model.parameters(), 1.0, betas=(0.7, 0.88), eps=1e-12),
        model.weight.clone(),
    )
    optimizer.state[model.weight].update(penalised_state(model, 1.0))
    model.weight.grad = 0.1 * torch.from_numpy(model.tally.entries.astype("float32")) / len(corpus)
    optimizer.step()
    assert (start - model.weight).tolist() == pytest.approx([0.5] * len(start), rel=1e-5)
