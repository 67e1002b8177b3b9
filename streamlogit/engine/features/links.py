"""How a pair of fields co-occur: whether the pair is new, and each side's distinct partners.

A link uses three entries of the entity table: one for the pair, and one for each side. A side's
decayed count is the sum, over its partners, of the decay since the pair was last seen. Seeing a
pair again only restores its own term to 1, so no set of partners is stored.
"""

import math

import numpy as np
from numpy.typing import NDArray

from streamlogit.engine.features.entity_table import EntityTable, prepare_profile
from streamlogit.engine.features.profile import WINDOW_SECONDS, compute_decay
from streamlogit.jit.decorators import jit_internal
from streamlogit.jit.hashing import mix_hash
from streamlogit.jit.structs import Int64, Struct, UInt64

ENTRIES_PER_LINK = 3
# A link's values: the pair's earlier events, then each side's distinct partners in each window.
PAIR_COUNT = 0
WINDOW_NAMES = ("hour", "day", "week")
LINK_VALUE_COUNT = 1 + 2 * len(WINDOW_NAMES)


class Link(Struct):
    salt: UInt64
    first_column: Int64  # of a row's keys
    second_column: Int64


@jit_internal
def observe_link(
    table: EntityTable,
    salt: np.uint64,
    keys: tuple[np.uint64, np.uint64],
    time: float,
    update_state: bool,
    values: NDArray[np.float32],
) -> None:
    """Write the `values` of the pair of `keys` at `time`. With `update_state`, also count it."""
    for index in range(LINK_VALUE_COUNT):
        values[index] = math.nan
    if not (keys[0] and keys[1]):
        return
    pair_key = mix_hash(mix_hash(salt, keys[0]), keys[1])
    pair = table.events[prepare_profile(table, pair_key, update_state)[1]]
    pair_age = max(time - pair.last_time, 0.0) if pair.count else math.inf
    values[PAIR_COUNT] = pair.count
    pair.last_time = max(time, pair.last_time) if pair.count else time
    pair.count += 1
    for side in range(2):
        key = mix_hash(salt + np.uint64(1 + side), keys[side])
        entry = table.events[prepare_profile(table, key, update_state)[1]]
        age = max(time - entry.last_time, 0.0) if entry.count else math.inf
        for window, seconds in enumerate(WINDOW_SECONDS):
            count = entry.window_counts[window] * compute_decay(age / seconds)
            count = max(count - compute_decay(pair_age / seconds), 0.0) + 1.0
            entry.window_counts[window] = count
            values[1 + side * len(WINDOW_SECONDS) + window] = np.floor(count + 0.5)
        entry.last_time = max(time, entry.last_time) if entry.count else time
        entry.count += 1
