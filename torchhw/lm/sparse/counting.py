"""Building a text's tree of contexts, and counting how often the text has each part of it.

The events are sorted by outcome once. Each level then sorts every group of events by one older token, keeping
their order otherwise. So a group is a node, and its runs of one outcome are that node's entries.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from torchhw.errors import InputError
from torchhw.lm.blocks import BEFORE_LAST, Block, context_of, last_tokens
from torchhw.lm.sparse.grouping import Entries, Groups, entries_of, group_by_token, subdivide
from torchhw.lm.sparse.trie import MAX_INDEX, PAIR_LEVEL, ROOT, Index, Trie, token_type
from torchhw.runtime.ranks import Ranks

_EVERY_ENTRY = 1  # as the least count that an entry needs
_NO_ENTRY = MAX_INDEX
_WORK_POWER = 0.93  # a last token's nodes, entries and cross terms grow about as this power of its count


class Tally(NamedTuple):
    """How often a text has each entry and each node. What was pruned still counts in `kinds` and `rare`."""

    entries: np.ndarray
    nodes: np.ndarray
    kinds: np.ndarray  # by node: how many different outcomes follow it
    endings: np.ndarray  # by node: the events whose longest context in the tree it is
    rare: np.ndarray  # for the skip nodes and then each level: how many entries occur once, and twice

    @property
    def events(self) -> int:
        return int(self.nodes[ROOT])


class _Stretch(NamedTuple):
    """One stretch of the nodes, with its entries: the root, the skip nodes, or a level."""

    tokens: np.ndarray
    counts: np.ndarray
    parents: np.ndarray  # within the level above, for the pairs and deeper
    entries: Entries


def build_trie(
    ids: np.ndarray, size: int, blocks: tuple[Block, ...], ranks: Ranks, prune: int, least_skip: int
) -> tuple[Trie, Tally]:
    """The shared part of the tree, and the contexts whose last token is this rank's.

    Runs of three or more tokens need more than `prune` occurrences, and a skip node's entries `least_skip`.
    """
    has_skips, root = BEFORE_LAST in blocks, _root(ids, size)
    own = own_tokens(root.entries.counts, ranks)
    stretches = [root, _skip_nodes(ids, size, own if has_skips else slice(0, 0), ranks, least_skip)]

    events, groups = group_by_token(ids, 0, own, size)
    least = _EVERY_ENTRY if last_tokens(1) in blocks else _NO_ENTRY
    stretches.append(_for_every_token(groups, entries_of(events, groups, size, least), size))

    for level in range(PAIR_LEVEL, context_of(blocks)):
        children = subdivide(events, groups, ids, level, size)
        if level == PAIR_LEVEL:  # the level above has a node for every token, and not only for each group
            children = children._replace(parents=groups.tokens[children.parents].astype(Index))
        least = prune + 1 if last_tokens(level + 1) in blocks else _NO_ENTRY
        entries = entries_of(events, children, size, least)
        holds_cross_terms = level == PAIR_LEVEL and has_skips
        if prune and not holds_cross_terms:
            is_kept = entries.per_node > 0
            children = children.chosen(is_kept)
            entries = entries._replace(per_node=entries.per_node[is_kept], kinds=entries.kinds[is_kept])
        groups = children
        stretches.append(_Stretch(groups.tokens, groups.sizes, groups.parents, entries))
    del events, groups
    return _joined(stretches)


def own_tokens(token_counts: np.ndarray, ranks: Ranks) -> slice:
    """The range of last tokens that has this rank's share of the work."""
    work = np.cumsum(token_counts**_WORK_POWER)
    cuts = np.searchsorted(work, work[-1] * np.arange(1, ranks.size) / ranks.size).tolist()
    return slice(*[0, *cuts, len(work)][ranks.rank : ranks.rank + 2])


def _skip_nodes(ids: np.ndarray, size: int, own: slice, ranks: Ranks, least: int) -> _Stretch:
    """Each rank counts those of its own tokens, and then gets the others'."""
    events, groups = group_by_token(ids, 1, own, size)
    nodes = _for_every_token(groups, entries_of(events, groups, size, least), size)
    if ranks.size == 1:
        return nodes
    found = nodes.entries
    ranks.add_up(
        found.rare, *(by_token.view(np.int32) for by_token in (nodes.counts, found.per_node, found.kinds))
    )
    outcomes, counts = (ranks.interleave(each[:0], [each]) for each in (found.outcomes, found.counts))
    return nodes._replace(entries=found._replace(outcomes=outcomes, counts=counts))


def _root(ids: np.ndarray, size: int) -> _Stretch:
    counts, every_token = np.bincount(ids, minlength=size), np.arange(size, dtype=token_type(size))
    one = np.ones(1, Index)
    entries = Entries(size * one, size * one, every_token, counts.astype(Index), np.zeros(2, np.int64))
    return _Stretch(every_token[:1], len(ids) * one, one[:0], entries)


def _for_every_token(groups: Groups, entries: Entries, size: int) -> _Stretch:
    """The skip nodes and the last nodes exist whether or not the text has them."""

    def spread(by_group: np.ndarray) -> np.ndarray:
        by_token = np.zeros(size, Index)
        by_token[groups.tokens] = by_group
        return by_token

    entries = entries._replace(per_node=spread(entries.per_node), kinds=spread(entries.kinds))
    return _Stretch(
        np.arange(size, dtype=token_type(size)), spread(groups.sizes), np.zeros(0, Index), entries
    )


def _joined(stretches: list[_Stretch]) -> tuple[Trie, Tally]:
    _, skips, *levels = stretches
    entries = [each.entries for each in stretches]
    if (weights := sum(len(each.outcomes) for each in entries)) > MAX_INDEX:
        raise InputError(f"the model would have {weights:,} weights; the limit is {MAX_INDEX:,}")

    child_counts = [np.zeros(1 + len(skips.tokens), Index)]
    endings = [child_counts[0]]
    for level, below in pairwise(levels):
        children, their_events = _children_of(level, below)
        child_counts.append(children)
        endings.append(level.counts - their_events)
    if len(levels) == 1:  # kernels take it that the last nodes have rows of children
        child_counts.append(np.zeros(len(skips.tokens), Index))

    trie = Trie(
        child_starts=_starts(1 + 2 * len(skips.tokens), child_counts),
        tokens=np.concatenate([each.tokens for each in stretches]),
        entry_starts=_starts(0, [each.per_node for each in entries]),
        outcomes=np.concatenate([each.outcomes for each in entries]),
    )
    return trie, Tally(
        entries=np.concatenate([each.counts for each in entries]),
        nodes=np.concatenate([each.counts for each in stretches]),
        kinds=np.concatenate([each.kinds for each in entries]),
        endings=np.concatenate([*endings, levels[-1].counts]),
        rare=np.array([each.entries.rare for each in (skips, *levels)]),
    )


def _children_of(level: _Stretch, below: _Stretch) -> tuple[np.ndarray, np.ndarray]:
    """How many children each node of a level has, and how many events they have."""
    children, events = np.zeros((2, len(level.tokens)), Index)
    np.add.at(children, below.parents, Index(1))
    np.add.at(events, below.parents, below.counts)
    return children, events


def _starts(first: int, lengths: list[np.ndarray]) -> np.ndarray:
    """Where rows of these lengths start, and where the last one ends."""
    starts = np.concatenate([np.array([first], Index), *lengths])
    return np.cumsum(starts, dtype=Index, out=starts)
