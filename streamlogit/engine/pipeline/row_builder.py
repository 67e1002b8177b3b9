"""Packs an event of a batch into a row, with the values of its entities' profiles."""

import math

import numpy as np

from streamlogit.engine.batch import (
    MAX_BODY_BYTES,
    MAX_CATEGORY_BYTES,
    MAX_TEXT_BYTES,
    NO_LABEL,
    EventBatch,
)
from streamlogit.engine.features import category_table, entity_table, links, profile, travel
from streamlogit.engine.features.category_table import CATEGORY_VALUE_NAMES
from streamlogit.engine.features.layout import (
    AMOUNT,
    HOUR,
    LINEAR_MARGIN,
    TREE_MARGIN,
    WEEKDAY,
    RowLayout,
)
from streamlogit.engine.features.row import MAX_ROW_TEXT_BYTES, Row, get_row, set_body_size
from streamlogit.engine.labels import id_index
from streamlogit.engine.labels.clock import (
    DAY_SECONDS,
    convert_to_elapsed,
    is_far_ahead,
    resolve_time,
)
from streamlogit.engine.pipeline import mail
from streamlogit.engine.pipeline.state import KEY_RING_SIZE, EngineState
from streamlogit.jit.decorators import cast_to_int64, jit_inline, jit_internal
from streamlogit.jit.hashing import GOLDEN, hash_bytes, mix_hash
from streamlogit.jit.memory import CACHE_LINE_BYTES, copy_bytes, prefetch, prefetch_range

MAX_FLOAT32 = 3.4e38
PREFETCH_ROWS = 3
EPOCH_WEEKDAY = 3  # 1970-01-01 was a Thursday, and Monday is 0.
TILE_ROWS = 8  # The batch's own columns are prefetched in tiles of this many rows.


@jit_inline
def get_event_time(events: EventBatch, row_index: int) -> float:
    return resolve_time(events.times[row_index], events.arrival_times[row_index])


@jit_inline
def get_id_hash(state: EngineState, row_index: int) -> np.uint64:
    return np.uint64(state.key_ring[row_index % KEY_RING_SIZE, -1])


@jit_inline
def _add_float(digest: np.uint64, value: float) -> np.uint64:
    bits = np.uint64(1) if math.isnan(value) else np.float64(value).view(np.uint64)
    return _add_word(digest, bits)


@jit_inline
def _add_word(digest: np.uint64, word: np.uint64) -> np.uint64:
    return np.uint64((digest ^ word ^ (word >> np.uint64(32))) * GOLDEN + np.uint64(1))


@jit_inline
def compute_field_hash(state: EngineState, events: EventBatch, row_index: int) -> int:
    """Return a nonzero 32-bit hash of an event's time, amount and feature fields."""
    layout, keys, texts = state.plan.layout, state.key_ring[row_index % KEY_RING_SIZE], events.texts
    digest = _add_float(_add_float(GOLDEN, events.times[row_index]), events.amounts[row_index])
    for column in range(events.numbers.shape[1]):
        digest = _add_float(digest, events.numbers[row_index, column])
    for column in range(layout.entity_count):
        digest = _add_word(digest, events.entities[row_index, column])
    for column in range(layout.category_count):
        digest = _add_word(digest, keys[column])
    for column in range(layout.text_count):
        start, end = texts.starts[row_index, column], texts.ends[row_index, column]
        digest = _add_word(digest, hash_bytes(texts.data, start, min(end, start + MAX_BODY_BYTES)))
    return max(cast_to_int64(mix_hash(digest, 0) >> np.uint64(32)), 1)


@jit_inline
def build_row(state: EngineState, events: EventBatch, row_index: int, update_profiles: bool) -> Row:
    """Pack an event into the scratch row, after `prefetch_rows` has hashed its keys."""
    layout, row = state.plan.layout, get_row(state.row_bytes, 0)
    keys, time = state.key_ring[row_index % KEY_RING_SIZE], get_event_time(events, row_index)
    row.words[0] = 0
    row.id, row.delayed_label, row.label_delay = keys[-1], NO_LABEL, 0.0
    row.event_time, row.arrival_time = time, state.clock.elapsed
    row.time, row.is_far_ahead = (
        convert_to_elapsed(state.clock, time),
        is_far_ahead(state.clock, time),
    )
    row.amount = _clip_to_float32(events.amounts[row_index])
    for column in range(layout.number_count):
        row.values[layout.first_number + column] = _clip_to_float32(
            events.numbers[row_index, column]
        )
    for column in range(layout.entity_count):
        row.keys[column] = events.entities[row_index, column]
    for column in range(layout.category_count):
        row.keys[layout.entity_count + column] = keys[column]

    end, body_start = layout.text_offset, 0
    for column in range(layout.text_count):
        start = cast_to_int64(events.texts.starts[row_index, column])
        stop = cast_to_int64(events.texts.ends[row_index, column])
        if state.config.reads_mail and column == layout.text_count + mail.BODY:
            start, stop = mail.select_body(state, events.texts, row_index)
            body_start = start
        capacity = min(MAX_TEXT_BYTES, MAX_ROW_TEXT_BYTES - (end - layout.text_offset))
        length = min(stop - start, capacity)
        end = copy_bytes(row.bytes, end, events.texts.data, start, start + length)
        row.values[layout.first_length + column] = length
    if state.config.reads_mail:
        end = mail.append_trailer(state, row, end, events.texts, (row_index, body_start))
    set_body_size(row, end, 0)

    _set_event_values(layout, row)
    point = math.nan, math.nan, math.nan
    if layout.latitude_column >= 0:
        numbers = events.numbers[row_index]
        point = travel.convert_to_point(
            numbers[layout.latitude_column], numbers[layout.longitude_column]
        )
    if layout.entity_count:
        read_profiles(state, row, point, update_profiles)
        _read_links(state, row, update_profiles)
    _read_categories(state, row, update_profiles)
    return row


@jit_inline
def prefetch_rows(state: EngineState, events: EventBatch, row_index: int, hashed_count: int) -> int:
    """Hash the keys of the rows after `row_index`, and prefetch what they will look up.

    The first `hashed_count` rows are already hashed. Returns the new count.
    """
    if row_index % TILE_ROWS == 0 and row_index + 2 * TILE_ROWS < len(events.times):
        _prefetch_tile(state.plan.layout, events, row_index + 2 * TILE_ROWS)
    while hashed_count < min(row_index + PREFETCH_ROWS + 3, len(events.times)):
        _hash_keys(state, events, hashed_count)
        hashed_count += 1
    next_index, salts = row_index + PREFETCH_ROWS, state.plan.entity_salts
    if next_index < hashed_count:
        for entity_index in range(len(salts)):
            key = mix_hash(salts[entity_index], events.entities[next_index, entity_index])
            entity_table.prefetch_profile(state.entities, key, True)
        for depth in range(PREFETCH_ROWS):
            tag = id_index.get_tag(get_id_hash(state, next_index - depth))
            id_index.prefetch_link(state.store.ids, tag, depth)
    return hashed_count


@jit_inline
def _prefetch_tile(layout: RowLayout, events: EventBatch, start: int) -> None:
    end, categories = start + TILE_ROWS, events.categories
    prefetch(events.times, start)
    prefetch(events.arrival_times, start)
    prefetch(events.amounts, start)
    prefetch(events.labels, start)
    prefetch(events.ids.starts, start)
    prefetch(events.ids.ends, start)
    prefetch_range(events.numbers, start * layout.number_count, end * layout.number_count)
    prefetch_range(events.entities, start * layout.entity_count, end * layout.entity_count)
    prefetch_range(categories.starts, start * layout.category_count, end * layout.category_count)
    prefetch_range(categories.ends, start * layout.category_count, end * layout.category_count)


@jit_inline
def _hash_keys(state: EngineState, events: EventBatch, row_index: int) -> None:
    plan, weights, keys = state.plan, state.model.weights, state.key_ring[row_index % KEY_RING_SIZE]
    ids, categories, index = events.ids, events.categories, np.uint64(row_index)
    for column in range(len(plan.category_salts)):
        start = categories.starts[index, column]
        end = min(categories.ends[index, column], start + MAX_CATEGORY_BYTES)
        prefetch(categories.data, start + 2 * CACHE_LINE_BYTES)
        key = keys[column] = hash_bytes(categories.data, start, end)
        slot = mix_hash(plan.category_salts[column], key) & plan.slot_mask
        prefetch(weights, slot * np.uint64(weights.shape[1]))
    for column in range(len(plan.entity_salts)):
        key = mix_hash(plan.entity_salts[column], events.entities[index, column])
        entity_table.prefetch_bucket(state.entities, key)
    prefetch(ids.data, ids.starts[index, 0] + 2 * CACHE_LINE_BYTES)
    key = keys[-1] = hash_bytes(ids.data, ids.starts[index, 0], ids.ends[index, 0])
    id_index.prefetch_bucket(state.store.ids, id_index.get_tag(key))


@jit_inline
def get_profile_key(state: EngineState, row: Row, entity_index: int) -> np.uint64:
    return mix_hash(state.plan.entity_salts[entity_index], row.keys[entity_index])


@jit_inline
def get_profile_start(layout: RowLayout, entity_index: int) -> int:
    """Return the index of an entity's first value in a row."""
    return layout.first_profile + entity_index * profile.VALUE_COUNT


@jit_inline
def _set_event_values(layout: RowLayout, row: Row) -> None:
    values, amount_index = row.values[layout.first_event_value :], layout.amount_number_index
    values[AMOUNT] = (
        row.amount if amount_index < 0 else row.values[layout.first_number + amount_index]
    )
    day = np.floor(row.event_time / DAY_SECONDS) if layout.has_calendar else math.nan
    values[HOUR] = np.floor((row.event_time - day * DAY_SECONDS) / 3600)
    values[WEEKDAY] = day + EPOCH_WEEKDAY - 7 * np.floor((day + EPOCH_WEEKDAY) / 7)
    values[TREE_MARGIN] = values[LINEAR_MARGIN] = math.nan


@jit_internal
def read_profiles(state: EngineState, row: Row, point: travel.Point, update_state: bool) -> None:
    """Write the profile values of `row` at `point`. With `update_state`, also add it to them."""
    layout, table = state.plan.layout, state.entities
    amount = row.values[layout.first_event_value + AMOUNT]
    for entity_index in range(layout.entity_count):
        values = row.values[get_profile_start(layout, entity_index) :]
        if not row.keys[entity_index]:
            for index in range(profile.VALUE_COUNT):
                values[index] = math.nan
            continue
        key = get_profile_key(state, row, entity_index)
        label_index, event_index = entity_table.prepare_profile(table, key, update_state)
        statistics = table.events[event_index]
        profile.observe_event(statistics, table.labels[label_index], row.time, amount, values)
        travel.observe_location(statistics, row.time, point, values)


@jit_inline
def _read_links(state: EngineState, row: Row, update_state: bool) -> None:
    for index, link in enumerate(state.plan.links):
        keys = row.keys[link.first_column], row.keys[link.second_column]
        values = row.values[state.plan.layout.first_link_value + index * links.LINK_VALUE_COUNT :]
        links.observe_link(state.entities, link.salt, keys, row.time, update_state, values)


@jit_inline
def get_category_table_key(state: EngineState, row: Row, category_index: int) -> np.uint64:
    key = row.keys[state.plan.layout.entity_count + category_index]
    return mix_hash(state.plan.category_salts[category_index], key)


@jit_inline
def _read_categories(state: EngineState, row: Row, update_state: bool) -> None:
    layout, table = state.plan.layout, state.categories
    amount = row.values[layout.first_event_value + AMOUNT]
    for index in range(layout.described_category_count):
        key = get_category_table_key(state, row, index)
        values = row.values[layout.first_category_value + index * len(CATEGORY_VALUE_NAMES) :]
        category_table.read_category(table, key, amount, values)
        if update_state:
            category_table.add_category_event(table, state.plan.category_salts[index], key, amount)


@jit_inline
def _clip_to_float32(value: float) -> float:
    return value if math.isnan(value) else min(max(value, -MAX_FLOAT32), MAX_FLOAT32)


@jit_inline
def count_missing_fields(state: EngineState, row: Row) -> None:
    layout, counts = state.plan.layout, state.missing_counts
    key_count = layout.entity_count + layout.category_count
    for column in range(layout.number_count):
        counts[column] += math.isnan(row.values[layout.first_number + column])
    for column in range(key_count):
        counts[layout.number_count + column] += row.keys[column] == 0
    for column in range(layout.text_count):
        is_empty = row.values[layout.first_length + column] == 0
        counts[layout.number_count + key_count + column] += is_empty
