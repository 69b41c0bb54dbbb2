"""Showing results: TensorBoard logs, progress bars and pictures.

The pictures are in `trace_plot`, `sweep_plot`, `fit_plot` and `devices_plot`, which load matplotlib.
"""

from torchhw.progress import Progress
from torchhw.report.progress_bars import ProgressBars
from torchhw.report.tensorboard_log import TensorBoardLog
from torchhw.report.watching import watch

__all__ = ["Progress", "ProgressBars", "TensorBoardLog", "watch"]
