"""The fast path of coercion: converts `FieldValues` to the columns of an `EventBatch`.

The kernel supports the common representations of each role. It marks any other value as not
parsed, and `coercion_fallback` then normalizes that value to a common one or rejects it.

The helper functions take a value as `kind`, `payload` and `size`, with its bytes in `data`. They
return the result and whether the value was parsed.
"""

import math

import numpy as np
from numpy.typing import NDArray

from streamlogit.engine.batch import MAX_CATEGORY_BYTES, NO_LABEL
from streamlogit.jit.decorators import jit_inline, kernel
from streamlogit.jit.hashing import hash_bytes
from streamlogit.jit.memory import SHORT_BYTES, copy_bytes
from streamlogit.serde.parsing.roles import Role
from streamlogit.serde.parsing.scalars import (
    hash_ignoring_case,
    parse_boolean,
    parse_compact_date,
    parse_decimal,
    parse_iso_timestamp,
    strip_zero_fraction,
    write_integer,
)
from streamlogit.serde.parsing.values import (
    BOOLEAN,
    FLOAT,
    INTEGER,
    MISSING,
    TEXT,
    TIMESTAMP,
    UNSIGNED,
    VALIDATED_BIG_INTEGER,
    Bytes,
)
from streamlogit.serde.rejects import MAX_ID_BYTES

MAX_ENTITY_BYTES = 1024
MAX_RAW_TEXT_BYTES = 1 << 18
# In a date field, a number in this range is more likely to count days than seconds.
MIN_DAY_COUNT, MAX_DAY_COUNT = 10_000, 100_000

_FALSE_TRUE = np.frombuffer(b"falsetrue", np.uint8)
# Rows are processed in tiles, so that the output columns stay in the cache.
_TILE_ROW_COUNT = 256

# The kinds, payloads and sizes of one field.
type FieldColumn = tuple[Bytes, NDArray[np.int64], NDArray[np.int32]]


@kernel
def coerce_events(
    data: Bytes,
    kinds: Bytes,
    payloads: NDArray[np.int64],
    sizes: NDArray[np.int32],
    bindings: NDArray[np.intp],
    vocabulary: NDArray[np.int64],
    id_data: Bytes,
    id_spans: NDArray[np.int32],
    numeric_ids: NDArray[np.bool_],
    labels: NDArray[np.int8],
    actions: NDArray[np.int8],
    times: NDArray[np.float64],
    amounts: NDArray[np.float64],
    numbers: NDArray[np.float64],
    category_data: Bytes,
    category_spans: NDArray[np.int32],
    entities: NDArray[np.uint64],
    text_data: Bytes,
    text_spans: NDArray[np.int32],
    parsed_mask: NDArray[np.bool_],
) -> tuple[int, int, int, int]:
    """Coerce the field of each row of `bindings`, and fill the arrays after `vocabulary`.

    A spans array holds the start offsets, then the end offsets. The last `MAX_ENTITY_BYTES` of
    `id_data` are scratch space, in which entity keys are formatted to be hashed.

    Returns the number of values that were not parsed, and the bytes used of `id_data`,
    `category_data` and `text_data`.
    """
    unparsed_count = id_offset = category_offset = text_offset = 0
    scratch_offset, row_count = len(id_data) - MAX_ENTITY_BYTES, len(times)
    for tile_start in range(0, row_count, _TILE_ROW_COUNT):
        tile = range(np.uint64(tile_start), np.uint64(min(tile_start + _TILE_ROW_COUNT, row_count)))
        for binding_index in range(len(bindings)):
            role, field_index = bindings[binding_index, 0], bindings[binding_index, 1]
            column_index = np.uint64(bindings[binding_index, 2])
            field = kinds[field_index], payloads[field_index], sizes[field_index]
            is_parsed = parsed_mask[binding_index]
            if role in (Role.NUMBER.value, Role.AMOUNT.value):
                target = numbers[:, column_index] if role == Role.NUMBER else amounts[::1]
                for row in tile:
                    target[row], is_parsed[row] = coerce_number(data, *load_value(field, row))
            elif role in (Role.TIME.value, Role.DATE.value):
                is_date = role == Role.DATE
                for row in tile:
                    times[row], is_parsed[row] = coerce_time(is_date, data, *load_value(field, row))
            elif role in (Role.LABEL.value, Role.ACTION.value):
                codes = labels if role == Role.LABEL else actions
                for row in tile:
                    kind, payload, size = load_value(field, row)
                    codes[row], is_parsed[row] = _look_up_code(
                        data, kind, payload, size, role, vocabulary
                    )
            elif role == Role.ID:
                for row in tile:
                    kind, payload, size = load_value(field, row)
                    id_spans[0, row, 0] = id_offset
                    id_offset, is_parsed[row] = _write_id(
                        data, kind, payload, size, id_data, id_offset
                    )
                    id_spans[1, row, 0] = id_offset
                    numeric_ids[row] = MISSING < kind < TEXT or kind == VALIDATED_BIG_INTEGER
            elif role == Role.CATEGORY:
                for row in tile:
                    kind, payload, size = load_value(field, row)
                    category_spans[0, row, column_index] = category_offset
                    category_offset, is_parsed[row] = write_key(
                        data,
                        kind,
                        payload,
                        size,
                        category_data,
                        category_offset,
                        MAX_CATEGORY_BYTES,
                    )
                    category_spans[1, row, column_index] = category_offset
            elif role == Role.ENTITY:
                for row in tile:
                    kind, payload, size = load_value(field, row)
                    key_end, is_parsed[row] = write_key(
                        data, kind, payload, size, id_data, scratch_offset, MAX_ENTITY_BYTES
                    )
                    entities[row, column_index] = hash_bytes(id_data, scratch_offset, key_end)
            else:
                for row in tile:
                    kind, payload, size = load_value(field, row)
                    text_spans[0, row, column_index] = text_offset
                    text_offset, is_parsed[row] = write_text(
                        data, kind, payload, size, text_data, text_offset, MAX_RAW_TEXT_BYTES
                    )
                    text_spans[1, row, column_index] = text_offset
            for row in tile:
                unparsed_count += not is_parsed[row]
    return unparsed_count, id_offset, category_offset, text_offset


@jit_inline
def _view_as_float(payload: int) -> float:
    return np.int64(payload).view(np.float64)


@jit_inline
def load_value(field: FieldColumn, row_index: int) -> tuple[int, int, int]:
    """Return the value at `row_index` of `field`. Empty text and non-finite floats are missing."""
    kind, payload, size = field[0][row_index], field[1][row_index], field[2][row_index]
    is_empty = kind == TEXT and not size
    if is_empty or (kind == FLOAT and not math.isfinite(_view_as_float(payload))):
        return MISSING, payload, size
    return kind, payload, size


@jit_inline
def _narrow_to_integer(kind: int, payload: int) -> tuple[int, int]:
    """Convert a float with no fractional part to an integer, and return others unchanged."""
    number = _view_as_float(payload)
    if kind == FLOAT and abs(number) < 2.0**63 and int(number) == number:
        return INTEGER, int(number)
    return kind, payload


@jit_inline
def coerce_number(data: Bytes, kind: int, payload: int, size: int) -> tuple[float, bool]:
    if kind == TEXT:
        boolean = parse_boolean(data, payload, payload + size)
        if boolean >= 0:
            return float(boolean), True
        kind, payload = parse_decimal(data, payload, payload + size)
    if kind == FLOAT:
        return _view_as_float(payload) + 0.0, True  # The addition converts -0.0 to 0.0.
    if kind in (INTEGER, BOOLEAN):
        return float(payload), True
    if kind == UNSIGNED:
        return float(np.uint64(payload)), True
    return math.nan, kind == MISSING


@jit_inline
def coerce_time(
    is_date: bool, data: Bytes, kind: int, payload: int, size: int
) -> tuple[float, bool]:
    """Convert a value to seconds since the epoch.

    Every representation is first rounded to microseconds, so that all give the same float. The
    unit of a number is the largest of seconds, milli-, micro- and nanoseconds that gives a time
    before the year 5138. YYYYMMDD is a date if it is text or `is_date`.
    """
    may_be_compact_date = is_date or (kind == TEXT and size == 8)
    if kind == TEXT:
        start = payload
        kind, payload = parse_iso_timestamp(data, start, start + size)
        if kind == TEXT:
            kind, payload = parse_decimal(data, start, start + size)
    kind, payload = _narrow_to_integer(kind, payload)
    if kind == INTEGER and may_be_compact_date and payload < 10**8:
        kind, payload = parse_compact_date(payload)
    if kind == TIMESTAMP:
        return payload / 1e6, True
    if kind not in (INTEGER, FLOAT):
        return math.nan, kind in (MISSING, UNSIGNED)
    number = _view_as_float(payload) if kind == FLOAT else float(payload)
    if is_date and MIN_DAY_COUNT <= number < MAX_DAY_COUNT:
        return math.nan, False
    if abs(number) < 1e17:
        scale = 1e6 if abs(number) < 1e11 else 1e3 if abs(number) < 1e14 else 1.0
        return np.floor(number * scale + 0.5) / 1e6, True
    return (payload // 1000 + (payload % 1000 >= 500)) / 1e6 if kind == INTEGER else math.nan, True


@jit_inline
def _look_up_code(
    data: Bytes, kind: int, payload: int, size: int, role: int, vocabulary: NDArray[np.int64]
) -> tuple[int, bool]:
    """Find the value in the rows of `vocabulary` for `role`. NO_ACTION equals NO_LABEL."""
    if kind == MISSING:
        return NO_LABEL, True
    kind, payload = _narrow_to_integer(kind, payload)
    if kind == TEXT:
        payload = hash_ignoring_case(data, payload, payload + size)
    for index in range(len(vocabulary)):
        is_equal = vocabulary[index, 2] == payload and vocabulary[index, 1] == kind
        if is_equal and vocabulary[index, 0] == role:
            return vocabulary[index, 3], True
    return NO_LABEL, False


@jit_inline
def _write_id(
    data: Bytes, kind: int, payload: int, size: int, output: Bytes, offset: int
) -> tuple[int, bool]:
    if kind == BOOLEAN or (kind >= TEXT and size > MAX_ID_BYTES):
        return offset, False
    if kind == TEXT:
        for byte_offset in range(payload, payload + size):
            if data[np.uint64(byte_offset)] >= 0x80:
                return offset, False
    return write_text(data, kind, payload, size, output, offset, MAX_ID_BYTES)


@jit_inline
def write_key(
    data: Bytes, kind: int, payload: int, size: int, output: Bytes, offset: int, max_size: int
) -> tuple[int, bool]:
    """Call `write_text` after normalizing "7.0" to "7", and "True" or "TRUE" to "true"."""
    if kind == TEXT:
        if _has_combining_marks(data, payload, payload + size):
            return offset, False
        boolean = parse_boolean(data, payload, payload + size)
        if boolean >= 0:
            kind, payload = BOOLEAN, boolean
        else:
            size = strip_zero_fraction(data, payload, payload + size) - payload
    return write_text(data, kind, payload, size, output, offset, max_size)


@jit_inline
def _has_combining_marks(data: Bytes, start: int, end: int) -> bool:
    """Test `data[start:end]` for 0xCC and 0xCD, which start the combining marks of NFD text."""
    is_found = False
    if end - start <= SHORT_BYTES <= len(data) - start:  # A fixed length is vectorized.
        for index in range(SHORT_BYTES):
            is_found |= (data[np.uint64(start + index)] | 1 == 0xCD) & (index < end - start)
        return is_found
    for offset in range(start, end):
        is_found |= data[np.uint64(offset)] | 1 == 0xCD
    return is_found


@jit_inline
def write_text(
    data: Bytes, kind: int, payload: int, size: int, output: Bytes, offset: int, max_size: int
) -> tuple[int, bool]:
    """Write a value as text at `offset` of `output`, and return the end offset.

    Text longer than `max_size` bytes is truncated at a character boundary.
    """
    if TEXT <= kind <= VALIDATED_BIG_INTEGER:
        if size > max_size:
            size = max_size
            while size > max_size - 3 and data[payload + size] >> 6 == 2:
                size -= 1
        return copy_bytes(output, offset, data, payload, payload + size), True
    kind, payload = _narrow_to_integer(kind, payload)
    if kind in (INTEGER, UNSIGNED):
        return write_integer(output, offset, payload, kind == INTEGER), True
    if kind == BOOLEAN:
        return copy_bytes(output, offset, _FALSE_TRUE, 5 * payload, 5 + 4 * payload), True
    return offset, kind == MISSING
