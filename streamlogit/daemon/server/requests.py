"""Synchronous requests, and their conversion to the columns of a block."""

import asyncio
import bisect
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from streamlogit.config import Settings
from streamlogit.daemon.replication.entries import EventRecords
from streamlogit.daemon.server.errors import InvalidRequestError, RequestError
from streamlogit.engine.batch import NO_ACTION, LabelBatch
from streamlogit.serde.decisions import Decision
from streamlogit.serde.framing import build_framed_array
from streamlogit.serde.objects import Row, parse_event_dicts, parse_label_dicts
from streamlogit.serde.records import DecodedEvents, DecodedLabels

# Decisions are spread over the flags topic by this many hash buckets of their id.
PARTITION_BUCKET_COUNT = 1 << 15


@dataclass(slots=True, eq=False)
class Request:
    """The events or the labels of one call. They are accepted or rejected together."""

    records: Sequence[Row]
    has_labels: bool
    byte_count: int
    arrival_time: float  # wall time
    deadline: float  # event loop time
    reply: asyncio.Future[list[Decision]]
    is_queued: bool = False
    is_rejected: bool = False
    # The actions of an unrecorded reply, which are logged with the events.
    answered_actions: NDArray[np.int8] | None = None

    def reject(self, error: RequestError) -> None:
        self.is_rejected = True
        if not self.reply.done():
            self.reply.set_exception(error)

    def resolve(self, decisions: list[Decision]) -> None:
        if not self.reply.done():
            self.reply.set_result(decisions)


def iterate_rows(requests: Sequence[Request]) -> Iterator[tuple[Request, slice]]:
    """Yield each of `requests` with its rows in the concatenation of their records."""
    start = 0
    for request in requests:
        yield request, slice(start, start := start + len(request.records))


def parse_event_requests(
    requests: Sequence[Request], settings: Settings
) -> tuple[list[Request], EventRecords | None]:
    """Reject the invalid ones of `requests`, and return the others with their events."""
    parse_events = functools.partial(parse_event_dicts, requires_known_key=True)
    requests, decoded = _parse_requests(requests, parse_events, settings)
    if not decoded:
        return requests, None
    events = decoded.events
    for request, rows in iterate_rows(requests):
        events.arrival_times[rows] = request.arrival_time
        if request.answered_actions is not None:
            actions = events.actions[rows]
            np.copyto(actions, request.answered_actions, where=actions == NO_ACTION)
    ids = events.ids
    id_data, spans = ids.data.data, zip(ids.starts.flat, ids.ends.flat, strict=True)
    keys = build_framed_array([bytes(id_data[start:end]) or None for start, end in spans])
    partitions = (ids.compute_hashes()[:, 0] % PARTITION_BUCKET_COUNT).astype(np.int32)
    return requests, EventRecords(
        events, decoded.numeric_ids, keys, partitions, events.arrival_times
    )


def parse_label_requests(
    requests: Sequence[Request], settings: Settings
) -> tuple[list[Request], LabelBatch | None]:
    """Reject the invalid ones of `requests`, and return the others with their labels."""
    if not settings.labels:
        for request in requests:
            message = "late labels need a [labels] section in the detector's config"
            request.reject(InvalidRequestError(message, "bad_label"))
        return [], None
    requests, decoded = _parse_requests(requests, parse_label_dicts, settings)
    return requests, decoded.labels if decoded else None


def warm_up_parsers(settings: Settings) -> None:
    """Build the parsers for `settings` and load their kernels, before the first request."""
    parse_event_dicts([{}], settings).events.ids.compute_hashes()
    parse_label_dicts([{}], settings)


def _parse_requests[Decoded: (DecodedEvents, DecodedLabels)](
    requests: Sequence[Request],
    parse_records: Callable[[Sequence[Row], Settings], Decoded],
    settings: Settings,
) -> tuple[list[Request], Decoded | None]:
    """Parse all `requests` in one call, and again without those that have an invalid record."""
    while requests := [request for request in requests if not request.is_rejected]:
        records = [record for request in requests for record in request.records]
        decoded = parse_records(records, settings)
        if len(decoded.indexes) == len(records):
            return requests, decoded
        starts = [0, *itertools.accumulate(len(request.records) for request in requests)]
        rejects = {reject.index: (reject.detail, reject.cause) for reject in decoded.rejects}
        for row in np.delete(np.arange(len(records)), decoded.indexes).tolist():
            request_index = bisect.bisect_right(starts, row) - 1
            detail, cause = rejects.get(row, ("the record does not match the filter", "filtered"))
            error = InvalidRequestError(detail, cause, row - starts[request_index])
            requests[request_index].reject(error)
    return [], None
