"""Converts the engine's state to named arrays and back, from any released format version."""

from collections.abc import Iterable

import numpy as np

from streamlogit.config import Settings
from streamlogit.engine.batch import NO_ACTION
from streamlogit.engine.features import entity_table
from streamlogit.engine.features.category_table import CategoryStatistics
from streamlogit.engine.features.entity_table import EntityTable, Profiles
from streamlogit.engine.features.name_index import FeatureName
from streamlogit.engine.features.profile import EventStatistics, LabelStatistics
from streamlogit.engine.features.row_converter import (
    RowConverter,
    convert_rows,
    create_row_converter,
    match_names,
)
from streamlogit.engine.labels import event_store, label_buffer
from streamlogit.engine.labels.event_store import EventStore
from streamlogit.engine.labels.label_buffer import BufferedLabel, LabelBuffer
from streamlogit.engine.labels.label_status import LabelStatus
from streamlogit.engine.labels.paged_buffer import PagedBuffer
from streamlogit.engine.model.logistic_regression import discard_minibatch
from streamlogit.engine.pipeline import array_names
from streamlogit.engine.pipeline.rollback import (
    copy_learned_state,
    has_same_buckets,
    load_weights,
)
from streamlogit.engine.pipeline.row_loader import load_rows
from streamlogit.engine.pipeline.state import EngineState, create_state, list_counted_fields
from streamlogit.engine.pipeline.tree_persistence import NamedArrays, export_sample, import_sample
from streamlogit.engine.results import EngineSnapshot
from streamlogit.jit.structs import (
    CopyFunction,
    copy_arrays,
    export_array,
    export_struct,
    import_struct,
)


def count_large_array_bytes(state: EngineState) -> int:
    """Return the size of the arrays that `export_state` passes to its `copy`."""
    queue = state.store.queue
    arrays = state.model.weights, *entity_table.get_profiles(state.entities), *state.tree_sample[1:]
    status_bytes = int(queue.end - queue.oldest) * LabelStatus.dtype.itemsize
    return status_bytes + sum(int(array.nbytes) for array in arrays)


def export_state(state: EngineState, copy: CopyFunction) -> NamedArrays:
    """Return a copy of `state`, without the stored rows. The large arrays are copied by `copy`."""
    model, store = state.model, state.store
    timed_labels, early_labels = label_buffer.copy_labels(state.label_buffer)
    batch_slots = model.batch_slots[: model.batch.slot_count].copy()
    event_statistics = entity_table.get_profiles(state.entities).events
    return {
        **copy_learned_state(state, copy),
        **export_sample(state.tree_sample, array_names.TREE_SAMPLE, copy),
        array_names.REFIT_SCHEDULE: export_struct(state.refit_schedule),
        array_names.CATEGORIES: export_array(copy_arrays(state.categories.entries)),
        array_names.CATEGORY_CODES: state.categories.code_counts.copy(),
        array_names.CONTROL: export_struct(state.control),
        array_names.CLOCK: export_struct(state.clock),
        array_names.SILENCE: export_struct(state.silence),
        array_names.THRESHOLD: export_struct(state.threshold),
        array_names.COUNTERS: export_struct(state.counters),
        array_names.ENTITY_HEADER: export_struct(state.entities.header),
        array_names.ENTITY_EVENTS: export_array(copy(event_statistics)),
        array_names.EXPIRED_IDS: store.expired_ids.copy(),
        array_names.EXPIRED_EVENTS: store.expired_events.copy(),
        array_names.UNREPORTED_IDS: store.unreported_ids.copy(),
        array_names.TIMED_LABELS: export_array(timed_labels),
        array_names.EARLY_LABELS: export_array(early_labels),
        array_names.BATCH: export_struct(model.batch),
        array_names.BATCH_SLOTS: batch_slots,
        array_names.BATCH_GROUPS: model.batch_groups[batch_slots],
        array_names.BATCH_GRADIENT: model.batch_gradient[batch_slots],
        array_names.GUARD_STATE: export_struct(state.guard.state),
        array_names.COLLECTED_CANARIES: state.guard.collected_rows.copy(),
        array_names.ACTIVE_CANARIES: state.guard.active_rows.copy(),
        array_names.FEATURE_NAMES: export_array(copy_arrays(state.names)),
        array_names.MISSING_COUNTS: state.missing_counts.copy(),
    }


def has_same_model(stored: Settings, requested: Settings) -> bool:
    """Return whether a minibatch and the guard's copies stay valid under `requested`."""
    return stored.features == requested.features and stored.model == requested.model


def needs_silence_restart(snapshot: EngineSnapshot, settings: Settings) -> bool:
    return array_names.SILENCE not in snapshot.arrays or not has_same_buckets(
        snapshot.settings, settings
    )


def import_state(
    snapshot: EngineSnapshot,
    rows: Iterable[bytes | memoryview],
    settings: Settings,
    row_buffer: PagedBuffer,
) -> EngineState:
    """Return the state in `snapshot`, adapted to `settings`. `rows` are its stored rows' bytes."""
    arrays, stored = snapshot.arrays, snapshot.settings
    state = create_state(settings, row_buffer)
    converter = create_row_converter(stored, snapshot.version, settings)
    import_struct(state.control, arrays[array_names.CONTROL])
    import_struct(state.clock, arrays[array_names.CLOCK])
    import_struct(state.counters, arrays[array_names.COUNTERS])
    if snapshot.version == 1:
        state.clock.mean_seconds_per_row = state.clock.recent_seconds_per_row
    else:
        state.categories.entries[:] = CategoryStatistics.import_array(
            arrays[array_names.CATEGORIES]
        )
        state.categories.code_counts[:] = arrays[array_names.CATEGORY_CODES]
        import_sample(state.tree_sample, array_names.TREE_SAMPLE, arrays, stored, settings)
    if not needs_silence_restart(snapshot, settings):
        import_struct(state.silence, arrays[array_names.SILENCE])
    if stored.threshold == settings.threshold:
        import_struct(state.threshold, arrays[array_names.THRESHOLD])
    load_weights(state, settings, arrays, stored)
    if has_same_model(stored, settings):
        _import_minibatch(state, arrays)
        _import_refit_schedule(state, snapshot)
    else:
        discard_minibatch(state.model)
    _import_guard(state, arrays, converter, has_same_model(stored, settings))

    state.names[:] = FeatureName.import_array(arrays[array_names.FEATURE_NAMES])
    state.names["source_index"] = converter.source_indexes[state.names["source_index"]]
    old_indexes = match_names(list_counted_fields(settings), list_counted_fields(stored))
    missing_counts = arrays[array_names.MISSING_COUNTS]
    is_same_order = list_counted_fields(settings) == list_counted_fields(stored)
    state.missing_counts[:] = (
        missing_counts if is_same_order else np.append(missing_counts, 0)[old_indexes]
    )
    return state._replace(
        entities=_import_entities(state, arrays),
        label_buffer=_import_label_buffer(state, snapshot),
        store=_import_event_store(state, snapshot, rows, converter, row_buffer),
    )


def _import_minibatch(state: EngineState, arrays: NamedArrays) -> None:
    model, slots = state.model, arrays[array_names.BATCH_SLOTS]
    import_struct(model.batch, arrays[array_names.BATCH])
    model.batch_slots[: len(slots)] = slots
    model.batch_groups[slots] = arrays[array_names.BATCH_GROUPS]
    model.batch_gradient[slots] = arrays[array_names.BATCH_GRADIENT]


def _import_refit_schedule(state: EngineState, snapshot: EngineSnapshot) -> None:
    schedule = state.refit_schedule
    if snapshot.version > 1:
        import_struct(schedule, snapshot.arrays[array_names.REFIT_SCHEDULE])
    else:  # The earlier examples are not in the sample.
        schedule.unsampled_count = float(state.class_counts.example_counts[:2].min())


def _import_guard(
    state: EngineState, arrays: NamedArrays, converter: RowConverter, keeps_copies: bool
) -> None:
    guard, is_enabled = state.guard, bool(state.guard.state.is_enabled)
    import_struct(guard.state, arrays[array_names.GUARD_STATE])
    guard.state.is_enabled = is_enabled
    guard.state.has_good_state &= keeps_copies
    guard.state.active_count *= is_enabled
    convert_rows(converter, arrays[array_names.COLLECTED_CANARIES], guard.collected_rows)
    convert_rows(converter, arrays[array_names.ACTIVE_CANARIES], guard.active_rows)
    guard.state.collected_count *= is_enabled


def _import_entities(state: EngineState, arrays: NamedArrays) -> EntityTable:
    header = state.entities.header
    max_count = int(header.max_count)
    import_struct(header, arrays[array_names.ENTITY_HEADER])
    header.max_count = max_count
    keys = arrays[array_names.ENTITY_KEYS]
    events = EventStatistics.import_array(arrays[array_names.ENTITY_EVENTS])
    labels = LabelStatistics.import_array(arrays[array_names.ENTITY_LABELS])
    if (excess_count := len(keys) - max_count) > 0:
        recent = np.argsort(events["last_time"], kind="stable")[excess_count:]
        keys, events, labels = keys[recent], events[recent], labels[recent]
        header.eviction_count += excess_count
    return entity_table.create_entity_table(header, Profiles(keys, events, labels))


def _import_label_buffer(state: EngineState, snapshot: EngineSnapshot) -> LabelBuffer:
    counts, arrays = state.label_buffer.counts, snapshot.arrays
    import_struct(counts, arrays[array_names.BUFFER_COUNTS])
    timed = BufferedLabel.import_array(arrays[array_names.TIMED_LABELS])
    early = BufferedLabel.import_array(arrays[array_names.EARLY_LABELS])
    if snapshot.version == 1:
        timed["action"] = early["action"] = NO_ACTION
    return label_buffer.create_label_buffer(counts, timed, early)


def _import_event_store(
    state: EngineState,
    snapshot: EngineSnapshot,
    rows: Iterable[bytes | memoryview],
    converter: RowConverter,
    row_buffer: PagedBuffer,
) -> EventStore:
    arrays = snapshot.arrays
    statuses = LabelStatus.import_array(arrays[array_names.STATUSES])
    store = event_store.create_event_store(row_buffer, len(statuses))
    queue = store.queue
    import_struct(queue, arrays[array_names.QUEUE])
    store = event_store.replace_statuses(store, statuses)
    store.expired_ids[:] = arrays[array_names.EXPIRED_IDS]
    store.expired_events[:] = arrays.get(array_names.EXPIRED_EVENTS, 0)
    store.unreported_ids[:] = arrays.get(array_names.UNREPORTED_IDS, 0)
    queue.end, queue.stop_position = queue.oldest, queue.start_position
    row_buffer.set_start(int(queue.start_position))
    return load_rows(state._replace(store=store), row_buffer, converter, rows, snapshot.waiting)
