"""Starts a worker on the topics that a killed detector of the previous release left."""

import asyncio
import gzip

import aiokafka
import msgspec
from confluent_kafka import TopicPartition

from benchmarks.harness.workers import ROOT, Deployment
from tests.compatibility import write_topics as recorded
from tests.support.traffic import create_payments

TOPICS_FILE = ROOT / "tests/compatibility/version_1/topics.msgpack.gz"


def restore_topics(detector, topics):
    """Write the records and group offsets in `topics` back at their original offsets."""
    cluster, offsets = detector.cluster, {}
    admin, producer = cluster.create_admin(), detector.create_producer()
    for name, partitions in topics.items():
        if name not in (detector.events, detector.labels):
            cluster.create_topic(name, len(partitions), {"retention.ms": "-1"})
        for index, partition in enumerate(partitions):
            padding = [(None, b"")] * partition["start_offset"]
            for key, value in padding + partition["records"]:
                producer.produce(name, value, key, index)
            assert not producer.flush(60)
            if padding:
                (future,) = admin.delete_records(
                    [TopicPartition(name, index, len(padding))]
                ).values()
                future.result(60)
            if (offset := partition["committed_offset"]) >= 0:
                offsets[aiokafka.TopicPartition(name, index)] = (
                    offset,
                    partition["committed_metadata"],
                )
    asyncio.run(commit_offsets(detector, offsets))


async def commit_offsets(detector, offsets):
    """Commit `offsets` with aiokafka: confluent-kafka appends a NUL byte to the metadata."""
    servers = detector.cluster.bootstrap_servers
    async with aiokafka.AIOKafkaConsumer(
        bootstrap_servers=servers, group_id=detector.name, enable_auto_commit=False
    ) as consumer:
        consumer.assign(list(offsets))
        await consumer.commit(offsets)


def test_worker_resumes_a_killed_version_1_detector_and_matches_its_waiting_events(kafka, tmp_path):
    topics = msgspec.msgpack.decode(gzip.decompress(TOPICS_FILE.read_bytes()))
    with Deployment(kafka, recorded.NAME, tmp_path, **recorded.SETTINGS) as detector:
        (flags,), (log,) = topics[detector.flags], topics[f"{detector.name}-log"]
        assert len(flags["records"]) == recorded.PUBLISHED_COUNT
        assert log["committed_offset"] < log["start_offset"] + len(log["records"])
        restore_topics(detector, topics)

        events = create_payments(recorded.PRODUCED_COUNT + 100, labelled=False)
        worker = detector.start_worker()
        detector.send_records(events[recorded.PRODUCED_COUNT :])
        worker.wait_for_metric("model_events_total", len(events))
        labels = recorded.create_labels(events[recorded.LABELLED_COUNT :])
        detector.send_records(labels, detector.labels)
        worker.wait_for_metric("labels_total", len(events), outcome="matched")
        worker.wait_for_metric("examples_learned_total", len(events))
        assert worker.get_metric("labels_pending") == 0

        assert sorted(detector.read_decisions(len(events))) == list(range(len(events)))
        assert worker.is_ready and not worker.get_metric("diverged")
