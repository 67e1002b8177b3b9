"""Saves and loads snapshots.

The copy in Kafka is authoritative, and the state directory is a cache of it. A worker therefore
needs no disk to recover, and a full or corrupt disk costs only time. With the embedded broker only
the directory is used, and the control commands use only Kafka.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable
from typing import NamedTuple

from streamlogit.daemon import logs
from streamlogit.daemon.kafka.snapshot_topic import SnapshotTopic
from streamlogit.daemon.kafka.topics import (
    FIRST_TIER_PARTITION,
    SEGMENT_PARTITION,
    STATE_PARTITION,
    Topic,
)
from streamlogit.daemon.replication.commit import CommitRecord
from streamlogit.daemon.replication.replica import Replica
from streamlogit.engine.labels.paged_buffer import BackingStore, PagedBuffer
from streamlogit.engine.pipeline.rollback import extract_learned_state
from streamlogit.engine.results import EngineSnapshot
from streamlogit.jit.structs import Arena
from streamlogit.storage import snapshot
from streamlogit.storage.scratch import ScratchFile
from streamlogit.storage.snapshot import Blob, Checkpoint, Manifest, RollbackPoint, Segment
from streamlogit.storage.state_directory import StateDirectory
from streamlogit.storage.state_file import CorruptStateError


class SnapshotIndex(NamedTuple):
    manifests: list[Manifest]  # oldest first
    next_offset: int

    @property
    def newest(self) -> Manifest | None:
        return self.manifests[-1] if self.manifests else None


class ReplicaCapture(NamedTuple):
    """An in-memory copy of a replica, which can be saved while the replica advances."""

    time: float
    checkpoint: Checkpoint
    state: EngineSnapshot
    row_buffer: PagedBuffer

    @classmethod
    def from_replica(cls, replica: Replica, arena: Arena | None = None) -> ReplicaCapture:
        engine, checkpoint = replica.engine, replica.create_checkpoint()
        return cls(time.time(), checkpoint, engine.capture(arena), engine.row_buffer)


class SnapshotStore:
    def __init__(self, directory: StateDirectory | None, topic: SnapshotTopic | None) -> None:
        self.directory = directory
        self.directory_error_count = 0
        self._topic = topic

    @property
    def kafka_topic(self) -> Topic | None:
        return self._topic.topic if self._topic else None

    def create_backing_store(self) -> BackingStore:
        """Return a scratch file for the waiting events of a new engine."""
        return ScratchFile(self.directory.ensure_exists() if self.directory else None)

    async def read_index(self) -> SnapshotIndex:
        if self._topic:
            return SnapshotIndex(*await self._topic.read_index())
        manifest = self.directory and self.directory.read_manifest()
        return SnapshotIndex([manifest] if manifest else [], 0)

    async def read_last_commit(self) -> CommitRecord | None:
        return await self._topic.read_last_commit() if self._topic else None

    async def save_capture(self, capture: ReplicaCapture, index: SnapshotIndex) -> Manifest | None:
        """Save `capture`. Returns None if another worker has saved one since `index` was read."""
        capture_time, checkpoint, state, row_buffer = capture
        previous = index.newest
        await self._update_directory(StateDirectory.delete_unused_blobs)
        segments, new_ranges = snapshot.plan_segments(previous, checkpoint, state.waiting)
        for byte_range in new_ranges:
            partition = SEGMENT_PARTITION if snapshot.is_complete(byte_range) else STATE_PARTITION
            blob = await self._write_blob(partition, snapshot.pack_segment, row_buffer, byte_range)
            segments.append(Segment(byte_range.start, byte_range.stop, blob))
        state_blob = await self._write_blob(STATE_PARTITION, snapshot.pack_state, state)
        history = previous.history if previous else []
        if self._topic:
            tier = snapshot.select_tier(history, capture_time)
            blob = await self.write_learned_state(state, FIRST_TIER_PARTITION + tier)
            history = snapshot.prune_history([*history, RollbackPoint(capture_time, tier, blob)])
        manifest = Manifest(
            snapshot.VERSION,
            index.next_offset,
            capture_time,
            checkpoint,
            state_blob,
            segments,
            history,
        )
        if self._topic and not await self._topic.append_manifest(manifest, previous):
            return None
        await self._update_directory(lambda directory: directory.set_manifest(manifest))
        return manifest

    async def load_replica(self, manifest: Manifest) -> Replica:
        loop = asyncio.get_running_loop()

        def read_blob(blob: Blob) -> bytes:
            return asyncio.run_coroutine_threadsafe(self._read_blob(blob), loop).result()

        store = self.create_backing_store()
        engine = await asyncio.to_thread(snapshot.restore_engine, manifest, read_blob, store)
        await self._update_directory(lambda directory: directory.set_manifest(manifest))
        return Replica(manifest.checkpoint, engine)

    async def write_learned_state(
        self, state: EngineSnapshot, partition: int = STATE_PARTITION
    ) -> Blob:
        """Write the part of `state` that a rollback needs to `partition`, without caching it."""
        assert self._topic
        data = await asyncio.to_thread(snapshot.pack_state, extract_learned_state(state))
        blob = await asyncio.to_thread(Blob.from_bytes, data)
        return await self._topic.write_blob(blob, data, partition)

    async def read_learned_state(self, blob: Blob) -> EngineSnapshot:
        return await asyncio.to_thread(snapshot.unpack_state, await self._read_blob(blob))

    async def _write_blob(
        self, partition: int, serialize: Callable[..., bytes], *arguments: object
    ) -> Blob:
        data = await asyncio.to_thread(serialize, *arguments)
        blob = await asyncio.to_thread(Blob.from_bytes, data)
        await self._update_directory(lambda directory: directory.write(blob, data))
        return await self._topic.write_blob(blob, data, partition) if self._topic else blob

    async def _read_blob(self, blob: Blob) -> bytes:
        if self.directory:
            with contextlib.suppress(*[CorruptStateError] if self._topic else []):
                return await asyncio.to_thread(self.directory.read, blob)
        assert self._topic
        data = await self._topic.read_blob(blob)
        await self._update_directory(lambda directory: directory.write(blob, data))
        return data

    async def _update_directory(self, update: Callable[[StateDirectory], None]) -> None:
        """Run `update` in a thread. An I/O error is only counted if Kafka has the snapshot."""
        if not self.directory:
            return
        try:
            await asyncio.to_thread(update, self.directory)
        except OSError as error:
            if not self._topic:
                raise
            self.directory_error_count += 1
            logs.warning("cannot write to the state directory; Kafka has the snapshot", error=error)
