"""What an unknown word pays for its spelling.

The model is a sparse one over the characters of the vocabulary's distinct words. A character that it has
never seen is its own unknown token, and is then spelt by its bytes, each one of 256. In a model of characters
the unknown token is a character already, and pays for its bytes alone.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from torchhw.errors import InputError
from torchhw.lm.reading.token_table import TokenTable, encoded
from torchhw.lm.scoring.tables import Tables
from torchhw.lm.text import Corpus
from torchhw.lm.vocabulary import Vocabulary
from torchhw.runtime.native import MOST_BOUND_BYTES, Native

SPELLING_CONTEXT = 2
TEXT_KERNELS = "torchhw.lm.scoring.text_kernels"
spell_words = Native(TEXT_KERNELS, "spell_words")


class Speller(NamedTuple):
    characters: TokenTable  # the last is the unknown one
    tables: Tables
    by_bytes_alone: bool

    @classmethod
    def of(cls, characters: Vocabulary, tables: Tables, unit: str) -> "Speller":
        return cls(characters._table, tables, unit == "char")

    def log_probabilities(self, words: Sequence[str]) -> np.ndarray:
        scores = np.empty(len(words))
        if words:
            text = encoded("\n".join([*words, ""]))
            if len(text) > MOST_BOUND_BYTES:
                raise InputError("the unknown words have over 2 GB; score the text with evaluate_files")
            spell_words.bind(self, scores)(text, len(text))
        return scores

    def of_events(self, corpus: Corpus) -> tuple[np.ndarray, np.ndarray]:
        """The events whose words are outside the vocabulary, and the log probability of each spelling."""
        size = len(corpus.vocabulary)
        events = np.flatnonzero(corpus.open_ids >= size)
        return events, self.log_probabilities(corpus.new_tokens)[corpus.open_ids[events] - size]
