"""The options that say how to read a table, which `regress fit` and `regress predict` share."""

import csv
import re
from collections.abc import Callable
from functools import wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option
from typer.core import TyperCommand

from torchhw.cli.options import lower
from torchhw.errors import InputError

if TYPE_CHECKING:
    from torchhw.tables.table import Table

TablePaths = Annotated[
    list[Path],
    Argument(
        metavar="TABLE...",
        help="Text, a workbook or Parquet; - is standard input. Several must have the same columns.",
    ),
]
# The type, the help and the placeholder of each option of `read_table`.
_READING: dict[str, tuple[Any, str, str | None]] = {
    "encoding": (str, "The file's encoding, if not UTF-8, UTF-16 or Windows-1252.", None),
    "separator": (str, "One character, tab or space. Default: found from the file.", None),
    "decimal": (str, "The decimal mark, . or , Default: found from the file.", None),
    "header_line": (int, "The header's line, or 0 for none. Default: found from the file.", None),
    "lines": (str, "Read only these lines, such as 5-80 or 81-.", "A-B"),
    "row_names": (bool, "Under a short header, whether the first columns are those without a name.", None),
    "quotes": (bool, 'Whether " encloses cells. Default: yes, unless it takes in rows.', None),
    "missing": (list[str], "A code for a missing value, such as -999. Repeat for more.", "CODE"),
    "skip": (list[str], "Leave out the rows with this label, such as Subtotal. Repeat for more.", "LABEL"),
    "literal": (
        list[str],
        "A cell that is data, such as a region NA or a real -999. Repeat for more.",
        "CELL",
    ),
    "dates": (str, "The order in dates such as 01/02/2024 or 20240201: dmy, mdy or ymd.", None),
    "sheet": (str, "A workbook's sheet: its name, or its number from 1.", None),
}


def reads_a_table(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command those options. Its first argument gets them, ready for `read_table`."""

    @wraps(command)
    def with_options(**given: Any) -> None:
        reading = {name: given.pop(name) for name in _READING}
        separator = {"tab": "\t", "\\t": "\t", "space": " "}.get(reading["separator"], reading["separator"])
        reading |= {
            "separator": separator,
            "lines": _line_range(reading["lines"]),
            "dates": lower(reading["dates"]),
        }
        command(reading | {name: reading[name] or () for name in ("missing", "skip", "literal")}, **given)

    _, *parameters = signature(command).parameters.values()
    for name, (kind, text, metavar) in _READING.items():
        option = Option(None, help=text, metavar=metavar, rich_help_panel="Reading the table")
        parameters.append(Parameter(name, Parameter.KEYWORD_ONLY, default=option, annotation=kind | None))
    with_options.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    with_options.__annotations__ = {each.name: each.annotation for each in parameters}
    return with_options


class InSections(TyperCommand):
    """A command whose plain help has a section for each panel. Typer draws those only through rich."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[Any]] = {}
        for each in self.get_params(ctx):
            title = getattr(each, "rich_help_panel", None) or f"{each.param_type_name.title()}s"
            sections.setdefault(title, []).append(each.get_help_record(ctx))
        for title, records in sections.items():
            with formatter.section(title):
                formatter.write_dl(records)


def _line_range(text: str | None) -> tuple[int, int | None] | None:
    """Read the value of `--lines` as the first and last line. An open end is None."""
    if text is None:
        return None
    if not (ends := re.fullmatch(r"(\d*)-(\d*)", text.strip())):
        raise InputError(f"--lines must be two line numbers, such as 5-80 or 81-; got {text!r}")
    return int(ends[1] or 1), int(ends[2]) if ends[2] else None


def split_names(given: list[str] | None, table: "Table | None" = None) -> list[str]:
    """The names in each `A,B` of a repeated option.

    Each is read as a row of CSV, so a name with a comma can be put in quotes. One that is the whole name of a
    column of `table` is not split.
    """
    names: list[str] = []
    for text in given or ():
        cells = next(csv.reader([text.replace("\n", " ")], skipinitialspace=True), [])
        names += [text] if table and text in table.names else filter(None, cells)
    return names
