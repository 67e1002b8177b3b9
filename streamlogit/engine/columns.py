"""Row selection and concatenation for arrays, `BinaryArray`s and nested named tuples of them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamlogit.engine.batch import BinaryArray
from streamlogit.jit.decorators import kernel
from streamlogit.jit.memory import copy_bytes, prefetch_range

type RowSelection = slice | NDArray[np.bool_] | NDArray[np.intp]

_PREFETCH_VALUE_COUNT = 16
_PREFETCH_BYTES = 512


def take_rows[Columns](columns: Columns, rows: RowSelection) -> Columns:
    """Select `rows` (a slice, a mask or indexes) from every array in `columns`.

    A slice shares memory with `columns`. A mask or indexes copy the selected rows, so the result
    does not retain the bytes of the others.
    """
    source: Any = columns
    result: Any
    if isinstance(rows, np.ndarray) and rows.dtype == np.bool_:
        rows = np.flatnonzero(rows)
    if isinstance(source, np.ndarray):
        result = source[rows] if isinstance(rows, slice) else source.take(rows, axis=0)
    elif isinstance(source, BinaryArray):
        result = _take_binary_rows(source, rows)
    else:
        result = source._make(take_rows(column, rows) for column in source)
    return result  # type: ignore[no-any-return]


def concatenate_rows[Columns](parts: Sequence[Columns]) -> Columns:
    """Return the rows of all `parts` in order. There must be at least one part."""
    sources: Sequence[Any] = parts
    result: Any
    if len(sources) == 1:
        result = sources[0]
    elif isinstance(sources[0], np.ndarray):
        result = np.concatenate(sources)
    elif isinstance(sources[0], BinaryArray):
        result = concatenate_binary_arrays(sources, axis=0)
    else:
        result = sources[0]._make(map(concatenate_rows, zip(*sources, strict=True)))
    return result  # type: ignore[no-any-return]


def concatenate_binary_arrays(parts: Sequence[BinaryArray], axis: int) -> BinaryArray:
    """Concatenate the rows (`axis` 0) or the columns (`axis` 1) of `parts`."""
    starts, ends, data_offset = [], [], 0
    for part in parts:
        starts.append(part.starts + data_offset)
        ends.append(part.ends + data_offset)
        data_offset += len(part.data)
    data = np.concatenate([part.data for part in parts])
    return BinaryArray(data, np.concatenate(starts, axis), np.concatenate(ends, axis))


def gather_spans(
    data: NDArray[np.uint8], starts: NDArray[np.int32], ends: NDArray[np.int32], prefix: bytes = b""
) -> NDArray[np.uint8]:
    """Copy `prefix` and each span of `data` to a new buffer, and return that buffer.

    `starts` and `ends` must be contiguous. They are updated to point into the new buffer.
    """
    starts, ends = starts.reshape(-1), ends.reshape(-1)
    output = np.empty(len(prefix) + _sum_span_sizes(starts, ends), np.uint8)
    output.data[: len(prefix)] = prefix
    _copy_spans(data, starts, ends, output, len(prefix))
    return output


def _take_binary_rows(array: BinaryArray, rows: RowSelection) -> BinaryArray:
    starts, ends = take_rows(array.starts, rows), take_rows(array.ends, rows)
    if not isinstance(rows, slice):
        return BinaryArray(gather_spans(array.data, starts, ends), starts, ends)
    start_offset, end_offset = (starts.min(), ends.max()) if starts.size else (0, 0)
    data = array.data[start_offset:end_offset]
    return BinaryArray(data, starts - start_offset, ends - start_offset)


@kernel
def _sum_span_sizes(starts: NDArray[np.int32], ends: NDArray[np.int32]) -> int:
    size = 0
    for index in range(len(starts)):
        size += ends[index] - starts[index]
    return size


@kernel
def _copy_spans(
    data: NDArray[np.uint8],
    starts: NDArray[np.int32],
    ends: NDArray[np.int32],
    output: NDArray[np.uint8],
    offset: int,
) -> None:
    for index in range(len(starts)):
        prefetch_index = min(index + _PREFETCH_VALUE_COUNT, len(starts) - 1)
        prefetch_end = min(ends[prefetch_index], starts[prefetch_index] + _PREFETCH_BYTES)
        prefetch_range(data, starts[prefetch_index], prefetch_end)
        end_offset = copy_bytes(output, offset, data, starts[index], ends[index])
        starts[index], ends[index], offset = offset, end_offset, end_offset
