"""Feedback that cannot take effect yet: it waits for its time, or for its event."""

from typing import NamedTuple

import numpy as np

from streamlogit.engine.batch import NO_ACTION, NO_LABEL
from streamlogit.engine.labels import id_index
from streamlogit.engine.labels.id_index import NOT_FOUND, IdIndex, get_tag
from streamlogit.jit.decorators import cast_to_int64, jit_inline, jit_internal, kernel
from streamlogit.jit.rings import build_ring, compute_capacity, flatten_ring
from streamlogit.jit.structs import (
    Float64,
    Int8,
    Int64,
    Struct,
    StructArray,
    UInt64,
    copy_arrays,
    stored_as,
)

MAX_LABEL_COUNT = 1 << 23  # of each kind

# The hash of an id, a label, an action, and the hash of the reporter.
type Feedback = tuple[np.uint64, int, int, np.uint64]
NO_REPORTER = np.uint64(0)


class BufferedLabel(Struct):
    time: Float64 = stored_as("time")
    arrival_index: Int64 = stored_as("arrival")
    id: UInt64 = stored_as("id")
    label: Int8 = stored_as("label")
    action: Int8 = stored_as("action")
    reporter: UInt64 = stored_as("reporter")


class BufferCounts(Struct):
    arrival_count: Int64 = stored_as("arrivals")
    timed_count: Int64 = stored_as("timed")
    oldest_early: Int64 = stored_as("oldest_early")
    end_early: Int64 = stored_as("end_early")
    early_count: Int64 = stored_as("unclaimed")  # not counting those that have been claimed


class LabelBuffer(NamedTuple):
    counts: BufferCounts
    timed: StructArray[BufferedLabel]  # a heap, by event time and then arrival
    early: StructArray[BufferedLabel]  # a ring; `time` is the clock's `elapsed` at arrival
    ids: IdIndex


def create_label_buffer(
    counts: BufferCounts, timed: StructArray[BufferedLabel], early: StructArray[BufferedLabel]
) -> LabelBuffer:
    capacity = compute_capacity(len(early))
    counts.timed_count = len(timed)
    is_unclaimed = (early["label"] != NO_LABEL) | (early["action"] != NO_ACTION)
    counts.early_count = int(np.count_nonzero(is_unclaimed))
    buffer = LabelBuffer(
        counts,
        build_ring(timed, 0, compute_capacity(len(timed))),
        build_ring(early, int(counts.oldest_early), capacity),
        id_index.create_id_index(capacity),
    )
    _index_early_labels(buffer)
    return buffer


def copy_labels(
    buffer: LabelBuffer,
) -> tuple[StructArray[BufferedLabel], StructArray[BufferedLabel]]:
    """Return copies of the timed and the early labels."""
    counts = buffer.counts
    early = flatten_ring(buffer.early, int(counts.oldest_early), int(counts.end_early))
    return copy_arrays(buffer.timed[: counts.timed_count]), early


def discard_labels_since(buffer: LabelBuffer, arrival_index: int) -> LabelBuffer:
    """Return `buffer` without the labels that arrived from `arrival_index` on."""
    timed, early = copy_labels(buffer)
    early["label"][early["arrival_index"] >= arrival_index] = NO_LABEL
    timed["label"][timed["arrival_index"] >= arrival_index] = NO_LABEL
    timed = timed[(timed["label"] != NO_LABEL) | (timed["action"] != NO_ACTION)]
    timed = timed[np.lexsort((timed["arrival_index"], timed["time"]))]
    return create_label_buffer(buffer.counts, timed, early)


def ensure_capacity(buffer: LabelBuffer) -> LabelBuffer:
    return create_label_buffer(buffer.counts, *copy_labels(buffer)) if _is_full(buffer) else buffer


def _is_full(buffer: LabelBuffer) -> bool:
    counts = buffer.counts
    ring_size = counts.end_early - counts.oldest_early
    return counts.timed_count == len(buffer.timed) or ring_size == len(buffer.early)


is_full = jit_inline(_is_full)


@jit_inline
def _is_earlier(time: float, arrival_index: int, other: BufferedLabel) -> bool:
    return time < other.time or (time == other.time and arrival_index < other.arrival_index)


@jit_inline
def _get_feedback(entry: BufferedLabel) -> Feedback:
    return entry.id, cast_to_int64(entry.label), cast_to_int64(entry.action), entry.reporter


@jit_inline
def _set_entry(entry: BufferedLabel, time: float, arrival_index: int, feedback: Feedback) -> None:
    entry.time, entry.arrival_index = time, arrival_index
    entry.id, entry.label, entry.action, entry.reporter = feedback


@jit_internal
def push_timed_label(buffer: LabelBuffer, time: float, feedback: Feedback) -> None:
    heap, counts = buffer.timed, buffer.counts
    index = counts.timed_count
    while index > 0 and _is_earlier(time, counts.arrival_count, heap[(index - 1) // 2]):
        heap[index] = heap[(index - 1) // 2]
        index = (index - 1) // 2
    _set_entry(heap[index], time, counts.arrival_count, feedback)
    counts.timed_count += 1
    counts.arrival_count += 1


@jit_inline
def is_label_due(buffer: LabelBuffer, time: float) -> bool:
    """Return whether a timed label is due at `time`, or must take effect as the heap is full."""
    count = buffer.counts.timed_count
    return count > 0 and (buffer.timed[0].time <= time or count >= MAX_LABEL_COUNT - 1)


@jit_inline
def pop_timed_label(buffer: LabelBuffer) -> Feedback:
    heap, counts = buffer.timed, buffer.counts
    feedback = _get_feedback(heap[0])
    counts.timed_count -= 1
    last, index = heap[counts.timed_count], 0
    while 2 * index + 1 < counts.timed_count:
        child = 2 * index + 1
        right = heap[child + 1]
        if child + 1 < counts.timed_count:
            child += _is_earlier(right.time, right.arrival_index, heap[child])
        if _is_earlier(last.time, last.arrival_index, heap[child]):
            break
        heap[index] = heap[child]
        index = child
    _set_entry(heap[index], last.time, last.arrival_index, _get_feedback(last))
    return feedback


@jit_inline
def _get_early_label(buffer: LabelBuffer, sequence_number: int) -> BufferedLabel:
    return buffer.early[sequence_number & (len(buffer.early) - 1)]


@jit_inline
def _is_unclaimed(entry: BufferedLabel) -> bool:
    return entry.label != NO_LABEL or entry.action != NO_ACTION


@jit_internal
def claim_early_label(buffer: LabelBuffer, key: np.uint64) -> Feedback:
    """Remove and return the feedback that arrived before the event with the id `key`."""
    counts, tag = buffer.counts, get_tag(key)
    found = id_index.find_newest(buffer.ids, tag, counts.oldest_early, counts.end_early)
    while found != NOT_FOUND and _get_early_label(buffer, found).id != key:
        found = id_index.find_previous(buffer.ids, tag, counts.oldest_early, found)
    if found == NOT_FOUND:
        return key, NO_LABEL, NO_ACTION, NO_REPORTER
    entry = _get_early_label(buffer, found)
    feedback = _get_feedback(entry)
    counts.early_count -= _is_unclaimed(entry)
    entry.label, entry.action = NO_LABEL, NO_ACTION
    return feedback


@jit_inline
def add_early_label(buffer: LabelBuffer, elapsed: float, feedback: Feedback) -> None:
    counts = buffer.counts
    _set_entry(_get_early_label(buffer, counts.end_early), elapsed, counts.arrival_count, feedback)
    id_index.add_entry(buffer.ids, get_tag(feedback[0]), counts.end_early)
    counts.end_early += 1
    counts.early_count += 1
    counts.arrival_count += 1


@jit_inline
def expire_early_labels(buffer: LabelBuffer, min_time: float) -> int:
    """Remove the early labels that arrived before `min_time`, and return their count."""
    counts, expired_count = buffer.counts, 0
    while counts.oldest_early < counts.end_early:
        entry = _get_early_label(buffer, counts.oldest_early)
        if _is_unclaimed(entry):
            has_capacity = counts.end_early - counts.oldest_early < MAX_LABEL_COUNT - 1
            if entry.time >= min_time and has_capacity:
                break
            expired_count += 1
        counts.oldest_early += 1
    counts.early_count -= expired_count
    return expired_count


@kernel
def _index_early_labels(buffer: LabelBuffer) -> None:
    for sequence_number in range(buffer.counts.oldest_early, buffer.counts.end_early):
        tag = get_tag(_get_early_label(buffer, sequence_number).id)
        id_index.add_entry(buffer.ids, tag, sequence_number)
