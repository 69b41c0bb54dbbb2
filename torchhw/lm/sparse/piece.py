"""A *piece*: the contexts whose last token is in one range, laid out for the exact softmax.

Read trie.py first: it explains nodes, entries and levels.

A context's *normaliser* is Z = Σ exp(logit(w)) over all outcomes w. Its logits differ from those of the next
shorter context only at the few outcomes for which it has entries. For an entry with the weight θ, define

    factor = exp(θ)
    base   = exp(logit) of its outcome in the shorter context, which is the mass of its parent entry
    mass   = base × factor
    gain   = mass - base

Then

    a node's normaliser = its parent's normaliser + Σ gain over its entries

A pair (b, a) has two shorter contexts: the last node of a, and the skip node of b. So the base of a pair's
entry is also multiplied by the factor of the skip node's entry, and the pair's normaliser also includes the
skip node's gains. Where both nodes have an entry for one outcome, their factors multiply, which adds a

    cross term = gain at the last node × (factor at the skip node - 1)

Terms can be negative and cancel, so all sums are float64.

Each event *ends* at one node: the longest of its contexts that the tree has. Let e be the number of events
that end at a node, and n the number of times that the text has an entry. A piece's summed loss is

    L = Σ over nodes of e log Z  -  Σ over entries of n θ

apart from the shared weights' own terms n θ, which are added once for the whole text.
"""

from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from torchhw.lm.rows import Overlap, Rows, overlap
from torchhw.lm.sparse.counting import Text, TreeLevel, entries_per_node, history_of
from torchhw.lm.sparse.trie import FIRST_SKIP_NODE, LAST_LEVEL, PAIR_LEVEL, row_starts
from torchhw.runtime.native import Index


class Piece(NamedTuple):
    """Nodes and entries are numbered level by level from 1. Node 0 is the root, and entry 0 a mass of 1."""

    node_edges: np.ndarray  # level i has the nodes node_edges[i]:node_edges[i + 1]
    node_parents: np.ndarray
    endings: np.ndarray  # e
    entry_edges: np.ndarray
    nodes: np.ndarray
    parents: np.ndarray
    counts: np.ndarray  # n
    # The bases of the entries `scaled` are also multiplied by the factors of the shared entries `scales`: the
    # bias for those that have no parent, and block B for the pairs'.
    scaled: np.ndarray
    scales: np.ndarray
    pairs: np.ndarray  # the nodes to which a skip node adds, and those skip nodes
    skip_nodes: np.ndarray
    terms: Overlap  # for each of those pairs: the last node's entries on the left, and B's on the right


def piece_of(levels: Sequence[TreeLevel], shared: Rows) -> Piece:
    node_edges = [*accumulate((len(level.tokens) for level in levels), initial=1)]
    entry_edges = [*accumulate((len(level.outcomes) for level in levels), initial=1)]
    node_parents, nodes, parents = (
        np.zeros(size, np.int32) for size in (node_edges[-1], *[entry_edges[-1]] * 2)
    )
    endings = _joined((level.node_counts for level in levels), np.float32)
    first = next((depth for depth, level in enumerate(levels) if len(level.outcomes)), LAST_LEVEL)
    for depth, level in enumerate(levels):
        own_nodes, entries = slice(*node_edges[depth : depth + 2]), slice(*entry_edges[depth : depth + 2])
        np.add(level.nodes, own_nodes.start, out=nodes[entries])
        if depth > LAST_LEVEL:
            above = slice(node_edges[depth - 1], own_nodes.start)
            np.add(level.node_parents, above.start, out=node_parents[own_nodes])
            endings[above] = levels[depth - 1].node_counts - np.bincount(
                level.node_parents, level.node_counts, above.stop - above.start
            )
        if depth > first:
            np.add(level.parents, entry_edges[depth - 1], out=parents[entries])

    scaled, scales = np.arange(1, entry_edges[first + 1], dtype=Index), levels[first].outcomes.astype(Index)
    pairs = skip_nodes = np.zeros(0, Index)
    terms = Overlap(np.zeros(1, Index), pairs, pairs)
    if len(levels) > PAIR_LEVEL and has_skips(shared):
        rows = _rows_of(levels[: PAIR_LEVEL + 1], shared)
        pairs = np.arange(*node_edges[PAIR_LEVEL : PAIR_LEVEL + 2], dtype=Index)
        skip_nodes = FIRST_SKIP_NODE + levels[PAIR_LEVEL].tokens.astype(Index)
        terms = overlap(rows, levels[PAIR_LEVEL].node_parents, shared, skip_nodes)
        same = overlap(rows, pairs - 1, shared, skip_nodes)
        scaled, scales = np.append(scaled, same.left), np.append(scales, same.right)
    counts = _joined((level.counts for level in levels), np.float32)
    return Piece(
        np.array(node_edges), node_parents.view(Index), endings, np.array(entry_edges), nodes.view(Index),
        parents.view(Index), counts, scaled, scales, pairs, skip_nodes, terms,
    )  # fmt: skip


def has_skips(shared: Rows) -> bool:
    return bool(shared.starts[-1] > shared.starts[FIRST_SKIP_NODE])


def _joined(by_level: Iterable[np.ndarray], dtype: type | np.dtype) -> np.ndarray:
    return np.concatenate([[0], *by_level], dtype=dtype, casting="unsafe")


def _rows_of(levels: Sequence[TreeLevel], shared: Rows) -> Rows:
    """Row r holds the outcomes of the piece's node r + 1, at the positions of its entries."""
    starts = row_starts(1, [entries_per_node(level) for level in levels])
    outcomes = _joined((level.outcomes for level in levels), shared.values.dtype)
    return Rows.of(starts, outcomes, int(shared.starts[FIRST_SKIP_NODE]))


def on_other_text(piece: Piece, levels: Sequence[TreeLevel], shared: Rows, text: Text) -> Piece:
    """The piece with the counts of another text. It gains a last level, for the pairs that only that has."""
    tokens = slice(int(levels[LAST_LEVEL].tokens[0]), int(levels[LAST_LEVEL].tokens[-1]) + 1)
    events = text.events(tokens)
    history, outcomes = history_of(text.ids, events, len(levels)), text.ids.take(events)
    nodes, active = history[0].astype(np.int64) - tokens.start, np.arange(len(events))
    deepest, counts = np.zeros(len(events), np.int64), np.zeros_like(piece.counts)

    def search(majors: np.ndarray, minors: np.ndarray, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The places of the active events' (node, wanted), and which of those exist."""
        keys, wanted = (
            np.append(majors * np.int64(text.size) + minors, -1),
            nodes * text.size + wanted[active],
        )
        places = keys[:-1].searchsorted(wanted)
        return places, keys[places] == wanted

    for depth, level in enumerate(levels):
        if depth > LAST_LEVEL:
            places, exists = search(level.node_parents, level.tokens, history[depth])
            nodes, active = places[exists], active[exists]
        deepest[active] = piece.node_edges[depth] + nodes
        places, exists = search(level.nodes, level.outcomes, outcomes)
        np.add.at(counts, piece.entry_edges[depth] + places[exists], np.float32(1))

    if len(levels) > PAIR_LEVEL and has_skips(shared):
        new = np.flatnonzero(deepest < piece.node_edges[PAIR_LEVEL])
        last_nodes, skip_nodes = deepest[new].astype(Index), FIRST_SKIP_NODE + history[1, new].astype(Index)
        more = overlap(_rows_of(levels[:PAIR_LEVEL], shared), last_nodes - 1, shared, skip_nodes)
        deepest[new] = piece.node_edges[-1] + np.arange(len(new))
        more = more._replace(starts=more.starts[1:] + piece.terms.starts[-1])
        piece = piece._replace(
            node_edges=np.append(piece.node_edges, piece.node_edges[-1] + len(new)),
            node_parents=np.append(piece.node_parents, last_nodes),
            pairs=np.append(piece.pairs, deepest[new].astype(Index)),
            skip_nodes=np.append(piece.skip_nodes, skip_nodes),
            terms=Overlap(*map(np.append, piece.terms, more)),
        )
    return piece._replace(
        counts=counts, endings=np.bincount(deepest, minlength=piece.node_edges[-1]).astype(np.float32)
    )


def by_level(values: np.ndarray, edges: np.ndarray) -> list[np.ndarray]:
    return [values[start:stop] for start, stop in pairwise(edges.tolist())]
