"""How strongly each weight is penalised: the λ and κ of `penalty.py`, from the text's counts."""

from typing import NamedTuple


class Law(NamedTuple):
    """An entry's λ or κ is `factor` times these numbers, each raised to the power given here."""

    factor: float
    seen: float  # how often the text has the entry
    context: float  # how often it has the entry's context
    kinds: float  # how many different outcomes follow that context
    word: float  # how often it has the entry's outcome
    rarity: float  # n1 / (n1 + 2 n2), from the block's entries seen once and twice: Kneser-Ney's own discount
    shorter: float = 0.0  # how often the text has the entry without its oldest token
    variety: float = 0.0  # how many different tokens come before that: Kneser-Ney's continuation count


_UNUSED = Law(0.0, 0.0, 0.0, 0.0, 0.0, 0.0)


class Laws(NamedTuple):
    """A law for each block, by the tokens of context that it reads."""

    before_last: Law = _UNUSED
    last: Law = _UNUSED
    last_two: Law = _UNUSED
    last_three: Law = _UNUSED
    longer: Law = _UNUSED
    alone: Law = _UNUSED  # the one block of "onehot" or "outer", whose work no other shares

    def by_row(self, row: int) -> Law:
        """Row 0 is the skip nodes, and row n the level with n tokens."""
        return (self.before_last, self.last, self.last_two, self.last_three)[row] if row < 4 else self.longer


# These numbers have no derivation. They come from searches for the lowest perplexity on held-out text: for
# words, for words without the skip nodes, and for small alphabets. docs/sparse-model.md names the texts.
# fmt: off
_WORD_DISCOUNT = Laws(
    before_last = Law(factor=0.0829, seen=0.02,   context=-0.36,  kinds=0.66,  word=0.22,   rarity=1.9),
    last        = Law(factor=0.0177, seen=-0.12,  context=-0.36,  kinds=0.69,  word=0.17,   rarity=1.9),
    last_two    = Law(factor=0.463,  seen=0.05,   context=-0.39,  kinds=0.61,  word=0.06,   rarity=1.9),
    last_three  = Law(factor=0.48,   seen=0.19,   context=-0.4,   kinds=0.66,  word=0.08,   rarity=1.9),
    longer      = Law(factor=0.448,  seen=0.19,   context=-0.4,   kinds=0.66,  word=0.08,   rarity=1.9),
    alone       = Law(factor=0.225,  seen=0.0,    context=-0.41,  kinds=0.65,  word=0.09,   rarity=1.9),
)
_WORD_PRECISION = Laws(
    before_last = Law(factor=0.0849, seen=-0.08,  context=0.09,   kinds=0.0,   word=0.1,    rarity=-0.7),
    last        = Law(factor=0.0735, seen=-0.08,  context=0.07,   kinds=0.0,   word=0.08,   rarity=-0.7),
    last_two    = Law(factor=0.283,  seen=-0.11,  context=0.01,   kinds=0.0,   word=0.02,   rarity=-0.7),
    last_three  = Law(factor=0.11,   seen=-0.11,  context=0.07,   kinds=-0.06, word=0.08,   rarity=-0.7),
    longer      = Law(factor=0.108,  seen=-0.11,  context=0.07,   kinds=-0.06, word=0.08,   rarity=-0.7),
    alone       = Law(factor=0.075,  seen=-0.175, context=0.075,  kinds=0.0,   word=0.075,  rarity=-0.7),
)
_NGRAM_DISCOUNT = Laws(
    last        = Law(factor=0.146,  seen=0.33,   context=-0.65,  kinds=0.94,  word=0.06,   rarity=1.9,
                      shorter=0.0, variety=-0.27),
    last_two    = Law(factor=0.505,  seen=0.36,   context=-0.06,  kinds=0.12,  word=0.03,   rarity=1.9,
                      shorter=-0.45, variety=0.6),
    last_three  = Law(factor=0.805,  seen=0.61,   context=-0.28,  kinds=0.41,  word=0.03,   rarity=1.9,
                      shorter=-0.2, variety=-0.07),
    longer      = Law(factor=0.651,  seen=0.22,   context=-0.08,  kinds=0.41,  word=0.05,   rarity=1.9,
                      shorter=-0.23, variety=0.14),
)
_NGRAM_PRECISION = Laws(
    last        = Law(factor=0.0571, seen=-0.04,  context=0.04,   kinds=0.03,  word=-0.23,  rarity=-0.7,
                      shorter=0.0, variety=0.42),
    last_two    = Law(factor=0.0634, seen=0.02,   context=-0.35,  kinds=0.57,  word=0.15,   rarity=-0.7,
                      shorter=0.15, variety=-0.63),
    last_three  = Law(factor=0.0178, seen=-0.06,  context=0.31,   kinds=-0.23, word=0.26,   rarity=-0.7,
                      shorter=-1.28, variety=1.68),
    longer      = Law(factor=0.0346, seen=0.35,   context=-0.22,  kinds=0.36,  word=0.2,    rarity=-0.7,
                      shorter=-0.08, variety=-0.02),
)
_LETTER_DISCOUNT = Laws(
    before_last = Law(factor=0.08,   seen=-0.125, context=-0.36,  kinds=0.60,  word=0.25,   rarity=1.9),
    last        = Law(factor=0.02,   seen=-0.125, context=-0.36,  kinds=0.60,  word=0.25,   rarity=1.9),
    last_two    = Law(factor=0.8,    seen=0.1,    context=-0.41,  kinds=1.0,   word=-0.04,  rarity=1.9),
    last_three  = Law(factor=1.46,   seen=0.1,    context=-0.41,  kinds=1.0,   word=-0.04,  rarity=1.9),
    longer      = Law(factor=0.68,   seen=0.1,    context=-0.41,  kinds=1.0,   word=-0.04,  rarity=1.9),
    alone       = Law(factor=0.4,    seen=0.1,    context=-0.41,  kinds=1.0,   word=-0.04,  rarity=1.9),
)
_LETTER_PRECISION = Laws(
    before_last = Law(factor=0.052,  seen=-0.15,  context=0.075,  kinds=0.0,   word=0.09,   rarity=-0.7),
    last        = Law(factor=0.033,  seen=-0.15,  context=0.075,  kinds=0.0,   word=0.09,   rarity=-0.7),
    last_two    = Law(factor=0.25,   seen=-0.235, context=-0.075, kinds=0.2,   word=-0.025, rarity=-0.7),
    last_three  = Law(factor=0.22,   seen=-0.235, context=-0.075, kinds=0.2,   word=-0.025, rarity=-0.7),
    longer      = Law(factor=0.22,   seen=-0.235, context=-0.075, kinds=0.2,   word=-0.025, rarity=-0.7),
    alone       = Law(factor=0.125,  seen=-0.235, context=-0.075, kinds=0.2,   word=-0.025, rarity=-0.7),
)
# fmt: on
FOR_WORDS = (_WORD_DISCOUNT, _WORD_PRECISION)
FOR_NGRAMS = (_NGRAM_DISCOUNT, _NGRAM_PRECISION)
FOR_LETTERS = (_LETTER_DISCOUNT, _LETTER_PRECISION)
