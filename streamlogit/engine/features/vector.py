"""One row's features: a sparse vector over the weight slots, with a range for each group."""

from typing import NamedTuple, SupportsFloat

import numpy as np
from numpy.typing import NDArray

from streamlogit.jit.decorators import jit_inline


class SparseVector(NamedTuple):
    slots: NDArray[np.uint32]
    values: NDArray[np.float32]
    origins: NDArray[np.int32]  # a source index; for text, the feature's offset in the row's bytes
    starts: NDArray[np.uint32]  # by group
    ends: NDArray[np.uint32]
    seen_bits: NDArray[np.uint8]  # one for each slot, all clear between rows


def create_sparse_vector(capacity: int, group_count: int, slot_count: int) -> SparseVector:
    return SparseVector(
        np.zeros(capacity, np.uint32),
        np.zeros(capacity, np.float32),
        np.zeros(capacity, np.int32),
        np.zeros(group_count, np.uint32),
        np.zeros(group_count, np.uint32),
        np.zeros(slot_count // 8, np.uint8),
    )


@jit_inline
def put_feature(
    vector: SparseVector, index: int, slot: np.uint64, value: SupportsFloat, origin: int
) -> int:
    """Write a feature at `index` of `vector`, and return the next index."""
    unsigned = np.uint64(index)  # This avoids Numba's check for a negative index.
    vector.slots[unsigned], vector.values[unsigned], vector.origins[unsigned] = slot, value, origin
    return index + 1
