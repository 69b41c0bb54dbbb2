"""The triangle R of a tall matrix's QR, a block of rows at a time."""

import ctypes
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import numpy as np

from torchhw.runtime.threads import over_ranges

_FEWEST_COLUMNS_FOR_BLAS_THREADS = 32  # with fewer, stopping its threads costs more than it saves

Fill = Callable[[slice, np.ndarray], object]  # writes those rows of the matrix as (column, row)


def triangle(fill: Fill, rows: int, columns: int) -> np.ndarray:
    """The square R with RᵀR = AᵀA. Each thread reduces its own rows of A."""
    block_rows = max(512, 2**16 // columns)

    def reduce(low: int, high: int) -> np.ndarray:
        upper = np.zeros((columns, columns), order="F")
        block = np.empty((0, 0))
        for start in range(low, high, block_rows):
            count = min(block_rows, high - start)
            block = block if block.shape == (columns, count) else np.empty((columns, count))
            fill(slice(start, start + count), block)
            _absorb(upper, block)
        return upper

    with _one_blas_thread(rows >= 4 * block_rows or columns >= _FEWEST_COLUMNS_FOR_BLAS_THREADS):
        upper, *others = over_ranges(reduce, rows, 2 * block_rows)
        for other in others:
            _absorb(upper, other.T)
    return upper


def stacked(upper: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """The R of the triangle `upper` on top of the matrix's rows."""
    upper = np.array(upper, order="F")
    if len(matrix):
        with _one_blas_thread(len(upper) >= _FEWEST_COLUMNS_FOR_BLAS_THREADS):
            _absorb(upper, np.array(matrix.T, order="C"))
    return upper


def _one_blas_thread(is_needed: bool) -> AbstractContextManager[object]:
    """BLAS's own threads meet after every narrow panel, which on a busy machine takes many times longer."""
    return _blas().limit(limits=1) if is_needed else nullcontext()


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
    """LAPACK's routine through scipy's table of C functions.

    Its Python wrapper holds the GIL, and so takes 1.6 times as long on two threads. `dgeqrf`, whose wrapper
    does not, takes 1.2 times as long from 50 columns on.
    """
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
