"""Text as token ids. Each non-blank line is one sequence."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, count, repeat

import numpy as np
import torch
from torch import Tensor

from torchhw.errors import InputError, require_choice
from torchhw.storage.files import PathLike, read_text, unify_line_ends

UNITS = ("word", "char")
BOUNDARY = "\n"  # id 0; no token can be a line end, so no text spells it
UNKNOWN = "<unk>"
MAX_EVENTS = 200_000_000


def composed(text: str, unit: str) -> str:
    """A word is the same word however its accents are stored. Characters are code points, as they are."""
    return unicodedata.normalize("NFC", text) if unit == "word" else text


@dataclass(frozen=True)
class Vocabulary:
    """`tokens[i]` is the token with id i: the boundary, then the others from the most frequent down."""

    tokens: tuple[str, ...]
    unit: str = "word"

    def __len__(self) -> int:
        return len(self.tokens)

    @cached_property
    def ids(self) -> dict[str, int]:
        return dict(zip(self.tokens, count()))

    @property
    def unknown(self) -> int | None:
        return self.ids.get(UNKNOWN)

    def split(self, line: str) -> list[str]:
        return line.split() if self.unit == "word" else list(line)

    def join(self, tokens: Sequence[str]) -> str:
        return (" " if self.unit == "word" else "").join(tokens)

    def encode(self, tokens: Iterator[str]) -> np.ndarray:
        if self.unknown is not None:
            return np.fromiter(map(self.ids.get, tokens, repeat(self.unknown)), np.int32)
        try:
            return np.fromiter(map(self.ids.__getitem__, tokens), np.int32)
        except KeyError as error:
            raise InputError(f"token {error} is not in the vocabulary, which has no {UNKNOWN}") from None


@dataclass(frozen=True, eq=False)
class Corpus:
    """`ids` holds the outcome of each event: every line's tokens, then the boundary."""

    ids: np.ndarray
    vocabulary: Vocabulary
    line_numbers: np.ndarray  # of the non-blank lines, from 1
    encoding: str = "utf_8"

    @classmethod
    def from_text(cls, text: str, unit: str = "word", vocabulary: Vocabulary | None = None) -> "Corpus":
        """Split `text` into a vocabulary of its own, or by the unit and ids of a given one."""
        unit = vocabulary.unit if vocabulary else unit
        require_choice("unit", unit, UNITS)
        lines = unify_line_ends(text.removeprefix("\ufeff")).split("\n")
        numbers = [number for number, line in enumerate(lines, 1) if line and not line.isspace()]
        if not numbers:
            raise InputError("the text is empty, or has only blank lines")
        kept = (composed(lines[number - 1], unit) for number in numbers)
        if unit == "word":
            tokens = chain.from_iterable(chain.from_iterable(zip(map(str.split, kept), repeat(BOUNDARY))))
        else:
            tokens = chain(BOUNDARY.join(kept), BOUNDARY)
        if vocabulary:
            ids = vocabulary.encode(tokens)
        else:
            ids, vocabulary = _number_by_frequency(tokens, unit)
        if len(ids) > MAX_EVENTS:
            raise InputError(f"the text has {len(ids):,} tokens; the limit is {MAX_EVENTS:,}")
        return cls(ids, vocabulary, np.array(numbers))

    @classmethod
    def read(
        cls,
        path: PathLike,
        unit: str = "word",
        vocabulary: Vocabulary | None = None,
        encoding: str | None = None,
    ) -> "Corpus":
        text, encoding = read_text(path, encoding)
        if not text or text.isspace():
            raise InputError(f"{path} is empty, or has only blank lines")
        return replace(cls.from_text(text, unit, vocabulary), encoding=encoding)

    def __len__(self) -> int:
        return len(self.ids)

    def with_unknown(self) -> "Corpus":
        """The same text, in a vocabulary that has an unknown word."""
        if self.vocabulary.unknown is not None:
            return self
        return replace(self, vocabulary=replace(self.vocabulary, tokens=(*self.vocabulary.tokens, UNKNOWN)))

    def history(self, length: int) -> np.ndarray:
        """`[lag, i]` is the token `lag + 1` places before event i, or the boundary before its line began."""
        history = np.zeros((length, len(self)), np.int32)
        history[0, 1:] = self.ids[:-1]
        for lag in range(1, length):
            np.multiply(history[lag - 1, :-1], history[0, 1:] != 0, out=history[lag, 1:])
        return history

    def examples(self, context: int = 2) -> tuple[Tensor, Tensor]:
        """Every event's context, in reading order, and its outcome: ready for a model and cross-entropy."""
        return torch.from_numpy(self.history(context)).T.flip(1).long(), torch.from_numpy(self.ids).long()


def _number_by_frequency(tokens: Iterator[str], unit: str) -> tuple[np.ndarray, Vocabulary]:
    """Frequent tokens side by side keep the processor's caches warm."""
    first_seen = defaultdict(count(1).__next__, {BOUNDARY: 0})
    ids = np.fromiter(map(first_seen.__getitem__, tokens), np.int32)
    order = np.append(0, 1 + np.argsort(-np.bincount(ids)[1:], kind="stable"))
    spellings = list(first_seen)
    return np.argsort(order).astype(np.int32)[ids], Vocabulary(
        tuple(spellings[i] for i in order.tolist()), unit
    )
