"""The [files] section: how to read a file whose content is ambiguous."""

from typing import Literal

from streamlogit.config.section import Section, require
from streamlogit.errors import InputError


class FilesConfig(Section, frozen=True):
    date_order: Literal["day_first", "month_first"] | None = None
    decimal: Literal[".", ","] | None = None
    time_numbers: Literal["epoch", "spreadsheet"] | None = None
    encoding: str = "utf-8"
    quotes: bool = True
    skip_bad_rows: bool = False
    sheet: str | None = None
    time_columns: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        count = len(self.time_columns)
        require(count != 1 and count <= 6, f"time_columns must name 2 to 6 columns, got {count}")
        try:
            "".encode(self.encoding)
        except LookupError:
            raise InputError(f'"{self.encoding}" is not a text encoding') from None


DEFAULT_FILES_CONFIG = FilesConfig()


def format_setting_hint(key: str, *values: str) -> str:
    """Return the advice to set `files.<key>`, or its option, to one of `values`."""
    choices = " or ".join(f'"{value}"' for value in values)
    return f"set files.{key} (or --{key.replace('_', '-')}) to {choices}"
