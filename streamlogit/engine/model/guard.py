"""Detects that wrong labels have made the model classify ordinary traffic as positive.

The guard keeps canaries: past events that had low scores and proved negative. As labels arrive, it
scores them again with the current weights and profiles. A real attack is new traffic and does not
affect the canaries. Wrong labels raise their scores, whatever the threshold.

A generation ends after a number of steps: the engine copies its learned state, and the canaries
collected meanwhile replace the active ones. The copy before the last is the last good state, since
the last may include wrong labels that have not been detected yet.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamlogit.engine.features.row import Row, copy_row, get_row
from streamlogit.jit.decorators import jit_inline
from streamlogit.jit.structs import Bool, Float64, Int64, Struct, stored_as

CANARY_COUNT = 128
MIN_CANARY_COUNT = 32
STEPS_PER_CHECK = 16
CHECK_WINDOW_SIZE = 64
TRIP_FRACTION = 0.35
# While this fraction of checks is positive, a generation lasts MAX_LENGTH_MULTIPLIER times as long.
SUSPECT_FRACTION = 0.1
MAX_LENGTH_MULTIPLIER = 4
MIN_GENERATION_LENGTH = 1000
# A positive label for an event with a low score brings the next check this many steps closer.
CONTRADICTION_STEPS = 3


class GuardState(Struct):
    is_enabled: Bool = stored_as("enabled")
    is_tripped: Bool = stored_as("tripped")
    has_good_state: Bool = stored_as("has_good_state")
    trip_count: Int64 = stored_as("trips")
    step_count: Int64 = stored_as("labels")  # in this generation
    generation_length: Int64 = stored_as("generation")  # in steps
    feature_count: Int64 = stored_as("features")  # summed over this generation's steps
    last_check_step: Int64 = stored_as("checked_at")
    check_count: Int64 = stored_as("checks")
    positive_fraction: Float64 = stored_as("condemned_share")
    collected_count: Int64 = stored_as("gathered")
    active_count: Int64 = stored_as("on_watch")


class Guard(NamedTuple):
    state: GuardState
    collected_rows: NDArray[np.uint8]  # (canaries, row bytes)
    active_rows: NDArray[np.uint8]


def create_guard(is_enabled: bool, max_row_size: int) -> Guard:
    state = GuardState.create()
    state.is_enabled, state.generation_length = is_enabled, MIN_GENERATION_LENGTH
    shape = CANARY_COUNT * is_enabled, max_row_size
    return Guard(state, np.zeros(shape, np.uint8), np.zeros(shape, np.uint8))


def begin_generation(guard: Guard, example_count: int, copied_byte_count: int) -> None:
    """Activate the collected canaries, and choose the length of the next generation.

    It is as short as possible while copying `copied_byte_count` stays a small part of the work.
    """
    state = guard.state
    if state.collected_count >= MIN_CANARY_COUNT:
        guard.active_rows[:] = guard.collected_rows
        state.active_count, state.collected_count = min(state.collected_count, CANARY_COUNT), 0
    work = max(2 * state.feature_count, state.step_count, 1)
    amortized_length = copied_byte_count * state.step_count // work
    state.generation_length = max(MIN_GENERATION_LENGTH, min(example_count // 4, amortized_length))
    state.step_count = state.feature_count = state.last_check_step = 0


def reset_guard(guard: Guard) -> None:
    """Discard the checks and collected canaries of a model that has been replaced."""
    state = guard.state
    state.positive_fraction = 0.0
    state.step_count = state.feature_count = state.last_check_step = state.collected_count = 0


@jit_inline
def needs_canary(state: GuardState) -> bool:
    """Return whether to collect the current example: all at first, and then a sample."""
    is_sampled = state.collected_count < CANARY_COUNT or state.step_count % STEPS_PER_CHECK == 0
    return state.is_enabled and is_sampled


@jit_inline
def add_canary(guard: Guard, row: Row) -> None:
    copy_row(row, get_row(guard.collected_rows[guard.state.collected_count % CANARY_COUNT], 0))
    guard.state.collected_count += 1


@jit_inline
def is_check_due(state: GuardState) -> bool:
    return state.active_count > 0 and state.step_count >= state.last_check_step + STEPS_PER_CHECK


@jit_inline
def get_next_canary(guard: Guard) -> Row:
    return get_row(guard.active_rows[guard.state.check_count % guard.state.active_count], 0)


@jit_inline
def record_check(state: GuardState, is_positive: bool) -> None:
    state.last_check_step = state.step_count
    state.check_count += 1
    state.positive_fraction += (is_positive - state.positive_fraction) / CHECK_WINDOW_SIZE


@jit_inline
def should_trip(state: GuardState) -> bool:
    return state.has_good_state and state.positive_fraction >= TRIP_FRACTION


@jit_inline
def is_generation_over(state: GuardState) -> bool:
    length_multiplier = MAX_LENGTH_MULTIPLIER if state.positive_fraction >= SUSPECT_FRACTION else 1
    return state.is_enabled and state.step_count >= length_multiplier * state.generation_length
