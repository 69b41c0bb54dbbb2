"""Fitting a table's columns by name, with an account of all that is left out."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from torchhw.errors import InputError
from torchhw.progress import Callback, Progress, silent
from torchhw.regression.estimator import Regressor
from torchhw.regression.polynomials.terms import MAX_FITTED_TERMS, count_terms
from torchhw.regression.table_columns import distinct_names, named_inputs, numeric_inputs
from torchhw.report.result_table import ResultTable, ShownAsTable
from torchhw.runtime.ranks import Ranks
from torchhw.tables.table import Table

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Rows(NamedTuple):
    """Some of a table's rows, as numbers. It unpacks as `X, y`.

    Attributes:
        inputs: X, of shape (rows, inputs), with the columns in the model's order.
        targets: y, of shape (rows,).

    Example:
        >>> from pathlib import Path
        >>> from torchhw.regression import fit_table, read_table
        >>> _ = Path("line.csv").write_text("x,y\\n1,3\\n2,5\\n4,9\\n")
        >>> X, y = fit_table(read_table("line.csv"), "y").training
        >>> X.shape, y
        ((3, 1), array([3., 5., 9.]))
    """

    inputs: np.ndarray
    targets: np.ndarray


class DegreeLoss(NamedTuple):
    """How well the polynomial of one degree fits.

    Attributes:
        degree: The polynomial's degree.
        terms: How many terms it has, the constant included.
        loss: The mean loss on the training rows.
        holdout_loss: The mean loss on the held-out rows, or None if there are none.

    Example:
        >>> from pathlib import Path
        >>> from torchhw.regression import Regressor, fit_table, read_table
        >>> _ = Path("square.csv").write_text("x,y\\n0,0\\n1,1\\n2,4\\n3,9\\n")
        >>> fit = fit_table(read_table("square.csv"), "y", model=Regressor(2), compare_degrees=True)
        >>> [(each.degree, round(each.loss, 6)) for each in fit.degrees]
        [(0, 12.25), (1, 1.0), (2, 0.0)]
    """

    degree: int
    terms: int
    loss: float
    holdout_loss: float | None


@dataclass(frozen=True, repr=False)
class TableFit(ShownAsTable):
    """The result of `fit_table`. It shows as a table, in a terminal and in a notebook.

    Attributes:
        model: The fitted `Regressor`, whose terms carry the columns' names.
        target: The predicted column's name, as the table spells it.
        training: The rows that were fitted.
        held_out: The rows that were only scored, or None.
        skipped: Each line of the file that was left out, in order, and why.
        ignored: Each column that was not taken as an input by default, and why.
        degrees: The losses of each degree that was fitted. The last is `model`'s.
        notes: What else was noticed, by line: a flag that was ignored, or a second table that was joined.

    Example:
        >>> from pathlib import Path
        >>> from torchhw.regression import fit_table, read_table
        >>> _ = Path("notes.csv").write_text("x,y,note\\n1,3,a\\n2,NA,b\\n4,9,c\\n")
        >>> fit = fit_table(read_table("notes.csv"), "y")
        >>> fit.skipped, fit.ignored
        ({3: 'y is missing or infinite'}, {'note': 'it is not numeric'})
    """

    model: Regressor
    target: str
    training: Rows
    held_out: Rows | None
    skipped: dict[int, str]
    ignored: dict[str, str]
    degrees: list[DegreeLoss]
    notes: dict[int, str] = field(default_factory=dict)

    def plot(self) -> "Figure":
        """Draw the fit, its residuals and, if degrees were compared, the loss of each.

        Returns:
            The matplotlib Figure.

        Example:
            >>> from pathlib import Path
            >>> from torchhw.regression import fit_table, read_table
            >>> _ = Path("line.csv").write_text("x,y\\n1,3\\n2,5\\n3,8\\n")
            >>> fit_table(read_table("line.csv"), "y").plot().savefig("fit.png")
        """
        from torchhw.report.fit_plot import fit_figure

        return fit_figure(self)

    def _table(self) -> ResultTable:
        model = self.model
        title = f"Fit of {self.target} to {len(self.training.targets):,} rows, method {model.method_}"
        rows = [(term, f"{weight:.6g}") for term, weight in model.coefficients_.items()]
        notes = [f"Mean {model.loss} loss {model.loss_:.6g}."]
        if model.link == "exp":
            notes.append("The prediction is the exponential of the weighted terms' sum.")
        if not model.converged_:
            notes.append(f"It has NOT converged after {model.n_iter_:,} epochs.")
        if self.held_out:
            count, loss = len(self.held_out.targets), self.degrees[-1].holdout_loss
            notes.append(f"Rows held out: {count:,}, with the loss {loss:.6g}.")
        left_out = {
            "Lines skipped: {:,}; see .skipped.": len(self.skipped),
            "Notes on lines: {:,}; see .notes.": len(self.notes),
            "Columns left out: {:,}; see .ignored.": len(self.ignored),
            "Redundant terms: {:,}; see .model.dependent_.": len(model.dependent_),
        }
        notes += [note.format(count) for note, count in left_out.items() if count]
        return ResultTable(title, ("term", "weight"), rows, notes)


def fit_table(
    table: Table,
    target: str,
    inputs: Sequence[str] | None = None,
    model: Regressor | None = None,
    holdout: float = 0.0,
    compare_degrees: bool = False,
    callback: Callback = silent,
) -> TableFit:
    """Fit one column of a table to others, as `torchhw regress fit` does.

    A row without a number in a used column is skipped, and so is a row of totals.

    Args:
        table: What `read_table` returned.
        target: The column to predict: its name, in any letter case and spacing, or its number from 1.
        inputs: The columns to predict it from. By default all the other numeric ones.
        model: The `Regressor` to fit, in place. By default a new one of degree 1.
        holdout: The share of the rows, chosen by the model's seed, to score but not fit.
        compare_degrees: Whether to fit each lower degree too.
        callback: Is given the model's `Progress`, and with `compare_degrees` each degree's losses.

    Returns:
        A `TableFit`: the model, the rows that it saw, and what was left out.

    Raises:
        InputError: If a column is not there, or no row can be used.

    Example:
        >>> from pathlib import Path
        >>> from torchhw.regression import fit_table, read_table
        >>> _ = Path("trips.csv").write_text("km,fare\\n1,5\\n2,7\\n4,11\\n")
        >>> fit = fit_table(read_table("trips.csv"), "fare")
        >>> {term: round(weight, 6) for term, weight in fit.model.coefficients_.items()}
        {'1': 3.0, 'km': 2.0}
    """
    model = model or Regressor()
    if not 0 <= holdout < 1:
        raise InputError(f"holdout is a share of the rows, at least 0 and below 1; got {holdout}")
    predicted = table.find(target)
    used, ignored = _choose_inputs(table, predicted, inputs, model.degree)
    names = distinct_names(table, used)
    rows, skipped, notes = _usable_rows(table, used, predicted)
    training, held_out = _hold_out(rows, holdout, model) if holdout else (rows, None)

    lower_models = _lower_degrees(model) if compare_degrees else []
    degrees = []
    for each in [*lower_models, model]:
        each.fit(*training, names=names, callback=callback if each is model else silent)
        holdout_loss = each.mean_loss(*held_out) if held_out else None
        degrees.append(DegreeLoss(each.degree, len(each.terms_), each.loss_, holdout_loss))
        if compare_degrees:
            _report_degree(degrees[-1], model.degree, callback)
    return TableFit(model, table.names[predicted], training, held_out, skipped, ignored, degrees, notes)


def _choose_inputs(
    table: Table, predicted: int, names: Sequence[str] | None, degree: int
) -> tuple[list[int], dict[str, str]]:
    """The input columns, and why each column that was passed over was so."""
    if names is None:
        used, ignored = numeric_inputs(table, predicted)
        if degree and not used:
            raise InputError(f"the table has no numeric column to predict {table.names[predicted]!r} from")
    else:
        used, ignored = named_inputs(table, predicted, names), {}
    count_terms(len(used), degree, MAX_FITTED_TERMS)  # refuses too many, before the cells are read
    return used, ignored


def _usable_rows(
    table: Table, used: list[int], predicted: int
) -> tuple[Rows, dict[int, str], dict[int, str]]:
    """The rows to fit, why each other line is skipped, and the notes on lines."""
    parts, skipped, notes = [], dict[int, str](), dict[int, str]()
    for batch in table.batches(numbers=[*used, predicted], skip_totals=True):
        parts.append(batch.matrix() if batch.is_usable.all() else batch.matrix()[batch.is_usable])
        skipped |= batch.broken | batch.faults()
        notes |= batch.notes
    if not any(map(len, parts)):
        example = f"; line {min(skipped)}: {skipped[min(skipped)]}" if skipped else ""
        raise InputError(f"no row has a number in every column that the fit uses{example}")
    values = np.concatenate(parts)
    return Rows(values[:, :-1], values[:, -1]), dict(sorted(skipped.items())), dict(sorted(notes.items()))


def _hold_out(rows: Rows, share: float, model: Regressor) -> tuple[Rows, Rows]:
    """The training rows and the held-out ones, the same on every rank."""
    total = len(rows.targets)
    count = round(share * total)
    if not 0 < count < total:
        raise InputError(f"holding out {share:g} of {total} rows leaves one side without any")
    order = Ranks.of(model.distributed).generator(model.seed).permutation(total)
    held, kept = order[:count], order[count:]
    return Rows(rows.inputs[kept], rows.targets[kept]), Rows(rows.inputs[held], rows.targets[held])


def _lower_degrees(model: Regressor) -> list[Regressor]:
    lowest = 0 if model.fit_intercept else 1  # degree 0 is the intercept alone
    return [copy(model).set_params(degree=degree) for degree in range(lowest, model.degree)]


def _report_degree(result: DegreeLoss, highest: int, callback: Callback) -> None:
    callback(Progress("training", result.degree, highest, {"loss by degree": result.loss}))
    if result.holdout_loss is not None:
        callback(Progress("held-out", result.degree, highest, {"loss by degree": result.holdout_loss}))
