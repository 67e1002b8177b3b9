"""Detects a row order that leaks the label."""

import math

import numpy as np
from numpy.typing import NDArray

from streamlogit.engine.batch import NO_LABEL

MIN_EXPECTED_CHANGE_COUNT = 8
MAX_CHANGE_RATIO = 0.2  # observed over expected; bursts of fraud in time order stay far above it


class LabelOrderDetector:
    """Compares how often the label changes between adjacent rows with a random order's rate.

    Only rows with equal times are compared, because the order of the others is the real one.
    """

    def __init__(self, class_count: int) -> None:
        self._change_count, self._expected_change_count = 0, 0.0
        self._last_time, self._last_label = math.nan, NO_LABEL
        self._last_group_counts = np.zeros((1, class_count), np.int64)

    def add_labels(self, times: NDArray[np.float64], labels: NDArray[np.int8]) -> None:
        """Record the `labels` of the next rows. `times` contains no NaN."""
        times, labels = times[labels != NO_LABEL], labels[labels != NO_LABEL]
        if not len(labels):
            return
        starts_group = times != np.append(self._last_time, times[:-1])
        changes = labels != np.append(self._last_label, labels[:-1])
        self._change_count += int(np.count_nonzero(changes & ~starts_group))
        groups, class_count = np.cumsum(starts_group), self._last_group_counts.size
        counts = np.bincount(
            groups * class_count + labels, minlength=(groups[-1] + 1) * class_count
        ).reshape(-1, class_count)
        counts[:1] += self._last_group_counts
        mixed_groups = np.unique(np.append(0, groups[changes & ~starts_group]))
        closed_groups = mixed_groups[mixed_groups < groups[-1]]
        self._expected_change_count += _compute_expected_changes(counts[closed_groups])
        self._last_time, self._last_label = times[-1], labels[-1]
        self._last_group_counts = counts[-1:].copy()

    def is_sorted_by_label(self) -> bool:
        expected = self._expected_change_count + _compute_expected_changes(self._last_group_counts)
        is_significant = expected >= MIN_EXPECTED_CHANGE_COUNT
        return is_significant and self._change_count < MAX_CHANGE_RATIO * expected


def _compute_expected_changes(counts: NDArray[np.int64]) -> float:
    """Return the mean number of label changes in shuffled groups with these class `counts`."""
    sizes = counts.sum(axis=1)
    return float((sizes - (counts**2).sum(axis=1) / np.maximum(sizes, 1)).sum())
