"""A callback that draws progress bars."""

import sys
from typing import TYPE_CHECKING, Self

from torchhw.progress import Progress

if TYPE_CHECKING:
    import rich.progress

_BEFORE_ANY_RUN = ""  # the key of the bar that shows until the first report


class ProgressBars:
    """A callback that draws a bar for each run, with its step and first value. Use it in a `with` block.

    The bars go to standard error, only if that is a terminal, and vanish at the end of the block.

    Example:
        >>> from torchhw.landscape import trace
        >>> from torchhw.report import ProgressBars
        >>> with ProgressBars() as bars:
        ...     traced = trace("bowl", steps=5, callback=bars)
    """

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
            self._tasks[_BEFORE_ANY_RUN] = self._display.add_task("preparing", total=None, status="")
        return self

    def __call__(self, progress: Progress) -> None:
        """Move the run's bar."""
        if self._display is None:
            return
        if progress.run not in self._tasks:
            self._display.update(self._tasks[_BEFORE_ANY_RUN], visible=False)
            self._tasks[progress.run] = self._display.add_task(progress.run, status="")
        name, value = next(iter(progress.values.items()))
        status = f"step {progress.step}, {name} {value:.6g}"
        self._display.update(
            self._tasks[progress.run], completed=progress.step, total=progress.total, status=status
        )

    def __exit__(self, *error: object) -> None:
        if self._display is not None:
            self._display.stop()
