"""Aggregates the log loss over the file into a bounded number of buckets."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import median_filter
from scipy.special import entr

MAX_BUCKET_COUNT = 1024
MAX_POINT_COUNT = 60
MIN_MINORITY_COUNT_PER_POINT = 10  # events outside the majority class; fewer make the curve noisy
MAX_PLOTTABLE_TIME = 253_000_000_000.0  # in the year 9987


class LossCurve(NamedTuple):
    row_indexes: NDArray[np.float64]
    times: NDArray[np.float64] | None
    losses: NDArray[np.float64]
    base_rate: float  # the log loss of always predicting the class frequencies


class Timeline:
    """Sums losses in buckets of equal row count, which doubles whenever the buckets are full."""

    def __init__(self, class_count: int) -> None:
        self._row_count = 0
        self._bucket_size = 1
        self._losses, self._labelled_counts = np.zeros((2, MAX_BUCKET_COUNT))
        self._first_times = np.full(MAX_BUCKET_COUNT, np.nan)
        self._class_counts = np.zeros(class_count)

    def add_losses(
        self, times: NDArray[np.float64], labels: NDArray[np.int8], losses: NDArray[np.float64]
    ) -> None:
        while self._row_count + len(times) > self._bucket_size * MAX_BUCKET_COUNT:
            self._merge_buckets()
        buckets, offsets = np.divmod(self._row_count + np.arange(len(times)), self._bucket_size)
        known = labels >= 0
        self._losses += np.bincount(buckets[known], losses[known], MAX_BUCKET_COUNT)
        self._labelled_counts += np.bincount(buckets[known], minlength=MAX_BUCKET_COUNT)
        self._class_counts += np.bincount(labels[known], minlength=len(self._class_counts))
        self._first_times[buckets[offsets == 0]] = times[offsets == 0]
        self._row_count += len(times)

    def _merge_buckets(self) -> None:
        half = MAX_BUCKET_COUNT // 2
        for sums in (self._losses, self._labelled_counts):
            sums[:half], sums[half:] = sums.reshape(half, 2).sum(axis=1), 0.0
        self._first_times[:half], self._first_times[half:] = self._first_times[::2], np.nan
        self._bucket_size *= 2

    def _interpolate_times(self, row_indexes: NDArray[np.float64]) -> NDArray[np.float64] | None:
        """Return the median-filtered event time at `row_indexes`; None without times."""
        timed = np.flatnonzero((self._first_times >= 0) & (self._first_times <= MAX_PLOTTABLE_TIME))
        if len(timed) < 2:
            return None
        smoothed = np.maximum.accumulate(median_filter(self._first_times[timed], 3, mode="mirror"))
        if smoothed[-1] <= smoothed[0]:
            return None
        return np.interp(row_indexes, timed * self._bucket_size, smoothed)

    def estimate_duration(self) -> float | None:
        """Estimate the file's duration in seconds, ignoring the first and last buckets."""
        inner = np.array([self._bucket_size, self._row_count - 2.0 * self._bucket_size])
        times = self._interpolate_times(inner)
        if times is None or times[1] <= times[0]:
            return None
        return float((times[1] - times[0]) * self._row_count / (inner[1] - inner[0]))

    def build_curve(self) -> LossCurve | None:
        labelled_count = self._class_counts.sum()
        if not labelled_count:
            return None
        point_count = np.clip(
            (labelled_count - self._class_counts.max()) // MIN_MINORITY_COUNT_PER_POINT,
            5,
            MAX_POINT_COUNT,
        )
        bucket_count = -(-self._row_count // self._bucket_size)
        starts = np.unique(
            np.linspace(0, bucket_count, int(point_count), endpoint=False).astype(np.intp)
        )
        losses, counts = (
            np.add.reduceat(sums, starts) for sums in (self._losses, self._labelled_counts)
        )
        used = counts > 0
        ends = np.append(starts[1:] * self._bucket_size, self._row_count)[used].astype(np.float64)
        losses, counts = losses[used], counts[used]
        return LossCurve(
            ends,
            self._interpolate_times(ends),
            losses / counts,
            float(entr(self._class_counts / labelled_count).sum()),
        )
