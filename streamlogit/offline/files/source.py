"""The base class of file readers, with the handling of bad rows."""

import codecs
import difflib
import io
import textwrap
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from msgspec.structs import replace
from numpy.typing import NDArray

from streamlogit.config.files import DEFAULT_FILES_CONFIG, FilesConfig, format_setting_hint
from streamlogit.errors import InputError
from streamlogit.offline.files.formats import get_file_format
from streamlogit.serde.names import find_column, normalize_column_name

MAX_ROW_BYTES = 64 << 20
MAX_LISTED_ERROR_COUNT = 20
MAX_COLUMN_LIST_LENGTH = 200
SUGGESTED_ENCODINGS = ("cp1252", "latin-1", "utf-16-le")  # latin-1 decodes any byte


class RowBatch(NamedTuple):
    """Rows with their positions in the source, which `FileSource.format_locations` accepts."""

    batch: pa.RecordBatch
    positions: NDArray[np.int64]

    def filter(self, mask: NDArray[np.bool_]) -> RowBatch:
        return RowBatch(self.batch.filter(mask), self.positions[mask])


class FileSource(ABC):
    column_names: list[str]  # a nested column is "a.b"
    progress = 0.0  # the fraction of the file that has been read
    default_decimal: str | None = "."  # applies to 1.234 if no other number determines the mark

    def __init__(self, path: Path, files: FilesConfig) -> None:
        self.path, self.files = path, files
        self._rejected_positions: set[int] = set()
        self._listed_errors: dict[int, str] = {}

    @abstractmethod
    def read(self, names: Sequence[str]) -> Iterator[RowBatch]:
        """Yield the columns `names` from the start of the file. Iterators are independent."""

    def format_locations(self, positions: Sequence[int]) -> list[str]:
        """Return a location such as "row 7" for each of `positions`."""
        return [f"row {position + 1}" for position in positions]

    def find_column(self, name: str) -> str | None:
        return find_column(name, self.column_names, self.path)

    def require_column(self, name: str) -> str:
        if column := self.find_column(name):
            return column
        raise InputError(self.format_missing_column(name))

    def format_missing_column(self, name: str) -> str:
        """Return the error message for the missing column `name`, with the closest match."""
        normalized = {normalize_column_name(column): column for column in self.column_names}
        if matches := difflib.get_close_matches(normalize_column_name(name), normalized, n=1):
            return f'{self.path} has no column "{name}"; the nearest is "{normalized[matches[0]]}"'
        names = ", ".join(self.column_names)
        listed = textwrap.shorten(names, MAX_COLUMN_LIST_LENGTH, placeholder=" ...")
        return f'{self.path} has no column "{name}"; it has {listed}'

    def format_encoding_error(self) -> str:
        """Return an error message that suggests encodings other than `files.encoding`."""
        current = codecs.lookup(self.files.encoding)
        others = [name for name in SUGGESTED_ENCODINGS if codecs.lookup(name) != current]
        hint = format_setting_hint("encoding", *others)
        return f"the text is not {self.files.encoding}: save the file as UTF-8, or {hint}"

    def create_error(self, position: int, message: str) -> InputError:
        return InputError(f"{self.path}, {self.format_locations([position])[0]}: {message}")

    def reject_row(self, position: int, message: str) -> None:
        """Raise `message` for the row at `position`, or record it if `files.skip_bad_rows`."""
        if not self.files.skip_bad_rows:
            raise self.create_error(position, f"{message} (--skip-bad-rows skips such rows)")
        self._rejected_positions.add(position)
        if len(self._listed_errors) < MAX_LISTED_ERROR_COUNT:
            self._listed_errors[position] = message

    def get_notes(self) -> list[str]:
        """Return the summary's notes on the rows that were skipped."""
        if not (rejected_count := len(self._rejected_positions)):
            return []
        locations = self.format_locations(list(self._listed_errors))
        lines = list(map("{}: {}".format, locations, self._listed_errors.values(), strict=True))
        if rejected_count > len(lines):
            lines.append(f"and {rejected_count - len(lines):,} more")
        return ["\n  ".join([f"Bad rows skipped in {self.path}: {rejected_count:,}", *lines])]

    def _apply_byte_order_mark(self) -> None:
        """Switch to UTF-16 if the file starts with its BOM, as Excel and PowerShell write it."""
        with self._open_streams() as (_, stream):
            has_mark = stream.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        if has_mark and self.files.encoding == DEFAULT_FILES_CONFIG.encoding:
            self.files = replace(self.files, encoding="utf-16")

    def _get_data_path(self) -> Path:
        return self.path

    def _decode_stream(self, stream: pa.NativeFile) -> io.TextIOWrapper:
        return io.TextIOWrapper(stream, self.files.encoding, errors="replace", newline="")

    def _locate_encoding_error(self) -> str:
        """Return ", line N" for the first line that `files.encoding` cannot decode, or ""."""
        stream = pa.input_stream(self.path, compression=get_file_format(self.path).compression)
        with suppress(UnicodeError), self._decode_stream(stream) as lines:
            for line_number, line in enumerate(lines, 1):
                if "\ufffd" in line:
                    return f", line {line_number}"
        return ""

    @contextmanager
    def _open_streams(self) -> Iterator[tuple[pa.NativeFile, pa.NativeFile]]:
        """Yield the raw file and its decompressed stream, and convert read errors to InputError."""
        try:
            # Arrow may still be reading ahead after an iterator is dropped, so it closes the file.
            file = pa.OSFile(str(self._get_data_path()))
            yield file, pa.input_stream(file, compression=get_file_format(self.path).compression)
        except UnicodeError:
            location = self._locate_encoding_error()
            raise InputError(f"{self.path}{location}: {self.format_encoding_error()}") from None
        except (OSError, pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
            raise InputError(f"cannot read {self.path}: {str(error).splitlines()[0]}") from None
