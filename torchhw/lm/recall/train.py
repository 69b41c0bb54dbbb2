"""Fitting recall's weights, on passages that a first model was not trained on.

On its own text a model is overconfident, and would see no need to recall anything.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from torchhw.lm.recall.weights import (
    BUCKETS,
    BY_DISTANCE,
    UNKNOWN_RARITY,
    WEIGHTS,
    Recall,
    rarities_of,
    score_events,
)
from torchhw.lm.sparse.weights import SparseWeights
from torchhw.lm.text.corpus import Corpus, in_vocabulary, line_ends, some_lines
from torchhw.lm.text.vocabulary import UNKNOWN
from torchhw.optim import Adam, ExponentialDecay
from torchhw.progress import Callback, Progress

_PASSAGES, _HELD_OUT_SHARE = 5, 0.1  # held-out passages are few and long, so that their topics are new
_MOST_HELD_OUT = 250_000  # events
_MOST_EVENTS = 30_000  # how many of the held-out events are used for fitting
_STEPS, _LR, _DECAY, _BETAS = 40, 0.4, 0.06, (0.7, 0.9)
_PRECISION = 2.0  # of the Gaussian prior on each weight
_EPS_IN_EVENTS = 3.0  # so that weights which few events bear on move slowly
# An unknown word's weights start at this value, and the prior pulls them towards it. It is negative because
# one such word has only a small part of the mass of <unk>.
_UNKNOWN_START = -5.0


def fit_recall(
    corpus: Corpus, length: int, fit_first: Callable[[Corpus], SparseWeights], callback: Callback
) -> Recall:
    """Fit recall's weights. `fit_first` trains a sparse model on part of the corpus."""
    prior = np.zeros(WEIGHTS, np.float32)
    prior[BY_DISTANCE + UNKNOWN_RARITY * BUCKETS :][:BUCKETS] = _UNKNOWN_START
    weights = prior.copy()
    is_held_out = held_out_lines(corpus)
    if is_held_out.any() and not is_held_out.all():
        rest = _without_unused_tokens(some_lines(corpus, ~is_held_out))
        held_out = in_vocabulary(some_lines(corpus, is_held_out), rest.vocabulary)
        _train(fit_first(rest), _recall_for(rest, len(corpus), length, weights), held_out, prior, callback)
    return _recall_for(corpus, len(corpus), length, weights)


def _recall_for(corpus: Corpus, events: int, length: int, weights: np.ndarray) -> Recall:
    counts = np.bincount(corpus.ids, minlength=len(corpus.vocabulary))
    return Recall(length, weights, rarities_of(counts, events), corpus.vocabulary.unknown or 0)


def held_out_lines(corpus: Corpus) -> np.ndarray:
    """Divide the text into a few equal parts, and choose the lines that lie at the end of each."""
    ends = line_ends(corpus)
    middles = ends - np.diff(ends, prepend=0) / 2
    share = min(_HELD_OUT_SHARE, _MOST_HELD_OUT / len(corpus))
    return np.asarray(middles * _PASSAGES / len(corpus) % 1 >= 1 - share)


def _without_unused_tokens(corpus: Corpus) -> Corpus:
    if corpus.vocabulary.unknown is None:  # a tokenizer has no new words
        return corpus
    counts = np.bincount(corpus.ids, minlength=len(corpus.vocabulary)).tolist()
    tokens = tuple(
        token for token, count in zip(corpus.vocabulary.tokens, counts) if count or token == UNKNOWN
    )
    return in_vocabulary(corpus, replace(corpus.vocabulary, tokens=tokens))


def _train(
    sparse: SparseWeights, recall: Recall, text: Corpus, prior: np.ndarray, callback: Callback
) -> None:
    """Minimise the summed loss plus the prior with Adam. This changes `recall.weights` in place."""
    events = np.linspace(0, len(text) - 1, min(len(text), _MOST_EVENTS)).astype(np.int64)
    weights = torch.from_numpy(recall.weights)
    optimizer = Adam([weights], _LR, betas=_BETAS, eps=_EPS_IN_EVENTS)
    schedule = ExponentialDecay(optimizer, _DECAY)
    for step in range(1, _STEPS + 1):
        found = score_events(sparse, recall, text.open_ids, text.document_starts, events, with_gradient=True)
        weights.grad = torch.from_numpy(found.gradient + _PRECISION * (recall.weights - prior)).float()
        optimizer.step()
        schedule.step()
        loss = -float(np.where(found.recalled > -np.inf, found.recalled, found.scores).mean())
        callback(Progress("recall", step, _STEPS, {"loss": loss}))
