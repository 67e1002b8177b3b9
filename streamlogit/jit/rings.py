"""Ring buffers, indexed by a sequence number modulo a power-of-two capacity."""

from typing import Any, cast

import numpy as np

from streamlogit.jit.structs import CopyFunction, copy_arrays, fill_array


def compute_capacity(count: int) -> int:
    """Return a power of two that is greater than `count`."""
    return max(1024, 1 << count.bit_length())


def flatten_ring[Array](
    ring: Array, oldest: int, end: int, copy: CopyFunction = copy_arrays
) -> Array:
    """Return a `copy` of the entries of `ring` with sequence numbers from `oldest` to `end`."""
    array: Any = ring
    start = oldest % len(array)
    first_part = array[start : start + end - oldest]
    return cast(Array, copy(first_part, array[: end - oldest - len(first_part)]))


def build_ring[Array](entries: Array, oldest: int, capacity: int) -> Array:
    """Return a ring of `capacity` that holds `entries`, with sequence numbers from `oldest`."""
    array: Any = entries
    ring = np.zeros(capacity, array.dtype)
    start = oldest % capacity
    first_count = min(len(array), capacity - start)
    fill_array(ring[start : start + first_count], array[:first_count])
    fill_array(ring[: len(array) - first_count], array[first_count:])
    return cast(Array, ring)
