"""The kernels that take a batch of events or labels through the engine, row by row."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamlogit.engine.batch import ALLOW, NO_LABEL, NO_RULE, EventBatch, LabelBatch
from streamlogit.engine.features.name_index import sample_names
from streamlogit.engine.features.row import (
    MAX_CAUSES,
    Cause,
    Row,
    copy_cause,
    get_cause,
    get_cause_count,
    get_probability_index,
)
from streamlogit.engine.labels import label_buffer
from streamlogit.engine.labels.clock import is_older_than, tick_clock
from streamlogit.engine.labels.event_store import find_event, get_stored_row
from streamlogit.engine.labels.id_index import NOT_FOUND
from streamlogit.engine.model.counters import count_decision
from streamlogit.engine.pipeline import admission, mail, row_builder
from streamlogit.engine.pipeline.attribution import add_report_cause, find_causes
from streamlogit.engine.pipeline.design_matrix import append_design_row, has_design_capacity
from streamlogit.engine.pipeline.label_handler import deliver_feedback
from streamlogit.engine.pipeline.row_builder import TILE_ROWS
from streamlogit.engine.pipeline.scheduler import DESIGN_IS_FULL, DONE, process_due_tasks
from streamlogit.engine.pipeline.state import EngineState, get_predicted_score
from streamlogit.engine.pipeline.training import predict_row
from streamlogit.engine.policy.actions import apply_rules, set_action_by_score
from streamlogit.engine.policy.threshold import get_threshold, update_threshold
from streamlogit.engine.results import DesignMatrix, create_design_matrix
from streamlogit.jit.decorators import cast_to_int64, jit_inline, kernel
from streamlogit.jit.memory import prefetch
from streamlogit.jit.structs import StructArray

# Feature names are sampled from all of the first events, and then from one in this many.
NAME_SAMPLING_WARM_UP, NAME_SAMPLING_INTERVAL = 10_000, 32


class OutputBuffers(NamedTuple):
    """The columns of a `DecisionBatch`, with causes in place of reasons."""

    scores: NDArray[np.float64]
    flags: NDArray[np.bool_]
    thresholds: NDArray[np.float64]
    models: NDArray[np.int64]
    ready: NDArray[np.bool_]
    duplicates: NDArray[np.bool_]
    probabilities: NDArray[np.float64]
    causes: StructArray[Cause]  # (rows, MAX_CAUSES), not set for allowed rows
    actions: NDArray[np.int8]
    holdouts: NDArray[np.bool_]
    rule_indexes: NDArray[np.int16]


class ScoringTask(NamedTuple):
    events: EventBatch
    outputs: OutputBuffers
    design: DesignMatrix  # If it has rows, events are encoded into it and not scored.
    values: NDArray[np.float32]  # (rows, values): the first values of each row, as it was scored


def create_task(events: EventBatch, class_count: int, value_count: int = 0) -> ScoringTask:
    row_count = events.row_count
    outputs = OutputBuffers(
        np.empty(row_count),
        np.empty(row_count, np.bool_),
        np.empty(row_count),
        np.empty(row_count, np.int64),
        np.empty(row_count, np.bool_),
        np.empty(row_count, np.bool_),
        np.empty((row_count, class_count)),
        Cause.create_array(row_count, MAX_CAUSES),
        np.empty(row_count, np.int8),
        np.empty(row_count, np.bool_),
        np.empty(row_count, np.int16),
    )
    return ScoringTask(
        events,
        outputs,
        create_design_matrix(0, 0),
        np.full((row_count, value_count), np.nan, np.float32),
    )


@kernel
def process_events(
    state: EngineState, task: ScoringTask, label_delay: float, update_state: bool, row_index: int
) -> tuple[int, int]:
    """Score the events of `task` from `row_index` on. With `update_state`, also learn from them.

    Returns the index of the next row and the kernel status.
    """
    events, hashed_count = task.events, row_index
    while True:
        status = process_due_tasks(state, False) if update_state else DONE
        if status != DONE or row_index == len(events.times):
            return row_index, status
        if len(task.design.ends) and not has_design_capacity(
            task.design, state.features, row_index
        ):
            return row_index, DESIGN_IS_FULL
        hashed_count = row_builder.prefetch_rows(state, events, row_index, hashed_count)
        _process_event(state, task, row_index, label_delay, update_state)
        row_index += 1


@kernel
def process_labels(state: EngineState, labels: LabelBatch, row_index: int) -> tuple[int, int]:
    """Apply or buffer `labels` from `row_index` on. Returns the next index and the status."""
    while True:
        status = process_due_tasks(state, True)
        if status != DONE or row_index == len(labels.times):
            return row_index, status
        label, action = labels.labels[row_index], labels.actions[row_index]
        feedback = (
            labels.ids[row_index],
            cast_to_int64(label),
            cast_to_int64(action),
            labels.reporters[row_index],
        )
        time = labels.times[row_index]
        if math.isnan(time) or time <= state.clock.now:
            deliver_feedback(state, feedback)
        else:
            label_buffer.push_timed_label(state.label_buffer, time, feedback)
        row_index += 1


@jit_inline
def _process_event(
    state: EngineState, task: ScoringTask, row_index: int, label_delay: float, update_state: bool
) -> None:
    events, config = task.events, state.config
    label, action = (
        cast_to_int64(events.labels[row_index]),
        cast_to_int64(events.actions[row_index]),
    )
    time, field_hash, previous = row_builder.get_event_time(events, row_index), 0, NOT_FOUND
    if update_state:
        key = row_builder.get_id_hash(state, row_index)
        field_hash = row_builder.compute_field_hash(state, events, row_index)
        previous = find_event(state.store, key)
        if previous != NOT_FOUND:
            stored = get_stored_row(state.store, previous)
            if admission.is_duplicate(state, stored, events, row_index, field_hash):
                _repeat_decision(stored, task, row_index)
                admission.admit_duplicate(state, previous, label, action, label_delay)
                return
        elif admission.is_in_history(state, key, time):
            state.counters.duplicate_count += 1
            update_state = False
    if update_state:
        tick_clock(state.clock, time, config.wait)

    # A backfilled event would distort the profiles, which describe the present.
    is_stale = config.waits_for_labels and is_older_than(state.clock, time, config.wait)
    update_profiles = update_state and not (is_stale and label == NO_LABEL)
    row, has_outlier = row_builder.build_row(state, events, row_index, update_profiles), True
    row.field_hash = field_hash
    if len(task.design.ends):
        append_design_row(state, row, task.design, row_index)
    else:
        has_outlier = predict_row(state, row, False)
    _decide_row(state, row, task, row_index)
    for index in range(task.values.shape[1]):
        task.values[row_index, index] = row.values[state.plan.layout.first_number + index]
    if update_state:
        _count_event(state, row, events, row_index)
        trailer = task.outputs.causes[row_index, :], task.outputs.probabilities[row_index]
        feedback = label, action, label_delay
        admission.admit_event(state, row, trailer, feedback, previous, is_stale, not has_outlier)


@jit_inline
def _decide_row(state: EngineState, row: Row, task: ScoringTask, row_index: int) -> None:
    """Set the decision of `row` from the model's last prediction, and write it to `task`."""
    row.ready, row.model_version = state.class_counts.is_ready, state.counters.model_version
    row.score, row.threshold = (
        get_predicted_score(state),
        get_threshold(state.threshold, row.amount),
    )
    report_source, report_weight = (
        mail.apply_reports(state, row) if state.config.reads_mail else (0, 0.0)
    )
    set_action_by_score(state.threshold, row, row.ready and state.config.can_flag)
    if len(state.rules.actions) and not len(task.design.ends):
        apply_rules(state.rules, row, task.events.rule_operands[row_index])
    outputs = task.outputs
    _write_decision(row, outputs, row_index, False)
    if state.config.is_one_vs_all:
        probabilities, total = state.model.probabilities, 0.0
        for probability in probabilities:
            total += probability
        for label in range(len(probabilities)):
            normalized = outputs.probabilities[row_index, label] = probabilities[label] / total
            row.values[state.plan.layout.first_probability + label] = normalized
    if row.action != ALLOW:
        find_causes(state, row, outputs.causes[row_index, :])
        if report_source:
            add_report_cause(outputs.causes[row_index, :], report_source, report_weight)


@jit_inline
def _write_decision(row: Row, outputs: OutputBuffers, row_index: int, is_duplicate: bool) -> None:
    outputs.scores[row_index], outputs.flags[row_index] = row.score, row.flagged
    outputs.thresholds[row_index], outputs.models[row_index] = row.threshold, row.model_version
    outputs.ready[row_index], outputs.duplicates[row_index] = row.ready, is_duplicate
    outputs.actions[row_index], outputs.holdouts[row_index] = row.action, row.is_holdout
    outputs.rule_indexes[row_index] = row.rule_index
    prefetch(outputs.scores, row_index + 2 * TILE_ROWS)
    prefetch(outputs.thresholds, row_index + 2 * TILE_ROWS)
    prefetch(outputs.models, row_index + 2 * TILE_ROWS)


@jit_inline
def _repeat_decision(stored: Row, task: ScoringTask, row_index: int) -> None:
    outputs, design = task.outputs, task.design
    _write_decision(stored, outputs, row_index, True)
    for label in range(outputs.probabilities.shape[1]):
        outputs.probabilities[row_index, label] = stored.doubles[
            get_probability_index(stored, label)
        ]
    for index in range(get_cause_count(stored)):
        copy_cause(get_cause(stored, index), outputs.causes[row_index, index])
    if len(design.ends):
        design.ends[row_index] = design.ends[row_index - 1] if row_index else 0
        design.sequence_numbers[row_index] = NOT_FOUND


@jit_inline
def _count_event(state: EngineState, row: Row, events: EventBatch, row_index: int) -> None:
    event_count = state.counters.event_count
    if event_count < NAME_SAMPLING_WARM_UP or event_count % NAME_SAMPLING_INTERVAL == 0:
        sample_names(state.names, state.plan.layout, row, events.categories, row_index)
    row_builder.count_missing_fields(state, row)
    count_decision(state.counters, row)
    if row.rule_index != NO_RULE:
        state.rules.hit_counts[row.rule_index] += 1
    elif row.ready:
        update_threshold(state.threshold, row.score, row.amount, row.flagged or row.is_holdout)
