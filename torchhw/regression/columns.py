"""Inputs of any kind as one matrix of numbers, with a schema that says what the numbers stand for.

A number is stored as it is, and a date as days since 1970-01-01. A category has a list of *levels*, its
distinct values, and a cell holds a *code*: the position of its level in that list. The first level is the
*base*, and each other level gets an indicator in the fit. A column's *place* is its position, from 0.

`columns_to_fit` and `columns_to_predict` convert data frames and arrays to this form. Text, booleans and
dates go through Arrow, which encodes them quickly.
"""

import unicodedata
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from numbers import Integral
from typing import Any

import numpy as np

from torchhw.errors import InputError
from torchhw.regression.errors import NotNumbersError
from torchhw.regression.inputs import (
    as_inputs,
    as_matrix,
    column_names,
    in_column_order,
    is_tensor,
    unmasked,
)

MAX_LEVELS = 1_000  # in one category, because every level adds a term
_MOST_LISTED = 8  # the most names that a message lists

Level = str | int | float | bool


def label(level: Level) -> str:
    """A level as text. Levels are matched by it, so 4, 4.0 and "4" are one level."""
    is_whole = isinstance(level, float) and level.is_integer()
    return str(int(level) if is_whole else level)


def listed(names: Sequence[str]) -> str:
    """Join names with commas for a message. A long list is cut short."""
    more = f" and {len(names) - _MOST_LISTED:,} more" if len(names) > _MOST_LISTED else ""
    return ", ".join(names[:_MOST_LISTED]) + more


def _in_sorted_order(levels: Iterable[Level], base: str | None) -> tuple[Level, ...]:
    """The distinct levels, sorted: the `base` if there is one, then numbers, then text."""
    distinct = {label(level): level for level in levels}.values()
    return tuple(sorted(distinct, key=lambda level: (label(level) != base, isinstance(level, str), level)))


@dataclass(frozen=True)
class Schema:
    """The names and kinds of a matrix's columns."""

    width: int
    names: tuple[str, ...] | None = None
    # Each category's levels, by its place.
    levels: Mapping[int, Sequence[Level]] = field(default_factory=dict)
    dates: frozenset[int] = frozenset()  # the places of the date columns
    # For a category whose base was chosen, the label of that level, by its place.
    bases: Mapping[int, str] = field(default_factory=dict)

    def name(self, place: int) -> str:
        return self.names[place] if self.names else f"x{place + 1}"

    @property
    def indicators(self) -> dict[int, int]:
        """The number of indicators of each category, by place: one for each level but the base."""
        return {place: len(levels) - 1 for place, levels in self.levels.items()}

    def variable_names(self) -> list[str]:
        """The name of each numeric column, and `column=level` for each indicator."""
        names = []
        for place in range(self.width):
            if place in self.levels:
                names += [f"{self.name(place)}={label(level)}" for level in self.levels[place][1:]]
            else:
                names.append(self.name(place))
        return names

    def look_alikes(self) -> Iterator[tuple[str, str, str]]:
        """Yield a category's name and two of its levels, if they differ only in case, spaces or a dot."""
        for place, levels in sorted(self.levels.items()):
            spellings: dict[str, str] = {}
            for text in (level for level in levels if isinstance(level, str)):
                key = "".join(unicodedata.normalize("NFKC", text).casefold().split()).rstrip(".")
                if spellings.setdefault(key, text) != text:
                    yield self.name(place), spellings[key], text
                    break

    def joined(self, other: "Schema") -> "Schema":
        """The same columns with the levels of both, sorted. The first level is the base."""
        if replace(self, levels={}) != replace(other, levels={}) or set(self.levels) != set(other.levels):
            raise InputError("every batch must have the same columns, of the same kinds")
        levels = {
            place: _in_sorted_order([*own, *other.levels[place]], self.bases.get(place))
            for place, own in self.levels.items()
        }
        for place, each in levels.items():
            if len(each) > MAX_LEVELS:
                raise InputError(
                    f"{self.name(place)} has more than {MAX_LEVELS:,} levels, the limit for a category. "
                    "Leave it out, or group its rare levels"
                )
        return replace(self, levels=levels)


@dataclass(frozen=True, eq=False)
class Columns:
    """Rows of inputs as a matrix of numbers, and the schema that explains them."""

    values: np.ndarray  # float64, of shape (rows, columns), in any memory order
    schema: Schema

    def __len__(self) -> int:
        return len(self.values)

    def take(self, rows: slice | np.ndarray) -> "Columns":
        return Columns(self.values[rows], self.schema)

    def codes(self, place: int) -> np.ndarray:
        return self.values[:, place].astype(np.intp)

    def require_level_in_each_row(self, place: int) -> None:
        if (is_missing := np.isnan(self.values[:, place])).any():
            name, row = self.schema.name(place), is_missing.argmax()
            raise InputError(f"{name} is missing at row {row}, counting from 0; drop or fill that row")

    def own_schema(self) -> Schema:
        """The schema with just the levels that occur in these rows, sorted."""
        levels = {}
        for place, declared in self.schema.levels.items():
            self.require_level_in_each_row(place)
            counts = np.bincount(self.codes(place), minlength=len(declared))
            levels[place] = list(compress(declared, counts.tolist()))
        if not levels:
            return self.schema
        occurring = replace(self.schema, levels=levels)
        return occurring.joined(occurring)

    def recoded(self, schema: Schema) -> "Columns":
        """The same rows with the codes of `schema`. A level that it lacks becomes NaN."""
        values = self.values
        for place, levels in schema.levels.items():
            own, wanted = [list(map(label, each)) for each in (self.schema.levels[place], levels)]
            if own != wanted:
                codes = {text: code for code, text in enumerate(wanted)}
                new_codes = np.array([*(codes.get(text, np.nan) for text in own), np.nan])
                values = values.copy(order="K") if values is self.values else values
                values[:, place] = new_codes[np.nan_to_num(values[:, place], nan=len(own)).astype(np.intp)]
        return Columns(values, schema)


def columns_to_fit(X: Any, names: Sequence[str] | None, categorical: Collection[str | int]) -> Columns:
    """Convert X for a fit. A column's type decides its kind, unless `categorical` lists the column."""
    cells = _cells(X, may_hold_text=bool(categorical))
    names = column_names(X) if names is None else list(names)
    if names is not None and len(names) != cells.shape[1]:
        raise InputError(f"there are {len(names)} names for {cells.shape[1]} columns")
    schema = Schema(cells.shape[1], None if names is None else tuple(names))
    return _encode(cells, schema, {_place(column, schema) for column in categorical})


def columns_to_predict(X: Any, fitted: Schema) -> Columns:
    """Convert X to the columns and codes of a fit. A data frame's columns are matched by name."""
    if not isinstance(X, Columns):
        cells = _cells(in_column_order(X, list(fitted.names)) if fitted.names else X, bool(fitted.levels))
        _require_width(cells.shape[1], fitted)
        X = _encode(cells, fitted, fitted.levels.keys(), is_fitted=True)
    _require_width(X.schema.width, fitted)
    if differing := (X.schema.levels.keys() ^ fitted.levels.keys()) | (X.schema.dates - fitted.dates):
        name = fitted.name(min(differing))
        raise NotNumbersError(f"{name} is of another kind than in the fit: a number, a category or a date")
    columns: Columns = X.recoded(fitted)
    for place in fitted.levels:
        _require_known_levels(X, columns, place)
    return columns


def _require_width(width: int, fitted: Schema) -> None:
    if width != fitted.width:
        hint = ". Reshape your data to (rows, inputs): a vector is one input" if width == 1 else ""
        raise InputError(
            f"X has {width} features, but Regressor is expecting {fitted.width} features as input{hint}"
        )


def _require_known_levels(given: Columns, recoded: Columns, place: int) -> None:
    if not (is_unknown := np.isnan(recoded.values[:, place])).any():
        return
    given.require_level_in_each_row(place)
    row, name = int(is_unknown.argmax()), recoded.schema.name(place)
    level = given.schema.levels[place][given.codes(place)[row]]
    known = [label(level) for level in recoded.schema.levels[place]]
    raise InputError(
        f"{name} is {label(level)!r} at row {row}, counting from 0: "
        f"a level that the fit never saw. It knows {listed(known)}"
    )


def _place(column: object, schema: Schema) -> int:
    names = [schema.name(place) for place in range(schema.width)]
    if isinstance(column, str) and column in names:
        return names.index(column)
    if isinstance(column, Integral) and not isinstance(column, bool) and 0 <= int(column) < schema.width:
        return int(column)
    raise InputError(
        f"categorical has {column!r}, which is neither a column's place from 0 nor one of {', '.join(names)}"
    )


def _cells(X: Any, may_hold_text: bool) -> Any:
    """X as a pandas or polars frame if it is one, and otherwise as a matrix."""
    if hasattr(X, "to_frame"):
        return X.to_frame()
    if hasattr(X, "iloc") or hasattr(X, "get_columns"):
        return X
    if not may_hold_text or is_tensor(X) or hasattr(X, "toarray"):
        return as_inputs(X)
    cells = unmasked(X)
    # Numpy turns a list's numbers into text if the list holds any text.
    has_become_text = cells.dtype.kind == "U" and not isinstance(X, np.ndarray)
    return as_matrix(np.array(X, dtype=object) if has_become_text else cells)


def _encode(cells: Any, schema: Schema, categorical: Collection[int], is_fitted: bool = False) -> Columns:
    """Convert each column by its type.

    If `schema` comes from a fitted model, booleans and periods are converted as that model expects them.
    """
    if not categorical and _holds_only_numbers(cells):
        return Columns(as_inputs(cells), Schema(schema.width, schema.names))
    import pyarrow as pa

    from torchhw.tables.arrow import frame_column
    from torchhw.tables.dates import arrow_to_days, period_starts

    values, levels, dates = np.empty(cells.shape, order="F"), {}, set()
    for place in range(schema.width):
        try:
            column = frame_column(cells, place)
            kind = column.type
            is_flag = pa.types.is_boolean(kind) and not is_fitted
            is_text = pa.types.is_string(kind) or pa.types.is_large_string(kind)
            if place in categorical or is_flag or is_text or pa.types.is_dictionary(kind):
                values[:, place], levels[place] = _codes_and_levels(column)
            elif pa.types.is_timestamp(kind) or pa.types.is_date(kind):
                values[:, place] = arrow_to_days(column)
                dates.add(place)
            elif hasattr(kind, "freq") and (place in schema.dates or not is_fitted):  # pandas' Periods
                values[:, place] = period_starts(column.storage, kind.freq)
                dates.add(place)
            else:
                values[:, place] = _floats(column)
        except (pa.ArrowException, TypeError) as error:
            raise NotNumbersError(
                f"{schema.name(place)} must hold just one of real numbers, text, booleans and dates: {error}"
            ) from error
    return Columns(values, Schema(schema.width, schema.names, levels, frozenset(dates)))


def _holds_only_numbers(cells: Any) -> bool:
    if isinstance(cells, np.ndarray):
        return True  # if it holds anything else, `as_inputs` refuses it
    return all(isinstance(dtype, np.dtype) and dtype.kind in "iuf" for dtype in cells.dtypes)


def _floats(column: Any) -> np.ndarray:
    """An Arrow column in float64, with NaN for missing values."""
    return np.asarray(column.cast("float64", safe=False).to_numpy(zero_copy_only=False))


def _codes_and_levels(column: Any) -> tuple[np.ndarray, list[Level]]:
    encoded = column if hasattr(column, "dictionary") else column.dictionary_encode()
    codes, found = _floats(encoded.indices), encoded.dictionary.to_pylist()
    for code, level in enumerate(found):
        if level is None or level != level:  # NaN
            codes = np.where(codes == code, np.nan, codes)
    return codes, [level if isinstance(level, Level) else str(level) for level in found]
