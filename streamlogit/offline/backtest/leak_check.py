"""Names the configured fields that leak the label."""

from functools import partial

import numpy as np
from numpy.typing import NDArray

from streamlogit.config import Settings
from streamlogit.engine.batch import NO_LABEL, EventBatch
from streamlogit.engine.columns import take_rows
from streamlogit.offline.backtest.outcomes import find_positives
from streamlogit.offline.backtest.sampler import Columns, StratifiedSampler
from streamlogit.offline.leakage import MAX_TEXT_LENGTH, LeakDetector

ROWS_PER_CLASS = 1000


class LeakCheck:
    """Samples the events of a run under `settings`, and tests each of their fields."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._sampler = StratifiedSampler(ROWS_PER_CLASS)

    def add_events(self, events: EventBatch, truth: NDArray[np.int8]) -> None:
        positive = find_positives(truth, self._settings.model).view(np.int8)
        classes = np.where(truth == NO_LABEL, truth, positive)
        self._sampler.add_rows(classes, partial(_copy_fields, events))

    def find_leaking_fields(self, positive_rate: float) -> list[str]:
        """Return the fields that separate the classes of a file with this `positive_rate`."""
        features, is_labelled = self._settings.features, self._sampler.labels != NO_LABEL
        numbers, categories, entities, texts = (
            column[is_labelled].T for column in self._sampler.columns
        )
        detector = LeakDetector(self._sampler.labels[is_labelled] == 1, positive_rate)
        is_leak = [
            *zip(features.numbers, map(detector.is_number_leak, numbers), strict=False),
            *zip(features.categories, map(detector.is_category_leak, categories), strict=False),
            *zip(features.entities, map(detector.is_category_leak, entities), strict=False),
            *zip(features.text_columns, map(detector.is_text_leak, texts), strict=False),
        ]
        return list(dict.fromkeys(name for name, leaks in is_leak if leaks))


def _copy_fields(events: EventBatch, row_indexes: NDArray[np.intp]) -> Columns:
    """Return the numbers, category hashes, entity hashes and texts of `events` at `row_indexes`."""
    sampled = take_rows(events, row_indexes)
    texts = np.empty(sampled.texts.starts.shape, object)
    for row, column in np.ndindex(texts.shape):
        texts[row, column] = sampled.texts.get_value(row, column)[:MAX_TEXT_LENGTH].decode(
            errors="ignore"
        )
    return [sampled.numbers, sampled.categories.compute_hashes(), sampled.entities, texts]
