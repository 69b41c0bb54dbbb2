"""The versioned safetensors container that every saved model uses."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from torchhw.errors import InputError
from torchhw.storage.files import PathLike, replacing

VERSION = 1


def write_model(
    path: PathLike, kind: str, settings: Mapping[str, Any], arrays: Mapping[str, np.ndarray]
) -> None:
    metadata = {"format": f"torchhw.{kind}", "version": str(VERSION), "settings": json.dumps(settings)}
    with replacing(path) as draft:
        try:
            save_file({name: np.ascontiguousarray(array) for name, array in arrays.items()}, draft, metadata)
        except SafetensorError as error:
            raise OSError(str(error)) from error


@contextmanager
def open_model(path: PathLike, kind: str) -> Iterator[tuple[dict[str, Any], dict[str, np.ndarray]]]:
    """Yield a file's settings and arrays. What the block finds missing or misshapen counts as damage."""
    Path(path).open("rb").close()  # for the system's own words on a missing or unreadable file
    try:
        file = safe_open(path, "numpy")
    except SafetensorError as error:
        raise InputError(f"{path} is cut off, or is not a torchhw model ({error})") from error
    with file:
        metadata = file.metadata() or {}
        found, version = metadata.get("format", ""), metadata.get("version")
        if found != f"torchhw.{kind}":
            holds = f"; it holds a {found} model" if found.startswith("torchhw.") else ""
            raise InputError(f"{path} is not a torchhw.{kind} model{holds}")
        if version != str(VERSION):
            raise InputError(
                f"{path} has format version {version}, newer than this torchhw's {VERSION}; upgrade torchhw"
            )
        try:
            names = file.keys()
            yield json.loads(metadata["settings"]), {name: file.get_tensor(name) for name in names}
        except (LookupError, TypeError, ValueError, RuntimeError, SafetensorError) as error:
            raise InputError(f"{path} is damaged: {error}") from error
