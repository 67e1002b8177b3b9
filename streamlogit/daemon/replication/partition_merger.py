"""Merges a worker's partitions by event time.

In a backlog, a fetch of one partition may span days more than a fetch of another, so profiles and
labels would see events far out of order. Each record therefore gets a merge key, and is released
once no partition with unread records can still produce a smaller one.

A record's merge key is the minimum time from that record to the end of its fetch. This preserves
the order within a partition, and one outlier timestamp delays nothing.
"""

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from streamlogit.daemon.replication.batch import DecodedBatch
from streamlogit.daemon.replication.entries import TopicPartitionKey
from streamlogit.daemon.replication.fetched import FetchResult

# A partition's watermark is the median time of this many of its last records.
WATERMARK_SAMPLE_SIZE = 9


class FetchStatus(enum.Enum):
    BEHIND = enum.auto()
    CAUGHT_UP = enum.auto()
    UNREACHABLE = enum.auto()


@dataclass
class PartitionState:
    """The progress of one source. Records that are fetched and not yet logged are buffered."""

    source: TopicPartitionKey
    index: int
    has_labels: bool
    logged_offset: int
    last_fetch: range
    status: FetchStatus = FetchStatus.BEHIND
    watermark: float = -math.inf  # the merge key of the last decoded record
    uses_event_time: bool = False  # False for labels that have no time field

    @property
    def has_capacity(self) -> bool:
        return self.logged_offset >= self.last_fetch.start


@dataclass
class _BufferedBatch:
    batch: DecodedBatch
    rows: NDArray[np.intp]  # the unreleased rows, sorted by merge key
    has_labels: bool

    @property
    def merge_key(self) -> float:
        return float(self.batch.metadata.times[self.rows[0]])


class PartitionMerger:
    def __init__(self, states: Sequence[PartitionState]) -> None:
        self._states = states
        self._buffers: list[_BufferedBatch] = []

    @property
    def watermark(self) -> float:
        """The lower bound on the merge key of any unread record."""
        lagging = (state for state in self._states if state.status is FetchStatus.BEHIND)
        return min((state.watermark for state in lagging), default=math.inf)

    @property
    def next_merge_key(self) -> float:
        return min((buffer.merge_key for buffer in self._buffers), default=math.inf)

    @property
    def next_event_merge_key(self) -> float:
        keys = (buffer.merge_key for buffer in self._buffers if not buffer.has_labels)
        return min(keys, default=math.inf)

    def add_batch(
        self, batch: DecodedBatch, results: Sequence[FetchResult], states: Sequence[PartitionState]
    ) -> None:
        """Buffer `batch`, decoded from `results`, and overwrite its times with merge keys.

        `states` has the partition state for each of `results`.
        """
        start = 0
        for result, state in zip(results, states, strict=True):
            times = batch.metadata.times[start : start + (len(result.records) or 1)]
            start += len(times)
            last_times = times[-WATERMARK_SAMPLE_SIZE:].tolist()
            sample = sorted(time for time in last_times if not math.isnan(time))
            times[-1] = sample[(len(sample) - 1) // 2] if sample else state.watermark
            np.fmin.accumulate(times[::-1], out=times[::-1])
            if state.logged_offset < result.start:
                np.maximum(times, state.watermark, out=times)
            state.watermark = float(times[-1])
        rows = batch.metadata.times.argsort(kind="stable")
        self._buffers.append(_BufferedBatch(batch, rows, states[0].has_labels))

    def release_records(self, max_label_time: float) -> DecodedBatch | None:
        """Remove and return the records up to the watermark, and labels up to `max_label_time`.

        Labels are sorted first, because the engine defers each one until its own time.
        """
        watermark, released = self.watermark, []
        for buffer in self._buffers:
            limit = min(watermark, max_label_time) if buffer.has_labels else watermark
            if buffer.merge_key <= limit:
                count = buffer.batch.metadata.times[buffer.rows].searchsorted(limit, "right")
                released.append(buffer.batch.take_rows(buffer.rows[:count]))
                buffer.rows = buffer.rows[count:]
        self._buffers = [buffer for buffer in self._buffers if len(buffer.rows)]
        if len(released) < 2:
            return released[0] if released else None
        batch = DecodedBatch.from_batches(released)
        has_labels = np.array([state.has_labels for state in self._states])
        keys = np.where(has_labels[batch.metadata.source_indexes], -np.inf, batch.metadata.times)
        return batch.take_rows(keys.argsort(kind="stable"))
