"""What is shown in a terminal or a notebook: the table of a result, and progress bars.

A result describes itself once, as a `ResultTable`, which is then set as text or as HTML. Names that come from
a user's files are escaped in both, so they can neither control a terminal nor add markup to a notebook.
"""

import html
import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple, Self

from torchhw.progress import PIECES, Progress

if TYPE_CHECKING:
    import rich.progress

# Control characters other than the tab, and those that reverse the direction of text.
_CONTROLS = re.compile("[\x00-\x08\x0a-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_MOST_TEXT_ROWS = 30  # about a screen
_MOST_HTML_ROWS = 100
_BEFORE_ANY_RUN = ""  # the key of the bar that is shown until the first report arrives


def printable(text: str) -> str:
    """Replace each control character with its escape sequence, so that a terminal only prints it."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def table(header: Sequence[str], rows: Iterable[Sequence[object]], left: int = 1) -> list[str]:
    """The lines of a table. The first `left` columns are aligned to the left, and the rest to the right."""
    cells = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells)]

    def aligned(place: int, cell: str) -> str:
        return cell.ljust(widths[place]) if place < left else cell.rjust(widths[place])

    return ["  ".join(map(aligned, range(len(widths)), row)).rstrip() for row in cells]


class ResultTable(NamedTuple):
    """The table that a result shows. If it is long, the middle rows are left out."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    notes: Sequence["str | ResultTable"] = ()  # lines, and further tables, below it
    left: int = 1  # how many columns are aligned to the left

    def as_text(self) -> str:
        rows = [list(map(printable, row)) for row in self._at_most(_MOST_TEXT_ROWS)]
        lines = table(list(map(printable, self.header)), rows, self.left)
        notes = (printable(x) if isinstance(x, str) else f"\n{x.as_text()}" for x in self.notes)
        return "\n".join([printable(self.title), *lines, *notes])

    def as_html(self, most_rows: int = _MOST_HTML_ROWS) -> str:
        head = self._html_row("th", self.header)
        body = "".join(self._html_row("td", row) for row in self._at_most(most_rows))
        notes = "".join(f"<p>{_escaped(x)}</p>" if isinstance(x, str) else x.as_html() for x in self.notes)
        grid = f"<table><thead>{head}</thead><tbody>{body}</tbody></table>"
        # The classes keep a notebook from typesetting what lies between two dollar signs.
        opening = '<div class="tex2jax_ignore mathjax_ignore">'
        return f"{opening}<p><b>{_escaped(self.title)}</b></p>{grid}{notes}</div>"

    def _html_row(self, tag: str, cells: Sequence[str]) -> str:
        def element(place: int, cell: str) -> str:
            side = "left" if place < self.left else "right"
            return f'<{tag} style="text-align: {side}">{_escaped(cell)}</{tag}>'

        return f"<tr>{''.join(map(element, range(len(cells)), cells))}</tr>"

    def _at_most(self, count: int) -> Sequence[Sequence[str]]:
        if len(self.rows) <= count:
            return self.rows
        return [*self.rows[: count // 2], ["…"] * len(self.header), *self.rows[-(count // 2) :]]


class ShownAsTable(ABC):
    """A result that prints as its `_table`, in notebooks too. A dataclass must set `repr=False`."""

    @abstractmethod
    def _table(self) -> ResultTable: ...

    def __repr__(self) -> str:
        return self._table().as_text()

    def _repr_html_(self) -> str:
        return self._table().as_html()


def _escaped(text: str) -> str:
    return html.escape(printable(text))


class ProgressBars:
    """A callback that draws a bar for each run, with its step and first value. Use it in a `with` block.

    The bars go to standard error, only if that is a terminal, and vanish at the end of the block.

    Example:
        >>> from torchhw.landscape import trace
        >>> from torchhw.report import ProgressBars
        >>> with ProgressBars() as bars:
        ...     traced = trace("bowl", steps=5, callback=bars)
    """

    def __init__(self) -> None:
        self._display: rich.progress.Progress | None = None
        self._tasks: dict[str, rich.progress.TaskID] = {}

    def __enter__(self) -> Self:
        if sys.stderr.isatty():
            from rich import progress
            from rich.console import Console

            self._display = progress.Progress(
                progress.TextColumn("{task.description}", markup=False),
                progress.BarColumn(),
                progress.TextColumn("{task.fields[status]}", markup=False),
                progress.TimeElapsedColumn(),
                console=Console(stderr=True),
                transient=True,
                redirect_stdout=False,
            )
            self._display.start()
            self._tasks[_BEFORE_ANY_RUN] = self._display.add_task("preparing", total=None, status="")
        return self

    def __call__(self, progress: Progress) -> None:
        """Move the run's bar."""
        if self._display is None:
            return
        if progress.run not in self._tasks:
            self._display.update(self._tasks[_BEFORE_ANY_RUN], visible=False)
            self._tasks[progress.run] = self._display.add_task(progress.run, status="")
        name, value = next(iter(progress.values.items()))
        is_count = progress.run == PIECES
        status = (
            f"{progress.step} of {progress.total}"
            if is_count
            else f"step {progress.step}, {name} {value:.6g}"
        )
        self._display.update(
            self._tasks[progress.run], completed=progress.step, total=progress.total, status=status
        )

    def __exit__(self, *error: object) -> None:
        if self._display is not None:
            self._display.stop()
