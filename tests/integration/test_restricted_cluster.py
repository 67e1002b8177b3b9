"""Tests a worker under quotas, over a slow link, and on a cluster with restrictive settings."""

import json
import subprocess

import numpy as np
from confluent_kafka.admin import ConfigResource

from benchmarks.harness.kafka import KafkaCluster, fetch_jars
from benchmarks.harness.polling import wait_until
from benchmarks.harness.workers import ROOT, Deployment
from tests.support.traffic import PROFILED, create_payments


def test_fetch_quota_preserves_event_order_and_readiness(deploy, kafka):
    detector, events = deploy(partitions=2, **PROFILED), create_payments(4500)
    kafka.set_fetch_quota(f"streamlogit-{detector.name}", 256 << 10)
    kafka.create_topic(detector.flags)  # One partition, so its order is that of the decisions.
    producer = detector.create_producer(**{"batch.size": 50_000})
    for partition in 0, 1:
        rows = [event for event in events if (event["id"] % 10 == 0) == partition]
        padded = [event | {"padding": "x" * 900} for event in rows]
        detector.send_records(padded, producer=producer, partition=partition)
    worker = detector.start_worker()

    def is_finished():
        assert worker.request_path("/readyz") == (200, "ok\n")
        return worker.get_metric("events_total") == len(events)

    wait_until(is_finished, "every decision")
    ids = [
        json.loads(record.value())["id"] for record in detector.read_records(detector.flags, 4500)
    ]
    assert (np.maximum.accumulate(ids) - ids).max() < 100


def test_backlog_is_read_over_a_slow_link(deploy, kafka):
    detector = deploy(partitions=4, kafka={"bootstrap_servers": kafka.proxy_servers})
    producer = detector.create_producer(**{"batch.size": 100_000})
    events = [event | {"padding": "x" * 900} for event in create_payments(6000)]
    detector.send_records(events, producer=producer)
    with kafka.run_proxies() as link:
        link.bytes_per_second = 250_000
        worker = detector.start_worker()
        wait_until(lambda: worker.get_metric("events_total") > 1500, "progress")
        assert not worker.get_metric("reconnects_total")
        link.bytes_per_second = 1e9
        detector.read_decisions(len(events))


def test_managed_cluster_settings_are_accepted_and_durability_is_copied(java, name, tmp_path):
    cluster = KafkaCluster(
        2,
        properties={
            "create.topic.policy.class.name": "RestrictiveTopicPolicy",
            "group.min.session.timeout.ms": 10_000,
            "min.insync.replicas": 1,
        },
    )
    policy = ROOT / "tests/support/RestrictiveTopicPolicy.java"
    subprocess.run(
        ["javac", "-cp", f"{fetch_jars()}/*", "-d", cluster.directory, policy], check=True
    )
    with cluster, Deployment(cluster, name, tmp_path, topic={"min.insync.replicas": 2}) as detector:
        detector.send_records(create_payments(100))
        worker = detector.start_worker()
        detector.read_decisions(100)
        assert not worker.get_metric("reconnects_total")
        admin = cluster.create_admin()
        for suffix in "flags", "dead-letters", "log", "snapshots":
            resource = ConfigResource("topic", f"{name}-{suffix}")
            settings = admin.describe_configs([resource])[resource].result(30)
            assert settings["min.insync.replicas"].value == "2"
        assert settings["segment.ms"].value == "3600000"
