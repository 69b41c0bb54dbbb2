"""Writing files that appear whole or not at all."""

import errno
import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torchhw.errors import InputError

PathLike = str | os.PathLike[str]


def require_writable(path: PathLike) -> None:
    """Fail now, not after training, if `path` cannot be written. Missing folders are made."""
    target = Path(path)
    with blaming(target):
        if target.is_dir():
            raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
        if target.exists() and not target.is_file():
            raise InputError(f"{path} is not a regular file")
        target.parent.mkdir(parents=True, exist_ok=True)
        # On Windows, `tempfile` takes a refusal for a name that is in use, and tries others for hours.
        probe = _draft_of(target)
        probe.open("x").close()
        probe.unlink()


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a draft to write, which takes the place of `path` only if the block succeeds."""
    require_writable(path)
    target = Path(path).resolve()  # through a link, as open() would
    draft = _draft_of(target)
    try:
        with blaming(Path(path)):
            draft.touch()
            mode = (target if target.exists() else draft).stat().st_mode
            yield draft
            with draft.open("r+b") as written:
                os.fsync(written.fileno())
            draft.chmod(mode)
            draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _draft_of(target: Path) -> Path:
    return target.with_name(f".{secrets.token_hex(6)}{target.suffix}")


@contextmanager
def blaming(path: Path) -> Iterator[None]:
    """Make an error name the user's path, rather than a temporary file."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, f"cannot write: {error.strerror or error}", str(path)) from error


@contextmanager
def in_temporary_folder() -> Iterator[None]:
    """If the block runs out of room for its temporary files, say where those are."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EFBIG, errno.EDQUOT):
            raise
        message = f"cannot write a temporary file: {error.strerror}. TMPDIR can name another folder"
        raise OSError(error.errno, message, tempfile.gettempdir()) from error
