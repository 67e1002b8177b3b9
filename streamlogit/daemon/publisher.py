"""Publishes the outbox and commits the log position. One worker publishes at a time.

Exactly-once delivery depends on this order:

1. Start the producer. The shared transactional id fences the previous publisher, and completes or
   aborts its last transaction.
2. Only then read the committed position, and publish from there.
3. In each transaction, wait for every record's acknowledgement before committing.
"""

import asyncio
import time
from collections.abc import Callable, Sequence

import numpy as np
from aiokafka import TopicPartition
from aiokafka.structs import OffsetAndMetadata

from streamlogit.daemon import logs, recovery
from streamlogit.daemon.kafka.clients import OPERATION_TIMEOUT_SECONDS
from streamlogit.daemon.kafka.group import ConsumerGroup, GroupOffsets
from streamlogit.daemon.kafka.output import OutputProducer
from streamlogit.daemon.replication.commit import Commit
from streamlogit.daemon.replication.entries import DeadLetter, Headers, TopicPartitionKey
from streamlogit.daemon.replication.outbox import OutputBatch, RecordChunk, group_by_partition
from streamlogit.daemon.session_context import SessionContext
from streamlogit.daemon.synchronization import run_until_first_completed
from streamlogit.daemon.worker import WorkerState

# No further log entry is applied while the outbox holds this much.
MAX_UNPUBLISHED_BYTES = 32 << 20
# A transaction spans at most this many commit point intervals. A new producer starts with one and
# doubles, so that an output too slow for a large transaction still makes progress.
MAX_TRANSACTION_INTERVAL_COUNT = 64
COMMIT_INTERVAL_SECONDS = 0.1  # with at_least_once
# The broker needs this long to write its markers. It rejects a transaction that begins earlier,
# and aiokafka then waits 20 ms.
TRANSACTION_INTERVAL_SECONDS = 0.01
# The decisions of synchronous requests are already answered, so they wait this long to share a
# transaction. That leaves the worker and the broker more time for the requests.
REQUEST_LINGER_SECONDS = 0.1
# aiokafka's sequence numbers overflow incorrectly at 2**31, so a producer is replaced earlier.
MAX_RECORDS_PER_PRODUCER = 1 << 30


class Publisher:
    def __init__(self, context: SessionContext, worker: WorkerState, group: ConsumerGroup) -> None:
        self.is_active = False
        self._is_draining = False
        self._context = context
        self._worker = worker
        self._group = group
        self._sent_position = 0
        self._interval_count = 1
        self._record_count = 0
        self._committed_offsets: GroupOffsets = {}
        self._sources: set[TopicPartitionKey] = set()  # the partitions that exist

    @property
    def has_capacity(self) -> bool:
        """Whether the outbox can buffer the output of another entry."""
        is_full = self._worker.outbox.byte_count >= MAX_UNPUBLISHED_BYTES
        return not (self._is_draining or is_full)

    def start_draining(self) -> None:
        """Stop accepting output, so that the outbox empties."""
        self._is_draining = True

    async def publish_output(self, is_leader: Callable[[], bool]) -> None:
        """Publish until `is_leader` is false, and return with all sent output committed."""
        context, worker = self._context, self._worker
        while is_leader():
            async with context.open_output_producer() as producer:
                worker.apply_commit(
                    await recovery.recover_last_commit(context.cluster, context.snapshots)
                )
                self._sources = set(await context.cluster.list_sources())
                await context.condition.wait_until(lambda: worker.is_caught_up)
                worker.become_leader()
                # Starting one lower forces an immediate commit, for `status` and lag monitors.
                self._sent_position = worker.published_position - 1
                self._record_count, self._interval_count, self._committed_offsets = 0, 1, {}
                self._set_active(True)
                logs.info("publishing", position=worker.published_position)
                try:
                    if producer.is_transactional:
                        await self._publish_exactly_once(producer, is_leader)
                    else:
                        await self._publish_at_least_once(producer, is_leader)
                finally:
                    self._set_active(False)

    async def _publish_exactly_once(
        self, producer: OutputProducer, is_leader: Callable[[], bool]
    ) -> None:
        while self._record_count < MAX_RECORDS_PER_PRODUCER:
            if not await self._wait_for_output(is_leader):
                return
            batches, commit, offsets = self._take_output()
            async with asyncio.timeout(OPERATION_TIMEOUT_SECONDS):
                await producer.begin_transaction()
                await asyncio.gather(
                    self._send_batches(producer, batches),
                    producer.send_offsets(self._filter_changed_offsets(offsets)),
                    producer.send_commit_record(commit, offsets),
                )
                await producer.commit_transaction()
            self._observe_latencies(batches)
            self._record_commit(commit, offsets)
            await asyncio.sleep(TRANSACTION_INTERVAL_SECONDS)

    async def _publish_at_least_once(
        self, producer: OutputProducer, is_leader: Callable[[], bool]
    ) -> None:
        """Send output and commit it in concurrent tasks, so that no decision waits for a commit."""
        condition = self._context.condition
        uncommitted: list[tuple[Commit, GroupOffsets]] = []  # the latest acknowledged, if any
        is_finished = False

        async def send_output() -> None:
            nonlocal is_finished
            while await self._wait_for_output(is_leader):
                batches, commit, offsets = self._take_output()
                async with asyncio.timeout(OPERATION_TIMEOUT_SECONDS):
                    await self._send_batches(producer, batches)
                self._observe_latencies(batches)
                uncommitted[:] = [(commit, offsets)]
                condition.notify_all()
            is_finished = True
            condition.notify_all()
            await asyncio.Future()

        async def commit_output() -> None:
            while await condition.wait_until(lambda: uncommitted or is_finished) and uncommitted:
                commit, offsets = uncommitted.pop()
                async with asyncio.timeout(OPERATION_TIMEOUT_SECONDS):
                    await self._group.commit_offsets(self._filter_changed_offsets(offsets))
                    await producer.send_commit_record(commit, offsets)
                self._record_commit(commit, offsets)
                await condition.wait_until(lambda: is_finished, COMMIT_INTERVAL_SECONDS)

        await run_until_first_completed(send_output(), commit_output())

    async def _wait_for_output(self, is_leader: Callable[[], bool]) -> bool:
        """Wait for an applied entry that is unsent. Returns False once `is_leader` is false."""
        worker, wait_until = self._worker, self._context.condition.wait_until
        await wait_until(lambda: worker.replica.position > self._sent_position or not is_leader())
        await wait_until(
            lambda: worker.urgent_position > self._sent_position or not is_leader(),
            REQUEST_LINGER_SECONDS,
        )
        return is_leader()

    def _take_output(self) -> tuple[list[OutputBatch], Commit, GroupOffsets]:
        """Mark the output up to the next commit point as sent, and return it with its commit."""
        worker, cluster = self._worker, self._context.cluster
        commit, source_offsets = worker.select_commit_point(
            self._sent_position, self._interval_count
        )
        batches = worker.outbox.get_batches(self._sent_position, commit.position)
        self._interval_count = min(2 * self._interval_count, MAX_TRANSACTION_INTERVAL_COUNT)
        offsets = {
            TopicPartition(*source): OffsetAndMetadata(offset, "")
            for source, offset in source_offsets.items()
            if source in self._sources
        }
        offsets[cluster.log_partition] = OffsetAndMetadata(commit.position, commit.encode())
        self._sent_position = commit.position
        return batches, commit, offsets

    def _filter_changed_offsets(self, offsets: GroupOffsets) -> GroupOffsets:
        committed = self._committed_offsets
        return {
            source: value for source, value in offsets.items() if committed.get(source) != value
        }

    async def _send_batches(self, producer: OutputProducer, batches: Sequence[OutputBatch]) -> None:
        flags_topic, topic = self._context.flags_topic, self._context.dead_letters_topic
        decisions = group_by_partition(batches, flags_topic.partition_count)
        sends = [
            producer.send_records(flags_topic, partition, chunks)
            for partition, chunks in decisions.items()
        ]
        dead_letters: dict[int, list[DeadLetter]] = {}
        for batch in batches:
            self._record_count += len(batch.partitions) + len(batch.dead_letters)
            for dead_letter in batch.dead_letters:
                group = dead_letters.setdefault(dead_letter.partition % topic.partition_count, [])
                group.append(dead_letter.truncate_to(topic.max_record_bytes))
        for partition, group in dead_letters.items():
            chunk = RecordChunk(
                [dead_letter.key for dead_letter in group],
                [dead_letter.value for dead_letter in group],
                [*map(_build_headers, group)],
            )
            sends.append(producer.send_records(topic, partition, [chunk]))
        await asyncio.gather(*sends)

    def _observe_latencies(self, batches: Sequence[OutputBatch]) -> None:
        if batches:
            seconds = time.time() - np.concatenate([batch.timestamps for batch in batches])
            self._worker.metrics.observe_latencies(seconds[~np.isnan(seconds)].clip(min=0))

    def _record_commit(self, commit: Commit, offsets: GroupOffsets) -> None:
        self._committed_offsets = offsets
        self._worker.apply_commit(commit)

    def _set_active(self, is_active: bool) -> None:
        self.is_active = is_active
        self._worker.metrics.publisher.set(is_active)
        self._context.condition.notify_all()


def _build_headers(dead_letter: DeadLetter) -> Headers:
    """Return the original headers of `dead_letter`, followed by its origin and cause."""
    names = "topic", "partition", "offset", "cause", "detail"
    values = {name: getattr(dead_letter, name) for name in names}
    if dead_letter.is_truncated:
        values["truncated"] = "true"
    added = [(f"streamlogit.{name}", str(value).encode()) for name, value in values.items()]
    return [*dead_letter.headers, *added]
