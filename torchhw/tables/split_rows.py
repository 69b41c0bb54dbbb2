"""Splitting the rows of a text table into cells, without losing track of their lines."""

import re
from contextlib import suppress
from functools import partial, reduce
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from torchhw.errors import InputError
from torchhw.tables.find_header import SPACES, spaces_to_tabs
from torchhw.tables.numbers import mask

_LONGEST_ROW = 2**24  # bytes


def read_rows(
    text: str, separator: str, width: int, first_line: int
) -> tuple[list[pa.ChunkedArray], np.ndarray, dict[int, str]]:
    """The cells of the rows of `width` cells, their lines, and the other non-blank lines."""
    quoted = '"' in text
    if separator == SPACES:
        text, separator = "\n".join(map(spaces_to_tabs, text.split("\n"))), "\t"
    elif quoted and f'{separator} "' in text:  # a quote opens a cell only right after the separator
        text = re.sub(rf'("[^"]*")|({re.escape(separator)}) +(?=")', r"\1\2", text)
    text = text if text.endswith("\n") else text + "\n"
    columns, misfits = _split(text.encode(), separator, width, quoted)

    is_row = np.ones(len(columns[0]) + len(misfits), bool)
    is_row[list(misfits)] = False
    heights = np.ones(len(is_row), np.int64)  # how many lines each row takes
    if quoted and len(is_row) != text.count("\n"):  # some cells hold line ends
        heights[is_row] += sum(pc.count_substring(cells, "\n").fill_null(0).to_numpy() for cells in columns)
        heights[list(misfits)] += np.array([row.text.count("\n") for row in misfits.values()], np.int64)
    lines = first_line + heights.cumsum() - heights
    if heights.max() > 1 and text.count('"') % 2:
        raise InputError(f"a quote on line {lines[heights > 1][-1]} is never closed")
    broken = {
        int(lines[at]): f"it has {_cells(row.actual_columns)}, not {width}"
        for at, row in misfits.items()
        if row.text.strip(f' \t\u00a0"{separator}')
    }
    blank = reduce(pc.and_, (pc.utf8_is_space(cells).fill_null(True) for cells in columns))
    if pc.any(blank).as_py():
        columns = [cells.filter(pc.invert(blank)) for cells in columns]
    return columns, lines[is_row][~mask(blank)], broken


def _cells(count: int) -> str:
    return "1 cell" if count == 1 else f"{count} cells"


def _split(
    data: bytes, separator: str, width: int, quoted: bool
) -> tuple[list[pa.ChunkedArray], dict[int, Any]]:
    """The columns, and the rows of another width by their place among all rows."""
    misfits: dict[int, Any] = {}

    def note_misfit(row: Any) -> str:
        misfits[row.number - 1] = row
        return "skip"

    names = [str(index) for index in range(width)]
    parsing = partial(
        csv.ParseOptions, delimiter=separator, newlines_in_values=quoted, ignore_empty_lines=False
    )
    as_text = csv.ConvertOptions(
        check_utf8=False,
        column_types=dict.fromkeys(names, pa.string()),
        null_values=[""],
        strings_can_be_null=True,
        quoted_strings_can_be_null=width > 1,  # in one column, "" is how a missing cell is written
    )
    if len(data) > _LONGEST_ROW:
        with suppress(pa.ArrowInvalid):  # threads are faster, but only one thread can number a misfit
            threaded = csv.ReadOptions(column_names=names)
            return csv.read_csv(pa.BufferReader(data), threaded, parsing(), as_text).columns, misfits
    in_order = csv.ReadOptions(column_names=names, use_threads=False, block_size=_LONGEST_ROW)
    try:
        table = csv.read_csv(
            pa.BufferReader(data), in_order, parsing(invalid_row_handler=note_misfit), as_text
        )
    except pa.ArrowInvalid as error:
        raise InputError(
            f"the table has a row longer than 16 MB, or a quote that is never closed ({error})"
        ) from error
    return table.columns, misfits
