"""A callback that writes TensorBoard curves."""

import re
import time
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from torchhw.progress import Progress
from torchhw.report.event_file import EventFile
from torchhw.storage.files import PathLike, require_writable

_MOST_POINTS = 1000  # TensorBoard shows no more of a curve
_FLUSH_SECONDS = 2.0  # so that curves appear during a run
_UNSAFE_IN_A_FOLDER_NAME = re.compile(r"[^\w ()-]")


class TensorBoardLog:
    """A callback that writes curves for TensorBoard. Use it in a `with` block.

    Each run gets a folder, and its optimum, where that is known, a second one with a flat line. A long run is
    thinned out: every step of its first thousand is kept, every second one of the next, and so on, and always
    the last.

    Args:
        folder: Where the runs' folders go. View it with `tensorboard --logdir FOLDER`.
        section: If given, the curves are named `<section>/<name>`, which groups them in TensorBoard.
        optimum_runs: If False, an optimum gets no folder, which keeps the list of runs short. The run itself
            then has the curve "loss above optimum".

    Raises:
        OSError: The folder cannot be written. A disk that fills later raises it at a following report, or at
            the end of the block.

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
            self._files[run] = EventFile(self.folder / _UNSAFE_IN_A_FOLDER_NAME.sub("-", run))
            self._closing.callback(self._files[run].close)
        self._files[run].add(step, {self.prefix + name: value for name, value in values.items()})

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        with self._closing:
            for progress in self._skipped.values():
                self._write(progress)
