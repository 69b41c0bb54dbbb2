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
    child_starts   5      5     5     5     6      8
    entry_starts   0      2     3     4     5      7     8     9     10
    outcomes       0 1    1     0     1     0 1    1     1     0

Node 4 has the children 6 and 7, and the entries 5 and 6: after a, the text has both ¶ and a.
`child_starts` ends after the last node that has children.
"""

from bisect import bisect_left
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from torchhw.runtime.native import Index

ROOT = 0  # the root is never a child, so a search also returns it to mean "no such node"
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
        return slice(*self.child_starts.take([nodes.start, nodes.stop], mode="clip").tolist())

    def levels(self) -> list[slice]:
        """The nodes of each level."""
        levels = [self.last_nodes]
        while (below := self.children(levels[-1])).start < below.stop:
            levels.append(below)
        return levels

    def path(self, context: list[int]) -> Iterator[int]:
        """The nodes of ever more of a context's last tokens, as far as the tree and the line's start go."""
        node = ROOT
        for token in reversed(context):
            node = (
                _find(self.child_starts, self.tokens, node, token) if node else self.last_nodes.start + token
            )
            if node:
                yield node
            if not node or not token:
                return

    def has_entry(self, node: int, outcome: int) -> bool:
        return bool(_find(self.entry_starts, self.outcomes, node, outcome))

    @property
    def has_skips(self) -> bool:
        """Whether the skip nodes have weights, so that pairs have cross terms."""
        return bool(self.shared_entries.stop > self.vocab_size)


def _find(starts: np.ndarray, values: np.ndarray, row: int, value: int) -> int:
    """The position of a value in a row, or 0."""
    start, stop = starts.data[row : row + 2] if row + 1 < len(starts) else (0, 0)
    place = bisect_left(values.data, value, start, stop)
    return place if place < stop and values.data[place] == value else 0


def token_type(vocab_size: int) -> type[np.unsignedinteger]:
    """The type of a tree's `tokens` and `outcomes`: two bytes are enough for most vocabularies."""
    return np.uint16 if vocab_size <= 2**16 else np.uint32


def row_starts(first: int, lengths: list[np.ndarray]) -> np.ndarray:
    """Where rows of these lengths start, and where the last one ends."""
    starts = np.concatenate([np.array([first], Index), *lengths])
    return np.cumsum(starts, dtype=Index, out=starts)


def check_trie(trie: Trie, vocab_size: int, context: int) -> None:
    """Raise ValueError if a trie from a file is not safe for the kernels, which do not check bounds."""
    kinds = (Index, token_type(vocab_size)) * 2
    if any(array.dtype != kind or array.ndim != 1 for array, kind in zip(trie, kinds)):
        raise ValueError("its tree has arrays of the wrong type")
    _check_rows(trie.entry_starts, trie.outcomes, 0, vocab_size)
    rows_match_nodes = len(trie.child_starts) <= len(trie.entry_starts) == len(trie.tokens) + 1
    if (
        trie.vocab_size != vocab_size
        or not rows_match_nodes
        or len(trie.child_starts) <= trie.last_nodes.stop
    ):
        raise ValueError("its tree does not match its features")
    _check_rows(trie.child_starts, trie.tokens, trie.last_nodes.stop, vocab_size)

    pairs_follow_last_nodes = trie.children(trie.last_nodes).start == trie.last_nodes.stop
    deepest = trie.last_nodes
    for _ in range(context - 1):
        deepest = trie.children(deepest)
    if not pairs_follow_last_nodes or deepest.stop != len(trie.tokens):
        raise ValueError("its tree does not match its features")


def _check_rows(starts: np.ndarray, values: np.ndarray, first: int, size: int) -> None:
    """Each node must have a sorted row of tokens, and the rows must fill `values[first:]`."""
    rows_fill_values = starts[0] == first and starts[-1] == len(values)
    if not rows_fill_values or (starts[1:] < starts[:-1]).any() or values.max() >= size:
        raise ValueError("its tree points outside itself")
    in_order = np.ones(len(values) + 1, bool)
    np.greater(values[1:], values[:-1], out=in_order[1:-1])
    in_order[starts] = True  # a new row may begin anywhere
    if not in_order[first:].all():
        raise ValueError("its tree is out of order")
