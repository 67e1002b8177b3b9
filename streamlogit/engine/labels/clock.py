"""The engine's clock: event time that wrong timestamps, backfills and pauses cannot advance.

`now` follows the median of the last `WINDOW_SIZE` event times. Everything that ages does so on
`elapsed`, which follows `now` only at a plausible rate:

- A token bucket limits how far `elapsed` advances per event. A larger advance is a *jump*, and is
  not credited. Jumps that recur, as in a stream dated by the week, enlarge the bucket.
- If the traffic returns to where the clock was before a jump, the clock returns at once.
- Older events move nothing, unless they outnumber all the events that agreed with the clock.
"""

import math
from typing import Annotated

import numpy as np
from numpy.typing import NDArray

from streamlogit.jit.decorators import jit_inline, kernel
from streamlogit.jit.structs import Float64, Float64Array, Int64, Struct, stored_as

WINDOW_SIZE = 15
DAY_SECONDS = 86400.0
MAX_AGE_SECONDS = 400 * DAY_SECONDS  # An older timestamp is treated as missing.
# An event may be a day ahead of the clock, plus the time that this many rows usually take.
MAX_SKEW_ROWS = 64
# `elapsed` advances at most this many times as fast, per event, as its long-run mean.
MAX_RATE_FACTOR = 32.0
RATE_WINDOW_SIZE = 16384
# Over the first events the stream's rate is unknown, so a step of up to two waits is credited.
WARM_UP_ROWS = 256


class Clock(Struct):
    now: Float64 = stored_as("now")
    elapsed: Float64 = stored_as("elapsed")
    first_time: Float64 = stored_as("first")
    recent_seconds_per_row: Float64 = stored_as("seconds_per_row")
    mean_seconds_per_row: Float64 = stored_as("mean_seconds_per_row")
    tick_count: Int64 = stored_as("ticks")
    recent_times: Annotated[Float64Array, WINDOW_SIZE] = stored_as("recent")
    budget_seconds: Float64 = stored_as("budget")
    last_jump_seconds: Float64 = stored_as("last_jump")
    # `now` and `elapsed` before the recent jumps. The first is NaN if there are none.
    jump_origin: Float64 = stored_as("jump_origin")
    jump_elapsed: Float64 = stored_as("jump_elapsed")
    vote_count: Int64 = stored_as("votes")  # events that agreed with `now`, less those far behind


def create_clock() -> Clock:
    clock = Clock.create()
    clock.now = clock.first_time = clock.jump_origin = math.nan
    clock.budget_seconds = math.inf
    return clock


@jit_inline
def resolve_time(time: float, arrival_time: float) -> float:
    """Return an event's own `time`, unless that is missing or a day after its `arrival_time`."""
    is_implausible = arrival_time > 0 and time > arrival_time + DAY_SECONDS
    return arrival_time if math.isnan(time) or is_implausible else time


@kernel
def resolve_times(
    times: NDArray[np.float64], arrival_times: NDArray[np.float64], output: NDArray[np.float64]
) -> None:
    for index in range(len(output)):
        output[index] = resolve_time(times[index], arrival_times[index])


@jit_inline
def _get_tolerance(clock: Clock, wait: float) -> float:
    """Return the difference from `now`, in seconds, that is ordinary for the stream."""
    return min(DAY_SECONDS, wait / 4) + MAX_SKEW_ROWS * clock.mean_seconds_per_row


@jit_inline
def tick_clock(clock: Clock, time: float, wait: float) -> None:
    """Add an event `time`. `wait` is `labels.wait` in seconds, which scales the tolerance."""
    if not math.isfinite(time):
        return
    recent_times = clock.recent_times
    if clock.tick_count == 0:
        clock.now = clock.first_time = time
        for index in range(WINDOW_SIZE):
            recent_times[index] = time
    recent_times[clock.tick_count % WINDOW_SIZE] = time
    clock.tick_count += 1

    # The first time could not be checked against others, so at first the clock returns freely.
    is_starting, now = clock.tick_count <= WINDOW_SIZE, clock.now
    tolerance = _get_tolerance(clock, wait)
    earliest = now if is_starting else now - tolerance
    ahead_count, behind_count, nearest = 0, 0, math.inf
    for index in range(WINDOW_SIZE):
        other = recent_times[index]
        ahead_count += other > now
        behind_count += other < earliest
        nearest = min(nearest, other if other > now else math.inf)

    advance = 0.0
    if behind_count > WINDOW_SIZE // 2 and time < earliest:
        clock.vote_count -= 1
        if time >= clock.jump_origin - tolerance:
            credited = clock.elapsed - clock.jump_elapsed
            _rewind_clock(clock, min(clock.jump_origin + credited, time + tolerance / 2))
        elif is_starting or clock.vote_count < 0:
            _rewind_clock(clock, time)
    else:
        clock.vote_count += 1
        advance = _advance_clock(clock, nearest if ahead_count > WINDOW_SIZE // 2 else now, wait)
    if is_starting and advance == 0.0:
        clock.first_time = clock.now
    clock.recent_seconds_per_row += (advance - clock.recent_seconds_per_row) / MAX_SKEW_ROWS


@jit_inline
def _advance_clock(clock: Clock, time: float, wait: float) -> float:
    """Move `now` forward to `time`, and return the seconds that are credited to `elapsed`."""
    step, capacity = time - clock.now, _get_tolerance(clock, wait) + 2 * clock.last_jump_seconds
    budget = min(clock.budget_seconds + MAX_RATE_FACTOR * clock.mean_seconds_per_row, capacity)
    if clock.tick_count <= WARM_UP_ROWS:
        budget = _get_tolerance(clock, wait) + min(2 * wait, MAX_AGE_SECONDS)
    window_size = min(clock.tick_count, RATE_WINDOW_SIZE)
    clock.mean_seconds_per_row += (min(step, budget) - clock.mean_seconds_per_row) / window_size
    if step > budget:
        if math.isnan(clock.jump_origin):
            clock.jump_origin, clock.jump_elapsed = clock.now, clock.elapsed
        clock.last_jump_seconds = min(step, MAX_AGE_SECONDS)
        budget = step = 0.0
    elif clock.elapsed - clock.jump_elapsed > wait:
        clock.jump_origin = math.nan
    clock.now, clock.budget_seconds = time, budget - step
    clock.elapsed += step
    return step


@jit_inline
def _rewind_clock(clock: Clock, time: float) -> None:
    clock.now, clock.jump_origin = time, math.nan
    clock.last_jump_seconds, clock.budget_seconds = 0.0, math.inf
    clock.vote_count = max(clock.vote_count, 0)


@jit_inline
def is_far_ahead(clock: Clock, time: float) -> bool:
    """Return whether `time` is either wrong or among the first after a pause."""
    return time - clock.now >= DAY_SECONDS + MAX_SKEW_ROWS * clock.recent_seconds_per_row


@jit_inline
def convert_to_elapsed(clock: Clock, time: float) -> float:
    """Return an event's `time` on the `elapsed` scale. A missing or implausible one is now."""
    skew = time - clock.now
    if abs(time - clock.jump_origin) < min(DAY_SECONDS, abs(skew)):  # It precedes the last jump.
        return min(clock.jump_elapsed + time - clock.jump_origin, clock.elapsed)
    is_plausible = skew > -MAX_AGE_SECONDS and not is_far_ahead(clock, time)
    return clock.elapsed + (skew if is_plausible else 0.0)


@jit_inline
def is_older_than(clock: Clock, time: float, seconds: float) -> bool:
    """Return whether `time` is over `seconds` behind the clock, both before and after a jump."""
    return time < (clock.jump_origin if clock.jump_origin < clock.now else clock.now) - seconds
