"""Numbers as people write them in a table's cells."""

import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from torchhw.errors import InputError

MISSING = frozenset(
    {"", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "nil", "?", "-", "--", "–", "—", ".", "\\n"}
)
_GAPS = " \u00a0\u202f\u2009'’"  # between groups of digits
_SYMBOLS = "$€£¥₹\u00a0\u202f "  # around a number

_FULL_WIDTH = 0xFEE0  # how far above an ASCII character Unicode puts its full-width form
_PLAIN = {chr(ord(sign) + _FULL_WIDTH): sign for sign in "0123456789.,+-%"} | {"−": "-"}
_TO_PLAIN = str.maketrans(_PLAIN)


def _pattern(decimal: str, thousands: str) -> str:
    """A whole cell that is a number. Digits may be grouped as 1,234,567 or, as in India, 12,34,567."""
    grouped = (
        rf"[1-9]\d{{0,2}}(?:(?:[{thousands}{_GAPS}]\d{{3}})+|(?:[{thousands}]\d\d)+[{thousands}]\d{{3}})"
    )
    digits = rf"(?:(?:\d+|{grouped})(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][-+]?\d+)?"
    body = rf"[{_SYMBOLS}]*{digits}[{_SYMBOLS}]*%?"
    return rf"^(?:[{_SYMBOLS}]*[-+]?{body}|[{_SYMBOLS}]*\({body}\)|{body}-)$"


_PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}
_MATCHERS = {mark: re.compile(pattern, re.ASCII).match for mark, pattern in _PATTERNS.items()}


def is_number(cell: str) -> bool:
    """With either decimal mark."""
    return any(match(cell.strip().translate(_TO_PLAIN)) for match in _MATCHERS.values())


def is_text(cell: str) -> bool:
    """Whether a cell is neither a number, nor infinite, nor a way of writing that it is missing."""
    return cell.strip().lower().lstrip("+-") not in (*MISSING, "inf", "infinity") and not is_number(cell)


def decimal_marks(cells: Iterable[str]) -> frozenset[str]:
    """The decimal marks that these cells prove to be in use."""
    readings = (
        [mark for mark, match in _MATCHERS.items() if match(cell.strip().translate(_TO_PLAIN))]
        for cell in cells
    )
    return frozenset(marks[0] for marks in readings if len(marks) == 1)


class NumberStyle(NamedTuple):
    """What is known of a table's decimal mark, for cells such as 1,234 that could be read either way."""

    given: str | None = None
    seen: frozenset[str] = frozenset()  # in the first rows of any column
    separator: str = ","

    def reading(self, written: str) -> str | None:
        """The decimal mark, if a cell whose one mark is `written` can be read safely."""
        if written == "." and "," not in self.seen and self.separator != ";":
            return "."
        if len(self.seen) == 1 and not (written == "." and self.separator == ","):
            return next(iter(self.seen))
        return None


def parse_numbers(cells: pa.ChunkedArray, style: NumberStyle, name: str, lines: np.ndarray) -> np.ndarray:
    """A column as float64, with NaN where a cell is not a number."""
    if (style.given or style.reading(".")) == ".":
        try:
            return to_numpy(cells)
        except pa.ArrowInvalid:
            pass  # some cell is more than a plain number
    cells = pc.utf8_trim_whitespace(cells.fill_null(""))
    if not pc.all(pc.string_is_ascii(cells)).as_py():
        for form, sign in _PLAIN.items():
            cells = pc.replace_substring(cells, form, sign)
    fits = {mark: mask(pc.match_substring_regex(cells, pattern)) for mark, pattern in _PATTERNS.items()}
    mark = style.given or _decimal_mark(cells, fits, style, name, lines)
    digits = pc.if_else(fits[mark], cells, None)
    digits = pc.replace_substring_regex(digits, rf"[^-+\deE{mark}]|-$", "")
    numbers = to_numpy(pc.replace_substring(digits, ",", "."))
    numbers = np.where(mask(pc.match_substring_regex(cells, r"[-)]$")), -numbers, numbers)
    return np.where(mask(pc.ends_with(cells, "%")), numbers / 100, numbers)


def _decimal_mark(
    cells: pa.ChunkedArray, fits: dict[str, np.ndarray], style: NumberStyle, name: str, lines: np.ndarray
) -> str:
    """A column's decimal mark. `fits` tells, for each mark, which cells are numbers with it."""

    def first(rows: np.ndarray) -> str:
        return f"{cells[int(rows.argmax())].as_py()!r} on line {lines[rows.argmax()]}"

    cure = "say which with --decimal . or --decimal ,"
    point, comma = fits["."] & ~fits[","], fits[","] & ~fits["."]
    if point.any() and comma.any():
        raise InputError(f"column {name!r} mixes decimal marks: {first(point)} and {first(comma)}; {cure}")
    if point.any() or comma.any():
        return "." if point.any() else ","
    for written in ",.":
        if (either := fits["."] & mask(pc.match_substring(cells, written))).any():
            if mark := style.reading(written):
                return mark
            raise InputError(
                f"column {name!r} is ambiguous: in {first(either)}, {written!r} could be a decimal mark "
                f"or a thousands separator; {cure}"
            )
    return "."


def to_numpy(cells: pa.ChunkedArray) -> np.ndarray:
    return np.asarray(pc.cast(cells, pa.float64(), safe=False).to_numpy())


def mask(flags: pa.ChunkedArray) -> np.ndarray:
    return np.asarray(flags.to_numpy(), dtype=bool)
