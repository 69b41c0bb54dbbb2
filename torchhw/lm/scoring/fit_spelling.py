"""The spelling model's weights, in closed form.

They make each context's probabilities those of absolute discounting. Where a context has N events of k kinds,
an outcome with the count n and the probability p in the next shorter context gets

    (n - D) / N + (D k / N) p

That is p exp(θ) over a common normaliser, if θ = log(1 + (n - D) / (D k p)).
"""

import numpy as np

from torchhw.lm.blocks import blocks_of
from torchhw.lm.scoring.spelling import SPELLING_CONTEXT
from torchhw.lm.scoring.tables import Tables
from torchhw.lm.sparse.layout import count_text
from torchhw.lm.sparse.softmax import Softmax
from torchhw.lm.text import Corpus
from torchhw.lm.vocabulary import UNKNOWN, Vocabulary

_DISCOUNT = 0.75  # D
_MOST_WORDS = 100_000  # more add little; those taken are spread over the vocabulary


def fit_spelling(vocabulary: Vocabulary) -> tuple[Vocabulary, Tables]:
    """The characters of a vocabulary's words, and their model."""
    words = vocabulary.tokens[1 :: 1 + len(vocabulary) // _MOST_WORDS] if vocabulary.unit == "word" else ()
    corpus = Corpus.from_text("\n".join([UNKNOWN, *words]), "char").with_unknown()
    size = len(corpus.vocabulary)
    trie, links, tally = count_text(corpus.ids, size, blocks_of("ngram", SPELLING_CONTEXT))

    probabilities, weights = tally.entries.astype(np.float64), np.empty(len(trie.outcomes), np.float32)
    probabilities[size - 1] = 1 + np.count_nonzero(probabilities[:size] == 1)  # Good and Turing's estimate
    probabilities[:size] /= probabilities[:size].sum()
    weights[:size] = np.log(probabilities[:size])
    for entries in map(trie.entries, trie.levels()):
        nodes = links.nodes[entries]
        own = tally.entries[entries] - _DISCOUNT
        inherited = _DISCOUNT * tally.kinds[nodes] * probabilities[links.parents[entries]]
        probabilities[entries] = (own + inherited) / tally.nodes[nodes]
        weights[entries] = np.log1p(own / inherited)
    return corpus.vocabulary, Tables.of(trie, weights, Softmax(trie, links).totals(weights), SPELLING_CONTEXT)
