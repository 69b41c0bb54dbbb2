"""Recall's features and weights, and scoring a text with them.

Each distinct word w among the document's last N tokens has four weights added to its logit:

    R(w) = R1[rarity of w, distance to its last use] + R2[rarity of w, its count among the N]
         + R3[rarity of w, match] + R4[match, rarity of the last token]

*Rarity* is a bucket of the word's count in the training text. *Match* is the most tokens, up to 3, that agree
between what came before an earlier w and what comes before this position. The softmax stays exact, because
the normaliser grows by Σ mass(w) (exp R(w) - 1), a sum over these words alone.

A word outside the vocabulary can be recalled too, and has a rarity of its own. It keeps the share of <unk>
that its spelling gives it, and gets a further mass of `mass(<unk>) exp R(w)`, which is added to the
normaliser.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from torchhw.lm.sparse.weights import SparseWeights
from torchhw.runtime.native import Native
from torchhw.runtime.threads import over_ranges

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

_EVENTS_PER_THREAD = 200
_EVENTS_PER_CALL = 20_000  # Ctrl-C waits for a call to end


class Recall(NamedTuple):
    length: int  # N
    weights: np.ndarray  # float32
    rarities: np.ndarray  # uint8, by token
    unknown: int  # the id of <unk>; 0 for a tokenizer's ids, none of which is unknown


class Window(NamedTuple):
    """Scratch arrays that describe the last N tokens.

    `counts` and `matches` are reset to zero after each event.
    """

    words: np.ndarray  # the distinct words; a position in this array is a *slot*
    features: np.ndarray  # by slot: the positions of the word's four weights
    masses: np.ndarray  # by slot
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
    """Bucket the tokens by log count.

    A bucket spans a doubling, or more where a long text would need too many.
    """
    buckets_per_doubling = min(1.0, (UNKNOWN_RARITY - 1) / np.log2(max(2, events)))
    return np.asarray(np.log2(counts.clip(min=1)) * buckets_per_doubling, np.uint8)


class Recalled(NamedTuple):
    scores: np.ndarray  # log p of each event's id
    recalled: np.ndarray  # log p of copying an unknown word from the window; -inf for other events
    gradient: np.ndarray  # of the summed loss


def score_events(
    sparse: SparseWeights,
    recall: Recall,
    open_ids: np.ndarray,
    document_starts: np.ndarray,
    events: np.ndarray,
    with_gradient: bool = False,
) -> Recalled:
    """Score the events at these places of a text."""
    size = len(recall.rarities)
    ids = np.where(open_ids < size, open_ids, np.int32(recall.unknown))
    firsts = document_starts[np.searchsorted(document_starts, events, "right") - 1]
    scores, recalled = np.empty((2, len(events)))
    new_tokens = max(0, int(open_ids.max()) + 1 - size)
    weights = WEIGHTS if with_gradient else 0

    def work(offset: int, start: int, stop: int) -> np.ndarray:
        own, part = slice(offset + start, offset + stop), np.zeros(weights)
        text, window = (ids, open_ids, events[own], firsts[own]), Window.empty(recall, new_tokens)
        score_with_recall(sparse, recall, *text, window, scores[own], recalled[own], part)
        return part

    gradient = np.zeros(weights)
    for offset in range(0, len(events), _EVENTS_PER_CALL):
        count = min(_EVENTS_PER_CALL, len(events) - offset)
        gradient += sum(over_ranges(partial(work, offset), count, _EVENTS_PER_THREAD))
    return Recalled(scores, recalled, gradient)
