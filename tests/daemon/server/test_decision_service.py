"""Synchronous requests over the simulated cluster."""

import asyncio
import functools
import json
from collections import Counter

import msgspec
import pytest

from benchmarks.harness.reference import Reference
from streamlogit.daemon.replication.entries import Block, decode_entry
from streamlogit.daemon.replication.fetched import KafkaRecord
from streamlogit.daemon.server import decision_service
from streamlogit.daemon.server.errors import (
    InvalidRequestError,
    OverloadedError,
    RequestTooLargeError,
    UnavailableError,
)
from streamlogit.engine.batch import ALLOW, BLOCK
from tests.support.simulation import SimulatedEventLoop, create_serving_cluster, get_counter
from tests.support.traffic import START, create_payments


@pytest.fixture
def simulate(tmp_path):
    """Return a function that runs `scenario(cluster, worker)` in simulated time."""

    async def run_scenario(scenario, **options):
        async with create_serving_cluster(tmp_path, **options) as cluster:
            await scenario(cluster, cluster.workers[0])

    return lambda scenario, **options: asyncio.run(
        run_scenario(scenario, **options), loop_factory=SimulatedEventLoop
    )


def read_blocks(cluster):
    entries = (decode_entry(record.value) for record in cluster.log)
    return [entry for entry in entries if isinstance(entry, Block) and entry.sequence_number]


async def wait_for_decisions(cluster, count):
    await cluster.run_until(lambda: len(cluster.decisions) >= count, has_faults=False)


@pytest.mark.parametrize("seed", range(6))
def test_recorded_replies_equal_the_published_decisions_under_faults(simulate, seed):
    async def run_scenario(cluster, _):
        replies, owners = {}, {}

        async def send_events(events):
            for event in events:
                worker = owners[event["id"]] = cluster.rng.choice(cluster.workers)
                (replies[event["id"]],) = await worker.service.decide_events([event], 100)

        events = create_payments(600)
        clients = asyncio.gather(*(send_events(events[index::4]) for index in range(4)))
        for count in 200, 400:
            await cluster.run_until(lambda n=count: len(replies) >= n, has_faults=True)
            cluster.crash_worker()
        await cluster.run_until(clients.done, has_faults=True)
        cluster.has_faults = False
        await asyncio.sleep(5)

        assert set(Counter(value["id"] for _, value in cluster.decisions).values()) == {1}
        published = {value["id"]: value["score"] for _, value in cluster.decisions}
        recorded = {id: reply.score for id, reply in replies.items() if reply.recorded}
        assert len(replies) == len(events) > len(recorded) > len(events) / 2
        assert recorded.items() <= published.items()
        assert {id for id in owners if owners[id] in cluster.workers} <= published.keys()
        reference = Reference(cluster.config.settings)
        for record in cluster.log:
            reference.apply_record(record.value)
        assert reference.rejected_count
        assert dict(zip(reference.ids, reference.scores, strict=True)) == published
        for worker in cluster.workers:
            assert worker.state.replica.engine.get_digest() == reference.engine.get_digest()
            assert worker.state.diverged_position is None

    simulate(run_scenario, seed=seed)


def test_concurrent_requests_share_a_block_and_fail_independently(simulate):
    async def run_scenario(cluster, worker):
        events = create_payments(4)
        requests = [events[:1], [events[1], {"id": 9, "amount": "lots"}], events[2:]]
        first, error, last = await asyncio.gather(
            *(worker.service.decide_events(request, 100) for request in requests),
            return_exceptions=True,
        )
        assert [decision.id for decision in first + last] == [0, 2, 3]
        assert (type(error), error.cause, error.index) == (InvalidRequestError, "bad_number", 1)
        (block,) = read_blocks(cluster)
        assert block.event_records.events.row_count == 3

    simulate(run_scenario)


def test_standby_answers_without_a_publisher_and_detects_divergence_later(simulate):
    async def run_scenario(cluster, publisher):
        await asyncio.sleep(1)
        sources = publisher.sources
        publisher.assign_sources(frozenset())
        cluster.add_worker(rebalance=False)
        standby = cluster.workers[1]
        standby.state.replica.engine.freeze()
        decisions = await standby.service.decide_events(create_payments(20), 100)
        assert all(decision.recorded for decision in decisions) and not cluster.decisions
        assert standby.state.diverged_position is None
        publisher.assign_sources(sources)
        await cluster.run_until(lambda: standby.state.diverged_position, has_faults=False)

    simulate(run_scenario)


def test_event_answered_during_an_outage_is_logged_once_with_its_action(simulate):
    async def run_scenario(cluster, worker):
        await worker.service.decide_events(create_payments(30), 100)
        cluster.is_log_down = True
        start_time = asyncio.get_running_loop().time()
        digest = worker.state.replica.engine.get_digest()
        decisions = await worker.service.decide_events(create_payments(5, 30, False), 100)
        assert asyncio.get_running_loop().time() - start_time == pytest.approx(0.05)
        assert not any(decision.recorded for decision in decisions)
        assert worker.state.replica.engine.get_digest() == digest
        with pytest.raises(UnavailableError):
            await worker.service.post_labels([{"id": 30, "label": 1}], 20)

        cluster.is_log_down = False
        await wait_for_decisions(cluster, 35)
        assert sorted(value["id"] for _, value in cluster.decisions) == list(range(35))
        actions = read_blocks(cluster)[1].event_records.events.actions.tolist()
        assert actions == [BLOCK if decision.flag else ALLOW for decision in decisions]
        assert get_counter(worker, "unrecorded_decisions") == 5
        assert get_counter(worker, "unlogged_events") == 0

    simulate(run_scenario)


def test_answered_action_is_reported_if_the_logged_decision_differs(simulate, monkeypatch):
    async def run_scenario(cluster, worker):
        for first in range(0, 1000, 20):
            await worker.service.decide_events(create_payments(20, first), 100)
        monkeypatch.setattr(cluster, "sample_latency", lambda: 0.2)
        cluster.append_threshold(1e-9)
        event = {"id": 5000, "amount": 10, "country": "A"}
        (decision,) = await worker.service.decide_events([event], 100)
        assert not (decision.recorded or decision.flag)
        await asyncio.sleep(5)
        assert cluster.decisions[-1][1]["flag"]
        assert read_blocks(cluster)[-1].labels.actions.tolist() == [ALLOW]

    simulate(run_scenario)


def test_events_past_the_queue_limit_are_answered_and_counted(simulate, monkeypatch):
    monkeypatch.setattr(decision_service, "MAX_QUEUED_BYTES", 1200)

    async def run_scenario(cluster, worker):
        cluster.is_log_down = True
        for event in create_payments(5):
            (decision,) = await worker.service.decide_events([event], 100)
            assert not decision.recorded
        with pytest.raises(OverloadedError):
            await worker.service.post_labels([{"id": 1, "label": 1}], 20)
        cluster.is_log_down = False
        await asyncio.sleep(5)
        assert (len(cluster.decisions), get_counter(worker, "unlogged_events")) == (2, 3)

    simulate(run_scenario)


def test_requests_are_split_or_rejected_at_the_log_record_limit(simulate):
    async def run_scenario(cluster, worker):
        decide = functools.partial(worker.service.decide_events, byte_count=100)
        replies = await asyncio.gather(*(decide([event]) for event in create_payments(200)))
        assert [decision.id for (decision,) in replies] == list(range(200))
        assert len(read_blocks(cluster)) > 1
        with pytest.raises(RequestTooLargeError, match="log topic"):
            await decide(create_payments(200, 200))

    simulate(run_scenario, server={"timeout": "5s"})


def test_labels_are_rejected_without_a_labels_section(simulate):
    async def run_scenario(cluster, worker):
        with pytest.raises(InvalidRequestError, match=r"\[labels\]"):
            await worker.service.post_labels([{"id": 1, "label": 1}], 20)
        assert not read_blocks(cluster)

    simulate(run_scenario, labels=None)


@pytest.mark.parametrize("time", [{}, {"time": START}])
def test_retry_and_copy_on_the_events_topic_get_the_original_decision(simulate, time):
    async def run_scenario(cluster, worker):
        event = {"id": "t1", "amount": 70, "country": "XX", "card": "c1"} | time
        (original,) = await worker.service.decide_events([event], 100)
        await worker.service.decide_events(create_payments(20), 100)
        (retry,) = await worker.service.decide_events([event], 100)
        assert retry == msgspec.structs.replace(original, duplicate=True) != original
        cluster.sources["events", 0].append(
            KafkaRecord(0, 1000 * START, None, json.dumps(event).encode())
        )
        await wait_for_decisions(cluster, 23)
        copies = [value for _, value in cluster.decisions if value["id"] == "t1"]
        assert [(copy["score"], "duplicate" in copy) for copy in copies] == [
            (original.score, is_duplicate) for is_duplicate in (False, True, True)
        ]

    simulate(run_scenario)
