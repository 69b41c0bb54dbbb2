"""The options with which a user says how to read a file."""

from dataclasses import dataclass

from torchhw.errors import InputError, option, require_choice, require_count
from torchhw.tables.cells import is_text


@dataclass(frozen=True)
class ReadOptions:
    """The options of `read_table`, which explains them. None means "find it from the file"."""

    wanted: tuple[str, ...] = ()
    encoding: str | None = None
    separator: str | None = None
    decimal: str | None = None
    header_line: int | None = None
    lines: tuple[int, int | None] | None = None
    row_names: bool | None = None
    quotes: bool | None = None
    missing: tuple[str, ...] = ()
    skip: tuple[str, ...] = ()
    literal: tuple[str, ...] = ()
    dates: str | None = None
    sheet: str | None = None

    def __post_init__(self) -> None:
        if self.decimal is not None:
            require_choice("decimal", self.decimal, (".", ","))
        if self.dates is not None:
            require_choice("dates", self.dates, ("dmy", "mdy", "ymd"))
        if (separator := self.separator) is not None:
            can_separate = len(separator) == 1 and separator.isascii() and separator not in '"\r\n\0'
            if not can_separate:
                raise InputError(f"the separator must be one ASCII character; got {separator!r}")
        if not all(map(is_text, self.skip)):
            raise InputError(
                f"{option('skip')} takes a label, such as Subtotal; for a number, use {option('missing')}"
            )
        if both := {*self.literal} & {*self.skip, *self.missing}:
            raise InputError(f"{min(both)!r} cannot be both kept by {option('literal')} and left out")
        if self.header_line is not None:
            require_count("header_line", self.header_line, 0)
        require_count(f"the first of {option('lines')}", self.first_line)
        if self.last_line is not None:
            least = max(self.first_line, self.header_line or 0)
            require_count(f"the last of {option('lines')}", self.last_line, least)

    @property
    def first_line(self) -> int:
        return self.lines[0] if self.lines else 1

    @property
    def last_line(self) -> int | None:
        return self.lines[1] if self.lines else None

    def refuse(self, names: tuple[str, ...], file: str) -> None:
        """Refuse the options that mean nothing for a kind of file."""
        for name in names:
            if getattr(self, name) is not None:
                raise InputError(f"{option(name)} does not apply to {file}")
