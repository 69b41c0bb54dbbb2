"""Lines that a text repeats. They mislead the penalties and the unknown word, which rest on rare events."""

from typing import NamedTuple

import numpy as np

from torchhw.lm.reading.token_table import HASH_MULTIPLIER
from torchhw.lm.text import Corpus, line_ends, some_lines
from torchhw.runtime.jit import kernel

_FEWEST_DISTINCT_LINES = 100  # fewer may be all that the source ever says


class Repeats(NamedTuple):
    corpus: Corpus  # one copy, of a text that was given several times over
    distinct_counts: np.ndarray  # each token's count in the distinct lines


def find_repeats(corpus: Corpus) -> Repeats:
    """A text is k copies if most of its distinct lines occur exactly k times, as chance never has it."""
    ends = line_ends(corpus)
    _, kinds, times = np.unique(_line_hashes(corpus.ids, ends), return_inverse=True, return_counts=True)
    earlier_copies = np.empty(len(kinds), np.int64)
    earlier_copies[np.argsort(kinds, kind="stable")] = np.arange(len(kinds)) - np.repeat(
        times.cumsum() - times, times
    )
    is_first = np.repeat(earlier_copies == 0, np.diff(ends, prepend=0))
    distinct_counts = np.bincount(corpus.ids[is_first], minlength=len(corpus.vocabulary))

    copies = int(np.bincount(times).argmax())
    if copies > 1 and len(times) >= _FEWEST_DISTINCT_LINES and np.mean(times == copies) > 0.5:
        corpus = some_lines(corpus, earlier_copies * copies < times[kinds])
    return Repeats(corpus, distinct_counts)


@kernel
def _line_hashes(ids: np.ndarray, ends: np.ndarray) -> np.ndarray:
    hashes, start = np.empty(len(ends), np.uint64), 0
    for line in range(len(ends)):
        code = HASH_MULTIPLIER
        for event in range(start, ends[line]):
            code = (code ^ (code >> np.uint64(32)) ^ np.uint64(ids[event])) * HASH_MULTIPLIER
        hashes[line], start = code, ends[line]
    return hashes
