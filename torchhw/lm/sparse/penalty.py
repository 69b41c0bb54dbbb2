"""The sparse model's penalty on the summed loss: `λ sqrt(θ² + s²) + κ θ² / 2` for each weight.

At the optimum an entry's expected count is its count less the penalty's slope, so λ plays the part of
Kneser-Ney's *discount*. κ is the *precision* of a Gaussian prior. Rounding off |θ| at s lets Adam settle in a
few dozen steps.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchhw.lm.sparse.gradient import CountedTrie
from torchhw.lm.sparse.model import SparseLM, zeros
from torchhw.lm.sparse.sorted_rows import to_tensor
from torchhw.optim import RuleOptimizer, rules
from torchhw.optim.rules import Updated

SMOOTHING = 0.55  # s
_LEAST_RARITY = 0.2
# Adam's eps grows by this share of an entry's count. Without it the weights of frequent entries never stop
# swinging, and rounding errors grow until two devices, or two thread counts, disagree.
_DAMPING = 0.1
_SOLE_BLOCK_SHARE = 0.5  # a model of one block is penalised as pairs are, but less: no other shares its work

# A text is like letters if a few tokens make it up, each seen often. Chinese characters behave like words.
_MOST_LETTER_PERPLEXITY = 100  # of the tokens' frequencies
_FEWEST_EVENTS_PER_LETTER = 300


class _Law(NamedTuple):
    """An entry's λ or κ is `factor` times five numbers, each raised to the power given here."""

    factor: float
    seen: float  # how often the text has the entry
    context: float  # how often it has the entry's context
    kinds: float  # how many different outcomes follow that context
    word: float  # how often it has the entry's outcome
    rarity: float  # n1 / (n1 + 2 n2), from the block's entries seen once and twice: Kneser-Ney's own discount


class _Laws(NamedTuple):
    """A law for each block, by the tokens of context that it reads."""

    before_last: _Law
    last: _Law
    last_two: _Law
    last_three: _Law
    longer: _Law


# These numbers have no derivation. They come from a coordinate search for the lowest perplexity on held-out
# text, once for words and once for small alphabets; docs/sparse-model.md names the texts.
# fmt: off
_WORD_DISCOUNT = _Laws(
    before_last = _Law(factor=0.11,  seen=-0.125, context=-0.36,  kinds=0.60, word=0.25,   rarity=1.9),
    last        = _Law(factor=0.026, seen=-0.125, context=-0.36,  kinds=0.60, word=0.25,   rarity=1.9),
    last_two    = _Law(factor=0.45,  seen=0.0,    context=-0.41,  kinds=0.65, word=0.09,   rarity=1.9),
    last_three  = _Law(factor=0.45,  seen=0.0,    context=-0.41,  kinds=0.65, word=0.09,   rarity=1.9),
    longer      = _Law(factor=0.32,  seen=0.0,    context=-0.41,  kinds=0.65, word=0.09,   rarity=1.9),
)
_WORD_PRECISION = _Laws(
    before_last = _Law(factor=0.095, seen=-0.15,  context=0.075,  kinds=0.0,  word=0.09,   rarity=-0.7),
    last        = _Law(factor=0.06,  seen=-0.15,  context=0.075,  kinds=0.0,  word=0.09,   rarity=-0.7),
    last_two    = _Law(factor=0.15,  seen=-0.175, context=0.075,  kinds=0.0,  word=0.075,  rarity=-0.7),
    last_three  = _Law(factor=0.1,   seen=-0.175, context=0.075,  kinds=0.0,  word=0.075,  rarity=-0.7),
    longer      = _Law(factor=0.1,   seen=-0.175, context=0.075,  kinds=0.0,  word=0.075,  rarity=-0.7),
)
_LETTER_DISCOUNT = _Laws(
    before_last = _Law(factor=0.08,  seen=-0.125, context=-0.36,  kinds=0.60, word=0.25,   rarity=1.9),
    last        = _Law(factor=0.02,  seen=-0.125, context=-0.36,  kinds=0.60, word=0.25,   rarity=1.9),
    last_two    = _Law(factor=0.8,   seen=0.1,    context=-0.41,  kinds=1.0,  word=-0.04,  rarity=1.9),
    last_three  = _Law(factor=1.46,  seen=0.1,    context=-0.41,  kinds=1.0,  word=-0.04,  rarity=1.9),
    longer      = _Law(factor=0.68,  seen=0.1,    context=-0.41,  kinds=1.0,  word=-0.04,  rarity=1.9),
)
_LETTER_PRECISION = _Laws(
    before_last = _Law(factor=0.052, seen=-0.15,  context=0.075,  kinds=0.0,  word=0.09,   rarity=-0.7),
    last        = _Law(factor=0.033, seen=-0.15,  context=0.075,  kinds=0.0,  word=0.09,   rarity=-0.7),
    last_two    = _Law(factor=0.25,  seen=-0.235, context=-0.075, kinds=0.2,  word=-0.025, rarity=-0.7),
    last_three  = _Law(factor=0.22,  seen=-0.235, context=-0.075, kinds=0.2,  word=-0.025, rarity=-0.7),
    longer      = _Law(factor=0.22,  seen=-0.235, context=-0.075, kinds=0.2,  word=-0.025, rarity=-0.7),
)
# fmt: on
_FOR_WORDS = {"discount": _WORD_DISCOUNT, "precision": _WORD_PRECISION}
_FOR_LETTERS = {"discount": _LETTER_DISCOUNT, "precision": _LETTER_PRECISION}


class PenalisedAdam(RuleOptimizer):
    """Adam on the loss plus the penalty, in one pass. Each weight's λ, κ and extra eps are state."""

    @staticmethod
    def rule(
        x: Tensor,
        g: Tensor,
        m: Tensor,
        v: Tensor,
        discount: Tensor,
        precision: Tensor,
        damping: Any,
        *,
        k: int,
        lr: float,
        betas: Any,
        eps: float,
    ) -> Updated:
        g = g + x * (discount / torch.sqrt(x**2 + SMOOTHING**2) + precision)
        x, m, v = rules.adam(x, g, m, v, k=k, lr=lr, betas=betas, eps=eps + damping)
        return x, m, v, discount, precision, damping


def penalised_state(model: SparseLM, penalty: float) -> dict[str, Tensor]:
    """`PenalisedAdam`'s state for the mean loss, with λ and κ times `penalty`. The bias has neither."""
    assert model.tally, "only a model built from a corpus has counts"
    trie, tally, device = model.trie, model.tally, model.weight.device
    text, counts = CountedTrie(trie, model.links, tally), to_tensor(tally.entries, device)
    tables = _FOR_LETTERS if _like_letters(tally.entries[: trie.vocab_size]) else _FOR_WORDS
    is_sole_block = len(model.feature_map.blocks) == 1
    scale = penalty / tally.events * (_SOLE_BLOCK_SHARE if is_sole_block else 1.0)

    state = {name: zeros(len(counts), device) for name in tables}
    for row, nodes in enumerate([trie.skip_nodes, *trie.levels()]):
        block = _Block(text, nodes, counts)
        for name, laws in tables.items():
            law = laws.last_two if is_sole_block else laws[min(row, len(laws) - 1)]
            block.evaluate(law, scale, out=state[name][trie.entries(nodes)])
    return state | {"damping": counts * (_DAMPING / tally.events)}


class _Block:
    """The five numbers of a `_Law` for the entries of some nodes, on the device that has `counts`."""

    def __init__(self, text: CountedTrie, nodes: slice, counts: Tensor) -> None:
        trie, entries, device = text.trie, text.trie.entries(nodes), counts.device
        self.nodes = to_tensor(text.links.nodes[entries], device) - nodes.start
        outcomes = to_tensor(trie.outcomes[entries], device)
        self.log_seen = counts[entries].log()
        self.log_word = counts[: trie.vocab_size].clamp(min=1).log().index_select(0, outcomes)
        self.log_context_by_node = to_tensor(text.tally.nodes[nodes], device).log()
        self.log_kinds_by_node = (
            to_tensor(trie.entry_starts[nodes.start : nodes.stop + 1], device).diff().log()
        )
        once, twice = (int(np.count_nonzero(text.tally.entries[entries] == times)) for times in (1, 2))
        self.rarity = max(once / max(1, once + 2 * twice), _LEAST_RARITY)

    def evaluate(self, law: _Law, scale: float, out: Tensor) -> None:
        by_node = law.context * self.log_context_by_node + law.kinds * self.log_kinds_by_node
        torch.index_select(by_node, 0, self.nodes, out=out)
        out.add_(self.log_seen, alpha=law.seen).add_(self.log_word, alpha=law.word)
        out.exp_().mul_(scale * law.factor * self.rarity**law.rarity)


def _like_letters(token_counts: np.ndarray) -> bool:
    events = token_counts.sum()
    shares = token_counts[token_counts > 0] / events
    perplexity = np.exp(-(shares * np.log(shares)).sum())
    each_seen_often = events >= _FEWEST_EVENTS_PER_LETTER * len(token_counts)
    return bool(perplexity < _MOST_LETTER_PERPLEXITY and each_seen_often)
