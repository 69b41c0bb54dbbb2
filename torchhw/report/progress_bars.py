"""A callback that draws progress bars."""

import sys
from typing import TYPE_CHECKING, Self

from torchhw.progress import Progress

if TYPE_CHECKING:
    import rich.progress


class ProgressBars:
    """One bar for each run, on standard error, and only if that is a terminal. Use it in a `with` block."""

    def __init__(self) -> None:
        self._display: rich.progress.Progress | None = None
        self._tasks: dict[str, rich.progress.TaskID] = {}

    def __enter__(self) -> Self:
        if sys.stderr.isatty():
            from rich import progress
            from rich.console import Console

            self._display = progress.Progress(
                progress.TextColumn("{task.description}", markup=False),
                progress.BarColumn(),
                progress.TextColumn("{task.fields[status]}", markup=False),
                progress.TimeElapsedColumn(),
                console=Console(stderr=True),
                transient=True,
                redirect_stdout=False,
            )
            self._display.start()
            self._tasks[""] = self._display.add_task("preparing", total=None, status="")
        return self

    def __call__(self, progress: Progress) -> None:
        if self._display is None:
            return
        if progress.run not in self._tasks:
            self._display.update(self._tasks[""], visible=False)
            self._tasks[progress.run] = self._display.add_task(progress.run, status="")
        name, value = next(iter(progress.values.items()))
        status = f"step {progress.step}, {name} {value:.6g}"
        self._display.update(
            self._tasks[progress.run], completed=progress.step, total=progress.total, status=status
        )

    def __exit__(self, *error: object) -> None:
        if self._display is not None:
            self._display.stop()
