"""Accumulates the metrics of a set of outcomes."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from streamlogit.config.model import ModelConfig
from streamlogit.engine.batch import NO_LABEL
from streamlogit.offline.backtest.outcomes import Outcomes, find_positives
from streamlogit.offline.backtest.ranking import RankingMetrics
from streamlogit.offline.time_range import TimeRange

MONEY_NAMES = ("caught", "missed", "wrongly_flagged")


@dataclass
class OutcomeCounts:
    model: ModelConfig
    event_count: int = 0
    ready_count: int = 0
    labelled_count: int = 0
    positive_count: int = 0
    flag_count: int = 0

    def add_outcomes(self, outcomes: Outcomes) -> None:
        self.event_count += len(outcomes.labels)
        self.ready_count += _count_true(outcomes.ready)
        self.labelled_count += _count_true(outcomes.labels != NO_LABEL)
        self.positive_count += _count_true(find_positives(outcomes.labels, self.model))
        self.flag_count += _count_true(outcomes.flags)


@dataclass
class OutcomeMetrics(OutcomeCounts):
    true_positive_count: int = 0
    false_positive_count: int = 0
    unobserved_flag_count: int = 0
    correct_count: int = 0
    loss_sum: float = 0.0
    money: dict[str, float] = field(default_factory=lambda: dict.fromkeys(MONEY_NAMES, 0.0))
    ranking: RankingMetrics = field(default_factory=RankingMetrics)
    time_range: TimeRange = field(default_factory=TimeRange)

    def add_outcomes(self, outcomes: Outcomes) -> None:
        super().add_outcomes(outcomes)
        self.time_range.add_times(outcomes.times)
        self.unobserved_flag_count += _count_true(outcomes.flags & outcomes.unobservable)
        labelled = outcomes.filter(outcomes.labels != NO_LABEL)
        positive, flags = find_positives(labelled.labels, self.model), labelled.flags
        masks = positive & flags, positive & ~flags, flags & ~positive
        self.true_positive_count += _count_true(masks[0])
        self.false_positive_count += _count_true(masks[2])
        self.correct_count += _count_true(labelled.predictions == labelled.labels)
        self.loss_sum += float(labelled.losses.sum())
        self.ranking.add_scores(labelled.scores, positive)
        for name, mask in zip(MONEY_NAMES, masks, strict=True):
            self.money[name] += float(np.nansum(labelled.amounts[mask]))


def _count_true(mask: NDArray[np.bool_]) -> int:
    return int(np.count_nonzero(mask))
