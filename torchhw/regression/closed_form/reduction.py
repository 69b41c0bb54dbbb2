"""One pass over a stream of batches, which leaves a triangle for each fold and one for the held-out rows.

The basis cannot wait for all the rows. It starts from the first batch, and whenever a new level appears or
the rows have drifted from its centres, the triangles are changed to a better one. Ranks combine the same way.
"""

from collections.abc import Callable, Iterable
from functools import reduce
from operator import add

import numpy as np

from torchhw.errors import InputError
from torchhw.regression.batches import HELD_OUT, Batch
from torchhw.regression.closed_form.extent import Extent
from torchhw.regression.closed_form.triangle import Coordinates, Triangle
from torchhw.regression.columns import Schema
from torchhw.regression.polynomials.scaled import Basis
from torchhw.regression.together import gather
from torchhw.runtime.ranks import ALONE, Ranks

_MOST_REFINED_CELLS = 20_000  # of the terms: extended precision is slow

DegreeFor = Callable[[Schema], int]  # the highest degree to keep, which may only fall as levels are added


class NotFiniteError(InputError):
    """A triangle is not finite. A caller that still has the rows can tell why."""


class Reduction:
    """The rows so far. Its memory does not grow with their number.

    Attributes:
        triangles: Each part's, all in `coordinates`.
        few_batches: All the batches, while they are few enough to refine a solution on. Otherwise none.
    """

    def __init__(self, batch: Batch, degree_for: DegreeFor, centred: bool) -> None:
        self._degree_for, self._centred = degree_for, centred
        self._extent = self._extent_of(batch)
        self._centre_on(batch.inputs.own_schema())
        self.triangles: dict[int, Triangle] = {}
        self.few_batches: list[Batch] = []
        self._absorb(batch)

    def add(self, batch: Batch) -> None:
        self._make_room(batch.inputs.own_schema(), self._extent_of(batch))
        self._absorb(batch)

    def merge(self, other: "Reduction") -> None:
        self._make_room(other.coordinates.schema, other._extent)
        self._add_triangles(_changed(other.triangles, other.coordinates, self.coordinates))
        self._keep_if_few(other.few_batches)

    @property
    def folds(self) -> dict[int, Triangle]:
        return {part: each for part, each in sorted(self.triangles.items()) if part != HELD_OUT}

    def training(self) -> Triangle:
        return reduce(add, self.folds.values())

    def _extent_of(self, batch: Batch) -> Extent:
        extent = Extent.of(batch.inputs.values, batch.targets, self._centred)
        return extent.as_codes(list(batch.inputs.schema.levels)) if batch.inputs.schema.levels else extent

    def _centre_on(self, schema: Schema) -> None:
        self._centred_on = extent = self._extent
        basis = Basis(extent.centres[:-1], extent.scales[:-1], self._degree_for(schema), schema.indicators)
        self.coordinates = Coordinates(schema, basis, float(extent.centres[-1]))

    def _make_room(self, schema: Schema, extent: Extent) -> None:
        old = self.coordinates
        schema, self._extent = old.schema.joined(schema), self._extent.joined(extent)
        if schema != old.schema or self._extent.is_far_from(self._centred_on):
            self._centre_on(schema)
            self.triangles = _changed(self.triangles, old, self.coordinates)

    def _absorb(self, batch: Batch) -> None:
        parts = [0] if batch.parts is None else np.unique(batch.parts).tolist()
        self._add_triangles({part: Triangle.of(batch.part(part), self.coordinates) for part in parts})
        self._keep_if_few([batch])

    def _add_triangles(self, triangles: dict[int, Triangle]) -> None:
        for part, each in triangles.items():
            self.triangles[part] = self.triangles[part] + each if part in self.triangles else each

    def _keep_if_few(self, batches: list[Batch]) -> None:
        are_few = self._extent.rows * len(self.coordinates.basis.terms) <= _MOST_REFINED_CELLS
        kept = [*self.few_batches, *batches]
        are_all = sum(map(len, kept)) == self._extent.rows
        # Copies, since a stream may use its arrays again.
        copies = (batch.take(np.arange(len(batch))) for batch in batches)
        self.few_batches = [*self.few_batches, *copies] if are_few and are_all else []


def _changed(triangles: dict[int, Triangle], old: Coordinates, new: Coordinates) -> dict[int, Triangle]:
    change = old.change_to(new)
    return {part: each.changed(new, change) for part, each in triangles.items()}


def reduce_batches(
    batches: Iterable[Batch], degree_for: DegreeFor, centred: bool, ranks: Ranks = ALONE
) -> Reduction:
    """Each rank gives its own rows, which may be none, and gets the reduction of all the ranks' rows."""
    own = None
    for batch in filter(len, batches):
        if own is None:
            own = Reduction(batch, degree_for, centred)
        else:
            own.add(batch)
    reductions = [each for each in gather(ranks, own) if each is not None]
    if not any(each.folds for each in reductions):
        raise InputError("there are no rows to fit")
    whole, *others = reductions
    for other in others:
        whole.merge(other)
    if not all(np.isfinite(each.upper).all() for each in whole.triangles.values()):
        degree = whole.coordinates.basis.degree
        raise NotFiniteError(
            f"a value is missing or infinite, or the terms of degree {degree} overflow float64; "
            "lower the degree"
        )
    return whole
