"""The rows of a table that a fit uses.

`ChosenRows` converts the table's batches to a model's, `RowCounts` counts them and finds their levels, and
`RowSplitter` assigns rows to the held-out part and to folds.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from itertools import accumulate

import numpy as np

from torchhw.errors import InputError, option
from torchhw.formula import Formula
from torchhw.regression.batches import EXPOSURE_RULE, HELD_OUT, Batch, impossible_exposures, with_exposures
from torchhw.regression.columns import MAX_LEVELS, Columns, Level, Schema, label
from torchhw.regression.formulas import Formulas, without_value
from torchhw.regression.from_table.choose_inputs import ColumnChoice, Form, distinct_names
from torchhw.regression.settings import Settings
from torchhw.regression.targets import find_level, impossible, outcome_codes, two_outcomes
from torchhw.regression.together import gather
from torchhw.runtime.ranks import Ranks
from torchhw.tables.arrow import keep
from torchhw.tables.batch import EVERYTHING, Share, TableBatch
from torchhw.tables.cells import CategoryCodes, encode_levels
from torchhw.tables.table import Table

Position = tuple[int, int]  # where a batch starts in the table: its file's number, and its first line
LevelKey = tuple[int, str]  # an input's place, and one of its levels

_BLOCK_ROWS = 2**16  # rows are shuffled in blocks of this size, so that memory does not grow with the table


def in_form(inputs: Mapping[int, Form], form: Form) -> list[int]:
    return [index for index, own in inputs.items() if own == form]


def as_level(text: str) -> Level:
    """Convert a level such as "10" to a number, so that it sorts after 9. Text such as "007" stays text."""
    for kind in (int, float):
        with suppress(ValueError):
            if label(number := kind(text)) == text and abs(number) < np.inf:
                return number
    return text


def usable_inputs(
    batch: TableBatch,
    inputs: Mapping[int, Form],
    names: tuple[str, ...] | None,
    level_of: Callable[[int, str], Level] = lambda place, text: as_level(text),
) -> Columns:
    """The model's inputs, for those rows of a batch that have a value in every used column."""
    rows = _usable(batch)
    values, levels, dates = np.empty((len(inputs), batch.is_usable.sum())), {}, set()
    for place, (index, form) in enumerate(inputs.items()):
        if form == "category":
            values[place] = batch.levels[index].codes[rows]
            levels[place] = [level_of(place, text) for text in batch.levels[index].names]
        elif form == "date":
            values[place] = batch.dates[index][rows]
            dates.add(place)
        else:
            values[place] = batch.numbers[index][rows]
    return Columns(values.T, Schema(len(inputs), names, levels, frozenset(dates)))


def _usable(batch: TableBatch) -> slice | np.ndarray:
    return slice(None) if batch.is_usable.all() else batch.is_usable  # a slice makes no copy


def _as_outcomes(cells: CategoryCodes, outcomes: Sequence[str]) -> np.ndarray:
    return np.asarray(np.append(outcome_codes(cells.names, outcomes), np.nan)[cells.codes])  # -1 is missing


def _if_it_is_missing() -> str:
    return f"If that stands for a missing value, name it with {option('missing')}"


def position_of(batch: TableBatch) -> Position:
    return batch.file_number, int(batch.lines[0])


class ChosenRows:
    """The rows that a fit uses. They can be read any number of times.

    Attributes:
        outcomes: The two levels of a target of words.
        formulas: How the fitted columns are made, if some are formulas.
    """

    def __init__(self, table: Table, choice: ColumnChoice, settings: Settings) -> None:
        self.table, self.choice, self._settings = table, choice, settings
        self.names = distinct_names(table, list(choice.inputs))
        self._spellings = [choice.spellings.get(index, {}) for index in choice.inputs]
        self._bases: dict[int, str] = {}
        self.outcomes: list[str] | None = None
        self.formulas: Formulas | None = None

    @property
    def needs_levels(self) -> bool:
        """Whether every level must be known before the first row can be converted."""
        choice = self.choice
        return bool(
            choice.target.is_category or choice.bases or (choice.terms and in_form(choice.inputs, "category"))
        )

    def settle(self, counted: "RowCounts | None") -> None:
        """Find the outcomes, the bases and the formulas' columns. `needs_levels` calls for counts."""
        choice, target, places = self.choice, self.choice.target, list(self.choice.inputs)
        levels: dict[int, list[Level]] = {
            places.index(index): [] for index in in_form(choice.inputs, "category")
        }
        for place, text in counted.first_rows if counted else ():
            levels[place].append(as_level(text))
        if counted and not counted.counts:
            return  # no row is usable, which the fit will report
        if counted and target.is_category:
            commonest_first = sorted(counted.outcomes, key=lambda text: (-counted.outcomes[text], text))
            advice, base = (
                f"skip their rows by naming each with {option('missing')}",
                choice.bases.get(target.columns[0]),
            )
            self.outcomes = two_outcomes(commonest_first, target.name, advice, base)
        for index, typed in choice.bases.items():
            name = self.table.names[index]
            if choice.inputs.get(index) == "category":
                own = sorted(map(label, levels[places.index(index)]))
                self._bases[places.index(index)] = find_level(typed, own, name)
            elif not (target.is_category and index in target.columns):
                advice = "" if index in target.columns else f"; name it in {option('categorical')}"
                raise InputError(f"{name} is not a category of this fit, so it has no base level{advice}")
        if choice.terms:
            dates = frozenset(map(places.index, in_form(choice.inputs, "date")))
            sources = Schema(len(places), self.names, levels, dates, self._bases)
            inputs = [places.index(each) if isinstance(each, int) else each.typed for each in choice.terms]
            self.formulas = Formulas(sources.joined(sources), list(inputs), self._settings)

    def read(self, share: Share = EVERYTHING, texts: Sequence[int] = ()) -> Iterator[TableBatch]:
        """Read the table's batches.

        A closing total, rows of weight 0 and rows in which a formula has no value are skipped and reported.
        """
        choice, target = self.choice, self.choice.target
        weights = [index for index in (choice.weights, choice.exposure) if index is not None]
        as_numbers, as_levels = ([], target.columns) if target.is_category else (target.columns, [])
        numbers = list(dict.fromkeys([*in_form(choice.inputs, "number"), *as_numbers, *weights]))
        # A target of dates or durations is in days.
        in_days = [index for index in as_numbers if self.table.head.kind(index) == "date"]
        levels = in_form(choice.inputs, "category") + as_levels
        dates = in_form(choice.inputs, "date") + in_days
        formulas = [each for each in (target.formula, *(choice.terms or ())) if isinstance(each, Formula)]
        for batch in self.table.batches(numbers, levels, dates, texts, share, skip_totals=True):
            batch.numbers |= {index: batch.dates[index] for index in in_days}
            if self._settings.objective.logistic and not (target.is_category or target.formula):
                self._read_truths(batch, target.columns[0])
            if choice.weights is not None:
                self._check_factor(batch, choice.weights, "weight", batch.numbers[choice.weights] < 0)
            for formula in formulas:
                if reasons := without_value(formula, self._numbers_of(batch), batch.is_usable):
                    batch.drop(list(reasons), list(reasons.values()))
            if self._settings.objective.is_likelihood and not target.is_category:
                self._check_targets(batch)
            if choice.exposure is not None:
                is_impossible = impossible_exposures(batch.numbers[choice.exposure], self._targets(batch))
                self._check_factor(batch, choice.exposure, "exposure", is_impossible)
            yield batch

    def _read_truths(self, batch: TableBatch, index: int) -> None:
        """Read words such as yes and no as numbers, in a column that otherwise holds 1 and 0."""
        is_unread = np.isnan(numbers := batch.numbers[index])
        if is_unread.any() and np.isin(numbers[~is_unread], (0, 1)).all():
            cells = keep(batch.cells[index], is_unread)
            words = encode_levels(cells, partial(self.table.head.level_of, index))
            batch.numbers[index] = numbers.copy()
            batch.numbers[index][is_unread] = _as_outcomes(words, ("0", "1"))

    def _numbers_of(self, batch: TableBatch) -> dict[str, np.ndarray]:
        return {self.table.names[index]: values for index, values in (batch.numbers | batch.dates).items()}

    def _targets(self, batch: TableBatch) -> np.ndarray:
        """The target in every row of the batch, usable or not."""
        _, (index, *_), formula, is_category = self.choice.target
        if is_category:
            return _as_outcomes(batch.levels[index], self.outcomes or ())
        if formula:
            return np.asarray(formula(*map(self._numbers_of(batch).get, formula.variables)))
        return batch.numbers[index]

    def _check_targets(self, batch: TableBatch) -> None:
        name, targets, loss = self.choice.target.name, self._targets(batch), self._settings.objective
        is_impossible, rule = impossible(targets, loss)
        if (is_impossible := is_impossible & batch.is_usable).any():
            row, advice = is_impossible.argmax(), _if_it_is_missing()
            if loss.logistic and not self.choice.target.formula:
                base = option("base", {name: label(float(targets[batch.is_usable].min()))})
                advice += f". If the column has two values, name the one that means no, as in {base}"
            raise InputError(
                f"{batch.file}, line {batch.lines[row]}: {name} is {targets[row]:g}, but {rule}. {advice}"
            )

    def _check_factor(self, batch: TableBatch, index: int, role: str, is_impossible: np.ndarray) -> None:
        """Check a column of weights or exposures, and skip the rows in which it is 0."""
        values, name = batch.numbers[index], self.table.names[index]
        if (is_impossible := is_impossible & batch.is_usable).any():
            row, rule = (
                is_impossible.argmax(),
                "a weight cannot be negative" if role == "weight" else EXPOSURE_RULE,
            )
            where = f"{batch.file}, line {batch.lines[row]}"
            raise InputError(f"{where}: {name} is {values[row]:g}, but {rule}. {_if_it_is_missing()}")
        if not values.all():
            batch.drop(np.flatnonzero(values == 0), f"its {role}, {name}, is 0")

    def _level(self, place: int, text: str) -> Level:
        return as_level(self._spellings[place].get(text, text))

    def inputs(self, batch: TableBatch) -> Columns:
        inputs = usable_inputs(batch, self.choice.inputs, self.names, self._level)
        return Columns(inputs.values, replace(inputs.schema, bases=self._bases))

    def usable(self, batch: TableBatch) -> Batch:
        """The usable rows, with the columns that the formulas read. `as_fitted` then applies those."""
        choice, rows = self.choice, _usable(batch)
        weights = None if choice.weights is None else batch.numbers[choice.weights][rows]
        usable = Batch(self.inputs(batch), self._targets(batch)[rows], weights)
        return (
            usable
            if choice.exposure is None
            else with_exposures(usable, batch.numbers[choice.exposure][rows])
        )

    def as_fitted(self, batch: Batch) -> Batch:
        return replace(batch, inputs=self.formulas.apply(batch.inputs)) if self.formulas else batch


@dataclass
class RowCounts:
    """What a first pass finds out about the usable rows of all the ranks."""

    counts: dict[Position, int] = field(default_factory=dict)  # the rows in each batch
    first_rows: dict[LevelKey, tuple[Position, int]] = field(default_factory=dict)  # of each level
    outcomes: Counter[str] = field(default_factory=Counter)  # the spellings in a target of words

    @classmethod
    def of(cls, rows: ChosenRows, ranks: Ranks) -> "RowCounts":
        own, whole = cls(), cls()
        for batch in rows.read(ranks):
            if batch.is_usable.any():
                own._add(rows, batch)
        for each in gather(ranks, own):
            whole.counts |= each.counts
            whole.outcomes += each.outcomes
            for level, row in each.first_rows.items():
                whole._note(level, row)
        return whole

    def _add(self, rows: ChosenRows, batch: TableBatch) -> None:
        position, target = position_of(batch), rows.choice.target
        self.counts[position] = int(batch.is_usable.sum())
        if target.is_category and len(self.outcomes) <= MAX_LEVELS:
            codes, names = batch.levels[target.columns[0]]
            self.outcomes += Counter(dict(zip(names, np.bincount(codes[batch.is_usable]).tolist())))
        if in_form(rows.choice.inputs, "category"):
            inputs = rows.inputs(batch)
            inputs.own_schema()  # refuses too many levels
            for place, levels in inputs.schema.levels.items():
                for code, row in zip(*np.unique(inputs.codes(place), return_index=True)):
                    self._note((place, label(levels[code])), (position, int(row)))

    def _note(self, level: LevelKey, row: tuple[Position, int]) -> None:
        self.first_rows[level] = min(row, self.first_rows.get(level, row))  # two codes may be one level


class RowSplitter:
    """Assigns each row to the held-out part or a fold, alike for any batches, files and ranks.

    Counting gives each row a number, and its part depends only on that number and the seed. A
    level's first row is never held out, since a level that was not fitted could not be scored. Nor are the
    rows whose numbers are in `must_fit`.
    """

    def __init__(
        self, counted: RowCounts, holdout: float, must_fit: Sequence[int], settings: Settings, ranks: Ranks
    ) -> None:
        self.holdout, self.folds, self._must_fit = holdout, settings.fold_count, np.array(must_fit, np.intp)
        counts, first_rows = counted.counts, counted.first_rows
        self._positions = sorted(counts)
        *self._starts, self.total = accumulate((counts[each] for each in self._positions), initial=0)
        if holdout and self.total and not 0 < round(holdout * self.total) < self.total:
            raise InputError(f"holding out {holdout:g} of {self.total} rows leaves one side without any")
        self._never_held_out = [self.start_of(position) + row for position, row in first_rows.values()]
        self._random = ranks.generator(settings.seed).bit_generator
        self._parts_of_block = lru_cache(maxsize=1)(self._split_block)

    def start_of(self, position: Position) -> int:
        """The number of the first row of the batch at this position."""
        return self._starts[bisect_right(self._positions, position) - 1]

    def split(self, batch: Batch, start: int) -> Batch:
        """The batch with each row's part. `start` is the number of its first row."""
        blocks = range(start // _BLOCK_ROWS, (start + len(batch) - 1) // _BLOCK_ROWS + 1)
        parts = np.concatenate([self._parts_of_block(block) for block in blocks])
        return replace(batch, parts=parts[start % _BLOCK_ROWS :][: len(batch)], is_dealt=True)

    def _split_block(self, block: int) -> np.ndarray:
        start, end = block * _BLOCK_ROWS, min(self.total, (block + 1) * _BLOCK_ROWS)
        random = np.random.Generator(self._random.jumped(block))  # type: ignore[attr-defined]
        parts = np.zeros(end - start, np.intp)
        if self.holdout:
            order = random.permutation(len(parts))
            order = order[~np.isin(start + order, self._never_held_out)]
            parts[order[: round(self.holdout * end) - round(self.holdout * start)]] = HELD_OUT
            parts[self._must_fit[self._must_fit // _BLOCK_ROWS == block] - start] = 0
        if self.folds:
            training = np.flatnonzero(parts != HELD_OUT)
            parts[training] = random.permutation(len(training)) % self.folds
        return parts
