"""The ways back up the tree of contexts. They follow from the tree, so a model file does not store them."""

from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from torchhw.errors import InputError
from torchhw.lm.sparse.search import first_pair, skip_node, vocab_size
from torchhw.lm.sparse.sorted_rows import NOT_FOUND, Overlap, find, overlap
from torchhw.lm.sparse.trie import FIRST_SKIP_NODE, LAST_LEVEL, ROOT, Index, Trie
from torchhw.runtime.jit import kernel
from torchhw.runtime.threads import over_ranges

NODES_PER_THREAD = 20_000  # fewer do not repay starting a thread


class Links(NamedTuple):
    node_parents: np.ndarray
    nodes: np.ndarray  # each entry's node
    parents: np.ndarray  # the entry with the same outcome in the next shorter context that has entries
    skips: np.ndarray  # for a pair's entry, the same outcome's entry at the pair's skip node; else NOT_FOUND


def link(trie: Trie) -> Links:
    pair_entries = trie.entries(trie.children(trie.last_nodes))
    links = Links(
        node_parents=np.zeros(len(trie.tokens), Index),
        nodes=np.zeros(len(trie.outcomes), Index),
        parents=np.zeros(len(trie.outcomes), Index),
        skips=np.zeros(pair_entries.stop, Index),
    )

    def work(nodes: slice, low: int, high: int) -> None:
        _link(trie, links, nodes.start + low, nodes.start + high)

    for nodes in [trie.skip_nodes, *trie.levels()]:
        over_ranges(partial(work, nodes), nodes.stop - nodes.start, NODES_PER_THREAD)
    _check_parents(trie, links)
    return links


def _check_parents(trie: Trie, links: Links) -> None:
    """Kernels take an entry's parent to be in the level above or, under "outer", in the root."""
    levels = list(map(trie.entries, trie.levels()))
    is_outer = len(levels) == 2 and levels[LAST_LEVEL].start == levels[LAST_LEVEL].stop
    for above, entries in pairwise(levels):
        if not is_outer and links.parents[entries].min(initial=above.start) < above.start:
            raise InputError("a context of the model has an outcome that its shorter context lacks")


@kernel
def _link(trie: Trie, links: Links, start: int, stop: int) -> None:
    """Link nodes `start:stop`, whose own parents are known, and name them as their children's parents."""
    child_starts, tokens, entry_starts, outcomes = trie
    node_parents, nodes, parents, skips = links
    pairs_start = first_pair(vocab_size(trie))
    for node in range(start, stop):
        if node + 1 < len(child_starts):
            for child in range(child_starts[node], child_starts[node + 1]):
                node_parents[child] = node
        parent = np.int64(node_parents[node])
        is_pair = ROOT < parent < pairs_start
        for entry in range(entry_starts[node], entry_starts[node + 1]):
            outcome = outcomes[entry]
            above = NOT_FOUND if parent == ROOT else find(entry_starts, outcomes, parent, outcome)
            nodes[entry] = node
            parents[entry] = outcome if above == NOT_FOUND else above  # the root's entry for w is w
            if is_pair:
                skips[entry] = find(entry_starts, outcomes, skip_node(tokens[node]), outcome)


def cross_terms(trie: Trie, links: Links, pairs: slice | np.ndarray) -> Overlap:
    """For each of these pairs, the outcomes that both its last node (left) and its skip node (right) have."""
    last_nodes, skip_nodes = links.node_parents[pairs], FIRST_SKIP_NODE + trie.tokens[pairs].astype(Index)
    return overlap(trie.entry_starts, trie.outcomes, last_nodes, skip_nodes, trie.vocab_size)
