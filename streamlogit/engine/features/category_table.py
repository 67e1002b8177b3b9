"""Running statistics of each category value, in a fixed table where frequent values win."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamlogit.engine.features.profile import MAX_MAGNITUDE
from streamlogit.jit.decorators import jit_inline
from streamlogit.jit.structs import Float32, Int32, Struct, StructArray, UInt64, stored_as

SLOT_COUNT = 1 << 16
MAX_FREQUENCY = 16
MAX_CODE = 60
AMOUNT_WINDOW_SIZE = 4096
MAX_AMOUNT_RATIO = 10.0  # A larger amount counts as this many times the mean.
PRIOR_EVENT_COUNT = 20.0
CODE_COUNTER_COUNT = 1024

# A category's values. The last two are only for the trees.
AMOUNT_RATIO, POSITIVE_RATE, CODE = range(3)
CATEGORY_VALUE_NAMES = ("ratio", "positive_rate", "code")


class CategoryStatistics(Struct):
    key: UInt64 = stored_as("key")
    frequency: Int32 = stored_as("frequency")
    code: Float32 = stored_as("code")  # the order of its first occurrence in its field
    event_count: Int32 = stored_as("events")
    amount_count: Int32 = stored_as("amounts")
    mean_amount: Float32 = stored_as("mean_amount")


class CategoryTable(NamedTuple):
    entries: StructArray[CategoryStatistics]
    positive_counts: NDArray[np.float32]  # by slot; part of the learned state
    code_counts: NDArray[np.int64]  # by the hash of a field's name


def create_category_table() -> CategoryTable:
    entries, code_counts = (
        CategoryStatistics.create_array(SLOT_COUNT),
        np.zeros(CODE_COUNTER_COUNT, np.int64),
    )
    return CategoryTable(entries, np.zeros(SLOT_COUNT, np.float32), code_counts)


@jit_inline
def get_slot(key: np.uint64) -> np.uint64:
    return key >> np.uint64(48)


@jit_inline
def read_category(
    table: CategoryTable, key: np.uint64, amount: float, values: NDArray[np.float32]
) -> None:
    """Write the `values` of an event with `amount`, for the category with the salted `key`."""
    entry = table.entries[get_slot(key)]
    values[AMOUNT_RATIO] = values[POSITIVE_RATE] = values[CODE] = math.nan
    if entry.key != key:
        return
    if entry.amount_count and 0 <= amount < MAX_MAGNITUDE:
        values[AMOUNT_RATIO] = min(amount / entry.mean_amount, 1e6)
    positive_count = table.positive_counts[get_slot(key)]
    values[POSITIVE_RATE] = positive_count / (entry.event_count + PRIOR_EVENT_COUNT)
    values[CODE] = entry.code


@jit_inline
def add_category_event(
    table: CategoryTable, salt: np.uint64, key: np.uint64, amount: float
) -> None:
    """Count an event of the category with the salted `key`, in the field with `salt`."""
    entry = table.entries[get_slot(key)]
    if entry.key != key:
        entry.frequency -= 1
        if entry.frequency >= 0:
            return
        counter = salt % np.uint64(CODE_COUNTER_COUNT)
        table.code_counts[counter] += 1
        entry.key, entry.code = key, min(table.code_counts[counter], MAX_CODE)
        entry.frequency = entry.event_count = entry.amount_count = 0
        table.positive_counts[get_slot(key)] = 0
    entry.frequency = min(entry.frequency + 1, MAX_FREQUENCY)
    entry.event_count += 1
    if entry.event_count == 1 << 22:  # This keeps the positive count exact in a float32.
        entry.event_count //= 2
        table.positive_counts[get_slot(key)] /= 2
    if 1 / MAX_MAGNITUDE < amount < MAX_MAGNITUDE:
        clipped = (
            min(amount, MAX_AMOUNT_RATIO * entry.mean_amount) if entry.amount_count else amount
        )
        entry.amount_count = min(entry.amount_count + 1, AMOUNT_WINDOW_SIZE)
        entry.mean_amount += (clipped - entry.mean_amount) / entry.amount_count


@jit_inline
def add_category_positives(table: CategoryTable, key: np.uint64, change: int) -> None:
    slot = get_slot(key)
    if table.entries[slot].key == key:
        table.positive_counts[slot] = max(table.positive_counts[slot] + change, 0)
