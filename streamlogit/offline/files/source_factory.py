"""Selects the `FileSource` for a path."""

from collections.abc import Collection
from pathlib import Path

from streamlogit.config.files import FilesConfig
from streamlogit.errors import InputError
from streamlogit.offline.files.delimited import DelimitedSource
from streamlogit.offline.files.formats import get_file_format
from streamlogit.offline.files.json_lines import JsonLinesSource
from streamlogit.offline.files.parquet import ParquetSource
from streamlogit.offline.files.source import FileSource
lazy from streamlogit.offline.files.workbook import WorkbookSource


def open_file(path: Path, files: FilesConfig, expected_columns: Collection[str] = ()) -> FileSource:
    """Open `path` under the `files` settings. `expected_columns` help to locate the header."""
    if not path.is_file():
        raise InputError(f"{path}: {'not a regular file' if path.exists() else 'no such file'}")
    match get_file_format(path).name:
        case "parquet":
            return ParquetSource(path, files)
        case "workbook":
            return WorkbookSource(path, files, expected_columns)
        case "jsonl":
            return JsonLinesSource(path, files, expected_columns)
        case "csv" | "tsv":
            return DelimitedSource(path, files, expected_columns)
