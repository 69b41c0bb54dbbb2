"""Further passes over the rows, for what one R factor cannot give.

Newton's method needs a pass for each step, and robust standard errors need one more. A stream can be read
only once, so `Spool` writes it to a temporary file on the first pass. `OwnRows` makes the other passes.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import reduce
from typing import IO, NamedTuple

import numpy as np

from torchhw.regression.basis import Basis
from torchhw.regression.batches import HELD_OUT, Batch
from torchhw.regression.closed_form.qr import stacked, tall_qr
from torchhw.regression.columns import Columns, Schema
from torchhw.regression.losses import Loss, root_mean_square
from torchhw.regression.together import gather
from torchhw.runtime.ranks import Ranks

_Pair = tuple[np.ndarray, np.ndarray]
# Takes a block's terms, of shape (terms, rows), its targets and its row weights. Returns a factor for each
# row, and a vector of sums over the rows.
Weigh = Callable[[np.ndarray, np.ndarray, np.ndarray], _Pair]


class Spool:
    """Batches that wait in a file, so that they can be read many times without being kept in memory."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._batches: list[tuple[Schema, int, bool]] = []  # each one's schema and rows, and if it has parts

    def record(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Yield the batches, and write each to the file on the way."""
        for batch in filter(len, batches):
            parts = [] if batch.parts is None else [batch.parts]
            for array in (batch.inputs.values.T, batch.targets, _weights_of(batch), *parts):
                self._file.write(np.ascontiguousarray(array, np.float64).reshape(-1).data.cast("B"))
            self._batches.append((batch.inputs.schema, len(batch), bool(parts)))
            yield batch

    def __iter__(self) -> Iterator[Batch]:
        self._file.seek(0)
        for schema, rows, has_parts in self._batches:
            cells = np.empty((schema.width + 2 + has_parts, rows))
            self._file.readinto(cells.data.cast("B"))  # type: ignore[attr-defined]
            targets, weights, *parts = cells[schema.width :]
            yield Batch(Columns(cells[: schema.width].T, schema), targets, weights, *parts)


def _weights_of(batch: Batch) -> np.ndarray:
    return np.ones(len(batch)) if batch.weights is None else batch.weights


class Misfit(NamedTuple):
    """How far the predictions of some weights are from the targets."""

    loss: float
    deviation: float  # the root of the mean squared residual
    gradient: np.ndarray  # the gradient of the mean loss
    pearson: float = 0.0  # for counts, the weighted sum of (y - mean)² / mean


class Totals(NamedTuple):
    """Sums over the training rows that depend on no fit. A row has the weight c and the exposure t."""

    weight: float = 0.0  # Σ c
    log_weights: float = 0.0  # Σ log c
    weighted: float = 0.0  # how many rows have a weight other than 1
    exposed: float = 0.0  # how many have an exposure
    least_loss: float = 0.0  # a likelihood's summed loss, if every prediction were perfect
    constant: float = 0.0  # what the Poisson loss leaves out of the log-likelihood: Σ c (y log t - log y!)

    @classmethod
    def of(cls, batch: Batch, loss: Loss) -> "Totals":
        if batch.weights is None and not loss.is_likelihood:
            return cls(len(batch) if batch.parts is None else float(np.sum(batch.parts != HELD_OUT)))
        rows = batch.training()
        exposures = 1.0 if rows.exposures is None else rows.exposures
        weights, least_loss, constant = _weights_of(rows) / exposures, 0.0, 0.0
        if loss.is_likelihood:
            # A dot product would wake BLAS's threads, which then spin on the cores that the fit needs.
            least_loss = np.sum(loss.least_values(rows.targets) * _weights_of(rows))
        if loss.is_likelihood and not loss.logistic:
            from scipy.special import gammaln

            counts = rows.targets * exposures
            constant = np.sum((counts * np.log(exposures) - gammaln(counts + 1)) * weights)
        weighted, exposed = float(np.sum(weights != 1)), 0 if rows.exposures is None else len(rows)
        log_weights = np.log(weights).sum() if weighted else 0
        return cls(weights.sum(), log_weights, weighted, exposed, least_loss, constant)


@dataclass(frozen=True)
class OwnRows:
    """This rank's rows, by default those that are not held out. A pass gives the result for all the ranks."""

    batches: Iterable[Batch]  # they can be read any number of times
    schema: Schema
    ranks: Ranks
    select: Callable[[Batch], Batch] = Batch.training

    def part(self, number: int) -> "OwnRows":
        return replace(self, select=lambda batch: batch.part(number))

    def without(self, fold: int = HELD_OUT) -> "OwnRows":
        return replace(self, select=lambda batch: batch.training(fold))

    def __iter__(self) -> Iterator[Batch]:
        for batch in filter(len, map(self.select, self.batches)):
            yield Batch(batch.inputs.recoded(self.schema), batch.targets, _weights_of(batch))

    def blocks(self, basis: Basis) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Yield the terms, targets and weights of a block of this rank's rows at a time."""
        for batch in self:
            part = slice(0, 0)
            for terms in basis.blocks(batch.inputs.values):
                part = slice(part.stop, part.stop + terms.shape[1])
                yield terms, batch.targets[part], _weights_of(batch)[part]

    def measure(self, basis: Basis, weights: np.ndarray, loss: Loss, root_weight: float) -> Misfit:
        """Measure any loss. `root_weight` is the square root of these rows' total weight."""
        total, deviation, pearson, gradient = 0.0, 0.0, 0.0, np.zeros(len(weights))
        with np.errstate(all="ignore"):
            for terms, targets, row_weights in self.blocks(basis):
                linear, shares = weights @ terms, row_weights / root_weight**2
                total += loss.value(linear, targets) @ shares
                gradient += terms @ (loss.slope(linear, targets) * shares)
                means = loss.predict(linear)
                of_block = root_mean_square(means - targets, row_weights)
                if loss.is_likelihood and not loss.logistic:
                    pearson += np.nan_to_num(np.square(means - targets) / means) @ row_weights
                deviation = math.hypot(deviation, of_block * math.sqrt(shares.sum()))
            own = (total, deviation, gradient, pearson)
            totals, deviations, gradients, pearsons = zip(*gather(self.ranks, own))
            gradient = np.sum(gradients, axis=0)
            return Misfit(float(sum(totals)), math.hypot(*deviations), gradient, float(sum(pearsons)))

    def weighted_qr(self, basis: Basis, weigh: Weigh) -> _Pair:
        """The R factor of the terms, each row multiplied by its factor from `weigh`, and `weigh`'s sums."""
        count = len(basis.terms)

        def of_batch(batch: Batch) -> _Pair:
            sums = {}  # by the block's first row, so that the threads' timing cannot change the rounding

            def fill(part: slice, block: np.ndarray) -> None:
                basis.expand(batch.inputs.values[part], block)
                with np.errstate(all="ignore"):  # a step that overflows will be shortened
                    factors, sums[part.start] = weigh(block, batch.targets[part], _weights_of(batch)[part])
                    block *= factors

            upper = tall_qr(fill, len(batch), count)
            return upper, np.sum([sums[start] for start in sorted(sums)], axis=0)

        def add(one: _Pair, other: _Pair) -> _Pair:
            return stacked(one[0], other[0]), one[1] + other[1]

        with np.errstate(all="ignore"):
            own = reduce(add, map(of_batch, self), (np.zeros((count, count)), np.zeros(1)))
            return reduce(add, gather(self.ranks, own))
