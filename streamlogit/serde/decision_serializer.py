"""Serializes common decisions in kernels, without a Python object for each.

An allowed event's decision is an id, three numbers and a trailer with few distinct values. The
kernels write it byte for byte as msgspec would write a `Decision`, in a msgpack binary frame.

A kernel leaves an empty frame for each row in `needs_fallback`, and adds to that mask the rows
whose id it does not support.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from streamlogit.engine.batch import ACTIONS, ALLOW, BinaryArray
from streamlogit.engine.results import DecisionBatch
from streamlogit.jit.decorators import jit_inline, kernel
from streamlogit.jit.memory import copy_bytes, prefetch_range
from streamlogit.serde.parsing.scalars import parse_decimal, write_integer
from streamlogit.serde.parsing.values import INTEGER, Bytes

# A frame for every row, and the indexes of the rows whose frame is empty.
type SerializedDecisions = tuple[BinaryArray, NDArray[np.intp]]
# The data, starts and ends of the ids, which of them are integers, and the model versions.
type _RowColumns = tuple[
    Bytes, NDArray[np.int32], NDArray[np.int32], NDArray[np.bool_], NDArray[np.int64]
]
# The arrays of `_Trailers`, and the index of each row's trailer.
type _TrailerColumns = tuple[Bytes, NDArray[np.int64], NDArray[np.intp]]

_BINARY_16_TAG = 0xC5
_FRAME_HEADER_BYTES = 3
_MAX_FIXED_BYTES = 144  # of a decision without its id and its trailer
_LEADING_FIELD_COUNT = 5  # before the trailer
_QUOTE, _BACKSLASH, _COMMA, _CLOSING_BRACKET = b'"\\,]'


def _view_as_array(text: bytes) -> Bytes:
    return np.frombuffer(text, np.uint8)


_JSON_ID = _view_as_array(b'{"id":')
_JSON_SCORE = _view_as_array(b',"score":')
_JSON_THRESHOLD = _view_as_array(b',"flag":false,"threshold":')
_JSON_MODEL = _view_as_array(b',"model":')
_MSGPACK_ID = _view_as_array(b"\xa2id")
_MSGPACK_SCORE = _view_as_array(b"\xa5score\xcb")
_MSGPACK_THRESHOLD = _view_as_array(b"\xa4flag\xc2\xa9threshold\xcb")
_MSGPACK_MODEL = _view_as_array(b"\xa5model")


def serialize_json(
    ids: BinaryArray, numeric_ids: NDArray[np.bool_], decisions: DecisionBatch
) -> SerializedDecisions:
    thresholds = decisions.thresholds
    is_new_threshold = np.ones(len(thresholds), np.bool_)
    np.not_equal(thresholds[1:], thresholds[:-1], out=is_new_threshold[1:])
    numbers = _format_json_array(decisions.scores), _format_json_array(thresholds[is_new_threshold])
    trailers = _build_trailers(JSON_DECISIONS.encode, decisions.rule_names)
    return _run_kernel(
        _write_json, trailers, ids, numeric_ids, decisions, *numbers, is_new_threshold
    )


def serialize_msgpack(
    ids: BinaryArray, numeric_ids: NDArray[np.bool_], decisions: DecisionBatch
) -> SerializedDecisions:
    numbers = decisions.scores, decisions.thresholds
    trailers = _build_trailers(MSGPACK_DECISIONS.encode, decisions.rule_names)
    return _run_kernel(_write_msgpack, trailers, ids, numeric_ids, decisions, *numbers)


class DecisionFormat(NamedTuple):
    """A wire format for decisions."""

    name: str
    encode: Callable[[object], bytes]
    decode: Callable[[bytes], dict[str, Any]]
    serialize_batch: Callable[[BinaryArray, NDArray[np.bool_], DecisionBatch], SerializedDecisions]
    integer_range: range | None  # an id outside it is written as a string


JSON_DECISIONS = DecisionFormat(
    "json", msgspec.json.Encoder().encode, msgspec.json.Decoder(dict).decode, serialize_json, None
)
MSGPACK_DECISIONS = DecisionFormat(
    "msgpack",
    msgspec.msgpack.Encoder().encode,
    msgspec.msgpack.Decoder(dict).decode,
    serialize_msgpack,
    range(-(2**63), 2**64),
)


def _format_json_array(numbers: NDArray[np.float64]) -> Bytes:
    return _view_as_array(msgspec.json.encode(numbers.tolist()))


class _Trailers(NamedTuple):
    """The serialized fields from "ready" on.

    The low bits of a trailer's index are ready, holdout and duplicate. The others are the rule's
    index plus one.
    """

    data: Bytes
    offsets: NDArray[np.int64]  # one more than there are trailers


@functools.lru_cache(maxsize=8)
def _build_trailers(encode: Callable[[object], bytes], rule_names: tuple[str, ...]) -> _Trailers:
    """Serialize, as a map of its own, each trailer of an allowed event under `rule_names`."""
    trailers = []
    for rule_name in None, *rule_names:
        for is_duplicate, is_holdout, is_ready in itertools.product((False, True), repeat=3):
            optional = {"rule": rule_name, "holdout": is_holdout, "duplicate": is_duplicate}
            fields = {"ready": is_ready, "action": ACTIONS[ALLOW]}
            trailers.append(
                encode(fields | {key: value for key, value in optional.items() if value})
            )
    offsets = np.cumsum([0, *map(len, trailers)])
    return _Trailers(_view_as_array(b"".join(trailers)), offsets)


def _run_kernel(
    write_frames: Callable[..., int],
    trailers: _Trailers,
    ids: BinaryArray,
    numeric_ids: NDArray[np.bool_],
    decisions: DecisionBatch,
    *columns: NDArray[Any],
) -> SerializedDecisions:
    """Allocate the output for `write_frames`, and call it with its format's own `columns`."""
    needs_fallback, row_count = decisions.actions != ALLOW, len(numeric_ids)
    trailer_indexes = (decisions.rule_indexes.astype(np.intp) + 1) << 3
    trailer_indexes += decisions.ready | decisions.holdouts.view(np.uint8) << 1
    trailer_indexes += decisions.duplicates.view(np.uint8) << 2
    max_row_size = _MAX_FIXED_BYTES + int(np.diff(trailers.offsets).max())
    capacity = int((ids.ends - ids.starts).sum()) + (row_count + 1) * max_row_size
    output, offsets = np.empty(capacity, np.uint8), np.empty(row_count + 1, np.int32)
    inputs = (*ids, numeric_ids, decisions.models), (*trailers, trailer_indexes), *columns
    offsets[-1] = write_frames(*inputs, output, offsets, needs_fallback)
    frames = BinaryArray(output[: offsets[-1]], offsets[:-1, None], offsets[1:, None])
    return frames, np.flatnonzero(needs_fallback)


@kernel
def _write_json(
    rows: _RowColumns,
    trailers: _TrailerColumns,
    scores: Bytes,
    thresholds: Bytes,
    is_new_threshold: NDArray[np.bool_],
    output: Bytes,
    frame_offsets: NDArray[np.int32],
    needs_fallback: NDArray[np.bool_],
) -> int:
    """Write a JSON frame for each row to `output`, and return the total size.

    `scores` is a JSON array of all scores, and `thresholds` is one of the thresholds of the rows
    in `is_new_threshold`.
    """
    id_data, id_starts, id_ends, numeric_ids, models = rows
    offset = score_end = threshold_start = threshold_end = 0
    for row in range(len(needs_fallback)):
        score_start = score_end + 1
        score_end = _find_number_end(scores, score_start)
        if is_new_threshold[row]:
            threshold_start = threshold_end + 1
            threshold_end = _find_number_end(thresholds, threshold_start)
        id_start, id_end, quote_size = id_starts[row, 0], id_ends[row, 0], not numeric_ids[row]
        needs_fallback[row] |= id_start == id_end or _needs_escaping(id_data, id_start, id_end)
        offset = _start_frame(output, offset, frame_offsets, row)
        if not needs_fallback[row]:
            offset = _write_constant(output, offset, _JSON_ID)
            output[offset] = _QUOTE
            offset = copy_bytes(output, offset + quote_size, id_data, id_start, id_end)
            output[offset] = _QUOTE
            offset = _write_constant(output, offset + quote_size, _JSON_SCORE)
            offset = copy_bytes(output, offset, scores, score_start, score_end)
            offset = _write_constant(output, offset, _JSON_THRESHOLD)
            offset = copy_bytes(output, offset, thresholds, threshold_start, threshold_end)
            offset = _write_constant(output, offset, _JSON_MODEL)
            offset = write_integer(output, offset, models[row], True)
            output[offset] = _COMMA
            offset = _write_trailer(output, offset + 1, trailers, row)[0]
        _finish_frame(output, frame_offsets[row], offset)
    return offset


@kernel
def _write_msgpack(
    rows: _RowColumns,
    trailers: _TrailerColumns,
    scores: NDArray[np.float64],
    thresholds: NDArray[np.float64],
    output: Bytes,
    frame_offsets: NDArray[np.int32],
    needs_fallback: NDArray[np.bool_],
) -> int:
    """Write a msgpack frame for each row to `output`, and return the total size."""
    id_data, id_starts, id_ends, numeric_ids, models = rows
    offset = 0
    for row in range(len(needs_fallback)):
        id_start, id_end = id_starts[row, 0], id_ends[row, 0]
        needs_fallback[row] |= not 0 < id_end - id_start < 256
        integer_id = 0
        if numeric_ids[row] and not needs_fallback[row]:
            kind, integer_id = parse_decimal(id_data, id_start, id_end)
            needs_fallback[row] = kind != INTEGER or integer_id < 0
        offset = map_offset = _start_frame(output, offset, frame_offsets, row)
        if not needs_fallback[row]:
            offset = _write_constant(output, offset + 1, _MSGPACK_ID)
            if numeric_ids[row]:
                offset = _write_unsigned(output, offset, integer_id)
            else:
                offset = _write_string_header(output, offset, id_end - id_start)
                offset = copy_bytes(output, offset, id_data, id_start, id_end)
            offset = _write_constant(output, offset, _MSGPACK_SCORE)
            offset = _write_float(output, offset, scores[row])
            offset = _write_constant(output, offset, _MSGPACK_THRESHOLD)
            offset = _write_float(output, offset, thresholds[row])
            offset = _write_constant(output, offset, _MSGPACK_MODEL)
            offset = _write_unsigned(output, offset, models[row])
            offset, map_tag = _write_trailer(output, offset, trailers, row)
            output[map_offset] = map_tag + _LEADING_FIELD_COUNT
        _finish_frame(output, frame_offsets[row], offset)
    return offset


@jit_inline
def _write_trailer(
    output: Bytes, offset: int, trailers: _TrailerColumns, row: int
) -> tuple[int, int]:
    """Write the trailer of `row` without its first byte. Return the end offset and that byte."""
    data, offsets, indexes = trailers
    start, end = offsets[indexes[row]], offsets[indexes[row] + 1]
    return copy_bytes(output, offset, data, start + 1, end), data[start]


@jit_inline
def _start_frame(output: Bytes, offset: int, frame_offsets: NDArray[np.int32], row: int) -> int:
    """Record `offset` as the start of the frame of `row`, and return the offset of its body."""
    prefetch_range(output, offset + 512, offset + 640)
    frame_offsets[row] = offset
    return offset + _FRAME_HEADER_BYTES


@jit_inline
def _finish_frame(output: Bytes, frame_offset: int, end_offset: int) -> None:
    body_size = end_offset - frame_offset - _FRAME_HEADER_BYTES
    _write_tag(output, frame_offset, _BINARY_16_TAG, body_size, 2)


@jit_inline
def _find_number_end(array: Bytes, offset: int) -> int:
    while array[np.uint64(offset)] != _COMMA and array[np.uint64(offset)] != _CLOSING_BRACKET:
        offset += 1
    return offset


@jit_inline
def _needs_escaping(data: Bytes, start: int, end: int) -> bool:
    for offset in range(start, end):
        byte = data[np.uint64(offset)]
        if byte < 0x20 or byte in (_QUOTE, _BACKSLASH):
            return True
    return False


@jit_inline
def _write_constant(output: Bytes, offset: int, constant: Bytes) -> int:
    return copy_bytes(output, offset, constant, 0, len(constant))


@jit_inline
def _write_big_endian(output: Bytes, offset: int, value: int, width: int) -> int:
    for index in range(width):
        output[np.uint64(offset + index)] = value >> 8 * (width - 1 - index) & 0xFF
    return offset + width


@jit_inline
def _write_tag(output: Bytes, offset: int, tag: int, argument: int, width: int) -> int:
    """Write a msgpack `tag` and its `argument` of `width` bytes, and return the end offset."""
    output[np.uint64(offset)] = tag
    return _write_big_endian(output, offset + 1, argument, width)


@jit_inline
def _write_string_header(output: Bytes, offset: int, size: int) -> int:
    if size < 32:
        return _write_tag(output, offset, 0xA0 + size, 0, 0)
    return _write_tag(output, offset, 0xD9, size, 1)


@jit_inline
def _write_float(output: Bytes, offset: int, number: float) -> int:
    return _write_big_endian(output, offset, np.float64(number).view(np.int64), 8)  # type: ignore[arg-type]


@jit_inline
def _write_unsigned(output: Bytes, offset: int, number: int) -> int:
    if number < 0x80:
        return _write_tag(output, offset, number, 0, 0)
    width_exponent = (number >= 1 << 8) + (number >= 1 << 16) + (number >= 1 << 32)
    return _write_tag(output, offset, 0xCC + width_exponent, number, 1 << width_exponent)
