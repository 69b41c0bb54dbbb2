"""Splitting text into token ids with compiled code. The kernels are in tokenize_kernels.py.

They look tokens up by their bytes in a `TokenTable`. Its `pool` holds the tokens in UTF-8, each followed by a
line feed, and token i begins at `starts[i]`. Its `slots` are a hash table of ids with linear probing, which
is at most half full.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from torchhw.errors import InputError
from torchhw.runtime.native import Native

LINE_FEED, CARRIAGE_RETURN = b"\n\r"
TOKEN_END = 0xFF  # between tokens that are given already split; UTF-8 never has this byte
WORDS, CHARACTERS, GIVEN, EXACT_WORDS = range(4)  # the ways to split text
ABSENT = -1
HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # 2⁶⁴ over the golden ratio
_FIRST_ROOM = 256

_KERNELS = "torchhw.lm.text.tokenize_kernels"
_fill_slots, _split_text = Native(_KERNELS, "fill_slots"), Native(_KERNELS, "split_text")


class TokenTable(NamedTuple):
    pool: np.ndarray
    starts: np.ndarray
    slots: np.ndarray


class Cursor(NamedTuple):
    """How far `split_text` has come. Each is an array of one number, which the kernel updates."""

    position: np.ndarray
    events: np.ndarray
    lines_seen: np.ndarray
    lines_kept: np.ndarray
    new_tokens: np.ndarray


def encoded(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")  # broken JSON can leave a lone surrogate in a string


def decoded(content: bytes) -> str:
    return content.decode("utf-8", "surrogatepass")


def table_of(tokens: Sequence[str]) -> TokenTable:
    """The table of a vocabulary. Its first token, the boundary, is never looked up."""
    pool = np.frombuffer(encoded("\n".join(["", *tokens[1:], ""])), np.uint8)
    starts = np.append(0, np.flatnonzero(pool == LINE_FEED) + 1)
    if len(starts) != len(tokens) + 1:
        raise InputError("no token but the first, the boundary, may hold a line end")
    return _with_slots(pool, starts, len(tokens))


def _with_slots(pool: np.ndarray, starts: np.ndarray, count: int) -> TokenTable:
    table = TokenTable(pool, starts, np.full(2 << len(starts).bit_length(), ABSENT, np.int32))
    _fill_slots(table, count)
    return table


class Splitter:
    """Turns blocks of text into ids. Tokens that `known` lacks are numbered after it, as they appear."""

    def __init__(self, known: TokenTable) -> None:
        self.known = known
        self.new, self.new_count = _with_slots(np.empty(0, np.uint8), np.zeros(_FIRST_ROOM, np.int64), 0), 0

    def split(self, text: bytes, split_mode: int) -> tuple[np.ndarray, np.ndarray]:
        """Split lines that each end in a line feed.

        Return their ids, and the indices of the non-blank lines.
        """
        # Only the pages that are written take memory, so ask for the worst case.
        ids, lines = np.empty(len(text), np.int32), np.empty(len(text), np.int64)
        cursor = Cursor(*np.array([[0], [0], [0], [0], [self.new_count]]))
        while True:
            _split_text(self.known, self.new, split_mode, np.frombuffer(text, np.uint8), ids, lines, cursor)
            self.new_count = int(cursor.new_tokens[0])
            if cursor.position[0] == len(text):
                return ids[: cursor.events[0]].copy(), lines[: cursor.lines_kept[0]].copy()
            self._make_room()

    def _make_room(self) -> None:
        pool, starts, _ = self.new
        if self.new_count + 1 == len(starts):
            self.new = _with_slots(pool, np.pad(starts, (0, 3 * len(starts))), self.new_count)
        else:
            self.new = self.new._replace(pool=np.pad(pool, (0, 3 * len(pool) + 16 * _FIRST_ROOM)))

    def new_tokens(self) -> list[str]:
        pool, starts, _ = self.new
        return decoded(pool[: starts[self.new_count]].tobytes()).split("\n")[:-1]
