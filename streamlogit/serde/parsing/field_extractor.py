"""Extracts named fields from a msgpack array of records into `FieldValues`.

msgpack is the intermediate format: msgspec converts records of any format to one msgpack array in
a single call, and no Python object is accessed after that. An item of the array is either a record
or a binary value that contains one, as a producer sent it.

A field is looked up by the hash of its path. The hash continues from an object's key, over a dot,
into the keys of its members, so a nested "a.b" and a literal key "a.b" both match. The literal key
takes precedence.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamlogit.jit.decorators import jit_inline, kernel
from streamlogit.jit.hashing import FNV_OFFSET, FNV_PRIME, update_hash
from streamlogit.jit.memory import prefetch, prefetch_range
from streamlogit.serde.parsing.msgpack_scanner import (
    ARRAY,
    MAP,
    read_item,
    read_item_inline,
    skip_members,
)
from streamlogit.serde.parsing.packing import PackedRecords
from streamlogit.serde.parsing.values import LIST, MISSING, OTHER, TEXT, Bytes, FieldValues
from streamlogit.serde.rejects import InvalidRecordError, RowErrors

# The status of a record.
_EXTRACTED, _MALFORMED, _NOT_AN_OBJECT = range(3)
_STATUS_ERRORS = {
    _MALFORMED: InvalidRecordError("malformed", "not one complete msgpack value"),
    _NOT_AN_OBJECT: InvalidRecordError("not_an_object", "not an object with named fields"),
}
# The columns of the path table, a hash table with open addressing.
_PATH_HASH, _FIELD_INDEX, _IS_PARENT = range(3)
_PREFETCH_BYTES = 1024
_DOT = np.uint8(ord("."))


class RawBatch(NamedTuple):
    """The extracted values of a batch, and the buffer they point into. Parsing modifies it."""

    data: bytes
    values: FieldValues
    errors: RowErrors


class FieldExtractor:
    """Extracts the fields `names`. The values have one more field, which is always missing."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = tuple(dict.fromkeys(names))
        self.field_indexes = {name: index for index, name in enumerate([*self.names, None])}
        parents = {parent for name in self.names for parent in list_parent_paths(name)}
        paths = sorted({*parents, *self.names})
        self.path_table = np.zeros((8 << len(paths).bit_length(), 3), np.int64)
        for path in paths:
            path_hash = _hash_path(path)
            slot = _compute_first_slot(path_hash, len(self.path_table))
            while self.path_table[slot, _PATH_HASH]:
                slot = (slot + 1) % len(self.path_table)
            self.path_table[slot] = path_hash, self.field_indexes.get(path, -1), path in parents
        self._max_depth = 1 + max((name.count(".") for name in self.names), default=0)

    def create_stack(self) -> NDArray[np.int64]:
        """Allocate the stack on which `extract_fields` saves the enclosing objects."""
        return np.empty((self._max_depth, 2), np.int64)

    def create_values(self, row_count: int) -> FieldValues:
        return FieldValues.create_missing(len(self.field_indexes), row_count)

    def extract_batch(self, records: PackedRecords) -> RawBatch:
        """Extract the fields of `records`, and add the malformed ones to their errors."""
        values = self.create_values(records.row_count)
        data, statuses = np.frombuffer(records.data, np.uint8), np.empty(values.row_count, np.uint8)
        if extract_fields(data, self.path_table, self.create_stack(), *values, statuses):
            for row_index in np.flatnonzero(statuses).tolist():
                records.errors.setdefault(row_index, _STATUS_ERRORS[statuses[row_index]])
        return RawBatch(records.data, values, records.errors)


def list_parent_paths(name: str) -> list[str]:
    """Return the paths of the objects in which the field `name` may be nested.

    >>> list_parent_paths("a.b.c")
    ['a', 'a.b']
    """
    return [name[:index] for index, character in enumerate(name) if character == "."]


def _hash_path(path: str) -> int:
    path_hash = int(FNV_OFFSET)
    for byte in path.encode():
        path_hash = (path_hash ^ byte) * int(FNV_PRIME) % 2**64
    return int(np.uint64(path_hash).view(np.int64))


def _compute_first_slot(path_hash: int, slot_count: int) -> int:
    return (path_hash ^ path_hash >> 32) & (slot_count - 1)


_compute_first_slot_inline = jit_inline(_compute_first_slot)


@kernel
def extract_fields(
    data: Bytes,
    path_table: NDArray[np.int64],
    stack: NDArray[np.int64],
    kinds: Bytes,
    payloads: NDArray[np.int64],
    sizes: NDArray[np.int32],
    statuses: Bytes,
) -> int:
    """Fill `kinds`, `payloads`, `sizes` and `statuses` from the msgpack array in `data`.

    Returns the number of records that are malformed or are not maps.
    """
    failure_count, row_count = 0, len(statuses)
    record_offset = read_item(data, 0, len(data))[3]
    for row_index in range(row_count):
        prefetch_range(data, record_offset + _PREFETCH_BYTES, record_offset + _PREFETCH_BYTES + 256)
        for field_index in range(len(kinds)):
            kinds[field_index, row_index] = MISSING
        end_offset = len(data)
        kind, payload, _, offset = read_item(data, record_offset, end_offset)
        is_framed = kind == TEXT
        if is_framed:
            end_offset = record_offset = offset
            kind, payload, _, offset = read_item(data, payload, end_offset)
        status, remaining_count = _EXTRACTED, payload
        if kind != MAP:
            status, remaining_count = _NOT_AN_OBJECT, 0
            offset = skip_members(data, kind, payload, offset, end_offset)
        depth, prefix_hash = 0, FNV_OFFSET
        while offset <= end_offset and (remaining_count or depth):
            if not remaining_count:
                depth -= 1
                prefix_hash, remaining_count = np.uint64(stack[depth, 0]), stack[depth, 1]
                continue
            remaining_count -= 1
            path_hash, value_offset = _hash_key(data, offset, end_offset, prefix_hash)
            field_index, is_parent = _find_path(path_table, path_hash)
            kind, payload, size, offset = read_item_inline(data, value_offset, end_offset)
            if kind >= ARRAY:
                if kind == MAP and is_parent and depth < len(stack):
                    stack[depth, 0], stack[depth, 1] = prefix_hash, remaining_count
                    prefix_hash, remaining_count = update_hash(path_hash, _DOT), payload
                    depth += 1
                else:
                    offset = skip_members(data, kind, payload, offset, end_offset)
                kind = LIST if kind == ARRAY else OTHER
                payload, size = value_offset, offset - value_offset
            if kind == MISSING or field_index < 0:
                continue
            unsigned_index = np.uint64(field_index)
            if not depth or kinds[unsigned_index, row_index] == MISSING:
                kinds[unsigned_index, row_index] = kind
                payloads[unsigned_index, row_index] = payload
                sizes[unsigned_index, row_index] = size
                prefetch(payloads, field_index * row_count + row_index + 16)
                prefetch(sizes, field_index * row_count + row_index + 32)
        if not is_framed:
            record_offset = offset
        elif offset != end_offset:
            status = _MALFORMED
        statuses[row_index] = status
        if status != _EXTRACTED:
            failure_count += 1
            for field_index in range(len(kinds)):
                kinds[field_index, row_index] = MISSING
    return failure_count


@jit_inline
def _hash_key(
    data: Bytes, offset: int, end_offset: int, prefix_hash: np.uint64
) -> tuple[np.uint64, int]:
    """Extend `prefix_hash` with the key at `offset`. Return the hash and the value's offset."""
    kind, payload, size, offset = read_item_inline(data, offset, end_offset)
    if kind != TEXT:
        return np.uint64(0), skip_members(data, kind, payload, offset, end_offset)
    for byte_offset in range(payload, payload + size):
        prefix_hash = update_hash(prefix_hash, data[np.uint64(byte_offset)])
    return prefix_hash, offset


@jit_inline
def _find_path(path_table: NDArray[np.int64], path_hash: np.uint64) -> tuple[int, int]:
    """Return the field index of `path_hash`, or -1, and whether it is the parent of a field."""
    signed_hash = np.int64(path_hash)
    slot = np.uint64(_compute_first_slot_inline(int(signed_hash), len(path_table)))
    while path_table[slot, _PATH_HASH]:
        if path_table[slot, _PATH_HASH] == signed_hash:
            return path_table[slot, _FIELD_INDEX], path_table[slot, _IS_PARENT]
        slot = np.uint64((np.int64(slot) + 1) & (len(path_table) - 1))
    return -1, 0
