"""Printing results. Under torchrun only rank 0 does."""

import json
import math
import shlex
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torchhw.report.result_table import printable as printable
from torchhw.report.result_table import table as table
from torchhw.runtime.ranks import Ranks


def show(as_json: bool, result: Mapping[str, Any], lines: Iterable[str]) -> None:
    """Print a command's result: as one JSON object, or as lines for a person."""
    if Ranks.current().is_first:
        text = as_json_text(result) if as_json else "\n".join(map(printable, lines))
        print(text, flush=True)


def as_json_text(value: Any) -> str:
    return json.dumps(_strict(value), allow_nan=False)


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


def encoding_note(files: Sequence[object], encoding: str) -> list[str]:
    which = files[0] if len(files) == 1 else "some files"
    return [] if encoding == "utf_8" else [f"Read {which} as {encoding}; --encoding names another."]


def curves_note(folder: Path | None) -> list[str]:
    return [f"Curves: tensorboard --logdir {shlex.quote(str(folder))}"] if folder else []


def written_note(*paths: Path | None) -> list[str]:
    return [f"Wrote {path}" for path in paths if path]
