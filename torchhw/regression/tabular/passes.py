"""The pass over a table that fits a model, and checks on the way that its columns were chosen rightly."""

from collections.abc import Iterable, Iterator
from functools import reduce
from operator import add, itemgetter

import numpy as np

from torchhw.errors import InputError
from torchhw.regression.batches import Batch
from torchhw.regression.polynomials.terms import MAX_FITTED_TERMS, count_terms
from torchhw.regression.settings import Settings
from torchhw.regression.tabular.choosing import Choice, Chooser
from torchhw.regression.tabular.dealing import Dealer
from torchhw.regression.tabular.rows import ChosenRows, in_form, position_of
from torchhw.regression.together import gather, refusing_together
from torchhw.runtime.ranks import Ranks
from torchhw.tables.account import Account
from torchhw.tables.arrays import keep
from torchhw.tables.batch import Batch as TableBatch
from torchhw.tables.tally import Tally

_MOST_KEPT_CELLS = 2**18  # a table so small is not read again for its rows or its picture


class Census:
    """The tallies of some columns, over the rows that have a target."""

    def __init__(self, chooser: Chooser, columns: list[int]) -> None:
        self.chooser, self.tallies = chooser, {index: Tally() for index in columns}

    def add(self, batch: TableBatch) -> None:
        has_target = np.isfinite(batch.numbers[self.chooser.target])
        are_all = has_target.all()
        for index in self.tallies:
            if index in batch.texts:
                cells = batch.texts[index] if are_all else keep(batch.texts[index], has_target)
                self.tallies[index] += Tally.of_cells(cells, self.chooser.table.head, index)
            else:
                values = batch.numbers[index]
                self.tallies[index] += Tally.of_numbers(values if are_all else values[has_target])

    def choose(self, ranks: Ranks) -> Choice:
        everyones = gather(ranks, self.tallies)
        return self.chooser.choose({at: reduce(add, (each[at] for each in everyones)) for at in self.tallies})


def choose_from_all_rows(chooser: Chooser, ranks: Ranks) -> Choice:
    """By a pass of its own, with the columns as text."""
    census = Census(chooser, chooser.undecided)
    with refusing_together(ranks):
        numbers, texts = [chooser.target], chooser.undecided
        for batch in chooser.table.batches(numbers, texts=texts, share=ranks, skip_totals=True):
            census.add(batch)
        return census.choose(ranks)


class FittingPass:
    """This rank's batches, for `fit_batches`. Once they have been taken, it knows what was left out."""

    def __init__(self, chooser: Chooser, choice: Choice, settings: Settings, holdout: float) -> None:
        self.chooser, self.rows, self.settings = chooser, ChosenRows(chooser.table, choice), settings
        self.ranks, self.ignored = Ranks.of(settings.distributed), choice.ignored
        self.account = Account(chooser.table.files)
        self.has_read_all = self.is_in_doubt = False
        self._holdout = holdout
        self._dealer: Dealer | None = None
        self._kept: list[Batch] | None = [] if self.ranks.size == 1 else None

    def batches(self, is_guess: bool) -> Iterator[Batch]:
        """If the choice `is_guess`, and all the rows do not bear it out, they end in an `InputError`."""
        self._require_inputs()
        # Each rank of a descent gets all the rows, and needs them in the table's order.
        needs_order = self.ranks.size > 1 and self.settings.chosen_method != "exact"
        if self._holdout or self.settings.fold_count or needs_order:
            self._dealer = Dealer(self.rows, self._holdout, self.settings, self.ranks)
        numbered = self._numbered(is_guess)
        if needs_order:
            everyones = [each for theirs in gather(self.ranks, list(numbered)) for each in theirs]
            numbered = iter(sorted(everyones, key=itemgetter(0))[self.ranks.share(len(everyones))])
        yield from (batch for _, batch in numbered)

    def again(self) -> Iterable[Batch]:
        """All the ranks' rows, as they were dealt. It needs no other rank."""
        return self._read_again() if self._kept is None else self._kept

    def _read_again(self) -> Iterator[Batch]:
        start = 0
        for batch in filter(len, map(self.rows.usable, self.rows.read())):
            yield self._dealer.deal(batch, start) if self._dealer else batch
            start += len(batch)

    def _require_inputs(self) -> None:
        choice, degree = self.rows.choice, self.settings.degree
        if degree and not choice.inputs:
            reasons = "".join(f"; {name}: {why}" for name, why in list(choice.ignored.items())[:3])
            target = self.rows.table.names[choice.target]
            raise InputError(f"the table has no column to predict {target!r} from{reasons}")
        if isinstance(degree, int):  # too many are refused before the cells are read
            count_terms(
                len(choice.inputs) - len(in_form(choice.inputs, "category")), degree, MAX_FITTED_TERMS
            )

    def _numbered(self, is_guess: bool) -> Iterator[tuple[int, Batch]]:
        """Each batch after the number of its first row, which is only known if there is a dealer."""
        inputs, count = self.rows.choice.inputs, 0
        census = Census(self.chooser, self.chooser.undecided if is_guess else [])
        for read in self.rows.read(self.ranks, [at for at in census.tallies if inputs.get(at) != "number"]):
            census.add(read)
            self.account.add(read)
            if len(batch := self.rows.usable(read)):
                start = self._dealer.start_of(position_of(read)) if self._dealer else 0
                batch = self._dealer.deal(batch, start) if self._dealer else batch
                count += len(batch)
                if self._kept is not None:
                    self._kept = (
                        [*self._kept, batch] if count * (len(inputs) + 1) <= _MOST_KEPT_CELLS else None
                    )
                yield start, batch
        if is_guess:
            self._confirm(census.choose(self.ranks))
        self._close_account(count)
        self.has_read_all = True

    def _confirm(self, choice: Choice) -> None:
        if choice.inputs != self.rows.choice.inputs:
            self.is_in_doubt = True
            raise InputError("the table's first rows are unlike the rest")
        self.ignored = choice.ignored

    def _close_account(self, count: int) -> None:
        accounts, counts = zip(*gather(self.ranks, (self.account, count)))
        self.account = account = reduce(add, accounts)
        if not any(counts):
            skips = account.skipped.first.items()
            example = next(
                (f"; line {line}{account.of_file(file)}: {why}" for (file, line), why in skips), ""
            )
            raise InputError(f"no row has a value in every column that the fit uses{example}")
