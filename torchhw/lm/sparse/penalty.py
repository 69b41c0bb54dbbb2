"""The sparse model's penalty on the summed loss: `λ sqrt(θ² + s²) + κ θ² / 2` for each weight.

At the optimum an entry's expected count is its count less the penalty's slope, so λ plays the part of
Kneser-Ney's *discount*. κ is the *precision* of a Gaussian prior. Rounding off |θ| at s lets Adam settle in a
few dozen steps.
"""

from typing import NamedTuple

import numpy as np

from torchhw.lm.blocks import BEFORE_LAST, Block
from torchhw.lm.sparse.layout import CountedTrie
from torchhw.runtime.jit import kernel
from torchhw.runtime.ranks import ALONE, Ranks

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
_FOR_WORDS = (_WORD_DISCOUNT, _WORD_PRECISION)
_FOR_NGRAMS = (_WORD_DISCOUNT, _WORD_PRECISION)
_FOR_LETTERS = (_LETTER_DISCOUNT, _LETTER_PRECISION)
_TABULATED = 4096  # a power of a count below this is looked up


def penalties(
    text: CountedTrie, blocks: tuple[Block, ...], penalty: float, ranks: Ranks = ALONE
) -> dict[str, np.ndarray]:
    """`PenalisedAdam`'s state for the mean loss, with λ and κ times `penalty`. The bias has neither."""
    trie, _, tally = text
    token_counts = tally.entries[: trie.vocab_size]
    is_sole_block = len(blocks) == 1
    for_words = _FOR_WORDS if BEFORE_LAST in blocks or is_sole_block else _FOR_NGRAMS
    scale = penalty / tally.events * (_SOLE_BLOCK_SHARE if is_sole_block else 1.0)
    rare = tally.rare.copy()
    ranks.add_up(rare[1:])  # each rank has all the skip nodes' entries, and its own part of the rest

    state = {"damping": np.multiply(tally.entries, _DAMPING / tally.events, dtype=np.float32)}
    for name, laws in zip(
        ("discount", "precision"), _FOR_LETTERS if _like_letters(token_counts) else for_words
    ):
        state[name] = np.zeros(len(trie.outcomes), np.float32)
        for row, (nodes, (once, twice)) in enumerate(zip([trie.skip_nodes, *trie.levels()], rare.tolist())):
            law = laws.last_two if is_sole_block else laws[min(row, len(laws) - 1)]
            rarity = max(once / max(1, once + 2 * twice), _LEAST_RARITY)
            by_word = scale * law.factor * rarity**law.rarity * token_counts.clip(min=1) ** law.word
            powers = np.arange(_TABULATED).clip(min=1) ** np.array([[law.seen], [law.context], [law.kinds]])
            _evaluate(text, law, powers, by_word, nodes.start, nodes.stop, state[name])
    return state


@kernel
def _evaluate(
    text: CountedTrie,
    law: _Law,
    powers: np.ndarray,
    by_word: np.ndarray,
    start: int,
    stop: int,
    out: np.ndarray,
) -> None:
    """A law for the entries of nodes `start:stop`."""
    trie, links, tally = text
    seen_powers, context_powers, kinds_powers = powers[0], powers[1], powers[2]
    for entry in range(trie.entry_starts[start], trie.entry_starts[stop]):
        node = links.nodes[entry]
        seen, context, kinds = tally.entries[entry], tally.nodes[node], tally.kinds[node]
        if context < _TABULATED:  # and so are the other two
            product = seen_powers[seen] * context_powers[context] * kinds_powers[kinds]
        else:
            product = np.exp(
                law.seen * np.log(seen) + law.context * np.log(context) + law.kinds * np.log(kinds)
            )
        out[entry] = product * by_word[trie.outcomes[entry]]


def _like_letters(token_counts: np.ndarray) -> bool:
    events = token_counts.sum()
    shares = token_counts[token_counts > 0] / events
    perplexity = np.exp(-(shares * np.log(shares)).sum())
    each_seen_often = events >= _FEWEST_EVENTS_PER_LETTER * len(token_counts)
    return bool(perplexity < _MOST_LETTER_PERPLEXITY and each_seen_often)
