"""What a `LanguageModel` asks of its weights, in ids: one way for a sparse model, and one for a dense."""

import math
import struct
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from torchhw.errors import InputError
from torchhw.lm.recall.scoring import score_events
from torchhw.lm.recall.weights import Recall, Window, add_recall
from torchhw.lm.scoring.tables import Tables
from torchhw.lm.text import Corpus
from torchhw.runtime.native import Native
from torchhw.runtime.threads import over_ranges

if TYPE_CHECKING:
    from torchhw.lm.dense.model import LinearLM

_EVENTS_PER_THREAD = 5000
_KERNELS = "torchhw.lm.scoring.kernels"
_score_events, _score_last = Native(_KERNELS, "score_events"), Native(_KERNELS, "score_last")
_fill_logits = Native(_KERNELS, "fill_logits")


class EventScores(NamedTuple):
    scores: np.ndarray  # log p of each event's id, which is <unk> for an unknown word
    recalled: np.ndarray | None = None  # the log of what a recalled unknown word has beside its share of that


class Predictor(Protocol):
    """Open ids give each unknown word its own id after the vocabulary's. Only recall has a use for them."""

    def score_events(self, corpus: Corpus, earlier: np.ndarray) -> EventScores:
        """`earlier` holds the open ids of the tokens of the first document that came before the corpus."""

    def score_last(self, ids: tuple[int, ...]) -> float:
        """Without recall: log p of the last id, after the context that comes before it."""

    def logits(self, recent: np.ndarray, new_tokens: int) -> np.ndarray:
        """A row for each row of open ids, with a column for each token and each of `new_tokens`."""


def foreign_state() -> InputError:
    return InputError("the state is not this model's; begin with its start()")


def score_ids(tables: Tables, ids: np.ndarray) -> np.ndarray:
    """Each event's log probability, without recall."""
    ids, scores = np.ascontiguousarray(ids, np.int32), np.empty(len(ids))
    over_ranges(
        lambda start, stop: _score_events(tables, ids, start, stop, scores), len(ids), _EVENTS_PER_THREAD
    )
    return scores


class SparsePredictor:
    def __init__(self, tables: Tables, recall: Recall | None) -> None:
        self.tables, self.recall = tables, recall
        self._packing = struct.Struct(f"{tables.context + 1}i")

    def score_events(self, corpus: Corpus, earlier: np.ndarray) -> EventScores:
        if self.recall is None:
            return EventScores(score_ids(self.tables, corpus.ids))
        open_ids = np.concatenate([earlier, corpus.open_ids], dtype=np.int32)
        starts, events = (
            np.append(0, len(earlier) + corpus.document_starts),
            np.arange(len(earlier), len(open_ids)),
        )
        found = score_events(self.tables, self.recall, open_ids, starts, events)
        return EventScores(found.scores, found.recalled)

    def score_last(self, ids: tuple[int, ...]) -> float:
        try:
            score = self._score_packed(self._packing.pack(*ids), self._packing.size)
        except struct.error:
            score = math.nan
        if math.isnan(score):
            raise foreign_state()
        return score

    @cached_property
    def _score_packed(self) -> Callable[[bytes, int], float]:
        return _score_last.bind(self.tables)

    def logits(self, recent: np.ndarray, new_tokens: int) -> np.ndarray:
        tables, recall, size = self.tables, self.recall, self.tables.trie.vocab_size
        (rows, length), open_ids = recent.shape, recent.astype(np.int32).ravel()
        logits = np.empty((rows, size + new_tokens), tables.weights.dtype)
        logits[:, :size], logits[:, size:] = tables.weights[:size], -np.inf
        ids = np.where(open_ids < size, open_ids, np.int32(recall.unknown)) if recall else open_ids
        _fill_logits(tables, ids, length, rows, logits.ravel())
        if recall:
            add_recall(recall, open_ids, length, rows, Window.empty(recall, new_tokens), logits.ravel())
        return logits


class DensePredictor:
    def __init__(self, module: "LinearLM") -> None:
        self.module = module

    def score_events(self, corpus: Corpus, earlier: np.ndarray) -> EventScores:
        return EventScores(self.module.log_probabilities(corpus))

    def score_last(self, ids: tuple[int, ...]) -> float:
        logits = self.logits(np.array([ids[:-1]]), 0)[0].astype(np.float64)
        return float(logits[ids[-1]] - np.logaddexp.reduce(logits))

    def logits(self, recent: np.ndarray, new_tokens: int) -> np.ndarray:
        import torch

        with torch.no_grad():
            logits = self.module(torch.from_numpy(recent).to(self.module.weight.device)).cpu()
        return np.asarray(logits.to(torch.promote_types(logits.dtype, torch.float32)).numpy())
