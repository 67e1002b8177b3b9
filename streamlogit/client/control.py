"""Inspects and controls a running detector through Kafka, without contacting a worker."""

import asyncio
import contextlib
import itertools
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import msgspec
from msgspec import field
from msgspec.structs import asdict

from streamlogit.config import Config
from streamlogit.config.model import ThresholdConfig
from streamlogit.daemon import logs, recovery
from streamlogit.daemon.connection import check_connection
from streamlogit.daemon.kafka.clients import (
    OPERATION_TIMEOUT_SECONDS,
    RETRIABLE_ERRORS,
    convert_kafka_error,
    open_producer,
)
from streamlogit.daemon.kafka.cluster import Cluster, open_cluster
from streamlogit.daemon.kafka.fetcher import open_fetcher
from streamlogit.daemon.kafka.log import LogTruncatedError
from streamlogit.daemon.kafka.snapshot_topic import open_snapshot_topic
from streamlogit.daemon.kafka.topics import TopicNames
from streamlogit.daemon.replication.commit import Commit, ModelSummary
from streamlogit.daemon.replication.entries import (
    EditList,
    Entry,
    Rollback,
    SetThreshold,
    decode_entry,
    encode_entry,
)
from streamlogit.daemon.replication.replica import Replica
from streamlogit.daemon.snapshots import SnapshotStore
from streamlogit.engine.engine import Engine
from streamlogit.engine.policy.key_list import KeyList
from streamlogit.errors import InputError, StreamlogitError
from streamlogit.storage.snapshot import Manifest
from streamlogit.storage.state_file import CorruptStateError

APPLY_TIMEOUT_SECONDS = 60.0
POLL_INTERVAL_SECONDS = 0.1
# Of one log entry. Each pauses the workers for a time that grows with its size and the list's.
MAX_LIST_EDIT_BYTES = 512 << 10
KEY_HEADER_BYTES = 3  # in msgpack, at most


class Status(msgspec.Struct):
    """The output of `status --json`."""

    name: str
    worker_count: int = field(name="workers")
    lag: dict[str, int]  # by topic: the records that are not yet decided
    commit_time: float | None = field(name="committed_at")
    log_position: int | None
    digest: str | None
    model: ModelSummary | None
    snapshot_time: float = field(name="snapshot_at")
    rollback_times: list[float]


class ControlClient:
    def __init__(self, cluster: Cluster, snapshots: SnapshotStore, manifest: Manifest) -> None:
        self._cluster = cluster
        self._snapshots = snapshots
        self._manifest = manifest  # the newest

    async def fetch_status(self) -> Status:
        cluster, manifest, commit = self._cluster, self._manifest, await self.fetch_last_commit()
        sources = await cluster.list_sources()
        offsets = {
            (topic, partition): offset for topic, partition, offset in manifest.checkpoint.offsets
        }
        if record := await self._snapshots.read_last_commit():
            offsets = {
                (topic, partition): offset
                for topic, partition_offsets in record.offsets.items()
                for partition, offset in partition_offsets.items()
            }
        elif commit:
            offsets |= await cluster.fetch_committed_offsets(sources)
        lag = dict.fromkeys(cluster.topic_names.sources, 0)
        for source, end_offset in (await cluster.fetch_end_offsets(sources)).items():
            lag[source[0]] += max(0, end_offset - offsets.get(source, 0))
        return Status(
            cluster.config.name,
            await cluster.count_members(),
            lag,
            commit.time if commit else None,
            commit.position if commit else None,
            f"{commit.digest:016x}" if commit else None,
            commit.summary if commit else None,
            manifest.time,
            [point.time for point in manifest.history],
        )

    async def fetch_last_commit(self) -> Commit | None:
        """Return the last commit, or None if there is none or it is an earlier detector's."""
        commit = await recovery.recover_last_commit(self._cluster, self._snapshots)
        return commit if commit and commit.origin == self._manifest.checkpoint.origin else None

    async def send_commands(self, *commands: Entry) -> ModelSummary | None:
        """Append `commands` to the log, and return the model's summary once they are applied.

        Returns None if no worker is running to apply them.
        """
        cluster, topic = self._cluster, self._cluster.topic_names.log
        async with open_producer(cluster.config) as producer:
            for record in map(encode_entry, commands):
                async with asyncio.timeout(OPERATION_TIMEOUT_SECONDS):
                    offset = (await producer.send_and_wait(topic, record, None, 0)).offset
        deadline = time.monotonic() + APPLY_TIMEOUT_SECONDS
        while not ((commit := await self.fetch_last_commit()) and commit.position > offset):
            if not await cluster.count_members():
                return None
            if time.monotonic() > deadline:
                raise StreamlogitError(
                    "the command is in the log and will take effect, but no worker has applied it"
                    f" in {APPLY_TIMEOUT_SECONDS:g} s"
                )
            await asyncio.sleep(POLL_INTERVAL_SECONDS)
        return commit.summary

    async def set_threshold(self, **changes: Any) -> ModelSummary | None:
        """Replace the fields `changes` of the active `ThresholdConfig`, and keep the others.

        A new `policy` discards the old `value`. Returns the summary, as `send_commands` does.
        """
        commit, settings = await self.fetch_last_commit(), self._manifest.checkpoint.setup.settings
        if not changes:
            if not commit:
                raise InputError("no worker has reported its threshold yet")
            return commit.summary
        active_threshold = commit.summary.policy if commit else settings.threshold
        if "policy" in changes:
            changes.setdefault("value", None)
        try:
            threshold = ThresholdConfig(**asdict(active_threshold) | changes)
        except ValueError as error:
            raise InputError(f"threshold: {error}") from None
        if threshold.policy == "cost" and not settings.events.amount:
            raise InputError("the cost policy needs events.amount, the field with the amount")
        return await self.send_commands(SetThreshold(threshold))

    async def edit_list(self, name: str, keys: list[str], is_removal: bool) -> ModelSummary | None:
        """Add `keys` to the list `name`, or with `is_removal` remove them.

        Returns the summary, as `send_commands` does.
        """
        cluster, saved_lists = self._cluster, self._manifest.checkpoint.setup.settings.lists
        if name not in saved_lists or name not in cluster.config.lists:
            # The list may be newer than the snapshot. This raises if it does not exist.
            (await self.load_latest_engine()).get_list(name)
        keys = [key.encode(errors="replace").decode() for key in keys]
        KeyList.from_keys(keys)  # An invalid key must not reach the log.
        (topic,) = await cluster.topic_admin.describe_topics(cluster.topic_names.log)
        max_bytes = min(MAX_LIST_EDIT_BYTES, topic.max_record_bytes)
        chunk_size = max_bytes // (max(len(key.encode()) for key in keys) + KEY_HEADER_BYTES)
        chunks = map(list, itertools.batched(keys, chunk_size, strict=False))
        field_name = "removed_keys" if is_removal else "added_keys"
        return await self.send_commands(*(EditList(name, **{field_name: keys}) for keys in chunks))

    async def roll_back_model(self, target_time: float) -> tuple[ModelSummary | None, float]:
        """Roll back to `target_time`, and return the summary and the time that was restored.

        That is exactly `target_time` while the log still contains it, and otherwise the time of
        the last rollback point before it.
        """
        command, restored_time = await self._build_rollback(target_time)
        return await self.send_commands(command), restored_time

    async def load_latest_engine(self) -> Engine:
        """Return the engine at the end of the log."""
        while True:
            with contextlib.suppress(LogTruncatedError):
                replica, _ = await recovery.recover_replica(self._cluster, self._snapshots)
                return await self._replay_log(replica, math.inf)

    async def _build_rollback(self, target_time: float) -> tuple[Rollback, float]:
        snapshots = self._snapshots
        for manifest in reversed((await snapshots.read_index()).manifests):
            if manifest.time > target_time:
                continue
            with contextlib.suppress(LogTruncatedError, CorruptStateError):
                engine = await self._replay_log(await snapshots.load_replica(manifest), target_time)
                return Rollback(await snapshots.write_learned_state(engine.capture())), target_time
        history = (await snapshots.read_index()).manifests[-1].history
        if not (points := [point for point in history if point.time <= target_time]):
            oldest = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(history[0].time + 1))
            raise InputError(f"the history reaches back only to {oldest}")
        return Rollback(points[-1].blob), points[-1].time

    async def _replay_log(self, replica: Replica, max_time: float) -> Engine:
        """Apply to `replica` the entries appended up to `max_time`, and return its engine."""
        cluster = self._cluster
        end_offset = (await cluster.fetch_offset_range(cluster.log_partition)).stop
        async with open_fetcher(cluster.config, [cluster.topic_names.log]) as fetcher:
            records = fetcher.read_range(cluster.log_partition, replica.position, end_offset)
            async for record in records:
                if record.offset != replica.position:
                    raise LogTruncatedError
                if record.timestamp / 1000 > max_time:
                    break
                entry = decode_entry(record.value or b"")
                dependency = await recovery.load_entry_dependency(entry, replica, self._snapshots)
                replica.apply_entry(entry, dependency)
        return replica.engine


@contextlib.asynccontextmanager
async def open_control_client(config: Config) -> AsyncIterator[ControlClient]:
    names = TopicNames.from_config(config)
    await check_connection(config.kafka)
    error = InputError(f'there is no detector "{config.name}" on this cluster: `run` creates one')
    async with open_cluster(config) as cluster:
        if names.snapshots not in await cluster.topic_admin.list_topics():
            raise error
        async with open_snapshot_topic(cluster) as snapshot_topic:
            snapshots = SnapshotStore(None, snapshot_topic)
            if not (manifest := (await snapshots.read_index()).newest):
                raise error
            yield ControlClient(cluster, snapshots, manifest)


def run_control_command[Result](
    config: Config, command: Callable[[ControlClient], Awaitable[Result]]
) -> Result:
    """Connect to the detector of `config`, run `command` and return its result."""

    async def connect_and_run() -> Result:
        async with open_control_client(config) as client:
            return await command(client)

    logs.disable_client_logs()
    try:
        return asyncio.run(connect_and_run())
    except RETRIABLE_ERRORS as error:
        raise convert_kafka_error(error) from None
