"""Running center and spread of each number, with which the linear encoding standardizes it."""

import math
from typing import Annotated

from streamlogit.jit.decorators import jit_inline
from streamlogit.jit.structs import Float64, Float64Array, Int64, Struct, stored_as

# The first values are summarized by their quartiles, which one outlier cannot move.
INITIAL_SAMPLE_SIZE = 32
MAX_DEVIATIONS = 6.0
SCALE_WINDOW_SIZE = 100_000


class Scale(Struct):
    center: Float64 = stored_as("centre")
    spread: Float64 = stored_as("spread")
    count: Int64 = stored_as("count")
    previous: Float64 = stored_as("previous")
    initial_sample: Annotated[Float64Array, INITIAL_SAMPLE_SIZE] = stored_as("first")


@jit_inline
def update_scale(scale: Scale, value: float) -> None:
    if math.isnan(value):
        return
    if scale.count < INITIAL_SAMPLE_SIZE:
        # Skipping repeats gives a nonzero spread to a number that is nearly always zero.
        if scale.count == 0 or value != scale.previous:
            _add_to_initial_sample(scale, value)
    elif scale.spread == 0:
        scale.count = 0
    else:
        scale.count = min(scale.count + 1, SCALE_WINDOW_SIZE)
        deviations = (value - scale.center) / scale.spread
        deviations = min(max(deviations, -MAX_DEVIATIONS), MAX_DEVIATIONS)
        scale.center += deviations * scale.spread / scale.count
        scale.spread = max(scale.spread * (1 + (deviations**2 - 1) / (2 * scale.count)), 1e-30)


@jit_inline
def _add_to_initial_sample(scale: Scale, value: float) -> None:
    ordered, index = scale.initial_sample, scale.count
    while index > 0 and ordered[index - 1] > value:
        ordered[index] = ordered[index - 1]
        index -= 1
    ordered[index] = scale.previous = value
    low, high = ordered[scale.count // 4], ordered[scale.count - scale.count // 4]
    scale.center, scale.spread = (low + high) / 2, (high - low) / 2
    scale.count += 1
