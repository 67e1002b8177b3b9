"""When the trees are refitted, as a function of the stream alone.

A refit starts when the rarer class has grown by a third, or has grown at all over a month. Its
trees take effect after a lag in both event time and rows. Every worker fits the same sample in the
background, so all switch to the same trees at the same event, and a live stream never waits.
"""

from streamlogit.jit.decorators import jit_inline
from streamlogit.jit.structs import Bool, Float64, Int64, Struct, stored_as

MIN_NEW_EXAMPLES = 30
GROWTH_FRACTION = 1 / 3
MAX_INTERVAL_SECONDS = 30 * 86400.0
LAG_SECONDS = 60.0
MAX_LAG_ROWS = 8192
LAG_ROW_DIVISOR = 16


class RefitSchedule(Struct):
    is_pending: Bool = stored_as("pending")
    unsampled_count: Float64 = stored_as("unsampled")  # examples from before there was a sample
    # At the start of the last refit.
    minority_count: Float64 = stored_as("minority")
    start_time: Float64 = stored_as("start_time")  # on the clock's `elapsed` scale
    switch_event_count: Int64 = stored_as("switch_events")


@jit_inline
def is_start_due(schedule: RefitSchedule, minority_count: float, time: float) -> bool:
    """Return whether to start a refit at `time`, given the examples of the rarer class."""
    new_count = minority_count - schedule.minority_count
    if schedule.is_pending or new_count < MIN_NEW_EXAMPLES:
        return False
    has_grown = new_count >= GROWTH_FRACTION * schedule.minority_count
    return has_grown or time - schedule.start_time >= MAX_INTERVAL_SECONDS


@jit_inline
def record_start(
    schedule: RefitSchedule, minority_count: float, time: float, event_count: int
) -> None:
    schedule.is_pending, schedule.minority_count, schedule.start_time = True, minority_count, time
    schedule.switch_event_count = event_count + min(event_count // LAG_ROW_DIVISOR, MAX_LAG_ROWS)


def is_switch_due_python(schedule: RefitSchedule, time: float, event_count: int) -> bool:
    """Return whether the pending trees take effect. `time` is zero if events have no times."""
    has_lagged = time >= schedule.start_time + LAG_SECONDS or not time
    return schedule.is_pending and has_lagged and event_count >= schedule.switch_event_count


is_switch_due = jit_inline(is_switch_due_python)
