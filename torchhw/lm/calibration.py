"""How much of a new text will be new, which training itself cannot learn.

Repeated lines are counted once here, since copies would hide what is rare.

By Good and Turing's estimate, new words together are as likely as all the words that were seen once. That
probability is shared between <unk>, unless the text itself has <unk>, and the *listed* words: those that a
given vocabulary has but the text never uses.

Where different lines share long passages, as a dictionary's entries or a site's pages do, new text will have
those passages too. The sparse model's penalty is then lighter.
"""

import math
from itertools import pairwise

import numpy as np

from torchhw.lm.scoring.spelling import Speller
from torchhw.lm.sparse.counting import history_of
from torchhw.lm.sparse.shared import rarity
from torchhw.lm.text.corpus import Corpus, line_ends, token_counts
from torchhw.lm.text.tokenize import HASH_MULTIPLIER
from torchhw.lm.text.vocabulary import BOUNDARY_ID

_EVENTS_AT_ONCE = 2**16
# These four suited WordNet, Debian's Linux documentation, and a text that has both.
_PASSAGE, _RARITY_IN_PROSE, _POWER, _LEAST_FACTOR = 10, 0.98, 5, 0.2
_MANY_TOKENS = 1000  # with fewer, as with letters, long runs repeat by chance
_SHORT = (1, 2, 3, 4)  # the likeliest spellings are short starts and ends of words, such as "con" and "ing"


class Calibration:
    """Maps a trained bias to one that also has a value for each token that the corpus lacks.

    With the model's `speller`, a listed word is made likelier than any one word outside the vocabulary.
    """

    def __init__(self, corpus: Corpus, speller: Speller | None = None) -> None:
        tokens, self.unknown = corpus.vocabulary.tokens, corpus.vocabulary.unknown
        self.counts = token_counts(corpus.ids, len(tokens))
        unseen = np.flatnonzero(self.counts == 0)
        distinct = ids_of_distinct_lines(corpus)
        self.penalty_factor = _penalty_factor(distinct) if len(tokens) - len(unseen) >= _MANY_TOKENS else 1.0
        if len(unseen):
            self.counts = token_counts(distinct, len(tokens))
        self.listed = unseen[unseen != self.unknown]
        self.likeliest_spelling = 0.0
        if speller and self.unknown and len(self.listed):
            short_words = {end for word in tokens[1:] for n in _SHORT for end in (word[:n], word[-n:])}
            self.likeliest_spelling = math.exp(speller.log_probabilities(list(short_words)).max())

    def __call__(self, bias: np.ndarray, counts: np.ndarray | None = None) -> np.ndarray:
        """`counts` are those that the bias follows, if they are not the tokens' own."""
        is_seen = self.counts > 0
        if is_seen.all():
            return bias
        highest = float(bias[is_seen].max())
        masses = np.exp(bias.astype(np.float64) - highest)
        half_a_time = (masses[is_seen] / (self.counts if counts is None else counts)[is_seen]).min() / 2
        new_words = max(masses[self.counts == 1].sum(), half_a_time)
        unknown = masses[self.unknown] if self.unknown and is_seen[self.unknown] else new_words

        # A listed word counts as seen half a time, or as twice the likeliest unknown word if that is more. It
        # never gets more than an equal share of what the listed words and <unk> have together.
        wanted = max(half_a_time, 2 * self.likeliest_spelling * unknown)
        masses[self.listed] = each = min(wanted, new_words / (len(self.listed) + 1))
        if self.unknown:
            masses[self.unknown] = new_words - each * len(self.listed)
        result = bias.copy()
        result[~is_seen] = highest + np.log(masses[~is_seen])
        return result


def _penalty_factor(ids: np.ndarray) -> float:
    """A power of the rarity of the runs of ten tokens. Their last two choose a sample of them."""
    one_in, sample = np.uint64(1 + len(ids) // _EVENTS_AT_ONCE), []
    for first in range(0, len(ids), _EVENTS_AT_ONCE):
        some = ids[first : first + _EVENTS_AT_ONCE + 1].astype(np.uint64)
        codes = (some[1:] << np.uint64(32) | some[:-1]) * HASH_MULTIPLIER
        sample.append(first + 2 + np.flatnonzero(codes <= ~np.uint64(0) // one_in))
    runs = history_of(ids, np.concatenate(sample), _PASSAGE)
    _, counts = np.unique(
        runs[:, runs[-1] != BOUNDARY_ID].T.copy().view(f"V{4 * _PASSAGE}"), return_counts=True
    )
    return (
        float(np.clip((rarity(counts) / _RARITY_IN_PROSE) ** _POWER, _LEAST_FACTOR, 1))
        if len(counts)
        else 1.0
    )


def ids_of_distinct_lines(corpus: Corpus) -> np.ndarray:
    ids, ends = corpus.ids, line_ends(corpus)
    lengths, hashes = np.diff(ends, prepend=0), np.empty(len(ends), np.uint64)
    cuts = np.unique([0, *ends.searchsorted(np.arange(0, len(ids), _EVENTS_AT_ONCE)), len(ends)])
    for lines in (slice(*each) for each in pairwise(cuts)):
        # A line's hash is the sum of those of its tokens, each mixed with its place in the line.
        starts = ends[lines] - lengths[lines]
        places = np.arange(starts[0], ends[lines.stop - 1]) - starts.repeat(lengths[lines])
        codes = (places << 32 | ids[starts[0] : ends[lines.stop - 1]]).view(np.uint64)
        for _ in range(2):
            codes *= HASH_MULTIPLIER
            codes ^= codes >> np.uint64(32)
        hashes[lines] = np.add.reduceat(codes, starts - starts[0])
    is_first_copy = np.zeros(len(ends), bool)
    is_first_copy[np.unique(hashes, return_index=True)[1]] = True
    return np.asarray(ids[is_first_copy.repeat(lengths)])
