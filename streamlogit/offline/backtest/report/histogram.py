"""A histogram of scores by class, from which the curves and the threshold table are computed."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, logit

NEGATIVE, POSITIVE, UNLABELLED, UNOBSERVABLE = KINDS = range(4)
LOG_ODDS_LIMIT = 30.0
ROUND_THRESHOLDS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)


def to_log_odds(scores: NDArray[np.float64] | float) -> NDArray[np.float64]:
    return np.asarray(np.clip(logit(scores), -LOG_ODDS_LIMIT, LOG_ODDS_LIMIT))


class ThresholdOutcome(NamedTuple):
    """Event counts and amounts on each side of a threshold. The arrays are indexed by kind."""

    threshold: float
    flagged: NDArray[np.float64]
    passed: NDArray[np.float64]
    money_flagged: NDArray[np.float64]
    money_passed: NDArray[np.float64]


class ScoreHistogram:
    """Counts scores in bins 0.01 wide in log-odds, with an edge at each of `thresholds`."""

    def __init__(self, configured_threshold: float | None) -> None:
        configured = () if configured_threshold is None else (configured_threshold,)
        self.thresholds = sorted({*ROUND_THRESHOLDS, *configured})
        uniform_edges = expit(np.linspace(-LOG_ODDS_LIMIT, LOG_ODDS_LIMIT, 6001))
        self.lower_edges: NDArray[np.float64] = np.unique([0.0, *uniform_edges, *self.thresholds])
        shape = (len(KINDS), len(self.lower_edges))
        self.counts, self._amounts, self._score_sums = np.zeros((3, *shape))

    def add_scores(
        self,
        scores: NDArray[np.float64],
        kinds: NDArray[np.intp],
        amounts: NDArray[np.float64],
    ) -> None:
        bins = np.searchsorted(self.lower_edges, scores, side="right") - 1
        cells = np.ravel_multi_index((kinds, bins), self.counts.shape)
        money = np.where(np.isfinite(amounts), amounts, 0.0)
        for table, weights in (
            (self.counts, None),
            (self._amounts, money),
            (self._score_sums, scores),
        ):
            table += np.bincount(cells, weights, table.size).reshape(table.shape)

    def get_cumulative_counts(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Return the negative and positive counts at or above each non-empty bin, descending."""
        labelled = self.counts[:UNLABELLED, ::-1]
        negatives, positives = labelled[:, labelled.any(axis=0)].cumsum(axis=1)
        return negatives, positives

    def compute_calibration(
        self,
    ) -> tuple[NDArray[np.float64], NDArray[np.float64], NDArray[np.float64]]:
        """Return the mean score, positive count and event count of bands of equal variance."""
        counts, expected = self.counts[:UNLABELLED], self._score_sums[:UNLABELLED].sum(axis=0)
        events = counts.sum(axis=0)
        variance = np.cumsum(expected * (1 - expected / np.maximum(events, 1))) + 1e-12
        band_count = int(np.clip(np.sqrt(variance[-1]), 3, 12))
        bands = np.minimum(variance / variance[-1] * band_count, band_count - 1).astype(np.intp)
        total, positive, events = (
            np.bincount(bands, column).astype(np.float64)
            for column in (expected, counts[POSITIVE], events)
        )
        used = events > 0
        return total[used] / events[used], positive[used], events[used]

    def evaluate_threshold(self, threshold: float) -> ThresholdOutcome:
        above = self.lower_edges >= threshold
        flagged, money = (table[:, above].sum(axis=1) for table in (self.counts, self._amounts))
        all_events, all_money = (table.sum(axis=1) for table in (self.counts, self._amounts))
        return ThresholdOutcome(threshold, flagged, all_events - flagged, money, all_money - money)
