"""A bounded random sample of each label's rows."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

type Columns = list[NDArray[Any]]


class StratifiedSampler:
    """Keeps a uniform sample of up to `rows_per_label` rows of each label, in stream order."""

    def __init__(self, rows_per_label: int) -> None:
        self.labels = np.empty(0, np.int8)
        self.columns: Columns = []
        self._rows_per_label = rows_per_label
        self._rng = np.random.default_rng(0)
        self._priorities = np.empty(0)
        self._priority_limits = np.ones(256)  # by label; a row with a higher priority is dropped

    def add_rows(
        self, labels: NDArray[np.int8], get_columns: Callable[[NDArray[np.intp]], Columns]
    ) -> None:
        """Offer rows with these `labels`. `get_columns` copies those at the sampled indexes."""
        offered_priorities = self._rng.random(len(labels))
        priorities = np.append(self._priorities, offered_priorities)
        labels = np.append(self.labels, labels)
        candidates = np.flatnonzero(priorities < self._priority_limits[labels])
        for label in np.unique(labels[candidates]):
            label_priorities = np.sort(priorities[candidates[labels[candidates] == label]])
            if len(label_priorities) > self._rows_per_label:
                self._priority_limits[label] = label_priorities[self._rows_per_label]
        kept = candidates[priorities[candidates] < self._priority_limits[labels[candidates]]]
        old, new = np.split(kept, [kept.searchsorted(len(self.labels))])
        columns = get_columns(new - len(self.labels))
        for index, column in enumerate(self.columns):
            columns[index] = np.concatenate([column[old], columns[index]])
        self.columns, self.labels, self._priorities = columns, labels[kept], priorities[kept]
