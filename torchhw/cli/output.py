"""Printing results. Under torchrun only rank 0 does."""

import json
import math
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torchhw.runtime.ranks import Ranks

# Control characters other than the tab, and those that reverse the direction of text.
_CONTROLS = re.compile("[\x00-\x08\x0a-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Users' text with control characters spelled out, so that it cannot drive a terminal."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def show(as_json: bool, result: Mapping[str, Any], lines: Iterable[str]) -> None:
    """Print a command's result: as one JSON object, or as lines for a person."""
    if Ranks.current().is_first:
        text = json.dumps(_strict(result), allow_nan=False) if as_json else "\n".join(map(printable, lines))
        print(text, flush=True)


def _strict(value: Any) -> Any:
    """Plain JSON values, with null for NaN and infinity."""
    if hasattr(value, "tolist"):  # an array, a tensor or one of numpy's numbers
        is_vector = value.ndim == 1
        value = value.tolist()
        if is_vector:  # there may be millions of numbers, so they are spared a call each
            return [number if math.isfinite(number) else None for number in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, Mapping):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return list(map(_strict, value))
    return str(value) if isinstance(value, Path) else value


def table(header: Sequence[str], rows: Iterable[Sequence[object]], left: int = 1) -> list[str]:
    """Aligned lines, never wrapped or cut. The first `left` columns are set to the left."""
    cells = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells)]

    def aligned(place: int, cell: str) -> str:
        return cell.ljust(widths[place]) if place < left else cell.rjust(widths[place])

    return ["  ".join(map(aligned, range(len(widths)), row)).rstrip() for row in cells]


def encoding_note(path: Path, encoding: str) -> list[str]:
    return [] if encoding == "utf_8" else [f"Read {path} as {encoding}; --encoding names another."]


def curves_note(folder: Path | None) -> list[str]:
    return [f"Curves: tensorboard --logdir {shlex.quote(str(folder))}"] if folder else []


def written_note(*paths: Path | None) -> list[str]:
    return [f"Wrote {path}" for path in paths if path]
