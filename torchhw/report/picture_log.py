"""Saved pictures, put where TensorBoard's Images tab finds them."""

import struct
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path

from torchhw.report.event_file import EventFile, Picture

# A PNG file's width and height follow its signature and its first chunk's length and name.
_PNG_SIZE = struct.Struct(">16xII")


def log_pictures(folder: Path, paths: Iterable[Path]) -> None:
    """Write PNG files into the run `folder`, each as `pictures/<its name>`."""
    with closing(EventFile(folder)) as file:
        for path in paths:
            png = path.read_bytes()
            width, height = _PNG_SIZE.unpack_from(png)
            file.add(0, {f"pictures/{path.stem}": Picture(width, height, png)})
