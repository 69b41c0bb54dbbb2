"""The versioned safetensors container that every saved model uses."""

import json
import math
import mmap
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from torchhw.errors import InputError
from torchhw.storage.files import PathLike, replacing

VERSIONS = {"lm": 2, "regression": 2}  # what is written; every earlier version is read too
_LEAST_MAPPED_BYTES = 2**23  # a smaller file is read in no time, and its model is then safe from edits to it
_LENGTH_BYTES = 8  # a file starts with its header's length
_DTYPES = {"F": "<f", "I": "<i", "U": "<u"}  # safetensors writes F32 for numpy's f4


class Stored(NamedTuple):
    version: int
    settings: dict[str, Any]
    arrays: dict[str, np.ndarray]  # a write to one stays in memory


def write_model(
    path: PathLike, kind: str, settings: Mapping[str, Any], arrays: Mapping[str, np.ndarray]
) -> None:
    metadata = {"format": f"torchhw.{kind}", "version": str(VERSIONS[kind]), "settings": json.dumps(settings)}
    with replacing(path) as draft:
        try:
            save_file({name: np.ascontiguousarray(array) for name, array in arrays.items()}, draft, metadata)
        except SafetensorError as error:
            raise OSError(str(error)) from error


@contextmanager
def open_model(path: PathLike, kind: str) -> Iterator[Stored]:
    """Yield what a file holds. What the block finds missing or misshapen counts as damage."""
    with Path(path).open("rb") as file:
        if not file.seekable():
            raise InputError(f"{path} is a pipe; a model must be a file")
        try:
            with safe_open(path, "numpy") as checked:  # its header must describe the file exactly
                metadata = checked.metadata() or {}
        except SafetensorError as error:
            raise InputError(f"{path} is cut off, or is not a torchhw model ({error})") from error
        found, version, newest = metadata.get("format", ""), metadata.get("version"), VERSIONS[kind]
        if found != f"torchhw.{kind}":
            holds = f"; it holds a {found} model" if found.startswith("torchhw.") else ""
            raise InputError(f"{path} is not a torchhw.{kind} model{holds}")
        if version not in [str(known) for known in range(1, newest + 1)]:
            raise InputError(
                f"{path} has format version {version}, newer than this torchhw's {newest}; upgrade torchhw"
            )
        is_small = Path(path).stat().st_size < _LEAST_MAPPED_BYTES
        content = bytearray(file.read()) if is_small else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    try:
        yield Stored(int(metadata["version"]), json.loads(metadata["settings"]), _arrays_in(content))
    except (LookupError, TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{path} is damaged: {error}") from error


def _arrays_in(content: bytearray | mmap.mmap) -> dict[str, np.ndarray]:
    """Views of a file's content, which the safetensors package would copy."""
    data_start = _LENGTH_BYTES + int.from_bytes(content[:_LENGTH_BYTES], "little")
    header = json.loads(content[_LENGTH_BYTES:data_start])
    del header["__metadata__"]
    arrays = {}
    for name, place in header.items():
        kind, bits, shape = place["dtype"][0], int(place["dtype"][1:]), place["shape"]
        start = data_start + place["data_offsets"][0]
        arrays[name] = np.frombuffer(content, f"{_DTYPES[kind]}{bits // 8}", math.prod(shape), start)
        arrays[name] = arrays[name].reshape(shape)
    return arrays
