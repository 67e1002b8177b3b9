"""Appends to the log topic and reads it in order.

An acknowledgement gives a record's offset, so a worker does not fetch its own records. The sole
writer fetches only when an offset is missing or it is idle.
"""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator
from typing import Any

from aiokafka import AIOKafkaProducer

from streamlogit.config import Config
from streamlogit.daemon.kafka.clients import open_producer
from streamlogit.daemon.kafka.fetcher import Fetcher, open_fetcher, require_in_range
from streamlogit.daemon.kafka.topics import Topic
from streamlogit.daemon.synchronization import ConditionVariable

# The limit on a worker's own unapplied records. It applies backpressure when publishing is slow.
MAX_UNAPPLIED_BYTES = 8 << 20
MAX_BATCH_BYTES = 4 << 20
FETCH_WAIT_SECONDS = 1.0
IDLE_TIMEOUT_SECONDS = 0.1


class LogTruncatedError(Exception):
    """The requested position has been deleted from the log, and a snapshot covers it."""


class Log:
    def __init__(
        self,
        topic: Topic,
        position: int,
        producer: AIOKafkaProducer,
        fetcher: Fetcher,
        condition: ConditionVariable,
    ) -> None:
        self.topic = topic
        self.end_offset = 0  # the highest known
        self.unapplied_bytes = 0  # appended by this worker, and not yet applied by it
        self._source = topic.name, 0
        self._producer = producer
        self._fetcher = fetcher
        self._condition = condition
        self._position = position
        self._is_sole_writer = False
        self._records: dict[int, bytes] = {}
        self._acknowledged_sizes: dict[int, int] = {}  # of own unapplied records, by offset
        self._append_count = 0
        self._error: BaseException | None = None

    @property
    def is_reachable(self) -> bool:
        return not self._fetcher.unreachable_sources

    @property
    def has_capacity(self) -> bool:
        return self.unapplied_bytes < MAX_UNAPPLIED_BYTES

    def set_sole_writer(self, is_sole_writer: bool) -> None:
        """Set whether no other worker has source partitions, which makes most fetches needless."""
        self._is_sole_writer = is_sole_writer

    def advance_end_offset(self, end_offset: int) -> None:
        self.end_offset = max(self.end_offset, end_offset)
        self._condition.notify_all()

    async def append_record(self, record: bytes) -> asyncio.Future[Any]:
        """Queue `record` for sending, and return a future for its acknowledgement."""
        delivery: asyncio.Future[Any] = await self._producer.send(self.topic.name, record, None, 0)
        self.unapplied_bytes += len(record)
        self._append_count += 1
        delivery.add_done_callback(functools.partial(self._handle_acknowledgement, record))
        return delivery

    async def read_record(self, position: int) -> bytes:
        """Wait for the record at `position` and return it. Earlier records count as applied."""
        if position == self._position + 1:
            self._records.pop(self._position, None)
        else:
            self._records.clear()
        self._position = position
        for offset in [offset for offset in self._acknowledged_sizes if offset < position]:
            self.unapplied_bytes -= self._acknowledged_sizes.pop(offset)
        self._condition.notify_all()
        await self._condition.wait_until(lambda: position in self._records or self._error)
        if error := self._error:
            self._error = None
            raise error
        return self._records[position]

    async def run_fetch_loop(self) -> None:
        """Fetch the records that `read_record` waits for, until cancelled."""
        seen_append_count = 0
        while True:
            await self._condition.wait_until(self._is_awaiting_record)
            has_appended = seen_append_count != self._append_count
            if self._is_sole_writer and has_appended and self.end_offset <= self._position:
                seen_append_count = self._append_count
                await self._condition.wait_until(self._is_record_missing, IDLE_TIMEOUT_SECONDS)
                continue
            offsets = {self._source: self._position}
            for result in await self._fetcher.fetch_records(offsets, FETCH_WAIT_SECONDS):
                require_in_range(result)
                self.end_offset = max(self.end_offset, result.end_offset)
                for record in result.iterate_offsets():
                    if record.offset >= self._position:
                        self._records[record.offset] = record.value or b""
                if result.is_lost and result.start == self._position and self._is_awaiting_record():
                    self._error = LogTruncatedError()
            self._condition.notify_all()

    def _is_awaiting_record(self) -> bool:
        return self._position not in self._records and not self._error

    def _is_record_missing(self) -> bool:
        return self._is_awaiting_record() and self.end_offset > self._position

    def _handle_acknowledgement(self, record: bytes, delivery: asyncio.Future[Any]) -> None:
        if delivery.cancelled():
            return
        if delivery.exception():
            self._error = delivery.exception()
        elif (offset := delivery.result().offset) < self._position:
            self.unapplied_bytes -= len(record)
        else:
            self._records[offset], self._acknowledged_sizes[offset] = record, len(record)
            self.end_offset = max(self.end_offset, offset + 1)
        self._condition.notify_all()


@contextlib.asynccontextmanager
async def open_log(
    config: Config, topic: Topic, position: int, condition: ConditionVariable
) -> AsyncIterator[Log]:
    # The producer need not be idempotent: replicas reject a block that a retry has written twice.
    batch_bytes = min(MAX_BATCH_BYTES, topic.max_record_bytes)
    async with (
        open_producer(config, max_batch_size=batch_bytes) as producer,
        open_fetcher(config, [topic.name]) as fetcher,
    ):
        yield Log(topic, position, producer, fetcher, condition)
