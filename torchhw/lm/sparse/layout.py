"""Which weights a sparse model has, and which rank holds each.

Contexts divide by their last token. A rank's tree has the shared entries and its own range of last tokens.
In the whole tree each level is sorted by last token too, so the ranks' levels are simply laid end to end.
"""

from itertools import count
from typing import NamedTuple

import numpy as np

from torchhw.lm.blocks import Block
from torchhw.lm.reading.token_table import HASH_MULTIPLIER
from torchhw.lm.sparse.counting import Tally, build_trie
from torchhw.lm.sparse.links import Links, cross_terms, link
from torchhw.lm.sparse.trie import Index, Trie
from torchhw.runtime.ranks import ALONE, Ranks

# Natural text has about 5 cross terms an event.
_MOST_TERMS_PER_EVENT, _TERMS_ALWAYS_ALLOWED = 32, 2**22
_EVENTS_IN_SAMPLE = 8192  # about; their pairs give the estimate of the cross terms


class CountedTrie(NamedTuple):
    """All that the loss needs of the training text."""

    trie: Trie
    links: Links
    tally: Tally


def count_text(
    ids: np.ndarray, size: int, blocks: tuple[Block, ...], prune: int = 0, ranks: Ranks = ALONE
) -> CountedTrie:
    """This rank's tree. If the cross terms would outgrow the text, the skip nodes keep fewer entries."""

    def counted(least_skip: int) -> CountedTrie:
        trie, tally = build_trie(ids, size, blocks, ranks, prune, least_skip)
        return CountedTrie(trie, link(trie), tally)

    text = counted(1)
    if (least_skip := _least_skip_count(text, ranks)) == 1:
        return text
    del text
    return counted(least_skip)


def _least_skip_count(text: CountedTrie, ranks: Ranks) -> int:
    """The lowest power of 2 such that skip entries seen that often have few enough cross terms."""
    trie, links, tally = text
    if not trie.has_skips:
        return 1
    # A pair is in the sample by its two tokens alone, so that the ranks' samples make up one process's.
    pairs, one_in = trie.children(trie.last_nodes), 1 + tally.events // _EVENTS_IN_SAMPLE
    names = links.node_parents[pairs].astype(np.uint64) << np.uint64(32) | trie.tokens[pairs]
    sample = pairs.start + np.flatnonzero((names * HASH_MULTIPLIER >> np.uint64(32)) % np.uint64(one_in) == 0)
    counts = np.concatenate(ranks.gather(tally.entries[cross_terms(trie, links, sample).right]))
    allowed = max(_MOST_TERMS_PER_EVENT * tally.events, _TERMS_ALWAYS_ALLOWED) / one_in
    return next(1 << power for power in count() if np.count_nonzero(counts >= 1 << power) <= allowed)


def whole_model(
    trie: Trie, weights: np.ndarray, totals: np.ndarray, context: int, own: slice, ranks: Ranks
) -> tuple[Trie, np.ndarray, np.ndarray]:
    """The whole tree with its weights and its nodes' totals, from every rank's."""
    if ranks.size == 1:
        return trie, weights, totals
    levels = [slice(trie.last_nodes.start + own.start, trie.last_nodes.start + own.stop)]
    while len(levels) < context:
        levels.append(trie.children(levels[-1]))
    shared_nodes = trie.skip_nodes.stop

    def joined(array: np.ndarray, shared: int, parts: list[slice]) -> np.ndarray:
        return ranks.interleave(array[:shared], [array[part] for part in parts])

    def starts(own_starts: np.ndarray, parts: list[slice]) -> np.ndarray:
        lengths = np.diff(own_starts, prepend=Index(0))  # the first start, and then each row's length
        lengths = joined(lengths, 1 + shared_nodes, [slice(part.start + 1, part.stop + 1) for part in parts])
        return np.cumsum(lengths, dtype=Index, out=lengths)

    shared, entries = trie.shared_entries.stop, [trie.entries(nodes) for nodes in levels]
    whole = Trie(
        child_starts=starts(trie.child_starts, levels[: max(1, context - 1)]),
        tokens=joined(trie.tokens, shared_nodes, levels),
        entry_starts=starts(trie.entry_starts, levels),
        outcomes=joined(trie.outcomes, shared, entries),
    )
    return whole, joined(weights, shared, entries), joined(totals, shared_nodes, levels)
