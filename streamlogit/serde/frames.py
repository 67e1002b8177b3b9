"""Converts pandas and polars frames to Arrow and back, without importing either library."""

import functools
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from streamlogit.config import Settings
from streamlogit.engine.results import DecisionBatch
from streamlogit.errors import InputError
from streamlogit.serde.names import find_column
from streamlogit.serde.parsing.batch_parser import DecodedEvents, get_event_parser
from streamlogit.serde.parsing.field_extractor import list_parent_paths
from streamlogit.serde.tables import build_decision_table, build_id_column


def convert_to_table(frame: Any, field_names: Iterable[str]) -> pa.Table:
    """Convert the columns of `frame` that may contain `field_names`.

    Other columns are left out, since they may have types that Arrow does not support.
    """
    if _is_frame_of(frame, "pandas"):
        names = [*frame.columns, *(name for name in frame.index.names if name not in frame.columns)]
        get_column = functools.partial(_convert_pandas_column, frame)
    else:
        table = pa.table(frame)
        names, get_column = table.column_names, table.column
    names = [name for name in names if isinstance(name, str)]
    paths = (path for name in field_names for path in (name, *list_parent_paths(name)))
    matches = {path: find_column(path, names, "the frame") for path in paths}
    return pa.table({path: get_column(name) for path, name in matches.items() if name})


def _convert_pandas_column(frame: Any, name: str) -> pa.Array:
    values = frame[name] if name in frame.columns else frame.index.get_level_values(name)
    try:
        return pa.array(values, from_pandas=True)
    except pa.ArrowException, OverflowError:  # Mixed scalars are coerced identically as text.
        if any(isinstance(value, list | dict) for value in values):
            raise InputError(f'"{name}" mixes lists or objects with other values') from None
        return pa.array(values.astype("string"))


def split_events(frame: Any, settings: Settings, max_row_count: int) -> list[pa.Table]:
    """Convert `frame` to one or more tables of at most `max_row_count` rows.

    Raises `InputError` if it lacks a column that `settings` requires.
    """
    parser = get_event_parser(settings)
    table = convert_to_table(frame, parser.source_names)
    paths = {path for name in table.column_names for path in (name, *list_parent_paths(name))}
    required_names = {*settings.features.fields, settings.events.time, *parser.required_operands}
    for name in filter(required_names.__contains__, parser.source_names):
        if name not in paths and set(list_parent_paths(name)).isdisjoint(table.column_names):
            raise InputError(f'the frame has no column "{name}"')
    starts = range(0, max(len(table), 1), max_row_count)
    return [table.slice(start, max_row_count) for start in starts]


def align_decision_table(
    table: pa.Table, decoded: DecodedEvents, decisions: DecisionBatch, settings: Settings
) -> pa.Table:
    """Return a row for each row of `table`, which was parsed to `decoded` with no rejects.

    The row of a filtered event has only its id.
    """
    result = build_decision_table(build_id_column(decoded.events.ids), decisions, settings)
    if len(decoded.filtered):
        row_indexes = np.full(len(table), -1)
        row_indexes[decoded.indexes] = np.arange(len(result))
        result = result.take(pa.array(row_indexes, mask=row_indexes < 0))
    if settings.events.id in settings.features.derived:
        return result
    return result.set_column(0, "id", _get_id_column(table, settings.events.id))


def _get_id_column(table: pa.Table, name: str) -> pa.Array:
    """Return the column `name` of `table` with its own type, or nulls if there is none."""
    while name not in table.column_names and any(map(pa.types.is_struct, table.schema.types)):
        table = table.flatten()
    return table[name] if name in table.column_names else pa.nulls(len(table), pa.string())


def convert_to_frame(frame: Any, tables: list[pa.Table]) -> Any:
    """Concatenate `tables` into a frame with the library and the index of `frame`."""
    table = pa.concat_tables(tables)
    if _is_frame_of(frame, "pandas"):
        return table.to_pandas().set_axis(frame.index)
    return sys.modules["polars"].from_arrow(table) if _is_frame_of(frame, "polars") else table


def _is_frame_of(frame: object, library: str) -> bool:
    return library in sys.modules and isinstance(frame, sys.modules[library].DataFrame)
