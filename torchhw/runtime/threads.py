"""How many threads to use, and running compiled work on them."""

import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")
_MOST_THREADS = 8  # one thread cuts a file into blocks, and it cannot keep more than this busy
_SPARE_ITEMS = 6  # read ahead, so the threads work on while the caller pauses, say to import LAPACK
_IMPORTING_PROCESS = os.getpid()


def thread_count() -> int:
    """The number of threads to use: torch's setting, if torch has been imported.

    A forked child gets 1, because OpenMP's threads would hang there.
    """
    if os.getpid() != _IMPORTING_PROCESS:
        return 1
    if ask_torch := getattr(sys.modules.get("torch"), "get_num_threads", None):  # it may be half imported
        return int(ask_torch())
    if (requested := os.environ.get("OMP_NUM_THREADS", "")).isdigit():
        return max(1, int(requested))
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def in_parallel(work: Callable[[int], Result], parts: int) -> list[Result]:
    """`[work(0), …, work(parts - 1)]`, each on its own thread. `work` should release the GIL."""
    if parts == 1:
        return [work(0)]
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(parts - 1) as pool:
        others = [pool.submit(work, part) for part in range(1, parts)]
        return [work(0), *(other.result() for other in others)]


def in_order_on_threads(work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """`map(work, items)` on threads. It reads only a few items ahead, so that memory stays flat."""
    from concurrent.futures import Future, ThreadPoolExecutor

    threads = min(thread_count(), _MOST_THREADS)
    ahead: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for item in items:
            ahead.append(pool.submit(work, item))
            if len(ahead) > threads + _SPARE_ITEMS:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()


def from_both_ends(
    work: Callable[[Item], Result],
    items: Sequence[Item],
    threads: int,
    report: Callable[[dict[int, Result]], None] = lambda done: None,
) -> list[Result]:
    """`map(work, items)` on threads, for items of which the first few take far more memory than the rest.

    The calling thread begins at the front and the others at the back, so that only one large item is held at
    a time. After each of its own items, the calling thread reports the results so far, by position.
    """
    waiting, results = deque(enumerate(items)), {}

    def take(thread: int) -> None:
        try:
            while True:
                try:
                    position, item = waiting.pop() if thread else waiting.popleft()
                except IndexError:
                    return
                results[position] = work(item)
                if not thread:
                    report(dict(results))
        finally:
            waiting.clear()  # after an error or Ctrl-C, the other threads stop too

    in_parallel(take, max(1, min(threads, len(items))))
    return [results[position] for position in range(len(items))]


def over_ranges(work: Callable[[int, int], Result], size: int, grain: int) -> list[Result]:
    """Split `size` items into equal ranges, and run `work(start, stop)` on a thread for each.

    No range is shorter than `grain`, unless there is only one.
    """
    parts = max(1, min(thread_count(), size // max(1, grain)))
    return in_parallel(lambda part: work(size * part // parts, size * (part + 1) // parts), parts)
