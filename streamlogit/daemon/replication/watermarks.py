"""Tracks, from their blocks in the log, the event time up to which other workers have read."""

import math
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from streamlogit.daemon.replication.entries import Block, TopicPartitionKey

# A worker may be ahead of a peer's backlog by this many records, or by this much event time. It
# receives the peer's watermark only after a round trip, and would otherwise be idle until then.
MAX_SKEW_RECORDS = 16384
MAX_SKEW_SECONDS = 60.0
# A source with no update for this long is ignored. By then the group has reassigned the sources
# of a dead worker.
PEER_TIMEOUT_SECONDS = 10.0


class _SourceWatermark(NamedTuple):
    backlog_time: float
    update_time: float  # monotonic


class _Write(NamedTuple):
    event_time: float
    record_count: int


class PeerWatermarks:
    def __init__(self) -> None:
        self.label_times: dict[int, float] = {}  # by partition of the labels topic
        self._watermarks: dict[TopicPartitionKey, _SourceWatermark] = {}
        self._recent_writes: deque[_Write] = deque()
        self._recent_record_count = 0

    def record_block(self, block: Block, now: float) -> None:
        """Store the watermarks of `block`, which must have been accepted, as updated at `now`."""
        self.label_times |= block.watermarks.label_times
        watermark = _SourceWatermark(block.watermarks.backlog_time, now)
        for topic, partition, _, _ in block.offset_ranges:
            self._watermarks[topic, partition] = watermark

    def reset_timeouts(self, sources: Iterable[TopicPartitionKey], now: float) -> None:
        """Keep the last watermarks of `sources` in effect until their new owners send updates."""
        for source in sources:
            backlog_time, _ = self._watermarks.get(source, (-math.inf, now))
            self._watermarks[source] = _SourceWatermark(backlog_time, now)

    def compute_time_limit(self, sources: Iterable[TopicPartitionKey], now: float) -> float:
        """Return the latest event time that is within the allowed skew of all `sources`."""
        times = (
            backlog_time
            for backlog_time, update_time in map(self._watermarks.__getitem__, sources)
            if now - update_time < PEER_TIMEOUT_SECONDS
        )
        return min(times, default=math.inf) + MAX_SKEW_SECONDS

    def record_write(self, event_time: float, record_count: int) -> None:
        """Record that this worker wrote `record_count` records, up to `event_time`."""
        writes = self._recent_writes
        writes.append(_Write(event_time, record_count))
        self._recent_record_count += record_count
        while self._recent_record_count - writes[0].record_count >= MAX_SKEW_RECORDS:
            self._recent_record_count -= writes.popleft().record_count

    def can_write_past(self, time_limit: float) -> bool:
        """Return whether fewer than `MAX_SKEW_RECORDS` were written after `time_limit`."""
        return (
            self._recent_record_count < MAX_SKEW_RECORDS
            or self._recent_writes[0].event_time <= time_limit
        )
