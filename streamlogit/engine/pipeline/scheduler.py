"""Runs the tasks that become due between rows: timed labels, silence, expiry and guard checks.

Kernels cannot allocate. When that is needed they return a status, and resume from the same row once
Python has handled it. So every task runs at a fixed row, however the input is cut into batches.
"""

import math

from streamlogit.engine.batch import NO_LABEL
from streamlogit.engine.features import entity_table, profile
from streamlogit.engine.features.row import Row, copy_row, get_row
from streamlogit.engine.labels import event_store, label_buffer
from streamlogit.engine.labels.delay_distribution import BUCKET_COUNT
from streamlogit.engine.labels.event_store import get_stored_row
from streamlogit.engine.labels.paged_buffer import MAX_RESIDENT_PAGES
from streamlogit.engine.labels.silence_clock import MAX_LAG_WAITS
from streamlogit.engine.model import counters, guard
from streamlogit.engine.model.refit_schedule import is_switch_due
from streamlogit.engine.model.tree_sample import is_sample_full
from streamlogit.engine.pipeline.label_handler import (
    CARRIED,
    apply_stored_label,
    deliver_feedback,
    expire_event,
)
from streamlogit.engine.pipeline.row_builder import (
    get_profile_key,
    get_profile_start,
    read_profiles,
)
from streamlogit.engine.pipeline.silence import advance_silence
from streamlogit.engine.pipeline.state import EngineState, get_label_horizon, get_predicted_score
from streamlogit.engine.pipeline.training import counts_silence, predict_row
from streamlogit.engine.pipeline.tree_training import begin_refit_if_due
from streamlogit.engine.policy.threshold import get_guard_threshold
from streamlogit.jit.decorators import cast_to_int64, jit_inline, jit_internal, kernel

# Kernel statuses.
DONE, NEEDS_CAPACITY, NEEDS_PAGE_RELEASE, GENERATION_ENDED, GUARD_TRIPPED, DESIGN_IS_FULL = range(6)
REFIT_STARTED, REFIT_IS_DUE = range(6, 8)


@jit_internal
def process_due_tasks(state: EngineState, is_between_labels: bool) -> int:
    """Run every due task, or stop at one that needs Python. Return the kernel status."""
    guard_state = state.guard.state
    while True:
        if guard.is_check_due(guard_state):
            _check_canary(state)
        if guard.should_trip(guard_state):
            return GUARD_TRIPPED
        if guard.is_generation_over(guard_state):
            return GENERATION_ENDED
        if not _has_capacity(state):
            return NEEDS_CAPACITY
        if state.store.paging.resident_count > MAX_RESIDENT_PAGES:
            return NEEDS_PAGE_RELEASE
        if not _process_next_task(state, is_between_labels):
            return DONE if is_between_labels else _check_refit(state)


@jit_inline
def _check_refit(state: EngineState) -> int:
    if not len(state.trees.nodes) or state.control.is_frozen or state.config.locks_weights:
        return DONE
    if is_switch_due(state.refit_schedule, state.clock.elapsed, state.counters.event_count):
        return REFIT_IS_DUE
    return REFIT_STARTED if begin_refit_if_due(state) else DONE


@jit_inline
def _has_capacity(state: EngineState) -> bool:
    layout = state.plan.layout
    return (
        entity_table.has_capacity(state.entities, layout.max_new_profiles)
        and not is_sample_full(state.tree_sample)
        and event_store.has_capacity(state.store, layout.max_row_size)
        and not label_buffer.is_full(state.label_buffer)
    )


@jit_inline
def _process_next_task(state: EngineState, is_between_labels: bool) -> bool:
    """Run one due task, and return whether there was one."""
    config, store, queue = state.config, state.store, state.store.queue
    is_expiring = event_store.is_over_limit(queue, config.max_stored_events)
    if config.waits_for_labels:
        is_label_due = label_buffer.is_label_due(state.label_buffer, state.clock.now)
        is_delayed_label_due = _is_delayed_label_due(state, state.clock.elapsed)
        is_between_labels |= is_label_due or is_delayed_label_due
        may_advance = counts_silence(state) and not is_delayed_label_due
        if may_advance and advance_silence(state, is_between_labels):
            return True
        if is_label_due:
            deliver_feedback(state, label_buffer.pop_timed_label(state.label_buffer))
            return True
        min_time = state.clock.elapsed - config.wait
        expired_count = label_buffer.expire_early_labels(state.label_buffer, min_time)
        state.counters.label_outcomes[counters.UNKNOWN] += expired_count
        is_expiring = is_expiring or (not is_between_labels and _has_oldest_waited(state))
        if is_delayed_label_due or (is_expiring and queue.next_delayed == queue.oldest):
            _deliver_delayed_label(state)
            return True
    if is_expiring:
        if queue.oldest + 2 < queue.end:
            _prefetch_expiry(state, get_stored_row(store, queue.oldest + 1), queue.oldest + 2)
        if config.waits_for_labels:
            expire_event(state, queue.oldest)
        event_store.remove_oldest(store)
    return is_expiring


@jit_inline
def _is_delayed_label_due(state: EngineState, time: float) -> bool:
    store, sequence_number = state.store, state.store.queue.next_delayed
    if sequence_number == store.queue.end:
        return False
    delay = get_stored_row(store, sequence_number).label_delay
    return event_store.get_reference_row(store, sequence_number).time + delay <= time


@jit_inline
def _deliver_delayed_label(state: EngineState) -> None:
    queue = state.store.queue
    label = cast_to_int64(get_stored_row(state.store, queue.next_delayed).delayed_label)
    queue.next_delayed += 1
    if label != NO_LABEL:
        apply_stored_label(state, queue.next_delayed - 1, label, CARRIED, label_buffer.NO_REPORTER)


@jit_inline
def _has_oldest_waited(state: EngineState) -> bool:
    queue, silence = state.store.queue, state.silence
    if queue.oldest == queue.end:
        return False
    if counts_silence(state):
        # While a backlog of labels is being read, any stored event may still get one.
        max_lag = state.config.wait * (MAX_LAG_WAITS if silence.is_stalled else 0.0)
        age = state.clock.elapsed - event_store.get_wait_start(state.store, queue.oldest)
        has_aged = queue.oldest < silence.cursors[BUCKET_COUNT - 1]
        return bool(has_aged and age >= state.config.wait + max_lag)
    wait_start = event_store.get_wait_start(state.store, queue.oldest)
    return wait_start + state.config.wait <= get_label_horizon(state)


@jit_inline
def _prefetch_expiry(state: EngineState, next_row: Row, later_sequence_number: int) -> None:
    """Prefetch what the next two events to expire will look up."""
    later_row = get_stored_row(state.store, later_sequence_number)
    event_store.prefetch_expiry(state.store, later_row)
    for index in range(state.plan.layout.entity_count if later_row.body_size else 0):
        entity_table.prefetch_bucket(state.entities, get_profile_key(state, later_row, index))
        entity_table.prefetch_profile(
            state.entities, get_profile_key(state, next_row, index), False
        )


@jit_internal
def _check_canary(state: EngineState) -> None:
    """Score the next canary with the current label statistics, and record whether it is positive.

    It keeps its other profile values: with current ones, it would be a repeat of itself.
    """
    row, canary = get_row(state.row_bytes, 0), guard.get_next_canary(state.guard)
    copy_row(canary, row)
    row.time = state.clock.elapsed
    read_profiles(state, row, (math.nan, math.nan, math.nan), False)
    for entity_index in range(state.plan.layout.entity_count):
        start = get_profile_start(state.plan.layout, entity_index)
        for index in range(profile.VALUE_COUNT):
            if not profile.depends_on_labels(index):
                row.values[start + index] = canary.values[start + index]
    predict_row(state, row, False)
    is_positive = get_predicted_score(state) >= get_guard_threshold(state.threshold)
    guard.record_check(state.guard.state, is_positive)


@kernel
def flush_labels(state: EngineState) -> None:
    """Apply every timed and delayed label now. Only for a batch fit, which takes no steps."""
    while _is_delayed_label_due(state, math.inf):
        _deliver_delayed_label(state)
    buffer = state.label_buffer
    while label_buffer.is_label_due(buffer, math.inf) and not label_buffer.is_full(buffer):
        deliver_feedback(state, label_buffer.pop_timed_label(buffer))
