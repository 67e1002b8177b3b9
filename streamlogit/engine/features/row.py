"""A scored event, packed with all that is needed to give it the same features and decision again.

A row is a header, a body and a trailer. The body is read through overlapping views. It holds the
64-bit keys of the entities and categories; 32-bit values for the numbers, the profiles, the class
probabilities and the text lengths; and then the texts. The trailer has the causes of a blocked
or reviewed event, and then the exact class probabilities.
"""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from streamlogit.engine.batch import ALLOW
from streamlogit.jit.decorators import jit_inline
from streamlogit.jit.records import create_record_cast
from streamlogit.jit.structs import (
    Bool,
    Float32,
    Float64,
    Int8,
    Int16,
    Int32,
    Int64,
    Struct,
    UInt32,
    UInt64,
)

ROW_ALIGNMENT = 32
MAX_ROW_BYTES = 1 << 20
MAX_ROW_TEXT_BYTES = 1 << 18
MAX_CAUSES = 3
NO_SOURCE = 0  # the intercept, which is never a cause
REPORTED_COPY_SOURCE, REPORTED_SENDER_SOURCE = -1, -2  # causes that are not features
MAIL_TRAILER_WORD_COUNT = 4  # see `pipeline.mail`


class RowHeader(Struct):
    """The field order is part of the stored format. Version 1 ends after `label_delay`."""

    size: Int32  # of the whole row; zero where the rest of a page is unused
    is_far_ahead: Bool  # of the clock, so `time` is the clock's and may be too early
    ready: Bool
    flagged: Bool
    delayed_label: Int8
    id: UInt64
    time: Float64  # on the clock's `elapsed` scale
    score: Float64
    amount: Float32
    label_delay: Float32
    field_hash: UInt32  # of the configured field values; zero if they are unknown
    body_size: Int32  # a multiple of 8; zero if only the decision is kept
    arrival_time: Float64  # the clock's `elapsed` when the event was scored
    event_time: Float64  # in seconds since the epoch; NaN if unknown
    threshold: Float64
    model_version: Int64
    action: Int8
    is_holdout: Bool
    rule_index: Int16
    holdout_rate: Float32  # when the event was scored


class Cause(Struct):
    """One of the largest contributions to a flagged score."""

    weight: Float64
    source_index: Int32
    value: Float32  # of a number or a profile; for a word, the offset of its passage
    start: Int32  # of a word, in its text
    end: Int32
    is_secret: Bool  # the word or category is also an entity's key


class _RowViews(Protocol):
    words: NDArray[np.uint64]  # the whole row, for copying
    keys: NDArray[np.uint64]
    values: NDArray[np.float32]
    doubles: NDArray[np.float64]
    bytes: NDArray[np.uint8]


class Row(RowHeader, _RowViews):
    """The static type of a row in a kernel."""


HEADER_BYTES = RowHeader.dtype.itemsize
CAUSE_BYTES = Cause.dtype.itemsize


def _define_view(element_type: type, offset: int) -> tuple[np.dtype[Any], int]:
    return np.dtype((element_type, (MAX_ROW_BYTES // np.dtype(element_type).itemsize,))), offset


_ROW_FIELDS: Any = {
    **dict(RowHeader.dtype.fields or {}),
    "words": _define_view(np.uint64, 0),
    "keys": _define_view(np.uint64, HEADER_BYTES),
    "values": _define_view(np.float32, HEADER_BYTES),
    "doubles": _define_view(np.float64, HEADER_BYTES),
    "bytes": _define_view(np.uint8, HEADER_BYTES),
}
get_row: Callable[[NDArray[np.uint8], int], Row] = create_record_cast(np.dtype(_ROW_FIELDS))
_cast_to_cause: Callable[[NDArray[np.uint8], int], Cause] = create_record_cast(Cause.dtype)


@jit_inline
def get_cause(row: Row, cause_index: int) -> Cause:
    return _cast_to_cause(row.bytes, row.body_size + cause_index * CAUSE_BYTES)


@jit_inline
def get_cause_count(row: Row) -> int:
    return 0 if row.action == ALLOW else MAX_CAUSES


@jit_inline
def get_probability_index(row: Row, label: int) -> int:
    """Return the index in `row.doubles` of the probability of the class `label`."""
    return (row.body_size + get_cause_count(row) * CAUSE_BYTES) // 8 + label


@jit_inline
def set_body_size(row: Row, body_size: int, class_count: int) -> None:
    """Set the sizes of `row`, and zero everything after the first `body_size` bytes of its body."""
    row.body_size = (body_size + 7) & -8
    size = HEADER_BYTES + row.body_size + get_cause_count(row) * CAUSE_BYTES + 8 * class_count
    row.size = (size + ROW_ALIGNMENT - 1) & -ROW_ALIGNMENT
    for offset in range(body_size, row.size - HEADER_BYTES):
        row.bytes[np.uint64(offset)] = 0


@jit_inline
def copy_row(source: Row, target: Row) -> None:
    source_words, target_words = source.words, target.words
    for index in range(np.uint64(source.size // 8)):
        target_words[index] = source_words[index]


@jit_inline
def copy_cause(source: Cause, target: Cause) -> None:
    target.weight, target.source_index = source.weight, source.source_index
    target.value, target.is_secret = source.value, source.is_secret
    target.start, target.end = source.start, source.end
