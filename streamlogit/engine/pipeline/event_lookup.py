"""Looks up stored events from Python."""

import numpy as np
from numpy.typing import NDArray

from streamlogit.engine.labels.event_store import find_event
from streamlogit.engine.labels.id_index import NOT_FOUND
from streamlogit.engine.pipeline.state import EngineState
from streamlogit.jit.decorators import kernel
from streamlogit.jit.hashing import hash_bytes


@kernel
def contains_event(state: EngineState, id_bytes: NDArray[np.uint8]) -> bool:
    """Return whether an event whose id, as UTF-8, is `id_bytes` is stored."""
    return find_event(state.store, hash_bytes(id_bytes, 0, len(id_bytes))) != NOT_FOUND
