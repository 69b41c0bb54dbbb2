"""The scores of a text: by token, by line, and in all."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from torchhw.lm.text.corpus import Corpus, line_ends
from torchhw.lm.text.tokenize import encoded
from torchhw.lm.text.vocabulary import BOUNDARY_ID

_LARGEST_IN_FULL = 1e6


class TokenScore(NamedTuple):
    """One event of `LanguageModel.token_scores`.

    Attributes:
        token: The token, as the model splits the text, or a tokenizer's id. "\\n" is the end of a line.
        log_probability: Its natural log probability. Its surprisal in bits is that over `-log(2)`.
        unknown: Whether it was scored as the unknown word.

    Example:
        >>> from torchhw import lm
        >>> first, *rest = lm.fit(lm.Corpus.from_text("a b\\na c")).token_scores("z")
        >>> first.token, first.unknown
        ('z', True)
    """

    token: str | int
    log_probability: float
    unknown: bool


class Evaluation(NamedTuple):
    """How well a model predicts a text: the result of `LanguageModel.evaluate`.

    Attributes:
        events: How many predictions were scored: each token, and each line's end.
        unknown: How many of them were scored as the unknown word.
        loss: `-mean(log p)` over the events, in natural logarithms. An unknown word pays for its spelling.
        perplexity: `exp(loss)`.
        perplexity_known: The same without the unknown words. Compare models by this one: each prices an
            unknown word in its own way.
        line_numbers: The number of each non-blank line, from 1. A record of JSON Lines is one line.
        line_events: How many events each of those lines has.
        line_log_probabilities: Each line's log probability, its end included.
        bits_per_byte: `-log₂ p` over the UTF-8 bytes of the tokens, of one space between words, and one for
            each line's end. Unlike perplexity, it can be compared between words and characters.
        perplexity_unspelt: The perplexity if spellings were free, which is how KenLM counts.
        line_unknown: How many of each line's events were scored as the unknown word.
        line_bytes: How many bytes each line has.

    Example:
        >>> from torchhw import lm
        >>> scores = lm.fit(lm.Corpus.from_text("a b\\na c")).evaluate("a z\\n\\nb")
        >>> scores.events, scores.unknown, scores.line_numbers.tolist(), scores.line_bytes.tolist()
        (5, 1, [1, 3], [4, 2])
    """

    events: int
    unknown: int
    loss: float
    perplexity: float
    perplexity_known: float
    line_numbers: np.ndarray
    line_events: np.ndarray
    line_log_probabilities: np.ndarray
    bits_per_byte: float
    perplexity_unspelt: float
    line_unknown: np.ndarray
    line_bytes: np.ndarray

    @property
    def line_perplexities(self) -> np.ndarray:
        """Each line's perplexity."""
        with np.errstate(over="ignore"):
            return np.asarray(np.exp(-self.line_log_probabilities / self.line_events))

    @property
    def line_bits_per_byte(self) -> np.ndarray:
        """Each line's bits per byte."""
        return np.asarray(-self.line_log_probabilities / math.log(2) / self.line_bytes)

    def __repr__(self) -> str:
        return (
            f"<Evaluation of {self.events:,} events: perplexity {shown(self.perplexity_known)} on known "
            f"words, and {shown(self.perplexity)} with the {self.unknown:,} unknown; "
            f"{self.bits_per_byte:.4f} bits per byte>"
        )


def shown(perplexity: float) -> str:
    return f"{perplexity:.2f}" if perplexity < _LARGEST_IN_FULL else f"{perplexity:.2e}"


class Sums(NamedTuple):
    """The totals from which an `Evaluation` is computed.

    Those of a text are the sums of those of its parts.
    """

    events: int = 0
    unknown: int = 0
    bytes: int = 0
    log_probability: float = 0.0
    of_known: float = 0.0
    unspelt: float = 0.0

    def plus(self, other: "Sums") -> "Sums":
        return Sums(*(mine + theirs for mine, theirs in zip(self, other)))  # type: ignore[arg-type]

    def evaluation(self) -> Evaluation:
        """Return the figures for the whole text, with empty arrays for the lines."""
        known, none = self.events - self.unknown, np.zeros(0, np.int64)
        losses = np.array(
            [self.log_probability / self.events, self.of_known / known, self.unspelt / self.events]
        )
        with np.errstate(over="ignore"):
            perplexity, perplexity_known, perplexity_unspelt = np.exp(-losses).tolist()
        return Evaluation(
            events=self.events,
            unknown=self.unknown,
            loss=-self.log_probability / self.events,
            perplexity=perplexity,
            perplexity_known=perplexity_known,
            bits_per_byte=-self.log_probability / math.log(2) / self.bytes,
            perplexity_unspelt=perplexity_unspelt,
            line_numbers=none,
            line_events=none,
            line_log_probabilities=np.zeros(0),
            line_unknown=none,
            line_bytes=none,
        )


@dataclass(frozen=True, eq=False, repr=False)
class ScoredText:
    """A stretch of text with each event's score, as `LanguageModel.evaluate_files` hands it on.

    Attributes:
        corpus: The text.
        log_probabilities: Each event's.
        unspelt: Their sum if spellings were free.
        file: The name of the file that the text is from.

    Example:
        >>> from pathlib import Path
        >>> from torchhw import lm
        >>> model, parts = lm.fit(lm.Corpus.from_text("a b\\na c")), []
        >>> _ = Path("new.txt").write_text("a b\\n\\nb z\\n")
        >>> _ = model.evaluate_files("new.txt", each=parts.append)
        >>> parts[0].file, parts[0].evaluation().line_unknown.tolist()
        ('new.txt', [0, 1])
    """

    corpus: Corpus
    log_probabilities: np.ndarray
    unspelt: float
    file: str = ""

    def evaluation(self) -> Evaluation:
        """Sum up this stretch.

        Returns:
            The scores of the whole of it, and of each line.
        """
        corpus, ends = self.corpus, line_ends(self.corpus)
        numbers, starts = corpus.line_numbers, np.append(0, ends[:-1])
        continues_record = (np.diff(numbers, prepend=0) == 0) & ~np.isin(starts, corpus.document_starts)
        starts = starts[~continues_record]
        return self._sums.evaluation()._replace(
            line_numbers=numbers[~continues_record],
            line_events=np.diff(starts, append=len(corpus)),
            line_log_probabilities=np.add.reduceat(self.log_probabilities, starts),
            line_unknown=np.diff(np.searchsorted(self._unknown_events, np.append(starts, len(corpus)))),
            line_bytes=np.add.reduceat(self._bytes, starts, dtype=np.int64),
        )

    def token_scores(self) -> list[TokenScore]:
        """Each event with its token.

        Returns:
            The scores in reading order.
        """
        corpus, size = self.corpus, len(self.corpus.vocabulary)
        known, new = corpus.vocabulary.tokens, corpus.new_tokens
        tokens = [known[i] if i < size else new[i - size] for i in corpus.open_ids.tolist()]
        given, is_unknown = (
            map(corpus.vocabulary._as_given, tokens),
            self.corpus.ids == (corpus.vocabulary.unknown or -1),
        )
        return list(map(TokenScore, given, self.log_probabilities.tolist(), is_unknown.tolist()))

    @cached_property
    def _unknown_events(self) -> np.ndarray:
        unknown = self.corpus.vocabulary.unknown
        return np.flatnonzero(self.corpus.ids == (-1 if unknown is None else unknown))

    @cached_property
    def _bytes(self) -> np.ndarray:
        """The bytes of each event.

        A word counts the space or line end after it, so a boundary after words has none.
        """
        vocabulary = self.corpus.vocabulary
        lengths = np.append(
            np.diff(vocabulary._table.starts) - 1, [len(encoded(x)) for x in self.corpus.new_tokens]
        )
        lengths += vocabulary.unit == "word"
        lengths[BOUNDARY_ID] = vocabulary.unit == "char"
        return np.asarray(lengths.astype(np.int32).take(self.corpus.open_ids))

    @cached_property
    def _sums(self) -> Sums:
        scores, unknown = self.log_probabilities, self._unknown_events
        total, of_known = float(scores.sum()), float(np.delete(scores, unknown).sum())
        return Sums(len(scores), len(unknown), int(self._bytes.sum()), total, of_known, self.unspelt)
