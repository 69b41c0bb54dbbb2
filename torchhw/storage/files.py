"""Reading users' text, and writing files that appear whole or not at all."""

import errno
import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from torchhw.errors import InputError

PathLike = str | os.PathLike[str]
MAX_TEXT_BYTES = 2_000_000_000


class Decoded(NamedTuple):
    text: str  # with every line end as "\n"
    encoding: str


def read_text(path: PathLike, encoding: str | None = None) -> Decoded:
    """Read a UTF-8, UTF-16 or Windows-1252 (Latin-1) file, or one in the given encoding."""
    from charset_normalizer import from_bytes

    if Path(path).stat().st_size > MAX_TEXT_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_TEXT_BYTES:,} bytes")
    # Samples of one byte turn off the guessing by "messiness", which rejects or garbles text full of
    # symbols. What remains is the first of these encodings that decodes the whole file.
    match = from_bytes(
        Path(path).read_bytes(),
        cp_isolation=[encoding] if encoding else ["utf_8", "utf_16", "utf_32", "cp1252"],
        steps=1,
        chunk_size=1,
        threshold=float("inf"),
        preemptive_behaviour=False,
        enable_fallback=False,
    ).best()
    text = "" if match is None else str(match)
    if match is None or ("\0" in text and text.count("\0") > len(text) / 4):  # a few are only padding
        tried = encoding or "UTF-8, UTF-16 with a byte-order mark, or Windows-1252"
        raise InputError(f"{path} is not text in {tried}; if it is text, name its encoding with --encoding")
    return Decoded(unify_line_ends(text.replace("\0", "")), match.encoding)


def unify_line_ends(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def require_writable(path: PathLike) -> None:
    """Fail now, not after training, if `path` cannot be written. Missing folders are made."""
    target = Path(path)
    with _blaming(target):
        if target.is_dir():
            raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
        if target.exists() and not target.is_file():
            raise InputError(f"{path} is not a regular file")
        target.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=target.parent).close()


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a draft to write, which takes the place of `path` only if the block succeeds."""
    require_writable(path)
    target = Path(path).resolve()  # through a link, as open() would
    draft = target.with_name(f".{secrets.token_hex(6)}{target.suffix}")
    try:
        with _blaming(Path(path)):
            draft.touch()
            mode = (target if target.exists() else draft).stat().st_mode
            yield draft
            with draft.open("r+b") as written:
                os.fsync(written.fileno())
            draft.chmod(mode)
            draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    """Name the user's path in an error, not a temporary file."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, f"cannot write: {error.strerror or error}", str(path)) from error
