"""Scoring straight from UTF-8, in one call: a spelling, or a short text."""

import math

import numpy as np

from torchhw.lm.blocks import MAX_CONTEXT
from torchhw.lm.reading.split_kernels import byte_at, character_width, ends_line, id_of, next_token
from torchhw.lm.reading.token_table import ABSENT, LINE_FEED, TokenTable
from torchhw.lm.scoring.kernels import score_next, start_line
from torchhw.lm.scoring.spelling import Speller
from torchhw.lm.scoring.tables import Tables
from torchhw.lm.sparse.search import vocab_size
from torchhw.lm.vocabulary import BOUNDARY_ID
from torchhw.runtime.intrinsics import stack_words, vector_at
from torchhw.runtime.jit import helper

_ROOM = MAX_CONTEXT + 1
_ONE_BYTE = -math.log(256)


@helper
def _spelling(
    speller: Speller, text: np.ndarray, start: int, stop: int, recent: np.ndarray, nodes: np.ndarray
) -> float:
    """The log probability of the word `text[start:stop]`, its end included."""
    if speller.by_bytes_alone:
        return (stop - start) * _ONE_BYTE
    start_line(recent)
    total, position = 0.0, start
    while position <= stop:
        character, width = BOUNDARY_ID, 1
        if position < stop:
            width = character_width(byte_at(text, position))
            character = id_of(speller.characters, text, position, position + width)
        if character == ABSENT:
            character = vocab_size(speller.tables.trie) - 1
            total += width * _ONE_BYTE
        total += score_next(speller.tables, recent, character, nodes)
        position += width
    return total


@helper
def spell_words(speller: Speller, scores: np.ndarray, words: np.ndarray) -> float:
    """Score words that each end in a line feed, as far as `scores` has room. Returns the last one's score."""
    recent, nodes = (
        vector_at(stack_words(_ROOM), _ROOM, np.int32),
        vector_at(stack_words(_ROOM), _ROOM, np.int64),
    )
    word, start, score = 0, 0, 0.0
    for position in range(len(words)):
        if words[position] == LINE_FEED:
            score = _spelling(speller, words, start, position, recent, nodes)
            if word < len(scores):
                scores[word] = score
            word, start = word + 1, position + 1
    return score


@helper
def score_text(
    tables: Tables, words: TokenTable, way: int, unknown: int, speller: Speller, text: np.ndarray
) -> float:
    """The log probability of a text's non-blank lines or, if it has none, of one empty line."""
    recent, letters = (
        vector_at(stack_words(_ROOM), _ROOM, np.int32),
        vector_at(stack_words(_ROOM), _ROOM, np.int32),
    )
    nodes = vector_at(stack_words(_ROOM), _ROOM, np.int64)
    start_line(recent)
    total, position, token, is_blank = 0.0, 0, BOUNDARY_ID, True
    while position < len(text):
        line_has_tokens = token != BOUNDARY_ID
        start, position = next_token(text, position, way, line_has_tokens)
        if ends_line(byte_at(text, start)):
            token = BOUNDARY_ID
            if not line_has_tokens and not (is_blank and position == len(text)):
                continue
        else:
            token, is_blank = id_of(words, text, start, position), False
        if token == ABSENT:
            token = unknown
            total += _spelling(speller, text, start, position, letters, nodes)
        total += score_next(tables, recent, token, nodes)
    return total
