"""Running recall's kernel on a text's events."""

from functools import partial
from typing import NamedTuple

import numpy as np

from torchhw.lm.recall.weights import WEIGHTS, Recall, Window, score_with_recall
from torchhw.lm.scoring.tables import Tables
from torchhw.runtime.threads import over_ranges

_EVENTS_PER_THREAD = 200
_EVENTS_PER_CALL = 20_000  # Ctrl-C waits for a call to end


class Recalled(NamedTuple):
    scores: np.ndarray  # log p of each event's id
    recalled: np.ndarray  # the log of what an unknown word has beside its share of that; -inf for most
    gradient: np.ndarray  # of the summed loss


def score_events(
    tables: Tables,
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
        score_with_recall(tables, recall, *text, window, scores[own], recalled[own], part)
        return part

    gradient = np.zeros(weights)
    for offset in range(0, len(events), _EVENTS_PER_CALL):
        count = min(_EVENTS_PER_CALL, len(events) - offset)
        gradient += sum(over_ranges(partial(work, offset), count, _EVENTS_PER_THREAD))
    return Recalled(scores, recalled, gradient)
