"""Functions built from IEEE 754 operations alone, so that every CPU gives the same bits."""

import math

import numpy as np

from streamlogit.jit.decorators import jit_inline
from streamlogit.jit.hashing import GOLDEN

LN_2_HIGH, LN_2_LOW = 0.6931471803691238, 1.9082149292705877e-10
EXP_COEFFICIENTS = tuple(1 / math.factorial(power) for power in range(13, -1, -1))
LOG_COEFFICIENTS = tuple(2 / power for power in range(21, 0, -2))
SINE_COEFFICIENTS = tuple((-1) ** k / math.factorial(2 * k + 1) for k in range(11, -1, -1))
MANTISSA_BITS, EXPONENT_BIAS = 52, 1023
SQRT_HALF_BITS = 0x3FE6A09E667F3BCD


@jit_inline
def compute_exp(x: float) -> float:
    """Return e to the power `x`, which is clipped to ±700."""
    x = min(max(x, -700.0), 700.0)
    exponent = np.floor(x * (1 / LN_2_HIGH) + 0.5)
    remainder, total = x - exponent * LN_2_HIGH - exponent * LN_2_LOW, 0.0
    for coefficient in EXP_COEFFICIENTS:
        total = total * remainder + coefficient
    return total * np.int64((int(exponent) + EXPONENT_BIAS) << MANTISSA_BITS).view(np.float64)


@jit_inline
def compute_log(x: float) -> float:
    """Return the natural logarithm of `x`, which must be positive, finite and normal."""
    bits = np.float64(x).view(np.int64)
    exponent = (bits - SQRT_HALF_BITS) >> MANTISSA_BITS
    mantissa = np.int64(bits - (exponent << MANTISSA_BITS)).view(np.float64)
    ratio, total = (mantissa - 1.0) / (mantissa + 1.0), 0.0
    for coefficient in LOG_COEFFICIENTS:
        total = total * (ratio * ratio) + coefficient
    return float(exponent * LN_2_HIGH + (total * ratio + exponent * LN_2_LOW))


@jit_inline
def draw_uniform(index: int | np.uint64) -> float:
    """Return element `index` of a low-discrepancy sequence in [0, 1)."""
    return float(np.int64(np.uint64(index) * GOLDEN >> np.uint64(11)) * 2.0**-53)


@jit_inline
def compute_sigmoid(x: float) -> float:
    return 1.0 / (1.0 + compute_exp(-x))


@jit_inline
def compute_sine(x: float) -> float:
    """Return the sine of `x`, which is in [−π, π] radians, to about 1e-11."""
    square, total = x * x, 0.0
    for coefficient in SINE_COEFFICIENTS:
        total = total * square + coefficient
    return total * x


@jit_inline
def compute_arcsine(x: float) -> float:
    """Return the arcsine of `x`, which is in [0, 1], to about 1e-7."""
    tangent = x / (1.0 + math.sqrt(1.0 - x * x))
    for _ in range(2):  # Each pass halves the angle.
        tangent /= 1.0 + math.sqrt(1.0 + tangent * tangent)
    square = tangent * tangent
    return 8 * tangent * (1 - square * (1 / 3 - square * (1 / 5 - square * (1 / 7 - square / 9))))
