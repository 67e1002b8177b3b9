"""The hash table of entity profiles. When it is full, it evicts an entity that is long idle."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamlogit.engine.features.profile import (
    EventStatistics,
    LabelStatistics,
    reset_event_statistics,
    reset_label_statistics,
)
from streamlogit.jit.decorators import cast_to_int64, jit_inline, jit_internal, kernel
from streamlogit.jit.memory import prefetch
from streamlogit.jit.rings import compute_capacity
from streamlogit.jit.structs import Int64, Struct, StructArray, fill_array, stored_as

# Index 0 belongs to no entity. It ends every chain, and is scratch space for read-only scoring.
NO_ENTITY = 0
EVICTION_SAMPLE_SIZE = 8


class TableHeader(Struct):
    end: Int64 = stored_as("end")  # indexes [1, end) are in use
    max_count: Int64 = stored_as("most")
    eviction_cursor: Int64 = stored_as("hand")
    eviction_count: Int64 = stored_as("evictions")


class Profiles(NamedTuple):
    keys: NDArray[np.uint64]
    events: StructArray[EventStatistics]
    labels: StructArray[LabelStatistics]


class EntityTable(NamedTuple):
    header: TableHeader
    heads: NDArray[np.uint32]
    next_indexes: NDArray[np.uint32]
    keys: NDArray[np.uint64]
    events: StructArray[EventStatistics]
    labels: StructArray[LabelStatistics]


def create_profiles(count: int) -> Profiles:
    events, labels = EventStatistics.create_array(count), LabelStatistics.create_array(count)
    return Profiles(np.zeros(count, np.uint64), events, labels)


def create_entity_table(
    header: TableHeader, profiles: Profiles, extra_count: int = 0
) -> EntityTable:
    """Return a table of `profiles` that has capacity for at least `extra_count` more."""
    header.end = len(profiles.keys) + 1
    size = min(compute_capacity(int(header.end + extra_count)), int(header.max_count) + 1)
    heads = np.zeros(2 * compute_capacity(size - 1), np.uint32)
    table = EntityTable(header, heads, np.zeros(size, np.uint32), *create_profiles(size))
    for target, source in zip(get_profiles(table), profiles, strict=True):
        fill_array(target, source)
    _link_all_entities(table)
    return table


def get_profiles(table: EntityTable) -> Profiles:
    """Return views of the profiles that are in use."""
    used = slice(1, table.header.end)
    return Profiles(table.keys[used], table.events[used], table.labels[used])


def ensure_capacity(table: EntityTable, extra_count: int) -> EntityTable:
    if _has_capacity(table, extra_count):
        return table
    return create_entity_table(table.header, get_profiles(table), extra_count)


def _has_capacity(table: EntityTable, extra_count: int) -> bool:
    return min(table.header.end + extra_count, table.header.max_count + 1) <= len(table.keys)


has_capacity = jit_inline(_has_capacity)


@jit_inline
def _get_bucket(table: EntityTable, key: np.uint64) -> np.uint64:
    return key & np.uint64(len(table.heads) - 1)


@jit_inline
def prefetch_bucket(table: EntityTable, key: np.uint64) -> None:
    prefetch(table.heads, _get_bucket(table, key))


@jit_inline
def prefetch_profile(table: EntityTable, key: np.uint64, include_events: bool) -> None:
    index = table.heads[_get_bucket(table, key)]
    prefetch(table.keys, index)
    prefetch(table.next_indexes, index)
    # A profile may span two cache lines.
    prefetch(table.labels, index)
    prefetch(table.labels, index + 1)
    if include_events:
        prefetch(table.events, index)
        prefetch(table.events, index + 1)


@jit_inline
def find_entity(table: EntityTable, key: np.uint64) -> int:
    """Return the index of the entity with `key`, or NO_ENTITY."""
    index = table.heads[_get_bucket(table, key)]
    while index != NO_ENTITY and table.keys[index] != key:
        index = table.next_indexes[index]
    return cast_to_int64(index)


@jit_inline
def _reset_profile(table: EntityTable, index: int) -> None:
    reset_event_statistics(table.events[index])
    reset_label_statistics(table.labels[index])


@jit_inline
def prepare_profile(table: EntityTable, key: np.uint64, update_state: bool) -> tuple[int, int]:
    """Return the indexes of the label and the event statistics of `key`, ready to be updated.

    Without `update_state`, the event statistics are a copy in the scratch profile.
    """
    index = find_entity(table, key)
    if update_state:
        index = _insert_entity(table, key) if index == NO_ENTITY else index
        return index, index
    if index == NO_ENTITY:
        _reset_profile(table, NO_ENTITY)
    else:
        table.events[NO_ENTITY] = table.events[index]
    return index, NO_ENTITY


@jit_internal
def _insert_entity(table: EntityTable, key: np.uint64) -> int:
    """Add an empty profile for `key`, and return its index."""
    header = table.header
    if header.end <= header.max_count:
        index = header.end
        header.end += 1
    else:
        index = _evict_entity(table)
    table.keys[index] = key
    _link_entity(table, index)
    _reset_profile(table, index)
    return index


@jit_inline
def _link_entity(table: EntityTable, index: int) -> None:
    bucket = _get_bucket(table, table.keys[index])
    table.next_indexes[index] = table.heads[bucket]
    table.heads[bucket] = index


@jit_inline
def _evict_entity(table: EntityTable) -> int:
    """Unlink the least recently seen entity of a sample, and return its index."""
    header = table.header
    victim = header.eviction_cursor % header.max_count + 1
    for _ in range(EVICTION_SAMPLE_SIZE):
        index = header.eviction_cursor % header.max_count + 1
        if table.events[index].last_time < table.events[victim].last_time:
            victim = index
        header.eviction_cursor += 1
    header.eviction_count += 1

    bucket = _get_bucket(table, table.keys[victim])
    previous = table.heads[bucket]
    if previous == victim:
        table.heads[bucket] = table.next_indexes[victim]
    else:
        while table.next_indexes[previous] != victim:
            previous = table.next_indexes[previous]
        table.next_indexes[previous] = table.next_indexes[victim]
    return victim


@kernel
def _link_all_entities(table: EntityTable) -> None:
    for index in range(1, table.header.end):
        _link_entity(table, index)


@kernel
def replace_label_statistics(
    table: EntityTable, keys: NDArray[np.uint64], labels: StructArray[LabelStatistics]
) -> None:
    """Reset all label statistics in `table`, and then set those of `keys` to `labels`."""
    for index in range(1, table.header.end):
        reset_label_statistics(table.labels[index])
    for index in range(len(keys)):
        table.labels[find_entity(table, keys[index])] = labels[index]
