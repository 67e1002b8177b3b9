"""Fetches records at explicit offsets, using aiokafka's requests and compiled record reader.

aiokafka's consumer spends a quarter of the per-record budget on creating `ConsumerRecord`s, can
advance its positions past undelivered records after an error, and delays a backlog behind the long
poll of an idle partition. Here the caller owns the positions, and passes them to each fetch.

An error affects only its partition, which is retried with a backoff. A throttled response is not
an error: the broker gets no request until its throttle time has passed.
"""

import asyncio
import contextlib
import math
import random
from collections import defaultdict
from collections.abc import AsyncIterator, Collection, Mapping
from typing import Any, NamedTuple

from aiokafka import AIOKafkaConsumer, TopicPartition, errors
from aiokafka.consumer.fetcher import READ_COMMITTED, READ_UNCOMMITTED
from aiokafka.protocol.fetch import FetchRequest

from streamlogit.config import Config
from streamlogit.daemon import logs
from streamlogit.daemon.kafka import aiokafka_compat
from streamlogit.daemon.kafka.clients import (
    OPERATION_TIMEOUT_SECONDS,
    REQUEST_TIMEOUT_SECONDS,
    RETRY_BACKOFF_SECONDS,
    is_permanent_error,
    open_consumer,
    retry_request,
)
from streamlogit.daemon.kafka.record_batches import ResponseParser
from streamlogit.daemon.replication.entries import TopicPartitionKey
from streamlogit.daemon.replication.fetched import FetchResult, KafkaRecord, get_empty_record_batch
from streamlogit.daemon.synchronization import get_loop_time
from streamlogit.errors import StreamlogitError

# The response size adapts to the link, so that a transfer takes about `TARGET_TRANSFER_SECONDS`.
# A broker returns the first batch complete even if it exceeds the size.
MIN_FETCH_BYTES, INITIAL_FETCH_BYTES, MAX_FETCH_BYTES = 32 << 10, 512 << 10, 4 << 20
TARGET_TRANSFER_SECONDS = 2.0
# The request timeout doubles up to this after each timeout, so that any batch eventually arrives.
MAX_REQUEST_TIMEOUT_SECONDS = 320
MAX_RETRY_BACKOFF_SECONDS = 1.0
# A shorter fault is normal while a leader moves.
FAULT_LOG_DELAY_SECONDS = 2.0
NO_LEADER = -1

type PartitionOffsets = Mapping[TopicPartitionKey, int]


class PartitionFault(NamedTuple):
    """The failure of the last fetch of a partition. Times are those of the event loop."""

    description: str
    start_time: float  # of the first consecutive failure
    retry_time: float
    is_logged: bool


class Fetcher:
    """Reads records. It has its own connections, because a long poll blocks one."""

    def __init__(
        self, consumer: AIOKafkaConsumer, max_partition_bytes: int, max_wait_seconds: float
    ) -> None:
        self.faults: dict[TopicPartitionKey, PartitionFault] = {}
        self._consumer = consumer
        self._client = aiokafka_compat.get_client(consumer)
        self._max_partition_bytes = max_partition_bytes
        self._max_wait_seconds = max_wait_seconds
        self._timeout_seconds = REQUEST_TIMEOUT_SECONDS
        self._isolation_level = READ_COMMITTED
        # All by broker id.
        self._requests: dict[int, asyncio.Task[list[FetchResult]]] = {}
        self._fetch_sizes: dict[int, int] = defaultdict(lambda: INITIAL_FETCH_BYTES)
        self._throttle_end_times: dict[int, float] = defaultdict(float)

    @property
    def unreachable_sources(self) -> Collection[TopicPartitionKey]:
        return self.faults.keys()

    def start_requests(self, offsets: PartitionOffsets, wait_seconds: float) -> None:
        """Request `offsets` from each leader that has no request in flight."""
        wait_seconds, now = min(wait_seconds, self._max_wait_seconds), get_loop_time()
        offsets_by_leader: dict[int, dict[TopicPartitionKey, int]] = {}
        for source, offset in offsets.items():
            if source not in self.faults or self.faults[source].retry_time <= now:
                leader = self._client.cluster.leader_for_partition(TopicPartition(*source))
                leader = NO_LEADER if leader is None else leader
                offsets_by_leader.setdefault(leader, {})[source] = offset
        for leader, leader_offsets in offsets_by_leader.items():
            if leader not in self._requests:
                request = self._fetch_from_leader(leader, leader_offsets, wait_seconds)
                self._requests[leader] = asyncio.create_task(request)

    async def fetch_records(
        self, offsets: PartitionOffsets, wait_seconds: float
    ) -> list[FetchResult]:
        """Return the records at `offsets` from the first broker to respond.

        A broker with no records delays its response by up to `wait_seconds`.
        """
        self.start_requests(offsets, wait_seconds)
        if not self._requests:
            await asyncio.sleep(RETRY_BACKOFF_SECONDS if self.faults else wait_seconds)
            return []
        await asyncio.wait(self._requests.values(), return_when=asyncio.FIRST_COMPLETED)
        completed_leaders = [leader for leader, task in self._requests.items() if task.done()]
        results = {
            result.source: result
            for leader in completed_leaders
            for result in self._requests.pop(leader).result()
            if offsets.get(result.source) == result.start
        }
        return list(results.values())

    async def fetch_stable_offset(self, source: TopicPartitionKey) -> int:
        """Return the offset of `source` below which every transaction has ended."""
        partition = TopicPartition(*source)
        return int(
            (await retry_request(lambda: self._consumer.end_offsets([partition])))[partition]
        )

    async def read_range(
        self, source: TopicPartitionKey, start: int, stop: int, *, is_transactional: bool = True
    ) -> AsyncIterator[KafkaRecord]:
        """Yield a record for each retained offset of `source` from `start` up to `stop`.

        `stop` must not exceed the partition's end offset. Without `is_transactional`, an open
        transaction does not block the read, and aborted records are included.
        """
        self.cancel_requests()
        self._isolation_level = READ_COMMITTED if is_transactional else READ_UNCOMMITTED
        progress_time = get_loop_time()
        while start < stop:
            for result in await self.fetch_records({source: start}, RETRY_BACKOFF_SECONDS):
                require_in_range(result)
                if result.stop > start:
                    for record in result.iterate_offsets():
                        if record.offset < stop:
                            yield record
                    start, progress_time = result.stop, get_loop_time()
            progress_time = max([progress_time, *self._throttle_end_times.values()])
            if get_loop_time() - progress_time > OPERATION_TIMEOUT_SECONDS:
                fault = self.faults.get(source)
                raise errors.KafkaError(fault.description) if fault else TimeoutError

    def cancel_requests(self) -> None:
        for request in self._requests.values():
            if not request.cancel():
                request.exception()
        self._requests.clear()
        self.faults = {}

    async def _fetch_from_leader(
        self, leader: int, offsets: PartitionOffsets, wait_seconds: float
    ) -> list[FetchResult]:
        """Fetch `offsets` from broker `leader`, and record the fault of each that fails."""
        if (throttle_seconds := self._throttle_end_times[leader] - get_loop_time()) > 0:
            await asyncio.sleep(throttle_seconds)
        results, failures = [], {}
        try:
            response = await self._send_request(leader, offsets, wait_seconds)
        except errors.KafkaError as error:
            failures = dict.fromkeys(offsets, error)
        else:
            parser = ResponseParser()
            for topic, partitions in response.topics:
                for partition, *fields in partitions:
                    source = topic, partition
                    try:
                        results.append(
                            await self._parse_partition(parser, source, offsets[source], fields)
                        )
                    except errors.KafkaError as error:
                        failures[source] = error
        # The metrics thread reads `faults`, so it is replaced and never modified.
        self.faults = {
            source: fault for source, fault in self.faults.items() if source not in offsets
        } | {
            source: self._create_fault(source, offsets[source], error)
            for source, error in failures.items()
        }
        if failures:
            for topic, _ in failures:
                self._client.add_topic(topic)
            self._client.force_metadata_update()
        return results

    def _create_fault(
        self, source: TopicPartitionKey, offset: int, error: Exception
    ) -> PartitionFault:
        """Return the fault for `error`, and log it once it has lasted. Raises a permanent one."""
        if is_permanent_error(error):
            raise error
        now, (topic, partition) = get_loop_time(), source
        previous = self.faults.get(source, PartitionFault("", now, now, is_logged=False))
        duration = now - previous.start_time
        is_logged = duration >= FAULT_LOG_DELAY_SECONDS
        if is_logged and not previous.is_logged:
            logs.error(
                "cannot read a partition",
                topic=topic,
                partition=partition,
                offset=offset,
                cause=error,
            )
        description = f"cannot read partition {partition} of {topic} at offset {offset}: {error}"
        backoff = min(max(duration / 2, RETRY_BACKOFF_SECONDS), MAX_RETRY_BACKOFF_SECONDS)
        return PartitionFault(description, previous.start_time, now + backoff, is_logged)

    async def _send_request(
        self, leader: int, offsets: PartitionOffsets, wait_seconds: float
    ) -> Any:
        """Return the response of `leader`, and adapt to its transfer time and throttle time."""
        if leader == NO_LEADER:
            raise errors.LeaderNotAvailableError
        topics: dict[str, list[tuple[int, int, int]]] = {}
        # The broker fills its response in request order, so shuffling prevents starvation.
        for (topic, partition), offset in random.sample(list(offsets.items()), len(offsets)):
            topics.setdefault(topic, []).append((partition, offset, self._max_partition_bytes))
        size, start_time = self._fetch_sizes[leader], get_loop_time()
        request = FetchRequest(
            int(wait_seconds * 1000), 1, size, self._isolation_level, [*topics.items()]
        )
        try:
            response = await self._client.send(leader, request)
        except errors.RequestTimedOutError:
            self._fetch_sizes[leader] = max(MIN_FETCH_BYTES, size // 8)
            self._set_timeout(min(2 * self._timeout_seconds, MAX_REQUEST_TIMEOUT_SECONDS))
            raise
        now = get_loop_time()
        if now - start_time < REQUEST_TIMEOUT_SECONDS:
            self._set_timeout(REQUEST_TIMEOUT_SECONDS)
        self._throttle_end_times[leader] = now + response.throttle_time_ms / 1000
        error_type = errors.for_code(getattr(response, "error_code", 0))
        if error_type is not errors.NoError:
            raise error_type()
        byte_count = sum(len(item[-1] or b"") for _, items in response.topics for item in items)
        if now - start_time > TARGET_TRANSFER_SECONDS + wait_seconds:
            self._fetch_sizes[leader] = max(MIN_FETCH_BYTES, size // 2)
        elif now - start_time < TARGET_TRANSFER_SECONDS / 2 and 2 * byte_count >= size:
            self._fetch_sizes[leader] = min(MAX_FETCH_BYTES, 2 * size)
        return response

    def _set_timeout(self, seconds: int) -> None:
        self._timeout_seconds = seconds
        aiokafka_compat.set_request_timeout(self._client, seconds)

    async def _parse_partition(
        self, parser: ResponseParser, source: TopicPartitionKey, start: int, fields: list[Any]
    ) -> FetchResult:
        """Return the result for the response `fields` of `source`, or raise their error."""
        error_code, _, end_offset, _, aborted_transactions, *_, data = fields
        error_type = errors.for_code(error_code)
        result = FetchResult(source, start, start, end_offset, get_empty_record_batch())
        if error_type is errors.NoError:
            return parser.parse_partition(result, data, aborted_transactions or [])
        if error_type is not errors.OffsetOutOfRangeError:
            raise error_type(source[0])
        partition = TopicPartition(*source)
        first_offset = (await self._consumer.beginning_offsets([partition]))[partition]
        if start < first_offset:
            # The response has no end offset, so the partition counts as behind.
            return result._replace(stop=first_offset, end_offset=first_offset + 1, is_lost=True)
        return result._replace(is_out_of_range=True)


def require_in_range(result: FetchResult) -> None:
    """Raise if `result`, from an internal topic, starts beyond the end of its partition."""
    if result.is_out_of_range:
        topic, partition = result.source
        raise StreamlogitError(
            f'partition {partition} of "{topic}" ends before offset {result.start}, which this'
            " detector has written: the topic was deleted or lost data. To continue, use `export"
            " --local` and start a detector of another name with `run --model`"
        )


@contextlib.asynccontextmanager
async def open_fetcher(
    config: Config,
    topics: list[str],
    max_partition_bytes: int = MAX_FETCH_BYTES,
    max_wait_seconds: float = math.inf,
) -> AsyncIterator[Fetcher]:
    async with open_consumer(config) as consumer:
        client = aiokafka_compat.get_client(consumer)
        await asyncio.wait_for(client.set_topics(topics), OPERATION_TIMEOUT_SECONDS)
        fetcher = Fetcher(consumer, max_partition_bytes, max_wait_seconds)
        try:
            yield fetcher
        finally:
            fetcher.cancel_requests()
