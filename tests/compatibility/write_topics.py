"""Record the Kafka topics and group offsets of a detector that was killed while publishing.

Usage: `python -m tests.compatibility.write_topics RELEASE_CHECKOUT OUTPUT_FILE`. Run it once for
each released format. Commit 98e9998 wrote `version_1/topics.msgpack.gz`.
"""

import gzip
import signal
import sys
import tempfile
from pathlib import Path

import msgspec
from confluent_kafka import TopicPartition

from benchmarks.harness.kafka import KafkaCluster
from benchmarks.harness.polling import wait_until
from benchmarks.harness.workers import Deployment
from tests.support.traffic import PROFILED, create_payments

NAME = "upgraded"
SETTINGS = {"has_trees": True, "labels": {"wait": "30d", "unlabelled": "ignore"}, **PROFILED}
# Event ids are consecutive. These are the counts of events that reached each stage.
IN_SNAPSHOT_COUNT, PUBLISHED_COUNT, LOGGED_COUNT, PRODUCED_COUNT = 600, 700, 750, 800
LABELLED_COUNT = 400
KILL_BEFORE_COMMIT = f"""
import os, signal
from streamlogit.daemon.publisher import Publisher

async def send(self, *arguments, send=Publisher._send):
    await send(self, *arguments)
    if self._worker.replica.engine.stats().events > {PUBLISHED_COUNT}:
        os.kill(os.getpid(), signal.SIGKILL)

Publisher._send = send
"""


def create_labels(events):
    return [{"id": event["id"], "label": event["truth"]} for event in events]


def run_until_killed(detector, release_directory):
    """Run the release in `release_directory` through every stage, until it kills itself."""
    events = create_payments(PRODUCED_COUNT, labelled=False)
    patch = f"import sys; sys.path.insert(0, {release_directory!r})\n{KILL_BEFORE_COMMIT}"
    for start, stop, label_range in (
        (0, IN_SNAPSHOT_COUNT, range(LABELLED_COUNT - 100)),
        (IN_SNAPSHOT_COUNT, PUBLISHED_COUNT, range(LABELLED_COUNT - 100, LABELLED_COUNT)),
    ):
        for worker in detector.running_workers:
            worker.stop()  # Saves a snapshot.
        worker = detector.start_worker(patch=patch)
        detector.send_records(events[start:stop])
        worker.wait_for_metric("events_total", stop - start)
        labels = create_labels(events[index] for index in label_range)
        detector.send_records(labels, detector.labels)
        worker.wait_for_metric("examples_learned_total", label_range.stop)
    wait_until(
        lambda: detector.get_status()["model"]["examples_learned"] == LABELLED_COUNT, "the commit"
    )
    producer = detector.create_producer(**{"linger.ms": 1000})  # One batch, so one block.
    detector.send_records(events[PUBLISHED_COUNT:LOGGED_COUNT], producer=producer)
    assert worker.wait() == -signal.SIGKILL
    detector.send_records(events[LOGGED_COUNT:])


def dump_topics(detector):
    """Return the committed records and the group's offset for each partition of each topic."""
    consumer, topics = detector.create_consumer(**{"group.id": NAME}), {}
    for name, metadata in consumer.list_topics(timeout=30).topics.items():
        if not name.startswith(NAME):
            continue
        messages, topics[name] = detector.read_records(name, 0), []
        for index in range(len(metadata.partitions)):
            (committed,) = consumer.committed([TopicPartition(name, index)], 60)
            topics[name].append(
                {
                    "start_offset": detector.fetch_offset_range(name, index).start,
                    "records": [
                        (message.key(), message.value())
                        for message in messages
                        if message.partition() == index
                    ],
                    "committed_offset": committed.offset,
                    "committed_metadata": committed.metadata or "",
                }
            )
    consumer.close()
    return topics


def main(release_directory, output_file):
    with (
        tempfile.TemporaryDirectory() as directory,
        KafkaCluster() as cluster,
        Deployment(cluster, NAME, Path(directory), **SETTINGS) as detector,
    ):
        run_until_killed(detector, release_directory)
        # Abort the open transaction, as the next publisher would.
        detector.create_producer(**{"transactional.id": f"{NAME}-publisher"}).init_transactions(60)
        Path(output_file).write_bytes(gzip.compress(msgspec.msgpack.encode(dump_topics(detector))))


if __name__ == "__main__":
    main(*sys.argv[1:])
