"""The publisher's producer: sends decisions and dead letters, and runs transactions."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterable, Iterator
from typing import Any

import msgspec
from aiokafka import AIOKafkaProducer

from streamlogit.config import Config
from streamlogit.daemon.kafka import aiokafka_compat
from streamlogit.daemon.kafka.clients import open_producer
from streamlogit.daemon.kafka.group import GroupOffsets
from streamlogit.daemon.kafka.snapshot_topic import COMMIT_KEY
from streamlogit.daemon.kafka.topics import STATE_PARTITION, Topic
from streamlogit.daemon.replication.commit import Commit, CommitRecord
from streamlogit.daemon.replication.outbox import RecordChunk

MAX_BATCH_BYTES = 1 << 20
TRANSACTION_TIMEOUT_SECONDS = 20
RETRY_BACKOFF_MS = 10


class OutputProducer:
    def __init__(
        self,
        producer: AIOKafkaProducer,
        group_id: str,
        is_transactional: bool,
        snapshots_topic: Topic | None,
    ) -> None:
        self._snapshots_topic = snapshots_topic
        self.is_transactional = is_transactional
        self._producer = producer
        self._group_id = group_id

    async def begin_transaction(self) -> None:
        await self._producer.begin_transaction()

    async def send_offsets(self, offsets: GroupOffsets) -> None:
        """Add the consumer group's `offsets` to the open transaction."""
        await self._producer.send_offsets_to_transaction(offsets, self._group_id)

    async def send_commit_record(self, commit: Commit, offsets: GroupOffsets) -> None:
        """Copy `commit` and the group's `offsets` to the snapshots topic, if there is one."""
        if not self._snapshots_topic:
            return
        record = CommitRecord(commit, {})
        for (topic, partition), (offset, _) in offsets.items():
            record.offsets.setdefault(topic, {})[partition] = offset
        chunk = RecordChunk([COMMIT_KEY], [msgspec.json.encode(record)], [])
        await self.send_records(self._snapshots_topic, STATE_PARTITION, [chunk])

    async def commit_transaction(self) -> None:
        await self._producer.commit_transaction()

    async def send_records(
        self, topic: Topic, partition: int, chunks: Iterable[RecordChunk]
    ) -> None:
        """Send `chunks` to `partition` of `topic`, and wait for every acknowledgement.

        aiokafka would commit a transaction even if one of its batches had failed.
        """
        deliveries = []
        try:
            for batch in self._build_batches(topic, chunks):
                batch.close()
                delivery = await self._producer.send_batch(batch, topic.name, partition=partition)
                deliveries.append(delivery)
        finally:
            all_deliveries = asyncio.gather(*deliveries)
            all_deliveries.add_done_callback(lambda done: done.cancelled() or done.exception())
        await all_deliveries

    def _build_batches(self, topic: Topic, chunks: Iterable[RecordChunk]) -> Iterator[Any]:
        max_bytes = min(MAX_BATCH_BYTES, topic.max_record_bytes)
        batch = aiokafka_compat.create_batch_builder(max_bytes, self.is_transactional)
        for chunk in chunks:
            if topic.is_compacted:  # A compacted topic rejects a record with no key.
                chunk = chunk._replace(keys=[key or b"" for key in chunk.keys])
            while (count := aiokafka_compat.append_records(batch, *chunk)) < len(chunk.values):
                yield batch
                batch = aiokafka_compat.create_batch_builder(max_bytes, self.is_transactional)
                chunk = RecordChunk._make(column[count:] for column in chunk)
        yield batch


@contextlib.asynccontextmanager
async def open_output_producer(
    config: Config, topics: list[str], snapshots_topic: Topic | None
) -> AsyncIterator[OutputProducer]:
    """Start a producer for `topics`. With `exactly_once`, this fences the previous publisher."""
    is_transactional = config.kafka.delivery == "exactly_once"
    async with open_producer(
        config,
        transactional_id=f"{config.name}-publisher" if is_transactional else None,
        transaction_timeout_ms=TRANSACTION_TIMEOUT_SECONDS * 1000,
        retry_backoff_ms=RETRY_BACKOFF_MS,
    ) as producer:
        await producer.client.set_topics(
            [*topics, snapshots_topic.name] if snapshots_topic else topics
        )
        yield OutputProducer(producer, config.name, is_transactional, snapshots_topic)
