"""From the n-grams of a back-off model to a sparse model's tree and weights.

Read sparse/trie.py first. The tree is built much as a text's is: sort by outcome once, and then split every
group by one older token for each level. What is sorted here are *items*. An n-gram's
probability is an item, with the n-gram's last word as its outcome. So is its back-off weight, with the whole
n-gram as its context, and an outcome beyond the vocabulary.

An item passes through all the shorter contexts, and leaves an entry in each. So the tree is complete even if
pruning has removed "b c" and kept "a b c", which the scoring kernels rely on.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate, chain, pairwise
from typing import NamedTuple

import numpy as np

from torchhw.errors import InputError
from torchhw.lm.arpa.sorting import OUTCOME_MASK, PLACE_SHIFT, Groups, subdivide
from torchhw.lm.sparse.search import Links, link
from torchhw.lm.sparse.trie import LAST_LEVEL, Trie, row_starts, token_type
from torchhw.lm.sparse.weights import SparseWeights
from torchhw.runtime.jit import Whole, helper, kernel
from torchhw.runtime.native import MAX_INDEX, Index
from torchhw.runtime.threads import in_parallel, thread_count

_NONE = -1
_ROWS_AT_ONCE = 100_000
# The largest logarithms of a normaliser that each type can bear. float64 is needed only for files with
# back-off weights of nearly 0, which SRILM writes as 10⁻⁹⁹.
_FLOAT32_REACH, _FLOAT64_REACH = 40.0, 700.0


class NGrams(NamedTuple):
    """Some n-grams of one order. The logarithms are natural."""

    words: np.ndarray  # a row of ids for each. The boundary is <s> at the start, and </s> at the end
    log_probabilities: np.ndarray
    log_back_offs: np.ndarray


class NGramTable(NamedTuple):
    """The n-grams of all orders, end to end. A *place* is a position in `words`.

    The 1-grams must be the tokens, each in turn.
    """

    words: np.ndarray
    log_probabilities: np.ndarray  # by row
    log_back_offs: np.ndarray
    first_places: np.ndarray  # this and the next two have the n-grams of order n at index n - 1
    first_rows: np.ndarray
    counts: np.ndarray

    @classmethod
    def with_room(cls, counts: Sequence[int]) -> "NGramTable":
        """Make an empty table that can take this many n-grams of each order."""
        counts = [*counts, 0] if len(counts) == 1 else counts  # a tree always has last nodes
        places = [0, *accumulate(order * count for order, count in enumerate(counts, 1))]
        if places[-1] > MAX_INDEX:
            raise InputError(f"the n-grams have {places[-1]:,} words in all; the limit is {MAX_INDEX:,}")
        probabilities, back_offs = np.zeros((2, sum(counts)), np.float32)
        words, rows = np.empty(places[-1], np.int32), np.cumsum([0, *counts])
        return cls(words, probabilities, back_offs, np.array(places), rows, np.zeros(len(counts), np.int64))

    def add(self, ngrams: NGrams) -> None:
        """Append some n-grams to those of their order."""
        count, order = ngrams.words.shape
        place = self.first_places[order - 1] + order * self.counts[order - 1]
        row = self.first_rows[order - 1] + self.counts[order - 1]
        self.words[place : place + order * count] = ngrams.words.ravel()
        self.log_probabilities[row : row + count] = ngrams.log_probabilities
        self.log_back_offs[row : row + count] = ngrams.log_back_offs
        self.counts[order - 1] += count


class RepeatedNGramError(Exception):
    """Its arguments are an order, and which n-gram of that order repeats an earlier one."""


class _Nodes(NamedTuple):
    """Consecutive nodes of the tree, with their entries."""

    tokens: np.ndarray
    siblings: np.ndarray  # for each node of the level above, how many of these are its children
    log_back_offs: np.ndarray
    entry_counts: np.ndarray
    outcomes: np.ndarray
    log_probabilities: np.ndarray  # NaN for an entry that is not listed


def sparse_of(table: NGramTable) -> SparseWeights:
    """Make the model that has the probabilities and back-off weights of these n-grams."""
    trie, nodes = tree_of(table, allow_repeats=False)
    return weights_of(trie, link(trie), nodes.log_probabilities, nodes.log_back_offs, len(table.counts) - 1)


def tree_of(table: NGramTable, allow_repeats: bool) -> tuple[Trie, _Nodes]:
    """Return the tree of these n-grams, and the numbers that they give to its nodes and entries."""
    size, threads = int(table.counts[0]), thread_count()
    every_token, zeros = np.arange(size, dtype=token_type(size)), np.zeros(1 + size, Index)
    root_and_skips = _Nodes(
        tokens=np.append(every_token[:1], every_token),
        siblings=zeros,
        log_back_offs=np.zeros(1 + size, np.float32),
        entry_counts=np.append(Index(size), zeros[1:]),
        outcomes=every_token,
        log_probabilities=table.log_probabilities[:size],
    )
    # Every level is sorted by last token, so each thread can build the contexts of a range of those.
    order = len(table.counts)
    longest = table.words[table.first_places[-2] :][: order * table.counts[-1]].reshape(-1, order)
    work = np.cumsum(1 + np.bincount(longest[:, -2], minlength=size))
    cuts = np.searchsorted(work, work[-1] * np.arange(1, threads) / threads).tolist()
    ranges = [slice(*ends) for ends in pairwise([0, *cuts, size])]
    by_thread = in_parallel(lambda thread: list(_levels(table, ranges[thread], allow_repeats)), threads)
    nodes = _Nodes(*map(np.concatenate, zip(root_and_skips, *chain.from_iterable(zip(*by_thread)))))
    # The kernels expect every last node to have a row of children, even an empty one.
    children = [nodes.siblings] if order > 2 else [zeros, zeros[1:]]
    child_starts, entry_starts = row_starts(1 + 2 * size, children), row_starts(0, [nodes.entry_counts])
    return Trie(child_starts, nodes.tokens, entry_starts, nodes.outcomes), nodes


def _levels(table: NGramTable, own: slice, allow_repeats: bool) -> Iterator[_Nodes]:
    """Build the contexts whose last token is in `own`, one level at a time."""
    size = int(table.counts[0])
    items, groups = _items(table, own.start, own.stop), Groups.empty(1, size)
    groups.starts[0], groups.sizes[0] = 0, len(items)
    for level in range(len(table.counts) - 1):
        above, groups = len(groups.starts), subdivide(items, groups, table.words, level, size)
        if level == LAST_LEVEL:
            groups, siblings = _for_every_token(groups, own), np.zeros(0, Index)
        else:
            siblings = np.bincount(groups.parents, minlength=above).astype(Index)
        count, room = len(groups.starts), int(groups.sizes.sum())
        nodes = _Nodes(
            tokens=groups.tokens,
            siblings=siblings,
            log_back_offs=np.zeros(count, np.float32),
            entry_counts=np.empty(count, Index),
            outcomes=np.empty(room, token_type(size)),
            log_probabilities=np.empty(room, np.float32),
        )
        entries, repeat = _take_level(table, items, groups, level + 1, nodes)
        if repeat != _NONE and not allow_repeats:
            raise RepeatedNGramError(level + 2, repeat - table.first_rows[level + 1])
        yield nodes._replace(
            outcomes=nodes.outcomes[:entries], log_probabilities=nodes.log_probabilities[:entries]
        )


def _for_every_token(groups: Groups, own: slice) -> Groups:
    """Add an empty group for each token that has none, since last nodes are indexed by token."""
    tokens = np.arange(own.start, own.stop).astype(groups.tokens.dtype)
    starts, sizes = np.zeros((2, own.stop), Index)
    starts[groups.tokens], sizes[groups.tokens] = groups.starts, groups.sizes
    return Groups(starts[own], sizes[own], tokens, groups.parents)


def _items(table: NGramTable, low: int, high: int) -> np.ndarray:
    """Counting-sort the items whose context ends in a token of `low:high`, by outcome.

    They are packed as sorting.py packs its keys. An item's place is that of the word after its context.
    """
    next_slots = np.zeros(table.counts[0] + 1, np.int64)
    _visit_items(table, low, high, next_slots, np.empty(0, np.uint64))
    items = np.empty(next_slots.sum(), np.uint64)
    _visit_items(table, low, high, next_slots.cumsum() - next_slots, items)
    return items


@kernel
def _visit_items(table: NGramTable, low: int, high: int, next_slots: np.ndarray, items: np.ndarray) -> None:
    """Put each item in the next slot of its outcome or, if `items` is empty, only count it."""
    size, orders, words = table.counts[0], len(table.counts), table.words
    for order in range(1, orders + 1):
        for number in range(table.counts[order - 1]):
            row = table.first_rows[order - 1] + number
            end = table.first_places[order - 1] + order * (number + 1)
            if order > 1 and low <= words[end - 2] < high:
                _put(end - 1, words[end - 1], next_slots, items)
            if order < orders and table.log_back_offs[row] != 0 and low <= words[end - 1] < high:
                _put(end, size, next_slots, items)


@helper
def _put(place: int, outcome: int, next_slots: np.ndarray, items: np.ndarray) -> None:
    if len(items):
        items[next_slots[outcome]] = np.uint64(place) << PLACE_SHIFT | np.uint64(outcome)
    next_slots[outcome] += 1


@kernel
def _take_level(
    table: NGramTable, items: np.ndarray, groups: Groups, length: int, nodes: _Nodes
) -> tuple[int, int]:
    """Fill in the nodes whose contexts have this length, and remove the items that end there from `groups`.

    Return the number of entries, and the row of a repeated n-gram or _NONE.
    """
    entries, repeat, size = 0, _NONE, table.counts[0]
    longer_contexts, longer_ngrams = table.first_places[length], table.first_places[length + 1]
    for group in range(len(groups.starts)):
        start, first_entry, previous = np.int64(groups.starts[group]), entries, _NONE
        kept = start
        for member in range(start, start + groups.sizes[group]):
            item = items[member]
            place, outcome = np.int64(item >> PLACE_SHIFT), np.int64(item & OUTCOME_MASK)
            # The place of a back-off weight is just after its n-gram, which is one word shorter.
            ends_here = place <= longer_contexts if outcome == size else place < longer_ngrams
            if outcome != previous and outcome != size:
                nodes.outcomes[entries], nodes.log_probabilities[entries] = outcome, np.nan
                entries, previous = entries + 1, int(outcome)
            if ends_here and outcome == size:
                nodes.log_back_offs[group] = table.log_back_offs[_row_at(table, place - 1, length)]
            elif ends_here:
                row = _row_at(table, place, length + 1)
                repeat = repeat if np.isnan(nodes.log_probabilities[entries - 1]) else row
                nodes.log_probabilities[entries - 1] = table.log_probabilities[row]
            items[kept] = item
            kept += not ends_here
        nodes.entry_counts[group], groups.sizes[group] = entries - first_entry, kept - start
    return entries, repeat


@helper
def _row_at(table: NGramTable, place: Whole, order: int) -> int:
    number = np.uint32(place - table.first_places[order - 1]) // np.uint32(order)
    return table.first_rows[order - 1] + np.int64(number)  # type: ignore[no-any-return]


def weights_of(
    trie: Trie, links: Links, log_probabilities: np.ndarray, log_back_offs: np.ndarray, context: int
) -> SparseWeights:
    """Solve Z(h) = Z(h') / back-off and logit = log p + log Z(h), with Z = 1 at the root."""
    log_normalisers = _log_normalisers(links, log_back_offs)
    kind = np.float32 if max(log_normalisers.max(), -log_normalisers.min()) < _FLOAT32_REACH else np.float64
    weights = log_probabilities.astype(kind, copy=False)
    _turn_into_weights(weights, links, log_normalisers, trie.vocab_size)
    return SparseWeights.of(trie, weights, np.exp(log_normalisers, dtype=kind), context)


@kernel
def _log_normalisers(links: Links, log_back_offs: np.ndarray) -> np.ndarray:
    logs = np.zeros(len(log_back_offs))
    for node in range(len(logs)):  # a parent comes before its children
        unbounded = logs[links.node_parents[node]] - log_back_offs[node]
        logs[node] = min(max(unbounded, -_FLOAT64_REACH), _FLOAT64_REACH)
    return logs


@kernel
def _turn_into_weights(numbers: np.ndarray, links: Links, log_normalisers: np.ndarray, size: int) -> None:
    """Change each log probability into a logit, and then subtract its parent's logit."""
    for entry in range(size, len(numbers)):
        if np.isnan(numbers[entry]):  # it is not listed, so it backs off
            numbers[entry] = numbers[links.parents[entry]]
        else:
            numbers[entry] += log_normalisers[links.nodes[entry]]
    for entry in range(len(numbers) - 1, size - 1, -1):
        numbers[entry] -= numbers[links.parents[entry]]


def ngram_blocks(
    trie: Trie, links: Links, entries: np.ndarray, order: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield some of the entries at a time, with a row of ids for each."""
    for first in range(0, len(entries), _ROWS_AT_ONCE):
        some = entries[first : first + _ROWS_AT_ONCE]
        words, nodes = np.empty((len(some), order), np.int32), links.nodes[some]
        for position in range(order - 1):
            words[:, position], nodes = trie.tokens[nodes], links.node_parents[nodes]
        words[:, -1] = trie.outcomes[some]
        yield some, words
