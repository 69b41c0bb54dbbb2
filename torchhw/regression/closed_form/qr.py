"""The triangle R of a tall matrix's QR, a block of rows at a time, and its dependent columns."""

import ctypes
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from torchhw.runtime.ranks import ALONE, Ranks
from torchhw.runtime.threads import over_ranges

Fill = Callable[[slice, np.ndarray], object]  # writes those rows of the matrix as (column, row)


def triangle(fill: Fill, rows: int, columns: int, ranks: Ranks = ALONE) -> np.ndarray:
    """The square R with RᵀR = AᵀA. Each rank and thread reduces its own rows of A."""
    own = ranks.share(rows)
    block_rows = max(512, 2**16 // columns)

    def reduce(low: int, high: int) -> np.ndarray:
        upper = np.zeros((columns, columns), order="F")
        block = np.empty((0, 0))
        for start in range(own.start + low, own.start + high, block_rows):
            count = min(block_rows, own.start + high - start)
            block = block if block.shape == (columns, count) else np.empty((columns, count))
            fill(slice(start, start + count), block)
            _absorb(upper, block)
        return upper

    threaded = rows >= 4 * block_rows
    with _blas().limit(limits=1) if threaded else nullcontext():
        parts = over_ranges(reduce, own.stop - own.start, 2 * block_rows)
        upper, *others = (part for theirs in ranks.gather(parts) for part in theirs)
        for other in others:
            _absorb(upper, other.T)
    return upper


def _absorb(upper: np.ndarray, block: np.ndarray) -> None:
    """Replace `upper` with the R of `upper` stacked on the rows in `block`, which is overwritten."""
    columns, rows = block.shape
    panel = min(columns, 4 if columns < 16 else 8 if columns < 128 else 16 if columns < 600 else 32)
    reflectors, work = np.empty((2, panel * columns))
    m, n, none, nb, status = (ctypes.byref(ctypes.c_int(x)) for x in (rows, columns, 0, panel, 0))
    a, b, t, w = (array.ctypes.data for array in (upper, block, reflectors, work))
    _dtpqrt()(m, n, none, nb, a, n, b, m, t, nb, w, status)


@cache
def _dtpqrt() -> Any:
    """LAPACK's routine through scipy's table of C functions. Its Python wrapper would hold the GIL."""
    from scipy.linalg import cython_lapack

    capsule = cython_lapack.__pyx_capi__["dtpqrt"]
    name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name(capsule))
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 12)(address)


@cache
def _blas() -> Any:
    from threadpoolctl import ThreadpoolController

    _dtpqrt()  # loads the library to control
    return ThreadpoolController().select(user_api="blas")


class Independent(NamedTuple):
    kept: list[int]
    dependent: dict[int, list[int]]  # each other column, and the kept ones that it is made of
    upper: np.ndarray  # the R of the kept columns and the last one, with the residual below


def independent_columns(upper: np.ndarray, noise: np.ndarray) -> Independent:
    """Keep each column but the last, in order, unless earlier ones give it to within their rounding.

    `noise[j]` bounds the norm of column j's rounding errors.
    """
    upper = np.array(upper, order="C")
    inverse = np.zeros((len(noise), len(noise)))
    kept: list[int] = []
    kept_noise = np.empty(len(noise))
    dependent = {}
    for column in range(len(noise)):
        rank = len(kept)
        mix = inverse[:rank, :rank] @ upper[:rank, column]
        new = upper[rank : column + 1, column]
        length = np.linalg.norm(new)
        if length <= noise[column] + abs(mix) @ kept_noise[:rank]:
            shares = abs(mix)
            dependent[column] = [kept[i] for i in np.flatnonzero(shares > 1e-6 * shares.max(initial=0))]
            continue
        if rank < column:  # a Householder reflection closes the gap that dropped columns left
            mirror = new.copy()
            mirror[0] += np.copysign(length, new[0])
            mirror /= np.linalg.norm(mirror)
            rest = upper[rank : column + 1, column:]
            rest -= np.outer(2 * mirror, mirror @ rest)
        inverse[:rank, rank], inverse[rank, rank] = -mix / upper[rank, column], 1 / upper[rank, column]
        kept_noise[rank] = noise[column]
        kept.append(column)
    reduced = np.triu(upper[: len(kept) + 1, [*kept, -1]])
    reduced[-1, -1] = np.hypot.reduce(upper[len(kept) :, -1])
    return Independent(kept, dependent, reduced)
