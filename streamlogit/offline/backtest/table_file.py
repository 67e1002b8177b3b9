"""Writes record batches to a file atomically, in the order of the input's rows."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from numpy.typing import NDArray
lazy from pyarrow.parquet import ParquetWriter

from streamlogit.offline.files.columns import contains_any_byte, get_data_bytes
from streamlogit.offline.files.disk_sort import DiskSort
from streamlogit.offline.files.formats import FormatName, get_file_format
from streamlogit.storage.atomic import open_atomically

# A spreadsheet evaluates a cell with this prefix. A sign before a single word calls no function.
FORMULA_PATTERN = r"^\s*([=@]|[+-][\w.-]*[^\w.-])|^[\t\r]"


@contextmanager
def open_table_file(path: Path, empty_table: pa.Table, reordered: bool) -> Iterator[TableWriter]:
    """Yield a writer for `path`, which gets the columns of `empty_table` if no batch is added.

    If the stream is `reordered`, the rows are sorted back into the input's order.
    """
    format_name, compression = get_file_format(path)
    with ExitStack() as stack:
        file = stack.enter_context(open_atomically(path))
        stream = stack.enter_context(pa.output_stream(file, compression=compression))
        writer = TableWriter(stream, format_name, DiskSort() if reordered else None)
        stack.callback(writer.close)
        yield writer
        writer.flush_rows(empty_table.schema)


class TableWriter:
    """For JSON Lines, a batch has one binary column of complete lines."""

    def __init__(
        self, stream: pa.NativeFile, format_name: FormatName, sort: DiskSort | None
    ) -> None:
        self._stream, self._format_name, self._sort = stream, format_name, sort
        self._arrow_writer: pa.csv.CSVWriter | None = None

    def add_batch(self, batch: pa.RecordBatch, positions: NDArray[np.int64]) -> None:
        """Add `batch`, whose rows are at `positions` in the input."""
        if self._sort:
            self._sort.add_batch(batch.add_column(0, "", pa.array(positions)))
        else:
            self._write_batch(batch)

    def flush_rows(self, default_schema: pa.Schema) -> None:
        """Write the sorted rows, or only the header of `default_schema` if there are none."""
        for batch in self._sort.read_sorted() if self._sort else ():
            self._write_batch(batch.remove_column(0))
        if self._arrow_writer is None and self._format_name != "jsonl":
            self._open_arrow_writer(default_schema)

    def close(self) -> None:
        if self._arrow_writer is not None:
            self._arrow_writer.close()

    def _write_batch(self, batch: pa.RecordBatch) -> None:
        if self._format_name == "jsonl":
            self._stream.write(get_data_bytes(batch.column(0)))
            return
        if self._format_name != "parquet":
            batch = pa.record_batch(list(map(_escape_formulas, batch.columns)), batch.schema.names)
        (self._arrow_writer or self._open_arrow_writer(batch.schema)).write_batch(batch)

    def _open_arrow_writer(self, schema: pa.Schema) -> pa.csv.CSVWriter:
        if self._format_name == "parquet":
            repetitive = [field.name for field in schema if _is_repetitive(field)]
            self._arrow_writer = ParquetWriter(self._stream, schema, use_dictionary=repetitive)
        else:
            options = pa.csv.WriteOptions(delimiter="\t" if self._format_name == "tsv" else ",")
            self._arrow_writer = pa.csv.CSVWriter(self._stream, schema, write_options=options)
        return self._arrow_writer


def _is_repetitive(field: pa.Field) -> bool:
    """Return whether the column `field` is likely to benefit from dictionary encoding."""
    is_category = field.type == pa.string() and field.name not in ("id", "reasons")
    return bool(is_category or field.name == "threshold")


def _escape_formulas(column: pa.Array) -> pa.Array:
    """Prefix an apostrophe to each cell of `column` that a spreadsheet would evaluate."""
    if column.type != pa.string() or not contains_any_byte(column, b"=@+-\t\r"):
        return column
    formulas = pc.match_substring_regex(column, FORMULA_PATTERN)
    if not formulas.true_count:
        return column
    return pc.if_else(formulas, pc.binary_join_element_wise("'", column, ""), column)
