import numpy as np
import pytest
import torch

from torchhw.lm import Corpus, Vocabulary
from torchhw.lm.blocks import blocks_of
from torchhw.lm.sparse.layout import count_text
from torchhw.lm.sparse.penalised_adam import PenalisedAdam
from torchhw.lm.sparse.penalty import penalties


def state_of(corpus, *shape, penalty=1.0, prune=0):
    blocks = blocks_of(*shape)
    text = count_text(corpus.ids, len(corpus.vocabulary), blocks, prune)
    return text, penalties(text, blocks, penalty)


def strengths_of_last_weight(corpus, *shape, **options):
    """λ and κ on the summed loss."""
    _, state = state_of(corpus, *shape, **options)
    return [state[name][-1].item() * len(corpus) for name in ("discount", "precision")]


@pytest.mark.parametrize("prune", [0, 1])
def test_a_pairs_strengths_by_hand(prune):
    """The last weight is c's after "a b": 2 of that context's 3 events, of 2 kinds. c occurs 6 times.

    "b c" occurs 3 times, after 2 different tokens.
    """
    text = "a b c\na b c\na b a\nc a c a c\nb c"
    corpus = Corpus.from_text(text, vocabulary=Vocabulary(("\n", "a", "c", "b")))
    triples = np.unique(np.vstack([corpus.history(2), corpus.ids]), axis=1, return_counts=True)[1]
    rarity = (triples == 1).sum() / ((triples == 1).sum() + 2 * (triples == 2).sum())

    def strengths(*shape, **options):
        return strengths_of_last_weight(corpus, *shape, prune=prune, **options)

    discount = 0.463 * 2**0.05 * 3**-0.39 * 2**0.61 * 6**0.06 * rarity**1.9
    precision = 0.283 * 2**-0.11 * 3**0.01 * 6**0.02 * rarity**-0.7
    assert strengths("all", 2) == pytest.approx([discount, precision])
    assert strengths("all", 2, penalty=3) == pytest.approx([3 * discount, 3 * precision])
    assert strengths("outer")[0] == pytest.approx(0.225 * 3**-0.41 * 2**0.65 * 6**0.09 * rarity**1.9)
    nested = 0.505 * 2**0.36 * 3**-0.06 * 2**0.12 * 6**0.03 * rarity**1.9 * 3**-0.45 * 2**0.6
    assert strengths("ngram", 2)[0] == pytest.approx(nested)


@pytest.mark.parametrize(
    ("lines", "factor", "power"),
    [(299, 0.448, 0.19 - 0.4 + 0.08), (300, 0.68, 0.1 - 0.41 - 0.04), (5000, 0.68, 0.1 - 0.41 - 0.04)],
)
def test_a_few_tokens_count_as_letters_once_each_is_seen_often(lines, factor, power):
    discount, _ = strengths_of_last_weight(Corpus.from_text("a b\n" * lines), "all", 5)
    assert discount == pytest.approx(factor * lines**power * 0.2**1.9)


@pytest.mark.parametrize(("tokens", "expected"), [(90, 0.68 * 300**-0.35), (110, 0.448 * 300**-0.13)])
def test_many_tokens_count_as_words_however_often_they_are_seen(tokens, expected):
    line = " ".join(map(str, range(tokens)))
    discount, _ = strengths_of_last_weight(Corpus.from_text(f"{line}\n" * 300), "all", 4)
    assert discount == pytest.approx(expected * 0.2**1.9)


def test_the_bias_has_no_penalty():
    _, state = state_of(Corpus.from_text("a b\na c"), "all")
    for strength in (state["discount"], state["precision"]):
        assert not strength[:4].any() and strength[4:].all()


def test_damping_shortens_the_step_of_a_frequent_entry():
    """Adam's first step is lr * g / (|g| + eps), and here |g| is what the damping adds to eps."""
    corpus = Corpus.from_text("a b\na c\na b")
    text, state = state_of(corpus, "all")
    weight = torch.zeros(len(text.trie.outcomes))
    optimizer = PenalisedAdam([weight], 1.0, betas=(0.7, 0.88), eps=1e-12)
    optimizer.state[weight].update({name: torch.from_numpy(array) for name, array in state.items()})
    weight.grad = 0.1 * torch.from_numpy(text.tally.entries.astype("float32")) / len(corpus)
    optimizer.step()
    assert weight.tolist() == pytest.approx([-0.5] * len(weight), rel=1e-5)
