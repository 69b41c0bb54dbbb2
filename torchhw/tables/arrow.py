"""Conversions between pyarrow and numpy. They use the buffers, because pyarrow's own import pandas."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

_UNWRITABLE = "(not text)"  # written for a cell that has no text form, such as a list


def whole(cells: pa.Array | pa.ChunkedArray) -> pa.Array:
    if isinstance(cells, pa.Array):
        return cells
    return cells.chunk(0) if cells.num_chunks == 1 else cells.combine_chunks()


def frame_column(cells: Any, index: int) -> pa.Array:
    """A column of a data frame or of a matrix. NaN is missing."""
    if hasattr(cells, "get_columns"):
        return whole(cells.to_series(index).to_arrow())
    return whole(pa.array(getattr(cells, "iloc", cells)[:, index], from_pandas=True))


def to_numpy(cells: pa.Array, dtype: Any = np.float64, null: float = np.nan) -> np.ndarray:
    """The values of an array that holds `dtype`, with `null` for those that are missing."""
    if not len(cells):
        return np.empty(0, dtype)
    validity, data = cells.buffers()
    values = np.frombuffer(data, dtype, cells.offset + len(cells))[cells.offset :]
    return np.where(_bits(validity, cells), values, null) if cells.null_count else values


def from_numpy(values: np.ndarray, is_valid: np.ndarray | None = None) -> pa.Array:
    """A pyarrow array of these numbers, with nulls where `is_valid` is false."""
    validity = None if is_valid is None else pa.py_buffer(np.packbits(is_valid, bitorder="little"))
    data = pa.py_buffer(np.ascontiguousarray(values))
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [validity, data])


def from_strings(texts: Sequence[str]) -> pa.Array:
    encoded = [text.encode(errors="replace") for text in texts]
    offsets = pa.py_buffer(np.cumsum([0, *map(len, encoded)], dtype=np.int32))
    return pa.Array.from_buffers(pa.string(), len(texts), [None, offsets, pa.py_buffer(b"".join(encoded))])


def mask(flags: pa.Array) -> np.ndarray:
    """Where an array of booleans is true, and not null."""
    if not len(flags):
        return np.empty(0, bool)
    validity, data = flags.buffers()
    return _bits(data, flags) & _bits(validity, flags) if flags.null_count else _bits(data, flags)


def matches(cells: pa.Array, pattern: str) -> np.ndarray:
    """Which cells match a regular expression. pyarrow searches many times as fast as Python."""
    import pyarrow.compute as pc  # imported late: it is slow to load, and clean numbers do not need it

    return mask(pc.match_substring_regex(cells, pattern))


def keep(cells: pa.Array, flags: np.ndarray) -> pa.Array:
    """The cells where `flags` is true."""
    bits = pa.py_buffer(np.packbits(flags, bitorder="little"))
    return cells.filter(pa.Array.from_buffers(pa.bool_(), len(flags), [None, bits]))


def is_null(cells: pa.Array) -> np.ndarray:
    return ~_bits(cells.buffers()[0], cells) if cells.null_count else np.zeros(len(cells), bool)


def is_string(cells: pa.Array) -> bool:
    return bool(pa.types.is_string(cells.type))


def _bits(buffer: pa.Buffer, cells: pa.Array) -> np.ndarray:
    bits = np.unpackbits(np.frombuffer(buffer, np.uint8), count=cells.offset + len(cells), bitorder="little")
    return bits[cells.offset :].view(bool)


def as_text(cells: pa.Array) -> pa.Array:
    """Convert cells of any type to text."""
    if is_string(cells):
        return cells
    import pyarrow.compute as pc

    try:
        text = cells.cast(pa.string())
    except pa.ArrowException:
        return pc.if_else(cells.is_valid(), _UNWRITABLE, None)
    return pc.utf8_capitalize(text) if pa.types.is_boolean(cells.type) else text
