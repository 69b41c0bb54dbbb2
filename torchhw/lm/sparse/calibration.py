"""Corrections to a trained bias, for the ways in which new text differs from the training text."""

import math

import numpy as np
import torch
from torch import Tensor

from torchhw.lm.text import Corpus

_PASSAGES = 256
_CLUMPING_POWER = 0.25


class Calibration:
    def __init__(self, corpus: Corpus, added_unknown: bool) -> None:
        size, self.added_unknown = len(corpus.vocabulary), added_unknown
        self.counts = np.bincount(corpus.ids, minlength=size)
        passages = np.zeros(size)
        for passage in np.array_split(corpus.ids, _PASSAGES):
            passages[passage] += 1  # once for each word, however often it repeats
        by_chance = _PASSAGES * (1 - (1 - 1 / _PASSAGES) ** self.counts)
        self.clumping = torch.from_numpy(np.log((by_chance / passages.clip(min=1)).clip(min=1)))

    def __call__(self, bias: Tensor) -> Tensor:
        # A word that is crowded into a few passages belongs to their topic, which new text may not share.
        bias = bias - _CLUMPING_POWER * self.clumping.to(bias)
        if self.added_unknown:
            # Good and Turing's estimate: an unknown word is as likely as all words seen once, together.
            known, counts = bias[:-1], self.counts[:-1]
            once = known[torch.from_numpy(counts == 1)]
            bias[-1] = once.logsumexp(0) if len(once) else known.min() - math.log(2 * counts.min())
        return bias
