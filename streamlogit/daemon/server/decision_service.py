"""Decides events and accepts labels synchronously, through the log.

Requests wait in one queue. `submit_requests` appends the queue's head to the log as a block, waits
until this worker has applied it, and replies with its decisions. Requests that arrive meanwhile
share the next block. Only one block is in flight, and it has a sequence number, so sending it again
after a reconnect is safe: replicas accept each number once.

A request that reaches `server.timeout` is scored by the local model, which changes nothing, and is
answered with `recorded` false. It stays in the queue, and is logged with the answered action.
"""

import asyncio
import math
import time
from collections import deque
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from streamlogit.config import Config
from streamlogit.daemon import logs
from streamlogit.daemon.kafka.log import Log
from streamlogit.daemon.metrics import Metrics
from streamlogit.daemon.replication.entries import Block, EventRecords, Watermarks, encode_entry
from streamlogit.daemon.replication.replica import BlockResult
from streamlogit.daemon.server.errors import OverloadedError, RequestTooLargeError, UnavailableError
from streamlogit.daemon.server.requests import (
    Request,
    iterate_rows,
    parse_event_requests,
    parse_label_requests,
)
from streamlogit.daemon.synchronization import ConditionVariable, get_loop_time
from streamlogit.daemon.worker import WorkerState
from streamlogit.engine.batch import ACTIONS, NO_ACTION
from streamlogit.engine.results import DecisionBatch
from streamlogit.serde.decisions import Decision, build_decision_objects
from streamlogit.serde.objects import Row

MAX_REQUEST_RECORDS = 1000
MAX_CONCURRENT_REQUESTS = 4096
# Of requests that are not yet logged. Past this, events are answered and never logged.
MAX_QUEUED_BYTES = 64 << 20
RECORD_OVERHEAD_BYTES = 400  # added to a request's size for the Python objects of each record
MAX_BLOCK_BYTES = 1 << 20
LABEL_TIMEOUT_SECONDS = 5.0


class DecisionService:
    def __init__(self, config: Config, metrics: Metrics, condition: ConditionVariable) -> None:
        self._timeout_seconds = config.server.timeout_seconds
        self._metrics = metrics
        self._condition = condition
        self._worker: WorkerState | None = None
        self._queue: deque[Request] = deque()
        self._queue_condition = ConditionVariable()
        self._queued_bytes = 0
        self._in_flight: list[Request] = []
        self._sequence_number = 1  # of the block in flight
        self._unanswered: deque[Request] = deque()  # event requests, by deadline
        self._timer: asyncio.TimerHandle | None = None
        self._concurrent_count = 0
        metrics.queued_request_bytes.set_function(lambda: self._queued_bytes)

    def attach_worker(self, worker: WorkerState) -> None:
        """Start answering from `worker`, which has caught up with the log."""
        self._worker = worker

    def get_worker(self) -> WorkerState:
        if not self._worker:
            raise UnavailableError("the worker is starting and has not loaded its model yet")
        return self._worker

    async def decide_events(self, events: Sequence[Row], byte_count: int) -> list[Decision]:
        """Return one decision for each of `events`, whose encoded size is `byte_count`.

        Raises a `RequestError`, in which case none of the events is logged.
        """
        request = self._create_request(events, False, byte_count)
        if not events:
            return []
        if self._enqueue_request(request):
            self._unanswered.append(request)
            self._start_timer()
        else:
            self._answer_locally([request])
        return await self._wait_for_reply(request)

    async def post_labels(self, labels: Sequence[Row], byte_count: int) -> None:
        """Return once `labels`, whose encoded size is `byte_count`, are logged and applied."""
        request = self._create_request(labels, True, byte_count)
        if not labels:
            return
        if not self._enqueue_request(request):
            raise OverloadedError(f"{MAX_QUEUED_BYTES >> 20} MiB of requests are waiting for Kafka")
        timeout_seconds = max(LABEL_TIMEOUT_SECONDS, self._timeout_seconds)
        try:
            async with asyncio.timeout(timeout_seconds):
                await self._wait_for_reply(request)
        except TimeoutError:
            raise UnavailableError(
                f"Kafka did not confirm the labels in {timeout_seconds:g} s; send them again"
            ) from None

    async def submit_requests(self, log: Log) -> None:
        """Append queued requests to `log` and answer them, until cancelled."""
        while True:
            await self._queue_condition.wait_until(lambda: self._in_flight or self._queue)
            if not self._in_flight:
                self._in_flight = self._take_requests()
            await self._submit_block(log)

    async def drain_queue(self, timeout_seconds: float) -> None:
        """Wait up to `timeout_seconds` for every queued request to be logged."""
        await self._queue_condition.wait_until(lambda: not self._queued_bytes, timeout_seconds)

    def report_unlogged_events(self) -> None:
        """Count and log the answered events that are still queued, before the worker exits."""
        self._count_unlogged_events([*self._in_flight, *self._queue])

    def _create_request(self, records: Sequence[Row], has_labels: bool, byte_count: int) -> Request:
        self.get_worker()
        if len(records) > MAX_REQUEST_RECORDS:
            raise RequestTooLargeError(
                f"the request has {len(records):,} records; the limit is {MAX_REQUEST_RECORDS:,}"
            )
        if self._concurrent_count >= MAX_CONCURRENT_REQUESTS:
            raise OverloadedError(f"{MAX_CONCURRENT_REQUESTS:,} requests are already in progress")
        return self._build_request(records, has_labels, byte_count)

    def _build_request(self, records: Sequence[Row], has_labels: bool, byte_count: int) -> Request:
        byte_count += RECORD_OVERHEAD_BYTES * len(records)
        loop = asyncio.get_running_loop()
        deadline = loop.time() + self._timeout_seconds
        return Request(records, has_labels, byte_count, time.time(), deadline, loop.create_future())

    def _enqueue_request(self, request: Request) -> bool:
        """Add `request` to the queue. Returns False if the queue is full."""
        if self._queued_bytes and self._queued_bytes + request.byte_count > MAX_QUEUED_BYTES:
            return False
        request.is_queued = True
        self._queue.append(request)
        self._queued_bytes += request.byte_count
        self._queue_condition.notify_all()
        return True

    async def _wait_for_reply(self, request: Request) -> list[Decision]:
        self._concurrent_count += 1
        try:
            return await request.reply
        finally:
            self._concurrent_count -= 1

    def _take_requests(self) -> list[Request]:
        """Remove and return the requests for the next block: at least one."""
        requests = [self._queue.popleft()]
        remaining_bytes = MAX_BLOCK_BYTES - requests[0].byte_count
        while self._queue and (remaining_bytes := remaining_bytes - self._queue[0].byte_count) >= 0:
            requests.append(self._queue.popleft())
        return requests

    async def _submit_block(self, log: Log) -> None:
        """Log the requests in flight, unless an earlier session did, and answer them."""
        worker = self.get_worker()
        await self._condition.wait_until(lambda: worker.diverged_position is None)
        if not self._is_block_applied():
            config_position = worker.replica.config_position
            if record := self._encode_block(log.topic.max_record_bytes):
                await log.append_record(record)
                await self._condition.wait_until(
                    lambda: (
                        self._is_block_applied()
                        or worker.replica.config_position != config_position
                    )
                )
                if not self._is_block_applied():
                    return
        requests, self._in_flight = self._in_flight, []
        self._queued_bytes -= sum(request.byte_count for request in requests)
        # There is no result if a snapshot that includes the block has replaced the replica.
        result = worker.last_request_result
        if result and result.block.sequence_number == self._sequence_number:
            self._answer_from_log(requests, result)
        for request in requests:
            if request.has_labels:
                request.resolve([])
        self._sequence_number += self._is_block_applied()
        self._queue_condition.notify_all()

    def _is_block_applied(self) -> bool:
        worker = self.get_worker()
        return worker.replica.request_sequences.get(worker.author_id, 0) >= self._sequence_number

    def _encode_block(self, max_record_bytes: int) -> bytes | None:
        """Encode the valid requests in flight as a log record, or return None if there are none.

        Requests that make the record exceed `max_record_bytes` go back to the queue.
        """
        worker = self.get_worker()
        settings = worker.replica.engine.settings
        while True:
            requests = self._in_flight
            label_requests = [request for request in requests if request.has_labels]
            event_requests = [request for request in requests if not request.has_labels]
            _, labels = parse_label_requests(label_requests, settings)
            _, event_records = parse_event_requests(event_requests, settings)
            if not (labels or event_records):
                return None
            block = Block(
                worker.author_id,
                worker.replica.config_position,
                Watermarks(math.inf, {}),
                math.inf,
                labels=labels,
                event_records=event_records,
                sequence_number=self._sequence_number,
            )
            if len(record := encode_entry(block)) <= max_record_bytes:
                return record
            if len(requests) == 1:
                self._count_unlogged_events(requests)
                message = f"the request decodes to {len(record):,} bytes; the log topic allows"
                requests[0].reject(RequestTooLargeError(f"{message} {max_record_bytes:,}"))
                return None
            self._in_flight = requests[: len(requests) // 2]
            self._queue.extendleft(reversed(requests[len(requests) // 2 :]))

    def _answer_from_log(self, requests: list[Request], result: BlockResult) -> None:
        block, batch = result
        if not (block.event_records and batch):
            return
        decisions = self._build_decisions(block.event_records, batch)
        requests = [
            request for request in requests if not (request.has_labels or request.is_rejected)
        ]
        for request, rows in iterate_rows(requests):
            request.resolve(decisions[rows])
            if (answered := request.answered_actions) is not None:
                # The block may have been sent before the timeout, without the answered actions.
                is_unknown = block.event_records.events.actions[rows] == NO_ACTION
                is_different = is_unknown & (answered != batch.actions[rows])
                self._report_actions(decisions[rows], np.where(is_different, answered, NO_ACTION))
        while self._unanswered and self._unanswered[0].reply.done():
            self._unanswered.popleft()

    def _report_actions(self, decisions: list[Decision], actions: NDArray[np.int8]) -> None:
        """Queue a label record for each of `decisions` that has an id and one of `actions`."""
        records = [
            {"id": decision.id, "action": ACTIONS[action]}
            for decision, action in zip(decisions, actions.tolist(), strict=True)
            if action != NO_ACTION and decision.id is not None
        ]
        if records:
            request = self._build_request(records, True, 0)
            request.reply.cancel()
            self._enqueue_request(request)

    def _start_timer(self) -> None:
        if self._unanswered and not self._timer:
            deadline = self._unanswered[0].deadline
            self._timer = asyncio.get_running_loop().call_at(deadline, self._expire_requests)

    def _expire_requests(self) -> None:
        self._timer, now, expired = None, get_loop_time(), []
        while self._unanswered and self._unanswered[0].deadline <= now:
            if not (request := self._unanswered.popleft()).reply.done():
                expired.append(request)
        self._start_timer()
        self._answer_locally(expired)

    def _answer_locally(self, requests: list[Request]) -> None:
        """Answer `requests` from the local model, without changing it."""
        engine = self.get_worker().replica.engine
        requests, event_records = parse_event_requests(requests, engine.settings)
        if not event_records:
            return
        batch = engine.score(event_records.events)
        decisions, actions = self._build_decisions(event_records, batch), batch.actions
        for decision in decisions:
            decision.recorded = False
        self._metrics.unrecorded_decisions.inc(len(decisions))
        for request, rows in iterate_rows(requests):
            request.answered_actions = actions[rows]
            request.resolve(decisions[rows])
        self._count_unlogged_events([request for request in requests if not request.is_queued])

    def _build_decisions(self, event_records: EventRecords, batch: DecisionBatch) -> list[Decision]:
        classes = self.get_worker().replica.engine.settings.model.classes
        ids, numeric_ids = event_records.events.ids, event_records.numeric_ids
        return build_decision_objects(ids, numeric_ids, batch, classes)

    def _count_unlogged_events(self, requests: list[Request]) -> None:
        answered = (request for request in requests if request.answered_actions is not None)
        if event_count := sum(len(request.records) for request in answered):
            self._metrics.unlogged_events.inc(event_count)
            logs.error("events were answered and could not be logged", events=event_count)
