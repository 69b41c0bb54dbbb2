"""An account of the lines that were not used, in memory that does not grow with their number."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice

from torchhw.tables.batch import Batch

MOST_LISTED = 10_000  # of the skipped lines, and of the notes. The rest are only counted

Place = int | tuple[str, int]  # a line or, in a table of several files, a file's name and a line


@dataclass
class Remarks:
    """What there is to say about lines."""

    count: int = 0
    first: dict[tuple[int, int], str] = field(default_factory=dict)  # by the file's number and the line

    @property
    def room(self) -> int:
        return MOST_LISTED - len(self.first)

    def add(self, file_number: int, remarks: dict[int, str], count: int) -> None:
        """Batches must come in order. `remarks` are at least the first `room` of the `count`."""
        self.count += count
        self.first |= {(file_number, line): remarks[line] for line in sorted(remarks)[: self.room]}

    def __add__(self, other: "Remarks") -> "Remarks":
        first = islice(sorted((self.first | other.first).items()), MOST_LISTED)
        return Remarks(self.count + other.count, dict(first))


@dataclass
class Account:
    """It is shown each batch in turn. Those of the ranks add up."""

    files: Sequence[str]
    skipped: Remarks = field(default_factory=Remarks)
    notes: Remarks = field(default_factory=Remarks)
    lines_above: dict[int, list[int]] = field(default_factory=dict)  # by the file's number

    def add(self, batch: Batch) -> None:
        count = len(batch.broken) + len(batch) - int(batch.is_usable.sum())
        if count:
            self.skipped.add(batch.file_number, batch.broken | batch.faults(self.skipped.room), count)
        self.notes.add(batch.file_number, batch.notes, len(batch.notes))
        if batch.lines_above:
            self.lines_above[batch.file_number] = batch.lines_above

    def __add__(self, other: "Account") -> "Account":
        above = dict(sorted((self.lines_above | other.lines_above).items()))
        return Account(self.files, self.skipped + other.skipped, self.notes + other.notes, above)

    def by_place(self, remarks: Remarks) -> dict[Place, str]:
        if len(self.files) == 1:
            return {line: text for (_, line), text in remarks.first.items()}
        return {(self.files[number], line): text for (number, line), text in remarks.first.items()}

    def of_file(self, number: int) -> str:
        """What follows a line's number in a message."""
        return f" of {self.files[number]}" if len(self.files) > 1 else ""
