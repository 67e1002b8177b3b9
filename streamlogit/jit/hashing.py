"""The hash function for ids, entity keys and features. Stored models depend on its exact output."""

import numpy as np
from numpy.typing import NDArray

from streamlogit.jit.decorators import jit_inline, kernel

FNV_OFFSET = np.uint64(0xCBF29CE484222325)
FNV_PRIME = np.uint64(0x100000001B3)
GOLDEN = np.uint64(0x9E3779B97F4A7C15)
SCRAMBLE = np.uint64(0xD6E8FEB86659FD93)
HALF_BITS = np.uint64(32)


@jit_inline
def mix_hash(seed: np.uint64, value: int | np.integer) -> np.uint64:
    """Return a hash of `seed` and `value` in which every bit depends on all input bits."""
    mixed = (seed ^ np.uint64(value)) * GOLDEN
    mixed = (mixed ^ (mixed >> HALF_BITS)) * SCRAMBLE
    return mixed ^ (mixed >> HALF_BITS)


@jit_inline
def update_hash(state: np.uint64, byte: np.uint8) -> np.uint64:
    return (state ^ np.uint64(byte)) * FNV_PRIME


@jit_inline
def finalize_hash(state: np.uint64, length: int) -> np.uint64:
    return max(mix_hash(state, length), np.uint64(1))


@jit_inline
def hash_bytes(data: NDArray[np.uint8], start: int, end: int) -> np.uint64:
    """Hash `data[start:end]`. The result is zero if and only if the range is empty (missing)."""
    if end <= start:
        return np.uint64(0)
    state = FNV_OFFSET
    for offset in range(start, end):
        state = update_hash(state, data[np.uint64(offset)])
    return finalize_hash(state, end - start)


@kernel
def hash_spans(
    data: NDArray[np.uint8],
    starts: NDArray[np.int32],
    ends: NDArray[np.int32],
    hashes: NDArray[np.uint64],
) -> None:
    for row in range(starts.shape[0]):
        for column in range(starts.shape[1]):
            hashes[row, column] = hash_bytes(data, starts[row, column], ends[row, column])
