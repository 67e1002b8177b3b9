"""Refills the event store from the stored bytes of its rows."""

from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from streamlogit.engine.features.row import get_row
from streamlogit.engine.features.row_converter import (
    VERSION_1_HEADER_BYTES,
    RowConverter,
    convert_row,
)
from streamlogit.engine.labels import event_store, label_status
from streamlogit.engine.labels.event_store import EventStore
from streamlogit.engine.labels.paged_buffer import MAX_RESIDENT_PAGES, PAGE_BYTES, PagedBuffer
from streamlogit.engine.pipeline.state import EngineState
from streamlogit.jit.decorators import kernel


def load_rows(
    state: EngineState,
    buffer: PagedBuffer,
    converter: RowConverter,
    chunks: Iterable[bytes | memoryview],
    positions: range,
) -> EventStore:
    """Append the rows in `chunks`, which lay at `positions`, to the empty store of `state`."""
    store, row_size = state.store, int(converter.layout.max_row_size)
    decision = float(state.threshold.current), int(state.counters.model_version)
    for page in _split_into_pages(chunks, positions):
        offset = 0
        while offset < len(page):
            store = event_store.ensure_capacity(store, buffer, row_size)
            flags_block = bool(state.config.flags_block)
            offset = _append_rows(
                store, converter, page, offset, state.row_bytes, decision, flags_block
            )
        if store.paging.resident_count > MAX_RESIDENT_PAGES:
            event_store.release_pages(store, buffer)
    return store


def _split_into_pages(
    chunks: Iterable[bytes | memoryview], positions: range
) -> Iterator[NDArray[np.uint8]]:
    """Yield the bytes of `chunks` page by page. No row spans two pages."""
    pending, position = bytearray(), positions.start
    for chunk in chunks:
        pending += chunk
        while position < positions.stop:
            size = min(PAGE_BYTES - position % PAGE_BYTES, positions.stop - position)
            if size > len(pending):
                break
            yield np.frombuffer(pending[:size], np.uint8)
            del pending[:size]
            position += size
    if pending or position != positions.stop:
        byte_count = position + len(pending) - positions.start
        raise ValueError(f"there are {byte_count} bytes of stored events, not {len(positions)}")


@kernel
def _append_rows(
    store: EventStore,
    converter: RowConverter,
    page: NDArray[np.uint8],
    offset: int,
    scratch: NDArray[np.uint8],
    decision: tuple[float, int],
    flags_block: bool,
) -> int:
    """Append the rows of `page` from `offset` on while there is capacity. Return the next offset.

    A version 1 row gets the threshold and model version in `decision`, and a cohort.
    """
    row = get_row(scratch, 0)
    while offset < len(page) and event_store.has_capacity(store, converter.layout.max_row_size):
        size = get_row(page, offset).size
        if not size:
            return len(page)
        convert_row(converter, page, offset, row)
        if converter.header_bytes == VERSION_1_HEADER_BYTES:
            row.threshold, row.model_version = decision
            status = event_store.get_status(store, store.queue.end)
            status.score_level = label_status.encode_score(row.score)
            if not row.id:
                status.cohort = label_status.UNOBSERVABLE
            elif row.flagged and flags_block:
                status.cohort = label_status.FLAGGED
        event_store.append_row(store, row)
        offset += size
    return offset
