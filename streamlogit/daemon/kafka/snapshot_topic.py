"""Snapshots in Kafka: blobs split into chunks, and an index of manifests.

A stalled publisher may resume and write concurrently with its successor. A manifest therefore
contains its expected offset, the end of the index as its writer read it, and is invalid at any
other offset. Each valid manifest lists only blobs of the previous one and blobs written since, so
deleting what one valid manifest does not reference never deletes what a later one references.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator

import msgspec
from aiokafka import AIOKafkaProducer

from streamlogit.daemon.kafka.clients import OPERATION_TIMEOUT_SECONDS, open_producer
from streamlogit.daemon.kafka.cluster import Cluster
from streamlogit.daemon.kafka.fetcher import Fetcher, open_fetcher
from streamlogit.daemon.kafka.topics import INDEX_PARTITION, STATE_PARTITION, Topic
from streamlogit.daemon.replication.commit import CommitRecord
from streamlogit.storage.snapshot import Blob, Manifest
from streamlogit.storage.state_file import CorruptStateError

MAX_CHUNK_BYTES = 1 << 20
MANIFEST_KEY = b"manifest"
COMMIT_KEY = b"commit"


class SnapshotTopic:
    def __init__(
        self, cluster: Cluster, topic: Topic, producer: AIOKafkaProducer, fetcher: Fetcher
    ) -> None:
        self._cluster = cluster
        self.topic = topic
        self._producer = producer
        self._fetcher = fetcher
        self._fetcher_lock = asyncio.Lock()

    async def read_index(self) -> tuple[list[Manifest], int]:
        """Return the valid manifests, oldest first, and the offset for the next one."""
        source = self.topic.name, INDEX_PARTITION
        offsets = await self._cluster.fetch_offset_range(source)
        manifests = []
        async with self._fetcher_lock:
            async for record in self._fetcher.read_range(source, offsets.start, offsets.stop):
                if record.key == MANIFEST_KEY:
                    manifest = Manifest.decode(record.value or b"")
                    if manifest.slot == record.offset:
                        manifests.append(manifest)
        return manifests, offsets.stop

    async def read_last_commit(self) -> CommitRecord | None:
        """Return the publisher's last commit record, searching backwards past any blob chunks."""
        source = self.topic.name, STATE_PARTITION
        first_offset = (await self._cluster.fetch_start_offsets([source]))[source]
        async with self._fetcher_lock:
            stop, window_size = await self._fetcher.fetch_stable_offset(source), 2
            while stop > first_offset:
                start = max(first_offset, stop - window_size)
                records = self._fetcher.read_range(source, start, stop)
                if values := [record.value async for record in records if record.key == COMMIT_KEY]:
                    return msgspec.json.decode(values[-1] or b"", type=CommitRecord)
                stop, window_size = start, 2 * window_size
        return None

    async def read_blob(self, blob: Blob) -> bytes:
        chunks: list[bytes] = []
        source = self.topic.name, blob.partition
        async with self._fetcher_lock:
            records = self._fetcher.read_range(
                source, blob.start, blob.stop, is_transactional=False
            )
            async for record in records:
                if record.key == _build_chunk_key(blob, len(chunks)):
                    chunks.append(record.value or b"")
        data = await asyncio.to_thread(b"".join, chunks)
        if not await asyncio.to_thread(blob.has_checksum_of, data):
            raise CorruptStateError(
                f'a chunk of the blob {blob.name} is missing from the topic "{self.topic.name}"'
            )
        return data

    async def write_blob(self, blob: Blob, data: bytes, partition: int) -> Blob:
        """Write `data` to `partition` in chunks, and return `blob` with its location set."""
        size = min(MAX_CHUNK_BYTES, self.topic.max_record_bytes)
        offsets = [
            await self._send_record(
                partition, _build_chunk_key(blob, chunk_index), data[start : start + size]
            )
            for chunk_index, start in enumerate(range(0, len(data), size))
        ]
        start, stop = offsets[0], offsets[-1] + 1
        return msgspec.structs.replace(blob, partition=partition, start=start, stop=stop)

    async def append_manifest(self, manifest: Manifest, previous: Manifest | None) -> bool:
        """Append `manifest`, and delete the records that neither it nor `previous` needs.

        Returns False if another manifest was written at its expected offset.
        """
        name, cluster = self.topic.name, self._cluster
        partitions = [(name, partition) for partition in range(self.topic.partition_count)]
        start_offsets = await cluster.fetch_end_offsets(partitions)
        offset = await self._send_record(INDEX_PARTITION, MANIFEST_KEY, manifest.encode())
        if offset != manifest.slot:
            return False
        if previous:
            for blob in manifest.blobs + previous.blobs:
                source = name, blob.partition
                start_offsets[source] = min(start_offsets[source], blob.start)
            start_offsets[name, INDEX_PARTITION] = previous.slot
            start_offsets[cluster.log_partition] = previous.checkpoint.position
            await cluster.delete_records(start_offsets)
        return True

    async def _send_record(self, partition: int, key: bytes, value: bytes) -> int:
        async with asyncio.timeout(OPERATION_TIMEOUT_SECONDS):
            metadata = await self._producer.send_and_wait(self.topic.name, value, key, partition)
        return int(metadata.offset)


def _build_chunk_key(blob: Blob, chunk_index: int) -> bytes:
    return f"{blob.name}/{chunk_index}".encode()


@contextlib.asynccontextmanager
async def open_snapshot_topic(cluster: Cluster) -> AsyncIterator[SnapshotTopic]:
    config, name = cluster.config, cluster.topic_names.snapshots
    (topic,) = await cluster.topic_admin.describe_topics(name)
    async with open_producer(config) as producer, open_fetcher(config, [name]) as fetcher:
        yield SnapshotTopic(cluster, topic, producer, fetcher)
