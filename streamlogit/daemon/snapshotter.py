"""Schedules the publisher's snapshots."""

import asyncio
import time

from streamlogit.daemon import logs
from streamlogit.daemon.kafka.clients import (
    RETRIABLE_ERRORS,
    convert_kafka_error,
    is_permanent_error,
)
from streamlogit.daemon.publisher import Publisher
from streamlogit.daemon.session_context import SessionContext
from streamlogit.daemon.snapshots import ReplicaCapture
from streamlogit.daemon.worker import WorkerState
from streamlogit.storage.snapshot import Manifest

# The approximate limit on the log that a restart has to apply again.
MAX_UNSAVED_BYTES = 1 << 30
# The minimum pause after a snapshot, as a multiple of its duration.
PAUSE_MULTIPLIER = 3
RETRY_BACKOFF_SECONDS = 5.0


class Snapshotter:
    def __init__(self, context: SessionContext, worker: WorkerState, publisher: Publisher) -> None:
        self._context = context
        self._worker = worker
        self._publisher = publisher
        self._saved_position = 0
        self._saved_time = 0.0

    async def run_snapshot_loop(self) -> None:
        """Save a snapshot whenever one is due while this worker publishes, until cancelled."""
        condition, publisher = self._context.condition, self._publisher
        while True:
            await condition.wait_until(lambda: publisher.is_active and self._has_unsaved_entries)
            self._worker.mark_unsaved(time.time())
            if not await condition.wait_until(
                self._is_urgent, max(0, self._due_time - time.time())
            ):
                self._record_manifest((await self._context.snapshots.read_index()).newest)
            if publisher.is_active and (self._is_urgent() or time.time() >= self._due_time):
                start_time = time.monotonic()
                is_saved = await self.save_snapshot()
                pause_seconds = PAUSE_MULTIPLIER * (time.monotonic() - start_time)
                await asyncio.sleep(pause_seconds if is_saved else RETRY_BACKOFF_SECONDS)

    async def save_snapshot(self) -> bool:
        """Save a snapshot, and return whether that succeeded.

        A failure is counted and loses nothing, because the log is truncated only after a success.
        """
        snapshots, metrics = self._context.snapshots, self._worker.metrics
        directory_error_count = snapshots.directory_error_count
        try:
            await self._capture_and_save()
        except (*RETRIABLE_ERRORS, OSError) as error:
            if is_permanent_error(error):
                raise
            metrics.snapshot_failures.inc()
            logs.error(
                "a snapshot failed",
                cause=convert_kafka_error(error) if isinstance(error, RETRIABLE_ERRORS) else error,
            )
            return False
        metrics.snapshot_failures.inc(snapshots.directory_error_count > directory_error_count)
        return True

    @property
    def _has_unsaved_entries(self) -> bool:
        return self._worker.replica.position > self._saved_position

    @property
    def _due_time(self) -> float:
        return self._saved_time + self._context.config.state.snapshot_seconds

    def _is_urgent(self) -> bool:
        return self._worker.is_snapshot_requested or self._worker.unsaved_bytes >= MAX_UNSAVED_BYTES

    async def _capture_and_save(self) -> None:
        context, worker = self._context, self._worker
        index = await context.snapshots.read_index()
        self._record_manifest(index.newest)
        if not self._has_unsaved_entries:
            return
        arena = await asyncio.to_thread(worker.replica.engine.prepare_capture())
        if worker.diverged_position is not None:
            return
        start_time = time.perf_counter()
        capture = ReplicaCapture.from_replica(worker.replica, arena)
        worker.metrics.snapshot_stall.set(time.perf_counter() - start_time)
        worker.mark_captured()
        capture.row_buffer.pin(capture.state.waiting.start)
        try:
            position = capture.checkpoint.position
            await context.condition.wait_until(lambda: worker.published_position >= position)
            manifest = await context.snapshots.save_capture(capture, index)
        finally:
            capture.row_buffer.pin(None)
        self._record_manifest(manifest)
        if manifest:
            seconds = round(time.perf_counter() - start_time, 2)
            logs.info("saved a snapshot", position=self._saved_position, seconds=seconds)

    def _record_manifest(self, manifest: Manifest | None) -> None:
        """Record `manifest` if its position is newer. Its time is from another worker's clock."""
        if not manifest:
            return
        if manifest.checkpoint.position > self._saved_position or not self._saved_time:
            self._saved_position = manifest.checkpoint.position
            self._saved_time = min(manifest.time, time.time())
            self._worker.metrics.snapshot_time.set(manifest.time)
            self._worker.mark_saved(self._saved_position, self._saved_time)
