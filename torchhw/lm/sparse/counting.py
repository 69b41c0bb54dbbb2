"""Building a text's tree of contexts, and counting how often the text has each part of it."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchhw.errors import InputError
from torchhw.lm.counts import distinct_pairs, group_pairs
from torchhw.lm.features import BEFORE_LAST, FeatureMap, last_tokens
from torchhw.lm.sparse.sorted_rows import MAX_INDEX, Index
from torchhw.lm.sparse.trie import ROOT, Trie
from torchhw.lm.text import Corpus


class Tally(NamedTuple):
    """How often a text has each entry and each node."""

    entries: np.ndarray
    nodes: np.ndarray

    @property
    def events(self) -> int:
        return int(self.nodes[ROOT])


class _Nodes(NamedTuple):
    """One stretch of the nodes: the root, the skip nodes, or a level."""

    tokens: Tensor
    counts: Tensor
    child_counts: Tensor


class _Entries(NamedTuple):
    """The entries of such a stretch."""

    per_node: Tensor
    outcomes: Tensor
    counts: Tensor


def build_trie(corpus: Corpus, features: FeatureMap, device: torch.device) -> tuple[Trie, Tally]:
    """The work is sorting, which `device` does. The results are on the CPU."""
    nodes, entries = zip(*_stretches(corpus, features, device))
    if (weights := sum(len(each.outcomes) for each in entries)) > MAX_INDEX:
        raise InputError(f"the model would have {weights:,} weights; the limit is {MAX_INDEX:,}")
    child_counts = [each.child_counts for each in nodes]
    tokens = _joined([each.tokens for each in nodes])
    first_child = len(tokens) - sum(int(counts.sum()) for counts in child_counts)
    trie = Trie(
        child_starts=_starts(first_child, child_counts),
        tokens=tokens,
        entry_starts=_starts(0, [each.per_node for each in entries]),
        outcomes=_joined([each.outcomes for each in entries]),
    )
    return trie, Tally(_joined([each.counts for each in entries]), _joined([each.counts for each in nodes]))


def _stretches(
    corpus: Corpus, features: FeatureMap, device: torch.device
) -> Iterator[tuple[_Nodes, _Entries]]:
    """The root, the skip nodes and each level, in the tree's order."""
    size = features.vocab_size
    outcomes = torch.from_numpy(corpus.ids).to(device)
    history = torch.from_numpy(corpus.history(max(2, features.context))).to(device)
    every_token = torch.arange(size, dtype=torch.int32, device=device)

    def entries(node_of_event: Tensor, node_count: int, has_weights: bool) -> _Entries:
        used = len(outcomes) if has_weights else 0
        seen = distinct_pairs(node_of_event[:used], outcomes[:used], size)
        return _Entries(_count(seen.major, node_count), seen.minor.int(), seen.times.int())

    def one(value: int) -> Tensor:
        return every_token.new_full((1,), value)

    root = _Nodes(tokens=one(0), counts=one(len(corpus)), child_counts=one(0))
    yield root, _Entries(per_node=one(size), outcomes=every_token, counts=_count(outcomes, size))

    skip_nodes = _childless(every_token, _count(history[1], size))
    yield skip_nodes, entries(history[1], size, BEFORE_LAST in features.blocks)

    node_of_event = history[0]
    level = _childless(every_token, _count(node_of_event, size))
    for length in range(1, features.context + 1):
        level_entries = entries(node_of_event, len(level.tokens), last_tokens(length) in features.blocks)
        if length == features.context:
            yield level, level_entries
        else:
            children, node_of_event = group_pairs(node_of_event, history[length], size)
            yield level._replace(child_counts=_count(children.major, len(level.tokens))), level_entries
            level = _childless(children.minor.int(), children.times.int())


def _childless(tokens: Tensor, counts: Tensor) -> _Nodes:
    return _Nodes(tokens, counts, torch.zeros_like(tokens))


def _count(items: Tensor, size: int) -> Tensor:
    return items.bincount(minlength=size).int()


def _joined(parts: list[Tensor]) -> np.ndarray:
    """In numpy's memory, whose huge pages make the kernels' scattered reads faster."""
    joined = np.empty(sum(map(len, parts)), np.int32)
    for place, part in zip(torch.from_numpy(joined).split([len(part) for part in parts]), parts):
        place.copy_(part)
    return joined.view(Index)


def _starts(first: int, lengths: list[Tensor]) -> np.ndarray:
    """Where rows of these lengths start, and where the last one ends."""
    starts = _joined([lengths[0].new_full((1,), first), *lengths])
    return starts.cumsum(dtype=Index)
