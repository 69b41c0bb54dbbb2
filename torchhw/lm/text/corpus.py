"""`Corpus`: a text as token ids, in which each non-blank line is one sequence.

Files, strings and lists of tokens all become passages first (files.py). `number_passages` turns those into
ids, and `corpus_of` makes the corpus.
"""

import os
import unicodedata
from array import array
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from torchhw.errors import InputError, require_count
from torchhw.lm.text.files import Passage, passage_of, read_passages
from torchhw.lm.text.tokenize import GIVEN, TOKEN_END, Splitter, decoded, encoded
from torchhw.lm.text.vocabulary import (
    BOUNDARY,
    BOUNDARY_ID,
    TIDYING,
    UNKNOWN,
    Vocabulary,
    is_composed,
    no_unknown_word,
)
from torchhw.storage.files import PathLike
from torchhw.storage.reading import files_of, name_of

if TYPE_CHECKING:
    from torch import Tensor

MAX_EVENTS, _MOST_IDS = 2_000_000_000, 10_000_000


@dataclass(frozen=True, eq=False)
class Corpus:
    """A text as token ids. Make one with `from_text`, `from_tokens`, `from_ids` or `read`.

    Each non-blank line is one sequence. An *event* is one prediction, so a line of n tokens has n + 1: its
    end is predicted too. `len(corpus)` counts the events.

    Attributes:
        ids: The outcome of each event: every line's tokens, and then the boundary, id 0.
        vocabulary: The tokens that the ids stand for.
        line_numbers: The number of each non-blank line in its file, from 1.
        encoding: The encoding of the files: the first that was not UTF-8, if there was one.
        document_starts: The first event of each document: a file, or a record of JSON Lines.
        new_tokens: The text's tokens that the vocabulary lacks. In `ids` they are all `<unk>`.
        open_ids: `ids`, but with new token i as `len(vocabulary) + i`.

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
    document_starts: np.ndarray = field(default_factory=lambda: np.zeros(1, np.int64))
    new_tokens: Sequence[str] = ()
    open_ids: np.ndarray = None  # type: ignore[assignment]

    def __post_init__(self) -> None:
        # The kernels do not check bounds. Viewed as unsigned, a negative id is huge, so one test finds both.
        if self.ids.view(f"u{self.ids.itemsize}").max(initial=0) >= len(self.vocabulary):
            raise InputError(f"a corpus's ids must be its vocabulary's, 0 to {len(self.vocabulary) - 1}")
        if not self.new_tokens:
            object.__setattr__(self, "open_ids", self.ids)

    @classmethod
    def from_text(
        cls,
        text: str,
        unit: str = "word",
        vocabulary: Vocabulary | None = None,
        *,
        lowercase: bool = False,
        split_punctuation: bool = False,
        paragraphs: bool = False,
    ) -> "Corpus":
        """Split a string, which is one document, into tokens.

        Args:
            text: One or more lines, with any line ends.
            unit: "word" splits at Unicode whitespace, and "char" into code points.
            vocabulary: A vocabulary whose ids, unit and options to use. By default the text gets its own.
            lowercase: As for `Vocabulary`, which keeps it. So a model applies it to the text that it scores.
            split_punctuation: The same.
            paragraphs: The same.

        Returns:
            The corpus.

        Raises:
            InputError: If the text is blank, or has a new token and `vocabulary` has no `<unk>`.

        Example:
            >>> from torchhw.lm import Corpus
            >>> len(Corpus.from_text("to be")), len(Corpus.from_text("to be", "char"))
            (3, 6)
        """
        if not isinstance(text, str):
            raise InputError(f"the text must be one string, with line ends; got {type(text).__name__}")
        if "\n" not in text and os.path.isfile(text):  # noqa: PTH113, since Path fails on a long text
            raise InputError(
                f"{text!r} is the name of a file. To read it, use Corpus.read or evaluate_files; "
                "to take the name itself as the text, add a line end"
            )
        start = _starting_vocabulary(vocabulary, unit, lowercase, split_punctuation, paragraphs)
        return _corpus(number_passages([passage_of([text])], start), start, "the text")

    @classmethod
    def from_tokens(cls, lines: Iterable[Sequence[Any]], vocabulary: Vocabulary | None = None) -> "Corpus":
        """Take the lines of one document that are split already. For a tokenizer's ids, use `from_ids`.

        Args:
            lines: A list for each line, of strings or of ids. The id 17 becomes the token "17".
            vocabulary: A vocabulary whose ids to use. By default the text gets its own.

        Returns:
            The corpus.

        Raises:
            InputError: If there are no tokens, or one is empty or has a line end in it.

        Example:
            >>> from torchhw.lm import Corpus
            >>> Corpus.from_tokens([["New York", "is"], [464, 3290]]).vocabulary.tokens
            ('\\n', 'New York', 'is', '464', '3290')
        """
        start = vocabulary or Vocabulary((BOUNDARY,))
        passage = passage_of_tokens(lines, start, separate_documents=False)
        return _corpus(number_passages([passage], start, given=True), start, "the text")

    @classmethod
    def from_ids(cls, sequences: Iterable[Any], vocab_size: int, end: int) -> "Corpus":
        """Take a tokenizer's ids. A model of them knows every id, and has no `<unk>` and no spelling.

        Args:
            sequences: A list, array or tensor of ids for each document.
            vocab_size: How many ids there are.
            end: The id that closes each sequence, and so comes before the next. It is added where it is
                missing. A run of them, such as padding, counts as one.

        Returns:
            The corpus.

        Raises:
            InputError: If an id is out of range, or there are none.

        Example:
            >>> from torchhw.lm import Corpus
            >>> Corpus.from_ids([[464, 3797], [464, 3290, 50256]], vocab_size=50257, end=50256)
            <Corpus of 2 lines, 6 events, 50,257 tokens, unit 'word'>
        """
        require_count("vocab_size", vocab_size, 2, _MOST_IDS)
        require_count("end", end, 0, vocab_size - 1)
        tokens = [BOUNDARY, *map(str, range(1, vocab_size))]
        tokens[end] = "0" if end else BOUNDARY
        vocabulary = Vocabulary(tuple(tokens), end=int(end))
        rows = [vocabulary._checked_ids(sequence) for sequence in sequences]
        if any(row.ndim != 1 for row in rows):
            raise InputError("sequences must hold a list of ids for each document; for one, pass [ids]")
        boundary = np.full(1, BOUNDARY_ID, np.int32)
        ids = np.concatenate([boundary, *(part for row in rows for part in (row, boundary))])
        kept = np.flatnonzero(ids[1:] | ids[:-1])  # all but each boundary that follows another
        edges, ids = kept.searchsorted(np.cumsum([0, *(len(row) + 1 for row in rows)])), ids[1:][kept]
        line_numbers = edges.searchsorted(np.flatnonzero(ids == BOUNDARY_ID), "right")
        text = Numbered(ids, [], line_numbers, np.unique(edges)[:-1], "utf_8")
        return _corpus(text, vocabulary, "the list of sequences")

    @classmethod
    def read(
        cls,
        path: PathLike | Iterable[PathLike],
        unit: str = "word",
        vocabulary: Vocabulary | None = None,
        encoding: str | None = None,
        *,
        field: str | None = None,
        lowercase: bool = False,
        split_punctuation: bool = False,
        paragraphs: bool = False,
    ) -> "Corpus":
        """Read text or JSON Lines, compressed or not, and split it as `from_text` does.

        Args:
            path: A file, a folder, "-" for standard input, or a list of these.
            unit: "word" or "char".
            vocabulary: A vocabulary whose ids, unit and options to use. By default the text gets its own.
            encoding: The files' encoding. UTF-8, UTF-16, UTF-32 and Windows-1252 need not be named.
            field: The field of JSON Lines that holds the text. The default is "text".
            lowercase: As for `from_text`.
            split_punctuation: The same.
            paragraphs: The same.

        Returns:
            The corpus, with the `encoding` that was used.

        Raises:
            InputError: If the files are blank, or one is not text.

        Example:
            >>> from pathlib import Path
            >>> from torchhw.lm import Corpus
            >>> _ = Path("names.txt").write_text("anna\\nhans\\n")
            >>> Corpus.read("names.txt", "char").vocabulary.tokens
            ('\\n', 'a', 'n', 'h', 's')
        """
        start = _starting_vocabulary(vocabulary, unit, lowercase, split_punctuation, paragraphs)
        files = files_of(path)
        passages = (each for file in files for each in read_passages(file, encoding, field, start.paragraphs))
        name = name_of(files[0]) if len(files) == 1 else "every file"
        return _corpus(number_passages(passages, start), start, name)

    def __len__(self) -> int:
        return len(self.ids)

    def __repr__(self) -> str:
        size = f"{len(self.line_numbers):,} lines, {len(self):,} events, {len(self.vocabulary):,} tokens"
        return f"<Corpus of {size}, unit {self.vocabulary.unit!r}>"

    def with_unknown(self, max_vocabulary: int | None = None) -> "Corpus":
        """The same text in a vocabulary that has `<unk>`, and so can read any other text.

        Args:
            max_vocabulary: Keep only this many of the most frequent tokens, beside the boundary and `<unk>`.

        Returns:
            This corpus if nothing changes, as for a tokenizer's ids. An added `<unk>` is the last token.

        Example:
            >>> from torchhw.lm import Corpus
            >>> Corpus.from_text("a b a").with_unknown(1).vocabulary.tokens
            ('\\n', 'a', '<unk>')
        """
        tokens, unknown = self.vocabulary.tokens, self.vocabulary.unknown
        if self.vocabulary.end is not None:
            if max_vocabulary is not None:
                raise InputError("a tokenizer's ids have no <unk>, so max_vocabulary cannot leave any out")
            return self
        if max_vocabulary is not None:
            require_count("max_vocabulary", max_vocabulary)
            marks = [BOUNDARY_ID] if unknown is None else [BOUNDARY_ID, unknown]
            by_frequency = np.argsort(-np.bincount(self.ids, minlength=len(tokens)), kind="stable")
            kept = np.append(marks, by_frequency[~np.isin(by_frequency, marks)][:max_vocabulary])
            tokens = tuple(tokens[i] for i in np.sort(kept).tolist())
        if unknown is None:
            tokens = (*tokens, UNKNOWN)
        if tokens == self.vocabulary.tokens:
            return self
        vocabulary = replace(self.vocabulary, tokens=tokens)
        is_unchanged = max_vocabulary is None
        return replace(self, vocabulary=vocabulary) if is_unchanged else in_vocabulary(self, vocabulary)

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

    def examples(self, context: int = 2) -> tuple["Tensor", "Tensor"]:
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
        import torch

        return torch.from_numpy(self.history(context)).T.flip(1).long(), torch.from_numpy(self.ids).long()


class Numbered(NamedTuple):
    """A text as ids. The tokens that the vocabulary lacks are in `new_tokens`, and are numbered after it."""

    ids: np.ndarray
    new_tokens: list[str]
    line_numbers: np.ndarray
    document_starts: np.ndarray  # events
    encoding: str
    uncomposed: Mapping[str, int] = {}  # counts of the words not in NFC, if a vocabulary is being built


def _starting_vocabulary(given: Vocabulary | None, unit: str, *options: bool) -> Vocabulary:
    """The given vocabulary, or one that has only the boundary and is to be filled."""
    if given is None:
        lowercase, split_punctuation, paragraphs = options
        return Vocabulary((BOUNDARY,), unit, lowercase, split_punctuation, paragraphs)
    for name, asked in zip(TIDYING, options):
        if asked and not getattr(given, name):
            raise InputError(f"{name} is the vocabulary's to decide, and this one was made without it")
    return given


def _corpus(text: Numbered, vocabulary: Vocabulary, name: str) -> Corpus:
    if not len(text.ids):
        raise InputError(f"{name} is empty, or has only blank lines")
    if len(vocabulary) > 1:
        return corpus_of(text, vocabulary)
    # Number the tokens by frequency. The frequent ones then share cache lines, which speeds up every lookup.
    counts = token_counts(text.ids, 1 + len(text.new_tokens))[1:]
    most_frequent_first = np.argsort(-counts, kind="stable")
    tokens = (BOUNDARY, *(text.new_tokens[i] for i in most_frequent_first.tolist()))
    renumbered = np.append(BOUNDARY_ID, 1 + np.argsort(most_frequent_first)).astype(np.int32)
    forms = _written_forms(text.uncomposed, dict(zip(text.new_tokens, counts))) if text.uncomposed else {}
    text = text._replace(ids=renumbered[text.ids], new_tokens=[])
    return corpus_of(text, replace(vocabulary, tokens=tokens, written_forms=forms))


def _written_forms(uncomposed: Mapping[str, int], counts: Mapping[str, int]) -> dict[str, list[str]]:
    """List the ways in which the text wrote each word that was not always in composed form (NFC)."""
    forms: dict[str, list[str]] = {}
    for word in uncomposed:
        if (token := unicodedata.normalize("NFC", word)) in counts:
            forms.setdefault(token, []).append(word)
    for token, words in forms.items():
        if sum(uncomposed[word] for word in words) < counts[token]:
            words.append(token)
    return forms


def corpus_of(text: Numbered, vocabulary: Vocabulary) -> Corpus:
    ids = text.ids
    if text.new_tokens:
        if vocabulary.unknown is None:
            raise no_unknown_word(text.new_tokens[0])
        ids = np.where(ids < len(vocabulary), ids, np.int32(vocabulary.unknown))
    return Corpus(
        ids, vocabulary, text.line_numbers, text.encoding, text.document_starts, text.new_tokens, text.ids
    )


def in_vocabulary(corpus: Corpus, vocabulary: Vocabulary) -> Corpus:
    """The same tokens under another vocabulary's ids."""
    tokens = [*corpus.vocabulary.tokens, *corpus.new_tokens]
    renumbered = np.array([vocabulary.ids.get(token, -1) for token in tokens], np.int32)
    new = np.flatnonzero((renumbered < 0) & (np.bincount(corpus.open_ids, minlength=len(tokens)) > 0))
    renumbered[new] = len(vocabulary) + np.arange(len(new))
    ids, new_tokens = renumbered[corpus.open_ids], [tokens[i] for i in new.tolist()]
    text = Numbered(ids, new_tokens, corpus.line_numbers, corpus.document_starts, corpus.encoding)
    return corpus_of(text, vocabulary)


def line_ends(corpus: Corpus) -> np.ndarray:
    """Return the position just after each line's last event."""
    return np.flatnonzero(corpus.ids == BOUNDARY_ID) + 1


def some_lines(corpus: Corpus, is_kept: np.ndarray) -> Corpus:
    """Part of a text, chosen by line."""
    keeps_event = np.repeat(is_kept, np.diff(line_ends(corpus), prepend=0))
    kept = np.flatnonzero(keeps_event)
    return replace(
        corpus,
        ids=corpus.ids[kept],
        open_ids=corpus.open_ids[kept],
        line_numbers=corpus.line_numbers[is_kept],
        document_starts=np.searchsorted(kept, corpus.document_starts),
    )


def number_passages(passages: Iterable[Passage], vocabulary: Vocabulary, given: bool = False) -> Numbered:
    """Tidy and split passages, and number their tokens.

    `given` says that they come from `passage_of_tokens`.
    """
    splitter, encoding = Splitter(vocabulary._table), "utf_8"
    all_ids, line_numbers, starts = array("i"), array("q"), array("q")  # these grow without a second copy
    uncomposed: Counter[str] = Counter()
    for passage in passages:
        text = passage.text
        if not given and not (vocabulary._leaves_ascii_alone and is_composed(text)):
            if len(vocabulary) == 1 and vocabulary.unit == "word" and not is_composed(text):
                uncomposed.update(vocabulary._uncomposed_words(decoded(text)))
            text = encoded(vocabulary.tidy(decoded(text)))
        ids, lines = splitter.split(text, GIVEN if given else vocabulary._split_mode)
        line_starts = np.append(0, np.flatnonzero(ids == BOUNDARY_ID) + 1)
        line_numbers.frombytes(passage.line_numbers[lines].tobytes())
        starts.frombytes((len(all_ids) + line_starts[lines.searchsorted(passage.document_starts)]).tobytes())
        all_ids.frombytes(ids.tobytes())
        encoding = passage.encoding if encoding == "utf_8" else encoding
        if len(all_ids) > MAX_EVENTS:
            raise InputError(f"the text has more than the limit of {MAX_EVENTS:,} tokens")
    ids, numbers, document_starts = map(np.asarray, (all_ids, line_numbers, starts))
    return Numbered(ids, splitter.new_tokens(), numbers, document_starts, encoding, uncomposed)


def passage_of_tokens(
    lines: Iterable[Sequence[Any]], vocabulary: Vocabulary, separate_documents: bool
) -> Passage:
    """Pack lines that are already split into a passage, with TOKEN_END between their tokens."""
    between = bytes([TOKEN_END])
    texts = [
        between.join(map(encoded, given_tokens(line, vocabulary, f"line {number}")))
        for number, line in enumerate(lines, 1)
    ]
    lengths = np.array([1 + text.count(b"\n") for text in texts], int)  # a tokenizer's end id breaks a line
    starts = (lengths.cumsum() - lengths)[: None if separate_documents else 1]
    return Passage(b"\n".join([*texts, b""]), np.arange(1, len(texts) + 1).repeat(lengths), starts)


def given_tokens(line: Any, vocabulary: Vocabulary, name: str) -> list[str]:
    """A list, array or tensor of tokens as strings. An id becomes the token that spells its number."""
    items = line.tolist() if hasattr(line, "tolist") else line
    if isinstance(items, (str, bytes, Mapping)) or not isinstance(items, Iterable):
        raise InputError(f"{name} must be a list of tokens; got {type(line).__name__}")
    tokens = [str(token) if type(token) is int else _spelling_of(token) for token in items]
    if vocabulary.end is not None:
        return [BOUNDARY if token == str(vocabulary.end) else token for token in tokens]
    return [token.lower() for token in tokens] if vocabulary.lowercase else tokens


def is_single(item: Any) -> bool:
    """Whether this is a single number: a Python int, a numpy scalar, or a tensor with no dimensions."""
    return isinstance(item, int) or (getattr(item, "ndim", None) == 0 and not isinstance(item, str))


def _spelling_of(token: Any) -> str:
    value = token.tolist() if hasattr(token, "tolist") else token
    if isinstance(value, str) and value and "\n" not in value and "\r" not in value:
        return value
    if isinstance(value, int) and not isinstance(value, bool):
        return str(int(value))
    raise InputError(f"a token must be an id, or text without a line end; got {token!r}")


def token_counts(ids: np.ndarray, size: int) -> np.ndarray:
    """`np.bincount`, without its copy of the ids in 8 bytes each."""
    counts = np.zeros(size, np.int64)
    np.add.at(counts, ids, 1)
    return counts


def starting_bias(corpus: Corpus) -> np.ndarray:
    """Each token's log frequency, and a very low one for a token that the text lacks."""
    return np.asarray(
        np.log(np.maximum(token_counts(corpus.ids, len(corpus.vocabulary)) / len(corpus), np.exp(-40)))
    )
