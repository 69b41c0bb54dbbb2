"""Small sources whose answers are known, and real text that every Python has."""

import torch

from torchhw.lm.counts import Counts
from torchhw.lm.text import Corpus


def xor_source() -> Counts:
    """Two tokens; the next is the XOR of the last two. `concat` can do no better than a coin."""
    bits = torch.arange(2)
    return Counts.from_table(torch.eye(2)[bits[:, None] ^ bits])


def random_source(vocab_size: int = 8, context: int = 2, seed: int = 0) -> Counts:
    """A random f* that depends on the last token, or on the last two."""
    shape = (vocab_size,) * (context + 1)
    logits = 2 * torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    return Counts.from_table(logits.softmax(-1))


def help_topics(unit: str = "char") -> Corpus:
    """Python's built-in help on the language, in lower case."""
    from pydoc_data.topics import topics

    lines = "\n".join(topics.values()).lower().split("\n")
    return Corpus.from_text("\n".join(" ".join(line.split()) for line in lines), unit)
