"""Measures lag, and checks the readiness of a connected worker."""

import asyncio
import contextlib
import time

from streamlogit.daemon.ingester import Ingester
from streamlogit.daemon.kafka.clients import RETRIABLE_ERRORS
from streamlogit.daemon.kafka.fetcher import Fetcher
from streamlogit.daemon.kafka.group import ConsumerGroup
from streamlogit.daemon.publisher import Publisher
from streamlogit.daemon.replication.entries import TopicPartitionKey
from streamlogit.daemon.session_context import SessionContext
from streamlogit.daemon.worker import WorkerState

POLL_INTERVAL_SECONDS = 2.0
BROKER_TIMEOUT_SECONDS = 7.0
STALL_TIMEOUT_SECONDS = 10.0


class Monitor:
    """Polls end offsets. The metrics thread calls its other methods, so those must only read."""

    def __init__(
        self,
        context: SessionContext,
        worker: WorkerState,
        group: ConsumerGroup,
        fetcher: Fetcher,
        ingester: Ingester,
        publisher: Publisher,
    ) -> None:
        self._context = context
        self._worker = worker
        self._group = group
        self._fetcher = fetcher
        self._ingester = ingester
        self._publisher = publisher
        self._end_offsets: dict[TopicPartitionKey, int] = {}
        self._response_time = self._progress_time = time.monotonic()
        metrics, names, log = worker.metrics, context.cluster.topic_names, context.log
        metrics.lag.labels("events").set_function(lambda: self._compute_lag(names.events))
        metrics.lag.labels("labels").set_function(lambda: self._compute_lag(names.labels))
        metrics.log_lag.set_function(lambda: max(0, log.end_offset - worker.replica.position))
        metrics.partitions.set_function(lambda: len(self._assigned_sources))
        metrics.unreadable.set_function(lambda: len(fetcher.faults))
        metrics.diverged.set_function(lambda: worker.diverged_position is not None)
        metrics.registry_down.set_function(lambda: bool(ingester.registry_error))
        metrics.unsaved_seconds.set_function(self._compute_unsaved_seconds)

    async def poll_end_offsets(self) -> None:
        """Track end offsets until cancelled. Raises if the log stays unreachable."""
        cluster, worker = self._context.cluster, self._worker
        position = worker.published_position
        while True:
            end_offsets = await cluster.fetch_end_offsets([cluster.log_partition])
            log_end_offset = end_offsets[cluster.log_partition]
            self._response_time = time.monotonic()
            if worker.published_position >= log_end_offset or worker.published_position > position:
                self._progress_time, position = self._response_time, worker.published_position
            self._context.log.advance_end_offset(log_end_offset)
            with contextlib.suppress(*RETRIABLE_ERRORS):
                async with asyncio.timeout(POLL_INTERVAL_SECONDS):
                    self._end_offsets = await cluster.fetch_end_offsets(self._assigned_sources)
            await self._wait_for_rebalance(POLL_INTERVAL_SECONDS)

    def check_readiness(self) -> str | None:
        """Return the reason that this worker is not ready, or None if it is."""
        now, context, worker = time.monotonic(), self._context, self._worker
        if not context.log.is_reachable or now - self._response_time > BROKER_TIMEOUT_SECONDS:
            return "Kafka cannot be reached"
        if not self._group.assignment:
            return (
                "joining the consumer group" if worker.is_caught_up else "catching up with the log"
            )
        is_leader = (context.cluster.topic_names.events, 0) in self._assigned_sources
        if is_leader and not self._publisher.is_active:
            return "taking over publishing"
        if faults := self._fetcher.faults:
            return faults[min(faults)].description
        if now - self._progress_time > STALL_TIMEOUT_SECONDS:
            return "decisions are not being published"
        # A worker that diverges again after loading a snapshot runs another release. It can take
        # over, and a rolling upgrade waits for it to be ready.
        if worker.diverged_position is not None and worker.divergence_count == 1:
            return "this worker's model differs from the published one"
        return self._ingester.registry_error

    @property
    def _assigned_sources(self) -> frozenset[TopicPartitionKey]:
        assignment = self._group.assignment
        return assignment.sources if assignment else frozenset()

    async def _wait_for_rebalance(self, timeout_seconds: float) -> None:
        assignment = self._group.assignment
        await self._context.condition.wait_until(
            lambda: self._group.assignment is not assignment, timeout_seconds
        )

    def _compute_lag(self, topic: str | None) -> int:
        offsets = self._worker.replica.offsets
        return sum(
            max(0, end_offset - offsets.get(source, 0))
            for source, end_offset in self._end_offsets.items()
            if source[0] == topic
        )

    def _compute_unsaved_seconds(self) -> float:
        since = self._worker.unsaved_since
        return max(0, time.time() - since) if since and self._publisher.is_active else 0
