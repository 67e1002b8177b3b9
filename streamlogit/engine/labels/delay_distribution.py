"""Estimates how long positives take to be reported, from the stream itself.

`labels.wait` is divided into age buckets, and one more bucket holds the reports that come later.
Each bucket's report rate is its reports per event that has been in it. Normalized and summed, the
rates give F, the distribution of the delay. Before the first report, F is a step at `labels.wait`.
"""

import math
from typing import Annotated

from streamlogit.jit.decorators import jit_inline, jit_internal
from streamlogit.jit.structs import Bool, Float64, Float64Array, Struct, stored_as

BUCKET_COUNT = 16
LATE_BUCKET = BUCKET_COUNT
# The counts decay over this many reports or this many waits, whichever is longer.
REPORT_WINDOW_SIZE, WINDOW_WAITS = 1000.0, 2.0
RECENT_REPORT_WINDOW_SIZE, RECENT_WINDOW_WAITS = 50.0, 0.5
# A bucket's rate is extrapolated from earlier ones until it could have had this many reports.
PRIOR_REPORT_COUNT = 2.0
MAX_LATE_FRACTION = 0.75
# An older event is stored only because of an outage, so its age says nothing about the usual delay.
# Its report is divided among the buckets as F predicts.
MAX_REPORT_AGE_FRACTION = 1.125


class DelayDistribution(Struct):
    # Whether it describes labels that arrive apart from their events. Until the first of those, it
    # describes the labels that events carry, as the history behind a warm start does.
    is_live: Bool = stored_as("is_live")
    # Decayed counts of passed events, by bucket: those that entered it, and their labels.
    entry_counts: Annotated[Float64Array, BUCKET_COUNT + 1] = stored_as("entries")
    report_counts: Annotated[Float64Array, BUCKET_COUNT + 1] = stored_as("reports")
    negative_counts: Annotated[Float64Array, BUCKET_COUNT + 1] = stored_as("negatives")
    # The same over a shorter window, and for blocked events. An event adds to an exposure as F
    # grows with its age; a blocked one does so in proportion to its score.
    recent_report_count: Float64 = stored_as("recent_reports")
    recent_exposure: Float64 = stored_as("recent_exposure")
    blocked_report_count: Float64 = stored_as("blocked_reports")
    blocked_negative_count: Float64 = stored_as("blocked_negatives")
    blocked_exposure: Float64 = stored_as("blocked_exposure")
    undecayed_report_count: Float64 = stored_as("undecayed_reports")
    undecayed_waits: Float64 = stored_as("undecayed_waits")
    # Derived by `estimate_distribution`, at the end of each bucket.
    cumulative: Annotated[Float64Array, BUCKET_COUNT] = stored_as("cumulative")  # F
    negative_cumulative: Annotated[Float64Array, BUCKET_COUNT] = stored_as("negative_cumulative")
    report_count: Float64 = stored_as("report_count")
    reports_per_event: Float64 = stored_as("reports_per_event")


def create_distribution() -> DelayDistribution:
    distribution = DelayDistribution.create()
    distribution.cumulative[-1] = 1.0
    return distribution


def _get_bucket_end(bucket: int) -> float:
    """Return the age at which `bucket` ends, as a fraction of `labels.wait`."""
    return (bucket + 1) * (bucket + 1) / (BUCKET_COUNT * BUCKET_COUNT)


get_bucket_end = jit_inline(_get_bucket_end)
BUCKET_ENDS = tuple(map(_get_bucket_end, range(BUCKET_COUNT)))


@jit_inline
def find_bucket(age_fraction: float) -> int:
    """Return the bucket of a stored event whose age is `age_fraction` of `labels.wait`."""
    return int(min(math.sqrt(max(age_fraction, 0.0)) * BUCKET_COUNT, BUCKET_COUNT - 1.0))


@jit_inline
def get_bucket_probability(distribution: DelayDistribution, bucket: int) -> float:
    previous = distribution.cumulative[bucket - 1] if bucket else 0.0
    return float(distribution.cumulative[bucket] - previous)


@jit_inline
def get_informative_fraction(distribution: DelayDistribution, bucket: int) -> float:
    """Return F at the end of `bucket`, reduced to zero where negatives are labelled as early.

    In such a stream, the absence of a label says nothing about the class.
    """
    fraction = distribution.cumulative[bucket] - 2 * distribution.negative_cumulative[bucket]
    return max(float(fraction), 0.0)


@jit_inline
def are_negatives_labelled(distribution: DelayDistribution) -> bool:
    return bool(distribution.negative_cumulative[BUCKET_COUNT - 1] >= 0.5)


@jit_inline
def get_blocked_report_rate(distribution: DelayDistribution) -> float:
    """Return the fraction of blocked positives that are reported, taking scores as calibrated."""
    if not distribution.is_live and are_negatives_labelled(distribution):
        return 0.0  # In a fully labelled history, labels do not depend on reports.
    exposure = distribution.blocked_exposure + PRIOR_REPORT_COUNT
    return min(distribution.blocked_report_count / exposure, 1.0)


@jit_inline
def get_expected_report_rate(distribution: DelayDistribution, surplus_count: float) -> float:
    """Return the reports per passed event: the lowest of three estimates.

    `surplus_count` reports are for events whose silence has not been counted yet.
    """
    recent_rate = distribution.recent_report_count / max(distribution.recent_exposure, 1e-9)
    # Only events whose silence is being counted: the first bucket keeps filling in an outage.
    exposure = distribution.entry_counts[1] * distribution.cumulative[BUCKET_COUNT - 1]
    overall_rate = max(distribution.report_count - surplus_count, 0.0) / max(exposure, 1.0)
    return min(distribution.reports_per_event, recent_rate, overall_rate)


@jit_inline
def add_report(distribution: DelayDistribution, age_fraction: float) -> None:
    """Count a report for a stored event whose age is `age_fraction` of `labels.wait`."""
    if age_fraction <= MAX_REPORT_AGE_FRACTION:
        distribution.report_counts[find_bucket(age_fraction)] += 1
    else:
        total = distribution.cumulative[BUCKET_COUNT - 1]
        for bucket in range(BUCKET_COUNT):
            distribution.report_counts[bucket] += (
                get_bucket_probability(distribution, bucket) / total
            )
    distribution.recent_report_count += 1
    distribution.undecayed_report_count += 1


@jit_internal
def scale_counts(distribution: DelayDistribution, factor: float, recent_factor: float) -> None:
    for bucket in range(BUCKET_COUNT + 1):
        distribution.entry_counts[bucket] *= factor
        distribution.report_counts[bucket] *= factor
        distribution.negative_counts[bucket] *= factor
    distribution.blocked_report_count *= factor
    distribution.blocked_negative_count *= factor
    distribution.blocked_exposure *= factor
    distribution.recent_report_count *= recent_factor
    distribution.recent_exposure *= recent_factor
    distribution.undecayed_report_count = distribution.undecayed_waits = 0.0


@jit_inline
def decay_counts(distribution: DelayDistribution, wait_fraction: float) -> None:
    """Decay the counts, now that `wait_fraction` of `labels.wait` has passed."""
    distribution.undecayed_waits += wait_fraction
    count, waits = distribution.undecayed_report_count, distribution.undecayed_waits
    if count > 0 and waits >= 1 / BUCKET_COUNT:
        decay = min(count / REPORT_WINDOW_SIZE, waits / WINDOW_WAITS)
        recent_decay = min(count / RECENT_REPORT_WINDOW_SIZE, waits / RECENT_WINDOW_WAITS)
        scale_counts(distribution, 1 / (1 + decay), 1 / (1 + recent_decay))


@jit_inline
def _get_exposure(distribution: DelayDistribution, bucket: int) -> float:
    """Return the events that have been in `bucket`. One that is still in it counts half."""
    entry_counts = distribution.entry_counts
    return float(entry_counts[bucket] + entry_counts[min(bucket + 1, LATE_BUCKET)]) / 2


@jit_internal
def estimate_distribution(distribution: DelayDistribution) -> None:
    """Recompute the derived fields of `distribution` from its counts."""
    total_rate = negative_rate = report_count = prior_rate = 0.0
    for bucket in range(BUCKET_COUNT):
        exposure, count = _get_exposure(distribution, bucket), distribution.report_counts[bucket]
        prior_count = max(PRIOR_REPORT_COUNT - prior_rate * exposure, 0.0) if prior_rate else 0.0
        prior_exposure = prior_count / prior_rate if prior_rate else 0.0
        rate = (count + prior_count) / max(exposure + prior_exposure, count, 1e-9)
        total_rate += rate
        prior_rate = (rate + prior_rate) / 2
        report_count += count
        negative_count = distribution.negative_counts[bucket]
        negative_rate += negative_count / max(exposure, negative_count, 1e-9)
        distribution.cumulative[bucket] = total_rate
        distribution.negative_cumulative[bucket] = negative_rate

    late_count = distribution.report_counts[LATE_BUCKET]
    late_rate = late_count / max(_get_exposure(distribution, LATE_BUCKET), late_count, 1e-9)
    total_rate += min(late_rate, total_rate * MAX_LATE_FRACTION / (1 - MAX_LATE_FRACTION))
    distribution.report_count, distribution.reports_per_event = report_count, total_rate
    if total_rate > 0:
        for bucket in range(BUCKET_COUNT):
            distribution.cumulative[bucket] /= total_rate
    else:
        distribution.cumulative[BUCKET_COUNT - 1] = 1.0
