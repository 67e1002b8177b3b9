"""The update rule for one weight. Updates are buffered contiguously, so that they vectorize.

If two features of one example share a slot, only the second updates it.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamlogit.jit.decorators import jit_inline, jit_internal
from streamlogit.jit.structs import Float32, Struct, StructArray, stored_as

STEP_SIZE = np.float32(0.5)
SHRINKAGE = np.float32(0.5)
MAX_SQUARED_GRADIENT_SUM = np.float32(100.0)
MAX_WEIGHT = 1e30
# The buffer is processed in multiples of this, since a remainder would not be vectorized.
LANE_COUNT = np.uint64(32)


class Weight(Struct):
    value: Float32 = stored_as("value")
    squared_gradient_sum: Float32 = stored_as("squares")


class UpdateBuffer(NamedTuple):
    weights: StructArray[Weight]  # of all outputs, flattened
    indexes: NDArray[np.uint32]
    values: NDArray[np.float32]
    squared_sums: NDArray[np.float32]
    negative_gradients: NDArray[np.float32]
    epsilons: NDArray[np.float32]


def create_update_buffer(weights: StructArray[Weight], capacity: int) -> UpdateBuffer:
    size = capacity + int(LANE_COUNT)
    columns = np.ones((4, size), np.float32)
    return UpdateBuffer(weights.reshape(-1), np.zeros(size, np.uint32), *columns)


@jit_inline
def add_update(
    updates: UpdateBuffer,
    count: np.uint64,
    weight_index: np.uint64,
    negative_gradient: np.float32,
    l2: np.float32,
    epsilon: float,
) -> np.uint64:
    """Append an update after the first `count` of `updates`, and return the new count."""
    weight = updates.weights[weight_index]
    value, squared_sum = weight.value, weight.squared_gradient_sum
    updates.indexes[count], updates.values[count] = weight_index, value
    updates.squared_sums[count], updates.epsilons[count] = squared_sum, epsilon
    updates.negative_gradients[count] = negative_gradient - l2 * value
    return count + np.uint64(1)


@jit_internal
def apply_updates(updates: UpdateBuffer, count: np.uint64, learning_rate: float) -> None:
    """Apply the first `count` of `updates`. A `learning_rate` of zero selects AdaGrad."""
    values, squared_sums = updates.values, updates.squared_sums
    gradients, epsilons = updates.negative_gradients, updates.epsilons
    if learning_rate:
        for index in range(count):
            value = values[index] + learning_rate * gradients[index]
            values[index] = min(max(value, -MAX_WEIGHT), MAX_WEIGHT)
    else:
        for index in range((count + LANE_COUNT - np.uint64(1)) // LANE_COUNT * LANE_COUNT):
            total = squared_sums[index] + gradients[index] * gradients[index]
            step = gradients[index] / np.sqrt(epsilons[index] + total)
            shrunk = values[index] * (np.float32(1) - SHRINKAGE * step * step)
            values[index] = shrunk + STEP_SIZE * step
            squared_sums[index], gradients[index] = min(total, MAX_SQUARED_GRADIENT_SUM), 0
    weights, indexes = updates.weights, updates.indexes
    for index in range(count):
        weight = weights[indexes[index]]
        weight.value, weight.squared_gradient_sum = values[index], squared_sums[index]
