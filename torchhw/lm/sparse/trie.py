"""Which (feature, outcome) pairs have a weight, as a tree of contexts.

A *node* is a context. Node 0 is the empty one. With m tokens, node `1 + b` is "b came two tokens ago" and
node `1 + m + a` is "a came last". The children of the latter, and theirs, each add one older token; they
follow level by level. An *entry* is a node and an outcome seen there, and has one weight. The first m are
the empty context's: the bias. The entries before the first level's are *shared* by the whole tree.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from torchhw.errors import InputError
from torchhw.lm.counts import distinct_pairs
from torchhw.lm.features import FeatureMap
from torchhw.lm.sparse.sorted_rows import MAX_INDEX, Index, find
from torchhw.lm.text import Corpus
from torchhw.runtime.jit import kernel
from torchhw.runtime.threads import over_ranges


class Trie(NamedTuple):
    child_starts: np.ndarray  # node n's children are the nodes child_starts[n]:child_starts[n + 1]
    tokens: np.ndarray  # the token that each node adds, sorted among siblings
    entry_starts: np.ndarray  # node n's entries are entry_starts[n]:entry_starts[n + 1]
    outcomes: np.ndarray  # each entry's outcome, sorted within a node

    @property
    def vocab_size(self) -> int:
        return int(self.entry_starts[1])

    def levels(self, first_token: int = 0, last_token: int | None = None) -> np.ndarray:
        """Each level's (start, stop) among the nodes whose last token is in `first_token:last_token`."""
        size = self.vocab_size
        levels = [(1 + size + first_token, 1 + size + (size if last_token is None else last_token))]
        while (below := tuple(self.child_starts[list(levels[-1])].tolist()))[0] < below[1]:
            levels.append(below)
        return np.array(levels, Index)


class Tally(NamedTuple):
    """How often a text has each entry and each node."""

    entries: np.ndarray
    nodes: np.ndarray


class Links(NamedTuple):
    node_parents: np.ndarray
    nodes: np.ndarray  # each entry's node
    parents: np.ndarray  # the entry with the same outcome in the next shorter context that has entries
    skips: np.ndarray  # for a second-level entry, that outcome's entry for the older token alone; else 0


def build_trie(corpus: Corpus, features: FeatureMap) -> tuple[Trie, Tally]:
    size = features.vocab_size
    ids, history = torch.from_numpy(corpus.ids), torch.from_numpy(corpus.history(max(2, features.context)))
    everything = np.arange(size, dtype=Index)
    tokens, children = [np.zeros(1, Index), everything, everything], [np.zeros(1 + size, Index)]
    node_counts = [np.array([len(corpus)], Index), *(_count(history[lag], size) for lag in (1, 0))]
    rows, outcomes, entry_counts = [np.array([size], Index)], [everything], [_count(ids, size)]

    def add_entries(nodes: torch.Tensor, node_count: int, block: tuple[int, ...]) -> None:
        used = len(ids) if block in features.blocks else 0
        owners, seen, times, _ = distinct_pairs(nodes[:used], ids[:used], size, inverse=False)
        rows.append(_count(owners, node_count))
        outcomes.append(seen.numpy().astype(Index))
        entry_counts.append(times.numpy().astype(Index))

    add_entries(history[1], size, (1,))
    add_entries(history[0], size, (0,))
    nodes = history[0]
    for length in range(2, features.context + 1):
        parents, added, times, nodes = distinct_pairs(nodes, history[length - 1], size)
        children.append(_count(parents, len(tokens[-1])))
        tokens.append(added.numpy().astype(Index))
        node_counts.append(times.numpy().astype(Index))
        add_entries(nodes, len(added), tuple(range(length)))
    children.append(np.zeros(len(tokens[-1]), Index))
    if (weights := sum(map(len, outcomes))) > MAX_INDEX:
        raise InputError(f"the model would have {weights:,} weights; the limit is {MAX_INDEX:,}")

    def running(first: int, lengths: list[np.ndarray]) -> np.ndarray:
        return np.concatenate([np.array([first], Index), *lengths]).cumsum(dtype=Index)

    trie = Trie(
        running(1 + 2 * size, children), np.concatenate(tokens), running(0, rows), np.concatenate(outcomes)
    )
    return trie, Tally(np.concatenate(entry_counts), np.concatenate(node_counts))


def _count(items: torch.Tensor, size: int) -> np.ndarray:
    return items.bincount(minlength=size).numpy().astype(Index)


def check_trie(trie: Trie, features: FeatureMap) -> None:
    """Raise ValueError unless kernels, which check no bounds, can safely follow a trie from a file."""
    size, nodes = features.vocab_size, len(trie.tokens)
    if any(array.dtype != Index or array.ndim != 1 for array in trie):
        raise ValueError("its tree has arrays of the wrong type")
    for starts, values, first in (
        (trie.child_starts, trie.tokens, 1 + 2 * size),
        (trie.entry_starts, trie.outcomes, 0),
    ):
        spans = len(starts) == nodes + 1 and starts[0] == first and starts[-1] == len(values)
        if not spans or (starts[1:] < starts[:-1]).any() or values.max() >= size:
            raise ValueError("its tree points outside itself")
        rises = np.append(True, np.append(values[1:] > values[:-1], True))
        rises[starts] = True
        if not rises[first:].all():
            raise ValueError("its tree is out of order")
    roots = trie.vocab_size == size and trie.child_starts[1 + size] == 1 + 2 * size
    end = 1 + 2 * size
    for _ in range(features.context - 1):
        end = int(trie.child_starts[end])
    if not roots or end != nodes or len(trie.levels()) != features.context:
        raise ValueError("its tree does not match its features")


def link(trie: Trie) -> Links:
    size, nodes, entries = trie.vocab_size, len(trie.tokens), len(trie.outcomes)
    second_level_end = int(trie.child_starts[1 + 2 * size])
    links = Links(
        *(np.zeros(n, Index) for n in (nodes, entries, entries, trie.entry_starts[second_level_end]))
    )

    def work(first: int, low: int, high: int) -> None:
        _link(trie, links, first + low, first + high)

    for start, stop in [(1, 1 + size), *trie.levels().tolist()]:
        over_ranges(partial(work, start), stop - start, 20_000)
    return links


@kernel
def _link(trie: Trie, links: Links, start: int, stop: int) -> None:
    """Link nodes `start:stop`, whose own parents are known, and name them as their children's parents."""
    child_starts, tokens, entry_starts, outcomes = trie
    node_parents, nodes, parents, skips = links
    first_pair = 1 + 2 * entry_starts[1]
    for node in range(start, stop):
        for child in range(child_starts[node], child_starts[node + 1]):
            node_parents[child] = node
        parent = node_parents[node]
        for entry in range(entry_starts[node], entry_starts[node + 1]):
            outcome = outcomes[entry]
            above = find(entry_starts, outcomes, np.int64(parent), outcome) if parent else 0
            nodes[entry], parents[entry] = node, above if above else outcome
            if 0 < parent < first_pair:
                skips[entry] = find(entry_starts, outcomes, 1 + tokens[node], outcome)


@kernel
def descend(trie: Trie, history: np.ndarray) -> np.ndarray:
    """`[lag, i]` is the node of example i's last `lag + 1` tokens, or 0 if the tree has none."""
    child_starts, tokens, entry_starts, _ = trie
    nodes = np.zeros(history.shape, np.int64)
    for example in range(history.shape[1]):
        nodes[0, example] = 1 + entry_starts[1] + history[0, example]
    for lag in range(1, history.shape[0]):
        for example in range(history.shape[1]):
            nodes[lag, example] = find(child_starts, tokens, nodes[lag - 1, example], history[lag, example])
    return nodes


@kernel
def spread_entries(trie: Trie, nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The entries of each example's nodes `nodes[:, i]`, after their cells in (example, outcome)."""
    _, _, entry_starts, outcomes = trie
    total = np.int64(0)
    for node in nodes.flat:
        total += np.int64(entry_starts[node + 1 if node else 0]) - np.int64(entry_starts[node])
    cells, entries, filled = np.empty(total, np.int64), np.empty(total, np.int64), np.uint64(0)
    for example in range(nodes.shape[1]):
        for node in nodes[:, example]:
            for entry in range(entry_starts[node], entry_starts[node + 1 if node else 0]):
                cells[filled], entries[filled] = example * entry_starts[1] + outcomes[entry], entry
                filled += np.uint64(1)
    return cells, entries
