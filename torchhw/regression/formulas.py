"""Inputs that are formulas of a table's columns, such as `log(x)`, `x^2` and `x*z`.

The columns that the formulas read are the *sources*. `Formulas` turns rows of sources into the rows that are
fitted, both for the fit and for every prediction, and a formula is one more column of numbers there.

A category may be a factor of a product. That product gives a column for each level, with the level's
indicator in the category's place. The base level gets none if the product without the category is an input
too, which then stands for it. Under ridge it always gets one, so that all levels are penalised alike. Either
way, predictions do not depend on which level is the base.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import NamedTuple

import numpy as np

from torchhw.errors import InputError
from torchhw.formula import Formula
from torchhw.regression.columns import Columns, Level, Schema, label
from torchhw.regression.polynomials import MAX_FITTED_TERMS
from torchhw.regression.settings import Settings


class _Column(NamedTuple):
    name: str
    source: int | Formula  # the place of a source that is used as it is, or a formula
    codes: Mapping[str, int]  # for each category in the formula, the level that this column is for
    in_equation: str = ""


def without_value(
    formula: Formula, numbers: Mapping[str, np.ndarray], is_usable: np.ndarray
) -> dict[int, str]:
    """Those of the usable rows in which a formula is not finite, and why. `numbers` lacks the categories."""
    values = formula(*(numbers.get(name, 1.0) for name in formula.variables))
    rows = np.flatnonzero(is_usable & ~np.isfinite(values))
    names = [name for name in formula.variables if name in numbers]
    cells = zip(*([f"{name} is {x:.6g}" for x in numbers[name][rows].tolist()] for name in names))
    return {
        row: f"{formula.text} has no value where {' and '.join(own)}"
        for row, own in zip(rows.tolist(), cells)
    }


@dataclass(frozen=True, eq=False)
class Formulas:
    """How the fitted columns are made from the sources.

    Attributes:
        sources: The sources' names and levels.
        inputs: For each input, the place of a source or the text of a formula.
        settings: Those of the fit.
    """

    sources: Schema
    inputs: list[int | str]
    settings: Settings

    @cached_property
    def _names(self) -> tuple[str, ...]:
        return self.sources.names or ()

    @cached_property
    def _levels(self) -> dict[str, Sequence[Level]]:
        return {self._names[place]: levels for place, levels in self.sources.levels.items()}

    @cached_property
    def _parsed(self) -> list[int | Formula]:
        return [each if isinstance(each, int) else Formula.parse(each, self._names) for each in self.inputs]

    @cached_property
    def _columns(self) -> list[_Column]:
        names, columns = self._names, list[_Column]()
        products = [[names[each]] if isinstance(each, int) else sorted(each.factors) for each in self._parsed]
        for each in self._parsed:
            columns += (
                [_Column(names[each], each, {})] if isinstance(each, int) else self._expand(each, products)
            )
        return columns

    def _expand(self, formula: Formula, products: list[list[str]]) -> Iterator[_Column]:
        """Yield a column for each combination of the levels of the formula's categories."""
        variables = [word for word in formula.words if word in formula.variables]  # in the order typed
        levels = {name: self._levels[name] for name in variables if name in self._levels}
        spans = []
        for name, own in levels.items():
            if name not in formula.factors or formula.postfix.count(name) > 1:
                raise InputError(
                    f"{name} is a category, so {formula.text} has no value: a category can only be one "
                    f"factor of a product, as in x*{name}"
                )
            has_base = sorted(each for each in formula.factors if each != name) in products
            spans.append(range(int(has_base and not self.settings.ridge), len(own)))
        if (count := math.prod(map(len, spans))) > MAX_FITTED_TERMS:
            raise InputError(f"{formula.text} makes {count:,} terms; the limit is {MAX_FITTED_TERMS:,}")
        for chosen in product(*spans):
            codes = dict(zip(levels, chosen))
            indicators = {name: f"{name}={label(levels[name][code])}" for name, code in codes.items()}
            name = "*".join(indicators.get(each, each) for each in formula.factors)
            spelled = " * ".join(
                f"({indicators[each]})" if each in codes else each for each in formula.factors
            )
            if self.settings.degree != 1 and not formula.is_call:  # its powers may be taken
                name, spelled = f"({name})", f"({spelled})"
            elif not formula.is_product:
                spelled = f"({spelled})"
            yield _Column(name, formula, codes, spelled)

    @property
    def in_equation(self) -> dict[str, str]:
        """How an equation writes each column that a formula made, by its name."""
        return {column.name: column.in_equation for column in self._columns if column.in_equation}

    @property
    def origins(self) -> list[str]:
        """For each column, the one source that it is made of, or else its formula."""
        sources = (column.source for column in self._columns)
        return [
            self._names[x] if isinstance(x, int) else x.variables[0] if len(x.variables) == 1 else x.text
            for x in sources
        ]

    @property
    def without_base(self) -> list[str]:
        """The categories that occur only in products with a column for every level."""
        firsts = {column.source: column for column in reversed(self._columns)}.values()
        with_base = {name for first in firsts for name, code in first.codes.items() if code}
        with_base |= {first.name for first in firsts if isinstance(first.source, int)}
        return [name for name in self._levels if name not in with_base]

    @cached_property
    def schema(self) -> Schema:
        """That of the fitted columns."""
        kept = {
            place: each.source for place, each in enumerate(self._columns) if isinstance(each.source, int)
        }
        levels = {place: self.sources.levels[at] for place, at in kept.items() if at in self.sources.levels}
        return Schema(
            width=len(self._columns),
            names=tuple(column.name for column in self._columns),
            levels=levels,
            dates=frozenset(place for place, at in kept.items() if at in self.sources.dates),
            bases={place: label(each[0]) for place, each in levels.items()},
        )

    def compute(self, sources: np.ndarray) -> np.ndarray:
        """The fitted columns, from a matrix with the codes of `sources`."""
        values, by_name = np.empty((len(self._columns), len(sources))), dict(zip(self._names, sources.T))
        for out, (_, source, codes, _) in zip(values, self._columns):
            if isinstance(source, int):
                out[:] = sources[:, source]
            else:
                indicators = {name: 1.0 * (by_name[name] == code) for name, code in codes.items()}
                out[:] = source(*(indicators.get(name, by_name[name]) for name in source.variables))
        return values.T

    def apply(self, rows: Columns) -> Columns:
        """`compute` for rows with codes of their own."""
        return Columns(self.compute(rows.recoded(self.sources).values), self.schema)

    def undefined(self, sources: np.ndarray) -> dict[int, str]:
        """The rows with all their sources but without a value for some formula, and why."""
        reasons, is_whole = dict[int, str](), np.isfinite(sources).all(axis=1)
        numbers = {name: each for name, each in zip(self._names, sources.T) if name not in self._levels}
        for formula in self._parsed:
            if isinstance(formula, Formula):
                reasons = without_value(formula, numbers, is_whole) | reasons
        return reasons
