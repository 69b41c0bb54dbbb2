"""Kernels that go straight from UTF-8 to a log probability, for a short text or an unknown word's spelling.

They queue ids in a small array on the stack, and score them a chunk at a time. The first MAX_CONTEXT places
of the queue hold the tokens that came before the chunk.

A mixture's `parts` are the addresses of one `add_part` for each of its models, bound to that model's arrays.
"""

import math
from typing import NamedTuple

import numpy as np

from torchhw.lm.features import MAX_CONTEXT
from torchhw.lm.scoring.spelling import Speller
from torchhw.lm.sparse.score_kernels import CHUNK, CHUNK_WORDS, score_chunk
from torchhw.lm.sparse.search import vocab_size
from torchhw.lm.sparse.weights import SparseWeights
from torchhw.lm.text.tokenize import ABSENT, LINE_FEED, TokenTable
from torchhw.lm.text.tokenize_kernels import byte_at, character_width, ends_line, id_of, next_token
from torchhw.lm.text.vocabulary import BOUNDARY_ID
from torchhw.runtime.intrinsics import call_bound, stack_words, vector_at
from torchhw.runtime.jit import Whole, helper

_ONE_BYTE = -math.log(256)
_IDS = MAX_CONTEXT + CHUNK
_ROOM = CHUNK_WORDS + CHUNK  # for a chunk and its scores


@helper
def _keep_as_context(ids: np.ndarray, count: int) -> None:
    """Move the last queued ids to the front, for the next chunk."""
    for place in range(MAX_CONTEXT):
        ids[place] = ids[count + place]


@helper
def _spelling(speller: Speller, text: np.ndarray, start: int, stop: int, room: int, ids: np.ndarray) -> float:
    """The log probability of the word `text[start:stop]`, its end included."""
    if speller.by_bytes_alone:
        return (stop - start) * _ONE_BYTE
    ids[:MAX_CONTEXT] = BOUNDARY_ID
    scores, total, position, count = vector_at(room, _ROOM, np.float64)[CHUNK_WORDS:], 0.0, start, 0
    while position <= stop:
        character, width = BOUNDARY_ID, 1
        if position < stop:
            width = character_width(byte_at(text, position))
            character = id_of(speller.characters, text, position, position + width)
        if character == ABSENT:
            character = vocab_size(speller.sparse.trie) - 1
            total += width * _ONE_BYTE
        ids[MAX_CONTEXT + count] = character
        position, count = position + width, count + 1
        if count == CHUNK or position > stop:
            score_chunk(speller.sparse, ids, MAX_CONTEXT, count, room, scores)
            for event in range(count):
                total += scores[event]
            _keep_as_context(ids, count)
            count = 0
    return total


@helper
def spell_words(speller: Speller, scores: np.ndarray, words: np.ndarray) -> int:
    """Fill `scores` with those of some words, each of which ends in a line feed."""
    room, ids = stack_words(_ROOM), vector_at(stack_words(_IDS), _IDS, np.int32)
    word, start = 0, 0
    for position in range(len(words)):
        if words[position] == LINE_FEED:
            scores[word] = _spelling(speller, words, start, position, room, ids)
            word, start = word + 1, position + 1
    return word


class _Queue(NamedTuple):
    """The events that wait to be scored by a mixture. All the arrays lie in one block of memory."""

    spellings: np.ndarray  # by event: the address of an unknown word's UTF-8
    lengths: np.ndarray  # by event: the bytes of that, or 0 for a known word
    scores: np.ndarray
    ids: np.ndarray


_QUEUE_WORDS = 3 * CHUNK + _IDS


@helper
def _queue_at(address: Whole) -> _Queue:
    whole, real = vector_at(address, 2 * CHUNK, np.int64), vector_at(address, 3 * CHUNK, np.float64)
    return _Queue(whole, whole[CHUNK:], real[2 * CHUNK :], vector_at(address + 8 * len(real), _IDS, np.int32))


@helper
def add_part(
    sparse: SparseWeights,
    speller: Speller,
    own_ids: np.ndarray,
    log_factors: np.ndarray,
    is_mixed: int,
    events: np.ndarray,
) -> int:
    """Add one model's terms to the queued events' probabilities, which are kept as logarithms.

    A model that `is_mixed` with others has ids of its own, and `own_ids` translates the queue's. Its
    probability of each token is multiplied by a factor, which includes its weight in the mixture. The last
    factor is for unknown words. Any other model takes the queue's ids as they are.

    The last argument of a bound kernel must be a vector. So `events` starts at the queue's address, and its
    length is the number of events. Indices are made unsigned, so that numba does not test their sign.
    """
    queue, count = _queue_at(np.int64(events.ctypes.data)), len(events)
    room, ids = stack_words(_ROOM), vector_at(stack_words(_IDS), _IDS, np.int32)
    scores = vector_at(stack_words(CHUNK), CHUNK, np.float64)
    if is_mixed:
        for place in range(np.uint64(MAX_CONTEXT + count)):
            ids[place] = own_ids[np.uint32(queue.ids[place])]
    score_chunk(sparse, ids if is_mixed else queue.ids, MAX_CONTEXT, count, room, scores)
    for event in range(np.uint64(count)):
        score, length, so_far = scores[event], queue.lengths[event], queue.scores[event]
        if length:  # of an unknown word
            word = vector_at(queue.spellings[event], length, np.uint8)
            score += log_factors[-1] + _spelling(speller, word, 0, length, room, ids)
        elif is_mixed:
            score += log_factors[np.uint32(queue.ids[event + np.uint64(MAX_CONTEXT)])]
        queue.scores[event] = score if so_far == -np.inf else np.logaddexp(so_far, score)
    return 0


@helper
def _mix(parts: np.ndarray, queue: _Queue, count: int) -> None:
    """Write the log probabilities of the first `count` events to `queue.scores`."""
    queue.scores[:count] = -np.inf
    for part in range(len(parts) // 2):
        call_bound(parts[2 * part], parts[2 * part + 1], np.int64(queue.spellings.ctypes.data), count)


@helper
def score_text(
    parts: np.ndarray,
    words: TokenTable,
    split_mode: int,
    unknown: int,
    spells: int,
    end: int,
    text: np.ndarray,
) -> float:
    """The log probability of a text's non-blank lines or, if it has none, of one empty line.

    The end of the last line counts only if `end` is true, and an unknown word's spelling only if `spells` is.
    """
    queue = _queue_at(stack_words(_QUEUE_WORDS))
    queue.ids[:MAX_CONTEXT] = BOUNDARY_ID
    total, newest, position, count, token, is_blank = 0.0, 0.0, 0, 0, BOUNDARY_ID, True
    while position < len(text):
        line_has_tokens = token != BOUNDARY_ID
        start, position = next_token(text, position, split_mode, line_has_tokens)
        token = BOUNDARY_ID if ends_line(byte_at(text, start)) else id_of(words, text, start, position)
        queue.spellings[count] = np.int64(text.ctypes.data) + start
        queue.lengths[count] = position - start if token == ABSENT and spells else 0
        token = unknown if token == ABSENT else token
        is_blank, is_last = is_blank and token == BOUNDARY_ID, position == len(text)
        if token != BOUNDARY_ID or line_has_tokens or (is_blank and is_last):
            queue.ids[MAX_CONTEXT + count] = token
            count += 1
        if count == CHUNK or is_last:
            _mix(parts, queue, count)
            for event in range(count):
                total, newest = total + newest, queue.scores[event]
            _keep_as_context(queue.ids, count)
            count = 0
    return total + newest if end else total


@helper
def score_last(parts: np.ndarray, size: int, length: int, packed: np.ndarray) -> float:
    """Return the log probability of the last of some ids, or NaN if one is not below `size`.

    `packed` has `length` ids as int32. If the last is an unknown word, its UTF-8 follows.
    """
    address, queue = np.int64(packed.ctypes.data), _queue_at(stack_words(_QUEUE_WORDS))
    ids, queue.ids[:MAX_CONTEXT] = vector_at(address, length, np.int32), BOUNDARY_ID
    for place in range(length):
        if not 0 <= ids[place] < size:
            return np.nan
        queue.ids[MAX_CONTEXT + 1 - length + place] = ids[place]
    queue.spellings[0], queue.lengths[0] = address + 4 * length, len(packed) - 4 * length
    _mix(parts, queue, 1)
    return queue.scores[0]  # type: ignore[no-any-return]


@helper
def add_shares(own: np.ndarray, ids: np.ndarray, factors: np.ndarray, rows: int, mixed: np.ndarray) -> int:
    """Add a part's distributions to a mixture's: `mixed[:, :len(ids)] += own[:, ids] * factors`."""
    for row in range(rows):
        own_row, mixed_row = own[row * (len(own) // rows) :], mixed[row * (len(mixed) // rows) :]
        for token in range(np.uint64(len(ids))):
            mixed_row[token] += own_row[ids[token]] * factors[token]
    return 0
