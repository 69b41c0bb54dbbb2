"""Counting the contexts of a range of last tokens, level by level. Read trie.py first.

The events are sorted by last token and outcome. For each further level, the events of every node are split by
one older token, with a stable sort. Each resulting group is a node, and its runs of equal outcomes are that
node's entries. All of it is numpy, whose sort of integers is vectorised.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from torchhw.lm.features import BEFORE_LAST, Block, context_of, last_tokens
from torchhw.lm.sparse.trie import LAST_LEVEL, PAIR_LEVEL, token_type
from torchhw.lm.text.vocabulary import BOUNDARY_ID
from torchhw.runtime.native import MAX_INDEX, Index, Native

_sort_events = Native("torchhw.lm.sparse.search", "sort_events")
NO_ENTRIES = MAX_INDEX  # as the least count that an entry needs


class TreeLevel(NamedTuple):
    """The nodes of one level, and their entries. A parent's number counts from the start of its own level."""

    tokens: np.ndarray  # by node, as are the next three
    node_parents: np.ndarray
    node_counts: np.ndarray
    kinds: np.ndarray  # how many different outcomes follow, including those too rare to have an entry
    nodes: np.ndarray  # by entry, as are the rest
    outcomes: np.ndarray
    parents: np.ndarray  # the same outcome's entry in the level above, if that level has entries
    counts: np.ndarray


class Text:
    """A text's events, grouped by their token at one lag: 0 is the last token, and 1 the one before."""

    def __init__(self, ids: np.ndarray, size: int, lag: int = 0) -> None:
        self.ids, self.size, self.lag = np.ascontiguousarray(ids, np.int32), size, lag
        self._starts, self._events = np.zeros(size + 2, np.int64), np.empty(len(ids), Index)
        _sort_events(self.ids, lag, self._starts, self._events)

    def ranges(self, events: int) -> list[slice]:
        """Ranges of tokens with about so many events each. A more frequent token is a range by itself."""
        starts = self._starts[: self.size + 1]
        frequent = np.flatnonzero(np.diff(starts) >= events)
        cuts = starts.searchsorted(np.arange(events, len(self.ids), events))
        edges = sorted({0, *cuts.tolist(), *frequent.tolist(), *(frequent + 1).tolist(), self.size})
        return [slice(*ends) for ends in pairwise(edges)]

    def events(self, tokens: slice) -> np.ndarray:
        return self._events[self._starts[tokens.start] : self._starts[tokens.stop]]

    def count(self, tokens: slice, least: Sequence[int], keeps_pairs: bool = False) -> list[TreeLevel]:
        """The levels of these tokens' subtrees. From lag 1, the second level adds the last token."""
        events = self.events(tokens)
        history = history_of(self.ids, events, max(len(least), 1 + self.lag))
        rows = history[::-1] if self.lag else history
        return list(levels_of(rows, self.ids.take(events), tokens, self.size, least, keeps_pairs))


def history_of(ids: np.ndarray, events: np.ndarray, length: int) -> np.ndarray:
    """`Corpus.history`, for some of the events."""
    history, places = np.empty((length, len(events)), np.int32), events.astype(np.intp)
    is_inside = places > 0
    for tokens in history:
        places -= 1
        np.multiply(ids.take(places, mode="clip"), is_inside, out=tokens)
        is_inside = (tokens != BOUNDARY_ID) & (places > 0)
    return history


def least_counts(blocks: tuple[Block, ...], prune: Sequence[int]) -> list[int]:
    """For each level, how often an entry must occur. `prune` has a threshold for each order from 1."""
    return [
        1 + prune[min(length, len(prune) - 1)] if last_tokens(length) in blocks else NO_ENTRIES
        for length in range(1, context_of(blocks) + 1)
    ]


def count_tree(text: Text, tokens: slice, blocks: tuple[Block, ...], prune: Sequence[int]) -> list[TreeLevel]:
    # With block B, each pair has a normaliser of its own, and so needs a node even if it has no entries.
    return text.count(tokens, least_counts(blocks, prune), keeps_pairs=BEFORE_LAST in blocks)


def levels_of(
    history: np.ndarray,
    outcomes: np.ndarray,
    tokens: slice,
    size: int,
    least: Sequence[int],
    keeps_pairs: bool = False,
) -> Iterator[TreeLevel]:
    """Count some events, given their outcomes and a row of tokens for each level.

    The first level has a node for each of `tokens`, seen or not. Later nodes exist only if they have entries.
    """
    bits, kind = (size - 1).bit_length(), token_type(size)
    events, nodes, entries = np.arange(len(outcomes)), history[0] - tokens.start, np.zeros_like(outcomes)
    for depth, least_count in enumerate(least):
        minor = outcomes if depth == LAST_LEVEL else history[depth].take(events)
        keys, order = _sorted((nodes.astype(np.int64) << bits) | minor)
        events, outcomes, entries = events.take(order), outcomes.take(order), entries.take(order)
        if depth == LAST_LEVEL:
            nodes, is_new_entry = keys >> bits, _is_new(keys)
            node_tokens, node_parents = (
                np.arange(tokens.start, tokens.stop),
                np.zeros(tokens.stop - tokens.start),
            )
            node_counts = np.bincount(nodes, minlength=len(node_tokens))
        else:
            is_new_node = _is_new(keys)
            nodes, is_new_entry = _numbered(is_new_node), is_new_node | _is_new(outcomes)
            node_starts = np.flatnonzero(is_new_node)
            node_keys, node_counts = keys.take(node_starts), _lengths(node_starts, len(keys))
            node_tokens, node_parents = node_keys & ((1 << bits) - 1), node_keys >> bits
        starts = np.flatnonzero(is_new_entry)
        counts, entry_nodes = _lengths(starts, len(keys)), nodes.take(starts)
        by_node = [
            node_tokens.astype(kind),
            node_parents,
            node_counts,
            np.bincount(entry_nodes, minlength=len(node_tokens)),
        ]
        if least_count > 1:
            is_new_entry[starts] = is_kept = counts >= least_count
            starts, counts, entry_nodes = starts[is_kept], counts[is_kept], entry_nodes[is_kept]
        by_entry = [outcomes.take(starts).astype(kind), entries.take(starts), counts]
        entries = _numbered(is_new_entry)
        if least_count > 1 and depth > (PAIR_LEVEL if keeps_pairs else LAST_LEVEL):
            is_kept = np.bincount(entry_nodes, minlength=len(node_tokens)) > 0
            numbers, goes_on = _numbered(is_kept), np.flatnonzero(is_kept.take(nodes))
            by_node, entry_nodes = [each[is_kept] for each in by_node], numbers.take(entry_nodes)
            events, nodes, outcomes, entries = (
                x.take(goes_on) for x in (events, numbers.take(nodes), outcomes, entries)
            )
        yield TreeLevel(
            *(
                x if x.dtype == kind else x.astype(np.int32, copy=False)
                for x in (*by_node, entry_nodes, *by_entry)
            )
        )


def _sorted(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The keys in order, and their stable `argsort`. It is far faster to sort each key with its place."""
    bits = len(keys).bit_length()
    if int(keys.max(initial=0)).bit_length() + bits > 63:
        order = keys.argsort(kind="stable")
        return keys.take(order), order
    keys <<= bits
    keys |= np.arange(len(keys))
    keys.sort()
    return keys >> bits, keys & ((1 << bits) - 1)


def _is_new(values: np.ndarray) -> np.ndarray:
    """Whether each value differs from the one before."""
    is_new = np.ones(len(values), bool)
    np.not_equal(values[1:], values[:-1], out=is_new[1:])
    return is_new


def _numbered(is_new: np.ndarray) -> np.ndarray:
    """The number of each item's run, given which items begin one."""
    return np.asarray(is_new.cumsum(dtype=np.int32) - 1)


def _lengths(starts: np.ndarray, stop: int) -> np.ndarray:
    lengths = np.empty(len(starts), np.int32)
    np.subtract(starts[1:], starts[:-1], out=lengths[:-1], casting="unsafe")
    lengths[-1:] = stop - starts[-1:]
    return lengths


def varieties(level: TreeLevel, below: TreeLevel | None) -> np.ndarray:
    """How many different tokens come before each entry: Kneser-Ney's continuation count.

    Where the longer context has no entry, as after pruning or in the last level, each occurrence adds 1.
    """
    if below is None or not len(level.counts):
        return level.counts
    return np.asarray(
        level.counts - np.bincount(below.parents, below.counts - 1, len(level.counts)), np.int32
    )


def entries_per_node(level: TreeLevel) -> np.ndarray:
    return np.bincount(level.nodes, minlength=len(level.tokens)).astype(Index)
