"""What may be done to text before it is split. Each step keeps every line's number."""

import re
import unicodedata

import numpy as np

from torchhw.lm.reading.token_table import decoded

# The first group stays whole: the unknown word, and marks inside words such as "don't", "well-known", "3.14".
_MARKS = re.compile(r"(<unk>|(?<=\w)['’-](?=\w)|(?<=\d)[.,](?=\d))|[^\w\s]")
_PARAGRAPH = re.compile(r"^[^\S\n]*\S.*(?:\n[^\S\n]*\S.*)+", re.MULTILINE)
# Only these accents combine with ASCII. The last is the byte-order mark.
_JOINS_ASCII_OR_IS_DROPPED = re.compile("[\u0300-\u036f\ufeff]")


def is_composed(text: bytes) -> bool:
    """Whether UTF-8 is surely in NFC, with no byte-order mark. Only its bytes beyond ASCII are read."""
    if text.isascii():
        return True
    content = np.frombuffer(text, np.uint8)
    others = decoded(content[content > 0x7F].tobytes())
    return not _JOINS_ASCII_OR_IS_DROPPED.search(others) and unicodedata.is_normalized("NFC", others)


def with_punctuation_apart(text: str) -> str:
    return _MARKS.sub(_set_apart, text)


def _set_apart(mark: re.Match[str]) -> str:
    # To a regular expression, the vowel signs of many scripts are not letters either.
    is_punctuation_or_symbol = not mark[1] and unicodedata.category(mark[0])[0] in "PS"
    return f" {mark[0]} " if is_punctuation_or_symbol else mark[0]


def with_paragraphs_joined(text: str) -> str:
    """Each run of non-blank lines moves onto its first line."""
    return _PARAGRAPH.sub(_joined, text)


def _joined(paragraph: re.Match[str]) -> str:
    lines = paragraph[0].split("\n")
    return " ".join(map(str.strip, lines)) + "\n" * (len(lines) - 1)
