"""The sparse model's softmax on the CPU: it cuts the tree into pieces, and deals them out to threads."""

import numpy as np

from torchhw.lm.sparse.counting import Tally
from torchhw.lm.sparse.gradient import Observed, Slopes, backward_shared, both_passes
from torchhw.lm.sparse.links import Links, cross_terms
from torchhw.lm.sparse.normalisers import LEVEL, Sums, Tree, find_totals, forward_shared
from torchhw.lm.sparse.sorted_rows import Overlap
from torchhw.lm.sparse.trie import LAST_LEVEL, PAIR_LEVEL, Index, Trie
from torchhw.runtime.ranks import ALONE, Ranks
from torchhw.runtime.threads import in_parallel, over_ranges, thread_count

_PIECE_SIZE = 16_384  # entries and nodes: few enough to stay in cache from the forward pass to the backward
_MOST_THREADS = 8  # each needs its own copy of the shared entries' sums
_WEIGHTS_PER_THREAD = 200_000  # for their exponentials
_ENTRY_COST = 2  # an entry takes about twice as long as a node or a cross term
_NO_CROSS_TERMS = Overlap(*np.zeros((3, 0), Index))


class Softmax:
    """The totals, loss and gradient of the contexts whose last token is in `own`, by default all."""

    def __init__(self, trie: Trie, links: Links, own: slice | None = None) -> None:
        levels = trie.levels(own or slice(0, trie.vocab_size))
        pairs = trie.children(levels[LAST_LEVEL])
        cross = cross_terms(trie, links, pairs) if trie.has_skips else _NO_CROSS_TERMS
        self.tree = Tree(trie, links, cross, np.uint64(pairs.start))
        pieces = _pieces(trie, levels)
        self.pieces_by_thread = _balanced(self.tree, pieces)
        # Pages that are never written, such as those of the skip entries' masses, take no memory.
        nodes = int((pieces["end_node"] - pieces["node_shift"]).max(initial=trie.skip_nodes.stop))
        entries = int((pieces["end_entry"] - pieces["entry_shift"]).max(initial=trie.shared_entries.stop))
        threads = self.pieces_by_thread
        self.sums = [Sums(np.empty(entries), np.empty(entries), np.empty(nodes)) for _ in threads]
        self.slopes = [Slopes(np.empty(nodes), np.empty(entries), np.empty(entries)) for _ in threads]

    def totals(self, weights: np.ndarray) -> np.ndarray:
        """Each node's total, in the weights' dtype. A skip node's is only the sum of its gains."""
        trie, factors = self.tree.trie, self._start(weights)
        totals = np.zeros(len(trie.tokens), weights.dtype)
        totals[: trie.skip_nodes.stop] = self.sums[0].totals[: trie.skip_nodes.stop]

        def work(thread: int) -> None:
            find_totals(self.tree, self.pieces_by_thread[thread], factors, self.sums[thread], totals)

        in_parallel(work, len(self.sums))
        return totals

    def loss_and_gradient(
        self, weights: np.ndarray, tally: Tally, ranks: Ranks = ALONE, exchange: bool = False
    ) -> tuple[float, np.ndarray]:
        """This rank's term of the mean loss, and a gradient that holds for the shared and own entries.

        With `exchange` the ranks add up their shared sums, and the gradient is that of the whole loss.
        """
        trie, text = self.tree.trie, Observed(tally.entries, tally.endings, tally.events)
        factors = self._start(weights)
        shared = [
            (each.rates[: trie.skip_nodes.stop], each.passed[trie.shared_entries]) for each in self.slopes
        ]

        def work(thread: int) -> float:
            for array in shared[thread]:
                array.fill(0.0)
            pieces, sums, slopes = self.pieces_by_thread[thread], self.sums[thread], self.slopes[thread]
            return both_passes(self.tree, text, pieces, weights, factors, sums, slopes)

        loss = sum(in_parallel(work, len(self.sums)))
        for other in shared[1:]:
            for total, part in zip(shared[0], other):
                total += part
        if exchange:
            ranks.add_up(*shared[0])
        share = 1.0 if exchange else 1 / ranks.size
        loss += backward_shared(trie, text, weights, factors, self.slopes[0], share) / ranks.size
        return loss / tally.events, factors

    def _start(self, weights: np.ndarray) -> np.ndarray:
        """The factors, with every thread's shared slots filled in."""
        trie, factors = self.tree.trie, np.empty_like(weights)

        def exponentiate(start: int, stop: int) -> None:
            with np.errstate(all="ignore"):  # a diverged run is found by its loss
                np.exp(weights[start:stop], out=factors[start:stop])

        over_ranges(exponentiate, len(weights), _WEIGHTS_PER_THREAD)
        first, *others = self.sums
        forward_shared(trie, factors, first)
        for other in others:
            other.masses[: trie.vocab_size] = first.masses[: trie.vocab_size]
            other.totals[: trie.skip_nodes.stop] = first.totals[: trie.skip_nodes.stop]
        return factors


def _pieces(trie: Trie, levels: list[slice]) -> np.ndarray:
    """A row of LEVEL for each piece."""
    firsts = [np.arange(levels[LAST_LEVEL].start, levels[LAST_LEVEL].stop + 1)]  # under each last token
    while len(firsts) < len(levels):
        firsts.append(trie.child_starts.take(firsts[-1], mode="clip").astype(np.int64))
    work_before = np.sum([nodes + trie.entry_starts[nodes] for nodes in firsts], axis=0)
    cuts = np.searchsorted(work_before, np.arange(work_before[0], work_before[-1], _PIECE_SIZE))
    cuts = np.unique([0, *cuts, len(work_before) - 1])
    node_edges = np.column_stack([nodes[cuts] for nodes in firsts])

    pieces = np.zeros((len(cuts) - 1, len(levels)), LEVEL)
    for kind, edges, shared in (
        ("node", node_edges, trie.skip_nodes.stop),
        ("entry", trie.entry_starts[node_edges].astype(np.int64), trie.shared_entries.stop),
    ):
        first, end = edges[:-1], edges[1:]
        shift = end - (shared + np.cumsum(end - first, axis=1))
        pieces[f"first_{kind}"], pieces[f"end_{kind}"], pieces[f"{kind}_shift"] = first, end, shift
        pieces[f"parent_{kind}_shift"][:, PAIR_LEVEL:] = shift[:, :-1]  # a last node's parent is the root
    last_entries = trie.entries(trie.last_nodes)
    if last_entries.start == last_entries.stop:  # "outer", whose pairs' entries hang from the root's
        pieces["parent_entry_shift"] = 0
    return pieces


def _balanced(tree: Tree, pieces: np.ndarray) -> list[np.ndarray]:
    """The costliest piece that is left goes to the thread with the least work."""
    nodes, entries = pieces["end_node"] - pieces["first_node"], pieces["end_entry"] - pieces["first_entry"]
    costs = (nodes + _ENTRY_COST * entries).sum(axis=1)
    if len(tree.cross.left):
        pairs, starts = pieces[:, PAIR_LEVEL], tree.cross.starts
        costs += starts[pairs["end_node"] - tree.first_pair] - starts[pairs["first_node"] - tree.first_pair]
    loads, owners = [0] * max(1, min(thread_count(), _MOST_THREADS, len(pieces))), np.zeros(len(pieces), int)
    for piece in np.argsort(costs)[::-1].tolist():
        owners[piece] = lightest = loads.index(min(loads))
        loads[lightest] += int(costs[piece])
    return [pieces[owners == thread] for thread in range(len(loads))]
