"""Applies the log to the worker's replica.

The publisher applies it to its end, and a standby up to the published position. A standby that
serves synchronous requests also applies it to its end, so that no reply waits for a commit.
"""

import asyncio
import math
import time

from streamlogit.daemon import logs, recovery
from streamlogit.daemon.kafka.log import LogTruncatedError
from streamlogit.daemon.publisher import Publisher
from streamlogit.daemon.replication.entries import Block, Save, decode_entry, encode_entry
from streamlogit.daemon.session_context import SessionContext
from streamlogit.daemon.synchronization import get_loop_time, run_until_first_completed
from streamlogit.daemon.worker import WorkerState

COMMIT_POLL_INTERVAL_SECONDS = 0.05
SNAPSHOT_POLL_INTERVAL_SECONDS = 1.0
# A worker of another release diverges again immediately, and must not cause constant snapshots.
SNAPSHOT_REQUEST_INTERVAL_SECONDS = 300.0
MAX_CATCH_UP_LAG_SECONDS = 1.0
# A request takes many iterations of the event loop. With a slow entry in each, heartbeats and
# transactions would time out.
SLOW_ENTRY_SECONDS, SLOW_ENTRY_PAUSE_SECONDS = 0.05, 0.005


class LogApplier:
    def __init__(self, context: SessionContext, worker: WorkerState, publisher: Publisher) -> None:
        self._context = context
        self._worker = worker
        self._publisher = publisher
        self._snapshot_request_time = -math.inf

    async def follow_log(self) -> None:
        """Fetch and apply log entries, and track the publisher's commits, until cancelled."""
        await run_until_first_completed(
            self._context.log.run_fetch_loop(), self._poll_commits(), self._apply_with_recovery()
        )

    async def wait_until_caught_up(self) -> None:
        """Wait until `follow_log` is within `MAX_CATCH_UP_LAG_SECONDS` of the publisher."""
        while True:
            start_time = get_loop_time()
            cluster, snapshots = self._context.cluster, self._context.snapshots
            commit = await cluster.fetch_last_commit()
            self._worker.apply_commit(
                commit or await recovery.recover_last_commit(cluster, snapshots)
            )
            await self._wait_for_position(self._worker.published_position)
            if get_loop_time() - start_time < MAX_CATCH_UP_LAG_SECONDS:
                return

    async def _wait_for_position(self, position: int) -> None:
        await self._context.condition.wait_until(lambda: self._worker.replica.position >= position)

    async def _apply_with_recovery(self) -> None:
        """Apply entries, and load a snapshot if the log is truncated or the model diverges."""
        context, worker = self._context, self._worker
        while True:
            try:
                await run_until_first_completed(
                    self._apply_entries(), self._wait_for_snapshot_after_divergence()
                )
            except LogTruncatedError:
                logs.warning("this worker fell behind the log's start, and loads a snapshot")
            replica, manifest = await recovery.recover_replica(context.cluster, context.snapshots)
            worker.replace_replica(replica)
            worker.metrics.snapshot_time.set(manifest.time)
            logs.info("loaded a snapshot", position=replica.position)

    async def _apply_entries(self) -> None:
        context, worker, replica = self._context, self._worker, self._worker.replica
        while True:
            record = await context.log.read_record(replica.position)
            entry = decode_entry(record)
            dependency = await recovery.load_entry_dependency(entry, replica, context.snapshots)
            records = entry.event_records if isinstance(entry, Block) else None
            if records and (refit := replica.engine.get_blocking_refit(records.events)):
                await asyncio.wrap_future(refit)  # Otherwise the engine would block the loop.
            await context.condition.wait_until(self._can_apply_entry)
            start_time = time.thread_time()
            worker.apply_entry(entry, dependency, len(record), get_loop_time())
            is_slow = time.thread_time() - start_time > SLOW_ENTRY_SECONDS
            await asyncio.sleep(SLOW_ENTRY_PAUSE_SECONDS if is_slow else 0)

    def _can_apply_entry(self) -> bool:
        if not self._worker.is_caught_up:
            return True
        needs_output = self._publisher.is_active or self._context.config.server.is_enabled
        return needs_output and self._publisher.has_capacity

    async def _poll_commits(self) -> None:
        context, worker = self._context, self._worker
        while True:
            await context.condition.wait_until(
                lambda: (
                    context.log.end_offset > worker.published_position
                    and not self._publisher.is_active
                )
            )
            worker.apply_commit(await context.cluster.fetch_last_commit())
            worker.update_model_metrics()
            await asyncio.sleep(COMMIT_POLL_INTERVAL_SECONDS)

    async def _wait_for_snapshot_after_divergence(self) -> None:
        """Wait until this worker has diverged and the publisher has saved a later snapshot."""
        context, worker = self._context, self._worker
        while True:
            await context.condition.wait_until(lambda: worker.diverged_position is not None)
            if get_loop_time() - self._snapshot_request_time >= SNAPSHOT_REQUEST_INTERVAL_SECONDS:
                self._snapshot_request_time = get_loop_time()
                await context.log.append_record(encode_entry(Save()))
            await asyncio.sleep(SNAPSHOT_POLL_INTERVAL_SECONDS)
            newest = (await context.snapshots.read_index()).newest
            position = worker.diverged_position
            if newest and position is not None and newest.checkpoint.position >= position:
                return
