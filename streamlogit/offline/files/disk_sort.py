"""A stable external merge sort of Arrow batches, with its sorted runs in a temporary file."""

import tempfile
import weakref
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

RUN_BYTES = 16 << 20
# The merge buffers up to two chunks of every run: 1 MB for each 128 MB of input.
CHUNKS_PER_RUN = 256
BATCH_BYTES = 4 << 20


class _Chunk(NamedTuple):
    """A slice of a sorted run. Ordering by `file_offset` keeps equal keys in input order."""

    first_key: float
    file_offset: int
    size: int


class DiskSort:
    """Sorts batches of one schema by their first column, which is numeric and has no nulls."""

    def __init__(self, run_bytes: int = RUN_BYTES) -> None:
        self.row_count = 0
        self._run_bytes = run_bytes
        self._buffer: list[pa.RecordBatch] = []
        self._buffer_bytes = 0
        self._chunks: list[_Chunk] = []
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def add_batch(self, batch: pa.RecordBatch) -> None:
        if not len(batch):
            return
        self._schema = batch.schema
        self.row_count += len(batch)
        self._buffer.append(batch)
        self._buffer_bytes += batch.nbytes
        if self._buffer_bytes >= self._run_bytes:
            self._spill_run()

    def read_sorted(self) -> Iterator[pa.RecordBatch]:
        """Yield all added rows in key order. May be called only once."""
        if self._buffer and self._chunks:
            self._spill_run()
        for batch in [_sort_batches(self._buffer)] if self._buffer else self._merge_runs():
            yield from _split_batch(batch, BATCH_BYTES)

    def _spill_run(self) -> None:
        for rows in _split_batch(_sort_batches(self._buffer), self._run_bytes // CHUNKS_PER_RUN):
            file_offset = self._file.tell()
            size = self._file.write(rows.serialize())
            self._chunks.append(_Chunk(_get_keys(rows)[0], file_offset, size))
        self._buffer, self._buffer_bytes = [], 0

    def _merge_runs(self) -> Iterator[pa.RecordBatch]:
        """Load chunks by first key, and yield the rows that precede every unloaded chunk."""
        unloaded = sorted(self._chunks, reverse=True)
        loaded: dict[int, pa.RecordBatch] = {}
        while unloaded:
            for _ in range(min(len(unloaded), max(len(loaded), CHUNKS_PER_RUN // 4))):
                chunk = unloaded.pop()
                loaded[chunk.file_offset] = self._load_chunk(chunk)
            output = []
            for offset in sorted(loaded):
                rows = loaded.pop(offset)
                count = _count_preceding_rows(rows, offset, unloaded[-1]) if unloaded else len(rows)
                output.append(rows.slice(0, count))
                if count < len(rows):
                    loaded[offset] = rows.slice(count)
            yield _sort_batches(output)

    def _load_chunk(self, chunk: _Chunk) -> pa.RecordBatch:
        self._file.seek(chunk.file_offset)
        return pa.ipc.read_record_batch(pa.py_buffer(self._file.read(chunk.size)), self._schema)


def _count_preceding_rows(rows: pa.RecordBatch, file_offset: int, chunk: _Chunk) -> int:
    """Count the `rows`, stored at `file_offset`, that sort before the first row of `chunk`."""
    wins_ties = file_offset < chunk.file_offset
    return int(_get_keys(rows).searchsorted(chunk.first_key, "right" if wins_ties else "left"))


def _get_keys(batch: pa.RecordBatch) -> NDArray[np.number]:
    return np.asarray(batch.column(0))


def _sort_batches(batches: list[pa.RecordBatch]) -> pa.RecordBatch:
    combined = pa.concat_batches(batches)
    if combined.num_columns == 1:
        return pa.record_batch([np.sort(_get_keys(combined))], schema=combined.schema)
    return combined.take(np.argsort(_get_keys(combined), kind="stable"))


def _split_batch(batch: pa.RecordBatch, target_bytes: int) -> Iterator[pa.RecordBatch]:
    row_count = target_bytes * len(batch) // batch.nbytes + 1
    return (batch.slice(start, row_count) for start in range(0, len(batch), row_count))
