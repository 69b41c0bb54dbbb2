"""Fitting the sparse model piece by piece.

The shared weights are set first (shared.py). Each piece is then counted (counting.py), given its penalties
(penalty.py), trained for all its steps while it is in the cache, and put away (joining.py). Nothing passes
between pieces, so threads and ranks just take some each, and their number changes no result.
"""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from torchhw.lm.features import BEFORE_LAST, DEFAULT_CONTEXT, Block, context_of
from torchhw.lm.sparse import shared as closed
from torchhw.lm.sparse.compiled import CompiledPiece
from torchhw.lm.sparse.counting import Text, count_tree
from torchhw.lm.sparse.joining import FinishedPieces, Parts, tree_parts
from torchhw.lm.sparse.penalty import penalties, roles_of
from torchhw.lm.sparse.piece import by_level, on_other_text, piece_of
from torchhw.lm.sparse.shared import Pairs, Shared, Statistics
from torchhw.runtime.ranks import Ranks
from torchhw.runtime.threads import from_both_ends, thread_count

# The events of a piece. On the CPU its arrays then stay in the cache, and on a GPU they fill it.
_PIECE_ON_THE_CPU, _PIECE_IN_TENSORS = 2**14, 2**22
FEWEST_STEPS, MOST_STEPS = 24, 250
WEIGHT_UPDATES = 60_000_000  # weights × steps: a small model can afford more steps, and characters need them
_USUAL_NEW_SHARE = 0.8  # in prose, at least this share of the longest n-grams are first occurrences
_LR, _LAST_LR_TIMES_STEPS = 1.1, 13  # the step size decays to lr times the second, over the number of steps


class Schedule(NamedTuple):
    lr: float
    steps: int
    decay: float

    @classmethod
    def of(cls, lr: float, steps: int, last_lr_times_steps: float) -> "Schedule":
        return cls(lr, steps, math.log(max(1, steps / last_lr_times_steps)) / max(1, steps))

    @property
    def lrs(self) -> np.ndarray:
        return np.asarray(self.lr * np.exp(-self.decay * np.arange(1, self.steps + 1)))

    @property
    def validated_steps(self) -> list[int]:
        """The steps, ten at most, after which a validation text is scored."""
        return [*range(0, self.steps, max(1, math.ceil(self.steps / 9))), self.steps]


def schedule_for(
    statistics: Statistics, blocks: tuple[Block, ...], lr: float | None, steps: int | None
) -> Schedule:
    """Choose the step size and the number of steps, unless they are given.

    The weights of all blocks move the same logit, so a longer context needs smaller steps and more of them. A
    text that often repeats itself, such as letters or copied lines, has larger weights to reach, and gets up
    to twice the steps. So does a model without cross terms, because its steps take half as long.
    """
    stretch = max(1.0, context_of(blocks) / DEFAULT_CONTEXT)
    if steps is None:
        new_share = max(1, statistics.entries[-1]) / statistics.counts.sum()
        slowness = min(max(1, _USUAL_NEW_SHARE / new_share), 2) if BEFORE_LAST in blocks else 2
        affordable = WEIGHT_UPDATES // sum(statistics.entries)
        steps = min(max(affordable, round(FEWEST_STEPS * stretch * slowness)), MOST_STEPS)
    return Schedule.of(_LR / math.sqrt(stretch) if lr is None else lr, steps, _LAST_LR_TIMES_STEPS)


class Problem:
    """A text with its shared weights set, from which each piece can be made."""

    def __init__(
        self,
        ids: np.ndarray,
        size: int,
        blocks: tuple[Block, ...],
        prune: tuple[int, ...],
        calibrate: Callable[..., np.ndarray],
    ) -> None:
        self.text, self.blocks, self.prune = Text(ids, size), blocks, prune
        bigrams = Pairs.of(self.text)
        self.statistics = closed.statistics_of(self.text, bigrams, context_of(blocks))
        skips = closed.skips_of(self.text, bigrams, 1 + prune[1]) if BEFORE_LAST in blocks else None
        del bigrams
        form = closed.CLOSED_FORMS[closed.closed_form_name(blocks)]
        weights = closed.closed_form(form, self.statistics, skips, calibrate)
        counts = np.concatenate(
            [self.statistics.counts, *([skips.counts] if skips else [])], dtype=np.float64
        )
        self.shared_logits = float(np.multiply(counts, weights, out=counts).sum())
        del counts
        rows = closed.shared_rows(size, skips)
        del skips
        self.shared = Shared.of(rows, weights)
        self.roles = [roles_of(length, blocks) for length in range(1, context_of(blocks) + 1)]

    def train_piece(
        self, tokens: slice, schedule: Schedule, penalty: float, valid: Text | None, kind: Callable[..., Any]
    ) -> tuple[Parts, list[float], list[float]]:
        """The finished piece, and its share of the summed loss on the text and on `valid`."""
        levels = count_tree(self.text, tokens, self.blocks, self.prune)
        parts, strengths = tree_parts(levels), penalties(levels, self.statistics, self.roles, penalty)
        piece = piece_of(levels, self.shared.rows)
        held_out = valid and kind(on_other_text(piece, levels, self.shared.rows, valid), self.shared)
        del levels  # the most frequent token's piece sets the peak of memory
        trained, edges = kind(piece, self.shared, strengths), (piece.entry_edges, piece.node_edges)
        del piece, strengths
        losses, valid_losses, lrs = [math.nan], [], schedule.lrs
        for step in schedule.validated_steps if held_out else [schedule.steps]:
            losses[-1:] = trained.train(lrs[len(losses) - 1 : step]).tolist()
            if held_out:
                valid_losses.append(held_out.loss_at(trained.weights))
        parts |= {
            "weight": by_level(trained.weights, edges[0]),
            "totals": by_level(trained.normalisers, edges[1]),
        }
        return parts, losses, valid_losses


class Curves(NamedTuple):
    """The mean loss before each step and after the last, and that on `valid` at the `validated_steps`."""

    training: np.ndarray
    validation: np.ndarray


def train_pieces(
    problem: Problem,
    schedule: Schedule,
    penalty: float,
    valid_ids: np.ndarray | None,
    in_tensors: Callable[..., Any] | None,
    ranks: Ranks,
    folder: Path | None,
    report: Callable[[int, int, float], None],
) -> tuple[FinishedPieces, Curves]:
    """Train every piece. `report` hears how many of this rank's are done, of how many, and a rough loss.

    `in_tensors` makes a `TensorPiece`. Without it the CPU's kernel is used.
    """
    text, shared = problem.text, problem.shared
    valid = None if valid_ids is None else Text(valid_ids, text.size)
    finished = FinishedPieces.under(
        *shared.rows[:2],
        context_of(problem.blocks),
        folder,
        weight=shared.weights,
        totals=shared.normalisers.astype(np.float32),
    )
    ranges = text.ranges(_PIECE_IN_TENSORS if in_tensors else _PIECE_ON_THE_CPU)
    own = range(ranks.rank, len(ranges), ranks.size)

    def train(number: int) -> list[list[float]]:
        parts, *curves = problem.train_piece(
            ranges[number], schedule, penalty, valid, in_tensors or CompiledPiece
        )
        finished.put(number, parts)
        return curves

    def report_loss(done: dict[int, list[list[float]]]) -> None:
        events = max(1, sum(len(text.events(ranges[own[position]])) for position in done))
        loss = sum(curve[-1] for curve, _ in done.values()) / events
        report(len(done), len(own), loss - problem.shared_logits / len(text.ids))

    losses = dict(zip(own, from_both_ends(train, own, 1 if in_tensors else thread_count(), report_loss)))
    for first in range(0, len(ranges) if ranks.size > 1 else 0, ranks.size):
        number = first + ranks.rank
        for other, parts, curves in filter(
            None, ranks.gather((number, finished.parts_of(number), losses[number]) if number in own else None)
        ):
            if other != number:
                finished.put(other, parts)
                losses[other] = curves
    with np.errstate(invalid="ignore"):
        training, validation = (
            np.sum(each, axis=0) for each in zip(*(losses[x] for x in range(len(ranges))))
        )
    if valid:
        entries = closed.shared_entries(shared.rows, valid.ids)
        validation = (validation - shared.weights[entries[entries >= 0]].sum(dtype=float)) / len(valid.ids)
    return finished, Curves((training - problem.shared_logits) / len(text.ids), validation)
