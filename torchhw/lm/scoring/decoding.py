"""Scoring token by token. A state is a `Recent`: the context or, under recall, the document's last tokens."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from torchhw.lm.reading.numbering import given_tokens, is_single
from torchhw.lm.reading.token_table import encoded
from torchhw.lm.recall.scoring import score_events
from torchhw.lm.scoring.predictors import foreign_state
from torchhw.lm.scoring.texts import Recent, open_ids_of
from torchhw.lm.scoring.trained import Trained
from torchhw.lm.vocabulary import BOUNDARY, BOUNDARY_ID, no_unknown_word
from torchhw.storage.reading import unify_line_ends

_ONE_DOCUMENT = np.zeros(1, np.int64)


def first_state(model: Trained) -> Recent:
    return () if model.recall else (BOUNDARY_ID,) * model.context


def tokens_of(model: Trained, text: Any, state: Recent = ()) -> list[str]:
    """What follows a state, as the model splits it: text, an id, or a list of tokens.

    A line end is the boundary, unless its line is blank.
    """
    vocabulary = model.vocabulary
    if not isinstance(text, str):
        return given_tokens([text] if is_single(text) else text, vocabulary, "what is not text or an id")
    tidied = vocabulary.tidy(text)
    if unify_line_ends(text).rpartition("\n")[2].strip():
        tidied = tidied.rstrip("\n")  # joining a paragraph moves its line ends after it, but it is not over
    *lines, unfinished = tidied.split("\n")
    tokens, line_has_begun = [], len(state) > 0 and state[-1] != BOUNDARY_ID
    for line in lines:
        if line.strip() or line_has_begun:
            tokens += [*vocabulary.split(line), BOUNDARY]
        line_has_begun = False
    return tokens + vocabulary.split(unfinished)


def state_after(model: Trained, state: Recent, tokens: Sequence[str]) -> Recent:
    vocabulary = model.vocabulary
    if model.recall:
        return (*state, *(vocabulary.ids.get(token, token) for token in tokens))[-model.memory :]
    for token in tokens:
        known = vocabulary.ids.get(token, vocabulary.unknown)
        if known is None:
            raise no_unknown_word(token)
        state = first_state(model) if known == BOUNDARY_ID else (*state[1:], known)
    return state


def score_token(model: Trained, state: Recent, token: str) -> float:
    vocabulary = model.vocabulary
    known, spelling = vocabulary.ids.get(token), 0.0
    if known is None:
        if vocabulary.unknown is None:
            raise no_unknown_word(token)
        word = encoded(token + "\n")
        spelling = model.spell_word(word, len(word))
    if model.recall is None:
        return model.predictor.score_last((*state, vocabulary.unknown if known is None else known)) + spelling  # type: ignore[arg-type]
    assert model.tables
    if not all(isinstance(x, str) or 0 <= x < len(vocabulary.tokens) for x in set(state)):
        raise foreign_state()
    ids, _ = open_ids_of((*state, token if known is None else known), len(vocabulary))
    scores, recalled, _ = score_events(model.tables, model.recall, ids, _ONE_DOCUMENT, np.array([len(state)]))
    return float(np.logaddexp(scores[0] + spelling, recalled[0]))
