"""Models of word classes, which `fit(classes=True)` mixes with the model of words.

Words that occur in like places share a class, such as the names of months. A model of the classes can then
predict "in March" from having seen "in May". It is the same sparse model, fitted to the text's classes, times
each word's share of its class.

The classes come from the *exchange algorithm*. With f(n) = n log n, the text's log likelihood under a bigram
model of classes is, apart from a constant,

    Σ f(count of each pair of classes) - 2 Σ f(count of each class)

A *sweep* takes each word out of its class in turn, and puts it where that sum rises most.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from torchhw.lm.calibration import ids_of_distinct_lines
from torchhw.lm.scoring.mixture import Part
from torchhw.lm.scoring.trained import Trained
from torchhw.lm.sparse.joining import FinishedPieces
from torchhw.lm.sparse.weights import SparseWeights
from torchhw.lm.text.corpus import Corpus
from torchhw.lm.text.tokenize import HASH_MULTIPLIER
from torchhw.lm.text.vocabulary import BOUNDARY, BOUNDARY_ID, UNKNOWN
from torchhw.runtime.jit import Whole, helper, kernel
from torchhw.runtime.threads import in_parallel

_MOST_CLASSES = 512  # a shorter text gets the square root of its number of events
_FEWER = 4  # the other model has this many times fewer
_SWEEPS = 3
_RARE = 2  # a word seen at most this often says too little of its class
_RARE_CLASS, _FIXED = 1, 2  # the boundary and the rare words each keep a class to themselves
_DISCOUNT = 0.8  # new text has a word less often than its count suggests
# Each class model's weight in the mixture. These suited held-out prose of every length that was tried.
_WEIGHT, _WEIGHT_WITH_RECALL = 0.24, 0.14
_RUN = 5  # tokens in a sequence, for `_novelty`
_NEW_IN_PROSE = 0.7  # in prose, at least this share of the sequences occur only once
_LEAST_NOVELTY = 0.02  # at this, the classes cannot raise a perplexity by 1%
_TABLED = 2**16  # f is looked up for counts below this


def class_parts(
    corpus: Corpus, words: Trained, fit_classes: Callable[[Corpus], FinishedPieces | SparseWeights]
) -> list[Part]:
    """Return the parts of the mixture: the model of words, and two of classes."""
    vocabulary, counts = corpus.vocabulary, np.bincount(corpus.ids, minlength=len(corpus.vocabulary))
    # <unk> is in the class of the rare words, so that their contexts show where to expect a new word.
    is_rare = counts <= _RARE
    unknown = vocabulary.unknown or 1 + int(counts[1:].argmin())  # among a tokenizer's ids, the rarest
    is_rare[BOUNDARY_ID], is_rare[unknown] = False, True

    # For the clustering, the rare words are one word, and the others are numbered by falling frequency.
    common = np.argsort(-counts, kind="stable")
    common = common[~is_rare[common] & (common != BOUNDARY_ID)]
    numbers = np.where(is_rare, _RARE_CLASS, BOUNDARY_ID)
    numbers[common] = _FIXED + np.arange(len(common))
    neighbours = _neighbours_of(numbers[corpus.ids], _FIXED + len(common))
    most = min(_MOST_CLASSES, math.isqrt(len(corpus)), len(common))
    sizes = [_FIXED + math.ceil(most / _FEWER), _FIXED + most]
    clusterings = in_parallel(lambda which: _cluster(neighbours, sizes[which]), len(sizes))

    weight = (_WEIGHT_WITH_RECALL if words.recall else _WEIGHT) * _novelty(corpus)
    parts, masses = [Part.whole(words, 1 - len(sizes) * weight)], _masses(corpus, counts, words)
    for clustering, size in zip(clusterings, sizes):
        ids = clustering[numbers].astype(np.int32)
        names = (BOUNDARY, UNKNOWN, *(f"class {number}" for number in range(_FIXED, size)))
        text = Corpus(ids[corpus.ids], replace(vocabulary, tokens=names), corpus.line_numbers)
        model = Trained(text.vocabulary, fit_classes(text), "ngram", spelling=words.spelling)
        log_shares = np.log(masses / np.bincount(ids, masses)[ids])
        parts.append(Part(model, weight, ids, np.append(log_shares, log_shares[unknown])))
    return parts


def _masses(corpus: Corpus, counts: np.ndarray, words: Trained) -> np.ndarray:
    """Return how often each token can be expected. The words of a class share it in these proportions."""
    masses, is_unseen = counts - _DISCOUNT, counts == 0
    if is_unseen.any():
        # By Good and Turing, together they come as often as the words seen once. Their biases divide that.
        bias = words.pieces.bias if words.pieces else words.sparse.weights[: len(counts)]  # type: ignore[union-attr]
        biases = np.exp(bias[is_unseen], dtype=np.float64)
        seen_once = np.count_nonzero(np.bincount(ids_of_distinct_lines(corpus)) == 1)
        masses[is_unseen] = max(1, seen_once) * biases / biases.sum()
    return np.asarray(masses)


def _novelty(corpus: Corpus) -> float:
    """Return a factor for the class models' weights: 1 for prose, and near 0 for a text that repeats itself.

    Classes help with word sequences that are new, and only blur those that the model of words has seen. How
    often a sequence will be new is estimated by how many of the text's own occur only once.
    """
    runs = corpus.ids.astype(np.uint64)
    for earlier in corpus.history(_RUN - 1):
        runs = runs * HASH_MULTIPLIER + earlier.astype(np.uint64)
    new = np.count_nonzero(np.unique(runs, return_counts=True)[1] == 1) / len(corpus)
    return float(np.clip((new / _NEW_IN_PROSE) ** 2, _LEAST_NOVELTY, 1))


class _Neighbours(NamedTuple):
    """On one side, word w has the neighbours `words[starts[w]:starts[w + 1]]`, each `counts` times."""

    starts: np.ndarray
    words: np.ndarray
    counts: np.ndarray


_Sides = tuple[_Neighbours, _Neighbours]  # the words that come after each word, and those that come before it


def _neighbours_of(ids: np.ndarray, size: int) -> _Sides:
    def side(own: np.ndarray, others: np.ndarray) -> _Neighbours:
        pairs, counts = np.unique(own * size + others, return_counts=True)
        return _Neighbours(np.searchsorted(pairs, np.arange(size + 1) * size), pairs % size, counts)

    earlier = np.roll(ids, 1)  # the text ends with a boundary, which so comes before its first word
    return side(earlier, ids), side(ids, earlier)


class _Counts(NamedTuple):
    """The counts of the classes, and those around the word that is being moved."""

    pairs: np.ndarray  # [side, d, c]: how often the class d is on that side of the class c
    totals: np.ndarray  # by class
    beside: np.ndarray  # [side, d]: how often the class d is on that side of the word, not counting itself
    found: np.ndarray  # [side]: a list of the classes that are beside the word
    lengths: np.ndarray  # of those two lists


def _cluster(neighbours: _Sides, count: int) -> np.ndarray:
    """Return each word's class. At first, the most frequent words have one each, and the rest share one."""
    after = neighbours[0]
    classes = np.arange(len(after.starts) - 1).clip(max=count - 1)
    pairs = np.zeros((count, count), np.int32)
    earlier, later = classes.repeat(np.diff(after.starts)), classes[after.words]
    np.add.at(pairs, (later, earlier), after.counts.astype(np.int32))
    beside, found = np.zeros((2, 2, count), np.int64)
    counts = _Counts(np.stack([pairs, pairs.T]), pairs.sum(0, np.int64), beside, found, np.zeros(2, np.int64))
    numbers = np.arange(_TABLED)
    for _ in range(_SWEEPS):
        _sweep(neighbours, classes, counts, numbers * np.log(numbers.clip(min=1)), np.empty(count))
    return classes


@kernel
def _sweep(
    neighbours: _Sides, classes: np.ndarray, counts: _Counts, table: np.ndarray, gains: np.ndarray
) -> None:
    for word in range(_FIXED, len(classes)):
        total, repeats = _look_around(neighbours, classes, word, counts)
        _add(counts, classes[word], -1, total, repeats)
        _find_gains(counts, total, repeats, table, gains)
        classes[word] = best = _FIXED + np.argmax(gains[_FIXED:])
        _add(counts, best, 1, total, repeats)


@helper
def _look_around(neighbours: _Sides, classes: np.ndarray, word: int, counts: _Counts) -> tuple[int, int]:
    """Count the classes beside a word. Return how often the word occurs, and how often it follows itself."""
    counts.beside[:] = 0
    for side in range(2):
        starts, others, times = neighbours[side]
        total = repeats = length = 0
        for place in range(starts[word], starts[word + 1]):
            total, other = total + times[place], classes[others[place]]
            if others[place] == word:
                repeats = times[place]
                continue
            if counts.beside[side, other] == 0:
                counts.found[side, length], length = other, length + 1
            counts.beside[side, other] += times[place]
        counts.lengths[side] = length
    return total, repeats


@helper
def _add(counts: _Counts, own: Whole, sign: int, total: int, repeats: int) -> None:
    """Add the word to a class or, if the sign is -1, take it out."""
    counts.totals[own] += sign * total
    for side in range(2):
        counts.pairs[side, own, own] += sign * repeats
        for other in counts.found[side, : counts.lengths[side]]:
            counts.pairs[side, other, own] += sign * counts.beside[side, other]
            counts.pairs[1 - side, own, other] += sign * counts.beside[side, other]


@helper
def _find_gains(counts: _Counts, total: int, repeats: int, table: np.ndarray, gains: np.ndarray) -> None:
    """Work out how much the log likelihood would rise if the word joined each class."""
    for own in range(np.uint64(len(gains))):
        gains[own] = -2 * _rise(table, counts.totals[own], total)
        # The pair of a class with itself grows from both sides at once, but the loop below adds each alone.
        within, after, before = counts.pairs[0, own, own], counts.beside[0, own], counts.beside[1, own]
        if repeats or (after and before):
            gains[own] += _rise(table, within + after, before + repeats) - _rise(table, within, before)
    for side in range(2):
        for other in counts.found[side, : counts.lengths[side]]:
            row, more = counts.pairs[side, other], counts.beside[side, other]
            for own in range(np.uint64(len(gains))):
                gains[own] += _rise(table, row[own], more)


@helper
def _rise(table: np.ndarray, count: int, more: int) -> float:
    """Return f(count + more) - f(count)."""
    if count + more < _TABLED:
        return table[np.uint64(count + more)] - table[np.uint64(count)]  # type: ignore[no-any-return]
    return (count + more) * np.log(count + more) - count * np.log(max(count, 1))  # type: ignore[no-any-return]
