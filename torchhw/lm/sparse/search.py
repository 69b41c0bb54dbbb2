"""Finding one's way in the tree from a kernel, which sees a `Trie`'s arrays and not its methods."""

import numpy as np

from torchhw.lm.sparse.sorted_rows import find
from torchhw.lm.sparse.trie import FIRST_SKIP_NODE, LAST_LEVEL, PAIR_LEVEL, ROOT, Trie
from torchhw.lm.vocabulary import BOUNDARY_ID
from torchhw.runtime.jit import Whole, helper, kernel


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
    """The entries of each example's nodes `nodes[:, i]`, ROOT left out, as (cells, entries).

    An entry's cell is its place in a flat table of (example, outcome).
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
