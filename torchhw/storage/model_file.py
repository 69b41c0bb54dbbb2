"""The versioned safetensors container that every saved model uses."""

import json
import math
import re
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from torchhw.errors import InputError
from torchhw.storage.files import PathLike, replacing

VERSIONS = {"lm": 4, "regression": 4}  # what is written; every earlier version is read too
_LENGTH_BYTES = 8  # a file starts with its header's length
_DTYPES = {"F": "<f", "I": "<i", "U": "<u"}  # safetensors writes F32 for numpy's f4


class Stored(NamedTuple):
    version: int
    settings: dict[str, Any]
    arrays: dict[str, np.ndarray]  # changing one does not change the file


class Streamed(NamedTuple):
    """A vector that is too large to hold, as consecutive parts. They can be read once."""

    dtype: np.dtype[Any]
    size: int
    parts: Iterable[np.ndarray]

    def whole(self) -> np.ndarray:
        vector, start = np.empty(self.size, self.dtype), 0
        for part in self.parts:
            vector[start : (start := start + len(part))] = part
        return vector


def write_model(
    path: PathLike, kind: str, settings: Mapping[str, Any], arrays: Mapping[str, np.ndarray | Streamed]
) -> None:
    """Write the file's bytes. The safetensors package would need every array in memory at once."""
    metadata = {"format": f"torchhw.{kind}", "version": str(VERSIONS[kind]), "settings": json.dumps(settings)}
    header: dict[str, Any] = {"__metadata__": metadata}
    # With the widest numbers first, every array is aligned.
    ordered, end = sorted(arrays.items(), key=lambda item: (-item[1].dtype.itemsize, item[0])), 0
    for name, array in ordered:
        header[name] = {
            "dtype": f"{array.dtype.kind.upper()}{8 * array.dtype.itemsize}",
            "shape": (array.size,) if isinstance(array, Streamed) else array.shape,
            "data_offsets": (end, end := end + array.size * array.dtype.itemsize),
        }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % _LENGTH_BYTES)
    with replacing(path) as draft, draft.open("wb") as file:
        file.write(len(text).to_bytes(_LENGTH_BYTES, "little") + text)
        for _, array in ordered:
            file.writelines(
                np.ravel(part).data for part in (array.parts if isinstance(array, Streamed) else [array])
            )


@contextmanager
def open_model(path: PathLike, kind: str, mapped: bool = False) -> Iterator[Stored]:
    """Yield a model file's content. An error in the `with` block is reported as damage to the file.

    The arrays are read into memory. If they are `mapped` instead, the file must not change while they are
    used.
    """
    with Path(path).open("rb") as file:
        if not file.seekable():
            raise InputError(f"{path} is a pipe; a model must be a file")
        _require_format(path, kind)
        content = np.memmap(file, np.uint8, "c") if mapped else np.fromfile(file, np.uint8)
    try:
        yield _stored_in(content)
    except KeyError as error:
        raise InputError(f"{path} is damaged: it lacks {error}") from error
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{path} is damaged: {error}") from error


def checked_setting(settings: Mapping[str, Any], name: str, *types: type) -> Any:
    """A stored setting, which must have one of these exact types: JSON's `true` is not an int here."""
    if type(value := settings[name]) not in types:
        raise ValueError(f"its setting {name} cannot be {reprlib.repr(value)}")
    return value


def checked_numbers(array: np.ndarray, shape: tuple[int, ...], allow_minus_inf: bool = False) -> np.ndarray:
    """A stored array, which must hold finite floats in this shape. Some may be -inf if that is allowed."""
    if array.dtype.kind != "f" or array.shape != shape:
        raise ValueError("its weights are not all there")
    if array.size and not (np.isfinite(array.max()) and (allow_minus_inf or np.isfinite(array.min()))):
        raise ValueError("its weights are not all finite numbers")
    return array


def _require_format(path: PathLike, kind: str) -> None:
    try:
        with safe_open(path, "numpy") as checked:  # this checks the header against the file's size
            metadata = checked.metadata() or {}
    except SafetensorError as error:
        raise InputError(f"{path} is cut off, or is not a torchhw model ({error})") from error
    found, version, newest = metadata.get("format", ""), metadata.get("version", ""), VERSIONS[kind]
    if found != f"torchhw.{kind}":
        holds = f"; it holds a {found} model" if found.startswith("torchhw.") else ""
        raise InputError(f"{path} is not a torchhw.{kind} model{holds}")
    if not re.fullmatch("[1-9][0-9]{0,5}", version):
        raise InputError(f"{path} is damaged: its format version cannot be {reprlib.repr(version)}")
    if int(version) > newest:
        raise InputError(
            f"{path} has format version {version}, newer than this torchhw's {newest}; upgrade torchhw"
        )


def _stored_in(content: np.ndarray) -> Stored:
    """Parse the file's bytes. The arrays are views of them, whereas the safetensors package would copy."""
    data_start = _LENGTH_BYTES + int.from_bytes(content[:_LENGTH_BYTES].tobytes(), "little")
    header = json.loads(content[_LENGTH_BYTES:data_start].tobytes())
    metadata, arrays = header.pop("__metadata__"), {}
    for name, place in header.items():
        kind, bits, shape = place["dtype"][0], int(place["dtype"][1:]), place["shape"]
        start = data_start + place["data_offsets"][0]
        arrays[name] = np.frombuffer(content.data, f"{_DTYPES[kind]}{bits // 8}", math.prod(shape), start)
        arrays[name] = arrays[name].reshape(shape)
    return Stored(int(metadata["version"]), json.loads(metadata["settings"]), arrays)
