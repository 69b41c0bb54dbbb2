"""Converting dates, written as text or typed by pyarrow or pandas, to days since 1970-01-01."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import date
from importlib import import_module

import numpy as np
import pyarrow as pa

from torchhw.errors import InputError, option
from torchhw.tables.arrow import is_null, to_numpy
from torchhw.tables.cells import is_number

_EPOCH = date(1970, 1, 1).toordinal()
_SECONDS_IN_A_DAY = 86_400
_TICKS_IN_A_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_FIRST_SHORT_YEAR = 1969  # as in POSIX: 69 is 1969, and 68 is 2068
_DISPUTED_YEARS = range(2030, 2069)  # Excel reads 30 to 68 as 1930 to 1968

_MONTH_NAMES = "january february march april may june july august september october november december"
_MONTHS = {
    name[:length]: number for number, name in enumerate(_MONTH_NAMES.split(), 1) for length in (3, 4, None)
}
_PART = r"(\d{1,4}|[a-z]{3,9})(?:st|nd|rd|th)?"
_DATE = re.compile(
    rf"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?{_PART}([-/.]|[.,]? ){_PART}(?:\2|[.,]? ){_PART}"
    r"(?:(?:t|,? +)(\d\d?):(\d\d)(?::(\d\d(?:[.,]\d+)?))? ?([ap]m)?"
    r" ?(?:z|utc|gmt|([-+]\d\d)(?::?(\d\d))?)?)?",
    re.ASCII,
).fullmatch
_MONTH_ALONE = re.compile(r"(?:1[89]|2[01])\d\d-\d\d", re.ASCII).fullmatch  # such as 2024-03
_DIGITS_ALONE = re.compile(r"(\d{7,8})(?:\.0)?", re.ASCII).fullmatch  # such as 20240131


def date_readings(cell: str, is_year_first: bool = False) -> dict[str, float]:
    """Each day that a cell can mean, keyed by an order such as "dmy", or by "" if it is unambiguous."""
    text = cell.strip().lower()
    if match := _DIGITS_ALONE(text):
        digits, clock = match[1].zfill(8), [""] * 6
        first, second, third = digits[:2], digits[2:4], digits[4:]
        orders = {"dmy": (third, second, first), "mdy": (third, first, second)}
        orders["ymd"] = (digits[:4], digits[4:6], digits[6:])
    elif match := _DATE(f"{text}-01" if _MONTH_ALONE(text) else text):
        first, _, second, third, *clock = match.groups()
        orders = {"dmy": (third, second, first), "mdy": (third, first, second), "ymd": (first, second, third)}
        if len(first) == 4 and first.isdigit():
            orders = {"": orders["ymd"]}
        elif first in _MONTHS:
            orders = {"": orders["mdy"]}
        elif second in _MONTHS:
            orders = {"": orders["ymd" if is_year_first and len(third) <= 2 else "dmy"]}
    else:
        return {}
    found = {}
    for order, (year, month, day) in orders.items():
        with suppress(ValueError):  # there is no such day, or no such time
            days = date(_year(year), _MONTHS.get(month) or int(month), int(day)).toordinal() - _EPOCH
            found[order] = days + _seconds(*clock) / _SECONDS_IN_A_DAY
    return found


def _date_of(days: float) -> date:
    return date.fromordinal(min(max(1, _EPOCH + int(days // 1)), date.max.toordinal()))


def _year(text: str) -> int:
    if len(text) not in (2, 4):
        raise ValueError(text)
    return int(text) if len(text) == 4 else _FIRST_SHORT_YEAR + (int(text) - _FIRST_SHORT_YEAR) % 100


def _seconds(hour: str, minute: str, second: str, half: str, zone_hours: str, zone_minutes: str) -> float:
    """The seconds since midnight, in UTC if the time has an offset. An absent part is None."""
    if not hour:
        return 0
    if int(hour) > 24 or int(minute) > 59:
        raise ValueError(hour)
    hours = int(hour) % 12 + (12 if half == "pm" else 0) if half else int(hour)
    minutes = 60 * hours + int(minute)
    if zone_hours:
        offset = 60 * abs(int(zone_hours)) + int(zone_minutes or 0)
        minutes += offset if zone_hours.startswith("-") else -offset
    return 60 * minutes + float((second or "0").replace(",", "."))


def possible_orders(cells: Iterable[str]) -> frozenset[str]:
    """The orders of day, month and year that all these cells allow."""
    orders = frozenset({"dmy", "mdy", "ymd"})
    for found in map(date_readings, cells):
        if found and "" not in found:
            orders = orders.intersection(found) or orders  # if none is left, `parse_dates` will refuse
    return orders


def arrow_to_days(cells: pa.Array) -> np.ndarray:
    """Convert pyarrow's dates, timestamps or durations to days, with NaN for nulls."""
    if pa.types.is_date(cells.type):
        cells = cells.cast(pa.timestamp("ms"))
    ticks_in_a_second = _TICKS_IN_A_SECOND[cells.type.unit]
    days, rest = np.divmod(to_numpy(cells, np.int64, 0), _SECONDS_IN_A_DAY * ticks_in_a_second)
    return np.where(is_null(cells), np.nan, days + rest / ticks_in_a_second / _SECONDS_IN_A_DAY)


def period_starts(ordinals: pa.Array, frequency: str) -> np.ndarray:
    """The day on which each of pandas' Periods begins."""
    try:
        pandas = import_module("pandas")
    except ImportError:
        raise InputError("a column holds pandas' Periods; install pandas to read them") from None
    periods = pandas.PeriodIndex.from_ordinals(to_numpy(ordinals, np.int64, 0), freq=frequency)
    return np.where(is_null(ordinals), np.nan, arrow_to_days(pa.array(periods.to_timestamp())))


def parse_dates(
    cells: pa.Array, orders: frozenset[str], name: str, line_of: Callable[[int], int]
) -> np.ndarray:
    """Convert text to days, with NaN for other words. `orders` are those that the first rows allow."""
    for iso_type in (pa.timestamp("us"), pa.timestamp("us", "UTC")):
        with suppress(pa.ArrowInvalid):
            return arrow_to_days(cells.cast(iso_type))
    encoded = cells.dictionary_encode()
    spellings, codes = encoded.dictionary.to_pylist(), to_numpy(encoded.indices, np.int32, -1)
    meanings = [date_readings(cell, orders == {"ymd"}) for cell in spellings]

    def refusal(code: int, cause: str, cure: str = "") -> InputError:
        cure = cure or f"give the order of day, month and year with {option('dates')}: dmy, mdy or ymd"
        line = line_of(int((codes == code).argmax()))
        return InputError(f"column {name!r}: {spellings[code]!r} on line {line} {cause}; {cure}")

    ordered = {code: found for code, found in enumerate(meanings) if found and "" not in found}
    for code, found in ordered.items():
        if orders.isdisjoint(found):
            raise refusal(code, f"is not a date in the order {' or '.join(sorted(orders))}")
        orders = orders.intersection(found)
    for code, found in ordered.items():
        if len({found[order] for order in orders}) > 1:
            raise refusal(code, "is ambiguous")
    days = [found.get("", found.get(min(orders), np.nan)) for found in meanings]
    dates = {code: _date_of(day) for code, day in enumerate(days) if day == day}
    for code, cell in enumerate(spellings):
        if code not in dates and is_number(cell):
            cure = f"write it as a date, or skip its row with {option('missing', [cell.strip()])}"
            raise refusal(code, "is a number among dates", cure)
        if code in dates and dates[code].year in _DISPUTED_YEARS and str(dates[code].year) not in cell:
            raise refusal(code, "does not show its century", "write the years with four digits")
    # A spreadsheet that expects 01/13 converts 12/01 with day and month swapped, and leaves 13/01 as text.
    converted = [day for code, day in dates.items() if code not in ordered]
    if ordered and all(day.day <= 12 for day in converted) and any(day.day != day.month for day in converted):
        cause = "is text among dates whose day and month a spreadsheet may have swapped"
        raise refusal(min(ordered), cause, "check them, and write them all in one way")
    return np.take([*days, np.nan], codes)  # a null's code, -1, picks the NaN
