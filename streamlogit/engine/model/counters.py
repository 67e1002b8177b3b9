"""Running counts of the model's decisions, labels and losses."""

from typing import Annotated

import numpy as np

from streamlogit.engine.batch import NO_RULE, REVIEW
from streamlogit.engine.features.row import Row
from streamlogit.engine.results import SCORE_BOUNDS
from streamlogit.jit.arithmetic import compute_log
from streamlogit.jit.decorators import jit_inline
from streamlogit.jit.hashing import mix_hash
from streamlogit.jit.structs import (
    Float64,
    Float64Array,
    Int64,
    Int64Array,
    Struct,
    UInt64,
    stored_as,
)

# The order is stored. docs/model.md defines each outcome.
LABEL_OUTCOMES = (
    *("matched", "early", "repeated", "corrected", "expired", "unknown"),
    *("assumed", "blocked", "discarded", "superseded", "unobserved"),
)
MATCHED, EARLY, REPEATED, CORRECTED, EXPIRED, UNKNOWN = range(6)
ASSUMED, BLOCKED, DISCARDED, SUPERSEDED, UNOBSERVED = range(6, 11)
# Both are indexed by 2 × positive + flagged.
CONFUSION_CELLS = ("true_negative", "false_positive", "false_negative", "true_positive")
MONEY_CELLS = ("passed", "wrongly_flagged", "missed", "caught")
LOSS_WINDOW_SIZE = 5000
PRECISION_WINDOW_SIZE = 2000
# A larger amount is ignored, since it would dominate the totals permanently.
MAX_MONEY = 1e12


class Counters(Struct):
    event_count: Int64 = stored_as("events")
    flag_count: Int64 = stored_as("flagged")
    review_count: Int64 = stored_as("reviewed")
    holdout_count: Int64 = stored_as("holdouts")
    example_count: Int64 = stored_as("examples")
    model_version: Int64 = stored_as("version")
    repeated_id_count: Int64 = stored_as("repeated_ids")
    duplicate_count: Int64 = stored_as("duplicates")
    missing_id_count: Int64 = stored_as("missing_ids")
    digest: UInt64 = stored_as("digest")
    loss_count: Int64 = stored_as("losses")
    log_loss: Float64 = stored_as("log_loss")
    score_sum: Float64 = stored_as("score_sum")
    expected_positives: Float64 = stored_as("expected_positives")
    observed_positives: Int64 = stored_as("observed_positives")
    # Decayed sums over flagged events whose outcome could be observed.
    precision_numerator: Float64 = stored_as("precision_numerator")
    precision_denominator: Float64 = stored_as("precision_denominator")
    money_flagged: Float64 = stored_as("money_flagged")
    false_alarm_cost: Float64 = stored_as("false_alarm_cost")
    score_counts: Annotated[Int64Array, len(SCORE_BOUNDS)] = stored_as("scores")
    confusion: Annotated[Int64Array, len(CONFUSION_CELLS)] = stored_as("outcomes")
    money: Annotated[Float64Array, len(MONEY_CELLS)] = stored_as("money")
    label_outcomes: Annotated[Int64Array, len(LABEL_OUTCOMES)] = stored_as("labels")


@jit_inline
def _get_money(row: Row) -> float:
    return float(row.amount) if 0 < row.amount < MAX_MONEY else 0.0


@jit_inline
def update_digest(counters: Counters, value: float) -> None:
    counters.digest = mix_hash(counters.digest, np.float64(value).view(np.uint64))


@jit_inline
def count_decision(counters: Counters, row: Row) -> None:
    counters.event_count += 1
    counters.missing_id_count += row.id == 0
    counters.flag_count += row.flagged
    counters.review_count += row.action == REVIEW
    counters.holdout_count += row.is_holdout
    counters.money_flagged += _get_money(row) * row.flagged
    counters.score_sum += row.score
    bucket = 0
    for bound in SCORE_BOUNDS[:-1]:
        bucket += row.score > bound
    counters.score_counts[bucket] += 1
    update_digest(counters, -row.score if row.flagged else row.score)
    if row.action == REVIEW or row.rule_index != NO_RULE:
        update_digest(counters, 4.0 * row.rule_index + row.action)


@jit_inline
def count_outcome(counters: Counters, row: Row, is_positive: bool, false_alarm_cost: float) -> None:
    cell = 2 * is_positive + row.flagged
    counters.confusion[cell] += 1
    counters.money[cell] += _get_money(row)
    if row.flagged and not is_positive:
        counters.false_alarm_cost += false_alarm_cost


@jit_inline
def count_flag_outcome(counters: Counters, is_positive: bool, report_probability: float) -> None:
    """Add a flagged event to the precision. Were it positive, `report_probability` applied."""
    decay = 1.0 - 1.0 / PRECISION_WINDOW_SIZE
    counters.precision_numerator = decay * counters.precision_numerator + is_positive
    counters.precision_denominator = decay * counters.precision_denominator + report_probability


@jit_inline
def count_loss(
    counters: Counters, row: Row, is_positive: bool, likelihood: float, report_rate: float
) -> None:
    counters.loss_count = min(counters.loss_count + 1, LOSS_WINDOW_SIZE)
    loss = -compute_log(max(likelihood, 1e-16))
    counters.log_loss += (loss - counters.log_loss) / counters.loss_count
    if row.ready:
        counters.expected_positives += row.score * report_rate
        counters.observed_positives += is_positive
