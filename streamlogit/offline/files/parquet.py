"""Reads Parquet files."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
lazy from pyarrow.parquet import ParquetFile

from streamlogit.config.files import FilesConfig
from streamlogit.offline.files.source import FileSource, RowBatch

BATCH_BYTES = 8 << 20
MAX_BATCH_ROW_COUNT = 1 << 16


class ParquetSource(FileSource):
    def __init__(self, path: Path, files: FilesConfig) -> None:
        super().__init__(path, files)
        with self._open_streams() as (file, _):
            empty_table = _open_parquet(file).schema_arrow.empty_table()
        self.column_names = _flatten_structs(empty_table).column_names

    def read(self, names: Sequence[str]) -> Iterator[RowBatch]:
        with self._open_streams() as (file, _):
            parquet = _open_parquet(file)
            metadata, groups = parquet.metadata, range(parquet.num_row_groups)
            total_bytes = sum(metadata.row_group(group).total_byte_size for group in groups)
            batch_size = min(
                MAX_BATCH_ROW_COUNT, BATCH_BYTES * metadata.num_rows // (total_bytes + 1) + 1
            )
            row_count = 0
            for group in groups:  # One call per group, or Arrow retains every group it has read.
                for batch in parquet.iter_batches(
                    batch_size, [group], list(names), use_threads=False
                ):
                    table = _flatten_structs(pa.table(batch))
                    columns = [_normalize_type(table[name].chunk(0)) for name in names]
                    positions = np.arange(row_count, row_count + len(batch))
                    row_count += len(batch)
                    self.progress = row_count / metadata.num_rows
                    yield RowBatch(pa.record_batch(columns, list(names)), positions)


def _open_parquet(file: pa.NativeFile) -> ParquetFile:
    return ParquetFile(file, buffer_size=1 << 16, pre_buffer=False)


def _flatten_structs(table: pa.Table) -> pa.Table:
    while any(map(pa.types.is_struct, table.schema.types)):
        table = table.flatten()
    return table


def _normalize_type(column: pa.Array) -> pa.Array:
    """Decode `column` if it is dictionary-encoded, and cast every string type to `pa.string()`."""
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    is_other_string = column.type in (pa.large_string(), pa.string_view())
    return column.cast(pa.string()) if is_other_string else column
