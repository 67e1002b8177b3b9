"""Reads msgpack items inside kernels.

The input is untrusted, so every length is checked against `end_offset` before it is used. An
invalid or truncated item is reported as a next offset greater than `end_offset`.
"""

import numpy as np

from streamlogit.jit.decorators import jit_inline, jit_internal
from streamlogit.serde.parsing.values import (
    BIG_INTEGER,
    BOOLEAN,
    FLOAT,
    INTEGER,
    MISSING,
    OTHER,
    TEXT,
    TIMESTAMP,
    UNSIGNED,
    Bytes,
)

# The extension type that holds the digits of an integer of more than 64 bits.
BIG_INTEGER_EXTENSION = 73
# Item kinds in addition to the value kinds. The payload of a container is its member count.
ARRAY, MAP, INVALID = range(100, 103)

# The kind, payload and size of an item, and the offset of the next item.
type Item = tuple[int, int, int, int]

_TIMESTAMP_EXTENSION = 255
_MAX_TIMESTAMP_SECONDS = 10**12
# The byte count of the length or number that follows each tag from 0xC0 to 0xDF.
_ARGUMENT_WIDTHS = np.array(
    [0, 0, 0, 0, 1, 2, 4, 1, 2, 4, 4, 8, 1, 2, 4, 8, 1, 2, 4, 8, 0, 0, 0, 0, 0, 1, 2, 4, 2, 4, 2, 4]
)


@jit_internal
def read_item(data: Bytes, offset: int, end_offset: int) -> Item:
    """Read the item at `offset` of `data`. For a container, read only its header."""
    invalid = INVALID, 0, 0, end_offset + 1
    if offset >= end_offset:
        return invalid
    tag = data[np.uint64(offset)] + 0
    offset += 1
    if tag < 0x80 or tag >= 0xE0:
        return INTEGER, tag if tag < 0x80 else tag - 0x100, 0, offset
    if tag < 0xA0:
        return MAP if tag < 0x90 else ARRAY, tag & 15, 0, offset
    if tag == 0xC0:
        return MISSING, 0, 0, offset
    if tag == 0xC2 or tag == 0xC3:
        return BOOLEAN, tag & 1, 0, offset
    width = 0 if tag < 0xC0 else _ARGUMENT_WIDTHS[tag - 0xC0]
    if tag == 0xC1 or offset + width > end_offset:
        return invalid
    payload = _read_big_endian(data, offset, width)
    offset += width
    if tag >= 0xDC:
        return ARRAY if tag < 0xDE else MAP, payload, 0, offset
    if tag < 0xC7 or tag >= 0xD9:
        size = tag & 31 if tag < 0xC0 else payload
        return (TEXT, offset, size, offset + size) if offset + size <= end_offset else invalid
    if tag < 0xCA or tag >= 0xD4:
        size = payload if tag < 0xCA else 1 << (tag - 0xD4)
        if offset + size >= end_offset:
            return invalid
        kind, payload = _read_extension(data, offset, size)
        return kind, payload, size, offset + 1 + size
    if tag == 0xCA:
        payload = np.float64(np.uint32(payload).view(np.float32)).view(np.int64)  # type: ignore[assignment]
    if tag < 0xCC:
        return FLOAT, payload, 0, offset
    if tag < 0xD0:
        return UNSIGNED if payload < 0 else INTEGER, payload, 0, offset
    unused_bit_count = 64 - 8 * width
    return INTEGER, payload << unused_bit_count >> unused_bit_count, 0, offset


@jit_inline
def read_item_inline(data: Bytes, offset: int, end_offset: int) -> Item:
    """Return the result of `read_item`, without a function call for the most common tags."""
    if offset < end_offset:
        tag = np.int64(data[np.uint64(offset)])
        if tag >> 5 == 5 and offset + (tag & 31) < end_offset:
            return TEXT, offset + 1, tag & 31, offset + 1 + (tag & 31)  # type: ignore[return-value]
        if tag < 0x80:
            return INTEGER, tag, 0, offset + 1  # type: ignore[return-value]
        if tag == 0xCB and offset + 8 < end_offset:
            return FLOAT, _read_big_endian(data, offset + 1, 8), 0, offset + 9
        if 0xCC <= tag <= 0xCE and offset + 4 < end_offset:
            width = 1 << int(tag - 0xCC)
            payload = _read_big_endian(data, offset + 1, 4) >> 32 - 8 * width
            return INTEGER, payload, 0, offset + 1 + width
    return read_item(data, offset, end_offset)


@jit_internal
def skip_members(data: Bytes, kind: int, payload: int, offset: int, end_offset: int) -> int:
    """Return the offset after the members, from `offset`, of an item of `kind` and `payload`."""
    remaining_count = 0
    while True:
        remaining_count += payload if kind == ARRAY else 2 * payload if kind == MAP else 0
        if not remaining_count or offset > end_offset:
            return offset
        remaining_count -= 1
        kind, payload, _, offset = read_item(data, offset, end_offset)


@jit_inline
def _read_extension(data: Bytes, offset: int, size: int) -> tuple[int, int]:
    """Return the kind and payload of the extension whose type is at `offset`."""
    if data[offset] == BIG_INTEGER_EXTENSION:
        return BIG_INTEGER, offset + 1
    if data[offset] != _TIMESTAMP_EXTENSION or size not in (4, 8, 12):
        return OTHER, 0
    nanoseconds, seconds = 0, _read_big_endian(data, offset + 1, 8 if size == 8 else 4)
    if size == 8:
        nanoseconds, seconds = seconds >> 34 & (1 << 30) - 1, seconds & (1 << 34) - 1
    elif size == 12:
        nanoseconds, seconds = seconds, _read_big_endian(data, offset + 5, 8)
    if not -_MAX_TIMESTAMP_SECONDS < seconds < _MAX_TIMESTAMP_SECONDS:
        return MISSING, 0
    return TIMESTAMP, seconds * 1_000_000 + (nanoseconds + 500) // 1000


@jit_inline
def _read_big_endian(data: Bytes, offset: int, width: int) -> int:
    value = 0
    for index in range(width):
        value = value << 8 | data[np.uint64(offset + index)]
    return value
