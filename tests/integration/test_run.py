"""Tests the startup, processing and shutdown of one worker on Kafka."""

import socket

import pytest
from confluent_kafka import TopicPartition
from confluent_kafka.admin import ConfigResource

from benchmarks.harness.polling import wait_until
from tests.support.traffic import PROFILED, compute_scores, create_payments, get_scores


@pytest.mark.parametrize("delivery", ["exactly_once", "at_least_once"])
def test_scores_match_the_reference_engine_across_a_restart(deploy, delivery):
    detector = deploy(kafka={"delivery": delivery}, **PROFILED)
    events = create_payments(12_000)
    detector.send_records(events[:9000])
    worker = detector.start_worker(state="state")
    assert worker.request_path("/healthz") == worker.request_path("/readyz") == (200, "ok\n")
    assert worker.request_path("/other")[0] == 404
    for event in events[9000:9020]:
        detector.send_records([event])
    worker.wait_for_metric("events_total", 9020)
    assert worker.get_metric("examples_learned_total") == 9020
    assert worker.get_metric("decision_latency_seconds_count") == 9020
    assert worker.get_metric("consumer_lag_records") == 0
    assert 0 < worker.get_metric("log_loss") < 0.3
    worker.stop()
    assert worker.find_log_lines("saved a snapshot")
    assert {line["level"] for line in worker.find_log_lines("")} == {"info"}
    assert {
        path.stat().st_mode & 0o077 for path in [worker.directory, *worker.directory.iterdir()]
    } == {0}

    detector.send_records(events[9020:])
    detector.start_worker(state="state")
    decisions = detector.read_decisions(len(events))
    assert get_scores(decisions) == compute_scores(detector.config, events)
    assert all(decision["reasons"] for decision in decisions.values() if decision["flag"])

    group = detector.create_consumer(**{"group.id": detector.name})
    partition = TopicPartition(detector.events, 0)
    wait_until(lambda: group.committed([partition], 30)[0].offset == len(events), "the offset")
    group.close()


def test_startup_errors_are_one_line(deploy, kafka):
    detector = deploy()

    detector.configure(kafka={"events": f"{detector.events}s"})
    assert f'did you mean "{detector.events}"' in detector.spawn_worker().wait_for_error(2)
    assert detector.flags not in kafka.create_admin().list_topics(timeout=30).topics

    detector.configure(kafka={"events": detector.events})
    kafka.create_topic(f"{detector.name}-log")
    assert "would remove what recovery needs" in detector.spawn_worker().wait_for_error(2)

    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        detector.configure(kafka={"bootstrap_servers": address})
        assert address in detector.spawn_worker().wait_for_error(1)

    detector.config_path.write_text(detector.config_path.read_text().replace("flags =", "flgs ="))
    assert "flags" in detector.spawn_worker().wait_for_error(2).partition("flgs")[2]


def test_blocked_output_applies_backpressure_with_bounded_memory(deploy, kafka, tmp_path):
    """Check also that a million distinct merchants add no metric series."""
    capacity_file = tmp_path / "capacity"
    capacity_file.write_text("1000000")
    detector = deploy(partitions=3, features={"categories": ["merchant"]})
    patch = f"""
        import asyncio, pathlib
        from streamlogit.daemon.publisher import Publisher

        async def send(self, producer, batches, send=Publisher._send_batches):
            await send(self, producer, batches[:1])
            capacity = int(pathlib.Path("{capacity_file}").read_text() or 0)
            if sum(len(batch.partitions) for batch in batches) > capacity:
                await asyncio.sleep(1)
                raise TimeoutError
            await send(self, producer, batches[1:])

        Publisher._send_batches = send
    """
    worker = detector.start_worker(patch=patch)
    detector.send_records(create_payments(1000))
    worker.wait_for_metric("events_total", 1000)
    series, memory = len(worker.fetch_samples()), worker.get_metric("process_resident_memory_bytes")

    capacity_file.write_text("0")
    detector.send_records(
        b'{"id":%d,"amount":9,"merchant":"m%d"}' % (index, index) for index in range(1_000_000)
    )
    reconnect_count = worker.get_metric("reconnects_total")
    wait_until(
        lambda: worker.get_metric("reconnects_total") >= reconnect_count + 4, "four failures"
    )
    assert worker.get_metric("events_total") == 1000
    assert worker.get_metric("process_resident_memory_bytes") < memory + (150 << 20)
    wait_until(
        lambda: worker.get_metric("consumer_lag_records") > 500_000, "most events to remain unread"
    )

    capacity_file.write_text("60000")  # Far less than the backlog.
    wait_until(
        lambda: worker.get_metric("events_total") > 100_000, "a slow output to make progress"
    )
    capacity_file.write_text("1000000")
    worker.wait_for_metric("events_total", 1_001_000)
    assert len(worker.fetch_samples()) == series
    assert len(detector.read_records(detector.flags, 1_001_000)) == 1_001_000

    admin = kafka.create_admin()
    topics = admin.list_topics(timeout=30).topics
    assert len(topics[detector.flags].partitions) == 3
    assert len(topics[f"{detector.name}-log"].partitions) == 1
    for suffix, has_no_retention in ("flags", 0), ("dead-letters", 0), ("log", 1), ("snapshots", 1):
        resource = ConfigResource("topic", f"{detector.name}-{suffix}")
        settings = admin.describe_configs([resource])[resource].result(30)
        assert settings["cleanup.policy"].value == "delete"
        assert (settings["retention.ms"].value == "-1") == has_no_retention
