"""Scoring text with a trained model: a whole corpus, a stream of passages, or one token at a time.

The `Mixture` gives the probability of each id. This module turns text into ids, and carries the last tokens
forward, from one passage or one step of a decoder to the next.
"""

import math
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from typing import Any

import numpy as np

from torchhw.errors import InputError
from torchhw.lm.scoring.mixture import Mixture
from torchhw.lm.scoring.results import ScoredText
from torchhw.lm.text.corpus import (
    Corpus,
    corpus_of,
    given_tokens,
    is_single,
    number_passages,
    passage_of_tokens,
)
from torchhw.lm.text.files import Passage, passage_of
from torchhw.lm.text.tokenize import encoded
from torchhw.lm.text.vocabulary import BOUNDARY, BOUNDARY_ID, no_unknown_word
from torchhw.runtime.threads import over_ranges
from torchhw.storage.reading import unify_line_ends

# The last tokens of a document: a known one as its id and, under recall, an unknown one as its text.
Recent = tuple[int | str, ...]

_NUMBERS_AT_ONCE = 2**19  # of distributions, so that they stay in the cache while they are mixed
_ONE_DOCUMENT = np.zeros(1, np.int64)


class State(tuple[int | str, ...]):
    """A decoder's state: the context or, with recall, the document's last tokens.

    It has its own type so that it is not mistaken for a tuple of tokens, in which 17 would mean the token
    "17".
    """

    __slots__ = ()


def score_corpus(model: Mixture, corpus: Corpus, earlier: Recent = ()) -> ScoredText:
    """Score every event. If the corpus continues a document, `earlier` holds that document's last tokens."""
    earlier_ids, _ = open_ids_of(earlier, len(model.vocabulary), corpus.new_tokens)
    open_ids = np.concatenate([earlier_ids, corpus.open_ids], dtype=np.int32)
    starts = np.append(0, len(earlier) + corpus.document_starts)
    return ScoredText(corpus, *model.score_events(open_ids, corpus.new_tokens, starts, len(earlier)))


def open_ids_of(recent: Recent, size: int, numbered: Sequence[str] = ()) -> tuple[np.ndarray, list[str]]:
    """Turn recent tokens into ids, giving each unknown word an id from `size` on. Return those words too.

    The unknown words in `numbered` already have the first such ids.
    """
    numbers = {word: number for number, word in enumerate(numbered)} if recent else {}
    ids = [size + numbers.setdefault(x, len(numbers)) if isinstance(x, str) else x for x in recent]
    return np.array(ids, np.int32), list(numbers)


def _recent_of(corpus: Corpus, length: int, earlier: Recent = ()) -> Recent:
    """Up to `length` tokens from the end of the last document."""
    start, size = max([0, *corpus.document_starts[-1:]]), len(corpus.vocabulary)
    ids = corpus.open_ids[max(start, len(corpus) - length) :].tolist()
    own = tuple(i if i < size else corpus.new_tokens[i - size] for i in ids)
    return own if len(corpus.document_starts) else (earlier + own)[-length:]


def score_passages(model: Mixture, passages: Iterable[Passage]) -> Iterator[ScoredText]:
    """Score one passage at a time, so that memory does not grow with the text."""
    earlier: Recent = ()
    for passage in passages:
        corpus = corpus_of(number_passages([passage], model.vocabulary), model.vocabulary)
        if len(corpus):
            yield replace(score_corpus(model, corpus, earlier), file=passage.source)
        if model.recall:
            earlier = _recent_of(corpus, model.recall, earlier)


def is_one_line(text: Any) -> bool:
    """Whether the argument of `score` is one text (a string or a list of ids) and not a list of texts."""
    if isinstance(text, str):
        return True
    if isinstance(text, (bytes, Mapping, State)) or is_single(text) or not isinstance(text, Iterable):
        raise InputError(
            f"score takes a string, a list of ids, or a list of lines; got {type(text).__name__}"
        )
    items = text[:1].tolist() if hasattr(text, "tolist") else text  # type: ignore[index]
    return isinstance(items, Sequence) and len(items) > 0 and is_single(items[0])


def state_is_not_text() -> InputError:
    return InputError("a state cannot be scored; advance(state, token) scores what follows it")


def documents_of(model: Mixture, texts: list[Any]) -> Corpus:
    """Make a corpus with one document for each string or list of tokens. A blank one gets just a line end."""
    given = not isinstance(texts[0], str)
    if given and any(isinstance(text, State) for text in texts):
        raise state_is_not_text()
    if not given and (others := [text for text in texts if not isinstance(text, str)]):
        raise InputError(f"the lines must all be strings, or all be lists of tokens; one is {others[0]!r}")
    passage = (
        passage_of_tokens(texts, model.vocabulary, separate_documents=True) if given else passage_of(texts)
    )
    text = number_passages([passage], model.vocabulary, given)
    starts = text.document_starts
    is_blank = np.diff(starts, append=len(text.ids)) == 0
    ids = np.insert(text.ids, starts[is_blank], BOUNDARY_ID)
    return corpus_of(
        text._replace(ids=ids, document_starts=starts + is_blank.cumsum() - is_blank), model.vocabulary
    )


def first_state(model: Mixture) -> State:
    return State(() if model.recall else (BOUNDARY_ID,) * model.context)


def require_own_state(model: Mixture, state: Recent) -> None:
    """Refuse a state that this model could not have made, because the kernels do not check bounds."""
    size, has_recall = len(model.vocabulary), model.recall > 0
    has_own_length = len(state) <= model.memory if has_recall else len(state) == model.context
    if not has_own_length or not all(has_recall if isinstance(x, str) else 0 <= x < size for x in set(state)):
        raise InputError("the state is not this model's; begin with its start()")


def advanced(model: Mixture, state: Recent, tokens: Iterable[str]) -> tuple[State, float]:
    """Return the state after some tokens, and their log probability."""
    total = 0.0
    for token in tokens:
        total += score_token(model, state, token)
        state = state_after(model, state, [token])
    return State(state), total


def next_log_probabilities(model: Mixture, ids: Any) -> np.ndarray:
    """A distribution after each row of the caller's ids, with the caller's columns."""
    vocabulary = model.vocabulary
    if isinstance(ids, State) or (isinstance(ids, Sequence) and any(isinstance(x, State) for x in ids)):
        raise InputError("a state is not a row of ids; next_probabilities takes a state")
    if isinstance(ids, (list, tuple)) and len({np.shape(row) for row in ids}) > 1:
        raise InputError("the rows of ids must have one length; pad them on the left with the end id")
    if (given := vocabulary._checked_ids(ids)).ndim != 2:
        raise InputError(f"ids must have the shape (batch, time); got {given.shape}")
    logs = np.empty((len(given), len(vocabulary)), np.float32)
    # Recall would count padding among the document's words, so rows go in groups with one length of that.
    padding = np.logical_and.accumulate(given == BOUNDARY_ID, axis=1).sum(1) * (model.recall > 0)
    firsts = np.maximum(padding, given.shape[1] - model.memory)
    at_once = max(1, _NUMBERS_AT_ONCE // len(vocabulary))

    def fill(start: int, stop: int) -> None:
        while start < stop:
            first, count = (
                firsts[start],
                len([*takewhile(firsts[start].__eq__, firsts[start:stop][:at_once])]),
            )
            rows = slice(start, start := start + count)
            logs[rows] = model.distributions(given[rows, first:], 0, np.float32)

    over_ranges(fill, len(given), at_once)
    if end := vocabulary.end:
        logs[:, [BOUNDARY_ID, end]] = logs[:, [end, BOUNDARY_ID]]
    return logs


def tokens_of(model: Mixture, text: Any, state: Recent = ()) -> list[str]:
    """Split what follows a state into tokens. It may be text, an id, or a list of tokens.

    A line end becomes the boundary, unless its line is blank.
    """
    vocabulary = model.vocabulary
    if isinstance(text, State):
        raise state_is_not_text()
    if not isinstance(text, str):
        return given_tokens([text] if is_single(text) else text, vocabulary, "what is not text or an id")
    tidied = vocabulary.tidy(text)
    if unify_line_ends(text).rpartition("\n")[2].strip():
        # Joining a paragraph moves its line ends to after it. This paragraph is not over, so drop them.
        tidied = tidied.rstrip("\n")
    *lines, unfinished = tidied.split("\n")
    tokens, line_has_begun = [], len(state) > 0 and state[-1] != BOUNDARY_ID
    for line in lines:
        if line.strip() or line_has_begun:
            tokens += [*vocabulary.split(line), BOUNDARY]
        line_has_begun = False
    return tokens + vocabulary.split(unfinished)


def state_after(model: Mixture, state: Recent, tokens: Sequence[str]) -> State:
    vocabulary = model.vocabulary
    if vocabulary.unknown is None and (new := [token for token in tokens if token not in vocabulary.ids]):
        raise no_unknown_word(new[0])
    if model.recall:
        return State((*state, *(vocabulary.ids.get(token, token) for token in tokens))[-model.memory :])
    for token in tokens:
        known = vocabulary.ids.get(token, vocabulary.unknown or 0)
        state = first_state(model) if known == BOUNDARY_ID else (*state[1:], known)
    return State(state)


def score_token(model: Mixture, state: Recent, token: str) -> float:
    vocabulary = model.vocabulary
    known = vocabulary.ids.get(token)
    if known is None and vocabulary.unknown is None:
        raise no_unknown_word(token)
    if score_last := model.score_last:
        with suppress(struct.error):  # this and NaN mean a foreign state, which is refused below
            packed = model.pack(*state, vocabulary.unknown if known is None else known)
            packed += encoded(token) if known is None and model.spells else b""
            if not math.isnan(score := score_last(packed, len(packed))):
                return score
    require_own_state(model, state)
    new_tokens = [token] if known is None else []
    ids, _ = open_ids_of((*state, token if known is None else known), len(vocabulary), new_tokens)
    scores, _ = model.score_events(ids, new_tokens, _ONE_DOCUMENT, len(state))
    return float(scores[0])
