"""Fitting and predicting a table's columns by name, with an account of all that is left out."""

import re
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from typing import BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import csv

from torchhw.errors import InputError
from torchhw.progress import Callback, Progress, silent
from torchhw.regression.estimator import Regressor
from torchhw.regression.polynomials.terms import MAX_FITTED_TERMS, count_terms
from torchhw.runtime.ranks import Ranks
from torchhw.runtime.threads import over_ranges
from torchhw.tables.numbers import is_text
from torchhw.tables.table import Table

_TOTAL = re.compile(r"((grand|sub)[ -]?)?(totals?|sum|summe|gesamt|average|mean)\s*:?", re.IGNORECASE)


class Rows(NamedTuple):
    inputs: np.ndarray
    targets: np.ndarray


class DegreeLoss(NamedTuple):
    degree: int
    terms: int
    loss: float
    holdout_loss: float | None


@dataclass(frozen=True)
class TableFit:
    model: Regressor
    target: str
    training: Rows
    held_out: Rows | None
    skipped: dict[int, str]  # line: why
    ignored: dict[str, str]  # column: why
    degrees: list[DegreeLoss]  # the last is `model`'s


def fit_table(
    table: Table,
    target: str,
    inputs: Sequence[str] | None = None,
    model: Regressor | None = None,
    holdout: float = 0.0,
    compare_degrees: bool = False,
    callback: Callback = silent,
) -> TableFit:
    """Fit `model` to a column, by default on all the other numeric ones.

    `holdout` is the share of the rows, chosen by the model's seed, that is only scored.
    With `compare_degrees`, each lower degree is fitted too.
    """
    model = model or Regressor()
    if not 0 <= holdout < 1:
        raise InputError(f"holdout is a share of the rows, at least 0 and below 1; got {holdout}")
    predicted = table.find(target)
    used, ignored = _choose_inputs(table, predicted, inputs, model.degree)
    count_terms(len(used), model.degree, MAX_FITTED_TERMS)
    values, skipped = _read_rows(table, [*used, predicted])
    skipped |= _total_row(table, values)
    values = values[~np.isin(table.lines, list(skipped))] if skipped else values
    if not len(values):
        reason = next((f"; line {line}: {why}" for line, why in sorted(skipped.items())), "")
        raise InputError(f"no row has a number in every column that the fit uses{reason}")

    held_out = None
    if holdout:
        if not 0 < (count := round(holdout * len(values))) < len(values):
            raise InputError(f"holding out {holdout:g} of {len(values)} rows leaves one side without any")
        order = Ranks.of(model.distributed).generator(model.seed).permutation(len(values))
        held_out, values = Rows(values[order[:count], :-1], values[order[:count], -1]), values[order[count:]]
    training = Rows(values[:, :-1], values[:, -1])

    names = [table.names[index] for index in used]
    lower = range(0 if model.fit_intercept else 1, model.degree) if compare_degrees else []
    degrees = []
    for each in [*(copy(model).set_params(degree=degree) for degree in lower), model]:
        each.fit(*training, names=names, callback=callback if each is model else silent)
        holdout_loss = each.mean_loss(*held_out) if held_out else None
        degrees.append(DegreeLoss(each.degree, len(each.terms_), each.loss_, holdout_loss))
        for run, loss in (("training", each.loss_), ("held-out", holdout_loss)):
            if compare_degrees and loss is not None:
                callback(Progress(run, each.degree, model.degree, {"loss by degree": loss}))
    return TableFit(
        model, table.names[predicted], training, held_out, dict(sorted(skipped.items())), ignored, degrees
    )


class Predictions(NamedTuple):
    lines: np.ndarray
    values: np.ndarray  # NaN for a skipped line
    skipped: dict[int, str]

    def write_csv(self, file: BinaryIO) -> None:
        """Numbers alone, so nothing in it can act as a spreadsheet's formula."""
        table = pa.table(
            [self.lines, pa.array(self.values, mask=np.isnan(self.values))], ["line", "prediction"]
        )
        file.write(b"line,prediction\n")
        csv.write_csv(table, file, csv.WriteOptions(include_header=False))


def predict_table(model: Regressor, table: Table) -> Predictions:
    """One prediction for each non-blank row. Columns are matched by name."""
    if hasattr(model, "feature_names_in_"):
        used = [table.find(name, by_position=False) for name in model.feature_names_in_]
    elif len(table.names) == model.n_features_in_:
        used = list(range(len(table.names)))
    else:
        raise InputError(
            f"the model's inputs have no names, so the table must have just its {model.n_features_in_}"
        )
    inputs, skipped = _read_rows(table, used)
    usable = np.isfinite(inputs).all(axis=1)
    lines = np.sort(np.append(table.lines, list(table.broken))).astype(np.int64)
    values = np.full(len(lines), np.nan)
    values[np.searchsorted(lines, table.lines[usable])] = model.predict(inputs[usable] if skipped else inputs)
    return Predictions(lines, values, dict(sorted(skipped.items())))


def _choose_inputs(
    table: Table, predicted: int, inputs: Sequence[str] | None, degree: int
) -> tuple[list[int], dict[str, str]]:
    ignored: dict[str, str] = {}
    if inputs is not None:
        used = list(dict.fromkeys(map(table.find, inputs)))
        if predicted in used:
            raise InputError(f"{table.names[predicted]!r} is the target, so it cannot be an input too")
    else:
        used = []
        for index, name in enumerate(table.names):
            if index == predicted:
                continue
            if table.columns[index].null_count == len(table.lines):
                ignored |= {} if index in table.unnamed else {name: "it is empty"}
            elif index in table.unnamed:
                ignored[name] = "it has no name, like an index"
            elif not table.is_numeric(index):
                ignored[name] = "it is not numeric"
            else:
                used.append(index)
        if degree and not used:
            raise InputError(f"the table has no numeric column to predict {table.names[predicted]!r} from")
    for index in used:
        table.find(table.names[index])  # predict could not tell two columns of one name apart
    return used, ignored


def _read_rows(table: Table, used: list[int]) -> tuple[np.ndarray, dict[int, str]]:
    """The used columns as a matrix, and why each unusable line is so."""
    values = np.empty((len(table.lines), len(used)), order="F")

    def parse(start: int, stop: int) -> None:
        for place in range(start, stop):
            values[:, place] = table.numbers(used[place])

    over_ranges(parse, len(used), 100_000 // max(1, len(values)))
    bad = ~np.isfinite(values)
    skipped = dict(table.broken)
    for row in np.flatnonzero(bad.any(axis=1)).tolist():
        index = used[bad[row].argmax()]
        cell = table.cell(index, row)
        problem = f"is {cell[:40]!r}, not a number" if is_text(cell) else "is missing or infinite"
        skipped[int(table.lines[row])] = f"{table.names[index]} {problem}"
    return values, skipped


def _total_row(table: Table, values: np.ndarray) -> dict[int, str]:
    """A last row labelled "Total" or the like, whose numbers are the sums or means of those above."""
    last = len(values) - 1
    if last > 1 and any(_TOTAL.fullmatch(table.cell(index, last)) for index in range(len(table.names))):
        above = np.nan_to_num(values[:-1], posinf=0, neginf=0)
        if any(np.isclose(values[-1], above.sum(0) / count, rtol=1e-3).any() for count in (1, last)):
            return {int(table.lines[last]): "it sums up the rows above it"}
    return {}
