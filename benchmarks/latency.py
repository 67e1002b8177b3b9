"""Measures latency at 10,000 events per second, and the resource usage of an idle daemon."""

import functools
import os
import time
from pathlib import Path

import msgspec
import numpy as np
from confluent_kafka import Producer

from benchmarks.broker import TIMEOUT_SECONDS
from benchmarks.processes import BROKER_CORE, pin_to_cores
from benchmarks.results import PRODUCT, RELAY, Result, run_interleaved
from benchmarks.throughput import DecisionId
from benchmarks.workload import PLAIN, encode_payments
from streamlogit.offline.simulation.simulator import simulate_payments

RATE = 10_000
# The broker's JVM needs most of its core for a minute, to compile its code for small requests.
WARM_UP_ROUNDS = 3
WARM_UP_EVENTS = 10_000
TIMED_EVENTS = 40_000
PERCENTILES = (50, 99, 99.9)
IDLE_SECONDS = 5
AT_LEAST_ONCE, EXACTLY_ONCE = f"{PRODUCT}, at_least_once", f"{PRODUCT}, exactly_once"


def _measure_latencies(broker, source, sink, service, records):
    """Return the milliseconds from producing each of `records` to consuming its decision.

    The first record is sent alone. Its decision shows that startup has finished.
    """
    decode = msgspec.json.Decoder(DecisionId).decode
    send_times, receive_times = np.full((2, len(records)), np.nan)
    producer = Producer({"bootstrap.servers": broker.servers})
    sent_count = received_count = 0
    deadline = time.perf_counter() + TIMEOUT_SECONDS
    with broker.open_consumer(sink) as consumer:
        while received_count < len(records):
            now = time.perf_counter()
            due_count = (
                min(1 + int((now - receive_times[0]) * RATE), len(records)) if received_count else 1
            )
            for key, value in records[sent_count:due_count]:
                producer.produce(source.name, value, key)
            send_times[sent_count:due_count], sent_count = now, due_count
            producer.poll(0)
            messages = consumer.consume(RATE, 0.001)
            now = time.perf_counter()
            receive_times[[decode(message.value()).id - 1 for message in messages]] = now
            received_count += len(messages)
            service.raise_if_exited()
            if now > deadline:
                raise RuntimeError(f"only {received_count:,} of {len(records):,} decisions arrived")
    if np.isnan(receive_times).any():
        raise RuntimeError("an event was decided twice")
    return 1000 * (receive_times - send_times)


def _measure_percentiles(workload, start, records):
    broker = workload.broker
    source = broker.create_topic(4)
    with (
        broker.create_output_topic(source) as sink,
        start(source, sink) as service,
        pin_to_cores(BROKER_CORE),
    ):
        latencies = _measure_latencies(broker, source, sink, service, records)
    return np.percentile(latencies[workload.scale_count(WARM_UP_EVENTS) :], PERCENTILES).tolist()


def benchmark_latency(workload):
    count = workload.scale_count(WARM_UP_EVENTS) + workload.scale_count(TIMED_EVENTS)
    records = list(encode_payments(simulate_payments(count)))
    at_least_once_config = PLAIN | {"kafka": {"delivery": "at_least_once"}}
    starts = {
        AT_LEAST_ONCE: functools.partial(workload.broker.start_daemon, at_least_once_config),
        EXACTLY_ONCE: functools.partial(workload.broker.start_daemon, PLAIN),
        RELAY: functools.partial(workload.broker.start_peer, ("relay",)),
    }
    measures = {
        name: functools.partial(_measure_percentiles, workload, starts[name], records)
        for name in starts
    }
    run_interleaved(WARM_UP_ROUNDS, measures)
    runs = run_interleaved(workload.run_count, measures)
    for index, percentile in enumerate(PERCENTILES):
        values = {name: [run[index] for run in runs[name]] for name in runs}
        result = Result(f"Latency at {RATE:,} a second, p{percentile}", "ms", values)
        if percentile == 99:
            at_least_once, exactly_once, relay = map(result.get_median, starts)
            result.target = "at_least_once within 3× the relay, exactly_once 100 ms more"
            result.met = at_least_once <= 3 * relay and exactly_once <= at_least_once + 100
        yield result


def _read_resource_usage(process):
    """Return the CPU seconds and resident megabytes of `process`."""
    fields = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
    seconds = (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
    return seconds, int(fields[21]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def benchmark_idle(workload):
    """Sample the CPU and memory usage of a daemon that has no input left."""
    broker, cpu_percentages, megabytes = workload.broker, [], []
    source = broker.create_filled_topic(encode_payments(simulate_payments(100)), 4)
    with (
        broker.create_output_topic(source) as sink,
        broker.start_daemon(PLAIN, source, sink) as daemon,
    ):
        list(broker.read(sink, DecisionId, source.record_count, daemon))
        for _ in range(workload.run_count):
            before, _ = _read_resource_usage(daemon.process)
            time.sleep(IDLE_SECONDS)
            daemon.raise_if_exited()
            after, resident = _read_resource_usage(daemon.process)
            cpu_percentages.append(100 * (after - before) / IDLE_SECONDS)
            megabytes.append(resident)
    for description, unit, runs, limit in (
        ("CPU", "% of a core", cpu_percentages, 2),
        ("memory", "MB", megabytes, 300),
    ):
        met = bool(np.median(runs) < limit)
        yield Result(
            f"Idle daemon, {description}", unit, {PRODUCT: runs}, f"under {limit} {unit}", met
        )
