"""Reads CSV and other delimited files.

Arrow parses every cell as bytes, which preserves values such as "007" and "NA". It counts rows and
not lines, so the slower `csv` module rescans the file when an error needs a line number.
"""

import csv
import io
import itertools
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from numpy.typing import NDArray

from streamlogit.config.files import FilesConfig
from streamlogit.errors import InputError
from streamlogit.offline.files.columns import contains_any_byte, get_data_bytes
from streamlogit.offline.files.header import find_header
from streamlogit.offline.files.source import MAX_ROW_BYTES, FileSource, RowBatch
from streamlogit.offline.prefetch import mark_last_item, prefetch_items

SAMPLE_BYTES = 1 << 18
MIN_BLOCK_BYTES = 2 << 20
BLOCK_BYTES_PER_COLUMN = 16 << 10
TOTALS_CAPTION = re.compile(rb"\s*(grand )?(totals?|sum):?\s*", re.IGNORECASE)


class DelimitedSource(FileSource):
    """A delimited file. `expected_columns` help to locate its header.

    A row's position is its index among the well-formed rows; the nth malformed row has position -n.
    """

    separators = ",;\t|"

    def __init__(self, path: Path, files: FilesConfig, expected_columns: Collection[str]) -> None:
        super().__init__(path, files)
        self._apply_byte_order_mark()
        csv.field_size_limit(MAX_ROW_BYTES)
        self._quoting = csv.QUOTE_MINIMAL if files.quotes else csv.QUOTE_NONE
        with self._open_streams() as (_, stream):
            sample = self._decode_stream(stream).read(SAMPLE_BYTES).lstrip("\ufeff")
        header = find_header(sample, expected_columns, self.separators, self._quoting)
        if header is None:
            raise InputError(f"{path} is empty")
        if re.search("[\0\ufffd]", "".join(header.names)):
            raise InputError(f"{path}, line {header.line_count}: {self.format_encoding_error()}")
        self._header = header
        self._has_rows = len(sample) == SAMPLE_BYTES or any(
            map(str.strip, io.StringIO(sample, newline="").readlines()[header.line_count :])
        )
        self._quotes_validated = False
        self.column_names = [name for name in header.names if name]
        self.default_decimal = None if header.separator == ";" else "."

    def read(self, names: Sequence[str]) -> Iterator[RowBatch]:
        indexes = [self._header.names.index(name) for name in names]
        for rows, is_last in mark_last_item(self._read_nonblank_rows()) if self._has_rows else ():
            if is_last and _is_totals_row(rows.batch.slice(len(rows.positions) - 1)):
                self.reject_row(rows.positions[-1], "this is a row of totals, not an event")
                rows = rows.filter(rows.positions < rows.positions[-1])
            yield RowBatch(rows.batch.select(indexes).rename_columns(list(names)), rows.positions)

    def format_locations(self, positions: Sequence[int]) -> list[str]:
        locations = dict.fromkeys(positions, "near the end")
        remaining_count, well_formed_count, malformed_count = len(locations), 0, 0
        for line_number, cells in self._scan_rows(strict=False):
            if len(cells) == len(self._header.names):
                position = well_formed_count
                well_formed_count += 1
            elif self._is_blank("".join(cells)):
                continue
            else:
                malformed_count += 1
                position = -malformed_count
            if position in locations:
                locations[position] = self._format_line_number(line_number)
                remaining_count -= 1
                if not remaining_count:
                    break
        return [locations[position] for position in positions]

    def _format_line_number(self, line_number: int) -> str:
        return f"line {line_number}"

    def _read_nonblank_rows(self) -> Iterator[RowBatch]:
        row_count = 0
        for batch in self._read_batches():
            rows = RowBatch(batch, np.arange(row_count, row_count + len(batch)))
            row_count += len(batch)
            if not self._quotes_validated and any(
                contains_any_byte(column, b"\n\r") for column in batch.columns
            ):
                self._validate_quotes()
            blank = _find_blank_rows(batch)
            if not blank.all():
                yield rows.filter(~blank) if blank.any() else rows

    def _read_batches(self) -> Iterator[pa.RecordBatch]:
        """Parse the file in small blocks, and retry with larger ones if a row exceeds a block."""
        block_size = max(MIN_BLOCK_BYTES, BLOCK_BYTES_PER_COLUMN * len(self._header.names))
        yielded_count = 0
        while True:
            with self._open_streams() as (file, stream):
                try:
                    parsed_count = 0
                    for block_count, batch in enumerate(self._parse_stream(stream, block_size), 1):
                        # Arrow reads dozens of blocks ahead of the parser.
                        self.progress = min(block_count * block_size, file.tell()) / file.size()
                        parsed_count += len(batch)
                        if parsed_count > yielded_count:
                            yield batch.slice(len(batch) - (parsed_count - yielded_count))
                            yielded_count = parsed_count
                    return
                except pa.ArrowInvalid as error:
                    if "straddl" not in str(error):
                        raise
            self._validate_quotes()
            if block_size >= MAX_ROW_BYTES:
                message = f"the row is longer than {MAX_ROW_BYTES >> 20} MB"
                raise self.create_error(yielded_count, message)
            block_size = min(4 * block_size, MAX_ROW_BYTES)

    def _parse_stream(self, stream: pa.NativeFile, block_size: int) -> Iterator[pa.RecordBatch]:
        """Parse `stream` in blocks of `block_size` bytes, and reject its malformed rows."""
        malformed_widths: list[int] = []

        def skip_invalid_row(row: pa.csv.InvalidRow) -> str:
            if not self._is_blank(row.text):
                malformed_widths.append(row.actual_columns)
            return "skip"

        names = [str(index) for index in range(len(self._header.names))]
        batches = pa.csv.open_csv(
            stream,
            pa.csv.ReadOptions(
                use_threads=False,
                block_size=block_size,
                skip_rows=self._header.line_count,
                column_names=names,
                encoding=self.files.encoding,
            ),
            pa.csv.ParseOptions(
                delimiter=self._header.separator,
                quote_char='"' if self.files.quotes else False,
                newlines_in_values=True,
                invalid_row_handler=skip_invalid_row,
            ),
            pa.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.binary()),
                null_values=[""],
                strings_can_be_null=True,
            ),
        )
        rejected_count = 0
        parsed = ((batch, len(malformed_widths)) for batch in itertools.chain(batches, [None]))
        for batch, malformed_count in prefetch_items(parsed):
            for width in malformed_widths[rejected_count:malformed_count]:
                rejected_count += 1
                message = f"the header has {len(names)} cells, and this row {width}"
                self.reject_row(-rejected_count, message)
            if batch is not None:
                yield batch

    def _is_blank(self, text: str) -> bool:
        return not text.strip(f' \t\r\n\x1a"{self._header.separator}')

    def _validate_quotes(self) -> None:
        """Raise InputError if a multi-line cell is the result of an unclosed quote."""
        for _ in () if self._quotes_validated else self._scan_rows(strict=True):
            pass
        self._quotes_validated = True

    def _scan_rows(self, strict: bool) -> Iterator[tuple[int, list[str]]]:
        """Yield each row's first line number and cells. `strict` also validates the quotes."""
        with self._open_streams() as (_, stream):
            text = self._decode_stream(stream)
            skipped_count = sum(bool(text.readline()) for _ in range(self._header.line_count))
            dialect = {"delimiter": self._header.separator, "quoting": self._quoting}
            reader = csv.reader(text, strict=strict, **dialect)  # type: ignore[arg-type]
            while True:
                line_number = skipped_count + reader.line_num + 1
                try:
                    yield line_number, next(reader)
                except StopIteration:
                    return
                except csv.Error:
                    if skipped_count + reader.line_num > line_number:
                        raise InputError(
                            f"{self.path}, line {line_number}: a quote opens here and is not"
                            " closed; if quotes are plain text in this file, set files.quotes"
                            " to false (or pass --no-quotes)"
                        ) from None


def _find_blank_rows(batch: pa.RecordBatch) -> NDArray[np.bool_]:
    blank = np.ones(len(batch), np.bool_)
    for column in batch.columns:
        if not (blank.any() and (column.null_count or contains_any_byte(column, b" \t"))):
            return np.zeros_like(blank)
        blank &= np.asarray(pc.ascii_is_space(column.view(pa.string())).fill_null(True))
    return blank


def _is_totals_row(row: pa.RecordBatch) -> bool:
    has_caption = bool(TOTALS_CAPTION.fullmatch(get_data_bytes(row.column(0))))
    return has_caption and any(cell.null_count for cell in row.columns)
