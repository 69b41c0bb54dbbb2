"""The tokens that a model knows, and how text is tidied before it is split into them.

Tidying never changes the number of lines, so line numbers still refer to the user's file.
"""

import re
import reprlib
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import count, filterfalse, repeat
from typing import Any

import numpy as np

from torchhw.errors import InputError, require_choice
from torchhw.lm.text.tokenize import CHARACTERS, EXACT_WORDS, WORDS, TokenTable, decoded, encoded, table_of
from torchhw.storage.files import PathLike
from torchhw.storage.reading import TextBlocks, name_of, open_bytes, unify_line_ends

UNITS = ("word", "char")
BOUNDARY, BOUNDARY_ID = "\n", 0  # no token can hold a line end, so the boundary cannot clash with a word
UNKNOWN = "<unk>"
_MARKS_IN_LISTS = ("<s>", "</s>", UNKNOWN)  # other toolkits list these among the words
_BYTE_ORDER_MARK = "\ufeff"
TIDYING = ("lowercase", "split_punctuation", "paragraphs")
_is_nfc = partial(unicodedata.is_normalized, "NFC")

# This matches each mark. What the first group matches is left alone: <unk>, and the marks inside words such
# as "don't", "well-known" and "3.14".
_MARKS = re.compile(r"(<unk>|(?<=\w)['’-](?=\w)|(?<=\d)[.,](?=\d))|[^\w\s]")
_PARAGRAPH = re.compile(r"^[^\S\n]*\S.*(?:\n[^\S\n]*\S.*)+", re.MULTILINE)
# Only these accents combine with ASCII. The last is the byte-order mark.
_JOINS_ASCII_OR_IS_DROPPED = re.compile("[\u0300-\u036f\ufeff]")


def visible(token: str | int) -> str:
    """A token for a picture's label, where the boundary and blanks would not show."""
    if isinstance(token, int) or token.isprintable():
        return "␣" if token == " " else str(token)
    return "↵" if token == BOUNDARY else repr(token)[1:-1]


@dataclass(frozen=True)
class Vocabulary:
    """The tokens that a model knows, and how text becomes them. A `Corpus` makes one, most frequent first.

    Args:
        tokens: The token with each id. The first is the boundary "\\n", which starts and ends a line.
        unit: "word" or "char".
        lowercase: Whether text is put in lower case.
        split_punctuation: Whether each punctuation mark or symbol is a word of its own. Those inside
            "don't", "well-known" and "3.14" stay there.
        paragraphs: Whether wrapped lines are joined, so that only a blank line ends a sequence.
        written_forms: For each word that its text did not always write in composed form (NFC), the forms
            that it did write. An ARPA file lists those, as its readers compare bytes.
        end: For a tokenizer's ids, from `Corpus.from_ids`, the id that ends a sequence. Token i is then
            `str(i)`, but `end` and 0 change places, because the boundary comes first.
        exact: Whether words are taken as KenLM takes them: split at ASCII whitespace only, and not composed.
            The vocabulary of an ARPA file is.

    Example:
        >>> from torchhw.lm import Vocabulary
        >>> vocabulary = Vocabulary(("\\n", "the", "cat", "<unk>"))
        >>> len(vocabulary), vocabulary.ids["cat"], vocabulary.unknown
        (4, 2, 3)
        >>> "cat" in vocabulary, list(vocabulary)
        (True, ['\\n', 'the', 'cat', '<unk>'])
    """

    tokens: tuple[str, ...]
    unit: str = "word"
    lowercase: bool = False
    split_punctuation: bool = False
    paragraphs: bool = False
    written_forms: Mapping[str, Sequence[str]] = field(default_factory=dict, compare=False)
    end: int | None = None
    exact: bool = False

    def __post_init__(self) -> None:
        require_choice("unit", self.unit, UNITS)
        if self.split_punctuation and self.unit == "char":
            raise InputError("split_punctuation is for words; by character, each mark is a token already")

    @classmethod
    def read(
        cls,
        path: PathLike,
        unit: str = "word",
        encoding: str | None = None,
        *,
        lowercase: bool = False,
        split_punctuation: bool = False,
        paragraphs: bool = False,
    ) -> "Vocabulary":
        """Read a list of words, one on each line. They are tidied and split as a text would be.

        Args:
            path: The file, compressed or not. Its `<s>` and `</s>` are taken as the boundary.
            unit: "word" or "char". By character, the vocabulary also has the space.
            encoding: As for `Corpus.read`.
            lowercase: As for the class.
            split_punctuation: The same.
            paragraphs: The same.

        Returns:
            The boundary, the file's tokens in its own order, and `<unk>`.

        Raises:
            InputError: If the file is blank, or a line has several words.

        Example:
            >>> from pathlib import Path
            >>> from torchhw.lm import Vocabulary
            >>> _ = Path("words.txt").write_text("The\\ncat\\nthe\\n")
            >>> Vocabulary.read("words.txt", lowercase=True).tokens
            ('\\n', 'the', 'cat', '<unk>')
        """
        empty, name = cls((BOUNDARY,), unit, lowercase, split_punctuation, paragraphs), name_of(path)
        with open_bytes(path) as file:
            lines = [line.split() for line in decoded(b"".join(TextBlocks(file, name, encoding))).split("\n")]
        for number, words in enumerate(lines, 1):
            if len(words) > 1:
                raise InputError(
                    f"{name}, line {number}: a vocabulary has one word on each line, not {len(words)}. "
                    "If the words are the first column, keep only that, as awk '{print $1}' does"
                )
        text = " ".join(words[0] for words in lines if words and words[0] not in _MARKS_IN_LISTS)
        if not text:
            raise InputError(f"{name} lists no words")
        tokens = dict.fromkeys([BOUNDARY, *empty.split(empty.tidy(text)), UNKNOWN])
        uncomposed = empty._uncomposed_words(text) if unit == "word" else []
        forms = {unicodedata.normalize("NFC", word): [word] for word in uncomposed}
        return replace(empty, tokens=tuple(tokens), written_forms=forms)

    def __len__(self) -> int:
        return len(self.tokens)

    def __contains__(self, token: object) -> bool:
        return token in self.ids

    def __iter__(self) -> Iterator[str]:
        return iter(self.tokens)

    def __repr__(self) -> str:
        options = "".join(f", {name}=True" for name in (*TIDYING, "exact") if getattr(self, name))
        options += "" if self.end is None else f", end={self.end}"
        return f"Vocabulary(tokens={reprlib.repr(self.tokens)}, unit={self.unit!r}{options})"

    @cached_property
    def ids(self) -> dict[str, int]:
        """Each token's id."""
        return dict(zip(self.tokens, count()))

    @cached_property
    def unknown(self) -> int | None:
        """The id of `<unk>`, or None if there is no such token."""
        return self.tokens.index(UNKNOWN) if UNKNOWN in self.tokens else None

    def tidy(self, text: str) -> str:
        """Apply the options. Words also have their accents composed, so that each has one spelling.

        Args:
            text: One or more lines.

        Returns:
            The text as it is split, with a line feed for each line end.

        Example:
            >>> from torchhw.lm import Vocabulary
            >>> Vocabulary(("\\n",), lowercase=True, split_punctuation=True).tidy("Don't, Al!").split()
            ["don't", ',', 'al', '!']
        """
        if self.exact:
            return unify_line_ends(text)
        text = unify_line_ends(text).removeprefix(_BYTE_ORDER_MARK).replace("\n" + _BYTE_ORDER_MARK, "\n")
        text = self._respelt(text)
        if self.split_punctuation:
            text = _with_punctuation_apart(text)
        return _with_paragraphs_joined(text) if self.paragraphs else text

    def _respelt(self, text: str) -> str:
        """Apply the steps of `tidy` that change letters but not the edges of tokens: lower case and NFC."""
        if self.lowercase:
            text = text.lower()
        # Go line by line, because one uncomposed accent slows down the whole of a string.
        if self.unit == "word" and not self.exact:
            text = "\n".join([unicodedata.normalize("NFC", line) for line in text.split("\n")])
        return text

    def _uncomposed_words(self, text: str) -> list[str]:
        """List the words that are not in NFC, tidied in every way except for their accents."""
        lines = text.lower().split("\n") if self.lowercase else text.split("\n")
        text = " ".join(line.removeprefix(_BYTE_ORDER_MARK) for line in filterfalse(_is_nfc, lines))
        words = (_with_punctuation_apart(text) if self.split_punctuation else text).split()
        return list(filterfalse(_is_nfc, words))

    @cached_property
    def _leaves_ascii_alone(self) -> bool:
        return not any(getattr(self, name) for name in TIDYING)

    def _composed(self) -> "Vocabulary":
        """The same ids for text that is tidied as usual. Of a word's two forms, the composed one counts."""
        if not self.exact:
            return self
        tokens, taken, forms = list(self.tokens), set(self.tokens), {}
        for number, word in enumerate(tokens):
            if (token := unicodedata.normalize("NFC", word)) not in taken:
                taken.add(token)
                tokens[number], forms[token] = token, [word]
        return Vocabulary(tuple(tokens), written_forms=forms)

    def _as_given(self, token: str) -> str | int:
        """A token as the caller knows it: its text, or a tokenizer's id."""
        return token if self.end is None else self.end if token == BOUNDARY else int(token)

    def _swap_end(self, ids: np.ndarray) -> np.ndarray:
        """Turn the caller's ids into ours, or back."""
        return np.where((ids == 0) | (ids == self.end), self.end - ids, ids) if self.end else ids

    def _checked_ids(self, ids: Any) -> np.ndarray:
        """Our ids for the caller's list, array or tensor."""
        given = np.asarray(ids.cpu() if hasattr(ids, "cpu") else ids)
        if given.size and given.dtype.kind not in "iu":
            raise InputError(f"ids must be whole numbers; got {reprlib.repr(ids)}")
        if len(outside := given[(given < 0) | (given >= len(self))]):
            raise InputError(f"ids must be from 0 to {len(self) - 1:,}; got {outside[0]}")
        return self._swap_end(given.astype(np.int32))

    @cached_property
    def _table(self) -> TokenTable:
        return table_of(self.tokens)

    @property
    def _split_mode(self) -> int:
        return EXACT_WORDS if self.exact else WORDS if self.unit == "word" else CHARACTERS

    def split(self, line: str) -> list[str]:
        """Cut a line into words at Unicode whitespace, or into code points.

        Args:
            line: Text without a line end.

        Returns:
            Its tokens, known or not.
        """
        if self.exact:
            return list(map(decoded, encoded(line).split()))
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
            raise no_unknown_word(error.args[0]) from None


def no_unknown_word(token: str) -> InputError:
    return InputError(f"token {token!r} is not in the vocabulary, which has no {UNKNOWN}")


def is_composed(text: bytes) -> bool:
    """Return True only if UTF-8 is in NFC and has no byte-order mark.

    To be quick, it decodes only non-ASCII bytes.
    """
    if text.isascii():
        return True
    content = np.frombuffer(text, np.uint8)
    others = decoded(content[content > 0x7F].tobytes())
    return not _JOINS_ASCII_OR_IS_DROPPED.search(others) and unicodedata.is_normalized("NFC", others)


def _with_punctuation_apart(text: str) -> str:
    return _MARKS.sub(_set_apart, text)


def _set_apart(mark: re.Match[str]) -> str:
    # The pattern also matches the vowel signs of many scripts, which must stay in their words.
    is_punctuation_or_symbol = not mark[1] and unicodedata.category(mark[0])[0] in "PS"
    return f" {mark[0]} " if is_punctuation_or_symbol else mark[0]


def _with_paragraphs_joined(text: str) -> str:
    """Move each run of non-blank lines onto its first line, and leave the others blank."""
    return _PARAGRAPH.sub(_joined, text)


def _joined(paragraph: re.Match[str]) -> str:
    lines = paragraph[0].split("\n")
    return " ".join(map(str.strip, lines)) + "\n" * (len(lines) - 1)
