"""Batches of rows to fit, and their division into *parts*: the held-out rows and the folds."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np

from torchhw.errors import InputError
from torchhw.regression.columns import Columns, Schema, columns_to_fit
from torchhw.regression.inputs import (
    as_row_weights,
    as_vector,
    require_finite,
    require_row_weights,
    require_same_order,
)

HELD_OUT = -1  # the number of the part that is scored but not fitted; the folds count from 0
EXPOSURE_RULE = "an exposure cannot be negative, or 0 beside a count above 0"


@dataclass(frozen=True, eq=False)
class Batch:
    """Some rows for `Regressor.fit_batches`. Each batch may list its own levels, in any order.

    Attributes:
        inputs: X, as numbers and codes.
        targets: y, in float64.
        weights: Each row's weight. By default 1.
        parts: For each row, -1 if it is held out, and otherwise its fold. By default 0.
        is_dealt: Whether `parts` already assigns the folds. If not, the fit assigns them at random.
        exposures: Each count's exposure t, if it has one. The targets are then y / t, and the weights have
            been multiplied by t, which gives the same Poisson loss as the mean t exp(z) does.

    Example:
        >>> from torchhw.regression import Batch
        >>> batch = Batch.of([[1.5, 4], [2.5, 8]], [3, 5], names=["x", "gears"], categorical=["gears"])
        >>> batch.inputs.values.tolist(), batch.inputs.schema.levels
        ([[1.5, 0.0], [2.5, 1.0]], {1: [4.0, 8.0]})
    """

    inputs: Columns
    targets: np.ndarray
    weights: np.ndarray | None = None
    parts: np.ndarray | None = None
    is_dealt: bool = False
    exposures: np.ndarray | None = None

    @classmethod
    def of(
        cls,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        names: Sequence[str] | None = None,
        categorical: Sequence[str | int] = (),
        exposure: Any = None,
    ) -> "Batch":
        """Make a batch from the same arguments that `Regressor.fit` takes.

        Args:
            X: The inputs: a list, array, tensor or data frame.
            y: The targets.
            sample_weight: Each row's weight.
            names: The names of X's columns. By default a data frame's own.
            categorical: More columns to take as categories, by name or by position from 0.
            exposure: Each count's exposure.
        """
        inputs = columns_to_fit(X, names, categorical)
        require_same_order(X=X, y=y, sample_weight=sample_weight, exposure=exposure)
        rows = cls(inputs, as_vector(y, "y", len(inputs)), as_row_weights(sample_weight, len(inputs)))
        return (
            rows if exposure is None else with_exposures(rows, as_vector(exposure, "exposure", len(inputs)))
        )

    def __len__(self) -> int:
        return len(self.targets)

    def take(self, rows: slice | np.ndarray) -> "Batch":
        """Some of the rows.

        Args:
            rows: A slice, a mask, or an array of row numbers.
        """
        optional = (self.weights, self.parts, self.exposures)
        weights, parts, exposures = (None if each is None else each[rows] for each in optional)
        return Batch(self.inputs.take(rows), self.targets[rows], weights, parts, self.is_dealt, exposures)

    def counted(self) -> "Batch":
        """This batch without its rows of weight 0, which have no effect on a fit."""
        if self.weights is None:
            return self
        require_row_weights(self.weights)
        return self if self.weights.all() else self.take(self.weights > 0)

    def training(self, without: int = HELD_OUT) -> "Batch":
        """The rows that are not held out.

        Args:
            without: The number of a fold to leave out as well.
        """
        return self if self.parts is None else self.take((self.parts != HELD_OUT) & (self.parts != without))

    def part(self, number: int) -> "Batch":
        """The rows of one part.

        Args:
            number: A fold's number, or `HELD_OUT`.
        """
        if self.parts is None:
            return self.take(slice(None if number == 0 else 0))
        return self.take(self.parts == number)


def with_exposures(rows: Batch, exposures: np.ndarray) -> Batch:
    """The rows as rates. One with no exposure and no count says nothing, and gets the weight 0."""
    require_finite(exposure=exposures, y=rows.targets)
    if (is_impossible := impossible_exposures(exposures, rows.targets)).any():
        row = is_impossible.argmax()
        raise InputError(f"exposure is {exposures[row]:g} at row {row}, counting from 0, but {EXPOSURE_RULE}")
    rates, weights = (
        rows.targets / np.where(exposures, exposures, 1),
        1 if rows.weights is None else rows.weights,
    )
    return replace(rows, targets=rates, weights=weights * exposures, exposures=exposures)


def impossible_exposures(exposures: np.ndarray, counts: np.ndarray) -> np.ndarray:
    return np.asarray((exposures < 0) | ((exposures == 0) & (counts > 0)))


def joined(batches: Sequence[Batch]) -> Batch:
    """Concatenate one or more batches. The result lists only the levels that occur, sorted."""
    schema = reduce(Schema.joined, (batch.inputs.own_schema() for batch in batches))

    def chained(arrays: list[np.ndarray]) -> np.ndarray:
        return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)

    def optional(arrays: list[np.ndarray | None], default: float) -> np.ndarray | None:
        if all(array is None for array in arrays):
            return None
        return chained([np.full(len(b), default) if a is None else a for a, b in zip(arrays, batches)])

    return Batch(
        Columns(chained([batch.inputs.recoded(schema).values for batch in batches]), schema),
        chained([batch.targets for batch in batches]),
        optional([batch.weights for batch in batches], 1.0),
        optional([batch.parts for batch in batches], 0),
        all(batch.is_dealt for batch in batches),
        optional([batch.exposures for batch in batches], 1.0),
    )


def deal_folds(batches: Iterable[Batch], folds: int, random: np.random.Generator) -> Iterator[Batch]:
    """Assign the training rows to folds at random, so that the folds' sizes differ by at most 1."""
    dealt = 0
    for batch in batches:
        if batch.is_dealt:
            yield batch
            continue
        parts = np.zeros(len(batch), np.intp) if batch.parts is None else batch.parts.copy()
        training = np.flatnonzero(parts != HELD_OUT)
        parts[training] = (dealt + random.permutation(len(training))) % folds
        dealt += len(training)
        yield replace(batch, parts=parts)
