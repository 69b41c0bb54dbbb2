"""Merging a mixture of back-off models into a single one, which ARPA can hold."""

from collections.abc import Iterator
from itertools import chain

import numpy as np

from torchhw.lm.arpa.back_off import NGrams, NGramTable, ngram_blocks, tree_of, weights_of
from torchhw.lm.scoring.mixture import Mixture
from torchhw.lm.sparse.search import Links, link
from torchhw.lm.sparse.trie import Trie
from torchhw.lm.sparse.weights import SparseWeights
from torchhw.lm.text.vocabulary import BOUNDARY_ID

_ROUNDING = 1e-7  # of a sum of probabilities


def merged(mixture: Mixture) -> SparseWeights:
    """Return a back-off model that is close to the mixture.

    Each n-gram that any part has gets its mixed probability. Each back-off weight is then set so that its
    context's probabilities add up to 1.
    """
    vocabulary, size = mixture.vocabulary, len(mixture.vocabulary)
    blocks = [np.arange(size, dtype=np.int32)[:, None]]
    for model in (part.model for part in mixture.parts):
        assert model.sparse
        ids, trie = vocabulary.encode(model.vocabulary.tokens), model.sparse.trie
        for _, words in _all_ngrams(trie, link(trie)):
            is_padded = (words[:, 1:-1] == BOUNDARY_ID).any(axis=1)  # ARPA has only one <s>
            blocks.append(ids[words[~is_padded]])
    orders = range(1, mixture.context + 2)
    table = NGramTable.with_room([sum(len(x) for x in blocks if x.shape[1] == order) for order in orders])
    for words in blocks:
        table.add(NGrams(words, *np.zeros((2, len(words)))))  # only the tree is wanted
    trie, _ = tree_of(table, allow_repeats=True)

    links, logs = link(trie), np.empty(len(trie.outcomes))
    for entries, words in chain([(np.arange(size), blocks[0])], _all_ngrams(trie, links)):
        logs[entries] = _mixed_scores(mixture, words)
    probabilities, nodes = np.exp(logs), links.nodes[size:]
    unlisted, unlisted_below = (
        (1 - np.bincount(nodes, each, len(trie.tokens))).clip(min=0) + _ROUNDING
        for each in (probabilities[size:], probabilities[links.parents[size:]])
    )
    return weights_of(trie, links, logs, np.log(unlisted / unlisted_below), mixture.context)


def _mixed_scores(mixture: Mixture, words: np.ndarray) -> np.ndarray:
    """Return the log probability of each row's last word, given only the rest of the row."""
    scores, order = mixture.score_fragments(words), words.shape[1]
    if order > 1 and (opens_line := words[:, 0] == BOUNDARY_ID).any():
        # Before a line's start the whole context is known: it is all boundaries.
        whole, _ = mixture.score_events(words[opens_line].ravel(), (), np.zeros(1, np.int64), 0)
        scores[opens_line] = whole[order - 1 :: order]
    return scores


def _all_ngrams(trie: Trie, links: Links) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    for order, entries in enumerate(map(trie.entries, trie.levels()), 2):
        yield from ngram_blocks(trie, links, np.arange(entries.start, entries.stop), order)
