"""Showing results: TensorBoard logs, progress bars and pictures."""

from torchhw.report.bars import ProgressBars
from torchhw.report.curves import TensorBoardLog

__all__ = ["ProgressBars", "TensorBoardLog"]
