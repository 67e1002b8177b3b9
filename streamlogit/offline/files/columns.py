"""Helpers for Arrow string columns, including the cheap checks that select a fast path."""

from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

MAX_QUOTED_LENGTH = 40


class ParsedColumn(NamedTuple):
    """A column's parsed values, and an error message for each row index that failed to parse."""

    values: pa.Array
    errors: dict[int, str]


class AmbiguousValueError(Exception):
    """The cell at `row_index` has several interpretations. The message names the fix."""

    def __init__(self, row_index: int, message: str) -> None:
        super().__init__(message)
        self.row_index = row_index


def is_text(column: pa.Array) -> bool:
    return column.type in (pa.string(), pa.binary())


def cast_to_string(column: pa.Array) -> pa.Array:
    """Cast `column` to strings, including types that Arrow cannot cast."""
    try:
        return column.cast(pa.string())
    except pa.ArrowException:  # invalid UTF-8, UUIDs, lists
        return pa.array(map(_format_cell, column.to_pylist()), pa.string())


def _format_cell(cell: object) -> str | None:
    if isinstance(cell, bytes):
        return cell.decode(errors="backslashreplace")
    if isinstance(cell, list):
        return msgspec.json.encode(cell).decode()
    return None if cell is None else str(cell)


def get_data_bytes(column: pa.Array) -> bytes:
    """Return the concatenated cells of a string or binary `column`."""
    _, offset_buffer, data = column.buffers()
    offsets = np.frombuffer(offset_buffer, np.int32, len(column) + 1, 4 * column.offset)
    return data[int(offsets[0]) : int(offsets[-1])].to_pybytes() if data else b""


def contains_any_byte(column: pa.Array, characters: bytes) -> bool:
    """Return whether any cell of `column` contains one of the bytes in `characters`."""
    data = get_data_bytes(column)
    return any(character in data for character in characters)


def to_mask(booleans: pa.Array) -> NDArray[np.bool_]:
    """Convert `booleans` to a NumPy mask in which null is False."""
    return np.asarray(booleans.fill_null(False))


def match_pattern(column: pa.Array, pattern: str) -> NDArray[np.bool_]:
    """Return a mask of the cells of `column` that match the regular expression `pattern`."""
    return to_mask(pc.match_substring_regex(column, pattern))


def map_distinct_values(column: pa.Array, parse: Callable[[Any], float]) -> NDArray[np.float64]:
    """Apply `parse` to `column`, which has no nulls, with one call per distinct value."""
    encoded = column.dictionary_encode()
    values = np.array([parse(value) for value in encoded.dictionary.to_pylist()], np.float64)
    return values.take(np.asarray(encoded.indices))


def quote_cell(column: pa.Array, row_index: int) -> str:
    """Escape, truncate and quote the cell of `column` at `row_index` for an error message."""
    text = column[int(row_index)].as_py()
    ellipsis = "..." * (len(text) > MAX_QUOTED_LENGTH)
    return f'"{repr(text[:MAX_QUOTED_LENGTH])[1:-1]}{ellipsis}"'
