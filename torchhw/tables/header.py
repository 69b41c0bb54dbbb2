"""Finding a table's header, and matching its names to the columns.

The header is the line that the user gives, or else the row with most of the names that the user asks for, or
else the last row of words above the numbers. If it has fewer names than the rows have cells, the file or the
user must show which columns have no name. Otherwise the table is refused.
"""

import re
from collections import Counter
from collections.abc import Collection
from itertools import pairwise
from typing import NamedTuple

from torchhw.errors import InputError, option
from torchhw.tables.cells import is_number, is_text
from torchhw.tables.options import ReadOptions
from torchhw.tables.separator import (
    SPACED_CELL,
    SPACES,
    Record,
    count_keys,
    count_names,
    has_number,
    is_mostly_numbers,
    name_key,
    numeric_columns,
    usual_width,
    wanted_keys,
)

_YEARS = range(1800, 2201)
_IS_PLAIN = re.compile(r"\d+(?:\.\d+)?").fullmatch
_FEWEST_TO_COMPARE = 3  # rows are needed under the first before it can be called unlike them


class Layout(NamedTuple):
    """Where a table's rows begin, and what their cells are called."""

    names: list[str]  # one for each column, and empty if it has none
    header: Record | None
    first_line: int  # where the rows begin
    usual_width: int
    least_width: int  # a row needs this many cells, and may leave out the rest


class UnmatchedNames(InputError):
    """Nothing shows which column each of a header's names belongs to."""


def find_layout(records: list[Record], separator: str, options: ReadOptions) -> Layout:
    if not records:
        raise InputError("the table is empty")
    if options.header_line == 0:
        return _without_header(records, options.first_line)
    if options.header_line:
        if records[0].line != options.header_line:
            raise InputError(f"line {options.header_line} is blank, so it cannot be the header")
        return _layout_under(records[0], records, separator, options)
    if header := _named_header(records, separator, options.wanted):
        return _layout_under(header, records, separator, options)
    return _layout_by_looks(records, separator, options)


def _without_header(records: list[Record], first_line: int) -> Layout:
    width = usual_width(records)
    return Layout([""] * width, None, first_line, width, width)


def _named_header(records: list[Record], separator: str, wanted: Collection[str]) -> Record | None:
    """The row with the most wanted names. In a tie, take the fullest such row above the data."""
    width = usual_width(records)
    keys = wanted_keys(wanted, width)
    counts = [count_names(record, keys) if len(record.cells) >= min(width, 2) else 0 for record in records]
    if separator == SPACES:  # a title splits at spaces too, but seldom into as many cells as a row has
        fitting = [count * (abs(len(each.cells) - width) <= 1) for each, count in zip(records, counts)]
        counts = fitting if max(fitting) == max(counts) else counts
    most = max(counts)
    if not most:
        return None
    best: list[Record] = []
    for record, count in zip(records, counts):
        follows_words = best and not has_number(best[-1]) and 2 * sum(map(bool, best[-1].cells)) > width
        if follows_words and has_number(record):  # the rows have begun, and a name in one is a value
            break
        if count == most:
            best.append(record)
        elif best and is_mostly_numbers(record):
            break
    header = max(reversed(best), key=lambda record: sum(map(bool, record.cells)))
    columns = _columns_named(header, keys)
    if columns.isdisjoint(numeric_columns([record for record in records if len(record.cells) == width])):
        # In a column of words the name may come again as a value, as y does among y and n.
        return next((each for each in best if 2 * sum(map(bool, each.cells)) > width), header)
    return header


def _columns_named(record: Record, keys: set[str]) -> set[int]:
    return {index for index, cell in enumerate(record.cells) if count_keys({name_key(cell)}, keys)}


def _layout_by_looks(records: list[Record], separator: str, options: ReadOptions) -> Layout:
    width = usual_width(records)
    full = [record for record in records if len(record.cells) == width]
    numeric = numeric_columns(full[len(full) // 2 :])
    if not numeric:
        return _layout_under(full[0], records, separator, options)

    def holds(record: Record) -> tuple[bool, bool]:
        """Whether the row has a number, and whether it has a word, in the numeric columns."""
        cells = [record.cells[index] for index in numeric if index < len(record.cells)]
        return any(map(is_number, cells)), any(map(is_text, cells))

    used_width = sum(map(any, zip(*(record.cells for record in full))))  # a table may start in column C
    first_clean = next((record for record in full if holds(record) == (True, False)), full[-1])
    for record in reversed(records[: records.index(first_clean)]):
        is_filled = 2 * sum(map(bool, record.cells)) > used_width
        if is_filled and holds(record) == (False, True):
            try:
                return _layout_under(record, records, separator, options)
            except UnmatchedNames:
                break  # Its words do not fit the columns, and the user named none of them, so it is prose.
    first, *others = [record for record in full if holds(record)[0]]
    if _may_be_names(first, others, numeric):
        raise InputError(
            f"line {first.line} could be a header of numbers, or a row; "
            f"say which with {option('header_line', first.line)} or {option('header_line', 0)}"
        )
    return _without_header(records, first.line)


def _may_be_names(first: Record, others: list[Record], numeric: list[int]) -> bool:
    """Whether the numbers in the first row could be names of columns, such as years, doses or 0, 1, 2."""
    columns = [index for index in numeric if is_number(first.cells[index])]
    if len(columns) < 2 or not others:
        return False
    if any(is_text(first.cells[index]) for index in numeric):
        return True
    if not all(_IS_PLAIN(first.cells[index]) for index in columns):
        return False
    values = [float(first.cells[index]) for index in columns]
    if values not in (sorted(set(values)), sorted(set(values), reverse=True)):
        return False
    if len(others) >= _FEWEST_TO_COMPARE and _has_odd_label(first, others):
        return True
    below = [[row.cells[index] for row in others if is_number(row.cells[index])] for index in columns]
    if all(value in _YEARS for value in values):
        return not all(_IS_PLAIN(cell) and float(cell) in _YEARS for cells in below for cell in cells)
    if not all(first.cells[index].isdecimal() for index in columns):
        return False
    is_numbering = len(values) > 2 and values == list(range(len(values)))
    is_unlike = len(others) >= _FEWEST_TO_COMPARE and all(map(_is_unlike, values, below))
    return is_numbering or is_unlike


def _has_odd_label(first: Record, others: list[Record]) -> bool:
    """Whether a word such as "site" stands over codes of one pattern, such as US and DE, or s9 and s10."""
    label, *codes = (re.sub(r"[^\W\d]", "a", re.sub(r"\d+", "0", row.cells[0])) for row in (first, *others))
    return is_text(first.cells[0]) and len(set(codes)) == 1 and label != codes[0]


def _is_unlike(value: float, cells: list[str]) -> bool:
    """Whether a whole number is unlike the cells below it: they are all fractions, or much shorter."""
    if not any(cell.lstrip("-+").isdecimal() for cell in cells):
        return True
    return len(f"{value:.0f}") > max(map(len, cells)) + 1


def _layout_under(header: Record, records: list[Record], separator: str, options: ReadOptions) -> Layout:
    """The layout of the table that has this header."""
    first_line = max(header.last_line + 1, options.first_line)
    body = first_table([record for record in records if record.line >= first_line])
    width = usual_width(body) or len(header.cells)
    keys = wanted_keys(options.wanted, width)
    names = _names_in(header, separator, width, keys)
    widths = Counter(_width_without_flag(record, len(names)) for record in body if has_number(record))
    if widths[len(names)] >= widths[width]:
        width = len(names)
    rows = [record for record in body if len(record.cells) == width]
    named = max((index + 1 for index, name in enumerate(names) if name), default=0)
    if separator == SPACES and options.row_names is None:
        _check_spaced_names(header, names, rows, width)
    if options.row_names and len(names) >= width:
        needs = f"needs rows with more cells than the header on line {header.line}"
        raise InputError(f"{option('row_names', True)} {needs}")
    is_undecided = options.row_names is None and len(names) < width
    if options.row_names or (is_undecided and _has_row_names(header, names, rows, separator, keys)):
        filled = [at + 1 for at, cells in enumerate(zip(*(row.cells for row in rows))) if all(cells)]
        unnamed = max(1, max(filled, default=0) - len(names)) if options.row_names else 1
        names, named = [""] * unnamed + names, named + unnamed
    names = (names + [""] * width)[: max(named, width)]
    return Layout(names, header, first_line, width, width if separator == SPACES else min(named, width))


def _width_without_flag(record: Record, named: int) -> int:
    """A row's number of cells, not counting a mark such as * after the last named column."""
    rest = "".join(record.cells[named:])
    is_flag = is_text(rest) and not any(map(str.isalnum, rest))
    return named if is_flag else len(record.cells)


def first_table(records: list[Record]) -> list[Record]:
    """The rows of the first table, which ends where a blank line is followed by a line with no number."""
    has_begun = False
    for count, (above, record) in enumerate(pairwise(records), 1):
        has_begun = has_begun or is_mostly_numbers(above)
        if has_begun and record.line > above.last_line + 1 and not has_number(record):
            return records[:count]
    return records


def _names_in(header: Record, separator: str, width: int, keys: set[str]) -> list[str]:
    """The header's cells, without the mark of numpy's `# x y` or the label of NIST's `Data: y x`."""
    first, *others = (cell.strip('"').strip() for cell in header.cells)
    bare = first.lstrip("#%").strip()
    if name_key(first) in keys:
        return [first, *others]
    is_label = first.endswith(":") and len(others) == width
    if separator == SPACES and (is_label or not bare):
        return others
    return [bare if first.startswith("# ") or name_key(bare) in keys else first, *others]


def _check_spaced_names(header: Record, names: list[str], rows: list[Record], width: int) -> None:
    """Refuse aligned text if a name seems to contain a space, which would shift the names after it."""
    cure = (
        f"put names with spaces in quotes, or give {option('header_line', 0)} and the columns' numbers, "
        f"or tie the names from the left with {option('row_names', False)}"
    )
    if len(names) > width:
        raise UnmatchedNames(
            f"the header on line {header.line} has more names than the {width} columns; {cure}"
        )
    is_laid_out = "  " in header.text.strip() and "\t" not in header.text
    if is_laid_out and len(names) == width > 2:
        first, second, *_ = _columns_under(header, len(names), rows)
        starts_further_right = len(first) == 1 and 0 not in first and second == {min(first) + 1}
        if starts_further_right:
            raise UnmatchedNames(f"the names on line {header.line} do not stand over their columns; {cure}")


def _columns_under(header: Record, count: int, rows: list[Record]) -> list[set[int]]:
    """For each of the header's last `count` names, the columns of aligned text that it overlaps."""
    cells = {(at, *cell.span()) for row in rows for at, cell in enumerate(SPACED_CELL.finditer(row.text))}
    names = list(SPACED_CELL.finditer(header.text))[-count:]
    return [{at for at, start, end in cells if start < name.end() and name.start() < end} for name in names]


def _has_row_names(
    header: Record, names: list[str], rows: list[Record], separator: str, keys: set[str]
) -> bool:
    """Whether a header that is too short omits the first column's name, and not the last one's."""
    extra = [row.cells[len(names) :] for row in rows]
    firsts = [row.cells[0] for row in rows]
    if not any(map(any, extra)):
        return False
    has_one_more_column = not any(cell for cells in extra for cell in cells[1:])
    could_be_row_names = has_one_more_column and len(set(firsts)) == len(firsts)
    if could_be_row_names:
        is_from_r = all(row.text.lstrip().startswith('"') for row in rows) and _quotes_labels(header, rows)
        would_fit_labels = name_key(names[0]) in keys and all(map(is_text, firsts))
        shifted = [{index + 1} for index in range(len(names))]
        stands_over_others = separator == SPACES and _columns_under(header, len(names), rows) == shifted
        if is_from_r or would_fit_labels or stands_over_others:
            return True
    is_sometimes_empty = not all(map(any, extra))
    holds_remarks = not any(is_number(cell) for cells in extra for cell in cells)
    signs_of_a_last_column = [is_sometimes_empty, holds_remarks, not could_be_row_names]
    if separator != SPACES and sum(signs_of_a_last_column) >= 2:
        return False
    raise UnmatchedNames(
        f"the header on line {header.line} has {len(names)} names, but line {rows[0].line} has "
        f"{len(rows[0].cells)} cells; give {option('row_names', True)} if the names are those of the last "
        f"columns, or {option('row_names', False)} if of the first. If neither, give "
        f"{option('header_line', 0)} and the columns' numbers"
    )


def _quotes_labels(header: Record, rows: list[Record]) -> bool:
    """Whether the quoting is R's, which quotes the header and row names such as "1", but no number."""
    has_bare_number = any(is_number(cell) and f'"{cell}"' not in rows[0].text for cell in rows[0].cells)
    ends_in_remarks = all(is_text(row.cells[0]) and not is_number(row.cells[-1]) for row in rows)
    return header.text.lstrip().startswith('"') and has_bare_number and not ends_in_remarks
