"""Maps file name extensions to formats and compression codecs."""

from pathlib import Path
from typing import Literal, NamedTuple

from streamlogit.errors import InputError

type FormatName = Literal["csv", "tsv", "jsonl", "parquet", "workbook"]

FORMAT_NAMES: dict[str, FormatName] = {
    ".csv": "csv",
    ".txt": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".xlsx": "workbook",
    ".xlsm": "workbook",
    ".xlsb": "workbook",
    ".xls": "workbook",
    ".ods": "workbook",
}
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}


class FileFormat(NamedTuple):
    name: FormatName
    compression: str | None


def is_table_path(path: Path) -> bool:
    return _get_format_suffix(path) in FORMAT_NAMES


def get_file_format(path: Path) -> FileFormat:
    """Return the format that the extension of `path` names. Raises InputError if it is unknown."""
    name = FORMAT_NAMES.get(_get_format_suffix(path))
    compression = COMPRESSIONS.get(path.suffix.lower())
    if name is None or (name in ("parquet", "workbook") and compression):
        raise InputError(
            f"{path}: the name must end in .csv, .tsv or .jsonl (with .gz or without), .parquet"
            " or .xlsx"
        )
    return FileFormat(name, compression)


def _get_format_suffix(path: Path) -> str:
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()
