"""Rows of totals. A last row called just "Total", whose numbers all add up, is skipped.

No other row is left out unless the user says so. If both its label and its numbers suggest a total, the
table is refused.
"""

import re
from collections.abc import Iterable

import numpy as np

from torchhw.errors import InputError, option
from torchhw.tables.batch import TableBatch
from torchhw.tables.cells import TOTAL

_IS_JUST_TOTAL = re.compile(rf"(?i)\W*(?:{TOTAL})\W*").fullmatch
_TOLERANCE = 1e-3  # a printed total is rounded
_ROUGH_TOLERANCE = 0.05  # a total this close is suspect: the rows may be rounded, or a small one left out
_LEAST_SHARE_OF_SUMS = 0.65  # among the rows of a label that recurs
_MOST_CHECKED = 10_000  # labelled rows, plus the last. The limit keeps memory from growing with the file


def closing_total(batches: Iterable[TableBatch]) -> tuple[int, bool]:
    """Check a whole file. Return the line of a last row called "Total", or -1, and whether it adds up."""
    found: list[tuple[object, ...]] = []  # an entry for each labelled row
    # Running sums of the rows without such a label, and of all rows. Each ends with its count of rows.
    unlabelled = everything = np.zeros(1)
    last_line = 0
    for batch in filter(len, batches):
        values = batch.matrix()
        has_number = np.isfinite(values).any(axis=1)
        last_line = batch.lines[has_number].max(initial=last_line)
        rows = [row for row in sorted(batch.labelled) if has_number[row]]
        terms = np.column_stack([np.where(np.isfinite(values), values, 0), has_number])
        everything = everything + terms.sum(axis=0)
        terms[rows] = 0
        running = unlabelled + terms.cumsum(axis=0)
        unlabelled, names = running[-1], map(batch.labelled.get, rows)
        found += zip(batch.lines[rows], names, batch.is_usable[rows], values[rows], running[rows])
        del found[_MOST_CHECKED:-1]
    if not found:
        return -1, False
    lines, labels, is_usable, values, above = map(np.array, zip(*found))
    is_just_total = np.array([bool(_IS_JUST_TOTAL(label)) for label in labels])

    # A total may sum the section above it, the section below it, all the rows above it, or the whole table.
    # `spans` has the sums of these four for each labelled row.
    sections = np.diff(above, axis=0, prepend=0, append=[unlabelled])
    spans = np.stack(np.broadcast_arrays(sections[:-1], sections[1:], above, unlabelled))
    some, each = _add_up(values, spans, _TOLERANCE)
    is_sum = some & (each | is_just_total) & is_usable

    # Subtotals add up nearly every time. A level such as ALL, a kind of leukaemia, does so only by chance.
    _, which, times = np.unique(labels, return_inverse=True, return_counts=True)
    hits = np.max([np.bincount(which, of_span | ~is_usable) for of_span in some | each], axis=0)
    is_level = ((times > 2) & (hits < _LEAST_SHARE_OF_SUMS * times))[which]
    is_evident = (is_sum & (spans[..., -1] > 1)).any(axis=0) & ~is_level  # one row's equal proves nothing
    is_suspect = is_sum.any(axis=0) & ~is_level

    # A last row called just "Total" may sum the unlabelled rows, or all the others. If all its numbers
    # add up, it is skipped. If some number comes near a sum, the table is refused below.
    closing, adds_up = -1, False
    if lines[-1] == last_line and is_just_total[-1]:
        all_others = everything - np.append(np.nan_to_num(values[-1]), 1)
        spans = np.stack([unlabelled, all_others])
        spans = spans[spans[:, -1] > 1]  # those of more than one row
        adds_up = bool(_add_up(values[-1], spans, _TOLERANCE)[1].any())
        closing = int(last_line) if adds_up or not is_level[-1] else -1
        is_near = is_usable[-1] and not is_level[-1] and _add_up(values[-1], spans, _ROUGH_TOLERANCE)[0].any()
        is_evident[-1] = not adds_up and (is_evident[-1] or is_near)
        is_suspect[-1] = not adds_up and (is_suspect[-1] or is_near)
    if is_evident.any():
        first, suspects = is_evident.argmax(), labels[is_suspect].tolist()
        raise InputError(
            f"line {lines[first]}, {str(labels[first])!r}, looks like a total of other rows. Leave such rows "
            f"out with {option('skip', suspects)}, and any other row of summaries likewise, "
            f"or fit them with {option('literal', suspects)}"
        )
    return closing, adds_up


def _add_up(values: np.ndarray, spans: np.ndarray, tolerance: float) -> tuple[np.ndarray, np.ndarray]:
    """Whether a row has some nonzero number that equals a span's sum, and whether all its numbers do."""
    is_close = np.isclose(values, spans[..., :-1], tolerance, 0)
    return (is_close & (values != 0)).any(axis=-1), (is_close | ~np.isfinite(values)).all(axis=-1)
