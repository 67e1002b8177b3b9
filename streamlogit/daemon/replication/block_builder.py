"""Builds blocks for the log from the records that one worker fetches."""

import math
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from streamlogit.daemon.replication.batch import FILTERED, NULL, OTHER, DecodedBatch
from streamlogit.daemon.replication.entries import (
    Block,
    DeadLetter,
    OffsetRange,
    TopicPartitionKey,
    Watermarks,
    encode_entry,
)
from streamlogit.daemon.replication.fetched import FetchResult
from streamlogit.daemon.replication.partition_merger import (
    FetchStatus,
    PartitionMerger,
    PartitionState,
)
from streamlogit.daemon.replication.replica import Replica
from streamlogit.daemon.replication.watermarks import PeerWatermarks

MAX_BLOCK_BYTES = 2 << 20
MAX_BLOCK_RECORDS = 8192
# Of records × fields × classes. A block is applied without yielding to the event loop.
MAX_BLOCK_COST = 1_000_000
WATERMARK_INTERVAL_SECONDS = 0.2


class BlockBuilder:
    """Continues from the replica's offsets. It must be replaced once a block is rejected.

    `sources` are this worker's partitions, and `peer_sources` those of other workers.
    """

    def __init__(
        self,
        replica: Replica,
        author_id: int,
        peers: PeerWatermarks,
        sources: Collection[TopicPartitionKey],
        peer_sources: Collection[TopicPartitionKey],
        max_record_bytes: int,
        now: float,
    ) -> None:
        settings = replica.shared_config.settings
        labels_topic = replica.shared_config.kafka["labels"]
        self._peers = peers
        self._replica = replica
        self._author_id = author_id
        self.config_position = replica.config_position
        self._max_block_bytes = min(MAX_BLOCK_BYTES, max_record_bytes)
        features = settings.features
        field_count = len(features.numbers) + len(features.categories) + len(features.entities)
        record_cost = max(field_count, 1) * max(len(settings.model.classes or ()), 1)
        self._max_block_records = min(MAX_BLOCK_RECORDS, math.ceil(MAX_BLOCK_COST / record_cost))
        self._states_by_source: dict[TopicPartitionKey, PartitionState] = {}
        for index, source in enumerate(sorted(sources)):
            start = replica.offsets.get(source, 0)
            self._states_by_source[source] = PartitionState(
                source, index, source[0] == labels_topic, start, range(start, start)
            )
        self._states = list(self._states_by_source.values())
        self._peer_sources = peer_sources
        peers.reset_timeouts(peer_sources, now)
        self._peer_label_partitions = [
            partition for topic, partition in peer_sources if topic == labels_topic
        ]
        self._uses_kafka_time = settings.events.time is None
        # Without profiles or late labels, nothing depends on the order across partitions.
        self._is_merging = bool(settings.features.entities or labels_topic)
        self._merger = PartitionMerger(self._states)
        self._unmerged_batches: list[DecodedBatch] = []
        self._clock_at_fetch = -math.inf
        self._sent_watermarks: tuple[Watermarks, float] | None = None
        self._sent_time = -math.inf

    @property
    def has_backlog(self) -> bool:
        """Whether records remain to be fetched, or are buffered until other workers advance."""
        is_behind = any(state.status is FetchStatus.BEHIND for state in self._states)
        return is_behind or self._merger.next_merge_key < math.inf

    @property
    def has_capacity(self) -> bool:
        """Whether every source can buffer another fetch."""
        return all(state.has_capacity for state in self._states)

    def prepare_fetch_offsets(self) -> dict[TopicPartitionKey, int]:
        """Record that a fetch starts, and return the next offset of each source with capacity."""
        self._clock_at_fetch = float(np.fmax(self._replica.engine.clock, -math.inf))
        for state in self._states:
            if not state.has_capacity:
                state.status = FetchStatus.BEHIND
        return {state.source: state.last_fetch.stop for state in self._states if state.has_capacity}

    def record_fetch(
        self, results: Sequence[FetchResult], unreachable_sources: Collection[TopicPartitionKey]
    ) -> None:
        """Update each source's status from `results`, before their batches are added."""
        for result in results:
            state = self._states_by_source[result.source]
            state.last_fetch = range(result.start, result.stop)
            is_behind = result.start < result.end_offset
            state.status = FetchStatus.BEHIND if is_behind else FetchStatus.CAUGHT_UP
        for source in unreachable_sources:
            self._states_by_source[source].status = FetchStatus.UNREACHABLE

    def get_source_indexes(self, results: Sequence[FetchResult]) -> list[int]:
        return [self._states_by_source[result.source].index for result in results]

    def add_batch(self, results: Sequence[FetchResult], batch: DecodedBatch) -> None:
        """Buffer `batch`, the decoded records of `results`."""
        states = [self._states_by_source[result.source] for result in results]
        if self._is_merging:
            self._merger.add_batch(batch, results, states)
        else:
            self._unmerged_batches.append(batch)
        for result, state in zip(results, states, strict=True):
            if result.stop >= result.end_offset:
                state.status = FetchStatus.CAUGHT_UP
            if batch.labels:
                has_times = not np.isnan(batch.labels.times).any()
                state.uses_event_time = has_times or self._uses_kafka_time

    def build_blocks(self, now: float, max_record_count: int | None = None) -> Iterator[bytes]:
        """Yield, in order, the encoded blocks that may be appended at the monotonic time `now`."""
        batches, self._unmerged_batches = self._unmerged_batches, []
        if merged := self._release_merged_records(now):
            self._peers.record_write(float(merged.metadata.times[-1]), merged.row_count)
            batches.append(merged)
        for batch in batches:
            limit = min(max_record_count or MAX_BLOCK_RECORDS, self._max_block_records)
            block_count = math.ceil(batch.row_count / limit)
            yield from self._split_batch(batch, block_count, now)
        is_update_due = now - self._sent_time >= WATERMARK_INTERVAL_SECONDS
        if self._peer_sources and self._is_merging and is_update_due:
            block = self._create_empty_block(self._get_logged_offsets())
            if (block.watermarks, block.label_watermark) != self._sent_watermarks:
                self._record_sent_block(block, now)
                yield encode_entry(block)

    def _release_merged_records(self, now: float) -> DecodedBatch | None:
        limit = self._peers.compute_time_limit(self._peer_sources, now)
        if self._merger.next_merge_key > limit and not self._peers.can_write_past(limit):
            return None
        # Labels may not pass the limit. They are sparse, so the allowed number of records could
        # span months, and the labels would expire before their events arrive.
        return self._merger.release_records(max_label_time=limit)

    def _split_batch(self, batch: DecodedBatch, block_count: int, now: float) -> Iterator[bytes]:
        """Encode `batch` as `block_count` blocks, or more if one exceeds the size limit."""
        for rows in (
            np.array_split(np.arange(batch.row_count), block_count) if block_count > 1 else [None]
        ):
            part = batch if rows is None else batch.take_rows(rows)
            logged_offsets = self._get_logged_offsets()
            for source_index, offset in _find_next_offsets(part):
                logged_offsets[source_index] = offset
            block = self._create_empty_block(logged_offsets)
            _fill_block(block, part)
            record = encode_entry(block)
            if len(record) > self._max_block_bytes and part.row_count > 1:
                part_count = min(part.row_count, len(record) // self._max_block_bytes + 1)
                yield from self._split_batch(part, part_count, now)
                continue
            for state, offset in zip(self._states, logged_offsets, strict=True):
                state.logged_offset = offset
            self._record_sent_block(block, now)
            yield record

    def _record_sent_block(self, block: Block, now: float) -> None:
        self._sent_watermarks, self._sent_time = (block.watermarks, block.label_watermark), now

    def _get_logged_offsets(self) -> list[int]:
        return [state.logged_offset for state in self._states]

    def _create_empty_block(self, logged_offsets: list[int]) -> Block:
        """Return a block with the offset ranges and watermarks that follow `logged_offsets`."""
        merger = self._merger
        merged_time = min(merger.watermark, merger.next_merge_key)
        label_watermarks = [
            self._peers.label_times.get(partition, -math.inf)
            for partition in self._peer_label_partitions
        ]
        label_times = {}
        for state, offset in zip(self._states, logged_offsets, strict=True):
            if not state.has_labels:
                continue
            if state.status is FetchStatus.CAUGHT_UP and offset == state.last_fetch.stop:
                # Peers cannot know how long the partition stays caught up, so they get a time.
                label_times[state.source[1]] = self._clock_at_fetch
            else:
                time = min(merged_time, state.watermark) if state.uses_event_time else -math.inf
                label_watermarks.append(time)
                label_times[state.source[1]] = time
        # Buffered labels wait for peers. If peers also waited for those labels, all workers would
        # advance one label at a time.
        backlog_time = min(merger.watermark, merger.next_event_merge_key)
        watermarks = Watermarks(backlog_time if self._is_merging else math.inf, label_times)
        # An empty range names a source that the watermarks apply to, and gets the block rejected
        # if an earlier block was.
        has_peers = self._peer_sources and self._is_merging
        offset_ranges = [
            OffsetRange(*state.source, state.logged_offset, offset)
            for state, offset in zip(self._states, logged_offsets, strict=True)
            if offset > state.logged_offset or state.has_labels or has_peers
        ]
        label_watermark = min(label_watermarks, default=math.inf)
        return Block(
            self._author_id, self.config_position, watermarks, label_watermark, offset_ranges
        )


def _fill_block(block: Block, batch: DecodedBatch) -> None:
    kinds = batch.metadata.kinds
    block.labels, block.event_records = batch.labels, batch.event_records
    if not batch.event_records or batch.event_records.events.row_count < batch.row_count:
        details = batch.metadata.details[kinds == OTHER].tolist()
        block.dead_letters = [detail for detail in details if isinstance(detail, DeadLetter)]
        block.lost_ranges = [detail for detail in details if isinstance(detail, OffsetRange)]
        block.null_count = int((kinds == NULL).sum())
        block.filtered_count = int((kinds == FILTERED).sum())


def _find_next_offsets(batch: DecodedBatch) -> Iterator[tuple[int, int]]:
    """Yield (source index, offset after its last record) for each source in `batch`."""
    metadata = batch.metadata
    offsets = np.zeros(metadata.source_indexes.max() + 1, np.int64)
    np.maximum.at(offsets, metadata.source_indexes, metadata.next_offsets)
    return ((index, offset) for index, offset in enumerate(offsets.tolist()) if offset)
