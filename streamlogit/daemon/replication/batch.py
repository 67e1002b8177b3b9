"""Decodes fetched records into columns that can be reordered and split into blocks."""

import bisect
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamlogit.daemon.replication.entries import DeadLetter, EventRecords, OffsetRange
from streamlogit.daemon.replication.fetched import FetchResult, KafkaRecord, KafkaRecordBatch
from streamlogit.engine.batch import BinaryArray, LabelBatch
from streamlogit.engine.columns import concatenate_rows, take_rows
from streamlogit.engine.labels.clock import resolve_times
from streamlogit.serde.framing import decode_frames, find_nulls
from streamlogit.serde.records import SCHEMA_HEADER, RecordDecoder, RejectedRecord

EVENT, LABEL, NULL, FILTERED, OTHER = range(5)


class RecordMetadata(NamedTuple):
    """One row per fetched record, including rejected, null and filtered records."""

    source_indexes: NDArray[np.intp]  # assigned by the caller
    next_offsets: NDArray[np.int64]  # where reading continues after the record
    kinds: NDArray[np.int8]
    times: NDArray[np.float64]
    details: NDArray[np.object_]  # for OTHER: a dead letter, a lost offset range or None


class DecodedBatch(NamedTuple):
    """Decoded records. `event_records` and `labels` follow the `metadata` rows of their kind."""

    metadata: RecordMetadata
    event_records: EventRecords | None
    labels: LabelBatch | None

    @property
    def row_count(self) -> int:
        return len(self.metadata.kinds)

    def take_rows(self, rows: NDArray[np.intp]) -> DecodedBatch:
        if len(rows) == self.row_count and (rows[1:] > rows[:-1]).all():
            return self
        metadata = take_rows(self.metadata, rows)

        def take_kind(kind: int, table: Any) -> Any:
            if table is None or not len(selected_rows := rows[metadata.kinds == kind]):
                return None
            return take_rows(table, (self.metadata.kinds == kind).cumsum()[selected_rows] - 1)

        event_records, labels = take_kind(EVENT, self.event_records), take_kind(LABEL, self.labels)
        return DecodedBatch(metadata, event_records, labels)

    @classmethod
    def from_batches(cls, batches: Sequence[DecodedBatch]) -> DecodedBatch:
        """Concatenate `batches` in order."""
        tables = ([table for table in kind if table] for kind in zip(*batches, strict=True))
        return cls._make(concatenate_rows(parts) if parts else None for parts in tables)


class BatchDecoder:
    def __init__(
        self,
        decoder: RecordDecoder,
        labels_topic: str | None,
        max_key_bytes: int,
        max_event_bytes: int,
        max_dead_letter_bytes: int,
    ) -> None:
        self.may_block = decoder.may_block
        self._decoder = decoder
        self._labels_topic = labels_topic
        self._max_key_bytes = max_key_bytes
        self._max_event_bytes = max_event_bytes
        self._max_dead_letter_bytes = max_dead_letter_bytes

    def decode(self, results: Sequence[FetchResult], source_indexes: Sequence[int]) -> DecodedBatch:
        """Decode `results`, all of one topic. `source_indexes` identifies the source of each."""
        # A placeholder represents offsets with no record: markers, aborted input or lost records.
        parts = [
            result.records or KafkaRecordBatch.from_records([KafkaRecord(result.start)])
            for result in results
        ]
        counts = [len(part) for part in parts]
        part_ends, row_count = list(itertools.accumulate(counts)), sum(counts)
        keys = concatenate_rows([part.keys for part in parts])
        values = concatenate_rows([part.values for part in parts])
        timestamps = np.concatenate([part.timestamps for part in parts]) / 1000
        timestamps[timestamps < 0] = np.nan
        partitions = np.array([result.source[1] for result in results], np.int32).repeat(counts)
        topic = results[0].source[0]
        kind = LABEL if topic == self._labels_topic else EVENT
        metadata = RecordMetadata(
            np.array(source_indexes, np.intp).repeat(counts),
            np.concatenate([_compute_next_offsets(result) for result in results]),
            np.full(row_count, kind, np.int8),
            timestamps.copy(),
            np.empty(row_count, object),
        )

        def reject_row(row: int, cause: str, detail: str) -> None:
            part_index = bisect.bisect_right(part_ends, row)
            record = parts[part_index][row - part_ends[part_index]]
            detail = detail.encode(errors="replace").decode()
            location = topic, int(partitions[row]), record.offset
            dead_letter = DeadLetter(
                *location, cause, detail, record.key, record.value or b"", record.headers
            )
            metadata.kinds[row] = OTHER
            metadata.details[row] = dead_letter.truncate_to(self._max_dead_letter_bytes)

        rows = np.arange(row_count)
        long_key_rows = (
            np.flatnonzero(keys.ends - keys.starts > self._max_key_bytes) if kind == EVENT else ()
        )
        is_null = find_nulls(values)
        if is_null.any() or len(long_key_rows):
            for row in long_key_rows:
                reject_row(int(row), "too_large", f"the key exceeds {self._max_key_bytes} bytes")
            metadata.kinds[is_null] = NULL
            for part_end, result in zip(part_ends, results, strict=True):
                if result.rejection:
                    reject_row(part_end - 1, "too_large", result.rejection)
                elif not result.records:
                    empty_range = OffsetRange(*result.source, result.start, result.stop)
                    metadata.kinds[part_end - 1] = OTHER
                    metadata.details[part_end - 1] = empty_range if result.is_lost else None
            rows = np.flatnonzero(metadata.kinds == kind)
            values = take_rows(values, rows)

        headers = _find_schema_headers(parts, rows) if self._decoder.reads_schema_header else {}
        batch = DecodedBatch(metadata, None, None)
        rejects: list[RejectedRecord] = []
        if len(rows) and kind == LABEL:
            labels, valid_indexes, rejects = self._decoder.decode_labels(values, headers)
            has_time = ~np.isnan(labels.times)
            metadata.times[rows[valid_indexes[has_time]]] = labels.times[has_time]
            batch = DecodedBatch(metadata, None, labels if labels.row_count else None)
        elif len(rows):
            ids = decode_frames(keys, rows) if self._decoder.reads_keys else []
            decoded = self._decoder.decode_events(values, ids, timestamps[rows], headers)
            events, valid_indexes, numeric_ids, rejects, filtered_indexes = decoded
            metadata.kinds[rows[filtered_indexes]] = FILTERED
            valid_rows = rows[valid_indexes]
            times = np.empty(events.row_count)
            resolve_times(events.times, events.arrival_times, times)
            metadata.times[valid_rows] = times
            keys = keys if len(valid_rows) == row_count else take_rows(keys, valid_rows)
            event_records = EventRecords(
                events, numeric_ids, keys, partitions[valid_rows], timestamps[valid_rows]
            )
            if len(large_rows := _find_large_rows(event_records, self._max_event_bytes)):
                detail = f"the decoded event exceeds {self._max_event_bytes} bytes, the log's limit"
                for row in valid_rows[large_rows]:
                    reject_row(row, "too_large", detail)
                event_records = take_rows(event_records, metadata.kinds[valid_rows] == EVENT)
            has_events = event_records.events.row_count
            batch = DecodedBatch(metadata, event_records if has_events else None, None)
        for reject in rejects:
            reject_row(rows[reject.index], reject.cause, reject.detail)
        metadata.times[metadata.kinds != kind] = np.nan
        return batch


def _find_schema_headers(parts: list[KafkaRecordBatch], rows: NDArray[np.intp]) -> dict[int, bytes]:
    """Return the schema header of each of `rows` of `parts` that has one, by index in `rows`."""
    if not any(part.headers for part in parts):
        return {}
    headers = [part.headers.get(offset, ()) for part in parts for offset in part.offsets]
    return {
        index: value
        for index, row in enumerate(rows.tolist())
        for name, value in headers[row]
        if name == SCHEMA_HEADER and value
    }


def _find_large_rows(event_records: EventRecords, max_bytes: int) -> NDArray[np.intp]:
    """Return the rows of `event_records` that take more than `max_bytes` in a block."""
    fixed_bytes, binary_columns = 0, []
    for column in (*event_records.events, event_records.keys):
        if isinstance(column, BinaryArray):
            binary_columns.append(column)
            fixed_bytes += 2 * column.starts[:1].nbytes
        elif isinstance(column, np.ndarray):
            fixed_bytes += column[:1].nbytes
    if fixed_bytes + sum(len(column.data) for column in binary_columns) <= max_bytes:
        return np.zeros(0, np.intp)
    sizes = sum((column.ends - column.starts).sum(axis=1) for column in binary_columns)
    return np.flatnonzero(fixed_bytes + sizes > max_bytes)


def _compute_next_offsets(result: FetchResult) -> NDArray[np.int64]:
    if len(result.records) == result.stop - result.start:
        return np.arange(result.start + 1, result.stop + 1)
    return np.array([*result.records.offsets[1:], result.stop])
