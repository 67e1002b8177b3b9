"""Runs Apache Kafka on a dedicated core, and writes and reads its topics with confluent-kafka."""

import contextlib
import itertools
import time
import uuid
from typing import NamedTuple

import msgspec
from confluent_kafka import Consumer, IsolationLevel, KafkaException, Producer, TopicPartition
from confluent_kafka.admin import OffsetSpec

from benchmarks.harness.kafka import BENCHMARK_JVM_OPTIONS, KafkaCluster
from benchmarks.harness.polling import find_free_port, wait_until
from benchmarks.harness.workers import build_command
from benchmarks.processes import (
    BROKER_CORE,
    PEER_PYTHON,
    Service,
    pin_to_cores,
    write_config,
)

TIMEOUT_SECONDS = 180


class Topic(NamedTuple):
    name: str
    partitions: int
    wire_format: str = "json"
    record_count: int = 0


class Broker:
    def __init__(self, cluster, directory):
        self.servers = cluster.bootstrap_servers
        self._cluster, self._directory = cluster, directory
        with pin_to_cores(BROKER_CORE):
            self._admin = cluster.create_admin()

    def create_topic(self, partitions, wire_format="json"):
        name = self._cluster.create_topic(f"t{uuid.uuid4().hex[:8]}", partitions)
        topic = Topic(name, partitions, wire_format)

        def is_served():
            with contextlib.suppress(KafkaException):
                return self.count_committed(topic) == 0

        wait_until(is_served, f"the partitions of {name}")
        return topic

    def create_filled_topic(self, records, partitions, wire_format="json", batch_records=10_000):
        """Create a topic that contains `records`, which are (key, value) pairs."""
        topic = self.create_topic(partitions, wire_format)
        failures, count = [], 0
        producer = Producer(
            {
                "bootstrap.servers": self.servers,
                "linger.ms": 100,
                "batch.num.messages": batch_records,
                "delivery.report.only.error": True,
                "on_delivery": lambda error, _: failures.append(error),
                # A retry must not reorder or repeat what a score comparison depends on.
                "enable.idempotence": True,
                "log_level": 3,
            }
        )
        for chunk in itertools.batched(records, 20_000, strict=False):
            for key, value in chunk:
                producer.produce(topic.name, value, key)
            count += len(chunk)
            while len(producer) > 60_000:
                producer.poll(0.005)
        if producer.flush(TIMEOUT_SECONDS) or failures:
            raise RuntimeError(f"could not fill {topic.name}: {failures[:1]}")
        return topic._replace(record_count=count)

    @contextlib.contextmanager
    def create_output_topic(self, source):
        """Yield a topic for the decisions on `source`, then delete all topics with its prefix."""
        sink = self.create_topic(
            source.partitions, "msgpack" if source.wire_format == "msgpack" else "json"
        )
        yield sink
        names = [
            name
            for name in self._admin.list_topics(timeout=30).topics
            if name.startswith(sink.name)
        ]
        for deletion in self._admin.delete_topics(names).values():
            deletion.result(TIMEOUT_SECONDS)

    def count_committed(self, topic):
        """Return the number of offsets in `topic` that a `read_committed` consumer can read."""
        ends = {
            TopicPartition(topic.name, index): OffsetSpec.latest()
            for index in range(topic.partitions)
        }
        futures = self._admin.list_offsets(ends, isolation_level=IsolationLevel.READ_COMMITTED)
        return sum(future.result(TIMEOUT_SECONDS).offset for future in futures.values())

    def open_consumer(self, topic):
        consumer = Consumer(
            {
                "bootstrap.servers": self.servers,
                "group.id": "reader",
                "enable.auto.commit": False,
                "isolation.level": "read_committed",
                "fetch.queue.backoff.ms": 5,
            }
        )
        consumer.assign([TopicPartition(topic.name, index, 0) for index in range(topic.partitions)])
        return contextlib.closing(consumer)

    def read(self, topic, value_type, min_count, service):
        """Yield batches of decoded values: at least `min_count`, and any more available."""
        decode = getattr(msgspec, topic.wire_format).Decoder(value_type).decode
        count, last_message_time = 0, time.monotonic()
        with self.open_consumer(topic) as consumer:
            while (messages := consumer.consume(10_000, 0.2)) or count < min_count:
                if messages:
                    count, last_message_time = count + len(messages), time.monotonic()
                    yield [decode(message.value()) for message in messages]
                elif time.monotonic() - last_message_time > TIMEOUT_SECONDS:
                    raise RuntimeError(f"only {count:,} of {min_count:,} decisions arrived")
                elif service:
                    service.raise_if_exited()

    def start_daemon(self, config, source, sink, worker_index=0, patch=None):
        """Start streamlogit from `source` to `sink`, with `config` over the defaults."""
        directory = self._directory / f"{sink.name}-{worker_index}"
        directory.mkdir()
        topics = {"events": source.name, "flags": sink.name, "format": source.wire_format}
        config = config | {
            "name": sink.name,
            "kafka": config.get("kafka", {}) | {"bootstrap_servers": self.servers, **topics},
            "state": {"directory": "state"},
            "metrics": {"listen": f"127.0.0.1:{find_free_port()}"},
        }
        config_path = write_config(directory / "config.toml", config)
        return Service(build_command("run", "-c", config_path, patch=patch), directory)

    def start_peer(self, peer_arguments, source, sink):
        pipeline, *learner = peer_arguments
        arguments = pipeline, self.servers, source.name, sink.name, source.wire_format, *learner
        return Service([PEER_PYTHON, "-m", "benchmarks.pipelines", *arguments], self._directory)


@contextlib.contextmanager
def run_broker(directory):
    properties = {"log.segment.delete.delay.ms": 0, "log.retention.ms": -1}
    with contextlib.ExitStack() as stack:
        with pin_to_cores(BROKER_CORE):
            cluster = stack.enter_context(
                KafkaCluster(java_options=BENCHMARK_JVM_OPTIONS, properties=properties)
            )
        yield Broker(cluster, directory)
