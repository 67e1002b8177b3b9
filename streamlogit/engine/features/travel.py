"""Distance and speed between an entity's consecutive locations."""

import math

import numpy as np
from numpy.typing import NDArray

from streamlogit.engine.features.profile import DISTANCE, SPEED, EventStatistics
from streamlogit.jit.arithmetic import compute_arcsine, compute_sine
from streamlogit.jit.decorators import jit_inline

EARTH_DIAMETER_KM = 12_742.0
RADIANS_PER_DEGREE = math.pi / 180
MIN_TRAVEL_SECONDS = 60.0  # A shorter interval would turn positioning noise into speed.

type Point = tuple[float, float, float]  # on the unit sphere; NaN if unknown


@jit_inline
def convert_to_point(latitude: float, longitude: float) -> Point:
    """Convert degrees to a point. Coordinates out of range, and (0, 0), are unknown."""
    if not (abs(latitude) <= 90 and abs(longitude) <= 180 and (latitude or longitude)):
        return math.nan, math.nan, math.nan
    north, east = latitude * RADIANS_PER_DEGREE, longitude * RADIANS_PER_DEGREE
    radius = compute_sine(math.pi / 2 - abs(north))
    x, y = radius * compute_sine(math.pi / 2 - abs(east)), radius * compute_sine(east)
    return x, y, compute_sine(north)


@jit_inline
def observe_location(
    events: EventStatistics, time: float, point: Point, values: NDArray[np.float32]
) -> None:
    """Move an entity to `point` at `time`, and write the distance and speed to `values`."""
    if math.isnan(point[0]):
        return
    previous, squared_chord = events.location, 0.0
    has_previous = previous[0] != 0 or previous[1] != 0 or previous[2] != 0
    for axis in range(3):
        difference = np.float32(point[axis]) - previous[axis]
        squared_chord += difference * difference
        previous[axis] = point[axis]
    if has_previous:
        distance = EARTH_DIAMETER_KM * compute_arcsine(min(math.sqrt(squared_chord) / 2, 1.0))
        hours = max(abs(time - events.location_time), MIN_TRAVEL_SECONDS) / 3600
        values[DISTANCE], values[SPEED] = distance, distance / hours
    events.location_time = time
