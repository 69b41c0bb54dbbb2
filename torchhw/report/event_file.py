"""TensorBoard's own event writer, with a failed write as one ordinary error.

The writer works on a thread. When a write fails, as on a full disk, the thread prints a traceback and ends.
The writer raises the error again at the next `add_event` or `flush`, but not at `close`.
"""

import secrets
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

_UNLIMITED = 0  # a queue that never fills, so that adding to it never waits for the thread
_NO_TENSORFLOW = "tensorboard.compat.notf"  # TensorBoard leaves TensorFlow alone if a module has this name


class Histogram(NamedTuple):
    """TensorBoard's own fields, in the order in which `SummaryWriter.add_histogram_raw` takes them."""

    min: float
    max: float
    num: int
    sum: float
    sum_squares: float
    bucket_limit: list[float]  # each bucket's right edge
    bucket: list[int]


class Picture(NamedTuple):
    """TensorBoard's own fields for an image."""

    width: int
    height: int
    encoded_image_string: bytes  # a PNG file


class EventFile:
    """A new file of curves, histograms and pictures in `folder`.

    Points wait here until `flush`. Given them one by one, the writer's thread would take the GIL from
    training several times for each, which costs five times as much as writing them.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._waiting: list[Any] = []
        with self._naming_the_folder():
            self._writer = _writer_class()(
                str(folder.absolute()),  # it is opened anew for each event, perhaps after a chdir
                max_queue_size=_UNLIMITED,
                filename_suffix=f".{secrets.token_hex(4)}",  # containers can share a host name and a pid
            )

    def add(self, step: int, values: Mapping[str, float | Histogram | Picture]) -> None:
        """Add a point to each named curve or series of histograms or pictures."""
        from tensorboard.compat.proto.event_pb2 import Event

        event = Event(wall_time=time.time(), step=step)
        for tag, value in values.items():
            if isinstance(value, Histogram):
                event.summary.value.add(tag=tag, histo=value._asdict())
            elif isinstance(value, Picture):
                event.summary.value.add(tag=tag, image=value._asdict())
            else:
                event.summary.value.add(tag=tag, simple_value=value)
        self._waiting.append(event)

    def flush(self) -> None:
        """Write the points added so far."""
        events, self._waiting = self._waiting, []
        with self._naming_the_folder():
            for event in events:
                self._writer.add_event(event)
            self._writer.flush()

    def close(self) -> None:
        """Write the last points and end the thread. Raises OSError if any point could not be written."""
        try:
            self.flush()
        finally:
            with self._naming_the_folder():
                self._writer.close()
                self._raise_any_failure()

    def _raise_any_failure(self) -> None:
        """A flush can miss the failure of its own last write. One more, once the thread has ended, cannot."""
        try:
            self._writer.flush()
        except OSError as error:
            only_says_it_is_closed = error.errno is None
            if not only_says_it_is_closed:
                raise

    @contextmanager
    def _naming_the_folder(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OSError(
                error.errno, f"cannot write: {error.strerror or error}", str(self._folder)
            ) from error


@cache
def _writer_class() -> Any:
    """`EventFileWriter`, loaded on first use."""
    _settle_on_file_system()
    from tensorboard.summary.writer.event_file_writer import EventFileWriter

    _hide_failed_writes_of_threads_from(EventFileWriter.__module__)
    return EventFileWriter


def _settle_on_file_system() -> None:
    """TensorBoard writes through TensorFlow where that is installed. Spare the seconds of importing it."""
    if "tensorflow" in sys.modules or _NO_TENSORFLOW in sys.modules:
        return
    from tensorboard.compat import tf

    sys.modules[_NO_TENSORFLOW] = ModuleType(_NO_TENSORFLOW)
    try:
        _ = tf.io  # the first use decides
    finally:
        del sys.modules[_NO_TENSORFLOW]


def _hide_failed_writes_of_threads_from(module: str) -> None:
    """The writer raises such an error again in the calling thread, so the traceback would only repeat it."""
    report = threading.excepthook

    def report_others(failure: threading.ExceptHookArgs) -> None:
        is_failed_write = type(failure.thread).__module__ == module and issubclass(failure.exc_type, OSError)
        if not is_failed_write:
            report(failure)

    threading.excepthook = report_others
