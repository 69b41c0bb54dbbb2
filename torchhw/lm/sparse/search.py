"""Moving through the tree of contexts in compiled code: down by searching, and up by `Links`.

A kernel can read a `Trie`'s arrays but cannot call its methods, so the first helpers here stand in for those.
"""

from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from torchhw.errors import InputError
from torchhw.lm.sorted_rows import NOT_FOUND, find
from torchhw.lm.sparse.trie import FIRST_SKIP_NODE, LAST_LEVEL, PAIR_LEVEL, ROOT, Trie
from torchhw.lm.text.vocabulary import BOUNDARY_ID
from torchhw.runtime.jit import Whole, helper, kernel
from torchhw.runtime.native import Index
from torchhw.runtime.threads import over_ranges

_NODES_PER_THREAD = 20_000  # fewer do not repay starting a thread


@helper
def vocab_size(trie: Trie) -> int:
    return np.int64(trie.entry_starts[ROOT + 1])  # type: ignore[return-value]


@helper
def skip_node(token: int) -> int:
    return FIRST_SKIP_NODE + token


@helper
def last_node(size: int, token: int) -> int:
    return FIRST_SKIP_NODE + size + token


@helper
def first_pair(size: int) -> int:
    return last_node(size, size)


@helper
def token_before(ids: np.ndarray, event: Whole, lag: int) -> int:
    """The token `lag + 1` places before an event, or the boundary if that is before its line began."""
    if event <= lag:
        return BOUNDARY_ID
    for place in range(event - lag, event):
        if ids[np.uint64(place)] == BOUNDARY_ID:
            return BOUNDARY_ID
    return np.int64(ids[np.uint64(event - lag - 1)])  # type: ignore[return-value]


@helper
def child_of(trie: Trie, node: int, token: int) -> int:
    """The node that adds an older token to this one, or ROOT if the tree has none."""
    return find(trie.child_starts, trie.tokens, node, token) if node + 1 < len(trie.child_starts) else ROOT


@kernel
def find_nodes(trie: Trie, history: np.ndarray) -> np.ndarray:
    """`[level, i]` is the node of example i's last `level + 1` tokens, or ROOT if the tree has none."""
    nodes = np.empty(history.shape, np.int64)
    for example in range(history.shape[1]):
        nodes[LAST_LEVEL, example] = last_node(vocab_size(trie), history[0, example])
    for level in range(PAIR_LEVEL, history.shape[0]):
        for example in range(history.shape[1]):
            nodes[level, example] = child_of(trie, nodes[level - 1, example], history[level, example])
    return nodes


@kernel
def spread_entries(trie: Trie, nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """List the entries of each example's nodes `nodes[:, i]`, leaving out ROOT. Return (cells, entries).

    An entry's cell is its position in a flattened array of logits with the shape (examples, outcomes).
    """
    entry_starts, outcomes, size = trie.entry_starts, trie.outcomes, vocab_size(trie)
    total = np.int64(0)
    for node in nodes.flat:
        if node != ROOT:
            total += np.int64(entry_starts[node + 1]) - np.int64(entry_starts[node])
    cells, entries, filled = np.empty(total, np.int64), np.empty(total, np.int64), np.uint64(0)
    for example in range(nodes.shape[1]):
        for node in nodes[:, example]:
            if node == ROOT:
                continue
            for entry in range(entry_starts[node], entry_starts[node + 1]):
                cells[filled], entries[filled] = example * size + outcomes[entry], entry
                filled += np.uint64(1)
    return cells, entries


class Links(NamedTuple):
    """Pointers from nodes and entries to shorter contexts.

    They follow from the tree, so files do not store them.
    """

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
        over_ranges(partial(work, nodes), nodes.stop - nodes.start, _NODES_PER_THREAD)
    _check_parents(trie, links)
    return links


def _check_parents(trie: Trie, links: Links) -> None:
    """Check that each entry's parent is in the level above, or in the root for "outer"."""
    levels = list(map(trie.entries, trie.levels()))
    is_outer = len(levels) == 2 and levels[LAST_LEVEL].start == levels[LAST_LEVEL].stop
    for above, entries in pairwise(levels):
        if not is_outer and links.parents[entries].min(initial=above.start) < above.start:
            raise InputError("a context of the model has an outcome that its shorter context lacks")


@kernel
def _link(trie: Trie, links: Links, start: int, stop: int) -> None:
    """Link the entries of the nodes `start:stop`, and record those nodes as the parents of their children.

    The level above must have been linked already.
    """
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


@helper
def sort_events(ids: np.ndarray, lag: int, starts: np.ndarray, events: np.ndarray) -> int:
    """A counting sort of the events by their token at `lag`.

    `starts` has two more zeros than there are tokens. Token t gets `events[starts[t]:starts[t + 1]]`.
    """
    for event in range(len(ids)):
        starts[np.uint64(token_before(ids, event, lag) + 2)] += 1
    for token in range(np.uint64(len(starts) - 1)):
        starts[token + np.uint64(1)] += starts[token]
    for event in range(len(ids)):
        slot = np.uint64(token_before(ids, event, lag) + 1)
        events[np.uint64(starts[slot])] = event
        starts[slot] += 1
    return 0
