"""Detects a field that leaks the label, by how well it separates the classes on its own.

A rule is fitted to the first half of each class and tested on the second half, so neither a
high-cardinality field nor one rare word passes for a leak.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

MIN_AUC = 0.99
MIN_AVERAGE_PRECISION = 0.8  # With a rare class, a legitimate field can reach MIN_AUC.
MIN_CLASS_SIZE = 6
MAX_CLASS_SIZE = 2000
MAX_TEXT_LENGTH = 500
BIN_COUNT = 32


class LeakDetector:
    """Tests the fields of rows whose class is given by the mask `positive`.

    The rows may be a stratified sample: `positive_rate` is the rate in the whole file.
    """

    def __init__(self, positive: NDArray[np.bool_], positive_rate: float) -> None:
        train, test = [], []
        for indexes in (np.flatnonzero(~positive), np.flatnonzero(positive)):
            sampled = indexes[:: len(indexes) // MAX_CLASS_SIZE + 1]
            train.append(sampled[: len(sampled) // 2])
            test.append(sampled[len(sampled) // 2 :])
        self._has_enough_rows = 2 * min(map(len, train)) >= MIN_CLASS_SIZE
        self._train, self._test = np.concatenate(train), np.concatenate(test)
        self._train_positive, self._test_positive = positive[self._train], positive[self._test]
        self._positive_rate = positive_rate

    def is_number_leak(self, numbers: NDArray[np.float64]) -> bool:
        """Return whether `numbers` separate the classes by a threshold, by ranges or by NaN."""
        if not self._has_enough_rows:
            return False
        numbers = np.nan_to_num(numbers, nan=-np.inf)
        test = numbers[self._test]
        if self._separates_classes(test) or self._separates_classes(-test):
            return True
        quantiles = np.linspace(0, 1, BIN_COUNT)
        edges = np.unique(np.quantile(numbers[self._train], quantiles, method="lower"))
        return self.is_category_leak(edges.searchsorted(numbers))

    def is_category_leak(self, codes: NDArray[np.integer[Any]]) -> bool:
        """Return whether the positive rate of each of `codes` separates the classes."""
        if not self._has_enough_rows:
            return False
        values, indexes = np.unique(codes[np.append(self._train, self._test)], return_inverse=True)
        train, test = np.split(indexes, [len(self._train)])
        positive_counts = np.bincount(train, self._train_positive, len(values))
        counts = np.bincount(train, minlength=len(values))
        smoothed_rates = (positive_counts + self._train_positive.mean()) / (counts + 1)
        return self._separates_classes(smoothed_rates[test])

    def is_text_leak(self, texts: Sequence[str]) -> bool:
        """Return whether one word of `texts`, or a text being empty, separates the classes."""
        if not self._has_enough_rows:
            return False
        train, test = (
            [sorted(set(texts[index][:MAX_TEXT_LENGTH].split())) or [""] for index in indexes]
            for indexes in (self._train.tolist(), self._test.tolist())
        )
        counts: tuple[Counter[str], Counter[str]] = Counter(), Counter()
        for words, is_positive in zip(train, self._train_positive.tolist(), strict=True):
            counts[is_positive].update(words)
        rate = self._train_positive.mean()
        best_word = max(
            counts[0] + counts[1],
            key=lambda word: abs(counts[1][word] / rate - counts[0][word] / (1 - rate)),
        )
        contains_word = np.array([best_word in words for words in test], np.float64)
        return self._separates_classes(contains_word) or self._separates_classes(-contains_word)

    def _separates_classes(self, scores: NDArray[np.float64]) -> bool:
        """Return whether the test rows' `scores` reach MIN_AUC and MIN_AVERAGE_PRECISION."""
        ranks = np.unique(-scores, return_inverse=True)[1]
        negatives, positives = (
            np.bincount(ranks, mask) / mask.sum()
            for mask in (~self._test_positive, self._test_positive)
        )
        recall, rate = positives.cumsum(), self._positive_rate
        precision = rate * recall / (rate * recall + (1 - rate) * negatives.cumsum())
        auc = (negatives * (recall - positives / 2)).sum()
        return bool(auc >= MIN_AUC and (positives * precision).sum() >= MIN_AVERAGE_PRECISION)
