"""Estimates the time range of a file, without the few timestamps that are far outside it."""

import math

import numpy as np
from numpy.typing import NDArray

MAX_SAMPLE_SIZE = 1 << 16
MAX_OUTLIER_FRACTION = 0.01


class TimeRange:
    """Tracks the extremes of a stream of times, and an evenly spaced sample of bounded size."""

    def __init__(self) -> None:
        self.minimum, self.maximum = math.inf, -math.inf
        self._sample = np.empty(0)
        self._count, self._stride = 0, 1

    def add_times(self, times: NDArray[np.float64]) -> None:
        times = times[~np.isnan(times)]
        self.minimum = float(times.min(initial=self.minimum))
        self.maximum = float(times.max(initial=self.maximum))
        self._sample = np.append(self._sample, times[-self._count % self._stride :: self._stride])
        self._count += len(times)
        while len(self._sample) > MAX_SAMPLE_SIZE:
            self._sample, self._stride = self._sample[::2], 2 * self._stride

    def estimate_bounds(self) -> tuple[float, float]:
        """Return the first and last time, or NaN if there is none.

        Times are ignored beyond where the outermost percentile would end at half the rate of the
        next one.
        """
        if not self._count:
            return math.nan, math.nan
        tails = MAX_OUTLIER_FRACTION * np.array([1, 2])
        low, inner_low = np.quantile(self._sample, tails, method="lower")
        high, inner_high = np.quantile(self._sample, 1 - tails, method="higher")
        times = np.append(self._sample, [self.minimum, self.maximum])
        times = times[
            (low - 2 * (inner_low - low) <= times) & (times <= high + 2 * (high - inner_high))
        ]
        return float(times.min()), float(times.max())
