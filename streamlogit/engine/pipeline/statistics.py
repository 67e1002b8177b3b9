"""Reads the engine's state out as `Statistics`."""

import math

from streamlogit.config import Settings
from streamlogit.engine.batch import NO_LABEL
from streamlogit.engine.labels.delay_distribution import BUCKET_ENDS
from streamlogit.engine.model.counters import CONFUSION_CELLS, LABEL_OUTCOMES, MONEY_CELLS
from streamlogit.engine.pipeline.state import EngineState, list_counted_fields
from streamlogit.engine.policy.rule_set import RuleSet
from streamlogit.engine.policy.threshold import get_threshold_config
from streamlogit.engine.results import SilenceState, Statistics

MIN_PRECISION_SAMPLE = 10.0


def read_statistics(state: EngineState, settings: Settings, rules: RuleSet) -> Statistics:
    counters, config, guard = state.counters, state.config, state.guard.state
    queue, buffer = state.store.queue, state.label_buffer.counts
    delays = zip(BUCKET_ENDS, state.delays.cumulative.tolist(), strict=True)
    silence_state = _get_silence_state(state)
    silence_lag = 0.0 if silence_state == "ignored" else state.clock.elapsed - state.silence.time
    return Statistics(
        events=int(counters.event_count),
        flags=int(counters.flag_count),
        actions={
            "allow": int(counters.event_count - counters.review_count - counters.flag_count),
            "review": int(counters.review_count),
            "block": int(counters.flag_count),
        },
        holdouts=int(counters.holdout_count),
        rule_hits=rules.get_hit_counts(),
        list_sizes=rules.get_list_sizes(),
        examples_learned=int(counters.example_count),
        model=int(counters.model_version),
        ready=bool(state.class_counts.is_ready),
        frozen=bool(state.control.is_frozen),
        guard_trips=int(guard.trip_count),
        guard_tripped=bool(guard.is_tripped),
        threshold=float(state.threshold.current),
        policy=get_threshold_config(state.threshold),
        first_time=float(state.clock.first_time),
        clock=float(state.clock.now),
        log_loss=float(counters.log_loss) if counters.loss_count else math.nan,
        precision=_get_precision(state),
        score_counts=counters.score_counts.tolist(),
        score_sum=float(counters.score_sum),
        confusion=dict(zip(CONFUSION_CELLS, counters.confusion.tolist(), strict=True)),
        money={
            **dict(zip(MONEY_CELLS[1:], counters.money[1:].tolist(), strict=True)),
            "flagged": float(counters.money_flagged),
            "false_alarm_cost": float(counters.false_alarm_cost),
        },
        expected_positives=float(counters.expected_positives),
        observed_positives=int(counters.observed_positives),
        labels=dict(zip(LABEL_OUTCOMES, counters.label_outcomes.tolist(), strict=True)),
        labels_pending=int(buffer.timed_count + buffer.early_count),
        label_delays=[(float(end * config.wait), fraction) for end, fraction in delays]
        if state.delays.report_count
        else [],
        silence=silence_state,
        silence_lag_seconds=float(silence_lag),
        repeated_ids=int(counters.repeated_id_count),
        duplicates=int(counters.duplicate_count),
        missing_ids=int(counters.missing_id_count),
        waiting_events=int(queue.end - queue.oldest) if config.waits_for_labels else 0,
        entities=int(state.entities.header.end - 1),
        evictions=int(state.entities.header.eviction_count),
        missing=dict(
            zip(list_counted_fields(settings), state.missing_counts.tolist(), strict=True)
        ),
    )


def _get_silence_state(state: EngineState) -> SilenceState:
    if state.config.negative_label == NO_LABEL:
        return "ignored"
    return "paused" if state.silence.is_stalled or state.control.is_frozen else "counted"


def _get_precision(state: EngineState) -> float:
    """Return the recent precision, or NaN if too few outcomes of both classes are observable."""
    counters = state.counters
    has_negatives = counters.confusion[:2].any()
    if counters.precision_denominator < MIN_PRECISION_SAMPLE or not has_negatives:
        return math.nan
    return min(float(counters.precision_numerator / counters.precision_denominator), 1.0)
