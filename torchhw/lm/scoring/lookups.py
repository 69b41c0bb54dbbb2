"""Finding a context's nodes, entries and total in `Tables`."""

import numpy as np

from torchhw.lm.scoring.tables import Tables
from torchhw.lm.sparse.search import child_of, last_node, skip_node, token_before, vocab_size
from torchhw.lm.sparse.sorted_rows import MARK_BITS, fetch, find_marked
from torchhw.lm.sparse.trie import ROOT
from torchhw.runtime.jit import helper


@helper
def find_entry(tables: Tables, node: int, outcome: int) -> np.uint64:
    """Among the entries of a last node or a skip node."""
    return find_marked(tables.trie.entry_starts, tables.trie.outcomes, tables.entry_marks, node, outcome)


@helper
def find_pair(tables: Tables, last: int, before_last: int) -> int:
    """The child of a last node, or ROOT."""
    trie = tables.trie
    return np.int64(find_marked(trie.child_starts, trie.tokens, tables.child_marks, last, before_last))  # type: ignore[return-value]


@helper
def fetch_mark(starts: np.ndarray, marks: np.ndarray, row: int, token: int) -> None:
    fetch(marks, starts[np.uint64(row)] + (np.uint64(token) >> MARK_BITS))


@helper
def context_nodes(tables: Tables, ids: np.ndarray, event: int, nodes: np.ndarray) -> int:
    """Write an event's skip node to `nodes`, and then its node of each level. Returns how many."""
    trie, last, before_last = tables.trie, token_before(ids, event, 0), token_before(ids, event, 1)
    nodes[0], nodes[1] = skip_node(before_last), last_node(vocab_size(trie), last)
    count, node = 2, find_pair(tables, nodes[1], before_last)
    while node != ROOT:
        nodes[np.uint64(count)] = node
        node = child_of(trie, node, token_before(ids, event, count)) if count < tables.context else ROOT
        count += 1
    return count


@helper
def total_of(tables: Tables, skip: int, last: int, deepest: int) -> float:
    """The total of a context with these nodes."""
    total, is_new_pair = np.float64(tables.totals[np.uint64(deepest)]), deepest == last
    if is_new_pair and len(tables.cross_rows):
        total += tables.totals[np.uint64(skip)] + _cross_term(tables, skip, last)
    return total


@helper
def _cross_term(tables: Tables, skip: int, last: int) -> float:
    starts, outcomes, rows = tables.trie.entry_starts, tables.trie.outcomes, tables.cross_rows
    last_is_longer = starts[last + 1] - starts[last] > starts[skip + 1] - starts[skip]
    longer, shorter = (last, skip) if last_is_longer else (skip, last)
    total = 0.0
    for entry in range(starts[shorter], starts[shorter + 1]):
        total += rows[entry] * rows[find_entry(tables, longer, outcomes[entry])]
    return total
