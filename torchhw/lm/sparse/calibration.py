"""Two corrections to a trained bias, for the ways in which new text differs from the training text.

A word that is crowded into a few passages belongs to their topic, which new text may not share. Its
*clumping* is the number of passages that would have it if it fell at random, over the number that do.

An unknown word is as likely as all the words seen once, together. That is Good and Turing's estimate.
"""

import math

import numpy as np
import torch
from torch import Tensor

from torchhw.lm.text import Corpus

_PASSAGES = 256  # of equal length
_CLUMPING_POWER = 0.25  # a word's odds are divided by this power of its clumping


class Calibration:
    """Maps a trained bias to the corrected one. With `added_unknown`, the last token is the unknown word."""

    def __init__(self, corpus: Corpus, added_unknown: bool) -> None:
        size, self.added_unknown = len(corpus.vocabulary), added_unknown
        self.counts = np.bincount(corpus.ids, minlength=size)
        passages = np.zeros(size)
        for passage in np.array_split(corpus.ids, _PASSAGES):
            passages[passage] += 1  # once for each word, however often it repeats
        by_chance = _PASSAGES * (1 - (1 - 1 / _PASSAGES) ** self.counts)
        clumping = (by_chance / passages.clip(min=1)).clip(min=1)
        self.log_clumping = torch.from_numpy(np.log(clumping))

    def __call__(self, bias: Tensor) -> Tensor:
        bias = bias - _CLUMPING_POWER * self.log_clumping.to(bias)
        if self.added_unknown:
            bias[-1] = _unknown_bias(bias[:-1], self.counts[:-1])
        return bias


def _unknown_bias(known: Tensor, counts: np.ndarray) -> Tensor:
    seen_once = torch.from_numpy(np.flatnonzero(counts == 1)).to(known.device)
    if len(seen_once):
        return known.index_select(0, seen_once).logsumexp(0)
    return known.min() - math.log(2 * counts.min())  # as if it had been seen half a time
