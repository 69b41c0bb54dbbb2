"""Which of a table's columns are inputs, in what form, and why each of the others is left out.

The choice depends on counts of what each column holds, in the rows that have a target. Counting the first
rows gives a guess, and counting all of them gives the answer.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import compress
from operator import add
from typing import Literal, NamedTuple

import numpy as np

from torchhw.errors import InputError, option
from torchhw.formula import Formula
from torchhw.regression.columns import MAX_LEVELS, Level, label
from torchhw.regression.together import gather, refusing_together
from torchhw.runtime.ranks import Ranks
from torchhw.tables.arrow import is_string, keep
from torchhw.tables.batch import TableBatch
from torchhw.tables.cells import exactly, is_number, rows_labelled
from torchhw.tables.column_types import CellCounts
from torchhw.tables.separator import quoted
from torchhw.tables.table import Table

Form = Literal["number", "category", "date"]

_SAMPLED_NUMBERS = 100  # this many cells of a numeric column are enough for the guess
_FEW_LEVELS = 20  # a category with up to this many levels needs two rows for each, on average
_ROWS_FOR_A_LEVEL = 5  # a category with more levels needs this many rows for each
# Names that mark an identifier: id, store_id, PassengerId, userID.
_IS_ID = re.compile(r"(?i:(?:.*[\W_])?(?:id|uid|uuid)|id[\W_].*)|.*[a-z]I[dD]").fullmatch
# Names that mark one if its numbers are all different: index, key, row.
_IS_COUNTER = re.compile(
    r"(?i)#|index|idx|key|no\.?|nr\.?|obs|row(?:[ _]?(?:names?|number|no\.?|id))?|(?:serial|s)\W*no\.?|serial"
    r"|unnamed: \d+"
).fullmatch
# Names that mark one only if its numbers count the rows, 1 to n: customerid and wine_no, but not week_no.
_MAY_COUNT_ROWS = re.compile(
    r"(?i)(?!.*(?:hour|day|week|month|year|atomic))"
    r"(?:[a-z]{4,}id|.+[\W_]n[or]\.?|.*number|record|case|seq|sample|subject|obs\.|observation)"
).fullmatch
_MAY_BE_FORMULA = re.compile(r"[-+*/^(−×·÷⁰¹²³⁴-⁹]").search
_SHORTEST_COUNT = 10
_MOST_ADVISED_WORDS = 3
_HOLDS_DATES = "it holds dates or durations, which are an input only if named"
_LIKE_TEXT = "like an identifier, free text or numbers with a unit"
_IS_GENOTYPE = re.compile(r"(?:(.)\1)+").fullmatch  # such as AaBbCc, once its case is folded
_MAY_BE_DATE = re.compile(r"\d{6}|\d{10}|\d{12}|\d{14}").fullmatch  # such as 202401 or 202401311830
_IS_BOUND, _HAS_DIGIT = re.compile(r"[<>≤≥]=? ?-?[\d.,]+|[\d.,]+ ?[-+]").fullmatch, re.compile(r"\d").search
_IS_WHOLE = re.compile(r"\d+(?:\.0)?").fullmatch


def _column_or_formula(table: Table, typed: str) -> int | Formula:
    """The index of the column with this name or, if there is none, the formula that it spells."""
    try:
        return table.find(typed)
    except InputError as error:
        if not _MAY_BE_FORMULA(typed):
            raise
        try:
            return Formula.parse(typed, table.names)
        except InputError as of_formula:
            raise InputError(f"{error}. Nor can it be read as a formula: {of_formula}") from None


def _columns_of(table: Table, term: int | Formula) -> list[int]:
    return [term] if isinstance(term, int) else list(map(table.names.index, term.variables))


class Target(NamedTuple):
    """What is predicted: a column, or a formula of columns."""

    name: str
    columns: list[int]
    formula: Formula | None
    is_category: bool  # whether it is read as two outcomes, and not as numbers

    def is_filled_in(self, batch: TableBatch) -> np.ndarray:
        if self.is_category:
            return batch.levels[self.columns[0]].codes >= 0
        return np.asarray(np.all([np.isfinite(batch.numbers[index]) for index in self.columns], axis=0))


@dataclass(frozen=True)
class ColumnChoice:
    """The role of each column in a fit. Columns are given by their index in the table."""

    target: Target
    weights: int | None
    exposure: int | None
    inputs: dict[int, Form]  # the columns that are read, in the model's order
    ignored: dict[str, str]  # why each other column is not an input, by its name
    spellings: dict[int, dict[str, str]]  # for each category, the level that each rare spelling means
    terms: list[int | Formula] | None  # the inputs as they were named, or None if none is a formula
    bases: dict[int, str]  # the base level that the user named for a column

    def reads_like(self, other: "ColumnChoice") -> bool:
        """Whether both choices give the model the same numbers."""
        return (self.inputs, self.spellings) == (other.inputs, other.spellings)


class InputChooser:
    """Applies the user's request to a table. The `undecided` columns must be counted in all the rows."""

    def __init__(
        self,
        table: Table,
        target: str,
        inputs: Sequence[str] | None,
        categorical: Sequence[str],
        weights: str | None,
        exposure: str | None,
        bases: Mapping[str, Level],
        is_logistic: bool,
    ) -> None:
        self.table, predicted = table, _column_or_formula(table, target)
        self.weights, self.exposure = (None if x is None else table.find(x) for x in (weights, exposure))
        self.bases = {table.find(name): label(level) for name, level in bases.items()}
        if isinstance(predicted, int):
            has_words = is_logistic and (
                predicted in self.bases or table.kind(predicted) in ("text", "boolean")
            )
            self.target = Target(table.names[predicted], [predicted], None, has_words)
        else:
            self.target = Target(predicted.text, _columns_of(table, predicted), predicted, False)
        self.are_named, self.categorical = inputs is not None, dict.fromkeys(map(table.find, categorical))
        read = (_column_or_formula(table, typed) for typed in inputs or ())
        terms = list({each if isinstance(each, int) else each.text: each for each in read}.values())
        named = dict.fromkeys(index for term in terms for index in _columns_of(table, term))
        terms += [index for index in self.categorical if index not in named]
        self.terms = None if all(isinstance(term, int) for term in terms) else terms
        named |= self.categorical
        if predicted in (self.weights, self.exposure):
            role = "weights" if predicted == self.weights else "exposure"
            raise InputError(f"{self.target.name!r} is the target, so it cannot be the {role} too")
        if set(self.target.columns) <= set(named):
            raise InputError(f"{self.target.name!r} is the target, so it cannot be an input too")
        others = set(range(len(table.names))) - {*self.target.columns, self.weights, self.exposure}
        self.candidates = list(named if self.are_named else sorted({*others, *named}))
        is_filled = (
            (lambda cell: not table.head.is_missing(cell)) if self.target.is_category else self._is_filled
        )
        in_head = zip(*(table.head.samples[index] for index in self.target.columns))
        self._has_target = [all(map(is_filled, cells)) for cells in in_head]
        self._in_head = {index: self._count_head(index) for index in self.candidates}
        not_categorical = [index for index in self.candidates if index not in self.categorical]
        self._settled = {index: why for index in not_categorical if (why := self._why_never_default(index))}
        self.undecided = [index for index in self.candidates if index not in self._settled]
        if order := table.head.options.dates:
            self._require_dates(order)

    def _require_dates(self, order: str) -> None:
        """Refuse an order of dates that applies to no column, or to digits that it cannot read."""
        table, used = self.table, [*self.candidates, *self.target.columns]
        has_digits = any(_MAY_BE_DATE(cell) for index in used for cell in table.head.samples[index][:1])
        if "date" not in map(table.kind, used if has_digits else range(len(table.names))):
            raise InputError(
                f"no column in use holds dates in the order {order}. Write the dates like 2024-01-31 or "
                f"2024-01-31 18:30, or if there are none, leave out {option('dates')}"
            )

    def guess(self) -> ColumnChoice:
        return self._choice(self._in_head)

    def choose(self, counts: Mapping[int, CellCounts]) -> ColumnChoice:
        """The final choice, given the counts of the undecided columns in all the rows."""
        if counts and not any(column.rows for column in counts.values()):
            return self.guess()  # no row has a target, which the fit will report
        choice = self._choice(counts)
        for index, form in choice.inputs.items():
            name, column = self.table.names[index], counts[index]
            if index in self.categorical or index in self.table.head.categories:
                continue
            advice = f"{option('categorical', [name])} takes it as a category"
            if form == "category" and (why := _why_no_category(column)):
                raise InputError(
                    f"{name!r} is not numeric{self._example(index, column.words)}, and {why}; {advice}"
                )
            # A cell such as 2+ or <5 is a value and not a gap, so skipping its rows would bias the fit.
            values = [x for x in column.words if _IS_BOUND(x) or (column.levels[x] > 1 and _HAS_DIGIT(x))]
            if form == "number" and values:
                raise InputError(
                    f"{name!r} has values that are not numbers{self._example(index, values)}. {advice}, and "
                    f"{option('missing', sorted(values))} skips their rows"
                )
            if form == "number" and column.kinds["date"]:
                raise InputError(f"{name!r} has dates among its numbers; write them all as dates")
        return choice

    def _example(self, index: int, words: Iterable[str]) -> str:
        """The first cell of a column that is one of these words, and its line."""
        pattern = exactly(sorted(words)[:MAX_LEVELS])
        for batch in self.table.batches(texts=[index]):
            for row, cell in rows_labelled([batch.texts[index]], pattern).items():
                return f" (line {batch.lines[row]} has {quoted(cell)})"
        return ""

    def _choice(self, counts: Mapping[int, CellCounts]) -> ColumnChoice:
        inputs, ignored = dict[int, Form](), dict[str, str]()
        for index in self.candidates:
            if index in self.categorical:
                inputs[index] = "category"
            elif self.are_named or not (why := self._settled.get(index) or _why_not_default(counts[index])):
                kind = "date" if self.table.head.kind(index) == "date" else counts[index].kind
                is_category = kind == "text" or index in self.table.head.categories
                inputs[index] = "category" if is_category else "date" if kind == "date" else "number"
            elif not self._is_padding(index):
                ignored[self.table.names[index]] = why
        literal = self.table.head.options.literal
        categories = (index for index, form in inputs.items() if form == "category")
        spellings = {index: _usual_spellings(counts[index].levels, literal) for index in categories}
        return ColumnChoice(
            self.target, self.weights, self.exposure, inputs, ignored, spellings, self.terms, self.bases
        )

    def _is_filled(self, cell: str) -> bool:
        return is_number(cell) and not self.table.head.is_missing(cell)

    def _is_padding(self, index: int) -> bool:
        """Whether a column is empty and unnamed, as when each line ends with a separator."""
        return index in self.table.unnamed and self.table.head.kind(index) == "empty"

    def _cells_in_head(self, index: int) -> list[str]:
        cells = self.table.head.samples[index]
        return list(compress(cells, self._has_target)) or list(cells)

    def _count_head(self, index: int) -> CellCounts:
        head, cells = self.table.head, self._cells_in_head(index)
        if head.kind(index) in ("number", "date"):
            cells = cells[:: len(cells) // _SAMPLED_NUMBERS + 1]
        return CellCounts.of_spellings(Counter(cells), head, index)

    def _why_never_default(self, index: int) -> str | None:
        """A reason to leave a column out that no later row could change, so it need not be read."""
        if self.are_named:
            return None
        name, column = self.table.names[index], self._in_head[index]
        if index in self.table.unnamed:
            return "it has no name, like an index"
        numbers = filter(self._is_filled, self.table.head.samples[index])
        if column.kind == "number" and _is_identifier(name, numbers):
            return "it is an identifier, going by its name and its whole numbers"
        if column.kind == "empty" and _IS_ID(name):  # it may be filled further down
            return "it is an identifier, going by its name"
        if self.table.head.kind(index) == "date":
            return _HOLDS_DATES
        if column.kind == "date" or (column.kind == "text" and _count_levels(column) > MAX_LEVELS):
            return _why_not_default(column)
        return None


def _is_identifier(name: str, cells: Iterable[str]) -> bool:
    """Whether a column of numbers is an identifier. The vaguer its name, the more its numbers must show."""
    if not (_IS_ID(name) or _IS_COUNTER(name) or _MAY_COUNT_ROWS(name)):
        return False
    written = list(cells)
    if not all(map(_IS_WHOLE, written)):
        return False
    numbers = {int(cell.removesuffix(".0")) for cell in written}
    are_distinct = len(numbers) == len(written)
    is_count = len(numbers) >= _SHORTEST_COUNT and max(numbers) - min(numbers) == len(numbers) - 1
    return bool(_IS_ID(name) or (are_distinct and (_IS_COUNTER(name) or is_count)))


def _why_not_default(column: CellCounts) -> str | None:
    if column.kind == "empty":
        return f"it holds only {quoted(min(column.levels))}" if column.levels else "it is empty"
    if column.kind == "date":
        return _HOLDS_DATES
    if column.kind == "text" and _count_levels(column) > MAX_LEVELS:
        return f"it is text with over {MAX_LEVELS:,} different values, {_LIKE_TEXT}"
    if column.kind == "number" and (words := sorted(column.words)):
        return (
            f"it has words among its numbers, such as {quoted(words[0])}; if they stand for missing values, "
            f"give {option('missing', words[:_MOST_ADVISED_WORDS])}, or else name it in "
            + option("categorical")
        )
    if 2 * column.filled < column.rows:
        return f"it is mostly empty, with a value in {column.filled:,} of {column.rows:,} rows"
    if column.kind != "text":
        return None
    if _count_levels(column) == 1:
        return "it is the same text in every row"
    why = _why_no_category(column)
    return why and f"{why}, such as {quoted(min(column.levels))}, {_LIKE_TEXT}"


def level_key(level: str) -> str:
    """A key that is equal for two spellings of one level. Short codes such as Aa keep their case."""
    text = " ".join(unicodedata.normalize("NFKC", level).split()).rstrip(". ") or level
    folded = text.casefold()
    is_odd = len(text) <= 3 and text not in (folded, text.upper(), text.title())
    is_code = is_odd or len(set(filter(str.isalpha, folded))) < 3 or _IS_GENOTYPE(folded)
    return text if is_code and folded not in ("no", "on", "off") else folded


def _count_levels(column: CellCounts) -> int:
    return len(set(map(level_key, column.levels)))


def _usual_spellings(levels: Counter[str], literal: Sequence[str]) -> dict[str, str]:
    """Map each rarer spelling of a level to its commonest one, or in a tie to the shortest."""
    usual: dict[str, str] = {}
    ordered = sorted(levels.keys() - literal, key=lambda level: (-levels[level], len(level), level))
    read_as = {level: usual.setdefault(level_key(level), level) for level in ordered}
    return {level: other for level, other in read_as.items() if level != other}


def _why_no_category(column: CellCounts) -> str | None:
    """Object to levels with too few rows each, which would fit noise. The model checks `MAX_LEVELS`."""
    levels, rows = _count_levels(column), column.filled
    most = max(min(rows - 1, 2), min(rows // 2, _FEW_LEVELS), rows // _ROWS_FOR_A_LEVEL)
    return f"it has {levels:,} different values in {rows:,} rows" if most < levels <= MAX_LEVELS else None


def distinct_names(table: Table, used: Sequence[int]) -> tuple[str, ...]:
    """The names for the model. Two inputs of one name could not be told apart in its terms."""
    names = tuple(table.names[index] for index in used)
    for name, count in Counter(names).items():
        if count > 1:
            places = " and ".join(str(index + 1) for index in used if table.names[index] == name)
            raise InputError(
                f"columns {places} are both called {name!r}; rename one, or use only one of them"
            )
    return names


class ColumnStats:
    """Counts what some columns hold, batch by batch, in the rows that have a target."""

    def __init__(self, chooser: InputChooser, columns: list[int]) -> None:
        self.chooser, self.counts = chooser, {index: CellCounts() for index in columns}

    def add(self, batch: TableBatch) -> None:
        has_target = self.chooser.target.is_filled_in(batch)
        are_all = has_target.all()
        head = self.chooser.table.head
        for index in self.counts:
            if index in batch.levels:
                codes, names = batch.levels[index]
                codes = codes if are_all else codes[has_target]
                sizes = np.bincount(codes + 1, minlength=len(names) + 1).tolist()  # the missing ones first
                column = CellCounts.of_spellings(
                    {name: n for name, n in zip(["", *names], sizes) if n}, head, index
                )
            elif index in batch.texts:
                cells = batch.texts[index] if are_all else keep(batch.texts[index], has_target)
                column = CellCounts.of_cells(cells, head, index)
            else:
                values, cells = batch.numbers[index], batch.cells[index]
                numbers = np.count_nonzero(np.isfinite(values) & has_target)
                column = CellCounts(int(np.count_nonzero(has_target)), Counter({"number": int(numbers)}))
                if is_string(cells):  # a cell that was not read as a number may be a word
                    words = CellCounts.of_cells(keep(cells, has_target & np.isnan(values)), head, index)
                    column += replace(words, rows=0)
            self.counts[index] += column

    def choose(self, ranks: Ranks) -> ColumnChoice:
        everyones = gather(ranks, self.counts)
        return self.chooser.choose({at: reduce(add, (each[at] for each in everyones)) for at in self.counts})


def choose_from_all_rows(chooser: InputChooser, ranks: Ranks) -> ColumnChoice:
    """Choose the inputs by a separate pass over the table, which reads the columns as text."""
    stats = ColumnStats(chooser, chooser.undecided)
    with refusing_together(ranks):
        target, texts = chooser.target, chooser.undecided
        numbers, levels = ([], target.columns) if target.is_category else (target.columns, [])
        for batch in chooser.table.batches(numbers, levels, texts=texts, share=ranks, skip_totals=True):
            stats.add(batch)
        return stats.choose(ranks)
