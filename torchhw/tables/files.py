"""Opening a file as the source that its first bytes call for."""

import shutil
import tempfile
import weakref
from dataclasses import replace
from pathlib import Path

from torchhw.errors import InputError
from torchhw.storage.files import PathLike
from torchhw.storage.reading import is_standard_input, name_of, open_bytes
from torchhw.tables import workbooks
from torchhw.tables.options import ReadOptions
from torchhw.tables.source import Source
from torchhw.tables.text.text_file import TextFile
from torchhw.tables.typed_columns import ParquetFile

_PARQUET = b"PAR1"
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # .xlsx and .ods, which are zip files, and .xls
_OF_TEXT = ("encoding", "separator", "quotes")
_OF_ROWS = ("header_line", "lines", "row_names")


class TableFile:
    """A file that can be opened again and again. A pipe is kept in a temporary file while this lives."""

    def __init__(self, path: PathLike, options: ReadOptions) -> None:
        self.name, self.path, self.options = name_of(path), Path(path).absolute(), options
        if is_standard_input(path) or not self.path.is_file():
            self._copy(path)
        with open_bytes(self.path) as content, self.path.open("rb") as raw:
            signature = content.read(len(_PARQUET))
            is_compressed = raw.read(len(_PARQUET)) != signature
        if is_compressed and signature in (_PARQUET, *_WORKBOOKS):  # their readers must seek
            self._copy(self.path)
        self.is_parquet = signature == _PARQUET
        if self.is_parquet:
            options.refuse((*_OF_TEXT, *_OF_ROWS, "sheet"), f"{self.name}, which is Parquet")
        elif signature in _WORKBOOKS:
            options.refuse(_OF_TEXT, f"{self.name}, which is a workbook")
            workbook, self.path = self.path, self._temporary()
            workbooks.write_sheet(workbook, self.name, options, self.path)
            self.options = replace(options, separator=workbooks.SEPARATOR, encoding="utf_8", quotes=True)
        else:
            options.refuse(("sheet",), f"{self.name}, which is text")
        self._first_state = self._state()

    def require_unchanged(self) -> None:
        """What was found from the head, or in an earlier pass, would not hold for other content."""
        if self._state() != self._first_state:
            raise InputError(f"{self.name} has changed since it was opened; read it again")

    def _state(self) -> tuple[int, int]:
        status = self.path.stat()
        return status.st_size, status.st_mtime_ns

    def open(self) -> Source:
        return (ParquetFile if self.is_parquet else TextFile)(self.path, self.name, self.options)

    def _copy(self, path: PathLike) -> None:
        with open_bytes(path) as content:
            self.path = self._temporary()
            with self.path.open("wb") as copy:
                shutil.copyfileobj(content, copy)

    def _temporary(self) -> Path:
        folder = tempfile.mkdtemp(prefix="torchhw-")
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        return Path(folder, "table")
