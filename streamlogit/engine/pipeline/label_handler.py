"""Applies labels, actions and expiry to an event: to its profiles, the weights and the counters."""

import numpy as np

from streamlogit.engine.batch import BLOCK, NO_ACTION, NO_LABEL, NO_RULE, RETRACTION
from streamlogit.engine.features import entity_table, profile
from streamlogit.engine.features.category_table import add_category_positives
from streamlogit.engine.features.row import Row
from streamlogit.engine.labels import delay_distribution, key_sample, label_buffer, silence_clock
from streamlogit.engine.labels.delay_distribution import BUCKET_COUNT, LATE_BUCKET
from streamlogit.engine.labels.event_store import (
    find_event,
    get_status,
    get_stored_row,
    get_wait_start,
    has_expired,
)
from streamlogit.engine.labels.id_index import NOT_FOUND
from streamlogit.engine.labels.label_buffer import Feedback
from streamlogit.engine.labels.label_status import (
    BLOCKED,
    DEFERRED,
    DISCARDED,
    HISTORICAL,
    LEARNED,
    PASSED,
    PROBABILITY_UNIT,
    REPORTED,
    SUPERSEDED,
    UNLABELLED,
    LabelStatus,
    has_label,
    is_blocked,
)
from streamlogit.engine.model import counters
from streamlogit.engine.pipeline import mail
from streamlogit.engine.pipeline.row_builder import (
    get_category_table_key,
    get_profile_key,
    get_profile_start,
)
from streamlogit.engine.pipeline.silence import get_report_rate, increase_exposure, set_exposure
from streamlogit.engine.pipeline.state import EngineState, get_label_horizon
from streamlogit.engine.pipeline.training import (
    count_example,
    counts_silence,
    predict_row,
    train_on_correction,
    train_on_label,
    train_on_retraction,
)
from streamlogit.engine.pipeline.tree_training import sample_final_event
from streamlogit.engine.policy.threshold import COST, calibrate_threshold
from streamlogit.jit.decorators import cast_to_int64, jit_inline, jit_internal

# How a label reached its event.
LIVE = 0  # apart from it
CARRIED = 1  # in it, possibly with a simulated delay
CARRIED_AND_PREDICTED = 2  # in it, and the model's last prediction is for it


@jit_internal
def deliver_feedback(state: EngineState, feedback: Feedback) -> None:
    """Apply `feedback` to the newest event with its id, or buffer it until that event arrives."""
    key, label, action, reporter = feedback
    store, outcomes = state.store, state.counters.label_outcomes
    sequence_number = find_event(store, key)
    if sequence_number != NOT_FOUND:
        apply_feedback(state, sequence_number, feedback)
        return
    _count_late_report(state, key, label)
    if not key:
        outcomes[counters.UNKNOWN] += 1
    elif has_expired(store, key):
        outcomes[counters.EXPIRED] += 1
    else:
        _, previous_label, previous_action, previous_reporter = label_buffer.claim_early_label(
            state.label_buffer, key
        )
        if label == NO_LABEL:
            label, reporter = previous_label, previous_reporter
        elif previous_label != NO_LABEL:
            outcomes[counters.REPEATED if previous_label == label else counters.CORRECTED] += 1
        action = previous_action if action == NO_ACTION else action
        label_buffer.add_early_label(
            state.label_buffer, state.clock.elapsed, (key, label, action, reporter)
        )


@jit_internal
def apply_feedback(state: EngineState, sequence_number: int, feedback: Feedback) -> None:
    """Apply the label and the action in `feedback` to a stored event."""
    _, label, action, reporter = feedback
    status = get_status(state.store, sequence_number)
    if action != NO_ACTION and (status.cohort == PASSED or is_blocked(status)):
        set_cohort(state, sequence_number, BLOCKED if action == BLOCK else PASSED)
    if label != NO_LABEL:
        apply_stored_label(state, sequence_number, label, LIVE, reporter)


@jit_internal
def set_cohort(state: EngineState, sequence_number: int, cohort: int) -> None:
    """Move a stored event to `cohort`, and unlearn its silence if that cohort gets no reports."""
    status = get_status(state.store, sequence_number)
    status.cohort = cohort
    if cohort != PASSED and status.stage == UNLABELLED and not state.control.is_frozen:
        set_exposure(state, sequence_number, 0)


@jit_internal
def apply_stored_label(
    state: EngineState, sequence_number: int, label: int, origin: int, reporter: np.uint64
) -> None:
    row = get_stored_row(state.store, sequence_number)
    if not row.body_size:
        state.counters.label_outcomes[counters.EXPIRED] += 1
        return
    age = state.clock.elapsed - get_wait_start(state.store, sequence_number)
    apply_label(state, row, get_status(state.store, sequence_number), label, origin, age, reporter)


@jit_internal
def apply_label(
    state: EngineState,
    row: Row,
    status: LabelStatus,
    label: int,
    origin: int,
    age: float,
    reporter: np.uint64,
) -> None:
    """Apply `label` to `row`, which has waited `age` seconds. `origin` is how the label came."""
    outcomes = state.counters.label_outcomes
    previous_label = cast_to_int64(status.label) if has_label(status) else NO_LABEL
    max_error, is_separate = 1.0, origin == LIVE or age > 0
    if state.config.reads_mail and is_separate and not state.control.is_frozen:
        predict_row(state, row, True)
        max_error = mail.record_report(state, row, label, reporter, label == previous_label)
    if label == RETRACTION:
        _retract_label(state, row, status, max_error)
        return
    if label == previous_label:
        outcomes[counters.REPEATED] += 1
        return
    is_first = status.stage == UNLABELLED
    if is_first:
        _count_outcome(state, row, status, label)
    if state.control.is_frozen:
        outcomes[counters.DISCARDED] += 1
        if is_first:
            _count_loss(state, row, label, 1.0)
            status.stage = DISCARDED
        return

    outcomes[counters.MATCHED if previous_label == NO_LABEL else counters.CORRECTED] += 1
    _update_profiles(state, row, label, previous_label)
    status.label = label
    if previous_label != NO_LABEL:
        if status.stage != DEFERRED:
            train_on_correction(state, row, label, previous_label, max_error)
        return
    _record_delay(state, status, origin, age)
    train_on_label(state, row, status, origin == CARRIED_AND_PREDICTED, max_error)
    # Counting a report long before the negatives around it would bias the loss and the precision.
    is_report = counts_silence(state) and label != state.config.negative_label
    if is_report and not delay_distribution.are_negatives_labelled(state.delays):
        status.stage = REPORTED
    else:
        status.stage = LEARNED
        _count_result(state, row, status, label, 1.0)


@jit_inline
def _retract_label(state: EngineState, row: Row, status: LabelStatus, max_error: float) -> None:
    """Unlearn the label of `row`, if it has one. Its silence is not learned afterwards."""
    if state.control.is_frozen or not has_label(status):
        state.counters.label_outcomes[counters.DISCARDED] += 1
        return
    state.counters.label_outcomes[counters.CORRECTED] += 1
    label = cast_to_int64(status.label)
    _update_profiles(state, row, NO_LABEL, label)
    train_on_retraction(state, row, label, max_error)
    status.stage, status.label = DISCARDED, NO_LABEL


@jit_internal
def expire_event(state: EngineState, sequence_number: int) -> None:
    """Conclude the oldest stored event, which has waited for `labels.wait`."""
    row, status = (
        get_stored_row(state.store, sequence_number),
        get_status(state.store, sequence_number),
    )
    if status.stage == DEFERRED and not state.control.is_frozen:
        train_on_label(state, row, status, False, 1.0)
    if status.stage in (DEFERRED, REPORTED):
        _count_result(
            state, row, status, cast_to_int64(status.label), get_report_rate(state, status)
        )
    elif status.stage == UNLABELLED and counts_silence(state):
        state.counters.label_outcomes[_expire_unlabelled(state, sequence_number)] += 1
    sample_final_event(state, row, status, sequence_number)
    if sequence_number < len(state.expired_statuses):
        state.expired_statuses[sequence_number] = status


@jit_inline
def _expire_unlabelled(state: EngineState, sequence_number: int) -> int:
    """Learn the rest of an event's silence, and return its label outcome."""
    row, status = (
        get_stored_row(state.store, sequence_number),
        get_status(state.store, sequence_number),
    )
    config, is_frozen = state.config, state.control.is_frozen
    fraction, rate = state.delays.cumulative[BUCKET_COUNT - 1], get_report_rate(state, status)
    if not is_frozen and sequence_number < state.silence.cursors[BUCKET_COUNT - 1]:
        increase_exposure(state, sequence_number, fraction)
    exposure = rate * fraction if is_frozen else status.exposure * PROBABILITY_UNIT
    if exposure < config.report_rate * fraction / 2:
        if is_blocked(status):
            return counters.BLOCKED
        return counters.SUPERSEDED if status.cohort == SUPERSEDED else counters.UNOBSERVED

    _count_outcome(state, row, status, config.negative_label)
    _count_result(state, row, status, config.negative_label, rate)
    if not is_frozen:
        _update_profiles(state, row, config.negative_label, NO_LABEL)
        if status.cohort == PASSED:
            key_sample.add_key(state.store.unreported_ids, row.id)
        if not config.locks_weights:
            count_example(state, config.negative_label)
    return counters.ASSUMED


@jit_inline
def _record_delay(state: EngineState, status: LabelStatus, origin: int, age: float) -> None:
    """Add the first label of an event, at `age` seconds, to the delay distribution."""
    config, delays = state.config, state.delays
    is_passed = status.cohort in (PASSED, HISTORICAL)
    if not (counts_silence(state) and (is_passed or is_blocked(status))):
        return
    if origin == LIVE and not delays.is_live:
        delays.is_live = True
        if delays.report_count or delays.negative_cumulative[BUCKET_COUNT - 1]:
            delay_distribution.scale_counts(delays, 0.0, 0.0)
            delays.entry_counts[0] = state.store.queue.end - state.silence.cursors[0]
            state.silence.credit = 0.0
    if origin != LIVE and delays.is_live:
        return
    is_report = status.label != config.negative_label
    if not is_passed:
        delays.blocked_report_count += is_report
        delays.blocked_negative_count += not is_report
    elif is_report:
        delay_distribution.add_report(delays, age / config.wait)
        silence_clock.credit_report(state.silence, get_label_horizon(state), config.wait)
    else:
        delays.negative_counts[delay_distribution.find_bucket(age / config.wait)] += 1


@jit_inline
def _count_late_report(state: EngineState, key: np.uint64, label: int) -> None:
    """Add a `label` with no stored event to the delay distribution, if its event has expired."""
    is_report = counts_silence(state) and label not in (
        NO_LABEL,
        RETRACTION,
        state.config.negative_label,
    )
    is_usual = not (state.control.is_frozen or state.silence.is_stalled)
    if is_report and is_usual and key_sample.query_key(state.store.unreported_ids, key):
        state.delays.report_counts[LATE_BUCKET] += 1


@jit_inline
def _count_outcome(state: EngineState, row: Row, status: LabelStatus, label: int) -> None:
    threshold, is_positive = state.threshold, state.config.is_positive[label] != 0
    cost = threshold.target if threshold.policy == COST else 0.0
    counters.count_outcome(state.counters, row, is_positive, cost)
    is_above_threshold = row.is_holdout or (row.flagged and row.rule_index == NO_RULE)
    if is_above_threshold and _has_unbiased_label(state, status):
        calibrate_threshold(threshold, row.score, not is_positive)


@jit_inline
def _has_unbiased_label(state: EngineState, status: LabelStatus) -> bool:
    """Return whether an event would have got a label whichever its class. Few blocked ones do."""
    if not is_blocked(status):
        return True
    is_reported = get_report_rate(state, status) >= state.config.report_rate / 2
    return (
        is_reported
        or not counts_silence(state)
        or delay_distribution.are_negatives_labelled(state.delays)
    )


@jit_internal
def _count_result(
    state: EngineState, row: Row, status: LabelStatus, label: int, report_rate: float
) -> None:
    """Add `row` to the loss and the precision. A positive had a report with `report_rate`."""
    if state.config.locks_weights:
        return
    _count_loss(state, row, label, report_rate)
    # A holdout is a uniform sample of the model's blocks, so it stands for those with no label.
    if (row.flagged or row.is_holdout) and _has_unbiased_label(state, status):
        is_positive = state.config.is_positive[label] != 0
        counters.count_flag_outcome(state.counters, is_positive, report_rate)


@jit_inline
def _count_loss(state: EngineState, row: Row, label: int, report_rate: float) -> None:
    if state.config.is_one_vs_all:
        likelihood = float(row.values[state.plan.layout.first_probability + label])
    else:
        likelihood = row.score if label else 1.0 - row.score
    is_positive = state.config.is_positive[label] != 0
    counters.count_loss(state.counters, row, is_positive, likelihood, report_rate)


@jit_internal
def _update_profiles(state: EngineState, row: Row, label: int, previous_label: int) -> None:
    table, layout, is_positive = state.entities, state.plan.layout, state.config.is_positive
    change = (label == 1) - (previous_label == 1)
    for index in range(layout.described_category_count if change else 0):
        add_category_positives(state.categories, get_category_table_key(state, row, index), change)
    is_explained = False
    for entity_index in range(layout.entity_count):
        values = row.values[get_profile_start(layout, entity_index) :]
        is_explained |= profile.has_anomalous_amount(values)
    for entity_index in range(layout.entity_count):
        # A missing or evicted entity gives the scratch profile, where the update has no effect.
        key = get_profile_key(state, row, entity_index)
        labels = table.labels[entity_table.find_entity(table, key)]
        if previous_label != NO_LABEL:
            profile.retract_label(labels, row.time, is_positive[previous_label])
        if label != NO_LABEL:
            profile.add_label(
                labels, row.time, state.clock.elapsed, is_positive[label], is_explained
            )
