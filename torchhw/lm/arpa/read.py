r"""Reading an ARPA file as a sparse model, whose scores are those that KenLM gives.

    \data\
    ngram 1=3              how many n-grams there are of each order
    ngram 2=1

    \1-grams:
    -0.5  a     -0.3       log₁₀ of the probability, the words, and log₁₀ of the back-off weight if it has one
    ...
    \2-grams:
    ...
    \end\

The file is read once. Its blocks are parsed on threads, and back_off.py then builds the tree.
"""

import math
import re
import reprlib
from collections import defaultdict, deque
from collections.abc import Iterator
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np

from torchhw.errors import InputError
from torchhw.lm.arpa import END, START
from torchhw.lm.arpa.back_off import NGrams, NGramTable, RepeatedNGramError, sparse_of
from torchhw.lm.features import MAX_CONTEXT
from torchhw.lm.scoring.trained import Trained
from torchhw.lm.text.tokenize import ABSENT, LINE_FEED, TokenTable, decoded, table_of
from torchhw.lm.text.tokenize_kernels import byte_at, id_of
from torchhw.lm.text.vocabulary import BOUNDARY, BOUNDARY_ID, UNKNOWN, Vocabulary
from torchhw.runtime.jit import helper, kernel
from torchhw.runtime.native import MAX_INDEX
from torchhw.runtime.threads import in_order_on_threads
from torchhw.storage.files import PathLike
from torchhw.storage.reading import TextBlocks, open_bytes

_COUNT = re.compile(rb"ngram\s+(\d{1,3})\s*=\s*(\d{1,18})")
_SECOND_FIELD = re.compile(rb"^[ \t]*[^ \t\n]+[ \t]+([^ \t\n]+)", re.MULTILINE)
_NO_UNKNOWN = -100  # the log probability that KenLM gives <unk> if a file lacks it
_ROUNDING = 1e-4  # IRSTLM can round a probability to slightly over 1
_START_ID = -2

_NO_FAULT, _BAD_PROBABILITY, _TOO_FEW, _NEW_WORD, _BAD_REST = range(5)
_FAULTS = {
    _BAD_PROBABILITY: "it does not begin with a log probability, which is a number that is at most 0",
    _TOO_FEW: "it has too few words for a {order}-gram",
    _NEW_WORD: "it has a word that is not among the 1-grams, or too few words for a {order}-gram",
    _BAD_REST: "only a finite back-off weight may follow the words of a {order}-gram",
}


class _Piece(NamedTuple):
    """Whole lines of one section."""

    heading: tuple[int, bytes]  # the line and the text of the section's heading
    first_line: int
    text: bytes


class _Parsed(NamedTuple):
    """The n-grams of some lines."""

    ngrams: NGrams
    lines: np.ndarray
    listed: int  # how many the lines had, including those that were left out


class _DamageError(Exception):
    """Its arguments are a line and what is wrong there."""


def read_arpa(path: PathLike) -> tuple[Trained, bool, float]:
    """Return the model, whether its <unk> is in no n-gram but its own, and the log probability of <s>."""
    try:
        with open_bytes(Path(path).absolute()) as file:
            text = TextBlocks(file, str(path), keep_nuls=True, remedy="convert it to UTF-8")
            words, table, lines = _read_sections(text)
        try:
            sparse = sparse_of(table)
        except RepeatedNGramError as error:
            order, row = error.args
            line = np.concatenate(lines[order])[row]
            raise _DamageError(line, f"this {order}-gram is listed twice") from None
    except _DamageError as error:
        raise InputError("{}, line {}: {}".format(path, *error.args)) from None
    added_unknown = words.vocabulary.unknown not in sparse.trie.outcomes[len(words.vocabulary) :]
    return Trained(words.vocabulary, sparse, "ngram", from_arpa=True), added_unknown, words.start_score


def _pieces(text: TextBlocks) -> Iterator[_Piece]:
    """Cut the text at its headings, which begin with a backslash. The last piece marks the file's end."""
    line, heading = 1, (0, b"")
    for block in text:
        start = 0
        while start < len(block):
            stop = _next_heading(block, start)
            if block.startswith(b"\\", start):
                body = block.index(b"\n", start) + 1
                heading, line, start = (line, block[start:body].strip()), line + 1, body
            yield _Piece(heading, line, block[start:stop])
            line = line + block.count(b"\n", start, stop) if stop < len(block) else text.lines_read + 1
            start = stop
    yield _Piece((line, b""), line, b"")


def _next_heading(block: bytes, position: int) -> int:
    """Find the next line that begins with a backslash, or the end. A search for one byte is the quickest."""
    while (position := block.find(b"\\", position + 1)) > 0:
        if block[position - 1] == LINE_FEED:
            return position
    return len(block)


def _read_sections(text: TextBlocks) -> tuple["_Words", NGramTable, dict[int, list[np.ndarray]]]:
    """Return the file's words and n-grams, and by order the lines on which those stand."""
    sections = groupby(_pieces(text), key=lambda piece: piece.heading)
    counts = _counts_in(_data_section(sections))
    (line, heading), pieces = next(sections)
    blocks, lines = deque[NGrams](), defaultdict(list)
    for order, count in enumerate(counts, 1):
        if not count and order > 1 and heading != b"\\%d-grams:" % order:
            continue
        _require_heading(heading, f"\\{order}-grams:", line)
        if order == 1:
            words = _Words(list(pieces), line, count)
            blocks.append(words.unigrams)
        else:
            listed = 0
            for block in in_order_on_threads(partial(words.ngrams_in, order=order), pieces):
                blocks.append(block.ngrams)
                lines[order].append(block.lines)
                listed += block.listed
            _require_count(listed, count, order, line)
        (line, heading), pieces = next(sections)
    _require_heading(heading, "\\end\\", line)
    if any(piece.text.strip() for piece in pieces) or next(sections)[0][1]:
        raise _DamageError(line, "there is more text after this \\end\\")
    table = NGramTable.with_room([len(words.vocabulary), *counts[1:]])  # now that the counts have proved true
    while blocks:
        table.add(blocks.popleft())
    if len(counts) == 1:  # no context is longer than the empty one
        table.log_back_offs.fill(0)
    return words, table, lines


def _require_heading(heading: bytes, expected: str, line: int) -> None:
    if heading != expected.encode():
        found = f"this is {reprlib.repr(decoded(heading))}" if heading else "the file is cut off"
        raise _DamageError(line, f"{found}, where {expected} should come")


def _data_section(sections: Iterator[tuple[tuple[int, bytes], Iterator[_Piece]]]) -> list[_Piece]:
    """Pass over any remarks at the top of the file, and return the section that has the counts."""
    for (_, heading), pieces in sections:
        if heading == b"\\data\\":
            return list(pieces)
        if any(piece.text.lstrip().startswith((b"iARPA", b"qARPA")) for piece in pieces):
            raise _DamageError(1, "this is a format of IRSTLM's own; convert it with compile-lm --text=yes")
    raise _DamageError(1, "this is not an ARPA file, since it has no line \\data\\")


def _counts_in(pieces: list[_Piece]) -> list[int]:
    counts: list[int] = []
    for line, text in enumerate(b"".join(piece.text for piece in pieces).split(b"\n"), pieces[0].first_line):
        if not text.strip():
            continue
        if not (match := _COUNT.fullmatch(text.strip())) or int(match[1]) != len(counts) + 1:
            raise _DamageError(line, f"'ngram {len(counts) + 1}=COUNT' should come here")
        if len(counts) > MAX_CONTEXT:
            raise _DamageError(line, f"the limit of a model's order is {MAX_CONTEXT + 1}")
        counts.append(int(match[2]))
        if sum(order * count for order, count in enumerate(counts, 1)) > MAX_INDEX:
            raise _DamageError(line, f"the n-grams may have at most {MAX_INDEX:,} words in all")
    if not counts:
        raise _DamageError(pieces[0].first_line, "'ngram 1=COUNT' should come here")
    return counts


def _require_count(listed: int, count: int, order: int, line: int) -> None:
    if listed != count:
        raise _DamageError(
            line,
            f"the header promises {count:,} {order}-grams, and this section has {listed:,}; "
            "the file is cut off or damaged",
        )


class _Words:
    """The words of the 1-grams, which every later n-gram must use."""

    def __init__(self, pieces: list[_Piece], heading_line: int, count: int) -> None:
        piece = pieces[0]._replace(text=b"".join(each.text for each in pieces))
        words = list(map(decoded, _SECOND_FIELD.findall(piece.text)))
        self.table = table_of([BOUNDARY, *words])  # so a word's number in the file is its row plus 1
        (numbers, probabilities, back_offs), lines, listed = _parse(piece, 1, self.table)
        _require_count(listed, count, 1, heading_line)
        if len(repeats := np.flatnonzero(numbers[:, 0] != np.arange(1, len(words) + 1))):
            raise _DamageError(lines[numbers[repeats[0], 0] - 1], "this 1-gram is listed twice")
        for mark in (START, END):
            if mark not in words:
                raise _DamageError(heading_line, f"the 1-grams lack {mark}, which a model of lines needs")

        start, end = words.index(START), words.index(END)
        if UNKNOWN not in words and "<UNK>" in words:  # KenLM takes either
            words[words.index("<UNK>")] = UNKNOWN
        if UNKNOWN not in words:
            words.append(UNKNOWN)
            probabilities = np.append(probabilities, np.float32(_NO_UNKNOWN * math.log(10)))
            back_offs = np.append(back_offs, np.float32(0))
        likeliest_first = np.argsort(-probabilities, kind="stable")
        rows = np.append(end, likeliest_first[~np.isin(likeliest_first, (start, end))])
        back_offs[end] = back_offs[start]  # the boundary is both
        self.vocabulary = Vocabulary((BOUNDARY, *(words[row] for row in rows[1:].tolist())), exact=True)
        self.ids, self.start_score = np.full(len(words) + 1, _START_ID, np.int32), float(probabilities[start])
        self.ids[rows + 1] = every_id = np.arange(len(rows), dtype=np.int32)
        self.unigrams = NGrams(every_id[:, None], probabilities[rows], back_offs[rows])

    def ngrams_in(self, piece: _Piece, order: int) -> _Parsed:
        """Parse n-grams, and leave out those that reach beyond a line, such as IRSTLM's "<s> <s>"."""
        ngrams, lines, listed = _parse(piece, order, self.table)
        count = _within_lines(ngrams, lines, self.ids)
        return _Parsed(NGrams(*(each[:count] for each in ngrams)), lines[:count], listed)


def _parse(piece: _Piece, order: int, table: TokenTable) -> _Parsed:
    text = np.frombuffer(piece.text, np.uint8)
    room = 1 + np.count_nonzero(text == LINE_FEED)
    ngrams = NGrams(np.empty((room, order), np.int32), *np.empty((2, room), np.float32))
    lines = np.empty(room, np.uint32)
    count, fault = _parse_lines(text, table, piece.first_line, ngrams, lines)
    if fault:
        raise _DamageError(lines[count], _FAULTS[fault].format(order=order))
    return _Parsed(NGrams(*(each[:count] for each in ngrams)), lines[:count], count)


@kernel
def _parse_lines(
    text: np.ndarray, table: TokenTable, line: int, ngrams: NGrams, lines: np.ndarray
) -> tuple[int, int]:
    """Fill a row for each line that is not blank, up to any fault. Return their count, and the fault."""
    row, position = 0, 0
    while position < len(text):
        lines[row] = line
        start, position = _next_field(text, position)
        if start < position:
            probability = _number(text, start, position)
            if not probability <= _ROUNDING:
                return row, _BAD_PROBABILITY
            for column in range(ngrams.words.shape[1]):
                start, position = _next_field(text, position)
                word = ngrams.words[row, column] = id_of(table, text, start, position)
                if word == ABSENT or start == position:
                    return row, _TOO_FEW if start == position else _NEW_WORD
            start, position = _next_field(text, position)
            back_off = _number(text, start, position) if start < position else 0.0
            start, position = _next_field(text, position)
            if start < position or not back_off < np.inf:
                return row, _BAD_REST
            # The weights are differences of logarithms, so none may be infinite.
            ngrams.log_probabilities[row] = max(min(probability, 0.0), _NO_UNKNOWN) * math.log(10)
            ngrams.log_back_offs[row] = min(max(back_off, _NO_UNKNOWN), -_NO_UNKNOWN) * math.log(10)
            row += 1
        position, line = position + 1, line + 1
    return row, _NO_FAULT


_SPACE, _TAB, _PLUS, _MINUS, _POINT, _ZERO, _LETTER_E = b" \t+-.0e"
_MINUS_INF = tuple(b"-inf")
_LOWER_CASE = 0x20
_TENTHS = 10.0 ** -np.arange(64)


@helper
def _next_field(text: np.ndarray, position: int) -> tuple[int, int]:
    """Return where the next field starts and stops. At the end of a line, both are its line feed."""
    while byte_at(text, position) == _SPACE or byte_at(text, position) == _TAB:
        position += 1
    start, byte = position, byte_at(text, position)
    while byte > _SPACE or (byte != _SPACE and byte != _TAB and byte != LINE_FEED):
        position += 1
        byte = byte_at(text, position)
    return start, position


@helper
def _number(text: np.ndarray, start: int, stop: int) -> float:
    """Read a decimal number or "-inf", or return NaN. numba has no function for this."""
    sign, position = _sign(text, start)
    if stop - start == 4 and _spells_minus_inf(text, start):
        return -np.inf
    digits, point = _digits(text, position, 0.0)
    count, end = point - position, point
    if byte_at(text, point) == _POINT:
        digits, end = _digits(text, point + 1, digits)
        count += end - point - 1
    decimals = count - (point - position)
    number = digits * _TENTHS[min(decimals, len(_TENTHS) - 1)]
    if byte_at(text, end) | _LOWER_CASE == _LETTER_E:
        exponent_sign, position = _sign(text, end + 1)
        exponent, end = _digits(text, position, 0.0)
        number = number * 10.0 ** (exponent_sign * exponent) if end > position else np.nan
    return sign * number if count and end == stop and decimals < len(_TENTHS) else np.nan


@helper
def _spells_minus_inf(text: np.ndarray, start: int) -> bool:
    matches = 0
    for place in range(len(_MINUS_INF)):
        matches += byte_at(text, start + place) | _LOWER_CASE == _MINUS_INF[place]
    return matches == len(_MINUS_INF)


@helper
def _sign(text: np.ndarray, position: int) -> tuple[float, int]:
    byte = byte_at(text, position)
    return -1.0 if byte == _MINUS else 1.0, position + ((byte == _MINUS) | (byte == _PLUS))


@helper
def _digits(text: np.ndarray, position: int, number: float) -> tuple[float, int]:
    """Append a run of digits to a number. Return it, and where the run stops."""
    while 0 <= byte_at(text, position) - _ZERO <= 9:
        number, position = 10 * number + (byte_at(text, position) - _ZERO), position + 1
    return number, position


@kernel
def _within_lines(ngrams: NGrams, lines: np.ndarray, ids: np.ndarray) -> int:
    """Turn the words into ids. Move the n-grams that lie within a line to the front, and count them."""
    (rows, order), kept = ngrams.words.shape, 0
    for row in range(rows):
        fits, word = True, 0
        for column in range(order):
            word = ids[np.uint32(ngrams.words[row, column])]
            fits &= (word != _START_ID or column == 0) & (word != BOUNDARY_ID or column == order - 1)
            ngrams.words[kept, column] = BOUNDARY_ID if word == _START_ID else word
        ngrams.log_probabilities[kept], lines[kept] = ngrams.log_probabilities[row], lines[row]
        ends_line = word == BOUNDARY_ID  # nothing follows </s>, so it is never a context
        ngrams.log_back_offs[kept] = 0 if ends_line else ngrams.log_back_offs[row]
        kept += fits
    return kept
