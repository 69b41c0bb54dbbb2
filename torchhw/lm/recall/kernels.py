"""Recall's sums. Each event looks back afresh, so its score can depend on nothing but the tokens before it.

`ids` have every unknown word as <unk>, and `open_ids` give each its own id after the vocabulary's.
"""

import numpy as np

from torchhw.lm.blocks import MAX_CONTEXT
from torchhw.lm.recall.weights import (
    BUCKETS,
    BY_COUNT,
    BY_DISTANCE,
    BY_LAST_TOKEN,
    BY_MATCH,
    LONGEST_MATCH,
    MATCHES,
    MAX_RECALL,
    UNKNOWN_RARITY,
    Recall,
    Window,
)
from torchhw.lm.scoring.lookups import context_nodes, find_entry, total_of
from torchhw.lm.scoring.tables import Tables
from torchhw.lm.sparse.sorted_rows import NOT_FOUND, find
from torchhw.runtime.intrinsics import stack_words, vector_at
from torchhw.runtime.jit import helper

_BUCKET_OF = np.array([n - 1 if n <= 4 else 1 + (n - 1).bit_length() for n in range(MAX_RECALL + 1)]).astype(
    np.uint8
)
_FEATURES = 4
_MARKED_LEVELS = 2  # of `context_nodes`: the skip node and the last node
_LOOKUP_COST = 4  # looking a word up in a row takes about as long as passing over this many of its entries


@helper
def _rarity(recall: Recall, word: int) -> int:
    return np.int64(recall.rarities[np.uint64(word)]) if word < len(recall.rarities) else UNKNOWN_RARITY  # type: ignore[return-value]


@helper
def _look_back(recall: Recall, open_ids: np.ndarray, first: int, event: int, window: Window) -> int:
    """Find the features of the words since event `first`, or since N events ago. Returns how many words."""
    words, features, _, counts, last_uses, matches, _ = window
    first, distinct = max(first, event - recall.length), np.uint64(0)
    if first == event:
        return 0
    last_token = open_ids[event - 1]
    for place in range(first, event):
        word = np.uint32(open_ids[np.uint64(place)])
        words[distinct] = word
        distinct += np.uint64(counts[word] == 0)
        counts[word] += 1
        last_uses[word] = event - place
        if place > first and open_ids[np.uint64(place - 1)] == last_token:
            match = 1
            while (
                match < min(LONGEST_MATCH, place - first)
                and open_ids[place - 1 - match] == open_ids[event - 1 - match]
            ):
                match += 1
            matches[word] = max(matches[word], match)

    last_rarity = _rarity(recall, last_token)
    for slot in range(np.int64(distinct)):
        word, row = words[np.uint64(slot)], np.uint64(_FEATURES * slot)
        rarity, match = _rarity(recall, word), matches[word]
        features[row] = BY_DISTANCE + rarity * BUCKETS + _BUCKET_OF[last_uses[word]]
        features[row + np.uint64(1)] = BY_COUNT + rarity * BUCKETS + _BUCKET_OF[counts[word]]
        features[row + np.uint64(2)] = BY_MATCH + rarity * MATCHES + match
        features[row + np.uint64(3)] = BY_LAST_TOKEN + last_rarity * MATCHES + match
        counts[word], matches[word] = 0, 0
    return np.int64(distinct)  # type: ignore[return-value]


@helper
def _recall_logit(recall: Recall, window: Window, slot: int) -> float:
    """R of one of the window's words."""
    total = 0.0
    for feature in range(_FEATURES * slot, _FEATURES * (slot + 1)):
        total += recall.weights[window.features[np.uint64(feature)]]
    return total


@helper
def _context_logits(tables: Tables, nodes: np.ndarray, count: int, window: Window, distinct: int) -> None:
    """Set `window.logits` of the first `distinct` words, where they are known, to those without recall."""
    trie, weights, words, logits = tables.trie, tables.weights, window.words, window.logits
    size = np.uint32(trie.entry_starts[1])
    for slot in range(distinct):
        word = words[np.uint64(slot)]
        logits[word] = weights[word] if word < size else 0.0
    for level in range(count):
        node = nodes[level]
        start, stop = trie.entry_starts[node], trie.entry_starts[node + 1]
        if stop - start < _LOOKUP_COST * distinct:  # other words' logits change too, but are set before use
            for entry in range(start, stop):
                logits[trie.outcomes[entry]] += weights[entry]
            continue
        for slot in range(distinct):
            word = words[np.uint64(slot)]
            found = _entry_of(tables, level, node, word) if word < size else NOT_FOUND
            logits[word] += weights[np.uint64(found)] if found != NOT_FOUND else 0.0


@helper
def _entry_of(tables: Tables, level: int, node: int, word: int) -> int:
    if level < _MARKED_LEVELS:
        return np.int64(find_entry(tables, node, word))  # type: ignore[return-value]
    return find(tables.trie.entry_starts, tables.trie.outcomes, node, word)


@helper
def _listed_too(words: np.ndarray, count: int, word: int) -> int:
    """Put a word after the first `count`, unless it is among them. Returns how many there are then."""
    times = 0
    for slot in range(np.uint64(count)):
        times += words[slot] == word
    words[count] = word
    return count + (times == 0)


@helper
def score_with_recall(
    tables: Tables,
    recall: Recall,
    ids: np.ndarray,
    open_ids: np.ndarray,
    events: np.ndarray,
    firsts: np.ndarray,
    window: Window,
    scores: np.ndarray,
    recalled: np.ndarray,
    gradient: np.ndarray,
) -> int:
    """For each of `events`, whose documents begin at `firsts`, the log probability of its id.

    For an unknown word in the window, `recalled` gets the log of what it has beside its share of <unk>.
    Unless it is empty, `gradient` gains that of the summed loss by recall's weights.
    """
    nodes, size = vector_at(stack_words(MAX_CONTEXT + 1), MAX_CONTEXT + 1, np.int64), len(recall.rarities)
    for number in range(len(events)):
        event = events[number]
        count, distinct = (
            context_nodes(tables, ids, event, nodes),
            _look_back(recall, open_ids, firsts[number], event, window),
        )
        listed = _listed_too(window.words, _listed_too(window.words, distinct, ids[event]), recall.unknown)
        _context_logits(tables, nodes, count, window, listed)
        total = total_of(tables, nodes[0], nodes[1], nodes[count - 1])
        logit, unknown_logit = window.logits[ids[event]], window.logits[recall.unknown]

        own_slot, class_slot = -1, -1
        for slot in range(distinct):
            word = window.words[np.uint64(slot)]
            before = window.logits[word] if word < size else np.float32(unknown_logit)
            mass = np.float64(np.exp(np.float32(before + _recall_logit(recall, window, slot))))
            total += mass - (np.exp(before) if word < size else 0.0)
            window.masses[np.uint64(slot)] = mass
            own_slot = slot if word == open_ids[event] else own_slot
            class_slot = slot if word == ids[event] else class_slot

        scores[number] = (
            logit - np.log(total) + (_recall_logit(recall, window, class_slot) if class_slot >= 0 else 0.0)
        )
        is_recalled_unknown = own_slot >= 0 and open_ids[event] >= size
        recalled[number] = np.log(window.masses[own_slot] / total) if is_recalled_unknown else -np.inf
        if len(gradient):
            _add_gradient(window, distinct, total, own_slot if own_slot >= 0 else class_slot, gradient)
    return 0


@helper
def _add_gradient(window: Window, distinct: int, total: float, observed: int, gradient: np.ndarray) -> None:
    """Each feature's expected count, less 1 for those of the word that came."""
    for slot in range(distinct):
        slope = window.masses[np.uint64(slot)] / total - (slot == observed)
        for feature in range(_FEATURES * slot, _FEATURES * (slot + 1)):
            gradient[window.features[np.uint64(feature)]] += slope


@helper
def add_recall(
    recall: Recall, open_ids: np.ndarray, length: int, rows: int, window: Window, logits: np.ndarray
) -> int:
    """Add R to each row of `logits`, whose columns are open ids, after a row of `length` ids."""
    width, size = len(logits) // rows, len(recall.rarities)
    for row in range(rows):
        unknown_logit = logits[row * width + recall.unknown]
        for slot in range(_look_back(recall, open_ids, row * length, (row + 1) * length, window)):
            word = window.words[slot]
            before = logits[row * width + word] if word < size else unknown_logit
            logits[row * width + word] = before + _recall_logit(recall, window, slot)
    return 0
