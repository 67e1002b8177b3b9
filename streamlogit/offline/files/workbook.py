"""Reads Excel and OpenDocument workbooks.

A sheet has the same title rows, totals and numbers stored as text that a CSV export has, so it is
converted to a temporary CSV file and read as one.
"""

import bisect
import csv
import tempfile
import weakref
from array import array
from collections.abc import Collection
from itertools import islice
from pathlib import Path

from msgspec.structs import replace
from python_calamine import (
    CalamineError,
    CalamineSheet,
    CalamineWorkbook,
    CellError,
    SheetVisibleEnum,
)

from streamlogit.config.files import DEFAULT_FILES_CONFIG, FilesConfig, format_setting_hint
from streamlogit.errors import InputError
from streamlogit.offline.files.delimited import DelimitedSource
from streamlogit.offline.files.header import HEADER_CANDIDATE_COUNT
from streamlogit.serde.names import normalize_column_name

MAX_EXACT_INTEGER = 10**15  # A spreadsheet keeps 15 significant digits.
MAIN_SHEET_SIZE_RATIO = 10  # A sheet this much larger than the others holds the data.


class WorkbookSource(DelimitedSource):
    """The sheet named by `files.sheet`, or else the one with the most `expected_columns`."""

    separators = ","

    def __init__(self, path: Path, files: FilesConfig, expected_columns: Collection[str]) -> None:
        try:
            with CalamineWorkbook.from_path(path) as workbook:
                sheet = _select_sheet(path, workbook, files.sheet, expected_columns)
        except (CalamineError, OSError) as error:
            raise InputError(f"cannot read {path}: {error}") from None
        self._csv_file = tempfile.NamedTemporaryFile(  # noqa: SIM115
            "w", encoding="utf-8", newline="", suffix=".csv"
        )
        weakref.finalize(self, self._csv_file.close)
        self._first_line_numbers = array("q", [1])  # in the CSV file, by row index
        writer = csv.writer(self._csv_file)
        for row in sheet.iter_rows(preserve_errors=True):
            cells = [_format_cell(cell, files.decimal or ".") for cell in row]
            writer.writerow(cells)
            text = ",".join(cells)
            line_count = 1 + text.count("\n") + text.count("\r") - text.count("\r\n")
            self._first_line_numbers.append(self._first_line_numbers[-1] + line_count)
        self._csv_file.flush()
        csv_files = replace(files, encoding=DEFAULT_FILES_CONFIG.encoding, quotes=True)
        super().__init__(path, csv_files, expected_columns)

    def _get_data_path(self) -> Path:
        return Path(self._csv_file.name)

    def _format_line_number(self, line_number: int) -> str:
        return f"row {bisect.bisect_right(self._first_line_numbers, line_number)}"


def _select_sheet(
    path: Path, workbook: CalamineWorkbook, name: str | None, expected_columns: Collection[str]
) -> CalamineSheet:
    """Return the sheet `name`, or the only one that fits. Raises InputError if several do."""
    if name in workbook.sheet_names:
        names = [name]
    else:
        metadata = workbook.sheets_metadata
        names = [sheet.name for sheet in metadata if sheet.visible == SheetVisibleEnum.Visible]
    loaded = (workbook.get_sheet_by_name(name, load_merged_cells=False) for name in names)
    sheets = [sheet for sheet in loaded if sheet.height]
    if not sheets:
        raise InputError(f"{path} is empty")
    if len(sheets) > 1 and name:
        hint = format_setting_hint("sheet", *names)
        raise InputError(f'{path} has no sheet "{name}": {hint}')
    expected = set(map(normalize_column_name, expected_columns))
    match_counts = [_count_matching_columns(sheet, expected) for sheet in sheets]
    sheets = [
        s for s, count in zip(sheets, match_counts, strict=True) if count == max(match_counts)
    ]
    max_size = max(sheet.height * sheet.width for sheet in sheets)
    if not max(match_counts):
        sheets = [s for s in sheets if s.height * s.width * MAIN_SHEET_SIZE_RATIO > max_size]
    if len(sheets) > 1:
        hint = format_setting_hint("sheet", *(sheet.name for sheet in sheets))
        raise InputError(f"{path} has several sheets with data: {hint}")
    return sheets[0]


def _count_matching_columns(sheet: CalamineSheet, expected: set[str]) -> int:
    return max(
        len(expected.intersection(normalize_column_name(str(cell)) for cell in row))
        for row in islice(sheet.iter_rows(), HEADER_CANDIDATE_COUNT)
    )


def _format_cell(cell: object, decimal: str) -> str:
    """Format `cell` as a lossless CSV export would, with the decimal mark `decimal`."""
    match cell:
        case str():
            return cell
        case CellError():
            return cell.value
        case bool():
            return str(cell).lower()
        case float() if cell.is_integer() and abs(cell) < MAX_EXACT_INTEGER:
            return str(int(cell))
        case float() if float(f"{cell:.14E}") == cell and abs(cell) >= MAX_EXACT_INTEGER:
            return f"{cell:.14E}".replace(".", decimal)  # shows that the last digits are lost
        case float():
            return repr(cell).replace(".", decimal)
        case _:
            return str(cell)
