"""Buffers decisions and dead letters until their log position is committed.

A worker applies an entry only if it is already published or its output is added to the outbox. So
any worker can start publishing from the committed position, and a failed commit needs no undo.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamlogit.daemon.replication.entries import DeadLetter, Headers
from streamlogit.daemon.replication.replica import BlockResult
from streamlogit.engine.batch import BinaryArray
from streamlogit.serde.decisions import DecisionEncoder
from streamlogit.serde.framing import OBJECT_CHUNK_SIZE, decode_frames

_EMPTY_ARRAY = BinaryArray.from_values([], 0, 1)


class RecordChunk(NamedTuple):
    """Records for one partition."""

    keys: Sequence[bytes | None]
    values: Sequence[bytes | None]
    headers: Sequence[Headers] = ()


class OutputBatch(NamedTuple):
    """The output of one block."""

    position: int  # the log position after the block
    byte_count: int  # approximate
    keys: BinaryArray  # framed, like the values
    values: BinaryArray
    partitions: NDArray[np.int32]
    timestamps: NDArray[np.float64]
    dead_letters: list[DeadLetter]


class Outbox:
    def __init__(self, encoder: DecisionEncoder) -> None:
        self.byte_count = 0
        self._encoder = encoder
        self._batches: deque[OutputBatch] = deque()

    def add_result(self, position: int, result: BlockResult, block_bytes: int) -> None:
        """Encode and buffer `result`, from a block of `block_bytes` that ends at `position`."""
        block, decisions = result
        keys = values = _EMPTY_ARRAY
        partitions, timestamps = np.zeros(0, np.int32), np.zeros(0)
        if block.event_records and decisions:
            events, numeric_ids, keys, partitions, timestamps = block.event_records
            values = self._encoder.encode(events.ids, numeric_ids, decisions)
        size = block_bytes + len(values.data)
        self.byte_count += size
        self._batches.append(
            OutputBatch(position, size, keys, values, partitions, timestamps, block.dead_letters)
        )

    def get_batches(self, start: int, stop: int) -> list[OutputBatch]:
        """Return the output of the log entries from position `start` up to `stop`."""
        return [batch for batch in self._batches if start < batch.position <= stop]

    def acknowledge_position(self, position: int) -> None:
        """Discard the output of the entries before `position`, which has been committed."""
        while self._batches and self._batches[0].position <= position:
            self.byte_count -= self._batches.popleft().byte_count

    def clear(self) -> None:
        self._batches.clear()
        self.byte_count = 0


def group_by_partition(
    batches: Sequence[OutputBatch], partition_count: int
) -> dict[int, Iterator[RecordChunk]]:
    """Distribute the decisions in `batches` over `partition_count` output partitions.

    The decisions of one source partition keep their order.
    """
    groups: dict[int, list[tuple[OutputBatch, NDArray[np.intp]]]] = {}
    for batch in batches:
        partitions = batch.partitions % partition_count
        order, start = partitions.astype(np.uint16).argsort(kind="stable"), 0
        for partition, row_count in enumerate(np.bincount(partitions).tolist()):
            if row_count:
                groups.setdefault(partition, []).append((batch, order[start : start + row_count]))
                start += row_count
    return {partition: _iterate_chunks(parts) for partition, parts in groups.items()}


def _iterate_chunks(parts: list[tuple[OutputBatch, NDArray[np.intp]]]) -> Iterator[RecordChunk]:
    for batch, rows in parts:
        for start in range(0, len(rows), OBJECT_CHUNK_SIZE):
            chunk = rows[start : start + OBJECT_CHUNK_SIZE]
            yield RecordChunk(decode_frames(batch.keys, chunk), decode_frames(batch.values, chunk))
