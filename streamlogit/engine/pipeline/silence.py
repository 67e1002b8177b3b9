"""Learns from the absence of reports as stored events age.

Each time an unlabelled event leaves an age bucket, its exposure q rises to the probability that it
would have been reported by then. Only a sample of those steps reads the row and trains on it: about
one for an event with a low score, and all for one with a high score.
"""

import math

from streamlogit.engine.labels import delay_distribution, silence_clock
from streamlogit.engine.labels.delay_distribution import BUCKET_COUNT, get_bucket_probability
from streamlogit.engine.labels.event_store import (
    EventStore,
    get_status,
    get_stored_row,
    get_wait_start,
)
from streamlogit.engine.labels.label_status import (
    BLOCKED,
    DEFERRED,
    FLAGGED,
    HISTORICAL,
    PASSED,
    PROBABILITY_UNIT,
    REPORTED,
    UNLABELLED,
    LabelStatus,
    decode_score,
    is_blocked,
)
from streamlogit.engine.labels.silence_clock import MAX_MISSING_REPORTS
from streamlogit.engine.pipeline.state import EngineState, get_label_horizon
from streamlogit.engine.pipeline.training import train_on_label, train_on_silence, update_readiness
from streamlogit.jit.arithmetic import draw_uniform
from streamlogit.jit.decorators import cast_to_int64, jit_inline, jit_internal, kernel

# The silence clock advances by the time of this many events at once, within these fractions of its
# lag and of `labels.wait`.
STEP_ROWS, MIN_STEP_LAG_FRACTION, MAX_STEP_WAIT_FRACTION = 64, 1 / 256, 1 / 1024
MIN_STEP_SECONDS = 1e-3
SAMPLES_PER_UNIT_SCORE = 64.0
# Even an event that the model blocked has this fraction of the report rate, so that a false alarm
# is eventually allowed and can prove itself negative.
MIN_FLAGGED_REPORT_FRACTION = 0.02


@jit_inline
def advance_silence(state: EngineState, is_between_labels: bool) -> bool:
    """Advance the silence clock by one step if it can, and return whether it did."""
    silence, wait, horizon = state.silence, state.config.wait, get_label_horizon(state)
    lag = horizon - silence.time
    step = max(STEP_ROWS * state.clock.mean_seconds_per_row, MIN_STEP_LAG_FRACTION * lag)
    step = min(max(step, MIN_STEP_SECONDS), MAX_STEP_WAIT_FRACTION * wait)
    silence_clock.update_skip(silence, horizon, wait)
    if not lag >= step:
        if state.clock.elapsed - silence.time < step:  # Otherwise it waits for unread labels.
            silence.credit = min(silence.credit, 0.0)
        return False
    is_lost = state.control.is_frozen or silence_clock.is_skipping(silence, horizon, wait)
    if not (is_lost or silence_clock.has_credit(silence, is_between_labels)):
        return False
    _step_silence_clock(state, step, is_lost)
    return True


@jit_internal
def _step_silence_clock(state: EngineState, seconds: float, is_lost: bool) -> None:
    silence, delays, wait = state.silence, state.delays, state.config.wait
    # Where reports have resumed at a lower rate, that must become the expected rate.
    counts_exposure = not is_lost or silence.time < silence.skip_end_time
    silence.time += seconds
    if counts_exposure:
        delay_distribution.decay_counts(delays, seconds / wait)
    delay_distribution.estimate_distribution(delays)
    for bucket in range(BUCKET_COUNT):
        start = max(silence.cursors[bucket], state.store.queue.oldest)
        end = silence.cursors[bucket] = _find_bucket_boundary(state, bucket, start)
        passed_count = _age_events(state, bucket, start, end, is_lost)
        delays.recent_exposure += (
            counts_exposure * passed_count * get_bucket_probability(delays, bucket)
        )
    update_readiness(state)


@jit_inline
def _find_bucket_boundary(state: EngineState, bucket: int, start: int) -> int:
    """Return the first event from `start` on that is too young to leave `bucket`."""
    max_time = state.silence.time - delay_distribution.get_bucket_end(bucket) * state.config.wait
    limit = state.silence.cursors[bucket - 1] if bucket else state.store.queue.end
    return _find_first_after(state.store, max_time, start, limit)


@jit_internal
def _find_first_after(store: EventStore, time: float, start: int, limit: int) -> int:
    """Return the first event from `start` to `limit` whose wait starts after `time`.

    Wait starts are nearly sorted. A galloping search reads few rows and steps over outliers.
    """
    stride = STEP_ROWS
    while stride:
        if start + stride <= limit and get_wait_start(store, start + stride - 1) <= time:
            start += stride
        else:
            stride //= 2
    return start


@jit_inline
def _age_events(state: EngineState, bucket: int, start: int, end: int, is_lost: bool) -> int:
    """Move the events from `start` to `end` out of `bucket`, and return how many had passed."""
    delays, probability = state.delays, get_bucket_probability(state.delays, bucket)
    fraction = delay_distribution.get_informative_fraction(delays, bucket)
    passed_count, passed_score, blocked_score = 0, 0.0, 0.0
    for sequence_number in range(start, end):
        status = get_status(state.store, sequence_number)
        if status.cohort == PASSED or (status.cohort == HISTORICAL and not delays.is_live):
            passed_count += 1
            passed_score += decode_score(status.score_level)
        elif is_blocked(status):
            blocked_score += decode_score(status.score_level)
        if status.stage == UNLABELLED and is_lost:
            lost = get_report_rate(state, status) * probability / PROBABILITY_UNIT
            status.lost_exposure = min(status.lost_exposure + round(lost), 0xFFFF)
        elif status.stage == UNLABELLED:
            increase_exposure(state, sequence_number, fraction)
        elif status.stage == DEFERRED and fraction and not is_lost:
            status.stage = REPORTED
            train_on_label(state, get_stored_row(state.store, sequence_number), status, False, 1.0)
    if is_lost:
        return passed_count

    delays.entry_counts[bucket + 1] += passed_count
    delays.blocked_exposure += blocked_score * probability
    # Until there are enough reports to know their rate, the model's scores predict it.
    expected_reports = state.class_counts.is_ready * passed_score * state.config.report_rate
    if delays.report_count >= MAX_MISSING_REPORTS:
        rate = delay_distribution.get_expected_report_rate(delays, max(state.silence.credit, 0.0))
        expected_reports = passed_count * rate
    state.silence.credit -= expected_reports * probability
    return passed_count


@jit_inline
def get_report_rate(state: EngineState, status: LabelStatus) -> float:
    """Return the probability that an event would ever be reported if it were positive."""
    rate, cohort = state.config.report_rate, status.cohort
    if cohort in (PASSED, HISTORICAL):
        return rate
    if cohort not in (FLAGGED, BLOCKED):
        return 0.0
    minimum = MIN_FLAGGED_REPORT_FRACTION * rate if cohort == FLAGGED else 0.0
    return min(max(delay_distribution.get_blocked_report_rate(state.delays), minimum), rate)


@jit_inline
def increase_exposure(state: EngineState, sequence_number: int, fraction: float) -> None:
    """Raise an unlabelled event's q to `fraction` of its report rate.

    It does not fall with the estimate of F, since unlearning silence amplifies high scores.
    """
    status = get_status(state.store, sequence_number)
    target = int(get_report_rate(state, status) * fraction / PROBABILITY_UNIT + 0.5)
    target -= cast_to_int64(status.lost_exposure)
    if target > status.exposure:
        set_exposure(state, sequence_number, target)


@jit_inline
def set_exposure(state: EngineState, sequence_number: int, new: int) -> None:
    """Set an unlabelled event's q to `new`, in PROBABILITY_UNIT, and learn from the change."""
    status, rate = get_status(state.store, sequence_number), state.config.report_rate
    old = cast_to_int64(status.exposure)
    status.exposure = new
    if state.config.locks_weights:
        return
    state.class_counts.silent_count += (new - old) * PROBABILITY_UNIT / rate
    # Systematic sampling: a step is taken whenever the scaled q crosses one of the event's points.
    scale = max(SAMPLES_PER_UNIT_SCORE * decode_score(status.score_level), 1.0)
    scale *= PROBABILITY_UNIT / rate
    offset = draw_uniform(sequence_number)
    if math.floor(new * scale + offset) != math.floor(old * scale + offset):
        weight = max(1.0 / (abs(new - old) * scale), 1.0)
        row = get_stored_row(state.store, sequence_number)
        train_on_silence(state, row, old * PROBABILITY_UNIT, new * PROBABILITY_UNIT, weight)


@kernel
def restart_silence_clock(state: EngineState) -> None:
    """Set the silence clock to the present, without learning from the stored events."""
    silence = state.silence
    silence.time, silence.credit = state.clock.elapsed, 0.0
    for bucket in range(BUCKET_COUNT):
        silence.cursors[bucket] = _find_bucket_boundary(state, bucket, state.store.queue.oldest)
