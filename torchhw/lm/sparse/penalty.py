"""The sparse model's penalty on the summed loss: `λ sqrt(θ² + s²) + κ θ² / 2` for each weight.

At the optimum an entry's expected count is its count less the penalty's slope, so λ plays the part of
Kneser-Ney's *discount*. κ is the *precision* of a Gaussian prior. Rounding off |θ| at s lets Adam settle in a
few dozen steps.
"""

import numpy as np

from torchhw.lm.blocks import BEFORE_LAST, Block
from torchhw.lm.sparse.layout import CountedTrie
from torchhw.lm.sparse.penalty_laws import FOR_LETTERS, FOR_NGRAMS, FOR_WORDS, Law
from torchhw.runtime.jit import kernel
from torchhw.runtime.ranks import ALONE, Ranks

SMOOTHING = 0.55  # s
_LEAST_RARITY = 0.2
# Adam's eps grows by this share of an entry's count. Without it the weights of frequent entries never stop
# swinging, and rounding errors grow until two devices, or two thread counts, disagree.
_DAMPING = 0.1

# A text is like letters if a few tokens make it up, each seen often. Chinese characters behave like words.
_MOST_LETTER_PERPLEXITY = 100  # of the tokens' frequencies
_FEWEST_EVENTS_PER_LETTER = 300
_TABULATED = 4096  # a power of a count below this is looked up


def penalties(
    text: CountedTrie, blocks: tuple[Block, ...], penalty: float, ranks: Ranks = ALONE
) -> dict[str, np.ndarray]:
    """`PenalisedAdam`'s state for the mean loss, with λ and κ times `penalty`. The bias has neither."""
    trie, _, tally = text
    token_counts = tally.entries[: trie.vocab_size]
    is_sole_block = len(blocks) == 1
    tables = FOR_WORDS if BEFORE_LAST in blocks or is_sole_block else FOR_NGRAMS
    tables = FOR_LETTERS if like_letters(token_counts) else tables
    varieties = _varieties(text, ranks) if tables is FOR_NGRAMS else tally.entries[:0]
    scale = penalty / tally.events
    rare = tally.rare.copy()
    ranks.add_up(rare[1:])  # each rank has all the skip nodes' entries, and its own part of the rest

    state = {"damping": np.multiply(tally.entries, _DAMPING / tally.events, dtype=np.float32)}
    for name, laws in zip(("discount", "precision"), tables):
        state[name] = np.zeros(len(trie.outcomes), np.float32)
        for row, (nodes, (once, twice)) in enumerate(zip([trie.skip_nodes, *trie.levels()], rare.tolist())):
            law = laws.alone if is_sole_block else laws.by_row(row)
            rarity = max(once / max(1, once + 2 * twice), _LEAST_RARITY)
            by_word = scale * law.factor * rarity**law.rarity * token_counts.clip(min=1) ** law.word
            powers = np.arange(_TABULATED).clip(min=1) ** np.array([[law.seen], [law.context], [law.kinds]])
            _evaluate(text, varieties, law, powers, by_word, nodes.start, nodes.stop, state[name])
    return state


def _varieties(text: CountedTrie, ranks: Ranks) -> np.ndarray:
    """By entry. Each occurrence that was pruned is taken to follow a different token."""
    counts, size = text.tally.entries, text.trie.vocab_size
    repeats = np.zeros(len(counts), np.int32)
    np.add.at(repeats, text.links.parents[size:], counts[size:].view(np.int32) - np.int32(1))
    ranks.add_up(repeats[:size])
    return np.asarray(counts - repeats.view(counts.dtype))


@kernel
def _evaluate(
    text: CountedTrie,
    varieties: np.ndarray,
    law: Law,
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
        parent = links.parents[entry]
        if len(varieties) and tally.entries[parent] > 1:
            product *= np.exp(
                law.shorter * np.log(tally.entries[parent]) + law.variety * np.log(varieties[parent])
            )
        out[entry] = product * by_word[trie.outcomes[entry]]


def like_letters(token_counts: np.ndarray) -> bool:
    events = token_counts.sum()
    shares = token_counts[token_counts > 0] / events
    perplexity = np.exp(-(shares * np.log(shares)).sum())
    each_seen_often = events >= _FEWEST_EVENTS_PER_LETTER * len(token_counts)
    return bool(perplexity < _MOST_LETTER_PERPLEXITY and each_seen_often)
