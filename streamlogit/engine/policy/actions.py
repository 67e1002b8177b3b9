"""Chooses an event's action: by the first matching rule, or else by its score."""

import numpy as np

from streamlogit.engine.batch import ALLOW, BLOCK, NO_RULE, REVIEW
from streamlogit.engine.features.row import Row
from streamlogit.engine.policy.rules import RuleProgram, find_matching_rule
from streamlogit.engine.policy.threshold import Threshold
from streamlogit.expressions.interpreter import Cells
from streamlogit.jit.decorators import jit_inline
from streamlogit.jit.hashing import mix_hash

HOLDOUT_SALT = np.uint64(0x686F6C646F757421)  # fixed, so that every run holds out the same ids


@jit_inline
def set_action_by_score(threshold: Threshold, row: Row, can_flag: bool) -> None:
    """Set the action of `row` from its score. Unless `can_flag`, it is allowed."""
    row.action, row.rule_index, row.is_holdout = ALLOW, NO_RULE, False
    row.holdout_rate = threshold.holdout_rate
    if can_flag and row.score >= row.threshold:
        row.is_holdout = row.id != 0 and _draw_for_id(row.id) < threshold.holdout_rate
        row.action = ALLOW if row.is_holdout else BLOCK
    elif can_flag and 0 < threshold.review_score <= row.score:
        row.action = REVIEW
    row.flagged = row.action == BLOCK


@jit_inline
def apply_rules(rules: RuleProgram, row: Row, operands: Cells) -> None:
    """Override the action of `row` if one of `rules` matches it and its `operands`."""
    index = find_matching_rule(rules, row, operands)
    if index != NO_RULE:
        row.action, row.rule_index = rules.actions[index], rules.name_indexes[index]
        row.flagged, row.is_holdout = row.action == BLOCK, False


@jit_inline
def _draw_for_id(key: np.uint64) -> float:
    """Return a uniform number in [0, 1) that depends only on the id's hash `key`."""
    return float(mix_hash(HOLDOUT_SALT, key) >> np.uint64(11)) * 2.0**-53
