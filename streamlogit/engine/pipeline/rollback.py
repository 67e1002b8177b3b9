"""Copies and restores the learned state: the part of the engine's state that comes from labels."""

import numpy as np
from numpy.typing import NDArray

from streamlogit.config import Settings
from streamlogit.engine.features import entity_table
from streamlogit.engine.features.plan import Group
from streamlogit.engine.features.profile import LabelStatistics
from streamlogit.engine.features.scales import Scale
from streamlogit.engine.labels import event_store, label_buffer
from streamlogit.engine.labels.event_store import Queue
from streamlogit.engine.labels.label_buffer import BufferCounts
from streamlogit.engine.labels.label_status import DISCARDED, UNLABELLED, LabelStatus
from streamlogit.engine.model import counters, guard, tree_sample
from streamlogit.engine.model.logistic_regression import Multiplier, discard_minibatch
from streamlogit.engine.pipeline import array_names
from streamlogit.engine.pipeline.state import ClassCounts, EngineState
from streamlogit.engine.pipeline.tree_persistence import NamedArrays, import_trees
from streamlogit.engine.results import EngineSnapshot
from streamlogit.errors import InputError
from streamlogit.jit.structs import (
    CopyFunction,
    StructArray,
    copy_arrays,
    export_array,
    export_struct,
    fill_array,
    import_struct,
)


def copy_learned_state(state: EngineState, copy: CopyFunction = copy_arrays) -> NamedArrays:
    """Return a copy of the learned state. The large arrays are copied by `copy`."""
    profiles = entity_table.get_profiles(state.entities)
    return {
        array_names.WEIGHTS: export_array(copy(state.model.weights)),
        array_names.MULTIPLIERS: export_array(copy_arrays(state.model.multipliers)),
        array_names.GROUPS: export_array(state.plan.groups),
        array_names.SCALES: export_array(copy_arrays(state.scales)),
        array_names.CLASS_COUNTS: export_struct(state.class_counts),
        array_names.ENTITY_KEYS: copy(profiles.keys),
        array_names.ENTITY_LABELS: export_array(copy(profiles.labels)),
        array_names.QUEUE: export_struct(state.store.queue),
        array_names.STATUSES: export_array(event_store.copy_statuses(state.store, copy)),
        array_names.BUFFER_COUNTS: export_struct(state.label_buffer.counts),
        array_names.DELAYS: export_struct(state.delays),
        array_names.CATEGORY_POSITIVES: state.categories.positive_counts.copy(),
        array_names.TREE_HEADER: export_struct(state.trees.header),
        array_names.TREE_NODES: export_array(copy_arrays(state.trees.nodes)),
        array_names.REPORTS: state.reports.reports.copy(),
        array_names.REPORTERS: export_array(copy_arrays(state.reports.reporters)),
    }


def select_learned_state(arrays: NamedArrays, prefix: str = "") -> NamedArrays:
    """Return the learned state that is in `arrays` under names that start with `prefix`."""
    names = (name for name in array_names.LEARNED_STATE if prefix + name in arrays)
    return {name: arrays[prefix + name] for name in names}


def extract_learned_state(snapshot: EngineSnapshot) -> EngineSnapshot:
    """Return the part of `snapshot` that a rollback needs."""
    arrays = select_learned_state(snapshot.arrays)
    return EngineSnapshot(snapshot.settings, arrays, range(0), snapshot.version)


def require_compatible(stored: Settings, requested: Settings) -> None:
    """Raise `InputError` if weights learned under `stored` are meaningless under `requested`."""
    for key, stored_value, value in (
        ("model.classes", list(stored.model.classes), list(requested.model.classes)),
        ("model.optimiser", stored.model.optimiser, requested.model.optimiser),
        ("features.encoding", stored.features.encoding, requested.features.encoding),
    ):
        if stored_value != value:
            raise InputError(
                f"the model was learned with {key} = {stored_value!r}, and cannot be used with"
                f" {value!r}"
            )


def load_weights(
    state: EngineState, settings: Settings, arrays: NamedArrays, stored_settings: Settings
) -> None:
    """Load the model from `arrays`. Multipliers and scales are matched by name."""
    model, groups = state.model, state.plan.groups
    weights = arrays[array_names.WEIGHTS][: len(model.weights)]
    fill_array(model.weights[: len(weights)], weights)
    model.weights[len(weights) :] = 0
    state.categories.positive_counts[:] = arrays.get(array_names.CATEGORY_POSITIVES, 0)
    import_trees(state.trees, arrays, stored_settings, settings)
    stored_groups = Group.import_array(arrays[array_names.GROUPS])
    stored_multipliers = Multiplier.import_array(arrays[array_names.MULTIPLIERS])
    model.multipliers[:] = 1.0, 0.0, 0.0
    model.multipliers[:, -1] = stored_multipliers[:, -1]
    _, new, old = np.intersect1d(groups["name"], stored_groups["name"], return_indices=True)
    model.multipliers[:, new] = stored_multipliers[:, old]
    model.multipliers["value"][:, new] *= stored_groups["scale"][old] / groups["scale"][new]
    stored_scales = Scale.import_array(arrays[array_names.SCALES])
    scales_by_name = dict(zip(stored_settings.features.numbers, stored_scales, strict=False))
    for index, name in enumerate(settings.features.numbers[: len(state.scales)]):
        if name in scales_by_name:
            state.scales[index] = scales_by_name[name]
    import_struct(state.class_counts, arrays[array_names.CLASS_COUNTS])
    if state.config.reads_mail and len(arrays.get(array_names.REPORTS, ())):
        state.reports.reports[:] = arrays[array_names.REPORTS]
        fill_array(state.reports.reporters, arrays[array_names.REPORTERS])
    if array_names.DELAYS in arrays and has_same_buckets(stored_settings, settings):
        import_struct(state.delays, arrays[array_names.DELAYS])


def has_same_buckets(first: Settings, second: Settings) -> bool:
    """Return whether both settings count silence in the same age buckets."""
    one, other = (
        s.labels and (s.labels.wait_seconds, s.labels.unlabelled) for s in (first, second)
    )
    return one == other


def roll_back(
    state: EngineState, settings: Settings, arrays: NamedArrays, stored_settings: Settings
) -> EngineState:
    """Return `state` with the learned state in `arrays`, and all later labels discarded."""
    load_weights(state, settings, arrays, stored_settings)
    discard_minibatch(state.model)
    label_statistics = LabelStatistics.import_array(arrays[array_names.ENTITY_LABELS])
    keys = arrays[array_names.ENTITY_KEYS]
    entity_table.replace_label_statistics(state.entities, keys, label_statistics)
    guard.reset_guard(state.guard)
    _discard_later_samples(state, arrays)
    state.counters.model_version += 1
    state.silence.credit = min(state.silence.credit, 0.0)

    counts = state.label_buffer.counts
    buffered_count = counts.timed_count + counts.early_count
    arrival_count = BufferCounts.import_array(arrays[array_names.BUFFER_COUNTS])["arrival_count"][0]
    buffer = label_buffer.discard_labels_since(state.label_buffer, arrival_count)
    discarded_count = buffered_count - counts.timed_count - counts.early_count
    state.counters.label_outcomes[counters.DISCARDED] += discarded_count
    store = event_store.replace_statuses(state.store, _discard_later_labels(state, arrays))
    return state._replace(store=store, label_buffer=buffer)


def _discard_later_samples(state: EngineState, arrays: NamedArrays) -> None:
    """Cancel a pending refit, and remove the events that were sampled since `arrays`."""
    sample, schedule = state.tree_sample, state.refit_schedule
    earlier_end = ClassCounts.import_array(arrays[array_names.CLASS_COUNTS])["sampled_end"][0]
    sequence_numbers = sample.entries["sequence_number"][: sample.header.row_count]
    tree_sample.keep_rows(sample, sequence_numbers < earlier_end)
    schedule.is_pending = False
    sampled_count = state.class_counts.example_counts[1] - schedule.unsampled_count
    schedule.minority_count = min(schedule.minority_count, sampled_count)


def _find_labelled(statuses: StructArray[LabelStatus]) -> NDArray[np.intp]:
    return np.flatnonzero((statuses["stage"] != UNLABELLED) & (statuses["stage"] != DISCARDED))


def _discard_later_labels(state: EngineState, arrays: NamedArrays) -> StructArray[LabelStatus]:
    """Return the stored events' statuses, without the labels that `arrays` does not have."""
    statuses = event_store.copy_statuses(state.store)
    earlier_oldest = Queue.import_array(arrays[array_names.QUEUE])["oldest"][0]
    expired_count = int(state.store.queue.oldest - earlier_oldest)
    earlier = LabelStatus.import_array(arrays[array_names.STATUSES])[expired_count:]
    kept = _find_labelled(earlier[: len(statuses) if expired_count >= 0 else 0])
    discarded_count = max(len(_find_labelled(statuses)) - len(kept), 0)
    state.counters.label_outcomes[counters.DISCARDED] += discarded_count
    statuses["stage"][statuses["stage"] != UNLABELLED] = DISCARDED
    for field in ("stage", "label"):
        statuses[field][kept] = earlier[field][kept]
    return statuses
