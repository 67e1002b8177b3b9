"""One entity's running statistics, and the values that they give an event.

Most averages decay with the entity's own events, and durations are relative to its mean interval or
are binned by their logarithm. So a card that pays twice a day and a sender that mails twice a
second get equally useful values.

`EventStatistics` come from events and `LabelStatistics` from labels. They are separate so that
labels can be rolled back.
"""

import math
from typing import Annotated, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamlogit.jit.decorators import jit_inline
from streamlogit.jit.structs import Float32, Float32Array, Float64, Struct, stored_as

# Running statistics are four numbers: the mean, the mean absolute deviation, and two counts.
MEAN, DEVIATION, SAMPLE_COUNT, OUTLIER_COUNT = range(4)
AMOUNT_WINDOW_SIZE, INTERVAL_WINDOW_SIZE = 128, 32
# A value that differs from the mean by this factor is ignored, unless such values persist.
OUTLIER_FACTOR = 100.0
OUTLIERS_TO_RESTART = 32
MAX_MAGNITUDE = 1e29

OUTLIER_DEVIATIONS = 6.0
ANOMALOUS_DEVIATIONS = 4.0
ANOMALOUS_OUTLIER_RATE = 0.07  # more than one recent outlier
SHORT_LABEL_WINDOW_SIZE, LONG_LABEL_WINDOW_SIZE = 4, 32
MIN_RATE = 1 / 64
WINDOW_SECONDS = (3600.0, 86400.0, 604800.0)
PRIOR_EVENT_COUNT = 5.0


class EventStatistics(Struct):
    last_time: Float64 = stored_as("last")
    amounts: Annotated[Float32Array, 4] = stored_as("amounts")
    intervals: Annotated[Float32Array, 4] = stored_as("gaps")
    count: Float32 = stored_as("count")
    mean_interval: Float32 = stored_as("pace")
    short_decayed_count: Float32 = stored_as("burst")
    long_decayed_count: Float32 = stored_as("busy")
    outlier_rate: Float32 = stored_as("outliers")
    peak_deviations: Float32 = stored_as("peak")
    previous_amount: Float32 = stored_as("previous_amount")
    age: Float32 = stored_as("age")  # the seconds from its first event to its last
    # Exponentially decayed over each of WINDOW_SECONDS.
    window_counts: Annotated[Float32Array, 3] = stored_as("window_counts")
    window_sums: Annotated[Float32Array, 3] = stored_as("window_sums")
    location: Annotated[Float32Array, 3] = stored_as("location")  # a unit vector, or zero
    location_time: Float64 = stored_as("location_time")


class LabelStatistics(Struct):
    last_positive_time: Float64 = stored_as("last_fraud")
    last_negative_time: Float64 = stored_as("last_honest")
    run_start_time: Float64 = stored_as("run_start")
    run_length: Float32 = stored_as("run")  # consecutive positives
    recent_rate: Float32 = stored_as("recent_rate")
    long_rate: Float32 = stored_as("long_rate")
    label_delay: Float32 = stored_as("delay")
    positive_count: Float32 = stored_as("positives")


class ProfileValue(NamedTuple):
    """`name` and `family` are hash salts, and `name` appears in reasons. They never change."""

    name: str
    family: str
    bins_per_octave: tuple[int, ...]
    template: str  # of {entity} and {amount}, and the value as in reasons.VALUE_FORMATS


WINDOW_PHRASES = {"hour": "an hour", "day": "a day", "week": "a week"}
VALUES = tuple(
    ProfileValue(*fields)
    for fields in (
        ("count", "velocity", (1,), "this {entity} was seen {times} before"),
        ("gap", "velocity", (1,), "this {entity} was last seen {duration} ago"),
        ("pace", "velocity", (1,), "this {entity} is lately seen every {duration}"),
        ("burst", "velocity", (1,), "about {count} in quick succession on this {entity}"),
        ("busy", "velocity", (2,), "{count} lately on this {entity}, where 8 is usual"),
        ("ratio", "habit", (4,), "{amount} is {number}× this {entity}'s usual"),
        ("deviations", "habit", (4,), "{amount} is {number} deviations over this {entity}'s usual"),
        ("outliers", "habit", (1,), "{share} of this {entity}'s recent events had a huge {amount}"),
        ("peak", "habit", (2,), "this {entity}'s {amount} was lately {number} deviations high"),
        ("recent_rate", "known", (1,), "{share} of this {entity}'s last few labels were bad"),
        ("long_rate", "known", (1,), "{share} of this {entity}'s labels were bad"),
        ("run", "known", (1,), "this {entity} had a run of about {count} that proved bad"),
        ("since_bad", "known", (1,), "this {entity}'s last known bad event was {duration} ago"),
        ("run_age", "known", (2, 16), "this {entity}'s run of bad events began {duration} ago"),
        ("since_good", "known", (16,), "this {entity}'s last known good event was {duration} ago"),
        ("age", "history", (1,), "this {entity} was first seen {duration} ago"),
        ("previous_amount", "history", (2,), "this {entity}'s previous {amount} was {number}"),
        *(
            (f"count_{name}", "windows", (2,), f"{{count}} on this {{entity}} in about {phrase}")
            for name, phrase in WINDOW_PHRASES.items()
        ),
        *(
            (
                f"mean_{name}",
                "windows",
                (2,),
                f"this {{entity}}'s {{amount}} averages {{number}} over {phrase}",
            )
            for name, phrase in WINDOW_PHRASES.items()
        ),
        ("positive_rate", "rate", (), "{share} of this {entity}'s events were bad"),
        ("distance", "travel", (2,), "{number} km from this {entity}'s last location"),
        ("speed", "travel", (2,), "{number} km/h from this {entity}'s last location"),
    )
)
VALUE_COUNT = len(VALUES)
COUNT, INTERVAL, MEAN_INTERVAL, SHORT_COUNT, LONG_COUNT = range(5)
RATIO, DEVIATIONS, OUTLIERS, PEAK = range(5, 9)
RECENT_RATE, LONG_RATE, RUN_LENGTH, SINCE_POSITIVE, RUN_AGE, SINCE_NEGATIVE = range(9, 15)
AGE, PREVIOUS_AMOUNT, FIRST_WINDOW_COUNT, FIRST_WINDOW_MEAN = 15, 16, 17, 20
POSITIVE_RATE, DISTANCE, SPEED = range(23, 26)
VERSION_1_VALUE_COUNT = 15
BASIC_FAMILIES, DEFAULT_FAMILIES = ("velocity", "habit", "known"), ("history", "windows")
TRAVEL_FAMILY = "travel"
# These also get a monotone term, which extrapolates to bins that have never been trained.
MONOTONE_DURATIONS = (INTERVAL, MEAN_INTERVAL)
MONOTONE_VALUES = (SHORT_COUNT, RATIO, FIRST_WINDOW_COUNT, SPEED)


@jit_inline
def depends_on_labels(value_index: int) -> bool:
    return RECENT_RATE <= value_index <= SINCE_NEGATIVE or value_index == POSITIVE_RATE


@jit_inline
def compute_decay(time_constants: float) -> float:
    """Return about exp(−`time_constants`), as (1 + x/8) to the power −8."""
    root = 1.0 / (1.0 + time_constants / 8)
    square = root * root
    return (square * square) * (square * square)


@jit_inline
def reset_event_statistics(events: EventStatistics) -> None:
    events.last_time = events.count = events.mean_interval = 0.0
    events.short_decayed_count = events.long_decayed_count = 0.0
    events.outlier_rate = events.peak_deviations = 0.0
    for index in range(len(events.amounts)):
        events.amounts[index] = events.intervals[index] = 0.0
    events.previous_amount = events.age = events.location_time = 0.0
    for index in range(3):
        events.window_counts[index] = events.window_sums[index] = events.location[index] = 0.0


@jit_inline
def reset_label_statistics(labels: LabelStatistics) -> None:
    labels.last_positive_time = labels.last_negative_time = -math.inf
    labels.run_start_time = math.inf
    labels.run_length = labels.recent_rate = labels.long_rate = labels.label_delay = 0.0
    labels.positive_count = 0.0


@jit_inline
def observe_event(
    events: EventStatistics,
    labels: LabelStatistics,
    time: float,
    amount: float,
    values: NDArray[np.float32],
) -> None:
    """Add an event to `events`, and write its profile `values`, NaN where undefined."""
    for index in range(VALUE_COUNT):
        values[index] = math.nan
    values[POSITIVE_RATE] = labels.positive_count / (events.count + PRIOR_EVENT_COUNT)
    _observe_windows(events, time, amount, values)
    _observe_time(events, time, values)
    _observe_amount(events, amount, values)

    # Label statistics expire when labels stop, as they do for an entity that is being blocked.
    unlabelled_seconds = time - max(labels.last_positive_time, labels.last_negative_time)
    if unlabelled_seconds <= 2 * labels.label_delay + 8 * events.intervals[MEAN]:
        values[RECENT_RATE] = _keep_if_above(labels.recent_rate, MIN_RATE)
        values[LONG_RATE] = _keep_if_above(labels.long_rate, MIN_RATE)
        values[RUN_LENGTH] = _keep_if_above(labels.run_length, 0.0)
        if labels.run_length >= 0.25:
            values[RUN_AGE] = max(time - labels.run_start_time, 0.0)
            if labels.last_negative_time > -math.inf:
                values[SINCE_NEGATIVE] = max(time - labels.last_negative_time, 0.0)
    if labels.last_positive_time > -math.inf:
        values[SINCE_POSITIVE] = max(time - labels.last_positive_time, 0.0)


@jit_inline
def has_anomalous_amount(values: NDArray[np.float32]) -> bool:
    """Return whether the profile `values` of an event show anomalous spending for its entity."""
    return bool(
        values[DEVIATIONS] >= ANOMALOUS_DEVIATIONS or values[OUTLIERS] > ANOMALOUS_OUTLIER_RATE
    )


@jit_inline
def add_label(
    labels: LabelStatistics, time: float, now: float, is_positive: bool, is_explained: bool
) -> None:
    """Add a label that arrives `now` for an event at `time`.

    A positive that `is_explained` by one entity's spending is weak evidence about the others: a
    stolen card does not imply a compromised terminal.
    """
    labels.positive_count += is_positive
    labels.recent_rate += (is_positive - labels.recent_rate) / SHORT_LABEL_WINDOW_SIZE
    labels.long_rate += (is_positive - labels.long_rate) / LONG_LABEL_WINDOW_SIZE
    if time >= max(labels.last_positive_time, labels.last_negative_time):
        labels.label_delay = max(now - time, 0.0)
    if is_positive:
        labels.last_positive_time = max(labels.last_positive_time, time)
        if time >= labels.last_negative_time:
            labels.run_start_time = min(labels.run_start_time, time)
            labels.run_length += 0.125 if is_explained else 1.0
    else:
        labels.last_negative_time = max(labels.last_negative_time, time)
        if time >= labels.last_positive_time:
            labels.run_length, labels.run_start_time = 0.0, math.inf
        elif time >= labels.run_start_time:
            labels.run_length = min(labels.run_length, 1.0)
            labels.run_start_time = labels.last_positive_time


@jit_inline
def retract_label(labels: LabelStatistics, time: float, is_positive: bool) -> None:
    """Undo `add_label` for the event at `time`. The rates are exact if no label has come since."""
    labels.positive_count = max(labels.positive_count - is_positive, 0)
    short, long = SHORT_LABEL_WINDOW_SIZE, LONG_LABEL_WINDOW_SIZE
    labels.recent_rate = min(max((labels.recent_rate * short - is_positive) / (short - 1), 0), 1)
    labels.long_rate = min(max((labels.long_rate * long - is_positive) / (long - 1), 0), 1)
    if is_positive and time == labels.last_positive_time:
        labels.last_positive_time = -math.inf


@jit_inline
def _keep_if_above(value: float, minimum: float) -> float:
    return value if value > minimum else math.nan


@jit_inline
def _observe_windows(
    events: EventStatistics, time: float, amount: float, values: NDArray[np.float32]
) -> None:
    """Write an event's age, previous amount, and windowed counts and means, which include it."""
    interval = abs(time - events.last_time) if events.count else 0.0
    events.age = max(events.age + time - events.last_time, 0.0) if events.count else 0.0
    values[AGE], values[PREVIOUS_AMOUNT] = events.age, _keep_if_above(events.previous_amount, 0.0)
    has_amount = 0 <= amount < MAX_MAGNITUDE
    events.previous_amount = amount if has_amount else 0.0
    for window, seconds in enumerate(WINDOW_SECONDS):
        decay = compute_decay(interval * (1 / seconds))
        count, total = events.window_counts[window] * decay, events.window_sums[window] * decay
        total += amount if has_amount else total / max(count, 1.0)
        events.window_counts[window], events.window_sums[window] = count + 1, total
        values[FIRST_WINDOW_COUNT + window] = count + 1
        values[FIRST_WINDOW_MEAN + window] = _keep_if_above(total / (count + 1), 0.0)


@jit_inline
def _observe_time(events: EventStatistics, time: float, values: NDArray[np.float32]) -> None:
    values[COUNT] = events.count
    if events.count > 0:
        interval = abs(time - events.last_time)
        _update_running_statistics(events.intervals, interval, INTERVAL_WINDOW_SIZE)
        mean = events.intervals[MEAN]
        clipped = min(interval, OUTLIER_FACTOR * mean)
        events.mean_interval += (clipped - events.mean_interval) / min(events.count, 4)
        if interval > 0 and mean > 0:
            events.short_decayed_count *= mean / (mean + 16 * interval)
            events.long_decayed_count *= mean / (mean + interval / 8)
        values[INTERVAL], values[MEAN_INTERVAL] = interval, events.mean_interval
    events.last_time = time
    events.count += 1
    events.short_decayed_count += 1
    events.long_decayed_count += 1
    values[SHORT_COUNT], values[LONG_COUNT] = events.short_decayed_count, events.long_decayed_count


@jit_inline
def _observe_amount(events: EventStatistics, amount: float, values: NDArray[np.float32]) -> None:
    amounts = events.amounts
    values[OUTLIERS] = _keep_if_above(events.outlier_rate, MIN_RATE)
    values[PEAK] = _keep_if_above(events.peak_deviations, 1.0)
    if not 0 <= amount < MAX_MAGNITUDE:
        return
    if amounts[SAMPLE_COUNT] > 0:
        values[RATIO] = min(amount / amounts[MEAN], 1e6)
    if amounts[SAMPLE_COUNT] > 3:
        deviation = max(amounts[DEVIATION], amounts[MEAN] / 16)
        deviations = min((amount - amounts[MEAN]) / deviation, 1024.0)
        values[DEVIATIONS] = _keep_if_above(deviations, 1.0)
        events.outlier_rate += ((deviations > OUTLIER_DEVIATIONS) - events.outlier_rate) / 16
        events.peak_deviations = max(0.9 * events.peak_deviations, min(deviations, 32.0))
    _update_running_statistics(amounts, amount, AMOUNT_WINDOW_SIZE)


@jit_inline
def _update_running_statistics(
    statistics: NDArray[np.float32], value: float, window_size: int
) -> None:
    if not 1 / MAX_MAGNITUDE < value < MAX_MAGNITUDE:
        return
    mean = statistics[MEAN]
    if value > OUTLIER_FACTOR * mean or value * OUTLIER_FACTOR < mean:
        statistics[OUTLIER_COUNT] += 1
        if statistics[OUTLIER_COUNT] >= min(statistics[SAMPLE_COUNT], OUTLIERS_TO_RESTART):
            statistics[MEAN], statistics[DEVIATION] = value, value / 2
            statistics[SAMPLE_COUNT], statistics[OUTLIER_COUNT] = 1, 0
        return
    statistics[OUTLIER_COUNT] = 0
    count = min(statistics[SAMPLE_COUNT] + 1, window_size)
    statistics[SAMPLE_COUNT] = count
    # The step is clipped, so that a few large fraudulent amounts do not move the mean.
    step = min(value - mean, 3 * max(statistics[DEVIATION], mean if count < 8 else mean / 16))
    statistics[MEAN] += step / statistics[SAMPLE_COUNT]
    statistics[DEVIATION] += (abs(step) - statistics[DEVIATION]) / statistics[SAMPLE_COUNT]
