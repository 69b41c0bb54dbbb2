"""Writing for TensorBoard: curves during a run, a finished run with its settings, and pictures.

TensorBoard reads a folder for each run. The folder holds event files, and an event file is a series of
records with one `Event` message each. `EventFile` writes such a file, and everything else here goes through
it. It opens the file itself and writes on the caller's thread. So TensorFlow is never imported, and a failed
write is an ordinary error in the call that made it.
"""

import math
import re
import secrets
import struct
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from torchhw.progress import PIECES, Progress
from torchhw.storage.files import PathLike, require_writable

if TYPE_CHECKING:
    import numpy as np

_MOST_POINTS = 1000  # TensorBoard shows no more points of a curve than this
_FLUSH_SECONDS = 2.0  # curves are written this often, so that they appear during a run
_UNSAFE_IN_A_RUN_NAME = re.compile(r"[^\w ()-]")
_UNSAFE_IN_A_FINISHED_RUN_NAME = re.compile(r"[^\w ()=.,+-]|^\.")  # such a name holds settings, as "lr=0.1"
_LONGEST_NAME = 60  # a file system allows 255 bytes in a name, and a character takes up to 4
# A PNG file's width and height come after 16 bytes: its signature, and its first chunk's length and name.
_PNG_SIZE = struct.Struct(">16xII")


class TensorBoardLog:
    """A callback that writes curves for TensorBoard. Use it in a `with` block.

    Each run gets a folder. If its optimum is known, that is drawn as a flat line from a second folder. A long
    run is thinned out: all of the first thousand steps are kept, every second step of the next thousand, and
    so on. The last step is always kept.

    Args:
        folder: Where the runs' folders go. View it with `tensorboard --logdir FOLDER`.
        section: If given, the curves are named `<section>/<name>`, which groups them in TensorBoard.
        optimum_runs: If False, an optimum gets no folder, which keeps the list of runs short. The run itself
            then has the curve "loss above optimum".

    Raises:
        OSError: The folder cannot be written. If the disk fills up later, the error is raised by one of
            the next reports, or at the end of the block.

    Example:
        >>> from torchhw.landscape import trace
        >>> from torchhw.report import TensorBoardLog
        >>> with TensorBoardLog("runs/bowl") as log:
        ...     traced = trace("bowl", steps=5, optimizers=["gd", "adam"], callback=log)
        >>> sorted(run.name for run in log.folder.iterdir())
        ['adam', 'gd']
    """

    def __init__(self, folder: PathLike, section: str = "", optimum_runs: bool = True) -> None:
        self.folder = Path(folder)
        self.prefix = f"{section}/" if section else ""
        self._optimum_runs = optimum_runs
        # The folder is made with the first curve, so that a run that never starts leaves none.
        existing = self.folder if self.folder.exists() else self.folder.parent
        require_writable(existing / "probe")
        self._files: dict[str, EventFile] = {}
        self._closing = ExitStack()
        self._skipped: dict[str, Progress] = {}  # each run's latest report, if it was thinned out
        self._flushed_at = time.monotonic()

    def __call__(self, progress: Progress) -> None:
        """Add a report's values to its run's curves."""
        if progress.run == PIECES:
            return
        spacing = 1 + progress.step // _MOST_POINTS
        if progress.step % spacing == 0:
            self._skipped.pop(progress.run, None)
            self._write(progress)
        else:
            self._skipped[progress.run] = progress
        if time.monotonic() > self._flushed_at + _FLUSH_SECONDS:
            for file in self._files.values():
                file.flush()
            self._flushed_at = time.monotonic()

    def _write(self, progress: Progress) -> None:
        self._add(progress.run, progress.step, progress.values)
        if progress.optimum is None:
            return
        if self._optimum_runs:
            self._add(f"{progress.run} optimum", progress.step, {"loss": progress.optimum})
        elif "loss" in progress.values:
            gap = progress.values["loss"] - progress.optimum
            self._add(progress.run, progress.step, {"loss above optimum": gap})

    def _add(self, run: str, step: int, values: Mapping[str, float]) -> None:
        if run not in self._files:
            self._files[run] = EventFile(self.folder / _UNSAFE_IN_A_RUN_NAME.sub("-", run))
            self._closing.callback(self._files[run].close)
        self._files[run].add(step, {self.prefix + name: value for name, value in values.items()})

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        with self._closing:
            for progress in self._skipped.values():
                self._write(progress)


def log_run(
    folder: PathLike,
    name: str,
    settings: Mapping[str, str | float],
    losses: "np.ndarray",
    outcomes: Mapping[str, float],
) -> None:
    """Write a finished run into a new folder under `folder`, for TensorBoard's curves and its HParams tab.

    A long curve is thinned out evenly, and keeps its first and last point.
    """
    last, kept = len(losses) - 1, min(len(losses), _MOST_POINTS)
    with closing(EventFile(_new_folder(Path(folder), name))) as file:
        file.add_settings(settings)
        for place in range(kept):
            step = round(place * last / max(kept - 1, 1))
            file.add(step, {"loss": float(losses[step])})
        file.add(last, {tag: value for tag, value in outcomes.items() if math.isfinite(value)})


def _new_folder(parent: Path, name: str) -> Path:
    """Make a folder for a run. If the name is taken it gets a number, or the two curves would be tangled."""
    safe = _UNSAFE_IN_A_FINISHED_RUN_NAME.sub("-", name)
    if len(safe) > _LONGEST_NAME:  # cut out the middle, because the step size is at the end
        safe = f"{safe[: _LONGEST_NAME // 2]}--{safe[-_LONGEST_NAME // 2 :]}"
    numbers = count(2)
    folder = parent / safe
    while True:
        try:
            folder.mkdir(parents=True)
            return folder
        except FileExistsError:
            folder = parent / f"{safe} ({next(numbers)})"


def log_pictures(folder: Path, paths: Iterable[Path]) -> None:
    """Write PNG files into the run `folder`, each as `pictures/<its name>`."""
    with closing(EventFile(folder)) as file:
        for path in paths:
            png = path.read_bytes()
            width, height = _PNG_SIZE.unpack_from(png)
            file.add(0, {f"pictures/{path.stem}": Picture(width, height, png)})


class Histogram(NamedTuple):
    """The fields of TensorBoard's histogram, in the order of `SummaryWriter.add_histogram_raw`."""

    min: float
    max: float
    num: int
    sum: float
    sum_squares: float
    bucket_limit: list[float]  # each bucket's right edge
    bucket: list[int]


class Picture(NamedTuple):
    """The fields of TensorBoard's image."""

    width: int
    height: int
    encoded_image_string: bytes  # a PNG file


class EventFile:
    """A new file of curves, histograms and pictures in `folder`. Points wait in memory until `flush`."""

    def __init__(self, folder: Path) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        self._folder = folder
        # TensorBoard reads a folder's files in the order of their names, so the time comes first.
        name = f"events.out.tfevents.{int(time.time()):010d}.{time.time_ns()}.{secrets.token_hex(4)}"
        self._path = folder.absolute() / name  # the program may change its working folder later
        self._waiting: list[Any] = [Event(wall_time=time.time(), file_version="brain.Event:2")]
        with self._naming_the_folder():
            folder.mkdir(parents=True, exist_ok=True)
        self.flush()

    def add(self, step: int, values: Mapping[str, float | Histogram | Picture]) -> None:
        """Add a number, a histogram or a picture under each tag, at this step."""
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

    def add_settings(self, settings: Mapping[str, str | float]) -> None:
        """Add the run's row of the HParams tab. TensorBoard's own helper for this needs TensorFlow."""
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.plugins.hparams import metadata
        from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData

        # The row names no group, because TensorBoard would average the runs of two races that share one.
        content = HParamsPluginData()
        for key, value in settings.items():
            if isinstance(value, str):
                content.session_start_info.hparams[key].string_value = value
            else:
                content.session_start_info.hparams[key].number_value = value
        event = Event(wall_time=time.time())
        event.summary.value.add(
            tag=metadata.SESSION_START_INFO_TAG,
            metadata=metadata.create_summary_metadata(content),
            tensor=metadata.NULL_TENSOR,
        )
        self._waiting.append(event)

    def flush(self) -> None:
        """Write the points added so far."""
        from tensorboard.summary.writer.record_writer import RecordWriter

        events, self._waiting = self._waiting, []
        if not events:
            return
        with self._naming_the_folder(), self._path.open("ab") as file:
            writer = RecordWriter(file)
            for event in events:
                writer.write(event.SerializeToString())

    def close(self) -> None:
        """Write the last points. The file itself is open only during a `flush`."""
        self.flush()

    @contextmanager
    def _naming_the_folder(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OSError(
                error.errno, f"cannot write: {error.strerror or error}", str(self._folder)
            ) from error
