"""Measures the time, memory and CPU cost of recovery and scale-out, on one broker."""

import contextlib
import statistics
import time

import msgspec

from benchmarks.faults.audit import Audit, LoadMonitor
from benchmarks.faults.load import SECTIONS, WAIT_DAYS, LoadGenerator
from benchmarks.harness.kafka import BENCHMARK_JVM_OPTIONS, KafkaCluster
from benchmarks.harness.polling import wait_until
from benchmarks.harness.workers import Deployment
from benchmarks.workload import PROFILED, encode_payments
from streamlogit.daemon.replication import entries
from streamlogit.offline.simulation.mail_simulator import simulate_mail
from streamlogit.offline.simulation.simulator import simulate_payments

MIB = 1 << 20
MAX_GROWTH_RATIO = 1.02


@contextlib.contextmanager
def _deploy_detector(directory, partitions, **sections):
    with (
        KafkaCluster(java_options=BENCHMARK_JVM_OPTIONS) as cluster,
        Deployment(cluster, "costs", directory, partitions, **SECTIONS, **sections) as detector,
    ):
        yield detector


def measure_failover(directory, arguments):
    """Measure the gap in committed decisions while a standby replaces the publisher."""
    with _deploy_detector(directory, 1) as detector:
        detector.start_worker()
        with LoadMonitor(detector, LoadGenerator(detector, arguments.rate)) as monitor:
            for name, end, target in ("SIGTERM", "stop", 5), ("SIGKILL", "kill", 15):
                gaps = []
                for _ in range(arguments.runs):
                    detector.start_worker()
                    time.sleep(3)
                    publisher, since_time = detector.find_publisher(), time.monotonic()
                    getattr(publisher, end)()
                    monitor.wait_for_decisions()
                    gaps.append(monitor.output.get_longest_output_gap(since_time))
                yield f"{name}, median seconds", statistics.median(gaps), True
                yield (
                    f"{name}, maximum seconds (target {target})",
                    max(gaps),
                    max(gaps) < target,
                )


def measure_restart(directory, arguments):
    """Measure the snapshot pause and the startup time, with a large state."""
    events, cards = arguments.events, arguments.entities
    with _deploy_detector(directory, 4, state={"snapshot_interval": "1h"}) as detector:
        worker = detector.start_worker(state="state")
        load = LoadGenerator(detector, 200_000, 2 * events / WAIT_DAYS, cards)
        with LoadMonitor(detector, load) as monitor:
            monitor.wait_until(lambda: load.event_count >= events, "the events to be sent")
            load.rate = 2000
            monitor.wait_for_decisions()
            time.sleep(3)
            yield "entities", int(worker.get_metric("entities")), True
            yield "waiting events", int(worker.get_metric("waiting_events")), True
            for index in 1, 2, 3:
                since_time, snapshot_count = (
                    time.monotonic(),
                    len(worker.find_log_lines("saved a snapshot")),
                )
                detector.send_records(
                    [entries.encode_entry(entries.Save())], f"{detector.name}-log"
                )
                monitor.wait_until(
                    lambda n=snapshot_count: len(worker.find_log_lines("saved a snapshot")) > n,
                    "a snapshot",
                )
                stall, get_gap = (
                    worker.get_metric("snapshot_stall_seconds"),
                    monitor.output.get_longest_output_gap,
                )
                yield f"snapshot {index}: ms of stall (target 50)", 1000 * stall, stall < 0.05
                yield "  longest ms between decisions", 1000 * get_gap(since_time), True
                yield (
                    "  total seconds",
                    worker.find_log_lines("saved a snapshot")[-1]["seconds"],
                    True,
                )
            yield "MiB resident", worker.get_metric("process_resident_memory_bytes") / MIB, True
        for name, end, state in (
            ("SIGTERM", "stop", "state"),
            ("SIGKILL", "kill", "state"),
            ("SIGTERM, with an empty directory", "stop", None),
        ):
            getattr(detector.running_workers[0], end)()
            start_time = time.monotonic()
            detector.start_worker(state=state)
            seconds = time.monotonic() - start_time
            yield f"seconds to be ready after {name} (target 15)", seconds, seconds < 15


def run_soak_test(directory, arguments):
    """Measure the memory and disk growth of two workers under a constant load."""
    with _deploy_detector(directory, 4, state={"snapshot_interval": "20s"}) as detector:
        workers, samples = [detector.start_worker(), detector.start_worker()], []
        publisher = detector.find_publisher()
        (other,) = set(workers) - {publisher}
        with Audit(
            detector, LoadGenerator(detector, arguments.rate, interval_seconds=0.1)
        ) as audit:
            end = time.monotonic() + 60 * arguments.minutes
            while time.monotonic() < end:
                time.sleep(3)
                audit.wait_for_decisions()
                memory = (worker.get_process_memory("RssAnon") for worker in (publisher, other))
                samples.append([*memory, _get_directory_size(publisher.directory)])
            counts, violations = audit.compute_results()
    half, window = len(samples) // 2, max(len(samples) // 10, 1)
    names = "publisher's anonymous memory", "other worker's", "publisher's state directory"
    for name, sizes in zip(names, zip(*samples, strict=True), strict=True):
        early, late = map(statistics.median, (sizes[half - window : half], sizes[-window:]))
        yield f"{name}, MiB at half time", early / MIB, True
        yield "  at the end", late / MIB, late < MAX_GROWTH_RATIO * early or "directory" in name
    yield from ((name, count, True) for name, count in counts.items())
    yield from ((name, count, not count) for name, count in violations.items())


def _get_directory_size(directory):
    total = 0
    for path in directory.iterdir():
        with contextlib.suppress(FileNotFoundError):
            total += path.stat().st_size
    return total


def measure_scale_out(directory, arguments):
    """Measure the publisher's CPU time per event with one and with two workers.

    A single worker spends P + R per event, where R is the ingestion that workers share. With two,
    the publisher spends P + R/2. It spends at least P with any number, so 1/P is the maximum rate.
    """
    payments = list(encode_payments(simulate_payments(arguments.events)))
    mail = [
        (b"%d" % index, msgspec.msgpack.encode({"id": index, "raw": raw, "label": int(spam)}))
        for index, (raw, spam) in enumerate(simulate_mail(arguments.events // 50))
    ]
    payment_sections = {key: PROFILED[key] for key in ("events", "features")}
    mail_sections = {
        "kafka": {"format": "msgpack"},
        "features": {"numbers": [], "categories": [], "email": "raw"},
    }
    with KafkaCluster(java_options=BENCHMARK_JVM_OPTIONS) as cluster:
        for name, records, sections in (
            ("payments", payments, payment_sections),
            ("mail", mail, mail_sections),
        ):
            microseconds = []
            for workers in 1, 2:
                (run_directory := directory / f"{name}{workers}").mkdir()
                with Deployment(
                    cluster, run_directory.name, run_directory, 4, **sections
                ) as detector:
                    microseconds.append(_measure_publisher_cpu(detector, workers, records))
            one_worker, two_workers = microseconds
            yield f"{name}: µs per event, one worker", one_worker, True
            yield "  two workers", two_workers, True
            yield "  difference", one_worker - two_workers, True
            yield "  maximum events per second", round(1e6 / (2 * two_workers - one_worker)), True


def _measure_publisher_cpu(detector, count, records):
    workers = [detector.start_worker() for _ in range(count)]
    for worker in workers:
        worker.wait_for_metric("assigned_partitions", 4 // count)
    # One transaction makes the whole backlog visible at once.
    producer = detector.create_producer(**{"transactional.id": detector.name, "linger.ms": 100})
    producer.init_transactions(60)
    producer.begin_transaction()
    for index, (key, value) in enumerate(records):
        producer.produce(detector.events, value, key)
        if index % 20_000 == 0:
            producer.flush()
    producer.flush()
    publisher = detector.find_publisher()
    before = publisher.get_metric("process_cpu_seconds_total")
    producer.commit_transaction(60)
    # Each scrape costs the worker CPU time, so the polling interval is long.
    wait_until(
        lambda: time.sleep(1) or publisher.get_metric("model_events_total") == len(records),
        "the backlog to be decided",
        600,
    )
    return 1e6 * (publisher.get_metric("process_cpu_seconds_total") - before) / len(records)
