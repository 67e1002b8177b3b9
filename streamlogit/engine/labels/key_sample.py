"""Approximate membership in an unbounded set of hashes, in fixed memory.

Each slot keeps the largest tag that has mapped to it. An equal tag is in the set, and a larger one
is not. For a smaller one the sample has no answer, and repeats its last: queries come in runs that
are all in the set or all outside it, and either kind is equally likely to get an answer.
"""

import numpy as np
from numpy.typing import NDArray

from streamlogit.engine.labels.id_index import get_tag
from streamlogit.jit.decorators import jit_inline
from streamlogit.jit.memory import prefetch

SLOT_COUNT = 1 << 17
LAST_ANSWER_INDEX = SLOT_COUNT

type KeySample = NDArray[np.uint32]


def create_key_sample() -> KeySample:
    return np.zeros(SLOT_COUNT + 1, np.uint32)


@jit_inline
def prefetch_key(sample: KeySample, key: np.uint64) -> None:
    prefetch(sample, key % np.uint64(SLOT_COUNT))


@jit_inline
def add_key(sample: KeySample, key: np.uint64) -> None:
    slot = key % np.uint64(SLOT_COUNT)
    sample[slot] = max(sample[slot], get_tag(key))


@jit_inline
def query_key(sample: KeySample, key: np.uint64) -> bool:
    """Return whether `key` has probably been added to `sample`, and remember the answer."""
    stored_tag, tag = sample[key % np.uint64(SLOT_COUNT)], get_tag(key)
    if tag >= stored_tag:
        sample[LAST_ANSWER_INDEX] = tag == stored_tag
    return bool(sample[LAST_ANSWER_INDEX])
