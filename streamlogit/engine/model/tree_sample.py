"""A bounded, weighted sample of events for the trees, by priority sampling.

An event's priority grows with its sequence number, so that recent events count more. An event that
is not positive also gains priority with its score and its exposure q. It is kept if its priority
over a uniform draw exceeds its class's threshold, which rises whenever the sample fills.
"""

from typing import Annotated, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamlogit.jit.arithmetic import draw_uniform
from streamlogit.jit.decorators import jit_inline
from streamlogit.jit.structs import (
    Bool,
    Float32,
    Float64,
    Float64Array,
    Int64,
    Struct,
    StructArray,
    copy_arrays,
    stored_as,
)

MAX_ROW_COUNT = 32_000
MAX_VALUE_COUNT = 3_000_000
RETAINED_FRACTION = 0.85  # of the capacity, after thinning
MAX_POSITIVE_FRACTION = 0.3
SCORE_PRIORITY = 100.0


class SampleHeader(Struct):
    row_count: Int64 = stored_as("rows")
    thresholds: Annotated[Float64Array, 2] = stored_as("thresholds")  # by `is_positive`


class SampleEntry(Struct):
    sequence_number: Int64 = stored_as("sequence")
    priority: Float64 = stored_as("priority")
    key: Float64 = stored_as("key")  # the priority over the draw
    exposure: Float32 = stored_as("exposure")  # 1 if it is labelled
    is_positive: Bool = stored_as("positive")


class TreeSample(NamedTuple):
    header: SampleHeader
    entries: StructArray[SampleEntry]
    values: NDArray[np.float32]  # (capacity, values)


def create_sample(value_count: int) -> TreeSample:
    """Return an empty sample of rows of `value_count` values. With 0, its capacity is 0."""
    capacity = min(MAX_ROW_COUNT, MAX_VALUE_COUNT // value_count) if value_count else 0
    values = np.zeros((capacity, value_count), np.float32)
    return TreeSample(SampleHeader.create(), SampleEntry.create_array(capacity), values)


def copy_sample(source: TreeSample) -> TreeSample:
    header = SampleHeader.create()
    header.row_count, header.thresholds = source.header.row_count, source.header.thresholds
    return TreeSample(header, copy_arrays(source.entries), source.values.copy())


def keep_rows(sample: TreeSample, is_kept: NDArray[np.bool_]) -> None:
    rows = np.flatnonzero(is_kept)
    sample.header.row_count = len(rows)
    sample.entries[: len(rows)], sample.values[: len(rows)] = (
        sample.entries[rows],
        sample.values[rows],
    )


def thin_sample(sample: TreeSample) -> None:
    """Raise the thresholds of the full `sample` until it has `RETAINED_FRACTION` of its rows."""
    entries, thresholds = sample.entries[: sample.header.row_count], sample.header.thresholds
    keys, is_positive = entries["key"], entries["is_positive"]
    total = int(RETAINED_FRACTION * len(entries))
    other_count = int(np.count_nonzero(~is_positive))
    positive_count = max(int(MAX_POSITIVE_FRACTION * total), total - other_count)
    positive_count = min(positive_count, len(entries) - other_count)
    for label, count in enumerate((total - positive_count, positive_count)):
        class_keys = keys[is_positive == label]
        if (excess_count := len(class_keys) - count) > 0:
            thresholds[label] = np.partition(class_keys, excess_count - 1)[excess_count - 1]
    keep_rows(sample, keys > thresholds[is_positive.astype(np.intp)])


def compute_sample_weights(sample: TreeSample) -> NDArray[np.float64]:
    """Return each row's recency weight over its probability of inclusion."""
    entries = sample.entries[: sample.header.row_count]
    thresholds = sample.header.thresholds[entries["is_positive"].astype(np.intp)]
    weights = (entries["sequence_number"] + 1) * np.maximum(thresholds / entries["priority"], 1.0)
    return np.asarray(weights)


@jit_inline
def is_sample_full(sample: TreeSample) -> bool:
    return 0 < sample.header.row_count == len(sample.entries)


@jit_inline
def offer_event(
    sample: TreeSample, sequence_number: int, is_positive: bool, exposure: float, score: float
) -> bool:
    """Prepare the next entry for an event, and return whether `add_values` should complete it."""
    entry = sample.entries[sample.header.row_count]
    importance = 1.0 if is_positive else exposure * (1.0 + SCORE_PRIORITY * score)
    entry.sequence_number, entry.is_positive, entry.exposure = (
        sequence_number,
        is_positive,
        exposure,
    )
    entry.priority = importance * (sequence_number + 1)
    entry.key = entry.priority / (1.0 - draw_uniform(sequence_number))
    return bool(entry.key > sample.header.thresholds[1 if is_positive else 0])


@jit_inline
def add_values(sample: TreeSample, values: NDArray[np.float32]) -> None:
    target = sample.values[sample.header.row_count]
    for index in range(len(target)):
        target[index] = values[index]
    sample.header.row_count += 1
