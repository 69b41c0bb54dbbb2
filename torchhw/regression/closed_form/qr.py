"""The triangle R of a tall matrix's QR, a block of rows at a time.

Some rows' R has the same RᵀR as the rows themselves, so it can stand in for them: the R of all the rows is
the R of the earlier rows' R stacked on the later rows. The matrix is never held whole, and threads and ranks
can each reduce their own rows.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from typing import Any

import numpy as np

from torchhw.runtime.ranks import ALONE, Ranks
from torchhw.runtime.threads import over_ranges

Fill = Callable[[slice, np.ndarray], object]  # writes those rows of the matrix as (column, row)

_BLOCK_CELLS = 2**16  # 512 kB, which stays in a core's cache
_LEAST_BLOCK_ROWS = 2048  # R is factored again with each block, so a block should be far taller than R
_PANEL_COLUMNS = 32  # LAPACK's own choice, for which it needs this much workspace a column


def triangle(fill: Fill, rows: int, columns: int, ranks: Ranks = ALONE) -> np.ndarray:
    """The square R with RᵀR = AᵀA, for the matrix A that `fill` writes."""
    own = ranks.share(rows)
    block_rows = max(_BLOCK_CELLS // columns, _LEAST_BLOCK_ROWS, 2 * columns)
    rows_for_a_thread = 2 * block_rows

    def reduce(low: int, high: int) -> np.ndarray:
        return _reduce(fill, range(own.start + low, own.start + high), columns, block_rows)

    is_threaded = rows >= 2 * rows_for_a_thread
    with _blas_threads().limit(limits=1) if is_threaded else nullcontext():  # or they would fight ours
        own_parts = over_ranges(reduce, own.stop - own.start, rows_for_a_thread)
        parts = [part for theirs in ranks.gather(own_parts) for part in theirs]
        upper = parts[0] if len(parts) == 1 else _factor(np.vstack(parts))
    missing_rows = np.zeros((columns - len(upper), columns))  # if A is wider than it is tall
    return np.vstack([upper, missing_rows])


def _reduce(fill: Fill, rows: range, columns: int, block_rows: int) -> np.ndarray:
    """The R of these rows. If they are few, it lacks its last rows, which would be zeros."""
    upper = np.zeros((min(columns, len(rows)), columns))
    memory = np.empty(columns * (columns + min(block_rows, len(rows))))
    for start in rows[::block_rows]:
        stop = min(start + block_rows, rows.stop)
        height = len(upper) + stop - start
        stack = memory[: columns * height].reshape(columns, height)  # (column, row), as LAPACK keeps it
        stack[:, : len(upper)] = upper.T
        fill(slice(start, stop), stack[:, len(upper) :])
        upper = _factor(stack.T)
    return upper


def _factor(matrix: np.ndarray) -> np.ndarray:
    """The R of a matrix, which may be overwritten.

    `dgeqrf` releases the GIL, as the threads need. scipy's `dtpqrt` and `dgeqrt`, and numpy's `qr`, hold it.
    """
    from scipy.linalg.lapack import dgeqrf

    columns = matrix.shape[1]
    factored, *_ = dgeqrf(matrix, lwork=_PANEL_COLUMNS * columns, overwrite_a=True)
    return np.triu(np.asarray(factored)[:columns])  # Q is packed below the diagonal


@cache
def _blas_threads() -> Any:
    import scipy.linalg  # noqa: F401  (only a library that is loaded can be controlled)
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")
