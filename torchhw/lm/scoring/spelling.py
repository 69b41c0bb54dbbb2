"""The probability of an unknown word's spelling.

It comes from a small sparse model over characters, fitted to the vocabulary's distinct words. A character
that this model has never seen is its unknown token, and also costs 1/256 for each of its bytes. If the main
model is itself one of characters, an unknown character pays only for its bytes.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from torchhw.errors import InputError
from torchhw.lm.features import blocks_of
from torchhw.lm.sparse.weights import SparseWeights
from torchhw.lm.sparse.whole_tree import WholeTree
from torchhw.lm.text.corpus import Corpus
from torchhw.lm.text.tokenize import TokenTable, encoded
from torchhw.lm.text.vocabulary import UNKNOWN, Vocabulary
from torchhw.runtime.native import MOST_BOUND_BYTES, Native

SPELLING_CONTEXT = 2
TEXT_KERNELS = "torchhw.lm.scoring.kernels"
_spell_words = Native(TEXT_KERNELS, "spell_words")

_DISCOUNT = 0.75  # D
_MOST_WORDS = 100_000  # a larger vocabulary is sampled evenly, as more words add little


class Spelling(NamedTuple):
    """The spelling model, as a file stores it."""

    characters: Vocabulary
    sparse: SparseWeights


class Speller(NamedTuple):
    """The spelling model, in the form that the kernels take."""

    characters: TokenTable  # the last of them is the unknown character
    sparse: SparseWeights
    by_bytes_alone: bool

    @classmethod
    def of(cls, characters: Vocabulary, sparse: SparseWeights, unit: str) -> "Speller":
        return cls(characters._table, sparse, unit == "char")

    def log_probabilities(self, words: Sequence[str]) -> np.ndarray:
        scores = np.empty(len(words))
        if words:
            text = encoded("\n".join([*words, ""]))
            if len(text) > MOST_BOUND_BYTES:
                raise InputError("the unknown words have over 2 GB; score the text with evaluate_files")
            _spell_words.bind(self, scores)(text, len(text))
        return scores

    def of_events(self, corpus: Corpus) -> tuple[np.ndarray, np.ndarray]:
        """The events whose words are outside the vocabulary, and the log probability of each spelling."""
        size = len(corpus.vocabulary)
        events = np.flatnonzero(corpus.open_ids >= size)
        return events, self.log_probabilities(corpus.new_tokens)[corpus.open_ids[events] - size]


def fit_spelling(vocabulary: Vocabulary) -> Spelling:
    """Fit the spelling model in closed form, so that its probabilities are those of absolute discounting.

    Suppose that a context has N events with k different outcomes. An outcome that has the count n there, and
    the probability p in the next shorter context, gets the probability

        (n - D) / N + (D k / N) p

    That is proportional to p exp(θ), with θ = log(1 + (n - D) / (D k p)). The normaliser is N / (D k) times
    that of the shorter context.
    """
    has_words = vocabulary.unit == "word" and vocabulary.end is None
    words = vocabulary.tokens[1 :: 1 + len(vocabulary) // _MOST_WORDS] if has_words else ()
    corpus = Corpus.from_text("\n".join([UNKNOWN, *words, ""]), "char").with_unknown()
    size = len(corpus.vocabulary)
    trie, _, counts, levels = WholeTree.counted(corpus.ids, size, blocks_of("ngram", SPELLING_CONTEXT))

    counts[size - 1] = 1 + np.count_nonzero(counts == 1)  # Good and Turing's estimate
    probabilities = counts / counts.sum()
    weights, normalisers, above = [np.log(probabilities)], [np.ones(1), np.zeros(size)], np.ones(1)
    for level in levels:
        own = level.counts - _DISCOUNT
        shorter = probabilities[level.outcomes if level is levels[0] else level.parents]
        inherited = _DISCOUNT * level.kinds[level.nodes] * shorter
        probabilities = (own + inherited) / level.node_counts[level.nodes]
        weights.append(np.log1p(own / inherited))
        growth = np.maximum(level.node_counts / (_DISCOUNT * np.maximum(level.kinds, 1)), 1)
        normalisers.append(above := above[level.node_parents] * growth)
    numbers = (np.concatenate(each, dtype=np.float32) for each in (weights, normalisers))
    return Spelling(corpus.vocabulary, SparseWeights.of(trie, next(numbers), next(numbers), SPELLING_CONTEXT))
