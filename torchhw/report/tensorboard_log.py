"""A callback that writes TensorBoard curves."""

import re
import secrets
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

from torchhw.progress import Progress
from torchhw.storage.files import PathLike, require_writable

_MOST_POINTS = 1000  # TensorBoard shows no more of a curve
_FLUSH_SECONDS = 2.0


class TensorBoardLog:
    """Each run gets a folder under `folder`, and its optimum a second one with a flat line.

    Use it in a `with` block. Curves are named `<section>/<name>`.
    It writes in the calling thread, so that a full disk is an ordinary error.
    """

    def __init__(self, folder: PathLike, section: str = "") -> None:
        self.folder, self.prefix = Path(folder), f"{section}/" if section else ""
        require_writable(self.folder.parent / "probe" if not self.folder.exists() else self.folder / "probe")
        self._writers: dict[str, Any] = {}
        self._files = ExitStack()
        self._latest: dict[str, Progress] = {}  # each run's last report, if it was thinned out
        self._flushed = time.monotonic()

    def __call__(self, progress: Progress) -> None:
        self._latest[progress.run] = progress
        if progress.step % (1 + progress.step // _MOST_POINTS) == 0:
            self._write(self._latest.pop(progress.run))
        if time.monotonic() > self._flushed + _FLUSH_SECONDS:
            self._flushed = time.monotonic()
            for writer in self._writers.values():
                writer.flush()

    def _write(self, progress: Progress) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        curves = {progress.run: progress.values}
        if progress.optimum is not None:
            curves[f"{progress.run} optimum"] = {"loss": progress.optimum}
        for run, values in curves.items():
            event = Event(wall_time=time.time(), step=progress.step)
            for name, value in values.items():
                event.summary.value.add(tag=self.prefix + name, simple_value=value)
            if run not in self._writers:
                self._writers[run] = self._open(run)
                self._writers[run].write(
                    Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString()
                )
            self._writers[run].write(event.SerializeToString())

    def _open(self, run: str) -> Any:
        from tensorboard.summary.writer.record_writer import RecordWriter

        folder = self.folder / re.sub(r"[^\w ()-]", "-", run)
        folder.mkdir(parents=True, exist_ok=True)
        path = folder / f"events.out.tfevents.{int(time.time())}.{secrets.token_hex(4)}"
        return RecordWriter(self._files.enter_context(path.open("xb")))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        with self._files:
            for progress in self._latest.values():
                self._write(progress)
