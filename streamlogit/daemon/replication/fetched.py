"""Fetch results. Records are stored in columns, which avoids several objects per record."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamlogit.daemon.replication.entries import Headers, TopicPartitionKey
from streamlogit.engine.batch import BinaryArray
from streamlogit.engine.columns import take_rows
from streamlogit.serde import framing

# A batch of this size fits in the CPU cache and blocks the event loop only briefly. With a power of
# two, all columns would map to the same cache sets.
MAX_BATCH_RECORDS = 4000

_get_timestamp = attrgetter("timestamp")


class KafkaRecord(NamedTuple):
    offset: int
    timestamp: int = -1
    key: bytes | None = None
    value: bytes | None = None
    headers: Headers = []  # noqa: RUF012


@dataclass(frozen=True, slots=True)
class KafkaRecordBatch:
    offsets: Sequence[int]
    timestamps: NDArray[np.int64]
    keys: BinaryArray  # framed, like the values
    values: BinaryArray
    headers: dict[int, Headers]  # by offset, for the records that have any

    @classmethod
    def from_records(cls, records: Iterable[KafkaRecord]) -> KafkaRecordBatch:
        """Build a batch from `records` of any class that has the fields of `KafkaRecord`."""
        offsets: range | list[int] = range(0)
        timestamps, keys, values, headers = bytearray(), [], [], dict[int, Headers]()
        for chunk in itertools.batched(records, framing.OBJECT_CHUNK_SIZE, strict=False):
            timestamps += np.fromiter(map(_get_timestamp, chunk), np.int64, len(chunk)).data
            keys.append(framing.encode_frames([record.key for record in chunk]))
            values.append(framing.encode_frames([record.value for record in chunk]))
            headers |= {record.offset: record.headers for record in chunk if record.headers}
            offset_range = range(offsets[0] if offsets else chunk[0].offset, chunk[-1].offset + 1)
            if len(offset_range) == len(offsets) + len(chunk):
                offsets = offset_range
            else:
                offsets = offsets if isinstance(offsets, list) else list(offsets)
                offsets += [record.offset for record in chunk]
        key_array, value_array = (
            framing.index_frames(chunks, len(offsets)) for chunks in (keys, values)
        )
        return cls(offsets, np.frombuffer(timestamps, np.int64), key_array, value_array, headers)

    def slice_rows(self, start: int, stop: int) -> KafkaRecordBatch:
        if not start and stop >= len(self):
            return self
        rows = slice(start, stop)
        keys, values = take_rows(self.keys, rows), take_rows(self.values, rows)
        return KafkaRecordBatch(
            self.offsets[rows], self.timestamps[rows], keys, values, self.headers
        )

    def __len__(self) -> int:
        return len(self.offsets)

    def __getitem__(self, index: int) -> KafkaRecord:
        (key,), (value,) = (
            framing.decode_frames(array, [index]) for array in (self.keys, self.values)
        )
        offset = self.offsets[index]
        return KafkaRecord(
            offset, int(self.timestamps[index]), key, value, self.headers.get(offset, [])
        )

    def __iter__(self) -> Iterator[KafkaRecord]:
        return map(self.__getitem__, range(len(self)))


@functools.cache
def get_empty_record_batch() -> KafkaRecordBatch:
    return KafkaRecordBatch.from_records([])


class FetchResult(NamedTuple):
    """The records of `source` from offset `start` up to `stop`."""

    source: TopicPartitionKey
    start: int
    stop: int
    end_offset: int  # of the partition, at the time of the fetch
    records: KafkaRecordBatch
    is_lost: bool = False  # retention has deleted these offsets
    is_out_of_range: bool = False  # the partition ends before `start`
    rejection: str | None = None  # why these offsets, one batch, are too large to read

    def iterate_offsets(self) -> Iterator[KafkaRecord]:
        """Yield the record at each retained offset, and an empty one where there is none."""
        records = {record.offset: record for record in self.records}
        for offset in range(self.start, self.start if self.is_lost else self.stop):
            yield records.get(offset) or KafkaRecord(offset)


def split_into_batches(
    results: Sequence[FetchResult], max_record_count: int | None = None
) -> Iterator[list[FetchResult]]:
    """Regroup `results` into batches of one topic and at most `max_record_count` records."""
    max_record_count = max_record_count or MAX_BATCH_RECORDS
    batch: list[FetchResult] = []
    capacity = max_record_count
    for result in sorted(results, key=lambda result: result.source):
        records, start, start_index = result.records, result.start, 0
        while start < result.stop:
            if batch and (capacity <= 0 or batch[0].source[0] != result.source[0]):
                yield batch
                batch, capacity = [], max_record_count
            stop_index = start_index + capacity
            stop = records.offsets[stop_index] if stop_index < len(records) else result.stop
            part = records.slice_rows(start_index, stop_index)
            batch.append(result._replace(start=start, stop=stop, records=part))
            capacity -= len(part)
            start, start_index = stop, stop_index
    if batch:
        yield batch
