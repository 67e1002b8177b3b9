"""Accumulates the volume, precision and money of each action, and of each rule."""

from typing import NamedTuple

import numpy as np

from streamlogit.config import Settings
from streamlogit.engine.batch import ACTIONS, ALLOW, BLOCK, NO_LABEL, NO_RULE, REVIEW
from streamlogit.offline.backtest.estimates import Estimate, estimate_precision
from streamlogit.offline.backtest.outcomes import Outcomes, find_positives

# The groups are the model's three actions, its holdout, and then each rule.
HOLDOUT_GROUP, FIRST_RULE_GROUP = len(ACTIONS), len(ACTIONS) + 1
EVENTS, POSITIVES, NEGATIVES, UNOBSERVED, POSITIVE_MONEY, NEGATIVE_MONEY = COLUMNS = range(6)


class ActionRow(NamedTuple):
    action: str
    source: str  # "model", "holdout" or "rule <name>"
    event_count: int
    precision: Estimate  # the fraction that is positive
    positive_count: int
    positive_money: float
    negative_money: float


class ActionMetrics:
    """Sums outcomes under `settings`, whose rule indexes refer to `rule_names`."""

    def __init__(self, settings: Settings, rule_names: tuple[str, ...]) -> None:
        self._settings, self._rule_names = settings, rule_names
        self._sums = np.zeros((len(COLUMNS), FIRST_RULE_GROUP + len(rule_names)))
        threshold = settings.threshold
        self._has_policy = bool(settings.rules or threshold.review or threshold.holdout)

    def add_outcomes(self, outcomes: Outcomes) -> None:
        if not self._has_policy:
            return
        groups = np.where(outcomes.holdouts, HOLDOUT_GROUP, outcomes.actions).astype(np.intp)
        has_rule = outcomes.rule_indexes != NO_RULE
        groups[has_rule] = FIRST_RULE_GROUP + outcomes.rule_indexes[has_rule]
        positive = find_positives(outcomes.labels, self._settings.model)
        negative, money = (outcomes.labels != NO_LABEL) & ~positive, np.nan_to_num(outcomes.amounts)
        weights = (
            None,
            positive,
            negative,
            outcomes.unobservable,
            positive * money,
            negative * money,
        )
        for sums, column in zip(self._sums, weights, strict=True):
            sums += np.bincount(groups, column, len(sums))

    def build_rows(self) -> list[ActionRow]:
        """Return a row for each rule and each band of scores; none if there is only a threshold."""
        threshold = self._settings.threshold
        groups = [
            (rule.action, f"rule {rule.name}", FIRST_RULE_GROUP + self._rule_names.index(rule.name))
            for rule in self._settings.rules
            if rule.name in self._rule_names
        ]
        groups += [("block", "model", BLOCK)]
        groups += [("review", "model", REVIEW)] if threshold.review else []
        groups += [("allow", "holdout", HOLDOUT_GROUP)] if threshold.holdout else []
        groups += [("allow", "model", ALLOW)]
        return [self._build_row(*group) for group in groups if self._has_policy]

    def _build_row(self, action: str, source: str, group: int) -> ActionRow:
        sums = self._sums[:, group].tolist()
        precision = estimate_precision(sums[POSITIVES], sums[NEGATIVES], sums[UNOBSERVED])
        counts = int(sums[EVENTS]), precision, int(sums[POSITIVES])
        return ActionRow(action, source, *counts, sums[POSITIVE_MONEY], sums[NEGATIVE_MONEY])
