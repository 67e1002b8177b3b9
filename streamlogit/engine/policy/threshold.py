"""The current threshold.

The moving policies keep a decayed histogram of recent log-odds, and set the threshold at the
quantile that meets their target. An integral term corrects what a histogram misses: ties and drift.

Under `false_positive_rate` an event is weighted by its probability of being negative, since its
label is days away. Labels of flagged events then calibrate that probability.
"""

import math
from typing import Annotated

from streamlogit.config.model import Policy, ThresholdConfig
from streamlogit.jit.arithmetic import compute_exp, compute_log, compute_sigmoid
from streamlogit.jit.decorators import jit_inline, jit_internal
from streamlogit.jit.structs import Float64, Float64Array, Int64, Struct, stored_as

# A policy's index is stored.
POLICIES: tuple[Policy, ...] = ("fixed", "budget", "false_positive_rate", "cost")
FIXED, BUDGET, FALSE_POSITIVE_RATE, COST = range(4)

BIN_COUNT = 2048
MIN_LOG_ODDS = -32.0
BINS_PER_UNIT = 32
REFRESH_INTERVAL_ROWS = 64
# The histogram decays, and the integral error is corrected, over about this many flags.
FLAG_WINDOW_SIZE = 50.0
MAX_INTEGRAL_ERROR = 8 * FLAG_WINDOW_SIZE
LABELLED_FLAG_WINDOW_SIZE = 2000
AMOUNT_WINDOW_SIZE = 10_000


class Threshold(Struct):
    policy: Int64 = stored_as("policy")
    target: Float64 = stored_as("target")
    current: Float64 = stored_as("current")
    review_score: Float64 = stored_as("review")  # zero if there is no review band
    holdout_rate: Float64 = stored_as("holdout")
    mean_amount: Float64 = stored_as("usual_amount")
    amount_count: Int64 = stored_as("amounts")
    row_count: Int64 = stored_as("rows")
    integral_error: Float64 = stored_as("debt")
    false_alarms: Float64 = stored_as("false_alarms")
    expected_false_alarms: Float64 = stored_as("expected_false_alarms")
    row_weight: Float64 = stored_as("weight")  # it grows, which decays earlier rows at no cost
    total_weight: Float64 = stored_as("total")
    histogram: Annotated[Float64Array, BIN_COUNT] = stored_as("histogram")


def create_threshold(config: ThresholdConfig) -> Threshold:
    threshold = Threshold.create()
    threshold.policy = POLICIES.index(config.policy)
    threshold.target = config.target
    threshold.current = config.target if config.policy == "fixed" else 1.0
    threshold.review_score, threshold.holdout_rate = config.review or 0.0, config.holdout
    threshold.row_weight = 1.0
    return threshold


def get_threshold_config(threshold: Threshold) -> ThresholdConfig:
    review, holdout = float(threshold.review_score) or None, float(threshold.holdout_rate)
    return ThresholdConfig(POLICIES[threshold.policy], float(threshold.target), review, holdout)


@jit_inline
def get_threshold(threshold: Threshold, amount: float) -> float:
    """Return the score at which an event with `amount` is flagged."""
    if threshold.policy != COST:
        return threshold.current
    at_stake = threshold.mean_amount if math.isnan(amount) else amount
    return threshold.target / at_stake if at_stake > threshold.target else 1.0


@jit_inline
def get_guard_threshold(threshold: Threshold) -> float:
    """Return the score at which the guard counts a canary as positive."""
    return min(threshold.target, 0.5) if threshold.policy == FIXED else 0.5


@jit_inline
def update_threshold(threshold: Threshold, score: float, amount: float, flagged: bool) -> None:
    if threshold.policy == COST:
        if amount > 0:
            threshold.amount_count = min(threshold.amount_count + 1, AMOUNT_WINDOW_SIZE)
            mean = threshold.mean_amount
            clipped = min(amount, 100 * mean) if mean else amount
            threshold.mean_amount += (clipped - mean) / threshold.amount_count
            threshold.current = get_threshold(threshold, math.nan)
    elif threshold.policy != FIXED:
        _update_histogram(threshold, score, flagged)


@jit_inline
def calibrate_threshold(threshold: Threshold, score: float, is_negative: bool) -> None:
    """Record the label of a flagged event that had `score`."""
    decay = 1.0 - 1.0 / LABELLED_FLAG_WINDOW_SIZE
    threshold.false_alarms = decay * threshold.false_alarms + is_negative
    threshold.expected_false_alarms = decay * threshold.expected_false_alarms + (1.0 - score)


@jit_internal
def _update_histogram(threshold: Threshold, score: float, flagged: bool) -> None:
    weight, calibration_ratio = 1.0, 1.0
    if threshold.policy == FALSE_POSITIVE_RATE:
        weight = 1.0 - score
        expected = threshold.expected_false_alarms + 10.0
        calibration_ratio = (threshold.false_alarms + 10.0) / expected
    error = threshold.integral_error + weight * (flagged * calibration_ratio - threshold.target)
    error = threshold.integral_error = min(max(error, -MAX_INTEGRAL_ERROR), MAX_INTEGRAL_ERROR)

    position = (
        compute_log(max(score, 1e-300) / max(1.0 - score, 1e-300)) - MIN_LOG_ODDS
    ) * BINS_PER_UNIT
    bin_index = int(min(max(position, 0.0), BIN_COUNT - 1.0))
    threshold.histogram[bin_index] += weight * threshold.row_weight
    threshold.total_weight += weight * threshold.row_weight
    threshold.row_weight *= 1.0 + min(threshold.target, 0.05) / FLAG_WINDOW_SIZE
    threshold.row_count += 1
    if threshold.row_count % REFRESH_INTERVAL_ROWS == 0:
        correction = compute_exp(-error / FLAG_WINDOW_SIZE)
        _set_quantile(threshold, threshold.target / calibration_ratio * correction)


@jit_inline
def _set_quantile(threshold: Threshold, fraction: float) -> None:
    """Set the threshold to the score that `fraction` of the histogram exceeds."""
    histogram = threshold.histogram
    remaining, index = min(fraction, 0.999) * threshold.total_weight, BIN_COUNT - 1
    while index > 0 and histogram[index] <= remaining:
        remaining -= histogram[index]
        index -= 1
    bin_fraction = remaining / histogram[index] if histogram[index] > remaining else 1.0
    log_odds = MIN_LOG_ODDS + (index + 1 - bin_fraction) / BINS_PER_UNIT
    threshold.current = compute_sigmoid(log_odds)
    if threshold.row_weight > 1e6:
        for index in range(BIN_COUNT):
            histogram[index] /= threshold.row_weight
        threshold.total_weight /= threshold.row_weight
        threshold.row_weight = 1.0
