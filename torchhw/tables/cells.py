"""What a cell says: a number as people write it, a missing value, a boolean or a category's level."""

import re
import unicodedata
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from torchhw.errors import InputError, option
from torchhw.tables.arrow import as_text, is_string, keep, mask, matches, to_numpy

_NO_VALUE = r"na n/a n.a. <na> nan null none nil ? - -- – — . .. ... … : \n #n/a #div/0! #value! #num! #ref!"
MISSING = frozenset(["", *_NO_VALUE.split()])
UNCALCULATED = "=formula never calculated; resave it"  # written for a workbook's formula with no value
FLAG = r"\s*[*†‡]+\s*$"  # a footnote's mark after a number
_NOT_TEXT = {
    *MISSING,
    UNCALCULATED,
    *(sign + x for sign in ("", "+", "-") for x in ("inf", "infinity", "nan")),
}
_GAPS = " \u00a0\u202f\u2009'’"  # these may separate groups of digits
_CURRENCIES = "$€£¥₹"
_SYMBOLS = f"{_CURRENCIES}\u00a0\u202f "  # these may stand before or after a number

_FULL_WIDTH = 0xFEE0  # how far above an ASCII character Unicode puts its full-width form
_PLAIN = {chr(ord(sign) + _FULL_WIDTH): sign for sign in "0123456789.,+-%"} | {"−": "-"}
_TO_PLAIN = str.maketrans(_PLAIN)
# Fewer words mean "missing" in a category than among numbers: "none", for one, is an ordinary level.
MISSING_LEVELS = {"", "na", "n/a", "#n/a", "<na>", "nan", "null", "?", "-", "--", "–", "—", ".", "\\n"}
_TRUTHS = dict.fromkeys(("true", "t", "yes", "y"), True) | dict.fromkeys(("false", "f", "no", "n"), False)
TOTAL = (
    r"(?:grand|sub)?[ -]?totals?|sum|(?:over)?all|summe|(?:ins)?gesamt|tota(?:le|al)|somme|suma"
    r"|итого|合计|合計|总计"
)


def _pattern(decimal: str, thousands: str) -> str:
    """A regular expression for a number. Digits may be grouped as 1,234,567 or, as in India, 12,34,567."""
    grouped = (
        rf"[1-9]\d{{0,2}}(?:(?:[{thousands}{_GAPS}]\d{{3}})+|(?:[{thousands}]\d\d)+[{thousands}]\d{{3}})"
    )
    digits = rf"(?:(?:\d+|{grouped})(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][-+]?\d+)?"
    cents = rf"(?:\d+|{grouped})[{decimal}]\d\d"  # ledgers write 12.50-, but 50- may be an age group
    body = rf"[{_SYMBOLS}]*{digits}[{_SYMBOLS}]*%?"
    return rf"^(?:[{_SYMBOLS}]*[-+]?{body}|[{_SYMBOLS}]*\({body}\)|[{_SYMBOLS}]*{cents}[{_SYMBOLS}]*-)$"


_PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}
ANY_NUMBER = "|".join(_PATTERNS.values())
_MATCHERS = {mark: re.compile(pattern, re.ASCII).match for mark, pattern in _PATTERNS.items()}


def marks_that_read(cell: str) -> list[str]:
    """The decimal marks with which a cell is a number: both for 12 and 1,234, and none for a word."""
    plain = cell.strip().translate(_TO_PLAIN)
    return [mark for mark, match in _MATCHERS.items() if match(plain)]


def is_number(cell: str) -> bool:
    """Whether a cell is a number with either decimal mark."""
    plain = cell.strip() if cell.isascii() else cell.strip().translate(_TO_PLAIN)
    return bool(_MATCHERS["."](plain) or _MATCHERS[","](plain))


def is_text(cell: str) -> bool:
    """Whether a cell is neither a number, nor infinite, nor a way of writing that it is missing."""
    return cell.strip().lower() not in _NOT_TEXT and not is_number(cell)


def proven_mark(cells: Iterable[str]) -> str | None:
    """The decimal mark of the first cell that can be read in only one way, such as 1,5."""
    readings = (marks_that_read(cell) for cell in cells if "." in cell or "," in cell or not cell.isascii())
    return next((marks[0] for marks in readings if len(marks) == 1), None)


class NumberStyle(NamedTuple):
    """A column's decimal mark, and how it is known."""

    mark: str | None = None  # if None, each batch's own cells must show which mark they use
    is_given: bool = False  # the user gave it, so a cell with the other mark is not a number
    is_assumed: bool = False  # no cell proves it. Then 1.234 is read, but 1,234 is refused as ambiguous


def parse_numbers(
    cells: pa.Array, style: NumberStyle, name: str, line_of: Callable[[int], int]
) -> np.ndarray:
    """A column of text as float64, with NaN where a cell is not a number."""
    import pyarrow.compute as pc

    if style.mark == ".":
        with suppress(pa.ArrowInvalid):  # the quick cast fails unless every cell is a plain number
            return to_numpy(cells.cast(pa.float64()))
    cells = pc.utf8_trim_whitespace(cells)
    if not mask(pc.string_is_ascii(cells.drop_null())).all():
        for form, sign in _PLAIN.items():
            cells = pc.replace_substring(cells, form, sign)

    fits = {mark: matches(cells, pattern) for mark, pattern in _PATTERNS.items()}
    mark = _checked_mark(cells, style, fits, name, line_of)
    digits = pc.replace_substring_regex(keep(cells, fits[mark]), rf"[^-+\deE{mark}]|-$", "")
    numbers = np.full(len(cells), np.nan)
    numbers[fits[mark]] = to_numpy(pc.replace_substring(digits, ",", ".").cast(pa.float64()))
    numbers[matches(cells, r"(?i)^[-+]?inf(inity)?$")] = np.inf
    numbers[matches(cells, r"[-)]$|(?i)^-inf")] *= -1
    numbers[matches(cells, "%")] /= 100
    return numbers


def units_in(cells: pa.Array, values: np.ndarray) -> dict[str, int]:
    """The first row in each unit: a currency, %, or "" for none. Zeros suit any unit, so are ignored."""
    is_plain, rows = abs(values) > 0, {}
    written = bytes(cells.buffers()[2] or b"") if is_string(cells) else b""
    for signs in (*_CURRENCIES, "%％") if written else ():
        if any(sign.encode() in written for sign in signs):
            rows[signs[0]] = is_plain & matches(cells, f"[{signs}]")
            is_plain = is_plain & ~rows[signs[0]]
    return {unit: int(has.argmax()) for unit, has in (rows | {"": is_plain}).items() if has.any()}


def _checked_mark(
    cells: pa.Array, style: NumberStyle, fits: dict[str, np.ndarray], name: str, line_of: Callable[[int], int]
) -> str:
    """Choose the decimal mark, or refuse. `fits` tells which cells are numbers under each mark."""

    def first(rows: np.ndarray) -> str:
        return f"{cells[int(rows.argmax())].as_py()!r} on line {line_of(int(rows.argmax()))}"

    if style.is_given and style.mark:
        return style.mark
    cure = f"say which with {option('decimal', '.')} or {option('decimal', ',')}"
    proofs = {".": fits["."] & ~fits[","], ",": fits[","] & ~fits["."]}
    proven = [mark for mark, rows in proofs.items() if rows.any()]
    if len(proven) == 2:
        point, comma = map(first, proofs.values())
        raise InputError(f"column {name!r} mixes decimal marks: {point} and {comma}; {cure}")
    if proven and style.mark not in (None, *proven):
        raise InputError(
            f"column {name!r} mixes decimal marks: its first rows were read with {style.mark!r}, "
            f"but it has {first(proofs[proven[0]])}; {cure}"
        )
    if proven:
        return proven[0]
    doubtful_signs = ",." if style.mark is None else "," if style.is_assumed else ""
    for sign in doubtful_signs:
        if (either := fits["."] & matches(cells, f"[{sign}]")).any():
            raise InputError(
                f"column {name!r} is ambiguous: in {first(either)}, {sign!r} could be a decimal mark "
                f"or a thousands separator; {cure}"
            )
    return style.mark or "."


class CategoryCodes(NamedTuple):
    """A batch's column of categories, as codes. Another batch may give a level another code."""

    codes: np.ndarray  # each row's place in `names`, or -1 if it is missing
    names: list[str]  # the levels that occur in this batch

    def of_rows(self, is_kept: np.ndarray) -> "CategoryCodes":
        codes = self.codes[is_kept]
        present = np.unique(codes[codes >= 0])
        renumbered = np.where(codes >= 0, np.searchsorted(present, codes), -1).astype(np.int32)
        return CategoryCodes(renumbered, [self.names[code] for code in present])


def truth_of(cell: str) -> bool | None:
    """What a cell such as TRUE, f or Yes says, or None for any other."""
    return _TRUTHS.get(cell.strip().lower())


def are_letter_codes(cells: Iterable[str]) -> bool:
    """Whether initials cannot be taken for truth values: beside T and F, an N may be a third level."""
    letters = {cell.strip().lower() for cell in cells}
    return ({"n", "f"} <= letters) != ({"y", "t"} <= letters)


def rows_labelled(columns: Iterable[pa.Array], pattern: str) -> dict[int, str]:
    """The rows in which a column of text matches a regular expression, each with that cell, trimmed."""
    labels: dict[int, str] = {}
    for cells in filter(is_string, columns):
        import pyarrow.compute as pc

        distinct = cells.unique()
        if len(found := keep(distinct, matches(distinct, pattern))):
            is_labelled = mask(pc.is_in(cells, found))
            texts = map(str.strip, keep(cells, is_labelled).to_pylist())
            labels |= zip(np.flatnonzero(is_labelled).tolist(), texts)
    return labels


def exactly(texts: Iterable[str]) -> str:
    """A regular expression, in pyarrow's syntax, for a cell that is one of these texts."""
    escaped = ("".join(rf"\x{{{ord(character):x}}}" for character in text) for text in texts)
    return rf"^[\s\pZ]*(?:{'|'.join(escaped)})[\s\pZ]*$"


def encode_levels(cells: pa.Array, level_of: Callable[[str], str | None]) -> CategoryCodes:
    """Encode a column. `level_of` maps a trimmed cell to its level, or to None if missing."""
    encoded = as_text(cells).dictionary_encode()
    places: dict[str, int] = {}
    codes = []
    for cell in encoded.dictionary.to_pylist():
        level = level_of(unicodedata.normalize("NFC", cell.strip()))
        codes.append(-1 if level is None else places.setdefault(level, len(places)))
    return CategoryCodes(
        np.array([*codes, -1], np.int32)[to_numpy(encoded.indices, np.int32, -1)], list(places)
    )
