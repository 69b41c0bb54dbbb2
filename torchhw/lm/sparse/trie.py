"""Which (feature, outcome) pairs have a weight, as a tree of contexts.

A *node* is a context. An *entry* is a node with an outcome seen there, and has one weight. With m tokens,
the nodes are numbered in this order:

    the root      one node: the empty context. Its m entries are the bias
    skip nodes    m nodes: "b came two tokens ago", whatever came last. They have no children
    level 0       m *last nodes*: "a came last"
    level 1       the *pairs*: each is the child of a last node, and adds the token before it
    level 2, …    each adds one older token to its parent

So an event passes through the root, one skip node, and one node of each level. The entries of the root and
the skip nodes are *shared*: every other entry belongs to the subtree of a single last token.

Here is the tree of the line "a a" with two tokens of context. The boundary ¶ has id 0, and a has id 1.

    node           0      1     2     3     4      5     6     7
    context        root   ¶ ?   a ?   ¶     a      ¶ ¶   ¶ a   a a
    tokens         0      0     1     0     1      0     0     1
    child_starts   5      5     5     5     6      8     8     8     8
    entry_starts   0      2     3     4     5      7     8     9     10
    outcomes       0 1    1     0     1     0 1    1     1     0

Node 4 has the children 6 and 7, and the entries 5 and 6: after a, the text has both ¶ and a.
"""

from typing import NamedTuple

import numpy as np

from torchhw.lm.features import FeatureMap
from torchhw.lm.sparse.sorted_rows import Index, find
from torchhw.runtime.jit import helper, kernel

ROOT = 0  # never a child, so a search also gives it for "no such node"
FIRST_SKIP_NODE = 1
LAST_LEVEL, PAIR_LEVEL = 0, 1


class Trie(NamedTuple):
    """The four arrays that a model file stores."""

    child_starts: np.ndarray  # node n's children are the nodes child_starts[n]:child_starts[n + 1]
    tokens: np.ndarray  # the token that each node adds, sorted among siblings
    entry_starts: np.ndarray  # node n's entries are entry_starts[n]:entry_starts[n + 1]
    outcomes: np.ndarray  # each entry's outcome, sorted within a node

    @property
    def vocab_size(self) -> int:
        """The root has an entry for each token."""
        return int(self.entry_starts[ROOT + 1])

    @property
    def skip_nodes(self) -> slice:
        return slice(FIRST_SKIP_NODE, FIRST_SKIP_NODE + self.vocab_size)

    @property
    def last_nodes(self) -> slice:
        return slice(self.skip_nodes.stop, self.skip_nodes.stop + self.vocab_size)

    @property
    def shared_entries(self) -> slice:
        return self.entries(slice(ROOT, self.skip_nodes.stop))

    def entries(self, nodes: slice) -> slice:
        return slice(int(self.entry_starts[nodes.start]), int(self.entry_starts[nodes.stop]))

    def children(self, nodes: slice) -> slice:
        return slice(int(self.child_starts[nodes.start]), int(self.child_starts[nodes.stop]))

    def levels(self, last_tokens: slice | None = None) -> list[slice]:
        """The nodes of each level, or only those whose last token is in a range."""
        nodes = self.last_nodes
        if last_tokens is not None:
            nodes = slice(nodes.start + last_tokens.start, nodes.start + last_tokens.stop)
        levels = [nodes]
        while (below := self.children(levels[-1])).start < below.stop:
            levels.append(below)
        return levels

    def subtree_starts(self) -> np.ndarray:
        """`[a]` counts the nodes and entries under the last tokens before a: a measure of their work."""
        firsts = np.arange(self.last_nodes.start, self.last_nodes.stop + 1)
        positions = np.zeros(len(firsts), np.int64)
        for _ in self.levels():
            positions += firsts
            positions += self.entry_starts[firsts]
            firsts = self.child_starts[firsts]
        return np.asarray(positions - positions[0])


# A kernel sees a Trie's arrays and not its methods, so it finds the same parts with these.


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


@kernel
def find_nodes(trie: Trie, history: np.ndarray) -> np.ndarray:
    """`[level, i]` is the node of example i's last `level + 1` tokens, or ROOT if the tree has none."""
    child_starts, tokens, size = trie.child_starts, trie.tokens, vocab_size(trie)
    nodes = np.zeros(history.shape, np.int64)
    for example in range(history.shape[1]):
        nodes[LAST_LEVEL, example] = last_node(size, history[0, example])
    for level in range(PAIR_LEVEL, history.shape[0]):
        for example in range(history.shape[1]):
            parent = nodes[level - 1, example]
            nodes[level, example] = find(child_starts, tokens, parent, history[level, example])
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


def check_trie(trie: Trie, features: FeatureMap) -> None:
    """Raise ValueError unless kernels, which check no bounds, can safely follow a trie from a file."""
    if any(array.dtype != Index or array.ndim != 1 for array in trie):
        raise ValueError("its tree has arrays of the wrong type")
    _check_rows(trie, trie.entry_starts, trie.outcomes, 0, features.vocab_size)
    if trie.vocab_size != features.vocab_size:
        raise ValueError("its tree does not match its features")
    _check_rows(trie, trie.child_starts, trie.tokens, trie.last_nodes.stop, features.vocab_size)

    pairs_follow_last_nodes = trie.children(trie.last_nodes).start == trie.last_nodes.stop
    deepest = trie.last_nodes
    for _ in range(features.context - 1):
        deepest = trie.children(deepest)
    ends_at_deepest = deepest.stop == len(trie.tokens)
    # `levels` comes last: it is sure to end only if the other two hold.
    if not (pairs_follow_last_nodes and ends_at_deepest and len(trie.levels()) == features.context):
        raise ValueError("its tree does not match its features")


def _check_rows(trie: Trie, starts: np.ndarray, values: np.ndarray, first: int, size: int) -> None:
    """Each node must have a sorted row of tokens, and the rows must fill `values[first:]`."""
    rows_fill_values = (
        len(starts) == len(trie.tokens) + 1 and starts[0] == first and starts[-1] == len(values)
    )
    if not rows_fill_values or (starts[1:] < starts[:-1]).any() or values.max() >= size:
        raise ValueError("its tree points outside itself")
    in_order = np.ones(len(values) + 1, bool)
    in_order[1:-1] = values[1:] > values[:-1]
    in_order[starts] = True  # a new row may begin anywhere
    if not in_order[first:].all():
        raise ValueError("its tree is out of order")
