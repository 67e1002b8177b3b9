"""Point estimates with 95% confidence intervals."""

import math
from typing import NamedTuple

Z_SCORE = 1.96
MAX_UNOBSERVED_FRACTION = 0.1


class Estimate(NamedTuple):
    """`value` is NaN if only the bounds are known, and all three are if it is undefined."""

    value: float = math.nan
    low: float = math.nan
    high: float = math.nan


def estimate_proportion(success_count: float, trial_count: float) -> Estimate:
    """Return `success_count / trial_count` with its Wilson score interval."""
    if not trial_count or math.isnan(success_count):
        return Estimate()
    value, correction = success_count / trial_count, Z_SCORE**2 / trial_count
    centre = (value + correction / 2) / (1 + correction)
    radius = math.sqrt(correction * (value * (1 - value) + correction / 4)) / (1 + correction)
    return Estimate(value, max(centre - radius, 0.0), min(centre + radius, 1.0))


def estimate_average_precision(value: float, positive_count: int) -> Estimate:
    """Return `value` with the interval of a proportion of `positive_count` trials."""
    return estimate_proportion(min(value, 1.0) * positive_count, positive_count)


def estimate_precision(
    true_positive_count: float, false_positive_count: float, unobserved_count: float
) -> Estimate:
    """Estimate the precision of flags, of which `unobserved_count` could not get a label.

    The interval covers either class for those flags. There is no point estimate if they are many,
    or if they may hide the only false positives.
    """
    labelled_count = true_positive_count + false_positive_count
    value = estimate_proportion(true_positive_count, labelled_count).value
    flag_count = labelled_count + unobserved_count
    if unobserved_count > (MAX_UNOBSERVED_FRACTION * flag_count if false_positive_count else 0):
        value = math.nan
    return Estimate(
        value,
        estimate_proportion(true_positive_count, flag_count).low,
        estimate_proportion(true_positive_count + unobserved_count, flag_count).high,
    )
