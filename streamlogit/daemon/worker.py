"""The state of a worker that outlives its Kafka connections. It performs no I/O.

Tasks read the attributes of `WorkerState`, and change them only through its methods:

- The applier calls `apply_entry`, `replace_replica` and, on a standby, `apply_commit`.
- The publisher calls `become_leader`, `select_commit_point` and `apply_commit`.
- The ingester calls `create_block_builder`.
- The snapshotter calls `mark_unsaved`, `mark_captured` and `mark_saved`.
"""

import itertools
import secrets
from collections import deque
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from streamlogit.daemon import logs
from streamlogit.daemon.metrics import Metrics
from streamlogit.daemon.replication.block_builder import BlockBuilder
from streamlogit.daemon.replication.commit import Commit
from streamlogit.daemon.replication.entries import (
    Block,
    Entry,
    OffsetRange,
    Rollback,
    Save,
    TopicPartitionKey,
)
from streamlogit.daemon.replication.outbox import Outbox
from streamlogit.daemon.replication.replica import BlockResult, Replica
from streamlogit.daemon.replication.watermarks import PeerWatermarks
from streamlogit.daemon.synchronization import ConditionVariable
from streamlogit.engine.engine import Engine
from streamlogit.engine.results import EngineSnapshot
from streamlogit.serde.decisions import DecisionEncoder

# A gauge is a float, which represents integers below this exactly.
DIGEST_MODULUS = 1 << 52
COMMIT_POINT_INTERVAL_BYTES = 1 << 20  # of log records


class CommitPoint(NamedTuple):
    """A log position at which the publisher can commit, with the source offsets there."""

    commit: Commit
    offsets: dict[TopicPartitionKey, int]


class _PendingCounters(NamedTuple):
    """The counter increments for one of this worker's blocks, applied once it is published."""

    position: int
    event_count: int
    flag_count: int
    dead_letter_causes: list[str]
    null_count: int
    filtered_count: int


class WorkerState:
    def __init__(
        self,
        replica: Replica,
        encoder: DecisionEncoder,
        metrics: Metrics,
        condition: ConditionVariable,
    ) -> None:
        self.author_id = secrets.randbits(63)
        self.metrics = metrics
        self.outbox = Outbox(encoder)
        self.published_position = 0
        self.is_block_builder_stale = False  # reading must restart from the replica's offsets
        self.diverged_position: int | None = None
        self.divergence_count = 0
        self.unsaved_bytes = 0
        self.unsaved_since: float | None = None
        self.is_snapshot_requested = False
        self.last_request_result: BlockResult | None = None  # of this worker's own requests
        self._condition = condition
        self._peers = PeerWatermarks()
        self._published_digests: dict[int, int] = {}  # at positions that are not yet applied
        self._unpublished_digests: dict[int, int] = {}  # this replica's, in log order
        self._unreported_losses: deque[tuple[int, list[OffsetRange]]] = deque()  # with positions
        self._pending_counters: deque[_PendingCounters] = deque()
        self._counted_position = 0
        self._commit_points: deque[CommitPoint] = deque()
        self._bytes_since_commit_point = 0
        self.replace_replica(replica)

    @property
    def is_caught_up(self) -> bool:
        """Whether every published entry has been applied."""
        return self.replica.position >= self.published_position

    @property
    def is_fully_published(self) -> bool:
        """Whether every applied entry has been published."""
        return self.published_position >= self.replica.position

    def replace_replica(self, replica: Replica) -> None:
        """Continue from `replica`, loaded from a snapshot. Its position is already published."""
        self.replica = replica
        # The position after the last entry that is not a block of synchronous requests.
        self.urgent_position = replica.position
        self.is_block_builder_stale, self.diverged_position = True, None
        self.outbox.clear()
        self._commit_points.clear()
        self._unpublished_digests.clear()
        self._unreported_losses.clear()
        self._published_digests = {
            position: digest
            for position, digest in self._published_digests.items()
            if position > replica.position
        }
        self._advance_published_position(replica.position)
        self.update_model_metrics()

    def create_block_builder(
        self,
        sources: Collection[TopicPartitionKey],
        peer_sources: Collection[TopicPartitionKey],
        max_record_bytes: int,
        now: float,
    ) -> BlockBuilder:
        """Return a builder that reads `sources` from the replica's current offsets."""
        self.is_block_builder_stale = False
        return BlockBuilder(
            self.replica, self.author_id, self._peers, sources, peer_sources, max_record_bytes, now
        )

    def apply_entry(
        self,
        entry: Entry | None,
        dependency: Engine | EngineSnapshot | None,
        record_bytes: int,
        now: float,
    ) -> None:
        """Apply the next `entry` to the replica, and buffer its output unless it is published.

        `dependency` is as in `Replica.apply_entry`. `record_bytes` is the entry's encoded size.
        """
        replica, is_unpublished = self.replica, self.is_caught_up
        is_own = isinstance(entry, Block) and entry.author_id == self.author_id
        is_request = isinstance(entry, Block) and entry.sequence_number > 0
        is_own_request = is_own and is_request
        with self.metrics.time_stage("decide"):
            result = replica.apply_entry(
                entry, dependency, explain=is_unpublished or is_own_request
            )
        if is_unpublished:
            self._unpublished_digests[replica.position] = replica.engine.get_digest()
        if result and is_unpublished:
            self._buffer_output(result, record_bytes)
        self.unsaved_bytes += record_bytes
        if not is_request:
            self.urgent_position = replica.position
        if result:
            self._record_accepted_block(result, now)
        elif isinstance(entry, Block):
            self.is_block_builder_stale |= is_own and not is_own_request
        elif entry is None:
            logs.warning("skipped a foreign record in the log", offset=replica.position - 1)
        elif is_unpublished:
            logs.info("applied a command", command=type(entry).__name__)
            self.is_snapshot_requested |= isinstance(entry, Save | Rollback)
        if (digest := self._published_digests.pop(replica.position, None)) is not None:
            self._verify_digest(replica.position, digest)
            self.update_model_metrics()
        if result and is_own_request:
            self.last_request_result = result

    def apply_commit(self, commit: Commit | None) -> None:
        """Advance the published position to `commit`, unless it is another detector's."""
        if commit and commit.origin == self.replica.origin:
            if commit.position > self.replica.position:
                self._published_digests[commit.position] = commit.digest
            else:
                self._verify_digest(commit.position, commit.digest)
            self._advance_published_position(commit.position)
            self._condition.notify_all()

    def become_leader(self) -> None:
        """Make this replica authoritative. If it had diverged, the others load its snapshot."""
        if self.diverged_position is not None:
            self.replica.start_lineage()
            self.diverged_position, self.is_snapshot_requested = None, True

    def mark_unsaved(self, now: float) -> None:
        """Record `now` as the time of the oldest change in no snapshot, unless one is recorded."""
        self.unsaved_since = self.unsaved_since or now

    def mark_captured(self) -> None:
        """Reset the snapshot triggers, after the engine's state has been copied."""
        self.is_snapshot_requested, self.unsaved_bytes = False, 0

    def mark_saved(self, position: int, snapshot_time: float) -> None:
        """Record that a snapshot taken at `snapshot_time` covers the log up to `position`."""
        if self.unsaved_since:
            has_changes = self.replica.position > position
            self.unsaved_since = max(self.unsaved_since, snapshot_time) if has_changes else None

    def update_model_metrics(self) -> Commit:
        """Refresh the model's metrics, and return the commit for the current position."""
        metrics, statistics = self.metrics, self.replica.engine.get_statistics()
        was_tripped = metrics.statistics and metrics.statistics.guard_tripped
        if statistics.guard_tripped and not was_tripped:
            logs.error("the guard has rolled the model back and frozen it; see docs/runbook.md")
        commit = Commit.from_replica(self.replica, statistics)
        metrics.statistics = statistics
        metrics.log_position.set(commit.position)
        metrics.digest.set(commit.digest % DIGEST_MODULUS)
        return commit

    def select_commit_point(self, position: int, max_interval_count: int) -> CommitPoint:
        """Return the commit point `max_interval_count` after `position`, or the current state."""
        while self._unreported_losses:
            self._report_lost_ranges(self._unreported_losses.popleft()[1])
        points = [point for point in self._commit_points if point.commit.position > position]
        if len(points) > max_interval_count:
            return points[max_interval_count - 1]
        return self._create_commit_point()

    def _create_commit_point(self) -> CommitPoint:
        return CommitPoint(self.update_model_metrics(), dict(self.replica.offsets))

    def _buffer_output(self, result: BlockResult, record_bytes: int) -> None:
        with self.metrics.time_stage("encode"):
            self.outbox.add_result(self.replica.position, result, record_bytes)
        if result.block.lost_ranges:
            self._unreported_losses.append((self.replica.position, result.block.lost_ranges))
        self._bytes_since_commit_point += record_bytes
        if self._bytes_since_commit_point >= COMMIT_POINT_INTERVAL_BYTES:
            self._bytes_since_commit_point = 0
            self._commit_points.append(self._create_commit_point())

    def _record_accepted_block(self, result: BlockResult, now: float) -> None:
        (block, decisions), position = result, self.replica.position
        self._peers.record_block(block, now)
        if block.author_id == self.author_id and position > self._counted_position:
            self._counted_position = position
            flags = decisions.flags if decisions else np.zeros(0, bool)
            counts = len(flags), int(np.count_nonzero(flags))
            causes = [dead_letter.cause for dead_letter in block.dead_letters]
            self._pending_counters.append(
                _PendingCounters(position, *counts, causes, block.null_count, block.filtered_count)
            )
            self._advance_published_position(self.published_position)

    def _advance_published_position(self, position: int) -> None:
        self.published_position = position = max(self.published_position, position)
        self.outbox.acknowledge_position(position)
        digests = self._unpublished_digests
        for key in list(itertools.takewhile(lambda key: key <= position, digests)):
            del digests[key]
        while self._unreported_losses and self._unreported_losses[0][0] <= position:
            self._unreported_losses.popleft()
        while self._commit_points and self._commit_points[0].commit.position <= position:
            self._commit_points.popleft()
        while self._pending_counters and self._pending_counters[0].position <= position:
            self._increment_counters(self._pending_counters.popleft())

    def _increment_counters(self, counters: _PendingCounters) -> None:
        metrics = self.metrics
        metrics.events.inc(counters.event_count)
        metrics.flags.inc(counters.flag_count)
        metrics.null_records.inc(counters.null_count)
        metrics.filtered_records.inc(counters.filtered_count)
        for cause in counters.dead_letter_causes:
            metrics.dead_letters.labels(cause).inc()

    def _report_lost_ranges(self, lost_ranges: list[OffsetRange]) -> None:
        """Log and count `lost_ranges`. The publisher does so, because their author may die."""
        for topic, partition, start, stop in lost_ranges:
            self.metrics.lost_records.inc(stop - start)
            logs.error(
                "a gap: retention removed these offsets before they were read",
                topic=topic,
                partition=partition,
                first_offset=start,
                last_offset=stop - 1,
            )

    def _verify_digest(self, position: int, published_digest: int) -> None:
        """Compare `published_digest` with this replica's digest at `position`, if that is known."""
        if position == self.replica.position:
            digest = self.replica.engine.get_digest()
        else:
            digest = self._unpublished_digests.get(position, published_digest)
        if digest != published_digest and not self.diverged_position:
            self.diverged_position = position
            self.divergence_count += 1
            self.metrics.divergences.inc()
            logs.error("this worker's model differs from the published one", position=position)
