"""The daemon's engine for notebooks and tests."""

import functools
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any, Protocol, Self, overload, runtime_checkable

from msgspec.structs import replace

from streamlogit.config import Config, Settings, load_config, parse_config
from streamlogit.config.model import LabelsConfig
from streamlogit.engine.batch import ALLOW, NO_RULE, EventBatch
from streamlogit.engine.engine import Engine
from streamlogit.engine.results import DecisionBatch, Explanation, Reason, Statistics
from streamlogit.errors import InputError
from streamlogit.serde.decisions import Decision, align_decision_objects, decode_id
from streamlogit.serde.objects import SingleEventParser, parse_event_dicts, parse_label_dicts
from streamlogit.serde.parsing.batch_parser import (
    DecodedEvents,
    get_label_parser,
    rename_label_fields,
)
from streamlogit.serde.rejects import RejectedRecord
from streamlogit.storage.model_file import load_model, save_model
from streamlogit.storage.scratch import ScratchFile
lazy from streamlogit.serde import frames, tables

__all__ = ["Decision", "Detector", "Explanation", "Reason"]


@runtime_checkable
class ArrowFrame(Protocol):
    """A pandas or polars data frame, or an Arrow table."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> object: ...


Row = Mapping[str, Any]
ConfigSource = str | os.PathLike[str] | Mapping[str, Any] | Settings
BATCH_ROWS = 16_384


class Detector:
    """Scores events and learns from their labels. Use one from one thread at a time.

    >>> detector = Detector({"name": "shop", "features": {"numbers": ["amount"]}})
    >>> detector.decide({"id": "t1", "amount": 25.0}).score
    0.5
    >>> detector.label("t1", "fraud")
    >>> detector.stats().examples_learned
    1
    """

    def __init__(self, config: ConfigSource) -> None:
        """Create a detector from `config`: the path of a config file, or a dict of its tables."""
        self._engine = Engine(_resolve_settings(config), ScratchFile(None))

    @classmethod
    def load(cls, path: str | os.PathLike[str], config: ConfigSource | None = None) -> Self:
        """Load the model file at `path`, with its own settings or with those of `config`."""
        settings = None if config is None else _resolve_settings(config)
        engine = load_model(Path(path), settings, ScratchFile(None))
        if engine.settings.labels is None:
            engine = load_model(Path(path), _resolve_settings(engine.settings), ScratchFile(None))
        detector = cls.__new__(cls)
        detector._engine = engine
        return detector

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a model file: weights, profiles and the events that wait for labels."""
        save_model(self._engine, Path(path))

    @overload
    def decide[Frame: ArrowFrame](self, events: Frame, /) -> Frame: ...
    @overload
    def decide(self, event: Row, /) -> Decision | None: ...
    @overload
    def decide(self, events: Iterable[Row], /) -> list[Decision | None]: ...
    def decide(self, given: Any, /) -> Any:
        """Score each event in turn, then learn from it if it carries a label.

        An event that `events.filter` skips gives None, or a row of nulls in a frame.
        A bad event raises `InputError`, and none of the call's events is then processed.
        """
        if type(given) is dict:
            return self._decide_one(given, True)
        return self._decide_events(given, update_state=True)

    @overload
    def score[Frame: ArrowFrame](self, events: Frame, /) -> Frame: ...
    @overload
    def score(self, event: Row, /) -> Decision | None: ...
    @overload
    def score(self, events: Iterable[Row], /) -> list[Decision | None]: ...
    def score(self, given: Any, /) -> Any:
        """Score events as `decide` does, but change no state."""
        return self._decide_events(given, update_state=False)

    def label(
        self, id: str | int, label: str | int, time: datetime | float | str | None = None
    ) -> None:
        """Apply `label` to the newest event with `id`: now, or when the clock reaches `time`."""
        record = {"id": id, "label": label, "time": time}
        self.label_many([rename_label_fields(record, self.settings)])

    def label_many(self, labels: ArrowFrame | Iterable[Row]) -> None:
        """Apply dicts or a frame, with `id`, a `label` or an `action`, and optionally `time`."""
        if (row := _convert_to_row(labels)) is not None:
            labels = [row]
        if isinstance(labels, ArrowFrame):
            table = frames.convert_to_table(labels, get_label_parser(self.settings).extractor.names)
            decoded = tables.parse_label_table(table, self.settings)
        else:
            decoded = parse_label_dicts(list(labels), self.settings)
        _raise_first_rejection(decoded.rejects, "label")
        self._engine.apply_labels(decoded.labels)

    def explain(self, id: str | int) -> Explanation | None:
        """Explain the decision for the newest event with `id`. Returns None once it has expired."""
        return self._engine.explain(str(id))

    def add_to_list(self, name: str, *keys: str | int) -> None:
        """Add `keys` to the list `name`, which `[lists]` must define."""
        self._engine.edit_list(name, list(map(str, keys)), ())

    def remove_from_list(self, name: str, *keys: str | int) -> None:
        self._engine.edit_list(name, (), list(map(str, keys)))

    @property
    def settings(self) -> Settings:
        return self._engine.settings

    def stats(self) -> Statistics:
        """Return counts, the recent log loss, the threshold and whether the model is ready."""
        return self._engine.get_statistics()

    def strongest(self, count: int = 10, of_class: str | None = None) -> list[Reason]:
        """Return the `count` largest weights of either sign. One-vs-all needs `of_class`."""
        classes = self.settings.model.classes
        if of_class not in (classes or [None]):
            raise InputError(f"of_class must be one of the model's classes: {list(classes)}")
        return self._engine.get_top_weights(count, classes.index(of_class) if of_class else 0)

    @functools.cached_property
    def _decide_one(self) -> Callable[[Row, bool], Decision | None]:
        return _create_single_event_decider(self._engine)

    def _decide_events(self, given: Any, update_state: bool) -> Any:
        if (row := _convert_to_row(given)) is not None:
            return self._decide_one(row, update_state)
        settings, apply = self.settings, self._engine.decide if update_state else self._engine.score
        if isinstance(given, ArrowFrame):
            return self._decide_frame(given, apply)
        rows = list(given)
        batches = _validate_batches(
            parse_event_dicts(rows[start : start + BATCH_ROWS], settings)
            for start in range(0, len(rows), BATCH_ROWS)
        )
        return [
            decision
            for batch in batches
            for decision in align_decision_objects(batch, apply(batch.events), settings)
        ]

    def _decide_frame(self, frame: ArrowFrame, apply: Callable[[EventBatch], DecisionBatch]) -> Any:
        settings = self.settings
        parts = frames.split_events(frame, settings, BATCH_ROWS)
        batches = _validate_batches(tables.parse_event_table(part, settings) for part in parts)
        decision_tables = [
            frames.align_decision_table(part, batch, apply(batch.events), settings)
            for part, batch in zip(parts, batches, strict=True)
        ]
        return frames.convert_to_frame(frame, decision_tables)


def _convert_to_row(given: Any) -> Row | None:
    """Return `given` as a mapping if it is one or a row of a pandas frame, and else None."""
    if isinstance(given, Mapping):
        return given
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(given, pandas.Series) and given.index.inferred_type == "string":
        return None if all(isinstance(cell, Mapping) for cell in given) else dict(given.items())
    return None


def _create_single_event_decider(engine: Engine) -> Callable[[Row, bool], Decision | None]:
    """Return a function that decides one event with far less overhead than a batch of one."""
    parser, classes = SingleEventParser(engine.settings), engine.settings.model.classes
    read, reused = parser.read, parser.reused
    run_task, task = engine.create_reusable_scorer(reused.events)
    scores, _, thresholds, models, ready, duplicates = (column.data for column in task.outputs[:6])
    actions, holdouts = task.outputs.actions.data, task.outputs.holdouts.data
    rule_indexes = task.outputs.rule_indexes.data
    ids, numeric = reused.events.ids, reused.numeric_ids.data
    id_bytes, id_ends = ids.data.data, ids.ends.reshape(-1).data

    def decide_event(row: Row, update_state: bool) -> Decision | None:
        decoded = read(row)
        if decoded is reused:
            run_task(update_state)
            is_plain = actions[0] == ALLOW and rule_indexes[0] == NO_RULE
            if is_plain and not (duplicates[0] or holdouts[0] or classes):
                event_id = decode_id(id_bytes[: id_ends[0]], numeric[0])
                return Decision(
                    event_id, scores[0], False, thresholds[0], models[0], bool(ready[0]), "allow"
                )
            decisions = engine.collect_decisions(task)
        elif decoded.rejects:
            raise InputError(decoded.rejects[0].detail)
        else:
            decisions = (engine.decide if update_state else engine.score)(decoded.events)
        return align_decision_objects(decoded, decisions, engine.settings)[0]

    return decide_event


def _resolve_settings(config: ConfigSource) -> Settings:
    """Return the settings of `config`, under which every event waits for a label."""
    if isinstance(config, Mapping):
        config = parse_config(config)
    elif not isinstance(config, Settings):
        config = load_config(Path(config))
    settings = config.settings if isinstance(config, Config) else config
    return replace(settings, labels=settings.labels or LabelsConfig(unlabelled="ignore"))


def _validate_batches(batches: Iterable[DecodedEvents]) -> list[DecodedEvents]:
    valid_batches: list[DecodedEvents] = []
    for batch in batches:
        _raise_first_rejection(batch.rejects, "event", len(valid_batches) * BATCH_ROWS)
        valid_batches.append(batch)
    return valid_batches


def _raise_first_rejection(
    rejects: list[RejectedRecord], record_kind: str, first_index: int = 0
) -> None:
    if rejects:
        raise InputError(
            f"the {record_kind} at position {first_index + rejects[0].index}: {rejects[0].detail}"
        )
