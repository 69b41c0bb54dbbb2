"""Recall's features, and how its weights are laid out.

Each distinct word w among the document's last N tokens has four weights added to its logit:

    R(w) = R1[rarity of w, distance to its last use] + R2[rarity of w, its count among the N]
         + R3[rarity of w, match] + R4[match, rarity of the last token]

*Match* is the most tokens, up to 3, that agree between what came before an earlier w and what comes before
this position. The softmax stays exact, as the total grows by Σ mass(w) (exp R(w) - 1) over those words alone.

A word outside the vocabulary is recalled too. It has a rarity of its own, and beside its share of the unknown
word's mass, which its spelling gives it, it gets a mass of `mass(<unk>) exp R(w)`. The total grows by as
much.
"""

from typing import NamedTuple

import numpy as np

from torchhw.runtime.native import Native

MAX_RECALL = 10_000
LONGEST_MATCH = 3
MATCHES = LONGEST_MATCH + 1
RARITIES = 16
UNKNOWN_RARITY = RARITIES - 1
BUCKETS = 16  # of a distance or a count: 1, 2, 3, 4, and then up to each power of 2

# Where each table begins among the weights. All have a row for each rarity.
BY_DISTANCE = 0
BY_COUNT = BY_DISTANCE + RARITIES * BUCKETS
BY_MATCH = BY_COUNT + RARITIES * BUCKETS
BY_LAST_TOKEN = BY_MATCH + RARITIES * MATCHES
WEIGHTS = BY_LAST_TOKEN + RARITIES * MATCHES

_KERNELS = "torchhw.lm.recall.kernels"
score_with_recall, add_recall = Native(_KERNELS, "score_with_recall"), Native(_KERNELS, "add_recall")


class Recall(NamedTuple):
    length: int  # N
    weights: np.ndarray  # float32
    rarities: np.ndarray  # uint8, by token
    unknown: int  # the id of <unk>


class Window(NamedTuple):
    """Room for a kernel to sum up the last N tokens. `counts` and `matches` are zero between events."""

    words: np.ndarray  # the distinct ones
    features: np.ndarray  # for each of those, its four places among the weights
    masses: np.ndarray  # for each of those
    counts: np.ndarray  # by word
    last_uses: np.ndarray  # by word
    matches: np.ndarray  # by word
    logits: np.ndarray  # by word

    @classmethod
    def empty(cls, recall: Recall, new_tokens: int) -> "Window":
        room, words = recall.length + 2, len(recall.rarities) + new_tokens
        by_word = (np.zeros(words, kind) for kind in (np.uint16, np.uint16, np.uint8, np.float32))
        return cls(np.empty(room, np.uint32), np.empty(4 * room, np.uint16), np.empty(room), *by_word)


def rarities_of(counts: np.ndarray, events: int) -> np.ndarray:
    """Each token's bucket: one for each doubling of its count or, in a long text, for somewhat more."""
    buckets_per_doubling = min(1.0, (UNKNOWN_RARITY - 1) / np.log2(max(2, events)))
    return np.asarray(np.log2(counts.clip(min=1)) * buckets_per_doubling, np.uint8)
