"""A sample of the values, categories and words in recent events.

Hashes cannot be inverted, so this is how weights get names. On a collision the more frequent entry
stays.
"""

import math
from typing import Annotated

import numpy as np
from numpy.typing import NDArray

from streamlogit.engine.batch import BinaryArray
from streamlogit.engine.features.layout import RowLayout
from streamlogit.engine.features.plan import CROSS_SHIFT
from streamlogit.engine.features.row import Row
from streamlogit.engine.features.tokenizer import find_next_word
from streamlogit.jit.decorators import jit_inline, jit_internal
from streamlogit.jit.hashing import GOLDEN, finalize_hash, mix_hash
from streamlogit.jit.structs import (
    Float32,
    Int16,
    Int32,
    Struct,
    StructArray,
    UInt8Array,
    UInt64,
    stored_as,
)

NAME_INDEX_SIZE = 1 << 16
MAX_NAME_BYTES = 32
MAX_FREQUENCY = 64


class FeatureName(Struct):
    key: UInt64 = stored_as("key")  # the hash of a category or word, or the bin of a value
    source_index: Int32 = stored_as("source")
    value: Float32 = stored_as("value")
    frequency: Int16 = stored_as("votes")
    length: Int16 = stored_as("length")
    name: Annotated[UInt8Array, MAX_NAME_BYTES] = stored_as("name")


@jit_inline
def get_source_value(layout: RowLayout, row: Row, source_index: int) -> float:
    """Return the value of a source in `row`, or NaN if the source is not a value."""
    is_value = source_index < layout.first_category_source
    return float(row.values[layout.first_number + source_index - 1]) if is_value else math.nan


@jit_inline
def get_category_key(layout: RowLayout, row: Row, source_index: int) -> np.uint64:
    """Return the key of a source in `row`, or zero if the source is not a category."""
    column = source_index - layout.first_category_source
    is_category = 0 <= column < layout.category_count
    return np.uint64(row.keys[layout.entity_count + column] if is_category else np.uint64(0))


@jit_inline
def is_entity_key(layout: RowLayout, row: Row, key: np.uint64) -> bool:
    found = False
    for entity_index in range(layout.entity_count):
        found |= row.keys[entity_index] == key
    return found and key != 0


@jit_internal
def sample_names(
    names: StructArray[FeatureName],
    layout: RowLayout,
    row: Row,
    categories: BinaryArray,
    row_index: int,
) -> None:
    """Add the values and words of `row`, and row `row_index` of `categories`, to `names`."""
    no_name = row.bytes[:0]
    for source_index in range(1, layout.first_category_source):
        value = get_source_value(layout, row, source_index)
        if not math.isnan(value):
            key = np.uint64(np.float32(value).view(np.uint32) >> CROSS_SHIFT)
            _count_name(names, source_index, key, value, no_name)

    for column in range(layout.category_count):
        key = row.keys[layout.entity_count + column]
        start, end = categories.starts[row_index, column], categories.ends[row_index, column]
        if key and not is_entity_key(layout, row, key):
            source_index = layout.first_category_source + column
            _count_name(names, source_index, key, 0.0, categories.data[start:end])

    offset = text_end = layout.text_offset
    for text_index in range(layout.text_count):
        text_end += int(row.values[layout.first_length + text_index])
        while offset < text_end:
            word_start, offset, word = find_next_word(row.bytes, offset, text_end)
            key = finalize_hash(word, offset - word_start)
            if 0 < offset - word_start <= MAX_NAME_BYTES and not is_entity_key(layout, row, key):
                source_index = layout.first_text_source + text_index
                _count_name(names, source_index, key, 0.0, row.bytes[word_start:offset])


@jit_inline
def _count_name(
    names: StructArray[FeatureName],
    source_index: int,
    key: np.uint64,
    value: float,
    name: NDArray[np.uint8],
) -> None:
    entry = names[mix_hash(key * GOLDEN, source_index) % np.uint64(NAME_INDEX_SIZE)]
    if entry.key == key and entry.source_index == source_index:
        entry.frequency = min(entry.frequency + 1, MAX_FREQUENCY)
    elif entry.frequency > 0:
        entry.frequency -= 1
    else:
        entry.key, entry.source_index, entry.value, entry.frequency = key, source_index, value, 1
        entry.length = min(len(name), MAX_NAME_BYTES)
        for offset in range(entry.length):
            entry.name[offset] = name[offset]
