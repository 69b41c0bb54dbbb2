"""Splitting UTF-8 into tokens, and finding them in a `TokenTable`. A text always ends with a line feed."""

import numpy as np

from torchhw.lm.text.tokenize import (
    ABSENT,
    CARRIAGE_RETURN,
    CHARACTERS,
    EXACT_WORDS,
    GIVEN,
    HASH_MULTIPLIER,
    LINE_FEED,
    TOKEN_END,
    Cursor,
    TokenTable,
)
from torchhw.lm.text.vocabulary import BOUNDARY_ID
from torchhw.runtime.jit import helper

_TAB = 9
_SPACE, _FIRST_LEAD_BYTE = 0x20, 0xC2  # no byte between these two begins whitespace
_LAST_SPACE = 0x3000
_IS_SPACE = np.array([chr(code).isspace() for code in range(_LAST_SPACE + 1)])  # where `str.split` splits


@helper
def byte_at(text: np.ndarray, position: int) -> int:
    return np.int64(text[np.uint64(position)])  # type: ignore[return-value]


@helper
def character_width(lead: int) -> int:
    return 1 + (lead >= 0xC0) + (lead >= 0xE0) + (lead >= 0xF0)


@helper
def ends_line(byte: int) -> bool:
    return (byte == LINE_FEED) | (byte == CARRIAGE_RETURN)


@helper
def _is_space(text: np.ndarray, position: int, split_mode: int) -> bool:
    lead = byte_at(text, position)
    if split_mode == EXACT_WORDS:
        return (lead == _SPACE) | (_TAB <= lead <= CARRIAGE_RETURN)
    if lead <= _SPACE:
        return _IS_SPACE[lead]  # type: ignore[no-any-return]
    if lead < _FIRST_LEAD_BYTE:
        return False
    width = character_width(lead)
    code = lead & (0x7F >> width)
    for place in range(position + 1, position + width):
        code = code << 6 | byte_at(text, place) & 0x3F
    return code <= _LAST_SPACE and _IS_SPACE[code]


@helper
def next_token(text: np.ndarray, position: int, split_mode: int, line_has_tokens: bool) -> tuple[int, int]:
    """Where the next token or line end starts and stops. A line of whitespace has no tokens."""
    start = position
    if split_mode == GIVEN:
        start += byte_at(text, start) == TOKEN_END
    elif split_mode != CHARACTERS or not line_has_tokens:
        while _is_space(text, start, split_mode) and not ends_line(byte_at(text, start)):
            start += character_width(byte_at(text, start))
    if ends_line(byte_at(text, start)):
        return start, start + 1
    if split_mode == CHARACTERS:
        return position, position + character_width(byte_at(text, position))
    stop = start + 1
    if split_mode == GIVEN:
        while byte_at(text, stop) != TOKEN_END and byte_at(text, stop) != LINE_FEED:
            stop += 1
    else:
        while not _is_space(text, stop, split_mode):
            stop += 1
    return start, stop


@helper
def _slot_of(table: TokenTable, text: np.ndarray, start: int, stop: int) -> np.uint64:
    """The slot that holds the token `text[start:stop]`, or else the free one where it would go."""
    pool, starts, slots = table
    code, mask = np.uint64(0), np.uint64(len(slots) - 1)
    for position in range(start, stop):
        code = (code ^ np.uint64(byte_at(text, position))) * HASH_MULTIPLIER
    slot = (code >> np.uint64(32)) & mask
    while slots[slot] != ABSENT:
        token = np.uint32(slots[slot])
        if starts[token + np.uint32(1)] - starts[token] == stop - start + 1:
            position, offset = start, starts[token] - start
            while position < stop and byte_at(pool, offset + position) == byte_at(text, position):
                position += 1
            if position == stop:
                break
        slot = (slot + np.uint64(1)) & mask
    return slot


@helper
def id_of(table: TokenTable, text: np.ndarray, start: int, stop: int) -> int:
    return table.slots[_slot_of(table, text, start, stop)]  # type: ignore[no-any-return]


@helper
def fill_slots(table: TokenTable, count: int) -> int:
    pool, starts, slots = table
    for token in range(count):
        slots[_slot_of(table, pool, starts[token], starts[token + 1] - 1)] = token
    return count


@helper
def split_text(
    known: TokenTable,
    new: TokenTable,
    split_mode: int,
    text: np.ndarray,
    ids: np.ndarray,
    lines: np.ndarray,
    cursor: Cursor,
) -> int:
    """Split from `cursor` to the end of the text.

    Stop early if the table `new` has no room for another token.
    """
    position, events = cursor.position[0], cursor.events[0]
    known_count = len(known.starts) - 1
    line_has_tokens = events > 0 and ids[events - 1] != BOUNDARY_ID
    while position < len(text):
        start, stop = next_token(text, position, split_mode, line_has_tokens)
        if ends_line(byte_at(text, start)):
            if line_has_tokens:
                ids[events], lines[cursor.lines_kept[0]] = BOUNDARY_ID, cursor.lines_seen[0]
                cursor.lines_kept[0] += 1
                events += 1
            cursor.lines_seen[0] += 1
            line_has_tokens = False
        else:
            token = id_of(known, text, start, stop) if known_count > 1 else ABSENT
            if token == ABSENT:
                token = _new_id(new, cursor.new_tokens, text, start, stop)
                if token == ABSENT:
                    break
                token += known_count
            ids[np.uint64(events)] = token
            events += 1
            line_has_tokens = True
        position = stop
    cursor.position[0], cursor.events[0] = position, events
    return events  # type: ignore[no-any-return]


@helper
def _new_id(table: TokenTable, count: np.ndarray, text: np.ndarray, start: int, stop: int) -> int:
    """A token's id, adding the token if need be; or ABSENT if there is no room for it."""
    pool, starts, slots = table
    slot, token = _slot_of(table, text, start, stop), count[0]
    end = starts[token] + stop - start
    if slots[slot] == ABSENT and token + 1 < len(starts) and end < len(pool):
        for position in range(start, stop):
            pool[starts[token] + position - start] = text[position]
        pool[end], starts[token + 1], slots[slot] = LINE_FEED, end + 1, token
        count[0] += 1
    return slots[slot]  # type: ignore[no-any-return]
