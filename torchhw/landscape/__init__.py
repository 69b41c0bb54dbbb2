"""Optimizers on a function that you can picture: their paths, and maps of their hyperparameters."""

from torchhw.landscape.formula import Formula
from torchhw.landscape.paths import Path, Trace, trace
from torchhw.landscape.surface import NAMED, Surface
from torchhw.landscape.sweeps import Map, Sweep, sweep

__all__ = ["NAMED", "Formula", "Map", "Path", "Surface", "Sweep", "Trace", "sweep", "trace"]
