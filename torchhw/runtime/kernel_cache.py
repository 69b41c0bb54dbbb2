"""A disk cache for compiled kernels that is never stale and never in the way.

numba's own cache misses edits to a function's callees, cannot hold generated code, fails on a full or
read-only disk, and shares one index among processes. This one keeps each compiled function in a file of
its own, written atomically and named by a digest of all that went into it. A file starts with a checksum,
since damaged machine code would crash the process.
"""

import hashlib
import os
import re
import sys
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

from platformdirs import user_cache_path

from torchhw.errors import InputError
from torchhw.storage.files import replacing

_PACKAGE = Path(__file__).parents[1]
_IMPORT = re.compile(r"^ *from (torchhw[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_DAY = 24 * 3600
_KEPT_UNUSED = 30 * _DAY
_MOST_FILES = 3000  # about 100 MB, which holds every rule in every dtype with the usual options


class KernelFiles:
    """The cached machine code of the function with this module and name, as compiled by `tools`."""

    def __init__(self, module: str, name: str, tools: object) -> None:
        self.module, self.name, self.tools = module, name, tools

    def read(self, key: str) -> bytes | None:
        path = self._path(key)
        try:
            content = path.read_bytes()
        except OSError:
            return None
        with suppress(OSError):
            if path.stat().st_mtime < time.time() - _DAY:
                os.utime(path)  # still in use, so not to be cleared away
        checksum, code = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
        return code if checksum == hashlib.sha256(code).digest() else None

    def write(self, key: str, code: bytes) -> None:
        with suppress(OSError, InputError):  # without a cache the next process only compiles again
            with replacing(self._path(key)) as draft:
                draft.write_bytes(hashlib.sha256(code).digest() + code)
            _clear_unused()

    def _path(self, key: str) -> Path:
        parts = self.module, self.name, key, _source_digest(self.module), sys.version, self.tools
        digest = hashlib.sha256(repr(parts).encode())
        return _folder() / f"{digest.hexdigest()[:32]}.kernel"


def _folder() -> Path:
    chosen = os.environ.get("NUMBA_CACHE_DIR")
    return Path(chosen) / "torchhw" if chosen else user_cache_path("torchhw")


@cache
def _source_digest(module: str) -> str:
    """A digest of all that a kernel could call or take a constant from, and of the code that compiles it.

    That is its module and whatever that imports, directly or not. An edit elsewhere keeps the kernel,
    but a new version number does not.
    """
    sources, waiting = {}, [module, "torchhw", "torchhw.runtime.native_source", "torchhw.runtime.jit"]
    while waiting:
        if (name := waiting.pop()) not in sources:
            sources[name] = _source(name)
            for parent, members in _IMPORT.findall(sources[name]):
                waiting += [parent, *(f"{parent}.{member}" for member in re.findall(r"\w+", members))]
    return hashlib.sha256("".join(sources.values()).encode()).hexdigest()


@cache
def _source(module: str) -> str:
    """A module's text, which is empty if the name is not that of a module."""
    path = _PACKAGE.parent.joinpath(*module.split("."))
    files = path.with_suffix(".py"), path / "__init__.py"
    return "".join(file.read_text("utf-8") for file in files if file.is_file())


def _clear_unused() -> None:
    """Every upgrade and every edited rule leaves files that nothing will ask for again."""
    with os.scandir(_folder()) as files:
        last_uses = {file.path: file.stat().st_mtime for file in files if file.name.endswith(".kernel")}
    newest_first = sorted(last_uses, key=last_uses.__getitem__, reverse=True)
    for place, path in enumerate(newest_first):
        if place >= _MOST_FILES or last_uses[path] < time.time() - _KEPT_UNUSED:
            Path(path).unlink(missing_ok=True)
