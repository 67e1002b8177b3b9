"""Parses events and labels from Arrow tables, and builds tables of decisions."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from streamlogit.config import Settings
from streamlogit.engine.batch import ACTIONS, BinaryArray
from streamlogit.engine.columns import gather_spans
from streamlogit.engine.results import DecisionBatch, Reason
from streamlogit.expressions.tree import Coercion
from streamlogit.serde.parsing.batch_parser import (
    BatchParser,
    DecodedEvents,
    DecodedLabels,
    get_event_parser,
    get_label_parser,
)
from streamlogit.serde.parsing.coercion_fallback import MISSING_WORDS
from streamlogit.serde.parsing.field_extractor import FieldExtractor, RawBatch, list_parent_paths
from streamlogit.serde.parsing.packing import pack_records
from streamlogit.serde.parsing.roles import Role
from streamlogit.serde.parsing.values import (
    BOOLEAN,
    FLOAT,
    INTEGER,
    MISSING,
    OTHER,
    TEXT,
    TIMESTAMP,
    UNSIGNED,
    FieldValues,
)

type Table = pa.Table | pa.RecordBatch

_MICROSECONDS_PER_UNIT = {"s": 1_000_000, "ms": 1000, "us": 1}
_MISSING_STRINGS = pa.array(
    {variant for word in MISSING_WORDS for variant in (word, word.upper(), word.title())},
    pa.large_binary(),
)
_BYTE_STRING_TYPES = (
    *(pa.string(), pa.large_string(), pa.string_view()),
    *(pa.binary(), pa.large_binary(), pa.binary_view()),
)
_LIST_TYPES = pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType
_LIST_EXTRACTOR = FieldExtractor(["value"])


def parse_event_table(table: Table, settings: Settings) -> DecodedEvents:
    parser = get_event_parser(settings)
    return parser.parse_batch(_extract_batch(parser, table))


def parse_label_table(
    table: Table, settings: Settings, has_standard_names: bool = False
) -> DecodedLabels:
    parser = get_label_parser(settings, has_standard_names)
    return parser.parse_batch(_extract_batch(parser, table))


def build_decision_table(ids: pa.Array, decisions: DecisionBatch, settings: Settings) -> pa.Table:
    """Return `ids` and `decisions` as flat columns, which every file format supports.

    There is one "probabilities.<class>" column for each class in `settings`.
    """
    columns = {
        "id": ids,
        "score": decisions.scores,
        "flag": decisions.flags,
        "threshold": decisions.thresholds,
        "model": decisions.models,
        "ready": decisions.ready,
    }
    if classes := settings.model.classes:
        columns["class"] = pa.array(classes).take(decisions.probabilities.argmax(axis=1))
        for name, probabilities in zip(classes, decisions.probabilities.T, strict=True):
            columns[f"probabilities.{name}"] = probabilities
    reason_indexes = np.full(len(ids), -1, np.int32)
    reason_indexes[list(decisions.reasons)] = range(len(decisions.reasons))
    reasons = pa.array(map(_format_reasons, decisions.reasons.values()), pa.string())
    columns["reasons"] = reasons.take(pa.array(reason_indexes, mask=reason_indexes < 0))
    columns["action"] = pa.array(ACTIONS).take(decisions.actions)
    rule_indexes = pa.array(decisions.rule_indexes, mask=decisions.rule_indexes < 0)
    columns["rule"] = pa.array(decisions.rule_names, pa.string()).take(rule_indexes)
    columns["holdout"] = decisions.holdouts
    columns["duplicate"] = decisions.duplicates
    return pa.table(columns)


def build_binary_column(array: BinaryArray, column_index: int) -> pa.Array:
    """Convert the column `column_index` of `array` to Arrow, with null for a missing value."""
    starts, ends = array.starts[:, column_index].copy(), array.ends[:, column_index].copy()
    data = gather_spans(array.data, starts, ends)
    offsets = np.append(starts, len(data)).astype(np.int32)
    validity = np.packbits(ends > starts, bitorder="little")
    buffers = [pa.py_buffer(buffer) for buffer in (validity, offsets, data)]
    return pa.Array.from_buffers(pa.binary(), len(starts), buffers)


def build_id_column(ids: BinaryArray) -> pa.Array:
    return build_binary_column(ids, 0).view(pa.string())


def _format_reasons(reasons: list[Reason]) -> str:
    return "; ".join(f"{reason.text} ({reason.weight:+.2f})" for reason in reasons)


def _extract_batch(parser: BatchParser, table: Table) -> RawBatch:
    """Copy the columns of `table` that `parser` reads into `FieldValues`."""
    names = parser.extractor.names
    values = parser.extractor.create_values(table.num_rows)
    columns = dict(zip(table.schema.names, table.columns, strict=True))
    roles: dict[str | None, set[Role]] = {name: set() for name in names}
    for binding in parser.binding_table.bindings:
        roles[binding.field_name].add(binding.role)
    for name, coercions in parser.operands.items():
        roles[name].add(Role.NUMBER if coercions == {Coercion.NUMBER} else Role.TEXT)
    buffers: list[pa.Buffer] = []
    data_size, scratch_index = 0, len(names)
    for field_index, name in enumerate(names if table.num_rows else ()):
        may_read_lists = roles[name] & {Role.TIME, Role.DATE} or name in parser.operands
        for match_index, match in enumerate(_find_columns(columns, name)):
            column = _normalize_type(match)
            if column.type == pa.large_binary() and _has_long_decimals(column, roles[name]):
                column = _cast_to_float(column)
            target = values.select_fields(scratch_index if match_index else field_index)
            if may_read_lists and isinstance(column.type, _LIST_TYPES):
                buffers.append(_store_list_column(column, target, data_size))
            else:
                buffers.append(_store_column(column, target, data_size))
            data_size += len(buffers[-1])
            if match_index:
                values.fill_missing(field_index, scratch_index)
                values.kinds[scratch_index] = MISSING
    return RawBatch(b"".join(buffers), values, {})


def _find_columns(columns: dict[str, pa.Array], name: str) -> list[pa.Array]:
    """Return the `columns` that match the path `name`: the literal name, then struct members."""
    matches = [columns[name]] if name in columns else []
    for parent in list_parent_paths(name):
        if parent in columns and pa.types.is_struct((column := columns[parent]).type):
            members = dict(zip(column.type.names, column.flatten(), strict=True))
            matches += _find_columns(members, name[len(parent) + 1 :])
    return matches


def _normalize_type(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Convert `column` to one contiguous array with the widest type of its family."""
    data_type, types = column.type, pa.types
    if data_type == pa.uuid():
        strings = [uuid and str(uuid) for uuid in column.to_pylist()]
        return _normalize_type(pa.array(strings, pa.string()))
    if isinstance(data_type, pa.BaseExtensionType):
        return _normalize_type(column.cast(data_type.storage_type))
    if types.is_dictionary(data_type):
        column = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
        return _normalize_type(column.dictionary).take(column.indices)
    if types.is_decimal(data_type) or types.is_date(data_type) or types.is_time(data_type):
        return _normalize_type(column.cast(pa.string()))
    if data_type in _BYTE_STRING_TYPES or types.is_fixed_size_binary(data_type):
        column = column.cast(pa.large_binary())
    elif types.is_floating(data_type):
        column = column.cast(pa.float64())
    elif types.is_integer(data_type) and data_type != pa.uint64():
        column = column.cast(pa.int64())
    if isinstance(column, pa.ChunkedArray):
        return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    return column


def _has_long_decimals(column: pa.Array, roles: set[Role]) -> bool:
    """Test whether `column` is only read as a number in `roles`, and exceeds 15 digits.

    The kernel leaves such decimals to the slow path, and Arrow parses them much faster.
    """
    if roles in ({Role.TIME}, {Role.DATE}):
        return bool(re.fullmatch(rb"\d{9,}\.\d+", column[0].as_py() or b""))
    is_numeric = bool(roles) and roles <= {Role.NUMBER, Role.AMOUNT}
    return is_numeric and (pc.max(pc.binary_length(column)).as_py() or 0) > 15


def _cast_to_float(column: pa.Array) -> pa.Array:
    """Parse the text `column` as float64, or return it unchanged if any value is not a number."""
    try:
        return pc.if_else(pc.is_in(column, _MISSING_STRINGS), None, column).cast(pa.float64())
    except pa.ArrowInvalid:
        return column


def _store_column(column: pa.Array, target: FieldValues, data_offset: int) -> pa.Buffer | bytes:
    """Copy `column` to the field `target`, and return the bytes that belong at `data_offset`."""
    data_type, data = column.type, b""
    kinds, payloads, sizes = target
    if data_type == pa.large_binary():
        offsets = _view_as_int64(column, len(column) + 1)
        start_offset, end_offset = int(offsets[0]), int(offsets[-1])
        kinds[:] = TEXT
        np.add(offsets[:-1], data_offset - start_offset, out=payloads)
        sizes[:] = np.minimum(np.diff(offsets), 2**31 - 1)
        data = column.buffers()[2][start_offset:end_offset] if end_offset > start_offset else b""
    elif data_type == pa.bool_():
        kinds[:], payloads[:] = BOOLEAN, _view_as_int64(column.cast(pa.int64()), len(column))
    elif data_type in (pa.int64(), pa.float64()):
        kinds[:] = INTEGER if data_type == pa.int64() else FLOAT
        payloads[:] = _view_as_int64(column, len(column))
    elif data_type == pa.uint64():
        payloads[:] = _view_as_int64(column, len(column))
        kinds[:] = np.where(payloads < 0, UNSIGNED, INTEGER)
    elif pa.types.is_timestamp(data_type):
        ticks, unit = _view_as_int64(column, len(column)), data_type.unit
        kinds[:] = TIMESTAMP
        payloads[:] = (
            (ticks + 500) // 1000 if unit == "ns" else ticks * _MICROSECONDS_PER_UNIT[unit]
        )
    else:
        kinds[:] = OTHER
    if column.null_count:
        kinds[:] *= column.is_valid().to_numpy(zero_copy_only=False)
    return data


def _store_list_column(column: pa.Array, target: FieldValues, data_offset: int) -> bytes:
    """Do what `_store_column` does for a `column` of lists, which are converted to msgpack."""
    records = pack_records(pa.table({"value": column}).to_pylist())
    batch = _LIST_EXTRACTOR.extract_batch(records)
    kinds, payloads, sizes = batch.values.select_fields(0)
    target.kinds[:], target.payloads[:], target.sizes[:] = kinds, payloads + data_offset, sizes
    return batch.data


def _view_as_int64(column: pa.Array, count: int) -> NDArray[np.int64]:
    return np.frombuffer(column.buffers()[1], np.int64, count, 8 * column.offset)
