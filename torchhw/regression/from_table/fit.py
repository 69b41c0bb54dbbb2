"""`fit_table`: fitting a table's columns by name, and reporting everything that is left out.

The inputs are guessed from the table's first rows, so that the fit can start at once. While it reads, it
checks that guess against all the rows, and starts again in the rare case that the guess was wrong.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import reduce
from operator import add, itemgetter
from typing import Any

import numpy as np

from torchhw.errors import InputError, option
from torchhw.progress import Callback, Progress, silent
from torchhw.regression.batches import HELD_OUT, Batch
from torchhw.regression.columns import Level, listed
from torchhw.regression.fit import fit_stream
from torchhw.regression.from_table.choose_inputs import (
    ColumnChoice,
    ColumnStats,
    InputChooser,
    choose_from_all_rows,
)
from torchhw.regression.from_table.missing_codes import MissingCodes
from torchhw.regression.from_table.rows import ChosenRows, RowCounts, RowSplitter, in_form, position_of
from torchhw.regression.from_table.table_fit import TableFit
from torchhw.regression.polynomials import MAX_FITTED_TERMS, count_terms
from torchhw.regression.regressor import Regressor
from torchhw.regression.result import DegreeScore, Fitted
from torchhw.regression.settings import Settings
from torchhw.regression.targets import are_truths, outcomes_among
from torchhw.regression.together import gather
from torchhw.runtime.ranks import Ranks
from torchhw.tables.cells import is_number
from torchhw.tables.skip_log import SkipLog
from torchhw.tables.table import Table, as_table

_MOST_KEPT_CELLS = 2**18  # the rows of a table up to this size are kept, so a plot need not read them again


def fit_table(
    table: Table | Any,
    target: str,
    inputs: Sequence[str] | None = None,
    model: Regressor | None = None,
    holdout: float = 0.0,
    compare_degrees: bool = False,
    callback: Callback = silent,
    categorical: Sequence[str] = (),
    weights: str | None = None,
    base: Mapping[str, Level] | None = None,
    exposure: str | None = None,
) -> TableFit:
    """Fit one column of a table to others, as `torchhw regress fit` does.

    A row without a value in a used column is skipped, and so is a last row called "Total" that adds up. The
    closed form holds only a few batches of rows at a time. If the model is `distributed`, each rank reads
    only its share of them.

    Args:
        table: What `read_table` returned, or a pandas or polars frame. A frame's lines are its rows'
            positions from 0, and its columns of a categorical type are categories.
        target: The column to predict: its name, in any letter case and spacing, or its number from 1. If no
            column has this name, it may be a formula of columns, such as "log(price)".
        inputs: The columns to predict it from. By default the other numbers, categories and booleans,
            without identifiers, mostly empty columns, and numbers with words among them. A date is an input
            only if it is named. Formulas such as "log(x)", "x^2" and "x*z" may be among them, and a row in
            which one has no value is skipped.
        model: The `Regressor` to fit, in place. By default a new one of degree 1.
        holdout: The share of the rows, chosen by the model's seed, to score but not fit.
        compare_degrees: Whether to fit each lower degree too.
        callback: Is given the model's `Progress`, and the losses of each degree that is compared.
        categorical: Columns to take as categories whatever they hold. They are always among the inputs,
            unless a formula uses them.
        weights: The column of each row's weight.
        base: The base level of some categories, such as {"species": "Gentoo"}. For the target of a logistic
            fit it is the outcome that counts as 0.
        exposure: For the Poisson loss, the column of the time or size over which each count was taken.

    Returns:
        A `TableFit`: the model, and what was left out.

    Raises:
        InputError: If a column is not there, no row can be used, or one looks like a subtotal or holds a
            code such as -999. `read_table`'s `skip`, `missing` and `literal` settle those.

    Example:
        >>> from pathlib import Path
        >>> from torchhw.regression import fit_table, read_table
        >>> _ = Path("trips.csv").write_text("km,night,fare\\n1,no,5\\n2,no,7\\n4,yes,12\\n5,yes,14\\n")
        >>> fit = fit_table(read_table("trips.csv"), "fare")
        >>> {term: round(weight, 6) for term, weight in fit.model.coefficients_.items()}
        {'1': 3.0, 'km': 2.0, 'night=yes': 1.0}
    """
    table, model = as_table(table), model or Regressor()
    if not 0 <= holdout < 1:
        raise InputError(f"holdout is a share of the rows, at least 0 and below 1; got {holdout}")
    settings = Settings.of_model(model)
    # A lone name would otherwise be taken letter by letter.
    inputs = [inputs] if isinstance(inputs, str) else inputs
    categorical = [categorical] if isinstance(categorical, str) else categorical
    chooser = InputChooser(
        table, target, inputs, categorical, weights, exposure, base or {}, settings.objective.logistic
    )

    def fit(
        choice: ColumnChoice, is_guess: bool = False, must_fit: Sequence[int] = ()
    ) -> tuple[Fitted, FittingPass]:
        fitting = FittingPass(chooser, choice, settings, holdout, is_guess, must_fit)
        return fitting.run(compare_degrees, callback), fitting

    try:  # The first rows nearly always show which columns are inputs, and then one pass is enough.
        fitted, done = fit(chooser.guess(), is_guess=True)
    except _WrongGuessError as error:
        fitted, done = fit(error.right_choice)
    # A held-out row that the fit cannot estimate has no loss to score, so it is fitted instead.
    must_fit: list[int] = []
    while holdout and fitted.results.dependent_ and (rows := _held_out_without_estimate(fitted, done)):
        must_fit += rows
        fitted, done = fit(done.rows.choice, must_fit=must_fit)
    if holdout and not fitted.results.n_held_out_:
        why = (
            "cannot be estimated from the others"
            if must_fit
            else "is the first of one of a category's levels"
        )
        raise InputError(f"no row can be held out: each {why}")
    if len(fitted.results.degrees_) > 1:
        _report_degrees(fitted.results.degrees_, callback)
    model._conclude(fitted)
    return TableFit(model, done)


def _held_out_without_estimate(fitted: Fitted, done: "FittingPass") -> list[int]:
    """The numbers of the held-out rows that break a relation, such as b = 2a, which all fitted rows obey."""
    found, start = list[int](), 0
    for batch in done.again():
        if len(rows := np.flatnonzero(batch.parts == HELD_OUT)):
            inputs = batch.inputs.take(rows).recoded(fitted.sources).values
            found += (start + rows[list(fitted.not_estimable(inputs))]).tolist()
        start += len(batch)
    return found


def _report_degrees(scores: list[DegreeScore], callback: Callback) -> None:
    for score in scores:
        losses = {"training": score.loss, "held-out": score.holdout_loss, "cross-validated": score.cv_loss}
        for run, loss in losses.items():
            if loss is not None:
                callback(Progress(run, score.degree, scores[-1].degree, {"loss by degree": loss}))


class _WrongGuessError(Exception):
    """The first rows were misleading about the inputs, so the fit must start again."""

    def __init__(self, right_choice: ColumnChoice) -> None:
        self.right_choice = right_choice


class FittingPass:
    """One pass over this rank's share of the table. It feeds a fit, and logs the lines that it skips.

    If the choice of inputs `is_guess`, the pass also counts what each column holds, to check that choice.
    `must_fit` has the numbers of rows that may not be held out.
    """

    def __init__(
        self,
        chooser: InputChooser,
        choice: ColumnChoice,
        settings: Settings,
        holdout: float,
        is_guess: bool,
        must_fit: Sequence[int],
    ) -> None:
        self.chooser, self.settings = chooser, settings
        self.rows = ChosenRows(chooser.table, choice, settings)
        self.ranks, self.skip_log = Ranks.of(settings.distributed), SkipLog(chooser.table.files)
        self._holdout, self._is_guess, self._must_fit = holdout, is_guess, must_fit
        self._splitter: RowSplitter | None = None
        self._kept: list[Batch] | None = [] if self.ranks.size == 1 else None

    def run(self, compare_degrees: bool, callback: Callback) -> Fitted:
        """Fit the rows. Raise `_WrongGuessError` if the whole table calls for other inputs."""
        try:
            fitted = fit_stream(self._batches(), self.settings, compare_degrees, callback)
        except InputError:
            # A wrong guess may have caused this refusal, for instance by making a category of free text.
            if self._is_guess and self.chooser.undecided:
                choice = choose_from_all_rows(self.chooser, self.ranks)
                if not choice.reads_like(self.rows.choice):
                    raise _WrongGuessError(choice) from None
            raise
        table, target, exposure = self.rows.table, self.chooser.target, self.chooser.exposure
        return fitted.named(
            self.rows.formulas,
            target_name_=target.name,
            target_is_formula_=target.formula is not None,
            outcomes_=self.rows.outcomes,
            exposure_name_=None if exposure is None else table.names[exposure],
            table_width_=None if table.has_header else len(table.names),
        )

    def _batches(self) -> Iterator[Batch]:
        self._require_numbers_as_target()
        self._require_inputs()
        # Each rank of a descent gets all the rows, and needs them in the table's order.
        needs_order = self.ranks.size > 1 and self.settings.chosen_method != "exact"
        splits = self._holdout or self.settings.fold_count or needs_order
        counted = RowCounts.of(self.rows, self.ranks) if splits or self.rows.needs_levels else None
        self.rows.settle(counted)
        if splits and counted:
            self._splitter = RowSplitter(counted, self._holdout, self._must_fit, self.settings, self.ranks)
        numbered = self._numbered()
        if needs_order:
            everyones = [each for theirs in gather(self.ranks, list(numbered)) for each in theirs]
            numbered = iter(sorted(everyones, key=itemgetter(0))[self.ranks.share(len(everyones))])
        yield from (self.rows.as_fitted(batch) for _, batch in numbered)

    def again(self) -> Iterable[Batch]:
        """Every rank's rows, in the same parts as in the fit. One rank may call this alone."""
        return self._read_again() if self._kept is None else self._kept

    def _read_again(self) -> Iterator[Batch]:
        start = 0
        for batch in filter(len, map(self.rows.usable, self.rows.read())):
            yield self._splitter.split(batch, start) if self._splitter else batch
            start += len(batch)

    def _require_numbers_as_target(self) -> None:
        """Refuse a target of two words under a loss that needs numbers."""
        target, head = self.rows.choice.target, self.rows.table.head
        if target.formula or target.is_category:
            return
        cells = [cell for cell in dict.fromkeys(head.samples[target.columns[0]]) if not head.is_missing(cell)]
        if head.kind(target.columns[0]) == "text" and not any(map(is_number, cells)):
            has_outcomes = len(outcomes_among(cells)) == 2
        else:
            has_outcomes = are_truths(cells) and not all(map(is_number, cells))
        if has_outcomes and not self.settings.objective.logistic:
            raise InputError(
                f"{target.name} holds words ({listed(cells)}), but the {self.settings.loss} loss needs "
                f"numbers. For a target with two outcomes, give {option('loss', 'logistic')}"
            )

    def _require_inputs(self) -> None:
        choice, degree = self.rows.choice, self.settings.degree
        if degree and not choice.inputs:
            reasons = "".join(f"; {name}: {why}" for name, why in list(choice.ignored.items())[:3])
            raise InputError(f"the table has no column to predict {choice.target.name!r} from{reasons}")
        if isinstance(degree, int):  # refuse too many terms before any row is read
            count_terms(
                len(choice.inputs) - len(in_form(choice.inputs, "category")), degree, MAX_FITTED_TERMS
            )

    def _numbered(self) -> Iterator[tuple[int, Batch]]:
        """Yield each batch with the number of its first row. Without a splitter, that number is always 0."""
        inputs, count = self.rows.choice.inputs, 0
        stats = ColumnStats(self.chooser, self.chooser.undecided if self._is_guess else [])
        only_counted = [index for index in stats.counts if inputs.get(index) in (None, "date")]
        codes = MissingCodes(self.rows)
        for read in self.rows.read(self.ranks, texts=only_counted):
            stats.add(read)
            self.skip_log.add(read)
            if len(batch := self.rows.usable(read)):
                codes.add(read)
                start = self._splitter.start_of(position_of(read)) if self._splitter else 0
                batch = self._splitter.split(batch, start) if self._splitter else batch
                count += len(batch)
                if count * (len(inputs) + 1) > _MOST_KEPT_CELLS:
                    self._kept = None
                elif self._kept is not None:
                    self._kept.append(batch)
                yield start, batch
        if self._is_guess:
            self._confirm(stats.choose(self.ranks))
        self._close_log(count)
        codes.refuse_any(self.ranks)

    def _confirm(self, choice: ColumnChoice) -> None:
        if not choice.reads_like(self.rows.choice):
            # A column that was read as numbers has no counts of its levels, so count again, from the text.
            raise _WrongGuessError(choose_from_all_rows(self.chooser, self.ranks))
        self.rows.choice, self._is_guess = choice, False  # its reasons for leaving columns out are final

    def _close_log(self, count: int) -> None:
        """Join the logs of all the ranks, and refuse the table if no row was usable."""
        logs, counts = zip(*gather(self.ranks, (self.skip_log, count)))
        self.skip_log = skip_log = reduce(add, logs)
        if not any(counts):
            skips = skip_log.skipped.first.items()
            example = next(
                (f"; line {line}{skip_log.of_file(file)}: {why}" for (file, line), why in skips), ""
            )
            target = self.rows.choice.target
            if not target.is_category and self.rows.table.kind(target.columns[0]) in ("text", "boolean"):
                example += f". For a target of two words, give {option('loss', 'logistic')}"
            raise InputError(f"no row has a value in every column that the fit uses{example}")
