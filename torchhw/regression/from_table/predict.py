"""Predicting each row of a table, after finding the model's inputs and levels among its columns."""

import re
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa

from torchhw.errors import InputError
from torchhw.regression.columns import Columns, Schema, label
from torchhw.regression.errors import not_fitted_error
from torchhw.regression.from_table.choose_inputs import Form, level_key
from torchhw.regression.from_table.rows import in_form, usable_inputs
from torchhw.regression.regressor import Regressor
from torchhw.tables.arrow import from_numpy, from_strings
from torchhw.tables.batch import TableBatch
from torchhw.tables.cells import truth_of
from torchhw.tables.separator import quoted
from torchhw.tables.skip_log import Place, SkipLog
from torchhw.tables.table import Table, as_table
from torchhw.tables.write_csv import write_header, write_rows

_MOST_SHOWN = 6  # with more predictions than this, a repr shows only the first and last three
_NUMBERED = re.compile(r"column(\d+)").fullmatch  # the names of the columns in a table without a header


@dataclass(frozen=True, repr=False, eq=False)
class Predictions:
    """An entry for each row of a table that is not blank. It unpacks as `lines, values, skipped`.

    Attributes:
        lines: Each row's line in its file, from 1, or its position in a data frame, from 0.
        values: Each row's prediction, on the model's `scale_`, or NaN if it was skipped.
        skip_log: The lines that were skipped or noted, with their counts, up to the end of this batch.
        lower, upper: The bounds of each row's prediction interval, if one was asked for.
        kept: The columns that were carried over, by name, as pyarrow's strings.
        files: Each row's file name, as pyarrow's strings, if the table has several files.

    Example:
        >>> from pathlib import Path
        >>> from torchhw.regression import Regressor, predict_table, read_table
        >>> model = Regressor().fit([1, 2], [5, 7], names=["km"])
        >>> _ = Path("planned.csv").write_text("km,to\\n10,port\\nNA,zoo\\n")
        >>> lines, values, skipped = predict_table(model, read_table("planned.csv"))
        >>> lines, values, skipped
        (array([2, 3]), array([23., nan]), {3: 'km is missing or infinite'})
    """

    lines: np.ndarray
    values: np.ndarray
    skip_log: SkipLog
    lower: np.ndarray | None = None
    upper: np.ndarray | None = None
    kept: dict[str, pa.Array] = field(default_factory=dict)
    files: pa.Array | None = None

    @property
    def skipped(self) -> dict[Place, str]:
        """The first 10,000 skipped lines, and why. A key is a line or, of several files, `(file, line)`."""
        return self.skip_log.by_place(self.skip_log.skipped)

    def __iter__(self) -> Iterator[Any]:
        return iter((self.lines, self.values, self.skipped))

    def __repr__(self) -> str:
        values = np.array2string(self.values, threshold=_MOST_SHOWN, max_line_width=sys.maxsize)
        return (
            f"<Predictions for {len(self.lines):,} lines, {self.skip_log.skipped.count:,} skipped: {values}>"
        )

    def write_csv(self, file: BinaryIO, header: bool = True) -> None:
        """Write `line`, the kept columns, and `prediction`, which is empty for a skipped line.

        `file` comes first if there are several, and `lower` and `upper` last if there is an interval.
        Text that a spreadsheet would take for a formula gets an apostrophe in front.

        Args:
            file: A file that is open for writing bytes.
            header: Whether to write the columns' names, as for the first of several batches.
        """
        columns = ({} if self.files is None else {"file": self.files}) | {"line": from_numpy(self.lines)}
        numbers = {"prediction": self.values, "lower": self.lower, "upper": self.upper}
        results = {
            name: from_numpy(each, ~np.isnan(each)) for name, each in numbers.items() if each is not None
        }
        for name, cells in self.kept.items():
            while name in columns or name in results:
                name += "_"
            columns[name] = cells
        if header:
            write_header(list(columns | results), file)
        write_rows(list((columns | results).values()), file)


def predict_table(
    model: Regressor, table: Table | Any, keep: Sequence[str] = (), interval: float | None = None
) -> Predictions:
    """Predict each row of a table. `predict_batches` does so without holding all the predictions.

    Args:
        model: A fitted `Regressor`. Its inputs are found among the columns by name. If they have no names,
            the table must hold just those columns, in order.
        table: What `read_table` returned, or a pandas or polars frame.
        keep: Columns to carry over, as they are written.
        interval: The level of a prediction interval, such as 0.95. For the logistic and Poisson losses it
            is the interval of the probability or the rate.

    Returns:
        `Predictions`, by line. A row gets NaN if it lacks an input, has a level that the fit never saw,
        has no value for one of the formulas, or cannot be estimated from the fitted rows.

    Raises:
        InputError: If one of the model's inputs is not in the table, or the model has no intervals.

    Example:
        >>> from pathlib import Path
        >>> from torchhw.regression import Regressor, predict_table, read_table
        >>> model = Regressor().fit([1, 2], [5, 7], names=["km"])
        >>> _ = Path("planned.csv").write_text("to,KM\\nport,10\\nzoo,3\\n")
        >>> predict_table(model, read_table("planned.csv")).values
        array([23.,  9.])
    """
    parts = list(predict_batches(model, table, keep, interval))

    def chained(name: str) -> Any:
        pieces = [getattr(part, name) for part in parts]
        if pieces[0] is None:
            return None
        return np.concatenate(pieces) if isinstance(pieces[0], np.ndarray) else pa.concat_arrays(pieces)

    kept = {name: pa.concat_arrays([part.kept[name] for part in parts]) for name in parts[0].kept}
    lines, values, lower, upper, files = map(chained, ("lines", "values", "lower", "upper", "files"))
    return Predictions(lines, values, parts[-1].skip_log, lower, upper, kept, files)


def predict_batches(
    model: Regressor, table: Table | Any, keep: Sequence[str] = (), interval: float | None = None
) -> Iterator[Predictions]:
    """Predict a table a few megabytes of rows at a time, as `torchhw regress predict` does.

    Args:
        model: A fitted `Regressor`.
        table: What `read_table` returned, or a pandas or polars frame.
        keep: Columns to carry over, as they are written.
        interval: The level of a prediction interval, such as 0.95. For the logistic and Poisson losses it
            is the interval of the probability or the rate.

    Yields:
        The `Predictions` of each batch of rows, in order.

    Example:
        >>> from pathlib import Path
        >>> from torchhw.regression import Regressor, predict_batches, read_table
        >>> model = Regressor().fit([0, 1], [3, 3], names=["km"])
        >>> _ = Path("planned.csv").write_text("to,km\\n=port,10\\n")
        >>> with open("fares.csv", "wb") as file:
        ...     for number, each in enumerate(predict_batches(model, read_table("planned.csv"), ["to"])):
        ...         each.write_csv(file, header=number == 0)
        >>> print(Path("fares.csv").read_text())
        line,to,prediction
        2,"'=port",3
    """
    table = as_table(table)
    inputs, skip_log = _MatchedInputs(model, table), SkipLog(table.files)
    kept = {table.names[index]: index for index in map(table.find, keep)}
    if interval is not None:
        model.intervals(interval)  # refuses before the rows are read
    for batch in inputs.read(list(kept.values())):
        lines = np.sort(np.append(batch.lines, list(batch.broken))).astype(np.int64)
        texts = {name: _by_line(batch.texts[index], batch, lines) for name, index in kept.items()}
        rows = inputs.known_rows(batch)
        skip_log.add(batch)
        results = np.full((3, len(lines)), np.nan)
        results[:, np.searchsorted(lines, batch.lines[batch.is_usable])] = _results(model, rows, interval)
        lower, upper = (None, None) if interval is None else results[1:]
        files = _repeated(batch.file, len(lines)) if len(table.files) > 1 else None
        yield Predictions(lines, results[0], skip_log, lower, upper, texts, files)


def _results(model: Regressor, rows: Columns, interval: float | None) -> np.ndarray:
    """The predictions, and their lower and upper bounds, as three rows."""
    results = np.full((3, len(rows)), np.nan)
    if len(rows):
        results[0] = model.predict(rows)
        if interval is not None:
            results[1:] = model.predict_interval(rows, interval).T
    return results


def _repeated(text: str, count: int) -> pa.Array:
    return from_strings([text]).take(from_numpy(np.zeros(count, np.int32)))


def _by_line(cells: pa.Array, batch: TableBatch, lines: np.ndarray) -> pa.Array:
    """Spread a batch's cells over `lines`, with a null for each line that is not a row."""
    if len(cells) == len(lines):
        return cells
    return cells.take(from_numpy(np.searchsorted(batch.lines, lines), np.isin(lines, batch.lines)))


class _MatchedInputs:
    """A fitted model's inputs, matched to the columns of another table."""

    def __init__(self, model: Regressor, table: Table) -> None:
        if not hasattr(model, "schema_"):
            raise not_fitted_error()
        self.table, self.schema, self._fitted = table, model.schema_, model._fitted()
        self.columns = _input_columns(model, table)
        if len(set(self.columns)) < len(self.columns):
            raise InputError("two of the model's inputs match one column; spell the names as in the fit")
        self.inputs = {index: _form(self.schema, place) for place, index in enumerate(self.columns)}
        self._known = {place: set(map(label, levels)) for place, levels in self.schema.levels.items()}
        self._truths = {place: _by_truth(levels) for place, levels in self._known.items()}
        self._spellings = {place: _by_key(levels) for place, levels in self._known.items()}

    def read(self, texts: Sequence[int]) -> Iterator[TableBatch]:
        numbers, levels, dates = (in_form(self.inputs, form) for form in ("number", "category", "date"))
        return self.table.batches(numbers, levels, dates, texts)

    def known_rows(self, batch: TableBatch) -> Columns:
        """The rows that can be predicted. The others are dropped from the batch, each with its reason."""
        for place, known in self._known.items():
            codes, names = batch.levels[self.columns[place]]
            is_unseen = np.array([*(self._level(place, name) not in known for name in names), False])
            if len(rows := np.flatnonzero(is_unseen[codes])):
                column = self.schema.name(place)
                reasons = [f"{column} is {quoted(name)}, a level that the fit never saw" for name in names]
                batch.drop(rows, [reasons[code] for code in codes[rows]])
        usable = usable_inputs(batch, self.inputs, self.schema.names, self._level).recoded(self.schema)
        if refused := self._fitted.not_estimable(usable.values):
            reasons = [f"the fit cannot estimate it: {reason}" for reason in refused.values()]
            batch.drop(np.flatnonzero(batch.is_usable)[list(refused)], reasons)
            return usable.take(np.delete(np.arange(len(usable)), list(refused)))
        return usable

    def _level(self, place: int, text: str) -> str:
        """A level as the fit spelled it. This file may have yes for TRUE, 4.0 for 4, or male. for Male."""
        if text in self._known[place] or text in self.table.head.options.literal:
            return text
        with suppress(ValueError):
            if "." in text:
                return label(float(text))
        return self._truths[place].get(truth_of(text)) or self._spellings[place].get(level_key(text), text)


def _by_key(levels: set[str]) -> dict[str, str]:
    """The levels by their `level_key`, without those that share a key because the fit kept them apart."""
    counts = Counter(map(level_key, levels))
    return {key: level for level in levels if counts[key := level_key(level)] == 1}


def _by_truth(levels: set[str]) -> dict[bool | None, str]:
    """The levels of a boolean by their truth value. Any other category gives an empty dictionary."""
    truths = {truth_of(level): level for level in levels}
    return truths if len(levels) == 2 and truths.keys() == {True, False} else {}


def _form(schema: Schema, place: int) -> Form:
    return "category" if place in schema.levels else "date" if place in schema.dates else "number"


def _input_columns(model: Regressor, table: Table) -> list[int]:
    names, width = model.schema_.names, len(table.names)
    if names is None and model.n_features_in_:
        if width != model.n_features_in_:
            raise InputError(
                f"the model's inputs have no names, so the table must have just its {model.n_features_in_}"
            )
        return list(range(width))
    if names and not table.has_header:
        _require_same_width(model, names, table)
    return [table.find(name, by_position=False) for name in names or ()]


def _require_same_width(model: Regressor, names: Sequence[str], table: Table) -> None:
    """Refuse a headerless table of another width. Leaving out the target would shift the inputs."""
    width, fitted_width = len(table.names), model.table_width_
    is_just_the_inputs = sorted(names) == sorted(table.names)  # so none of them can have moved
    if is_just_the_inputs or width == fitted_width:
        return
    places = {int(match[1]) for match in map(_NUMBERED, names) if match}  # from 1
    last, header = max(places, default=0), f"a header with {', '.join(names)}"
    if fitted_width or width < last:
        raise InputError(
            f"the widths differ: the model was fitted to {fitted_width or f'at least {last}'} columns "
            f"without a header, and this table has {width}. Give it "
            + (f"the same columns, the target's empty if need be, or {header}" if fitted_width else header)
        )
    if len(places) < last:  # some other column stood before an input
        raise InputError(
            "the widths may differ: the model does not record how many columns it was fitted to, so its "
            f"inputs cannot be found by their places. Give the table {header}, or fit the model again"
        )
