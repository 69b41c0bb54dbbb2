"""Showing results: TensorBoard logs, progress bars and pictures."""

from torchhw.report.progress_bars import ProgressBars
from torchhw.report.tensorboard_log import TensorBoardLog

__all__ = ["ProgressBars", "TensorBoardLog"]
