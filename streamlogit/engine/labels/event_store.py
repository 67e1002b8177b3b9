"""A queue of recent events, by which labels and duplicates find them.

Rows are immutable, and lie in a `PagedBuffer`. RAM holds 22 bytes for each event: its entry in the
id index, its position and its `LabelStatus`.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamlogit.engine.features.row import ROW_ALIGNMENT, Row, copy_row, get_row
from streamlogit.engine.labels import id_index
from streamlogit.engine.labels.clock import WINDOW_SIZE
from streamlogit.engine.labels.id_index import LOW_32_BITS, NOT_FOUND, IdIndex, get_tag
from streamlogit.engine.labels.key_sample import KeySample, add_key, create_key_sample, prefetch_key
from streamlogit.engine.labels.label_status import LabelStatus
from streamlogit.engine.labels.paged_buffer import MAX_PAGE_COUNT, PAGE_BYTES, PagedBuffer
from streamlogit.jit.decorators import cast_to_int64, jit_inline, jit_internal
from streamlogit.jit.hashing import mix_hash
from streamlogit.jit.memory import CACHE_LINE_BYTES, prefetch
from streamlogit.jit.rings import build_ring, compute_capacity, flatten_ring
from streamlogit.jit.structs import CopyFunction, Int64, Struct, StructArray, copy_arrays, stored_as

MAX_EVENT_COUNT = 1 << 30
MAX_BYTES = (MAX_PAGE_COUNT - 4096) * PAGE_BYTES  # The rest is for pinned pages.
EXPIRED_ID_SLOT_COUNT = 1 << 18
PREFETCH_BYTES = 512


class Queue(Struct):
    oldest: Int64 = stored_as("oldest")  # sequence numbers: those in [oldest, end) are stored
    end: Int64 = stored_as("end")
    start_position: Int64 = stored_as("start")  # of their rows
    stop_position: Int64 = stored_as("stop")
    next_delayed: Int64 = stored_as("next_delayed")  # no earlier event has a delayed label pending


class Paging(Struct):
    """The state of this process's memory. It affects no result, and is not stored."""

    position_limit: Int64
    resident_count: Int64


class EventStore(NamedTuple):
    queue: Queue
    paging: Paging
    is_resident: NDArray[np.bool_]  # by page of `bytes`
    ids: IdIndex
    positions: NDArray[np.uint32]  # a ring: the low bits of position / ROW_ALIGNMENT
    statuses: StructArray[LabelStatus]  # a ring
    expired_ids: NDArray[np.uint32]  # tags of recently expired events, to tell expired from unknown
    expired_events: KeySample  # of `compute_event_key`, to recognize a warm start's history
    unreported_ids: KeySample  # of events that expired with no label, to recognize late reports
    bytes: NDArray[np.uint8]
    page_offsets: NDArray[np.int64]


def create_event_store(buffer: PagedBuffer, event_count: int = 0) -> EventStore:
    """Return an empty store over `buffer`, with capacity for `event_count` events."""
    capacity = compute_capacity(event_count)
    return EventStore(
        Queue.create(),
        Paging.create(),
        np.zeros(MAX_PAGE_COUNT, np.bool_),
        id_index.create_id_index(capacity),
        np.zeros(capacity, np.uint32),
        LabelStatus.create_array(capacity),
        np.zeros(EXPIRED_ID_SLOT_COUNT, np.uint32),
        create_key_sample(),
        create_key_sample(),
        buffer.bytes,
        buffer.page_offsets,
    )


def ensure_capacity(store: EventStore, buffer: PagedBuffer, row_size: int) -> EventStore:
    """Return `store` with capacity for one more row of `row_size` bytes."""
    oldest, end, capacity = int(store.queue.oldest), int(store.queue.end), len(store.statuses)
    if end - oldest == capacity:
        store = store._replace(
            ids=id_index.grow_id_index(store.ids, oldest, end),
            positions=build_ring(flatten_ring(store.positions, oldest, end), oldest, 2 * capacity),
            statuses=build_ring(copy_statuses(store), oldest, 2 * capacity),
        )
    while store.queue.stop_position + row_size > buffer.limit:
        buffer.add_page(needed_from=int(store.queue.start_position))
    store.paging.position_limit = buffer.limit
    return store._replace(bytes=buffer.bytes)


def release_pages(store: EventStore, buffer: PagedBuffer) -> None:
    buffer.backing_store.release()
    store.is_resident[: len(buffer.bytes) // PAGE_BYTES] = False
    store.paging.resident_count = 0


def copy_statuses(store: EventStore, copy: CopyFunction = copy_arrays) -> StructArray[LabelStatus]:
    """Return a `copy` of the statuses, oldest first."""
    return flatten_ring(store.statuses, int(store.queue.oldest), int(store.queue.end), copy)


def replace_statuses(store: EventStore, statuses: StructArray[LabelStatus]) -> EventStore:
    ring = build_ring(statuses, int(store.queue.oldest), len(store.statuses))
    return store._replace(statuses=ring)


@jit_inline
def has_capacity(store: EventStore, row_size: int) -> bool:
    queue = store.queue
    has_space = queue.stop_position + row_size <= store.paging.position_limit
    return has_space and queue.end - queue.oldest < len(store.statuses)


@jit_inline
def is_over_limit(queue: Queue, max_event_count: int) -> bool:
    byte_count = queue.stop_position - queue.start_position
    return queue.end - queue.oldest > max_event_count or byte_count >= MAX_BYTES


@jit_inline
def _get_offset(store: EventStore, position: int) -> int:
    """Return the offset of `position` in `store.bytes`, and mark its page as resident."""
    page_offset = store.page_offsets[np.uint64(position // PAGE_BYTES & (MAX_PAGE_COUNT - 1))]
    page = np.uint64(page_offset // PAGE_BYTES)
    if not store.is_resident[page]:
        store.is_resident[page] = True
        store.paging.resident_count += 1
    return int(page_offset + position % PAGE_BYTES)


@jit_inline
def _get_position(store: EventStore, sequence_number: int) -> int:
    first = store.queue.start_position // ROW_ALIGNMENT
    low_bits = cast_to_int64(store.positions[sequence_number & (len(store.positions) - 1)])
    return (first + ((low_bits - first) & LOW_32_BITS)) * ROW_ALIGNMENT


@jit_inline
def get_stored_row(store: EventStore, sequence_number: int) -> Row:
    return get_row(store.bytes, _get_offset(store, _get_position(store, sequence_number)))


@jit_inline
def get_status(store: EventStore, sequence_number: int) -> LabelStatus:
    return store.statuses[sequence_number & (len(store.statuses) - 1)]


@jit_inline
def get_reference_row(store: EventStore, sequence_number: int) -> Row:
    """Return the row whose times an event ages from: its own, unless it was far ahead.

    By `WINDOW_SIZE` events later, the clock has either followed such an event or ignored it.
    """
    row = get_stored_row(store, sequence_number)
    if not row.is_far_ahead:
        return row
    return get_stored_row(store, min(sequence_number + WINDOW_SIZE, store.queue.end - 1))


@jit_inline
def get_wait_start(store: EventStore, sequence_number: int) -> float:
    """Return when an event's `labels.wait` starts, on the clock's `elapsed` scale."""
    row = get_reference_row(store, sequence_number)
    return max(row.time, row.arrival_time)


@jit_internal
def find_event(store: EventStore, key: np.uint64) -> int:
    """Return the sequence number of the newest event with the id `key`, or NOT_FOUND."""
    queue, tag = store.queue, get_tag(key)
    found = id_index.find_newest(store.ids, tag, queue.oldest, queue.end) if key else NOT_FOUND
    while found != NOT_FOUND and get_stored_row(store, found).id != key:
        found = id_index.find_previous(store.ids, tag, queue.oldest, found)
    return found


@jit_inline
def compute_event_key(key: np.uint64, event_time: float) -> np.uint64:
    """Return a hash of an event's id `key` and its `event_time`, to the millisecond."""
    milliseconds = np.floor(event_time * 1000 + 0.5) if math.isfinite(event_time) else 0.0
    return mix_hash(key, np.float64(milliseconds).view(np.uint64))


@jit_inline
def has_expired(store: EventStore, key: np.uint64) -> bool:
    return bool(store.expired_ids[key % np.uint64(EXPIRED_ID_SLOT_COUNT)] == get_tag(key))


@jit_inline
def prefetch_expiry(store: EventStore, row: Row) -> None:
    """Prefetch what `remove_oldest` will write for `row`, and the start of the following rows."""
    prefetch(store.expired_ids, row.id % np.uint64(EXPIRED_ID_SLOT_COUNT))
    prefetch_key(store.expired_events, compute_event_key(row.id, row.event_time))
    for offset in range(row.size, row.size + min(2 * row.size, PREFETCH_BYTES), CACHE_LINE_BYTES):
        prefetch(row.words, offset // 8)


@jit_inline
def append_row(store: EventStore, row: Row) -> int:
    """Copy `row` to the end of the queue, and return its sequence number."""
    queue = store.queue
    free_bytes = PAGE_BYTES - queue.stop_position % PAGE_BYTES
    if row.size > free_bytes:
        start = _get_offset(store, queue.stop_position)
        for offset in range(start, start + free_bytes):
            store.bytes[offset] = 0
        queue.stop_position += free_bytes
    copy_row(row, get_row(store.bytes, _get_offset(store, queue.stop_position)))
    sequence_number, low_bits = queue.end, (queue.stop_position // ROW_ALIGNMENT) & LOW_32_BITS
    store.positions[sequence_number & (len(store.positions) - 1)] = low_bits
    id_index.add_entry(store.ids, get_tag(row.id), sequence_number)
    queue.end += 1
    queue.stop_position += row.size
    return sequence_number


@jit_inline
def remove_oldest(store: EventStore) -> None:
    queue = store.queue
    row, position = get_stored_row(store, queue.oldest), _get_position(store, queue.oldest)
    store.expired_ids[row.id % np.uint64(EXPIRED_ID_SLOT_COUNT)] = get_tag(row.id)
    add_key(store.expired_events, compute_event_key(row.id, row.event_time))
    queue.start_position = position + row.size
    queue.oldest += 1
    queue.next_delayed = max(queue.next_delayed, queue.oldest)
