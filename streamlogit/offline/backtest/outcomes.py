"""Each event's decision with its ground truth, and the selection of those that metrics cover.

Whether a label was due depends on when the file ends, so outcomes are spooled until then.
"""

import math
import tempfile
import weakref
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamlogit.config.model import ModelConfig
from streamlogit.engine.batch import NO_LABEL
from streamlogit.engine.columns import take_rows
from streamlogit.engine.results import DecisionBatch
from streamlogit.offline.event_stream import StreamBatch

MIN_PROBABILITY = 1e-15
# If at most this fraction of the recent events lacks a label, no label is outstanding.
MAX_UNLABELLED_FRACTION = 0.001


def can_flag(model: ModelConfig) -> bool:
    return bool(model.flag_classes or not model.classes)


def find_positives(labels: NDArray[np.int8], model: ModelConfig) -> NDArray[np.bool_]:
    """Return a mask of the `labels` that `model` should flag."""
    if not model.classes:
        return np.asarray(labels == 1)
    return np.isin(labels, [model.classes.index(name) for name in model.flag_classes])


class Outcomes(NamedTuple):
    times: NDArray[np.float64]
    amounts: NDArray[np.float64]
    scores: NDArray[np.float64]
    losses: NDArray[np.float64]  # the log loss; undefined without a label
    labels: NDArray[np.int8]  # the ground truth, or NO_LABEL
    predictions: NDArray[np.int8]  # the most probable class
    flags: NDArray[np.bool_]
    actions: NDArray[np.int8]
    holdouts: NDArray[np.bool_]
    rule_indexes: NDArray[np.int16]
    ready: NDArray[np.bool_]
    assumed: NDArray[np.bool_]  # the label is negative only because none arrived
    unobservable: NDArray[np.bool_]  # no label, and one could not have shown a false positive

    @classmethod
    def from_decisions(cls, batch: StreamBatch, decisions: DecisionBatch) -> Outcomes:
        labels = batch.truth
        if decisions.probabilities.shape[1]:
            likelihoods = decisions.probabilities[np.arange(len(labels)), labels]
            predictions = decisions.probabilities.argmax(axis=1)
        else:
            likelihoods = np.where(labels == 1, decisions.scores, 1 - decisions.scores)
            predictions = (decisions.scores >= 0.5).astype(np.intp)
        return cls(
            batch.events.times,
            batch.events.amounts,
            decisions.scores,
            -np.log(np.maximum(likelihoods, MIN_PROBABILITY)),
            labels,
            predictions.astype(np.int8),
            decisions.flags,
            decisions.actions,
            decisions.holdouts,
            decisions.rule_indexes,
            decisions.ready,
            batch.assumed,
            batch.blocked & (labels == NO_LABEL),
        )

    def filter(self, mask: NDArray[np.bool_]) -> Outcomes:
        return self if mask.all() else take_rows(self, mask)


class RowFilter(NamedTuple):
    """Selects the outcomes that the metrics cover."""

    requires_ready: bool
    cutoff: float  # later events are immature: their labels were not yet due
    has_immature_rows: bool = False  # they are included, because nothing else would remain

    def compute_mask(self, outcomes: Outcomes) -> NDArray[np.bool_]:
        return ~(outcomes.times > self.cutoff) & (outcomes.ready | (not self.requires_ready))


class OutcomeLog:
    """Spools outcomes to a temporary file."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._batch_count = 0
        self._has_ready_rows = False

    def append(self, outcomes: Outcomes) -> None:
        for column in outcomes:
            np.save(self._file, column, allow_pickle=False)
        self._batch_count += 1
        self._has_ready_rows |= bool(outcomes.ready.any())

    def __iter__(self) -> Iterator[Outcomes]:
        self._file.seek(0)
        for _ in range(self._batch_count):
            yield Outcomes._make(np.load(self._file) for _ in Outcomes._fields)

    def choose_filter(self, cutoff: float) -> RowFilter:
        """Return a filter for ready rows up to `cutoff`, without a condition that leaves none."""
        requires_ready = self._has_ready_rows
        mature_filter = RowFilter(requires_ready, cutoff)
        recent_count = unlabelled_count = 0
        mature_labels: set[int] = set()
        for outcomes in self if cutoff < math.inf else ():
            is_recent = outcomes.times > cutoff
            is_unlabelled = outcomes.assumed | (outcomes.labels == NO_LABEL)
            recent_count += int(is_recent.sum())
            unlabelled_count += int((is_recent & is_unlabelled & ~outcomes.unobservable).sum())
            mature_labels.update(np.unique(outcomes.labels[mature_filter.compute_mask(outcomes)]))
        if unlabelled_count <= MAX_UNLABELLED_FRACTION * recent_count:
            return RowFilter(requires_ready, math.inf)
        if len(mature_labels - {NO_LABEL}) < 2:
            return RowFilter(requires_ready, math.inf, has_immature_rows=True)
        return mature_filter
