"""A result's table, as text for a terminal and as HTML for a notebook. Users' text stays text in both."""

import html
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import NamedTuple

# Control characters other than the tab, and those that reverse the direction of text.
_CONTROLS = re.compile("[\x00-\x08\x0a-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_MOST_TEXT_ROWS = 30  # about a screen
_MOST_HTML_ROWS = 100


def printable(text: str) -> str:
    """Users' text with control characters spelled out, so that it cannot drive a terminal."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def table(header: Sequence[str], rows: Iterable[Sequence[object]], left: int = 1) -> list[str]:
    """Aligned lines, never wrapped or cut. The first `left` columns are set to the left."""
    cells = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells)]

    def aligned(place: int, cell: str) -> str:
        return cell.ljust(widths[place]) if place < left else cell.rjust(widths[place])

    return ["  ".join(map(aligned, range(len(widths)), row)).rstrip() for row in cells]


class ResultTable(NamedTuple):
    """What a result shows of itself, as plain text. A long table is shown without its middle rows."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    notes: Sequence[str] = ()  # lines below the table
    left: int = 1  # how many columns are set to the left

    def as_text(self) -> str:
        rows = [list(map(printable, row)) for row in self._at_most(_MOST_TEXT_ROWS)]
        lines = table(list(map(printable, self.header)), rows, self.left)
        return "\n".join([printable(self.title), *lines, *map(printable, self.notes)])

    def as_html(self) -> str:
        head = self._html_row("th", self.header)
        body = "".join(self._html_row("td", row) for row in self._at_most(_MOST_HTML_ROWS))
        notes = "".join(f"<p>{_escaped(note)}</p>" for note in self.notes)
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
    """Gives a result its `repr` and its look in a notebook from one method. A dataclass needs repr=False."""

    @abstractmethod
    def _table(self) -> ResultTable: ...

    def __repr__(self) -> str:
        return self._table().as_text()

    def _repr_html_(self) -> str:
        return self._table().as_html()


def _escaped(text: str) -> str:
    return html.escape(printable(text))
