"""Writes the training table of `replay --features`: each event's feature values and label."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from streamlogit.config import Settings
from streamlogit.engine.batch import NO_LABEL
from streamlogit.engine.engine import Engine
from streamlogit.engine.results import DecisionBatch
from streamlogit.errors import InputError
from streamlogit.offline.backtest.table_file import open_table_file
from streamlogit.offline.event_stream import EventStream, StreamBatch
from streamlogit.offline.files.columns import cast_to_string
from streamlogit.serde.tables import build_binary_column

type FeatureWriter = Callable[[StreamBatch, DecisionBatch, NDArray[np.float32]], None]


@contextmanager
def open_feature_file(path: Path, stream: EventStream, engine: Engine) -> Iterator[FeatureWriter]:
    """Yield a callback that writes a batch, with its feature values from `engine`, to `path`.

    Duplicates are left out, since they are not scored.
    """
    if path.suffix.lower() != ".parquet":
        raise InputError(f"cannot write {path}: --features must end in .parquet")
    value_names = engine.list_feature_names()

    def add_features(
        batch: StreamBatch, decisions: DecisionBatch, values: NDArray[np.float32]
    ) -> None:
        table = _build_table(batch, values, value_names, stream.settings)
        is_scored = ~decisions.duplicates
        if is_scored.any():
            writer.add_batch(table.filter(is_scored), batch.positions[is_scored])

    empty_table = pa.table({"id": pa.array([], pa.string())})
    with open_table_file(path, empty_table, stream.reordered) as writer:
        yield add_features


def _build_table(
    batch: StreamBatch, values: NDArray[np.float32], value_names: list[str], settings: Settings
) -> pa.RecordBatch:
    events, features = batch.events, settings.features
    labels = pa.array(batch.truth, mask=batch.truth == NO_LABEL)
    if classes := settings.model.classes:
        labels = pa.array(classes).take(labels)
    columns = {"id": batch.ids, "label": labels, "label_assumed": pa.array(batch.assumed)}
    if settings.events.time:
        columns["time"] = pa.array(events.times, from_pandas=True)
    named_columns = [
        (name, pa.array(column, from_pandas=True))
        for name, column in zip(value_names, np.ascontiguousarray(values.T), strict=True)
    ]
    for names, array in (
        (features.categories, events.categories),
        (features.text_columns, events.texts),
    ):
        named_columns += [
            (name, cast_to_string(build_binary_column(array, index)))
            for index, name in enumerate(names)
        ]
    for name, column in named_columns:
        while name in columns:  # A field can have several roles.
            name += "_"
        columns[name] = column
    return pa.record_batch(columns)
