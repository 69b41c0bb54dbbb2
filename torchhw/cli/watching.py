"""What surrounds a command's work: checked output paths, progress bars and TensorBoard."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from torchhw.errors import InputError
from torchhw.progress import Callback, Progress
from torchhw.report import ProgressBars, TensorBoardLog
from torchhw.report.figures import require_picture_path
from torchhw.runtime.ranks import Ranks
from torchhw.storage.files import require_writable


def check_outputs(
    out: Path | None = None, plot: Path | None = None, reads: tuple[Path | None, ...] = ()
) -> None:
    """Find a bad output path before the work, and never write over an input."""
    if not Ranks.current().is_first:
        return
    if out and plot and out.resolve() == plot.resolve():
        raise InputError(f"--out and --plot are both {out}")
    inputs = [read for read in reads if read and read.exists()]
    for written in filter(None, (out, plot)):
        if written.exists() and any(map(written.samefile, inputs)):
            raise InputError(f"{written} is an input of this command; write to another file")
    if out:
        require_writable(out)
    if plot:
        require_picture_path(plot)


def new_run(logdir: Path | None, command: str) -> Path | None:
    """A folder of this run's own under `logdir`: curves of two runs in one folder would be tangled."""
    if logdir is None or not Ranks.current().is_first:
        return None
    name = f"{command}-{time.strftime('%Y%m%d-%H%M%S')}"
    folder, number = logdir / name, 1
    while folder.exists():
        number += 1
        folder = logdir / f"{name}-{number}"
    require_writable(folder)
    return folder


@contextmanager
def watching(folder: Path | None, section: str = "") -> Iterator[Callback]:
    """A callback that moves the progress bars and, given a folder, writes curves there."""
    with ExitStack() as stack:
        watchers: list[Callback] = []
        if Ranks.current().is_first:
            watchers.append(stack.enter_context(ProgressBars()))
        if folder:
            watchers.append(stack.enter_context(TensorBoardLog(folder, section)))

        def tell_all(progress: Progress) -> None:
            for watcher in watchers:
                watcher(progress)

        yield tell_all
