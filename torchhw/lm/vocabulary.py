"""The tokens that a model knows, and their ids."""

import reprlib
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count, repeat

import numpy as np

from torchhw.errors import InputError

UNITS = ("word", "char")
BOUNDARY, BOUNDARY_ID = "\n", 0  # no token can be a line end, so no text spells it
UNKNOWN = "<unk>"


def composed(text: str, unit: str) -> str:
    """A word is the same word however its accents are stored. Characters are code points, as they are."""
    return unicodedata.normalize("NFC", text) if unit == "word" else text


def visible(token: str) -> str:
    """A token for a picture's label, where the boundary and blanks would not show."""
    if token.isprintable():
        return "␣" if token == " " else token
    return "↵" if token == BOUNDARY else ascii(token)[1:-1]


@dataclass(frozen=True)
class Vocabulary:
    """The tokens that a model knows. A `Corpus` makes one, with the most frequent tokens first.

    Args:
        tokens: The token with each id. The first is the boundary "\\n", which starts and ends a line.
        unit: "word" or "char".

    Example:
        >>> from torchhw.lm import Vocabulary
        >>> vocabulary = Vocabulary(("\\n", "the", "cat", "<unk>"))
        >>> len(vocabulary), vocabulary.ids["cat"], vocabulary.unknown
        (4, 2, 3)
    """

    tokens: tuple[str, ...]
    unit: str = "word"

    def __len__(self) -> int:
        return len(self.tokens)

    def __repr__(self) -> str:
        return f"Vocabulary(tokens={reprlib.repr(self.tokens)}, unit={self.unit!r})"

    @cached_property
    def ids(self) -> dict[str, int]:
        """Each token's id."""
        return dict(zip(self.tokens, count()))

    @property
    def unknown(self) -> int | None:
        """The id of `<unk>`, or None if there is no such token."""
        return self.ids.get(UNKNOWN)

    def split(self, line: str) -> list[str]:
        """Cut a line into words at Unicode whitespace, or into code points.

        Args:
            line: Text without a line end.

        Returns:
            Its tokens, known or not.
        """
        return line.split() if self.unit == "word" else list(line)

    def join(self, tokens: Sequence[str]) -> str:
        """Put tokens together, with one space between words.

        Args:
            tokens: The tokens of one line.

        Returns:
            The line.
        """
        return (" " if self.unit == "word" else "").join(tokens)

    def encode(self, tokens: Iterable[str]) -> np.ndarray:
        """Look up tokens. One that is not in the vocabulary counts as `<unk>`.

        Args:
            tokens: The tokens, in any number.

        Returns:
            Their ids, as int32.

        Raises:
            InputError: If a token is new and the vocabulary has no `<unk>`.

        Example:
            >>> from torchhw.lm import Vocabulary
            >>> Vocabulary(("\\n", "the", "cat", "<unk>")).encode(["the", "dog"]).tolist()
            [1, 3]
        """
        if self.unknown is not None:
            return np.fromiter(map(self.ids.get, tokens, repeat(self.unknown)), np.int32)
        try:
            return np.fromiter(map(self.ids.__getitem__, tokens), np.int32)
        except KeyError as error:
            raise InputError(f"token {error} is not in the vocabulary, which has no {UNKNOWN}") from None


def number_by_frequency(tokens: Iterable[str], unit: str) -> tuple[np.ndarray, Vocabulary]:
    """The tokens' ids in a new vocabulary. Frequent tokens side by side keep the processor's caches warm."""
    numbers = defaultdict(count(1).__next__, {BOUNDARY: BOUNDARY_ID})  # in the order of first appearance
    numbered = np.fromiter(map(numbers.__getitem__, tokens), np.int32)
    most_frequent_first = 1 + np.argsort(-np.bincount(numbered)[1:], kind="stable")
    number_of_id = np.append(BOUNDARY_ID, most_frequent_first)
    id_of_number = np.argsort(number_of_id).astype(np.int32)
    spellings = list(numbers)
    return id_of_number[numbered], Vocabulary(tuple(spellings[i] for i in number_of_id.tolist()), unit)
