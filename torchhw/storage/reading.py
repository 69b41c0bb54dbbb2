"""Reading users' files: from a path or standard input, compressed or not, as blocks of whole lines."""

import codecs
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from io import BufferedReader, IncrementalNewlineDecoder
from pathlib import Path
from typing import Any

from torchhw.errors import InputError, option
from torchhw.storage.files import PathLike

STANDARD_INPUT = "-"
BLOCK_BYTES = 2**21
MAX_LINE_BYTES = 2**30
_UNNAMED_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_BYTE_ORDER_MARK = "\ufeff".encode()
# How a compressed file begins. Python has a module for the first three, and pyarrow reads the others.
_MODULES = {
    "gzip": (b"\x1f\x8b",),
    "bz2": tuple(b"BZh%d1AY&SY" % level for level in range(1, 10)),
    "lzma": (b"\xfd7zXZ\0",),
}
_ARROW_CODECS = {"zstd": b"\x28\xb5\x2f\xfd", "lz4": b"\x04\x22\x4d\x18"}
# Both of those may begin with frames to be skipped, as pzstd writes: a mark, a length, and that many bytes.
_SKIPPABLE_FRAME = re.compile(rb"[\x50-\x5f]\x2a\x4d\x18(....)", re.DOTALL)


def is_standard_input(path: PathLike) -> bool:
    return os.fspath(path) == STANDARD_INPUT


def name_of(path: PathLike) -> str:
    return "standard input" if is_standard_input(path) else os.fspath(path)


def is_same_file(source: PathLike, path: PathLike) -> bool:
    """Whether reading `source` reads the file at `path`: by name, through a link, or as standard input."""
    try:
        read = os.fstat(sys.stdin.fileno()) if is_standard_input(source) else Path(source).stat()
        return os.path.samestat(read, Path(path).stat())
    except (AttributeError, OSError, ValueError):  # a file is missing, or standard input is closed
        return False


def files_of(paths: PathLike | Iterable[PathLike]) -> list[PathLike]:
    """List the files that these paths name. A folder gives all its files, sorted, except hidden ones."""
    files: list[PathLike] = []
    for path in [paths] if isinstance(paths, (str, os.PathLike)) else paths:
        if is_standard_input(path):
            files.append(path)
        elif Path(path).is_dir():
            files += _files_in(Path(path))
        else:
            Path(path).stat()  # a missing file is reported before any is read
            files.append(path)
    if not files:
        raise InputError("there are no files to read")
    return files


def _files_in(folder: Path) -> list[Path]:
    def is_hidden(path: Path) -> bool:
        return any(part.startswith(".") for part in path.relative_to(folder).parts)

    files = sorted(path for path in folder.rglob("*") if path.is_file() and not is_hidden(path))
    if not files:
        raise InputError(f"the folder {folder} has no files")
    return files


@contextmanager
def open_bytes(path: PathLike) -> Iterator[BufferedReader]:
    """A file's content, decompressed. The path "-" is standard input."""
    if is_standard_input(path) and sys.stdin is None:
        raise InputError("standard input is closed")
    with ExitStack() as stack:
        file: Any = (
            sys.stdin.buffer if is_standard_input(path) else stack.enter_context(Path(path).open("rb"))
        )
        buffered = file if hasattr(file, "peek") else BufferedReader(file)
        if (content := _decompressed(buffered)) is None:
            yield buffered
            return
        import lzma
        import zlib

        try:
            yield stack.enter_context(content)
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            if getattr(error, "errno", None):  # the operating system failed, so the file is not to blame
                raise
            raise InputError(f"{name_of(path)} is cut off or damaged: {error}") from error


def _decompressed(file: BufferedReader) -> BufferedReader | None:
    while frame := _SKIPPABLE_FRAME.match(head := file.peek()):
        file.read(frame.end() + int.from_bytes(frame[1], "little"))
    for module, signatures in _MODULES.items():
        if head.startswith(signatures):
            return BufferedReader(import_module(module).open(file))
    for codec, signature in _ARROW_CODECS.items():
        if head.startswith(signature):
            return BufferedReader(import_module("pyarrow").CompressedInputStream(file, codec))
    return None


class TextBlocks:
    """An open file's text, read once, in blocks of whole lines: UTF-8, with a line feed ending each line.

    Byte-order marks are dropped, also where files were joined. `encoding` is final after the last block.
    NULs are dropped as the padding of fixed-width fields. With `keep_nuls`, only those that end the file are.
    """

    def __init__(
        self,
        file: BufferedReader,
        name: str,
        encoding: str | None = None,
        block_bytes: int = BLOCK_BYTES,
        keep_nuls: bool = False,
        max_line_bytes: int = MAX_LINE_BYTES,
        remedy: str = "",
    ) -> None:
        self.remedy = remedy or f"name that with {option('encoding')}"  # for text in another encoding
        self.file, self.name, self.block_bytes = file, name, block_bytes
        self.keep_nuls, self.max_line_bytes = keep_nuls, max_line_bytes
        self.encoding, self.lines_read = encoding or "utf_8", 0
        self._decoder = _decoder_for(encoding) if encoding else None
        self._line_ends = IncrementalNewlineDecoder(None, translate=True)
        self._has_returns = False  # if the last block had \r, a \r\n may be split between two blocks

    def __iter__(self) -> Iterator[bytes]:
        import numpy as np  # numpy counts line feeds ten times as fast as `bytes.count`

        unfinished = bytearray()
        while True:
            raw = self.file.read(self.block_bytes)
            text = self._as_utf8(raw)
            if len(unfinished) + len(text) > self.max_line_bytes:
                length = len(unfinished) + len(text.partition(b"\n")[0])
                if length > self.max_line_bytes:
                    raise InputError(
                        f"{self.name}, line {self.lines_read + 1}: this line is longer than the limit of "
                        f"{self.max_line_bytes:,} bytes; break it into shorter lines"
                    )
            self.lines_read += int(np.count_nonzero(np.frombuffer(text, np.uint8) == ord("\n")))
            if cut := text.rfind(b"\n") + 1:
                yield self._without_marks(b"".join((unfinished, memoryview(text)[:cut])))
                unfinished.clear()
            unfinished += text[cut:]
            if not raw:
                break
        if last_line := unfinished.rstrip(b"\0"):
            yield self._without_marks(bytes(last_line) + b"\n")

    def _as_utf8(self, raw: bytes) -> bytes:
        if (
            self._decoder is None and not raw.isascii()
        ):  # the encoding matters only once the text leaves ASCII
            self.encoding = _encoding_of(raw)
            self._decoder = _decoder_for(self.encoding)
        is_plain = not (self._has_returns or b"\r" in raw or b"\0" in raw)
        self._has_returns = b"\r" in raw
        if self._decoder is None and is_plain:
            return raw
        held_back = self._held_back()
        try:
            text = self._decoder.decode(raw, final=not raw) if self._decoder else raw.decode()
        except UnicodeError as error:
            raise self._refusal(error) from None
        if is_plain and self.encoding == "utf_8" and not (held_back or self._held_back()):
            return raw  # it only had to be checked
        if "\0" in text:
            if text.count("\0") > len(text) / 4:  # a few NULs would only be padding
                raise InputError(f"{self.name} is not text; if it has another encoding, {self.remedy}")
            text = text if self.keep_nuls else text.replace("\0", "")
        return self._line_ends.decode(text, final=not raw).encode(errors="replace")

    def _held_back(self) -> bytes:
        """The start of a character that the last block ended in."""
        return self._decoder.getstate()[0] if self._decoder else b""

    def _without_marks(self, lines: bytes) -> bytes:
        """Drop the byte-order mark from the start of each line."""
        if self._decoder is None or _BYTE_ORDER_MARK[:1] not in lines:
            return lines
        return lines.removeprefix(_BYTE_ORDER_MARK).replace(b"\n" + _BYTE_ORDER_MARK, b"\n")

    def _refusal(self, error: UnicodeError) -> InputError:
        readable = error.object[: error.start] if isinstance(error, UnicodeDecodeError) else b""
        line = self.lines_read + unify_line_ends(readable.decode(self.encoding, "ignore")).count("\n") + 1
        return InputError(
            f"{self.name}, line {line}: this is not text in {self.encoding}. Either the file is damaged "
            f"there, or it has another encoding: {self.remedy}. The usual ones are cp1252 or "
            "mac_roman (Western), cp1250 (Central European), cp1251 (Cyrillic), gbk or big5 (Chinese), "
            "cp932 (Japanese) and cp949 (Korean)"
        )


def _encoding_of(block: bytes) -> str:
    """Detect a block's encoding. If none fits, say UTF-8, so that decoding reports the faulty line."""
    try:
        codecs.getincrementaldecoder("utf_8")().decode(block)
    except UnicodeDecodeError:
        from charset_normalizer import from_bytes

        match = from_bytes(block, cp_isolation=_UNNAMED_ENCODINGS).best()
        if match and not (match.encoding == "cp1252" and _is_mostly_utf8(block)):
            return match.encoding
    return "utf_8"


def _is_mostly_utf8(block: bytes) -> bool:
    """Whether most bytes beyond ASCII form UTF-8 characters, as those of Windows-1252 hardly ever do."""
    readable = block.decode(errors="ignore")
    readable_bytes, ascii_bytes = len(readable.encode()), len(readable.encode("ascii", "ignore"))
    return readable_bytes - ascii_bytes > len(block) - readable_bytes


def _decoder_for(encoding: str) -> codecs.IncrementalDecoder:
    try:
        "a".encode(encoding)  # fails for codecs that are not of text, such as base64
    except LookupError:
        message = f"{option('encoding')} must name a text encoding, such as cp949; got {encoding!r}"
        raise InputError(message) from None
    return codecs.getincrementaldecoder(encoding)()


def unify_line_ends(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text
