"""The weights that contexts with different last tokens share: the bias u and the block B, in closed form.

With these fixed, each range of last tokens is a problem of its own. Both come from continuation counts. Let
n(w) be the count of w, and c(w) the number of different tokens before it. Let n(b, w) be the count of w two
places after b, v(b, w) the number of different tokens between them, and e(b, w) what v would be if b said
nothing of w. A text of N events has the smallness s = 1 / sqrt(1 + N / 10,000). With `CLOSED_FORMS`,

    u[w]    = (variety + small × s) × log c + repeats × log(n / c)
    B[b, w] = skip_variety × log((v + p) / (e + p)) + skip_repeats × log(n / v)
    p       = prior × exp(small_prior × s)
"""

import math
from collections.abc import Callable
from itertools import count
from typing import NamedTuple

import numpy as np

from torchhw.lm.features import BEFORE_LAST, LAST, Block
from torchhw.lm.rows import Rows, overlap
from torchhw.lm.sparse.counting import Text, history_of, levels_of, varieties
from torchhw.lm.sparse.trie import FIRST_SKIP_NODE, row_starts, token_type
from torchhw.lm.text.tokenize import HASH_MULTIPLIER
from torchhw.runtime.native import Index
from torchhw.runtime.threads import from_both_ends, thread_count

_EVENTS_AT_ONCE = 2**16
_EVENTS_IN_SAMPLE = 2**16  # from which the statistics of the longer contexts are estimated
# Natural text has about 5 cross terms an event. Their number is estimated from a sample of the pairs.
_MOST_TERMS_PER_EVENT, _TERMS_ALWAYS_ALLOWED, _PAIRS_IN_SAMPLE = 32, 2**22, 4096
_SMALL_TEXT = 10_000
_LEAST_RARITY = 0.5  # Kneser-Ney's usual fallback, for a text in which little occurs only once


class ClosedForm(NamedTuple):
    variety: float
    repeats: float
    small: float
    skip_variety: float = 0.0
    skip_repeats: float = 0.0
    prior: float = 1.0
    small_prior: float = 0.0


# scripts/search_penalties.py found these together with the penalty's powers.
CLOSED_FORMS = {
    "all": ClosedForm(0.94, 0.26, 0.25, 0.85, 0.29, 0.42, 2.04),
    "ngram": ClosedForm(1.0, 0.13, 0.26),
    "outer": ClosedForm(0.96, 0.73, 0.04),
}


def closed_form_name(blocks: tuple[Block, ...]) -> str:
    return "all" if BEFORE_LAST in blocks else "ngram" if LAST in blocks else "outer"


class Pairs(NamedTuple):
    """The distinct (token, outcome) at one lag, with a row for each token."""

    lengths: np.ndarray
    outcomes: np.ndarray
    counts: np.ndarray
    varieties: np.ndarray  # at lag 1 only

    @classmethod
    def of(cls, text: Text) -> "Pairs":
        def some(tokens: slice) -> tuple[np.ndarray, ...]:
            first, *second = text.count(tokens, [1] * (1 + text.lag))
            return (
                first.kinds,
                first.outcomes,
                first.counts,
                varieties(first, *second) if second else first.counts[:0],
            )

        parts = from_both_ends(some, text.ranges(_EVENTS_AT_ONCE), thread_count())
        return cls(*map(np.concatenate, zip(*parts)))

    def at_least(self, least: int) -> "Pairs":
        if least == 1:
            return self
        kept = np.flatnonzero(self.counts >= least)
        lengths = np.diff(kept.searchsorted(self.starts()))
        return Pairs(lengths, *(each.take(kept) if len(each) else each for each in self[1:]))

    def starts(self, first: int = 0) -> np.ndarray:
        return row_starts(first, [self.lengths.astype(Index)])

    def rows(self) -> Rows:
        return Rows.of(self.starts(1), np.insert(self.outcomes, 0, 0), len(self.lengths))


class Statistics(NamedTuple):
    """What the penalties and the number of steps need to know of the whole text."""

    counts: np.ndarray  # n, by token
    varieties: np.ndarray  # c, by token
    rarities: list[float]  # by level: Kneser-Ney's discount n1 / (n1 + 2 n2)
    entries: list[int]  # by level: about how many there are before pruning


def rarity(counts: np.ndarray) -> float:
    once, twice = np.count_nonzero(counts == 1), np.count_nonzero(counts == 2)
    return max(float((once + 1) / (once + 2 * twice + 2)), _LEAST_RARITY)


def statistics_of(text: Text, bigrams: Pairs, context: int) -> Statistics:
    """The levels below the first are counted in a sample of the events.

    A hash of the outcome and two tokens before it chooses them, so an entry is sampled whole or not at all.
    """
    ids, size, one_in = text.ids, text.size, 1 + len(text.ids) // _EVENTS_IN_SAMPLE
    counts, word_varieties, sample = np.zeros(size, np.int64), np.zeros(size, np.int64), []
    np.add.at(word_varieties, bigrams.outcomes, 1)
    np.add.at(counts, bigrams.outcomes, bigrams.counts.astype(np.int64))
    for first in range(0, len(ids), _EVENTS_AT_ONCE):
        events = np.arange(first, min(len(ids), first + _EVENTS_AT_ONCE))
        codes = np.zeros(len(events), np.uint64)
        for tokens in (ids[events[0] : events[-1] + 1], *history_of(ids, events, 2)):
            codes = (codes + tokens.view(np.uint32) + np.uint64(1)) * HASH_MULTIPLIER
        sample.append(events[codes <= np.uint64((2**64 - 1) // one_in)])
    events = np.concatenate(sample)
    _, *levels = levels_of(
        history_of(ids, events, context), ids.take(events), slice(0, size), size, [1] * context
    )
    return Statistics(
        counts,
        word_varieties,
        [rarity(bigrams.counts), *(rarity(level.counts) for level in levels)],
        [len(bigrams.counts), *(one_in * len(level.counts) for level in levels)],
    )


def skips_of(text: Text, bigrams: Pairs, least: int) -> Pairs:
    """The entries of block B that occur at least so often.

    If there would be too many cross terms, that threshold is raised to the lowest power of 2 that will do.
    """
    skips = Pairs.of(Text(text.ids, text.size, lag=1))
    one_in = 1 + len(bigrams.counts) // _PAIRS_IN_SAMPLE
    pairs = np.arange(0, len(bigrams.counts), one_in)  # a bigram is also a pair of context
    before_last = bigrams.starts().searchsorted(pairs, "right") - 1
    terms = overlap(bigrams.rows(), bigrams.outcomes[pairs], skips.rows(), before_last)
    counts = skips.counts.take(terms.right - 1)
    allowed = max(_MOST_TERMS_PER_EVENT * len(text.ids), _TERMS_ALWAYS_ALLOWED) / one_in
    needed = next(1 << power for power in count() if np.count_nonzero(counts >= 1 << power) <= allowed)
    return skips.at_least(max(least, needed))


class Shared(NamedTuple):
    """The root and the skip nodes, numbered as in the whole tree."""

    rows: Rows  # of each node's outcomes
    weights: np.ndarray
    factors: np.ndarray  # their exponentials
    normalisers: np.ndarray  # the root's, and then the sum of each skip node's gains

    @classmethod
    def of(cls, rows: Rows, weights: np.ndarray) -> "Shared":
        factors = np.exp(weights, dtype=np.float32)
        size, starts = int(rows.starts[FIRST_SKIP_NODE]), rows.starts.astype(np.intp)
        # The sums use the very factors that the kernels read, so that terms which ought to cancel do.
        gains = factors.astype(np.float64)
        gains[size:] -= 1
        gains[size:] *= factors.take(rows.values[size:])
        normalisers, has_entries = np.zeros(1 + size), np.diff(starts) > 0
        normalisers[has_entries] = np.add.reduceat(gains, starts[:-1][has_entries])
        return cls(rows, weights.astype(np.float32, copy=False), factors, normalisers)


def shared_rows(size: int, skips: Pairs | None) -> Rows:
    every_token = np.arange(size, dtype=token_type(size))
    lengths, outcomes = skips[:2] if skips else (np.zeros(size), every_token[:0])
    starts = row_starts(0, [np.array([size], Index), lengths.astype(Index)])
    return Rows.of(starts, np.concatenate([every_token, outcomes]), size)


def closed_form(
    form: ClosedForm, statistics: Statistics, skips: Pairs | None, calibrate: Callable[..., np.ndarray]
) -> np.ndarray:
    """The weights u and then B. `calibrate` sets the bias of the tokens that the text lacks."""
    log_n, log_c = (np.log(np.maximum(each, 1)) for each in (statistics.counts, statistics.varieties))
    smallness = 1 / math.sqrt(1 + statistics.counts.sum() / _SMALL_TEXT)
    bias = (form.variety + form.small * smallness) * log_c + form.repeats * (log_n - log_c)
    bias = calibrate(bias, statistics.varieties)
    bias = (bias - np.logaddexp.reduce(bias)).astype(np.float32)
    if not skips:
        return np.asarray(bias)
    v, by_outcome = skips.varieties.astype(np.float32), np.zeros(len(bias), np.float32)
    np.add.at(by_outcome, skips.outcomes, v)
    running = np.append(0, skips.varieties.cumsum())[skips.starts()]
    expected = (np.diff(running) / max(1, running[-1])).astype(np.float32).repeat(
        skips.lengths
    ) * by_outcome.take(skips.outcomes)
    prior = form.prior * math.exp(form.small_prior * smallness)
    surprise = np.log((v + prior) / (expected + prior))
    repeats = np.log(skips.counts.astype(np.float32) / v)
    return np.concatenate([bias, form.skip_variety * surprise + form.skip_repeats * repeats])


def shared_entries(shared: Rows, ids: np.ndarray) -> np.ndarray:
    """For a text's events, a row of their entries in the bias, and one of those in block B, or -1."""
    size, events = int(shared.starts[FIRST_SKIP_NODE]), np.arange(len(ids))
    each_alone = Rows.of(
        np.arange(1, len(ids) + 2, dtype=Index), np.insert(ids, 0, 0).astype(token_type(size)), size
    )
    found = overlap(each_alone, events, shared, FIRST_SKIP_NODE + history_of(ids, events, 2)[1])
    entries = np.vstack([ids, np.full_like(ids, -1)])
    entries[1, found.left - 1] = found.right
    return entries
