"""Every use of a private aiokafka name. Check this module when raising aiokafka's version."""

import asyncio
import itertools
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from aiokafka import AIOKafkaClient, AIOKafkaConsumer, AIOKafkaProducer, TopicPartition
from aiokafka.producer.message_accumulator import BatchBuilder
from aiokafka.record.default_records import _DefaultRecordBatchPy
from aiokafka.record.memory_records import MemoryRecords
from aiokafka.structs import OffsetAndMetadata

from streamlogit.daemon.replication.entries import Headers

FORMAT_VERSION_OFFSET = 16  # in a record batch


def get_client(consumer: AIOKafkaConsumer) -> AIOKafkaClient:
    """Return the client that holds the connections and cluster metadata of `consumer`."""
    return consumer._client


async def commit_any_offsets(
    consumer: AIOKafkaConsumer, offsets: Mapping[TopicPartition, OffsetAndMetadata]
) -> None:
    """Commit `offsets` as the group member `consumer`, including unassigned partitions."""
    await consumer._coordinator.commit_offsets(None, offsets)


async def cancel_sender_task(producer: AIOKafkaProducer) -> None:
    """Stop the background task of `producer`, which would otherwise retry forever."""
    task = producer._sender.sender_task
    # The task handles the first cancellation by awaiting its requests.
    while task and task.cancel():
        await asyncio.sleep(0)


def create_batch_builder(max_bytes: int, is_transactional: bool) -> BatchBuilder:
    return BatchBuilder(max_bytes, 0, is_transactional=is_transactional)


def append_records(
    builder: BatchBuilder,
    keys: Sequence[bytes | None],
    values: Sequence[bytes | None],
    headers: Sequence[Headers],
) -> int:
    """Append records to `builder` until it is full, and return how many were appended.

    `headers` is empty or has one item per value. An empty builder accepts one record of any size.
    No Python code runs per record.
    """
    first_offset: int = builder._relative_offset
    all_headers: Iterable[Headers] = headers or itertools.repeat([])
    offsets, timestamps = itertools.count(first_offset), itertools.repeat(int(time.time() * 1000))
    append = builder._builder.append
    results = map(append, offsets, timestamps, keys, values, all_headers, strict=False)
    appended_count = len(values) if all(results) else next(offsets) - 1 - first_offset
    builder._relative_offset += appended_count
    return appended_count


def set_request_timeout(client: AIOKafkaClient, seconds: float) -> None:
    """Set the request timeout of the connections that `client` opens from now on."""
    client._request_timeout_ms = seconds * 1000


def open_batch(data: bytes) -> Any:
    """Return the compiled reader for `data`, one record batch of any format version."""
    return MemoryRecords(data).next_batch()


def open_batch_leniently(data: bytes) -> Any:
    """Return a reader for the batch `data` that accepts header names that are not UTF-8."""
    return _LenientBatch(data) if data[FORMAT_VERSION_OFFSET] == 2 else open_batch(data)


class _LenientBytes(bytes):
    def __getitem__(self, index: Any) -> Any:
        item = super().__getitem__(index)
        return _LenientBytes(item) if isinstance(index, slice) else item

    def decode(self, encoding: str = "utf-8", errors: str = "replace") -> str:
        return super().decode(encoding, errors)


class _LenientBatch(_DefaultRecordBatchPy):  # type: ignore[misc]
    """Replaces invalid UTF-8 in header names, on which both of aiokafka's readers raise."""

    _buffer: bytes

    def __iter__(self) -> _LenientBatch:
        super().__iter__()
        self._buffer = _LenientBytes(self._buffer)
        return self
