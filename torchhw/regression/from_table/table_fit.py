"""`TableFit`: a fit to a table, with its rows, its picture and the report that the command prints."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from torchhw.errors import Caller, option
from torchhw.regression.batches import HELD_OUT, Batch, joined
from torchhw.regression.columns import listed
from torchhw.regression.regressor import Regressor
from torchhw.regression.result import DegreeScore
from torchhw.report.console import ResultTable, ShownAsTable
from torchhw.tables.skip_log import first_few

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from torchhw.regression.from_table.fit import FittingPass

_MOST_EQUATION_LINES, _LINE_WIDTH = 7, 110  # a longer equation would push the table off the screen
_MANY_SKIPPED = 10


class Rows(NamedTuple):
    """Some of a table's rows, as numbers. It unpacks as `X, y`.

    Attributes:
        inputs: X, of shape (rows, inputs), with the columns in the model's order. A category's cell is
            its level's place in the model's `levels_`, and a date's is in days since 1970-01-01. If the fit
            has formulas, these are the columns that they read.
        targets: y, of shape (rows,), on the model's `scale_`.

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


class TableFit(ShownAsTable):
    """The result of `fit_table`. It shows as a table, in a terminal and in a notebook.

    It does not hold a large table's rows: `training`, `held_out`, `sample` and `plot` read them again.

    Args:
        model: The fitted `Regressor`, whose terms carry the columns' names.
        done: The pass over the table that fitted it.

    Attributes:
        target: The predicted column's name, as the table spells it, or the target's formula.
        n_skipped: How many lines were left out.
        skipped: The first 10,000 of them, and why. A key is a line or, of several files, `(file, line)`.
        notes: Other remarks, with the same keys: a flag that was ignored, or a second table that was joined.
        skip_log: A log of the skipped lines, the notes, and the lines above each file's table.
        ignored: Each column that was not taken as an input by default, and why.
        merged_levels: For a category typed in several ways, the level that each rarer spelling was read as.
        degrees: A `DegreeScore` for each degree that was fitted.
        holdout_loss: The model's mean loss on the held-out rows, or None if there are none.

    Example:
        >>> from pathlib import Path
        >>> from torchhw.regression import fit_table, read_table
        >>> _ = Path("notes.csv").write_text("x,y,note\\n1,3,a\\n2,NA,b\\n4,9,c\\n")
        >>> fit = fit_table(read_table("notes.csv"), "y")
        >>> fit.skipped, list(fit.ignored)
        ({3: 'y is missing or infinite'}, ['note'])
    """

    def __init__(self, model: Regressor, done: "FittingPass") -> None:
        self._model, self._fitted, self._pass = model, model._fitted(), done
        self._counts = model.n_rows_ or 0, model.n_held_out_
        self.target = done.rows.choice.target.name
        self.skip_log = skip_log = done.skip_log
        self.skipped, self.n_skipped = skip_log.by_place(skip_log.skipped), skip_log.skipped.count
        self.notes, self.ignored = skip_log.by_place(skip_log.notes), done.rows.choice.ignored
        names, spellings = done.rows.table.names, done.rows.choice.spellings
        self.merged_levels = {names[index]: each for index, each in spellings.items() if each}
        self.degrees: list[DegreeScore] = model.degrees_
        self.holdout_loss = next(each.holdout_loss for each in self.degrees if each.degree == model.degree_)

    @property
    def model(self) -> Regressor:
        """The fitted `Regressor`. If that has been fitted again since, another that holds this fit."""
        if self._model._fitted().weights is not self._fitted.weights:
            self._model = Regressor._of(self._fitted)
        return self._model

    @property
    def training(self) -> Rows:
        """The rows that were fitted."""
        return self._all_rows[0]

    @property
    def held_out(self) -> Rows | None:
        """The rows that were only scored, or None."""
        return self._all_rows[1]

    @cached_property
    def _all_rows(self) -> tuple[Rows, Rows | None]:
        return self.sample(max(self._counts))

    def sample(self, most: int) -> tuple[Rows, Rows | None]:
        """Draw random rows from `training` and from `held_out`, without holding the whole table in memory.

        Args:
            most: How many rows to draw from each. They keep the table's order.
        """
        training, *held_out = (Rows(each.inputs.values, each.targets) for each in self.sample_batches(most))
        return training, held_out[0] if held_out else None

    def sample_batches(self, most: int) -> list[Batch]:
        """`sample` with the row weights too: the training rows, and the held-out rows if there are any.

        Args:
            most: As for `sample`.
        """
        random = np.random.default_rng(0)
        training, held_out = samplers = [_Sampler(count, most, random) for count in self._counts]
        for batch in self._pass.again():
            training.add(batch.training())
            held_out.add(batch.part(HELD_OUT))
        taken = (joined(sampler.taken) for sampler in samplers if sampler.seen)
        return [replace(rows, inputs=rows.inputs.recoded(self._fitted.sources)) for rows in taken]

    def plot(self) -> "Figure":
        """Draw the fit, its residuals or ROC curve and, if degrees were compared, the loss of each.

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
        table, model = self.model.summary().as_table(), self.model
        notes = list(table.notes)
        if len(self.degrees) > 1:
            headings = (
                "degree",
                "terms",
                "training loss",
                "held-out loss",
                "cross-validated loss",
                "its std. error",
            )
            columns = {
                name: cells for name, cells in zip(headings, zip(*self.degrees)) if cells[0] is not None
            }
            rows = [[f"{cell:.6g}" for cell in row] for row in zip(*columns.values())]
            notes.append(ResultTable("The loss by degree", list(columns), rows, left=0))
        equation = model.equation(_LINE_WIDTH).split("\n") if len(model.terms_) <= _LINE_WIDTH else []
        if not 0 < len(equation) <= _MOST_EQUATION_LINES:
            where = "--json" if Caller.is_command else "model.equation()"
            equation = [f"The equation has {len(model.terms_):,} terms; {where} gives it."]
        left_out = list(self._left_out())
        return table._replace(notes=[*notes, "", *equation, *[""] * bool(left_out), *left_out])

    def _left_out(self) -> Iterator[str]:
        dependent, unit = self.model.dependent_, "line" if self._pass.rows.table.is_file else "row"
        if held_out := self._counts[1]:
            yield f"{held_out:,} rows held out, loss {self.holdout_loss:.9g}"
        merged = [
            f"Merged {spelling!r} into {level!r} in {name}; {option('literal', [spelling])} keeps it apart"
            for name, spellings in self.merged_levels.items()
            for spelling, level in spellings.items()
        ]
        yield from first_few(merged, len(merged), "Merged {:,} spellings")
        columns = (f"Left out column {name}: {why}" for name, why in self.ignored.items())
        yield from first_few(columns, len(self.ignored), "Left out {:,} columns")
        terms = (
            f"Left out term {term}: " + (f"it follows from {listed(parts)}" if parts else "it is constant")
            for term, parts in dependent.items()
        )
        yield from first_few(terms, len(dependent), "Left out {:,} terms")
        yield from self.skip_log.report(unit)
        if self.n_skipped > max(_MANY_SKIPPED, sum(self._counts)):
            cure = f"{option('inputs')} can leave out columns with gaps"
            yield f"Warning: most of the {unit}s were skipped; {cure}."


class _Sampler:
    """Keeps `most` rows, chosen at random from the `count` rows that pass through `add`."""

    def __init__(self, count: int, most: int, random: np.random.Generator) -> None:
        self.wanted = np.sort(random.choice(count, most, replace=False)) if most < count else np.arange(count)
        self.taken, self.seen = list[Batch](), 0

    def add(self, batch: Batch) -> None:
        first, last = np.searchsorted(self.wanted, [self.seen, self.seen + len(batch)])
        self.taken.append(batch.take(self.wanted[first:last] - self.seen))
        self.seen += len(batch)
