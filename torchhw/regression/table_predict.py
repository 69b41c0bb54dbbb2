"""Predicting each row of a table."""

import sys
from typing import BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import csv

from torchhw.errors import InputError
from torchhw.regression.estimator import Regressor
from torchhw.tables.table import Table

_MOST_SHOWN = 6  # of more predictions, a repr has the first and last three


class Predictions(NamedTuple):
    """The result of `predict_table`: an entry for each row of the file that is not blank.

    Attributes:
        lines: Each row's line in the file, from 1.
        values: Each row's prediction, or NaN if it was skipped.
        skipped: Each skipped line, in order, and why.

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
    skipped: dict[int, str]

    def __repr__(self) -> str:
        values = np.array2string(self.values, threshold=_MOST_SHOWN, max_line_width=sys.maxsize)
        return f"<Predictions for {len(self.lines):,} lines, {len(self.skipped):,} skipped: {values}>"

    def write_csv(self, file: BinaryIO) -> None:
        """Write the columns `line` and `prediction`, which is empty for a skipped line.

        They hold numbers alone, so nothing in the file can act as a spreadsheet's formula.

        Args:
            file: A file that is open for writing bytes.
        """
        predictions = pa.array(self.values, mask=np.isnan(self.values))
        table = pa.table([self.lines, predictions], ["line", "prediction"])
        file.write(b"line,prediction\n")  # pyarrow would put the names in quotes
        csv.write_csv(table, file, csv.WriteOptions(include_header=False))


def predict_table(model: Regressor, table: Table) -> Predictions:
    """Predict each row of a table, as `torchhw regress predict` does.

    Args:
        model: A fitted `Regressor`. Its inputs are found among the columns by name. If they have no names,
            the table must hold just those columns, in order.
        table: What `read_table` returned.

    Returns:
        `Predictions`, by line. A row that lacks an input gets NaN.

    Raises:
        InputError: If one of the model's inputs is not in the table.

    Example:
        >>> from pathlib import Path
        >>> from torchhw.regression import Regressor, predict_table, read_table
        >>> model = Regressor().fit([1, 2], [5, 7], names=["km"])
        >>> _ = Path("planned.csv").write_text("to,KM\\nport,10\\nzoo,3\\n")
        >>> predict_table(model, read_table("planned.csv")).values
        array([23.,  9.])
    """
    all_lines, all_values, skipped = [np.empty(0, np.int64)], [np.empty(0)], dict[int, str]()
    for batch in table.batches(numbers=_input_columns(model, table)):
        lines = np.sort(np.append(batch.lines, list(batch.broken))).astype(np.int64)
        values = np.full(len(lines), np.nan)
        places = np.searchsorted(lines, batch.lines[batch.is_usable])
        values[places] = model.predict(batch.matrix()[batch.is_usable])
        all_lines.append(lines)
        all_values.append(values)
        skipped |= batch.broken | batch.faults()
    return Predictions(np.concatenate(all_lines), np.concatenate(all_values), dict(sorted(skipped.items())))


def _input_columns(model: Regressor, table: Table) -> list[int]:
    if hasattr(model, "feature_names_in_"):
        return [table.find(name, by_position=False) for name in model.feature_names_in_]
    if len(table.names) != model.n_features_in_:
        raise InputError(
            f"the model's inputs have no names, so the table must have just its {model.n_features_in_}"
        )
    return list(range(len(table.names)))
