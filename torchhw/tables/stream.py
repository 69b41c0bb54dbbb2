"""Reading one file's batches: a few ahead on each thread, in order, and without its rows of totals."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from torchhw.runtime.threads import thread_count
from torchhw.tables.batch import Batch, Reading
from torchhw.tables.source import EVERYTHING, Piece, Share, Source
from torchhw.tables.totals import RunningTotals, candidates

_MOST_THREADS = 8  # the one thread that cuts the blocks cannot feed more
_SPARE_BATCHES = 6  # keep the threads busy while the caller pauses, as it does to import LAPACK
_UNLIKE_A_TOTAL = "it is labelled as a total but does not add up, so it is used; --lines can leave it out"


def read_batches(source: Source, reading: Reading, share: Share) -> Iterator[Batch]:
    def convert(make_piece: Callable[[], Piece]) -> Batch:
        return Batch(make_piece(), reading)

    threads = min(thread_count(), _MOST_THREADS)
    ahead: deque[Future[Batch]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for make_piece in source.pieces(reading.request, share):
            ahead.append(pool.submit(convert, make_piece))
            if len(ahead) > threads + _SPARE_BATCHES:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()


def without_totals(source: Source, reading: Reading, share: Share) -> Iterator[Batch]:
    """Most files have no row that could be a total, so the sums are taken only when one turns up.

    They come from a second reader, which goes through the whole file up to that row, whatever the share.
    """
    totals: set[int] = set()
    audit, audited_to = _lines_of_totals(source, reading), 0
    for batch in read_batches(source, reading, share):
        may_have_totals = reading.selection.numbers and (batch.labelled or batch.ends_file)
        if may_have_totals and any(among := candidates(batch.labelled, batch.matrix(), batch.ends_file)):
            while audited_to < batch.lines[-1]:
                audited_to, found = next(audit)
                totals.update(found)
            rows = {row for group in among for row in group if batch.lines[row] in totals}
            doubtful = (set(among.sums) & set(among.closing)) - rows
            batch.notes |= {
                int(batch.lines[row]): _UNLIKE_A_TOTAL for row in doubtful if batch.is_usable[row]
            }
            batch.drop(sorted(rows), "it sums up other rows")
        yield batch


def _lines_of_totals(source: Source, reading: Reading) -> Iterator[tuple[int, list[int]]]:
    """For each batch of the whole file, its last line and the lines of its totals."""
    running = RunningTotals(len(reading.selection.numbers))
    for batch in filter(len, read_batches(source, reading, EVERYTHING)):
        values = batch.matrix()
        rows = running.rows_of_totals(values, candidates(batch.labelled, values, batch.ends_file))
        yield int(batch.lines[-1]), batch.lines[rows].tolist()
