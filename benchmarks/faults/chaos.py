"""Injects faults in sequence into three brokers and up to three workers, under a constant load.

The next fault is injected when all earlier events have decisions and every worker is ready. An
unexpected worker exit fails the run.
"""

import collections
import itertools
import math
import random
import shutil
import signal
import time

from benchmarks.faults.audit import Audit
from benchmarks.faults.load import SECTIONS, LoadGenerator
from benchmarks.harness.kafka import KafkaCluster
from benchmarks.harness.workers import Deployment
from streamlogit.daemon.kafka.group import SESSION_TIMEOUTS_SECONDS

MAX_WORKER_COUNT = 3
# Sampling weights, used after each kind has been injected once.
FAULT_WEIGHTS = {
    "add_worker": 3,
    "kill_worker": 4,
    "pause_worker": 3,
    "delete_state_directory": 2,
    "stop_worker": 3,
    "restart_broker": 1,
    "kill_leader": 2,
    "kill_all_workers": 1,
    "delete_group_offsets": 1,
    "delete_output_topic": 1,
    "throttle_fetches": 1,
    "limit_bandwidth": 1,
    "black_hole_link": 1,
}
DEGRADED_BYTES_PER_SECOND = 512 << 10
DEGRADED_SECONDS = 8


class FaultInjector:
    def __init__(self, audit, link, seed):
        self._link = link
        self.fault_counts = collections.Counter()
        self._audit, self._detector = audit, audit.detector
        self._cluster = audit.detector.cluster
        self._workers = list(audit.detector.running_workers)
        self._random = random.Random(seed)

    def generate_fault_kinds(self):
        yield from FAULT_WEIGHTS
        while True:
            (kind,) = self._random.choices(list(FAULT_WEIGHTS), list(FAULT_WEIGHTS.values()))
            if kind in ("add_worker", "stop_worker"):
                kind = {1: "add_worker", MAX_WORKER_COUNT: "stop_worker"}.get(
                    len(self._workers), kind
                )
            yield kind

    def inject_fault(self, kind):
        time.sleep(self._random.random())
        getattr(self, kind)()
        self._wait_for_recovery()
        self.fault_counts[kind] += 1

    def add_remaining_workers(self):
        while len(self._workers) < MAX_WORKER_COUNT:
            self.add_worker()
        self._wait_for_recovery()

    def add_worker(self, state=None):
        self._workers.append(self._detector.spawn_worker(state=state))

    def stop_worker(self):
        self._remove_target().stop()

    def kill_worker(self):
        worker = self._remove_target()
        worker.kill()
        self.add_worker(worker.directory.name)

    def pause_worker(self):
        """Suspend a worker for longer than the group session timeout, then resume it."""
        worker = self._choose_target()
        worker.process.send_signal(signal.SIGSTOP)
        time.sleep(SESSION_TIMEOUTS_SECONDS[0] + 0.5 + self._random.random())
        if len(self._workers) > 1 and self._random.random() < 0.7:
            self._audit.wait_for_decisions()
        worker.process.send_signal(signal.SIGCONT)

    def delete_state_directory(self):
        """Delete a running worker's state directory, then replace the worker with a new one."""
        worker = self._remove_target()
        shutil.rmtree(worker.directory, ignore_errors=True)
        self._audit.wait_for_decisions()
        worker.stop()
        self.add_worker()

    def kill_all_workers(self, after_kill=lambda: None):
        """Kill all workers, and restart them either with or without their state directories."""
        killed, self._workers = self._workers, []
        for worker in killed:
            worker.kill()
        after_kill()
        keep_state = self._random.random() < 0.5
        for worker in killed:
            self.add_worker(worker.directory.name if keep_state else None)

    def delete_group_offsets(self):
        self.kill_all_workers(
            lambda: self._audit.wait_until(
                lambda: self._cluster.delete_group(self._detector.name), "the group's deletion"
            )
        )

    def delete_output_topic(self):
        self._audit.delete_dead_letter_topic()

    def throttle_fetches(self):
        client_id = f"streamlogit-{self._detector.name}"
        self._cluster.set_fetch_quota(client_id, DEGRADED_BYTES_PER_SECOND)
        time.sleep(DEGRADED_SECONDS)
        self._cluster.set_fetch_quota(client_id, 0)

    def limit_bandwidth(self):
        self._link.bytes_per_second = DEGRADED_BYTES_PER_SECOND
        time.sleep(DEGRADED_SECONDS)
        self._link.bytes_per_second = math.inf

    def black_hole_link(self):
        """Drop all traffic between workers and brokers, without closing a connection."""
        self._link.is_black_holed = True
        time.sleep(DEGRADED_SECONDS)
        self._link.is_black_holed = False

    def restart_broker(self):
        self._random.choice(self._cluster.brokers).restart()
        self._wait_for_replicas()

    def kill_leader(self):
        """Kill a partition leader, and require decisions to continue while it is down."""
        detector = self._detector
        detector_topics = f"{detector.name}-log", detector.events, detector.flags, detector.labels
        topics = *detector_topics, "__consumer_offsets", "__transaction_state"
        broker = self._cluster.find_leader(self._random.choice([*filter(self._has_topic, topics)]))
        broker.kill()
        self._audit.wait_for_decisions()
        broker.start()
        self._wait_for_replicas()

    def _has_topic(self, topic):
        return topic in self._fetch_topics()

    def _fetch_topics(self):
        return self._cluster.create_admin().list_topics(timeout=60).topics

    def _wait_for_replicas(self):
        def are_replicas_in_sync():
            partitions = (
                partition
                for topic in self._fetch_topics().values()
                for partition in topic.partitions.values()
            )
            return all(
                len(partition.isrs) == len(self._cluster.brokers) for partition in partitions
            )

        self._audit.wait_until(are_replicas_in_sync, "every replica to be in sync")

    def _choose_target(self):
        if self._random.random() < 2 / 3:
            return self._detector.find_publisher()
        return self._random.choice(self._workers)

    def _remove_target(self):
        self._workers.remove(worker := self._choose_target())
        return worker

    def _wait_for_recovery(self):
        sent_count, audit = self._audit.load.event_count, self._audit
        audit.wait_until(
            lambda: (
                all(worker.is_ready for worker in self._workers)
                and audit.output.contiguous_decision_count > sent_count
            ),
            "the workers to recover",
        )


def run_chaos_test(directory, arguments):
    """Inject faults of every kind under load, and verify the output independently."""
    sections = {"state": {"snapshot_interval": "15s"}, "kafka": {"delivery": arguments.delivery}}
    if arguments.http_rate:
        sections["server"] = {"listen": "127.0.0.1:0"}
    with (
        KafkaCluster(3) as cluster,
        cluster.run_proxies() as link,
        Deployment(cluster, "chaos", directory, 6, **SECTIONS, **sections) as detector,
    ):
        detector.configure(kafka={"bootstrap_servers": cluster.proxy_servers})
        detector.start_worker()
        with Audit(
            detector,
            LoadGenerator(detector, arguments.rate, interval_seconds=0.4),
            arguments.http_rate,
        ) as audit:
            injector, start_time = FaultInjector(audit, link, arguments.seed), time.monotonic()
            for fault_number, kind in zip(itertools.count(1), injector.generate_fault_kinds()):
                started = time.monotonic()
                injector.inject_fault(kind)
                duration, sent_count = time.monotonic() - started, audit.load.event_count
                print(
                    f"{fault_number:4} {kind:22} {duration:5.1f} s {sent_count:12,} events",
                    flush=True,
                )
                if fault_number >= arguments.faults and sent_count >= arguments.events:
                    break
            injector.add_remaining_workers()
            counts, violations = audit.compute_results()
    yield "faults", injector.fault_counts.total(), True
    yield from ((f"  {kind}", count, True) for kind, count in injector.fault_counts.items())
    yield "seconds", round(time.monotonic() - start_time), True
    yield from ((name, count, True) for name, count in counts.items())
    may_repeat = arguments.delivery == "at_least_once"
    for name, count in violations.items():
        yield name, count, not count or (may_repeat and name == "duplicated")
