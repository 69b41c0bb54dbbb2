"""Scoring token by token. A state is a `Recent`: the context or, under recall, the document's last tokens."""

import numpy as np

from torchhw.lm.reading.numbering import spelling_of
from torchhw.lm.reading.token_table import encoded
from torchhw.lm.recall.scoring import score_events
from torchhw.lm.scoring.predictors import foreign_state
from torchhw.lm.scoring.texts import Recent, open_ids_of
from torchhw.lm.scoring.trained import Trained
from torchhw.lm.vocabulary import BOUNDARY, BOUNDARY_ID, no_unknown_word

_ONE_DOCUMENT = np.zeros(1, np.int64)


def first_state(model: Trained) -> Recent:
    return () if model.recall else (BOUNDARY_ID,) * model.context


def tokens_of(model: Trained, text: str | int) -> list[str]:
    """A decoder's word, or a prompt, as the model splits it. Each line end after a token is the boundary."""
    if not isinstance(text, str):
        return [spelling_of(text)]
    vocabulary, tokens = model.vocabulary, []
    *lines, unfinished = vocabulary.tidy(text).split("\n")
    for line in lines:
        if line.strip():
            tokens += [*vocabulary.split(line), BOUNDARY]
    return tokens + vocabulary.split(unfinished)


def state_after(model: Trained, state: Recent, token: str) -> Recent:
    known = model.vocabulary.ids.get(token)
    if model.recall:
        return (*state, token if known is None else known)[-max(model.recall.length, model.context) :]
    if known is None and (known := model.vocabulary.unknown) is None:
        raise no_unknown_word(token)
    return first_state(model) if known == BOUNDARY_ID else (*state[1:], known)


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
