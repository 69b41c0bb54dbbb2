"""A text's whole tree as one piece, for a `SparseLM`, whose shared weights are trained like the others."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from torchhw.lm.features import BEFORE_LAST, Block, context_of
from torchhw.lm.rows import Rows
from torchhw.lm.sparse.counting import Text, TreeLevel, count_tree
from torchhw.lm.sparse.joining import FinishedPieces, tree_parts
from torchhw.lm.sparse.shared import Pairs, shared_rows, skips_of
from torchhw.lm.sparse.trie import Trie


class WholeTree(NamedTuple):
    trie: Trie
    shared: Rows
    shared_counts: np.ndarray
    levels: list[TreeLevel]

    @classmethod
    def counted(
        cls, ids: np.ndarray, size: int, blocks: tuple[Block, ...], prune: Sequence[int] = (0, 0)
    ) -> "WholeTree":
        text = Text(ids, size)
        skips = skips_of(text, Pairs.of(text), 1 + prune[1]) if BEFORE_LAST in blocks else None
        shared, levels = shared_rows(size, skips), count_tree(text, slice(0, size), blocks, prune)
        finished = FinishedPieces.under(shared.starts, shared.values, context_of(blocks))
        finished.put(0, tree_parts(levels))
        counts = np.concatenate([np.bincount(ids, minlength=size), *([skips.counts] if skips else [])])
        return cls(Trie(**finished.arrays()), shared, counts, levels)

    @classmethod
    def uncounted(cls, trie: Trie) -> "WholeTree":
        """A saved tree, whose counts are unknown and so are 0."""
        from torchhw.lm.sparse.search import link  # this imports numba

        links, levels, nodes_above, entries_above = link(trie), [], 0, 0
        for nodes in trie.levels():
            entries = trie.entries(nodes)
            node_parents, entry_nodes, parents = (
                each.view(np.int32) - first
                for each, first in (
                    (links.node_parents[nodes], nodes_above),
                    (links.nodes[entries], nodes.start),
                    (links.parents[entries], entries_above),
                )
            )
            unknown = np.zeros_like(node_parents)
            by_entry = entry_nodes, trie.outcomes[entries], parents, np.zeros_like(parents)
            levels.append(TreeLevel(trie.tokens[nodes], node_parents, unknown, unknown, *by_entry))
            nodes_above, entries_above = nodes.start, entries.start
        outcomes = trie.outcomes[trie.shared_entries]
        shared = Rows.of(trie.entry_starts[: trie.skip_nodes.stop + 1], outcomes, trie.vocab_size)
        return cls(trie, shared, np.zeros(len(outcomes)), levels)
