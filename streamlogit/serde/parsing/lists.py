"""Expands the lists in one field to a batch of records, one for each item."""

import contextlib
from collections.abc import Iterator

import msgspec
import numpy as np
from numpy.typing import NDArray

from streamlogit.expressions.tree import ITEM_NAME
from streamlogit.jit.decorators import kernel
from streamlogit.jit.memory import copy_bytes
from streamlogit.serde.framing import add_array_header
from streamlogit.serde.lenient_json import decode_lenient_json
from streamlogit.serde.parsing.msgpack_scanner import read_item, skip_members
from streamlogit.serde.parsing.packing import PackedRecords, pack_records
from streamlogit.serde.parsing.values import LIST, MISSING, TEXT, Bytes, FieldValues, Value

MAX_LIST_ITEM_COUNT = 100_000

# A map with one key, without its value.
_RECORD_PREFIX = np.frombuffer(msgspec.msgpack.encode({ITEM_NAME: None})[:-1], np.uint8)
_OPENING_BRACKET, _CLOSING_BRACKET = b"[]"


class ListColumn:
    """The field `field_index` of `values`, read as lists. Text that is a JSON array is a list."""

    def __init__(self, data: bytes, values: FieldValues, field_index: int) -> None:
        values = values.select_fields(np.array([field_index]))
        self._data = np.frombuffer(_parse_json_arrays(data, values), np.uint8)
        kinds, self._offsets, self._sizes = values.select_fields(0)
        self.is_list: NDArray[np.bool_] = kinds == LIST
        is_missing = (kinds == MISSING) | ((kinds == TEXT) & (self._sizes == 0))
        self.is_invalid: NDArray[np.bool_] = ~self.is_list & ~is_missing
        self.item_counts = np.zeros(len(kinds), np.int64)
        _count_items(self._data, self.is_list, self._offsets, self.item_counts)

    def iterate_items(self) -> Iterator[tuple[NDArray[np.intp], PackedRecords]]:
        """Yield row indexes, and a record `{ITEM_NAME: item}` for each item of those rows.

        Empty lists and those over `MAX_LIST_ITEM_COUNT` are left out. A chunk has at most twice
        that many items.
        """
        rows = np.flatnonzero((self.item_counts > 0) & (self.item_counts <= MAX_LIST_ITEM_COUNT))
        chunk_indexes = self.item_counts[rows].cumsum() // MAX_LIST_ITEM_COUNT
        chunk_starts = np.flatnonzero(np.diff(chunk_indexes)) + 1
        for chunk_rows in np.split(rows, chunk_starts) if len(rows) else ():
            item_count = int(self.item_counts[chunk_rows].sum())
            capacity = self._sizes[chunk_rows].sum() + item_count * len(_RECORD_PREFIX)
            output = np.empty(capacity, np.uint8)
            size = _write_item_records(self._data, self._offsets[chunk_rows], output)
            data = add_array_header([output.data[:size]], item_count)
            yield chunk_rows, PackedRecords(data, item_count, {})


def warm_up() -> None:
    """Compile or load the kernels."""
    values = FieldValues.create_missing(1, 1)
    data = values.set_values(b"", 0, np.zeros(1, np.intp), [(LIST, msgspec.msgpack.encode([0]))])
    list(ListColumn(data, values, 0).iterate_items())


def _parse_json_arrays(data: bytes, values: FieldValues) -> bytes:
    """Replace JSON arrays in the text of the one field of `values`. Return the extended `data`."""
    (kinds, offsets, sizes), array = values.select_fields(0), np.frombuffer(data, np.uint8)
    rows = np.flatnonzero((kinds == TEXT) & (sizes > 1))
    starts, ends = offsets[rows], offsets[rows] + sizes[rows]
    rows = rows[(array[starts] == _OPENING_BRACKET) & (array[ends - 1] == _CLOSING_BRACKET)]
    if not len(rows):
        return data
    lists = list(map(_parse_json_array, values.get_values(data, 0, rows)))
    return values.set_values(data, 0, rows, lists)


def _parse_json_array(value: Value) -> Value:
    assert isinstance(value[1], bytes)
    with contextlib.suppress(ValueError, RecursionError):
        items = decode_lenient_json(value[1])
        assert isinstance(items, list)
        return LIST, pack_records(items).data
    return value


@kernel
def _count_items(
    data: Bytes, is_list: NDArray[np.bool_], offsets: NDArray[np.int64], counts: NDArray[np.int64]
) -> None:
    for row in range(len(counts)):
        if is_list[row]:
            counts[row] = read_item(data, offsets[row], len(data))[1]


@kernel
def _write_item_records(data: Bytes, list_offsets: NDArray[np.int64], output: Bytes) -> int:
    """Write each item of the lists at `list_offsets` to `output` as a record. Return the size."""
    size = 0
    for list_offset in list_offsets:
        _, item_count, _, start = read_item(data, list_offset, len(data))
        for _ in range(item_count):
            kind, payload, _, end = read_item(data, start, len(data))
            end = skip_members(data, kind, payload, end, len(data))
            size = copy_bytes(output, size, _RECORD_PREFIX, 0, len(_RECORD_PREFIX))
            size, start = copy_bytes(output, size, data, start, end), end
    return size
