"""What a `LanguageModel` holds: a mixture of trained models. An ordinary model is a mixture of one.

    p(w | h) = Σ weight × p(own id of w | own ids of h) × share of w

The sum is over the *parts*. Each has a vocabulary of its own, and several of the mixture's tokens may have
the same id there. They then divide that id's probability, each by its *share*. This serves two purposes:

- A part that lacks a word gives it the id of <unk>, and the word's share is the probability of its spelling.
- In a model of word classes, a word's id is its class, and its share is its frequency within the class.
"""

import math
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np

from torchhw.lm.scoring.spelling import TEXT_KERNELS
from torchhw.lm.scoring.trained import Trained
from torchhw.lm.text.vocabulary import Vocabulary
from torchhw.runtime.native import Index, Native, addresses_of

MAX_PARTS = 32
_add_part, _add_shares = Native(TEXT_KERNELS, "add_part"), Native(TEXT_KERNELS, "add_shares")
_score_text, _score_last = Native(TEXT_KERNELS, "score_text"), Native(TEXT_KERNELS, "score_last")
_BOUND_KERNELS = ("score_text", "score_last", "pack")
ScoreBytes = Callable[[bytes, int], float]


@dataclass(frozen=True, eq=False)
class Part:
    """One of the models in a mixture."""

    model: Trained
    weight: float
    ids: np.ndarray  # int32: the model's own id for each of the mixture's tokens
    # One for each of those tokens, and an extra one at the end. That is the share of the model's <unk> which
    # its spelling model divides among new words.
    log_shares: np.ndarray

    @classmethod
    def whole(cls, model: Trained, weight: float = 1.0) -> "Part":
        """A part with the same vocabulary as its mixture."""
        size = len(model.vocabulary)
        return cls(model, weight, np.arange(size, dtype=np.int32), np.zeros(size + 1))

    @cached_property
    def is_whole(self) -> bool:
        return np.array_equal(self.ids, np.arange(len(self.ids))) and not self.log_shares.any()

    @cached_property
    def log_factors(self) -> np.ndarray:
        """The logarithm of the weight times each share."""
        return np.asarray(self.log_shares + (math.log(self.weight) if self.weight else -math.inf))

    @cached_property
    def factors(self) -> np.ndarray:
        """The weight times each token's share."""
        return np.asarray(np.exp(self.log_factors[:-1]))


class Mixture:
    """Scores ids of `vocabulary` with all the parts.

    `weights` are those of the models that the user mixed. If one was itself a mixture, it has several parts.
    """

    def __init__(self, vocabulary: Vocabulary, parts: Sequence[Part], weights: Sequence[float] = ()) -> None:
        self.vocabulary, self.parts = vocabulary, tuple(parts)
        self.weights = tuple(weights or (part.weight for part in parts))
        models = [part.model for part in parts]
        self.context = max(model.context for model in models)
        self.recall = max(model.recall.length if model.recall else 0 for model in models)
        self.memory = max(self.context, self.recall)  # how many of the last tokens affect the next one
        # An ordinary model needs no translation of ids, and skipping that saves a tenth of its time.
        self.only = models[0] if len(models) == 1 and models[0].vocabulary is vocabulary else None

    @classmethod
    def of_one(cls, model: Trained) -> "Mixture":
        return cls(model.vocabulary, [Part.whole(model)])

    def snapshot(self, vocabulary: Vocabulary) -> "Mixture":
        """A copy that further training does not change. `vocabulary` is this one, perhaps spelt otherwise."""
        return Mixture.of_one(self.only.snapshot(vocabulary)) if self.only else self

    @property
    def spells(self) -> bool:
        """Whether an unknown word pays for its spelling. As in KenLM, it does not under an ARPA file."""
        return not (self.only and self.only.from_arpa)

    def __getstate__(self) -> dict[str, object]:
        """Leave out the functions that hold memory addresses, which a copy or a pickle must bind again."""
        return {name: x for name, x in vars(self).items() if name not in _BOUND_KERNELS}

    def follow_module(self) -> None:
        """Pick up any training of an ordinary model's module."""
        if self.only and self.only.follow_module():
            for name in _BOUND_KERNELS:
                vars(self).pop(name, None)

    def score_events(
        self, open_ids: np.ndarray, new_tokens: Sequence[str], document_starts: np.ndarray, first: int
    ) -> tuple[np.ndarray, float]:
        """Return the log probability of each id from position `first` on, and their sum without spellings.

        The ids beyond the vocabulary stand for `new_tokens`.
        """
        size, outcomes = len(self.vocabulary), open_ids[first:].copy()
        unknown = np.flatnonzero(outcomes >= size)
        words = outcomes[unknown] - size
        outcomes[unknown] = self.vocabulary.unknown or 0
        as_ids, as_spelt = [], []
        for part in self.parts:
            model, own_ids = part.model, self._own_ids(part, open_ids)
            scores, recalled = model.scorer.score_events(own_ids, document_starts, first)
            spellings = (
                model.speller.log_probabilities(new_tokens)[words] if len(words) and self.spells else 0.0
            )
            as_spelt.append(scores[unknown] + part.log_factors[-1] + spellings)
            as_ids.append(scores if self.only else scores + part.log_factors.take(outcomes))
            if recalled is not None and part.weight:
                as_ids.append(recalled + math.log(part.weight))
                as_spelt.append(as_ids[-1][unknown])
        scores = reduce(np.logaddexp, as_ids)
        unspelt = float(scores.sum())
        scores[unknown] = reduce(np.logaddexp, as_spelt)
        return scores, unspelt

    def distributions(self, recent: np.ndarray, new_tokens: int, dtype: type) -> np.ndarray:
        """Return the next token's log probabilities after each row of open ids.

        There is a column for each token, and then one for each of the `new_tokens` that may be recalled.
        """
        if self.only:
            return self.only.scorer.distributions(recent, new_tokens, dtype)
        shape, mixed = (len(recent), len(self.vocabulary) + new_tokens), None
        for part in self.parts:
            lacked = self._lacked(part, new_tokens)
            own = part.model.scorer.distributions(self._own_ids(part, recent), len(lacked), dtype)
            np.exp(own, out=own)
            if mixed is None and part.is_whole and own.shape == shape:  # as the words are, beside classes
                mixed = np.multiply(own, part.weight, out=own)
                continue
            mixed = np.zeros(shape, dtype) if mixed is None else mixed
            _add_shares(own.ravel(), part.ids.view(Index), part.factors, len(recent), mixed.ravel())
            if len(lacked):
                mixed[:, lacked] += part.weight * own[:, len(part.model.vocabulary) :]
        assert mixed is not None
        with np.errstate(divide="ignore"):
            return np.asarray(np.log(mixed, out=mixed))

    def score_fragments(self, words: np.ndarray) -> np.ndarray:
        """Score each row's last id, when nothing is known of what came before the row."""
        each = (
            x.model.scorer.score_fragments(x.ids[words]) + x.log_factors[words[:, -1]] for x in self.parts
        )
        return np.asarray(reduce(np.logaddexp, each))

    def _lacked(self, part: Part, new_tokens: int) -> np.ndarray:
        """List the open ids that a part does not know, but can recall."""
        if part.model.recall is None or self.vocabulary.unknown is None:
            return np.zeros(0, np.int64)
        is_lacked = np.append(part.ids == part.model.recall.unknown, np.ones(new_tokens, bool))
        is_lacked[self.vocabulary.unknown] = False
        return np.flatnonzero(is_lacked)

    def _own_ids(self, part: Part, open_ids: np.ndarray) -> np.ndarray:
        """Translate open ids for a part. If it has recall, the words that it lacks get open ids there."""
        new_tokens = max(0, int(open_ids.max(initial=0)) + 1 - len(part.ids))
        if self.only and (self.recall or not new_tokens):
            return open_ids
        own_vocabulary, lacked = part.model.vocabulary, self._lacked(part, new_tokens)
        if not new_tokens and not len(lacked):
            return part.ids.take(open_ids)
        table = np.append(part.ids, np.full(new_tokens, own_vocabulary.unknown or 0, np.int32))
        table[lacked] = len(own_vocabulary) + np.arange(len(lacked))
        return table.take(open_ids)

    def _bound_parts(self) -> np.ndarray | None:
        """Return the parts for the kernels that score a short text in one call, if those can take them."""
        if self.recall or not all(x.model.sparse for x in self.parts):
            return None
        arrays = [(x.model.sparse, x.model.speller, x.ids, x.log_factors) for x in self.parts]
        return addresses_of([_add_part.bind(*each, self.only is None) for each in arrays])

    def text_scorers(self, split_mode: int) -> tuple[ScoreBytes, ...]:
        """Two functions that split and score tidied text: without its last line's end, and with it."""
        vocabulary = self.vocabulary
        if vocabulary.unknown is None or (parts := self._bound_parts()) is None:
            return ()
        splitting = (vocabulary._table, split_mode, vocabulary.unknown, self.spells)
        return tuple(_score_text.bind(parts, *splitting, end) for end in (False, True))

    @cached_property
    def score_text(self) -> tuple[ScoreBytes, ...]:
        return self.text_scorers(self.vocabulary._split_mode)

    @cached_property
    def score_last(self) -> ScoreBytes | None:
        """A function that scores the last of a state's ids and one more. It gives NaN if one is out of range.

        It takes them as `pack` writes them, followed by the UTF-8 of the last word if that is unknown.
        """
        parts = self._bound_parts()
        return None if parts is None else _score_last.bind(parts, len(self.vocabulary), self.context + 1)

    @cached_property
    def pack(self) -> Callable[..., bytes]:
        return struct.Struct(f"{self.context + 1}i").pack
