"""Text as token ids. Each non-blank line is one sequence."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, repeat

import numpy as np
import torch
from torch import Tensor

from torchhw.errors import InputError, require_choice
from torchhw.lm.vocabulary import (
    BOUNDARY,
    BOUNDARY_ID,
    UNITS,
    UNKNOWN,
    Vocabulary,
    composed,
    number_by_frequency,
)
from torchhw.storage.files import PathLike, read_text, unify_line_ends

MAX_EVENTS = 200_000_000
_BYTE_ORDER_MARK = "\ufeff"


@dataclass(frozen=True, eq=False)
class Corpus:
    """A text as token ids. Make one with `from_text` or `read`.

    Each non-blank line is one sequence. An *event* is one prediction, so a line of n tokens has n + 1: its
    end is predicted too. `len(corpus)` counts the events.

    Attributes:
        ids: The outcome of each event: every line's tokens, and then the boundary, id 0.
        vocabulary: The tokens that the ids stand for.
        line_numbers: The number of each non-blank line, from 1.
        encoding: The encoding of the file that was read.

    Example:
        >>> from torchhw.lm import Corpus
        >>> corpus = Corpus.from_text("a b\\na c")
        >>> corpus.vocabulary.tokens, corpus.ids.tolist()
        (('\\n', 'a', 'b', 'c'), [1, 2, 0, 1, 3, 0])
    """

    ids: np.ndarray
    vocabulary: Vocabulary
    line_numbers: np.ndarray
    encoding: str = "utf_8"

    @classmethod
    def from_text(cls, text: str, unit: str = "word", vocabulary: Vocabulary | None = None) -> "Corpus":
        """Split a string into tokens.

        Args:
            text: One or more lines, with any line ends.
            unit: "word" splits at Unicode whitespace, and "char" into code points.
            vocabulary: A vocabulary whose ids and unit to use. By default the text gets its own.

        Returns:
            The corpus.

        Raises:
            InputError: If the text is blank, or has a new token and `vocabulary` has no `<unk>`.

        Example:
            >>> from torchhw.lm import Corpus
            >>> len(Corpus.from_text("to be")), len(Corpus.from_text("to be", "char"))
            (3, 6)
        """
        unit = vocabulary.unit if vocabulary else unit
        require_choice("unit", unit, UNITS)
        lines = unify_line_ends(text.removeprefix(_BYTE_ORDER_MARK)).split("\n")
        numbers = [number for number, line in enumerate(lines, 1) if line and not line.isspace()]
        if not numbers:
            raise InputError("the text is empty, or has only blank lines")
        tokens = _tokens((composed(lines[number - 1], unit) for number in numbers), unit)
        if vocabulary:
            ids = vocabulary.encode(tokens)
        else:
            ids, vocabulary = number_by_frequency(tokens, unit)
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
        """Read a text file, and split it as `from_text` does.

        Args:
            path: The file.
            unit: "word" or "char".
            vocabulary: A vocabulary whose ids and unit to use. By default the text gets its own.
            encoding: The file's encoding. UTF-8, UTF-16, UTF-32 and Windows-1252 need not be named.

        Returns:
            The corpus, with the `encoding` that was used.

        Raises:
            InputError: If the file is blank, or is not text.

        Example:
            >>> from pathlib import Path
            >>> from torchhw.lm import Corpus
            >>> _ = Path("names.txt").write_text("anna\\nhans\\n")
            >>> Corpus.read("names.txt", "char").vocabulary.tokens
            ('\\n', 'a', 'n', 'h', 's')
        """
        text, encoding = read_text(path, encoding)
        if not text or text.isspace():
            raise InputError(f"{path} is empty, or has only blank lines")
        return replace(cls.from_text(text, unit, vocabulary), encoding=encoding)

    def __len__(self) -> int:
        return len(self.ids)

    def __repr__(self) -> str:
        size = f"{len(self.line_numbers):,} lines, {len(self):,} events, {len(self.vocabulary):,} tokens"
        return f"<Corpus of {size}, unit {self.vocabulary.unit!r}>"

    def with_unknown(self) -> "Corpus":
        """The same text in a vocabulary that has `<unk>`, and so can read any other text.

        Returns:
            This corpus if it has `<unk>` already, and otherwise one with `<unk>` as its last token.

        Example:
            >>> from torchhw.lm import Corpus
            >>> Corpus.from_text("a b").with_unknown().vocabulary.tokens
            ('\\n', 'a', 'b', '<unk>')
        """
        if self.vocabulary.unknown is not None:
            return self
        return replace(self, vocabulary=replace(self.vocabulary, tokens=(*self.vocabulary.tokens, UNKNOWN)))

    def history(self, length: int) -> np.ndarray:
        """The tokens before each event, the newest first.

        Args:
            length: How many tokens to look back.

        Returns:
            An int32 array whose `[lag, i]` is the token `lag + 1` places before event i, or the boundary if
            that is before its line began.
        """
        history = np.zeros((length, len(self)), np.int32)
        history[0, 1:] = self.ids[:-1]
        continues_line = history[0, 1:] != BOUNDARY_ID
        for lag in range(1, length):
            np.multiply(history[lag - 1, :-1], continues_line, out=history[lag, 1:])  # the boundary is 0
        return history

    def examples(self, context: int = 2) -> tuple[Tensor, Tensor]:
        """Every event, ready for a model and `cross_entropy`.

        Args:
            context: How many tokens each context has. The boundary pads the start of a line.

        Returns:
            The contexts in reading order, of shape (events, context), and the outcomes, of shape (events,).

        Example:
            >>> from torchhw.lm import Corpus
            >>> contexts, outcomes = Corpus.from_text("a b").examples()
            >>> contexts.tolist(), outcomes.tolist()
            ([[0, 0], [0, 1], [1, 2]], [1, 2, 0])
        """
        return torch.from_numpy(self.history(context)).T.flip(1).long(), torch.from_numpy(self.ids).long()


def _tokens(lines: Iterable[str], unit: str) -> Iterator[str]:
    """Each line's tokens and then the boundary. No Python code runs for a token, which would be slow."""
    if unit == "char":
        return chain(BOUNDARY.join(lines), BOUNDARY)
    words_and_ends = chain.from_iterable(zip(map(str.split, lines), repeat([BOUNDARY])))
    return chain.from_iterable(words_and_ends)
