"""The engine's outputs."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from streamlogit.config import Settings
from streamlogit.config.model import ThresholdConfig
from streamlogit.engine.batch import ALLOW, NO_RULE

SCORE_BOUNDS = (0.0001, 0.001, 0.01, 0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 0.99, 1.0)
STATE_VERSION = 2

# Whether the absence of a label is being learned: "ignored" by the config, or "paused" because
# reports have stopped or learning is frozen.
SilenceState = Literal["counted", "paused", "ignored"]


class Reason(msgspec.Struct, frozen=True, gc=False):
    """A feature, its description, and its contribution to the score in log-odds."""

    feature: str
    text: str
    weight: float


class DecisionBatch(NamedTuple):
    """One row for each event."""

    scores: NDArray[np.float64]
    flags: NDArray[np.bool_]
    thresholds: NDArray[np.float64]
    models: NDArray[np.int64]  # the model's version: it rises with every change to the weights
    ready: NDArray[np.bool_]
    duplicates: NDArray[np.bool_]  # the event repeats an earlier one, whose decision this is
    probabilities: NDArray[np.float64]  # (rows, classes); no columns for a two-class model
    reasons: dict[int, list[Reason]]  # by blocked or reviewed row, largest first
    actions: NDArray[np.int8]  # indexes into ACTIONS; `flags` marks those that are BLOCK
    holdouts: NDArray[np.bool_]  # allowed, though the score would have blocked it
    rule_indexes: NDArray[np.int16]  # of the rule that set the action, or NO_RULE
    rule_names: tuple[str, ...]


def create_blank_decisions(row_count: int, class_count: int = 0) -> DecisionBatch:
    """Return `row_count` decisions that allow their events with a score of zero."""
    scores, thresholds = np.zeros((2, row_count))
    flags, ready, duplicates, holdouts = np.zeros((4, row_count), np.bool_)
    return DecisionBatch(
        scores=scores,
        flags=flags,
        thresholds=thresholds,
        models=np.zeros(row_count, np.int64),
        ready=ready,
        duplicates=duplicates,
        probabilities=np.zeros((row_count, class_count)),
        reasons={},
        actions=np.full(row_count, ALLOW, np.int8),
        holdouts=holdouts,
        rule_indexes=np.full(row_count, NO_RULE, np.int16),
        rule_names=(),
    )


class Explanation(msgspec.Struct):
    """A stored event's decision as it was made, and its features under the current model."""

    id: str
    time: float  # in seconds since the epoch; NaN if unknown
    action: str
    flag: bool
    rule: str | None
    holdout: bool
    score: float
    threshold: float
    model: int
    ready: bool
    label: str | None  # "positive", "negative" or a class; None until one arrives
    # Without a [labels] section only the decision is stored, and the rest keep their defaults.
    reasons: list[Reason] = []  # as published
    inputs: dict[str, float | str | None] = {}  # fields and profile values, as they were scored
    current_score: float | None = None
    # The terms of the current log-odds. `other_weight` is the intercept and all unlisted terms.
    raised_by: list[Reason] = []
    lowered_by: list[Reason] = []
    other_weight: float | None = None


class DesignMatrix(NamedTuple):
    """The features of a batch of events, as a sparse matrix over the weight slots.

    Row r is `slots[ends[r - 1]:ends[r]]`. The values of a slot that repeats in a row add up.
    """

    ends: NDArray[np.int64]
    slots: NDArray[np.int32]
    values: NDArray[np.float32]
    sequence_numbers: NDArray[np.int64]  # of each row in the event store; -1 for a duplicate


def create_design_matrix(row_count: int, capacity: int) -> DesignMatrix:
    ends, sequence_numbers = np.zeros((2, row_count), np.int64)
    slots, values = np.empty(capacity, np.int32), np.empty(capacity, np.float32)
    return DesignMatrix(ends, slots, values, sequence_numbers)


class Statistics(msgspec.Struct, frozen=True):
    """The model's metrics. They are part of its state, so every worker has the same."""

    events: int
    flags: int
    actions: dict[str, int]
    holdouts: int
    rule_hits: dict[str, int]  # by current rule
    list_sizes: dict[str, int]
    examples_learned: int
    model: int
    ready: bool
    frozen: bool
    guard_trips: int
    guard_tripped: bool  # frozen by the guard, and not yet resumed
    threshold: float
    policy: ThresholdConfig
    first_time: float  # event time; both are NaN until an event has had one
    clock: float
    log_loss: float  # recent; NaN until there is a label
    precision: float  # recent; NaN if it cannot be observed
    score_counts: list[int]  # events in each bucket of SCORE_BOUNDS, not cumulative
    score_sum: float
    confusion: dict[str, int]  # true_positive, false_positive, true_negative, false_negative
    money: dict[str, float]  # flagged, caught, missed, wrongly_flagged, false_alarm_cost
    expected_positives: float
    observed_positives: int
    labels: dict[str, int]  # by label outcome
    labels_pending: int  # waiting for their time or for their event
    # (age in seconds, fraction of reports that arrive by then); empty before the first report
    label_delays: list[tuple[float, float]]
    silence: SilenceState
    silence_lag_seconds: float  # of event time
    repeated_ids: int  # events that superseded one with the same id
    duplicates: int
    missing_ids: int
    waiting_events: int
    entities: int
    evictions: int
    missing: dict[str, int]  # events that lacked each field


@dataclass(frozen=True)
class EngineSnapshot:
    """An immutable copy of an engine's state.

    The rows of stored events are too large to copy: `waiting` is their range of positions in the
    engine's append-only `row_buffer`, where a position always holds the same byte.
    """

    settings: Settings
    arrays: dict[str, NDArray[Any]]
    waiting: range
    version: int = STATE_VERSION
