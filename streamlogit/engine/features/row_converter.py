"""Converts stored rows to the current layout, after a change of fields or of format version.

Columns are matched by name. A column that the stored row lacks is missing.
"""

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamlogit.config import Settings
from streamlogit.engine.batch import ALLOW, BLOCK, NO_RULE
from streamlogit.engine.features.layout import RowLayout, create_layout, list_sources
from streamlogit.engine.features.row import (
    HEADER_BYTES,
    MAX_ROW_TEXT_BYTES,
    NO_SOURCE,
    Row,
    copy_cause,
    copy_row,
    get_cause,
    get_cause_count,
    get_probability_index,
    get_row,
    set_body_size,
)
from streamlogit.engine.results import STATE_VERSION
from streamlogit.jit.decorators import cast_to_int64, jit_internal, kernel
from streamlogit.jit.memory import copy_bytes

VERSION_1_HEADER_BYTES = 40


class RowConverter(NamedTuple):
    stored_layout: RowLayout
    layout: RowLayout
    header_bytes: int  # of a stored row
    is_identity: bool
    has_same_fields: bool
    # For each current column, the stored one, or -1.
    key_indexes: NDArray[np.int64]
    value_indexes: NDArray[np.int64]  # from `first_number` to `first_length`
    text_indexes: NDArray[np.int64]
    source_indexes: NDArray[np.int64]  # for each stored source, the current one, or NO_SOURCE


def match_names(names: Sequence[Hashable], others: Sequence[Hashable]) -> NDArray[np.int64]:
    """Return the index in `others` of each of `names`, or -1."""
    indexes = {name: index for index, name in enumerate(others)}
    return np.array([indexes.get(name, -1) for name in names], np.int64)


def _list_columns(settings: Settings, version: int = STATE_VERSION) -> tuple[list[Hashable], ...]:
    """Return the names of a row's keys, values and texts, and of all sources."""
    features, layout = settings.features, create_layout(settings, version)
    sources: list[Hashable] = [
        (kind, fields, 0 if kind in ("number", "category", "text") else column)
        for kind, fields, column in list_sources(settings, version)
    ]
    keys: list[Hashable] = [("entity", name) for name in features.entities]
    keys += [("category", name) for name in features.categories]
    values = [*sources[1 : layout.first_category_source], *settings.model.classes]
    return keys, values, [*features.text_columns], sources


def match_values(settings: Settings, others: Settings) -> NDArray[np.int64]:
    """Return the index under `others` of each of a row's values under `settings`, or -1."""
    return match_names(_list_columns(settings)[1], _list_columns(others)[1])


def create_row_converter(stored: Settings, version: int, settings: Settings) -> RowConverter:
    """Return a converter from rows of format `version` under `stored`, to rows under `settings`."""
    old, new = _list_columns(stored, version), _list_columns(settings)
    has_same_fields = stored.features.fields == settings.features.fields
    return RowConverter(
        create_layout(stored, version),
        create_layout(settings),
        VERSION_1_HEADER_BYTES if version == 1 else HEADER_BYTES,
        version > 1 and old == new and stored.events == settings.events,
        version > 1 and has_same_fields and stored.events == settings.events,
        match_names(new[0], old[0]),
        match_names(new[1], old[1]),
        match_names(new[2], old[2]),
        np.maximum(match_names(old[3], new[3]), NO_SOURCE),
    )


@jit_internal
def convert_row(converter: RowConverter, data: NDArray[np.uint8], offset: int, row: Row) -> None:
    """Convert the stored row at `data[offset]` into `row`."""
    stored = get_row(data, offset)
    if converter.is_identity:
        copy_row(stored, row)
        return
    for index in range(converter.header_bytes // 8):
        row.words[index] = stored.words[index]
    has_full_header = converter.header_bytes == HEADER_BYTES
    if not has_full_header:
        row.arrival_time, row.event_time = row.time, math.nan
        row.threshold, row.model_version = math.nan, 0
        row.action, row.rule_index = BLOCK if row.flagged else ALLOW, NO_RULE
        row.is_holdout, row.holdout_rate = False, 0.0
    if not converter.has_same_fields:
        row.field_hash = 0

    # This view has the stored body at the offset of a current body.
    body, body_size = get_row(data, offset + converter.header_bytes - HEADER_BYTES), 0
    if not has_full_header or stored.body_size:
        body_size = _convert_body(converter, body, row)
    set_body_size(row, body_size, converter.layout.class_count)
    for index in range(converter.layout.class_count):
        if has_full_header:
            row.doubles[get_probability_index(row, index)] = stored.doubles[
                get_probability_index(stored, index)
            ]
        else:
            row.doubles[get_probability_index(row, index)] = row.values[
                converter.layout.first_probability + index
            ]
    for index in range(get_cause_count(row) if has_full_header else 0):
        cause = get_cause(row, index)
        copy_cause(get_cause(stored, index), cause)
        if cause.source_index > NO_SOURCE:
            cause.source_index = converter.source_indexes[cause.source_index]


@jit_internal
def _convert_body(converter: RowConverter, stored: Row, row: Row) -> int:
    """Write the body of `row` from that of `stored`, and return its size."""
    old, new = converter.stored_layout, converter.layout
    for index, old_index in enumerate(converter.key_indexes):
        row.keys[index] = stored.keys[old_index] if old_index >= 0 else np.uint64(0)
    for index, old_index in enumerate(converter.value_indexes):
        value = stored.values[old.first_number + old_index] if old_index >= 0 else math.nan
        row.values[new.first_number + index] = value
    end = new.text_offset
    for index, old_index in enumerate(converter.text_indexes):
        start = old.text_offset
        for earlier_index in range(old_index):
            start += cast_to_int64(stored.values[old.first_length + earlier_index])
        length = cast_to_int64(stored.values[old.first_length + old_index]) if old_index >= 0 else 0
        length = min(length, MAX_ROW_TEXT_BYTES - (end - new.text_offset))
        row.values[new.first_length + index] = length
        end = copy_bytes(row.bytes, end, stored.bytes, start, start + length)
    return end


@kernel
def convert_rows(
    converter: RowConverter, stored_rows: NDArray[np.uint8], rows: NDArray[np.uint8]
) -> None:
    """Convert each row of the 2-D `stored_rows` that is in use into the same row of `rows`."""
    for index in range(min(len(stored_rows), len(rows))):
        if get_row(stored_rows[index], 0).size:
            convert_row(converter, stored_rows[index], 0, get_row(rows[index], 0))
