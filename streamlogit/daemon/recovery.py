"""Obtains a replica: loads it from a snapshot, or creates it for a new detector."""

import asyncio
import secrets
from pathlib import Path

from streamlogit.daemon import logs
from streamlogit.daemon.kafka.cluster import Cluster
from streamlogit.daemon.replication.commit import Commit
from streamlogit.daemon.replication.entries import Configure, Entry, Rollback
from streamlogit.daemon.replication.replica import Replica
from streamlogit.daemon.replication.shared_config import build_shared_config, is_same_threshold
from streamlogit.daemon.snapshots import ReplicaCapture, SnapshotIndex, SnapshotStore
from streamlogit.engine.engine import Engine
from streamlogit.engine.results import EngineSnapshot
from streamlogit.errors import InputError, StreamlogitError
from streamlogit.storage.model_file import load_model
from streamlogit.storage.snapshot import Checkpoint, Manifest
from streamlogit.storage.state_file import CorruptStateError


async def recover_replica(cluster: Cluster, snapshots: SnapshotStore) -> tuple[Replica, Manifest]:
    """Load the newest intact snapshot in `snapshots` whose position the log still contains."""
    index = await snapshots.read_index()
    while True:
        reason = "there is none"
        for manifest in reversed(index.manifests):
            log_offsets = await cluster.fetch_offset_range(cluster.log_partition)
            if not log_offsets.start <= manifest.checkpoint.position <= log_offsets.stop:
                reason = (
                    f'the topic "{cluster.topic_names.log}" has lost the records that follow it'
                )
                continue
            try:
                return await snapshots.load_replica(manifest), manifest
            except CorruptStateError as error:
                reason = str(error)
                logs.warning("a snapshot cannot be loaded", cause=reason)
        previous_index, index = index, await snapshots.read_index()
        if index == previous_index:
            raise StreamlogitError(f"no snapshot of this detector can be used: {reason}")


async def recover_last_commit(cluster: Cluster, snapshots: SnapshotStore) -> Commit | None:
    """Return the later of the group's commit and its copy in `snapshots`.

    The group's offsets can expire or be deleted, and they may lag behind a transaction that has
    just committed.
    """
    group_commit, record = await cluster.fetch_last_commit(), await snapshots.read_last_commit()
    if not (group_commit and record):
        return record.commit if record else group_commit
    is_later = group_commit.position > record.commit.position
    return (
        group_commit if is_later and group_commit.origin == record.commit.origin else record.commit
    )


async def create_detector(
    cluster: Cluster, snapshots: SnapshotStore, index: SnapshotIndex, model_path: Path | None
) -> tuple[Replica, Manifest]:
    """Store a new detector's first snapshot, starting from the model at `model_path` if given.

    `index` is the empty snapshot index. If several workers start together, one succeeds and the
    others load its snapshot.
    """
    config, directory = cluster.config, snapshots.directory
    if directory and directory.read_manifest():
        raise InputError(
            f"the state directory {directory.path} holds a model, but the topic"
            f' "{cluster.topic_names.snapshots}" is empty. To keep the model, use `export --local`'
            " and `run --model`. Then remove the directory"
        )
    if (await cluster.fetch_offset_range(cluster.log_partition)).stop:
        return await recover_replica(cluster, snapshots)
    settings, store = config.settings, snapshots.create_backing_store()
    if model_path:
        engine = await asyncio.to_thread(load_model, model_path, settings, store)
    else:
        engine = Engine(settings, store)
    if not is_same_threshold(engine.get_statistics().policy, settings.threshold):
        engine.set_threshold(settings.threshold)
    offsets = await cluster.fetch_initial_offsets()
    replica = Replica(
        Checkpoint(secrets.token_hex(8), 0, offsets, build_shared_config(config), 0, 0), engine
    )
    while not index.manifests:
        if manifest := await snapshots.save_capture(ReplicaCapture.from_replica(replica), index):
            return replica, manifest
        index = await snapshots.read_index()
    return await recover_replica(cluster, snapshots)


async def load_entry_dependency(
    entry: Entry | None, replica: Replica, snapshots: SnapshotStore
) -> Engine | EngineSnapshot | None:
    """Return the `dependency` argument of `Replica.apply_entry` for `entry`.

    Returns None on failure, which skips the entry, because no record may stop the daemon. If
    another worker succeeded, the digests differ and this one loads its snapshot.
    """
    try:
        match entry:
            case Configure(shared_config):
                create_store = snapshots.create_backing_store
                return await asyncio.to_thread(replica.rebuild_engine, shared_config, create_store)
            case Rollback(blob):
                return await snapshots.read_learned_state(blob)
    except (CorruptStateError, InputError) as error:
        logs.error("a command cannot be applied", command=type(entry).__name__, cause=error)
    return None
