"""Converts decisions to Python objects and to the values of Kafka records."""

from collections.abc import Sequence
from typing import Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from streamlogit.config import Config, Settings
from streamlogit.engine.batch import ACTIONS, ALLOW, BinaryArray
from streamlogit.engine.columns import concatenate_rows
from streamlogit.engine.results import DecisionBatch, Reason, create_blank_decisions
from streamlogit.serde import framing
from streamlogit.serde.codecs import CODECS
from streamlogit.serde.parsing.batch_parser import DecodedEvents

# For fewer decisions, calling the kernel costs more than it saves.
_MIN_KERNEL_ROW_COUNT = 8


class Decision(msgspec.Struct, gc=False, omit_defaults=True, rename={"best_class": "class"}):
    id: str | int | None
    score: float
    flag: bool
    threshold: float
    model: int
    ready: bool
    action: Literal["allow", "review", "block"]
    best_class: str | None = None
    probabilities: dict[str, float] | None = None
    reasons: list[Reason] | None = None
    rule: str | None = None
    holdout: bool = False
    duplicate: bool = False
    recorded: bool = True  # False in a synchronous reply that did not come from the log


class DecisionEncoder:
    """Encodes decisions in the decision format of `kafka.format`."""

    def __init__(self, config: Config) -> None:
        self._format = CODECS[config.kafka.format].decision_format
        self._classes = config.model.classes

    def warm_up(self) -> None:
        """Compile or load the kernels."""
        decisions, mask = create_blank_decisions(1), np.zeros(1, np.bool_)
        self._format.serialize_batch(BinaryArray.from_values([b"0"], 1, 1), mask, decisions)
        framing.warm_up()

    def encode(
        self, ids: BinaryArray, numeric_ids: NDArray[np.bool_], decisions: DecisionBatch
    ) -> BinaryArray:
        """Return a frame for each of `decisions`. `numeric_ids` marks the integers in `ids`."""
        row_count = len(numeric_ids)
        if row_count < _MIN_KERNEL_ROW_COUNT or self._classes:
            return self._encode_objects(ids, numeric_ids, decisions, slice(None))
        frames, fallback_rows = self._format.serialize_batch(ids, numeric_ids, decisions)
        if not len(fallback_rows):
            return frames
        fallback_frames = self._encode_objects(ids, numeric_ids, decisions, fallback_rows)
        data, starts, ends = concatenate_rows([frames, fallback_frames])
        starts[fallback_rows], ends[fallback_rows] = starts[row_count:], ends[row_count:]
        return BinaryArray(data, starts[:row_count], ends[:row_count])

    def _encode_objects(
        self,
        ids: BinaryArray,
        numeric_ids: NDArray[np.bool_],
        decisions: DecisionBatch,
        rows: slice | NDArray[np.intp],
    ) -> BinaryArray:
        objects = build_decision_objects(ids, numeric_ids, decisions, self._classes, rows)
        if (integer_range := self._format.integer_range) is not None:
            for decision in objects:
                if isinstance(decision.id, int) and decision.id not in integer_range:
                    decision.id = str(decision.id)
        return framing.build_framed_array(list(map(self._format.encode, objects)))


def decode_id(text: memoryview, is_numeric: int) -> str | int | None:
    return int(text) if is_numeric else str(text, "utf-8", "replace") or None


def align_decision_objects(
    decoded: DecodedEvents, decisions: DecisionBatch, settings: Settings
) -> Sequence[Decision | None]:
    """Return an item for each record of `decoded`, which has no rejects: None if it is filtered."""
    ids, classes = decoded.events.ids, settings.model.classes
    objects = build_decision_objects(ids, decoded.numeric_ids, decisions, classes)
    if not len(decoded.filtered):
        return objects
    by_index = dict(zip(decoded.indexes.tolist(), objects, strict=True))
    return list(map(by_index.get, range(len(objects) + len(decoded.filtered))))


def build_decision_objects(
    ids: BinaryArray,
    numeric_ids: NDArray[np.bool_],
    decisions: DecisionBatch,
    classes: Sequence[str],
    rows: slice | NDArray[np.intp] = slice(None),
) -> list[Decision]:
    """Return a `Decision` for each of `rows`, which is either all rows or an array of indexes."""
    id_data = ids.data.data
    id_spans = ids.starts[rows, 0].tolist(), ids.ends[rows, 0].tolist(), numeric_ids[rows].tolist()
    id_values = [
        decode_id(id_data[start:end], is_numeric)
        for start, end, is_numeric in zip(*id_spans, strict=True)
    ]
    columns = (column[rows].tolist() for column in decisions[:5])
    actions = map(ACTIONS.__getitem__, decisions.actions[rows].tolist())
    objects = list(map(Decision, id_values, *columns, actions, strict=True))
    if classes:
        probabilities = decisions.probabilities[rows]
        class_indexes = probabilities.argmax(axis=1).tolist()
        for decision, class_index, row_probabilities in zip(
            objects, class_indexes, probabilities.tolist(), strict=True
        ):
            decision.best_class = classes[class_index]
            decision.probabilities = dict(zip(classes, row_probabilities, strict=True))
    row_indexes = range(len(objects)) if isinstance(rows, slice) else rows.tolist()
    for index in np.flatnonzero(decisions.actions[rows] != ALLOW).tolist():
        objects[index].reasons = decisions.reasons.get(row_indexes[index], [])
    rule_indexes = decisions.rule_indexes[rows]
    for index in np.flatnonzero(rule_indexes >= 0).tolist():
        objects[index].rule = decisions.rule_names[rule_indexes[index]]
    for index in np.flatnonzero(decisions.holdouts[rows]).tolist():
        objects[index].holdout = True
    for index in np.flatnonzero(decisions.duplicates[rows]).tolist():
        objects[index].duplicate = True
    return objects
