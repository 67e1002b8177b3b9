"""Recognizes repeated events, and adds new ones to the event store and the counters."""

import numpy as np
from numpy.typing import NDArray

from streamlogit.engine.batch import BLOCK, NO_ACTION, NO_LABEL, NO_RULE, EventBatch
from streamlogit.engine.features.row import (
    Cause,
    Row,
    copy_cause,
    get_cause,
    get_cause_count,
    get_probability_index,
    set_body_size,
)
from streamlogit.engine.labels import event_store, key_sample, label_buffer, label_status
from streamlogit.engine.labels.clock import convert_to_elapsed
from streamlogit.engine.labels.event_store import get_status, get_stored_row
from streamlogit.engine.labels.id_index import NOT_FOUND
from streamlogit.engine.labels.label_buffer import NO_REPORTER
from streamlogit.engine.labels.label_status import LabelStatus
from streamlogit.engine.model import counters
from streamlogit.engine.pipeline import label_handler
from streamlogit.engine.pipeline.row_builder import get_event_time
from streamlogit.engine.pipeline.state import EngineState
from streamlogit.engine.pipeline.tree_training import sample_final_event
from streamlogit.jit.decorators import cast_to_int64, jit_inline, jit_internal
from streamlogit.jit.structs import StructArray

TIME_TOLERANCE_SECONDS = 1e-4

type Trailer = tuple[StructArray[Cause], NDArray[np.float64]]  # causes and class probabilities


@jit_inline
def is_duplicate(
    state: EngineState, stored: Row, events: EventBatch, row_index: int, field_hash: int
) -> bool:
    """Return whether an event has the field values of `stored`, which has its id."""
    if stored.field_hash:
        return stored.field_hash == field_hash
    # The row was stored with other fields, so only its time and amount can be compared.
    time = convert_to_elapsed(state.clock, get_event_time(events, row_index))
    is_same_time = abs(time - stored.time) < TIME_TOLERANCE_SECONDS
    return is_same_time and not abs(np.float32(events.amounts[row_index]) - stored.amount) > 0


@jit_inline
def is_in_history(state: EngineState, key: np.uint64, time: float) -> bool:
    """Return whether a warm start's model has already learned from an event that has expired."""
    if not (key and state.clock.first_time <= time < state.control.history_end_time):
        return False
    event_key = event_store.compute_event_key(key, time)
    return key_sample.query_key(state.store.expired_events, event_key)


@jit_internal
def admit_duplicate(
    state: EngineState, sequence_number: int, label: int, action: int, label_delay: float
) -> None:
    """Count a duplicate of a stored event, and apply a `label` or `action` that is new in it."""
    state.counters.duplicate_count += 1
    if not state.config.waits_for_labels:
        return
    row, status = (
        get_stored_row(state.store, sequence_number),
        get_status(state.store, sequence_number),
    )
    if label in (status.label, row.delayed_label):
        label = NO_LABEL
    if label_delay > 0 and label != NO_LABEL:
        due_time = state.clock.now + label_delay
        label_buffer.push_timed_label(
            state.label_buffer, due_time, (row.id, label, action, NO_REPORTER)
        )
    else:
        label_handler.apply_feedback(state, sequence_number, (row.id, label, action, NO_REPORTER))


@jit_inline
def admit_event(
    state: EngineState,
    row: Row,
    trailer: Trailer,
    feedback: tuple[int, int, float],
    previous: int,
    is_stale: bool,
    is_predicted: bool,
) -> None:
    """Store the scored `row` with its `trailer`, and apply the feedback that it carries.

    `feedback` is its label, its action and the label's delay. `previous` is the stored event with
    the same id, or NOT_FOUND. `is_stale` says that it is older than `labels.wait`, and
    `is_predicted` that the model's last prediction can be trained on.
    """
    label, action, label_delay = feedback
    origin = label_handler.CARRIED_AND_PREDICTED if is_predicted else label_handler.CARRIED
    store, config = state.store, state.config
    cohort = _get_cohort(state, row, label, action, is_stale)
    if previous != NOT_FOUND:
        state.counters.repeated_id_count += 1
        previous_status = get_status(store, previous)
        if label_status.has_label(previous_status):
            cohort = label_status.UNOBSERVABLE  # Its id has had its report.
        if previous_status.exposure:
            origin = label_handler.CARRIED
        label_handler.set_cohort(state, previous, label_status.SUPERSEDED)

    if not config.waits_for_labels:
        _reset_status(state.unstored_status, row, cohort)
        if label != NO_LABEL:
            label_handler.apply_label(
                state, row, state.unstored_status, label, origin, 0.0, NO_REPORTER
            )
            sample_final_event(state, row, state.unstored_status, state.counters.event_count - 1)
        if row.id:  # Only the decision is needed, for duplicates.
            _store_row(state, row, 0, trailer, label_status.UNOBSERVABLE)
        return

    if label_delay > 0 and label != NO_LABEL:
        row.delayed_label, row.label_delay, label = label, label_delay, NO_LABEL
    sequence_number = _store_row(state, row, cast_to_int64(row.body_size), trailer, cohort)
    is_historical = cohort == label_status.HISTORICAL and not state.delays.is_live
    state.delays.entry_counts[0] += cohort == label_status.PASSED or is_historical
    if label != NO_LABEL:
        status = get_status(store, sequence_number)
        label_handler.apply_label(state, row, status, label, origin, 0.0, NO_REPORTER)
    if state.label_buffer.counts.early_count:
        early = label_buffer.claim_early_label(state.label_buffer, row.id)
        if config.reads_mail and early[1] != NO_LABEL:
            # It was logged in order to be reported, which says nothing about how live mail is.
            get_status(store, sequence_number).cohort = label_status.UNOBSERVABLE
            state.delays.entry_counts[0] -= cohort == label_status.PASSED
        state.counters.label_outcomes[counters.EARLY] += early[1] != NO_LABEL
        label_handler.apply_feedback(state, sequence_number, early)


@jit_inline
def _get_cohort(state: EngineState, row: Row, label: int, action: int, is_stale: bool) -> int:
    is_carried = label != NO_LABEL
    if is_stale or (state.delays.is_live if is_carried else not row.id):
        return label_status.UNOBSERVABLE
    if action == BLOCK:
        return label_status.BLOCKED
    if action == NO_ACTION and row.flagged and state.config.flags_block:
        # Assumed silence cannot undo a rule's block, and a holdout supplies real evidence.
        needs_silence = row.rule_index == NO_RULE and not row.holdout_rate
        return label_status.FLAGGED if needs_silence else label_status.BLOCKED
    return label_status.HISTORICAL if is_carried else label_status.PASSED


@jit_inline
def _reset_status(status: LabelStatus, row: Row, cohort: int) -> None:
    status.stage, status.label, status.cohort = label_status.UNLABELLED, NO_LABEL, cohort
    status.score_level = label_status.encode_score(row.score)
    status.exposure = status.lost_exposure = 0


@jit_inline
def _store_row(state: EngineState, row: Row, body_size: int, trailer: Trailer, cohort: int) -> int:
    """Append `row` with `body_size` bytes of its body, and return its sequence number."""
    store, (causes, probabilities) = state.store, trailer
    set_body_size(row, body_size, len(probabilities))
    for index in range(get_cause_count(row)):
        copy_cause(causes[index], get_cause(row, index))
    for index, probability in enumerate(probabilities):
        row.doubles[get_probability_index(row, index)] = probability
    sequence_number = event_store.append_row(store, row)
    _reset_status(get_status(store, sequence_number), row, cohort)
    if store.queue.next_delayed == sequence_number and row.delayed_label == NO_LABEL:
        store.queue.next_delayed += 1
    return sequence_number
