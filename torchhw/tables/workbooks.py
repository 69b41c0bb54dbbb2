"""A workbook's sheet, written out as text with a line for each row, so that one reader serves both."""

import csv
from datetime import date
from pathlib import Path
from typing import Any

from torchhw.errors import InputError
from torchhw.tables.options import ReadOptions
from torchhw.tables.records import name_key, wanted_keys

SEPARATOR = ","
_SEARCHED_ROWS = 400  # of each sheet, for the wanted names


def write_sheet(path: Path, name: str, options: ReadOptions, target: Path) -> None:
    import python_calamine

    try:
        with path.open("rb") as content:  # so that the content tells the format, and not the suffix
            book = python_calamine.CalamineWorkbook.from_filelike(content)
        rows = _sheet(book, _choose_sheet(book, name, options)).to_python(skip_empty_area=False)
    except python_calamine.CalamineError as error:
        raise InputError(
            f"{name} is an archive, or a damaged or locked workbook ({error}); save the table as .xlsx or CSV"
        ) from error
    with target.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, delimiter=SEPARATOR, lineterminator="\n")
        writer.writerows([_spelled(value, options.decimal or ".") for value in row] for row in rows)


def _sheet(book: Any, name: str) -> Any:
    return book.get_sheet_by_name(name, load_merged_cells=False)


def _choose_sheet(book: Any, name: str, options: ReadOptions) -> str:
    """The sheet that was asked for, or else the only one with cells, or with the wanted names."""
    sheets: list[str] = book.sheet_names
    if (asked := options.sheet) is not None:
        if found := [sheet for sheet in sheets if name_key(sheet) == name_key(asked)]:
            return asked if asked in found else found[0]
        if asked.isdecimal() and 1 <= int(asked) <= len(sheets):
            return sheets[int(asked) - 1]
        raise InputError(f"{name} has no sheet {asked!r}; its sheets are {', '.join(map(repr, sheets))}")
    if len(sheets) == 1:
        return sheets[0]
    keys, counts = wanted_keys(options.wanted, 0), {}
    for sheet in sheets:
        if rows := _sheet(book, sheet).to_python(nrows=_SEARCHED_ROWS):
            words = ({name_key(value) for value in row if isinstance(value, str)} for row in rows)
            counts[sheet] = max(len(keys & each) for each in words)
    best = [sheet for sheet, count in counts.items() if count == max(counts.values())] or sheets[:1]
    if len(best) > 1:
        raise InputError(f"{name} has the sheets {', '.join(map(repr, best))}; pick one with --sheet")
    return best[0]


def _spelled(value: object, decimal: str) -> str:
    if isinstance(value, float):
        text = repr(value).removesuffix(".0")
        has_three_decimals = text[-4:-3] == "." and "e" not in text  # 1.125 could be taken for thousands
        return (f"{text}0" if has_three_decimals else text).replace(".", decimal)
    if isinstance(value, date):
        return value.isoformat()
    return " ".join(str(value).splitlines())
