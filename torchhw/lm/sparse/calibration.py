"""Two corrections to a trained bias, for the ways in which new text differs from the training text.

A word that is crowded into a few passages belongs to their topic, which new text may not share. Its
*clumping* is the number of passages that would have it if it fell at random, over the number that do.

An unknown word is as likely as all the words seen once, together. That is Good and Turing's estimate.
A line that the text repeats counts once for this.
"""

import math

import numpy as np

from torchhw.lm.text import Corpus

_PASSAGES = 256  # of equal length
_CLUMPING_POWER = 0.3  # a word's odds are divided by this power of its clumping
_NEVER = -40.0  # the starting bias of a token that the text lacks


def starting_bias(corpus: Corpus) -> np.ndarray:
    """Each token's log frequency."""
    counts = np.bincount(corpus.ids, minlength=len(corpus.vocabulary))
    return np.asarray(np.log(np.maximum(counts / len(corpus), math.exp(_NEVER))))


class Calibration:
    """Maps a trained bias to the corrected one. `distinct_counts` are the tokens' in the distinct lines."""

    def __init__(self, corpus: Corpus, distinct_counts: np.ndarray) -> None:
        size, unknown = len(corpus.vocabulary), corpus.vocabulary.unknown
        counts = np.bincount(corpus.ids, minlength=size)
        self.untrained_unknown = unknown if unknown is not None and not counts[unknown] else None
        self.counts = distinct_counts
        passages = np.zeros(size)
        for passage in np.array_split(corpus.ids, _PASSAGES):
            passages[passage] += 1  # once for each word, however often it repeats
        by_chance = _PASSAGES * (1 - (1 - 1 / _PASSAGES) ** counts)
        self.log_clumping = np.log((by_chance / passages.clip(min=1)).clip(min=1))

    def __call__(self, bias: np.ndarray) -> np.ndarray:
        corrected = bias - _CLUMPING_POWER * self.log_clumping
        if self.untrained_unknown is not None:
            is_seen = self.counts > 0
            corrected[self.untrained_unknown] = _unknown_bias(corrected[is_seen], self.counts[is_seen])
        return np.asarray(corrected, bias.dtype)


def _unknown_bias(known: np.ndarray, counts: np.ndarray) -> float:
    if (counts == 1).any():
        return float(np.logaddexp.reduce(known[counts == 1]))
    return float(known.min() - math.log(2 * counts.min()))  # as if it had been seen half a time
