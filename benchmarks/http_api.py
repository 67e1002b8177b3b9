"""Measures the HTTP API: latency under an open-loop load, and peak requests a second.

The server has one core. Kafka or Redis shares the other with the load generator. Each request is
one labelled payment with two profiles, and no payment is sent to a server twice.
"""

import asyncio
import contextlib
import functools
import subprocess
import sys
import urllib.error
import urllib.request

import numpy as np

from benchmarks.harness.polling import find_free_port, is_port_in_use, wait_until
from benchmarks.http_load import LoadRun, build_request
from benchmarks.processes import BROKER_CORE, PEER_PYTHON, Service, pin_to_cores
from benchmarks.results import PRODUCT, Result, run_interleaved
from benchmarks.workload import PROFILED, encode_payments
from streamlogit.offline.simulation.simulator import NEW_YEAR_2025, simulate_payments

RATE = 1000
LATENCY_REQUEST_COUNT = 8000
PEAK_REQUEST_COUNT = 15_000
CONNECTION_COUNT = 64
WARM_UP_ROUND_COUNT = 2  # for the broker's JIT compiler
APPEND_ONLY = "aiohttp server that only appends to Kafka"
FASTAPI = "FastAPI + River + Redis"


def _is_serving(service, port):
    service.raise_if_exited()
    try:
        return bool(urllib.request.urlopen(f"http://127.0.0.1:{port}/readyz", timeout=5))
    except urllib.error.HTTPError as error:
        return error.code == 404  # The peers have no such path.
    except OSError:
        return False


@contextlib.contextmanager
def _start_streamlogit(workload, port):
    broker, source = workload.broker, workload.broker.create_topic(4)
    config = PROFILED | {
        "labels": {"wait": "30d", "unlabelled": "negative"},
        "server": {"listen": f"127.0.0.1:{port}"},
    }
    with (
        broker.create_output_topic(source) as sink,
        broker.start_daemon(config, source, sink) as service,
    ):
        yield service


def _start_append_only(workload, port):
    arguments = (
        "append_only",
        str(port),
        workload.broker.servers,
        workload.broker.create_topic(1).name,
    )
    return Service([sys.executable, "-m", "benchmarks.http_peers", *arguments], workload.directory)


@contextlib.contextmanager
def _start_fastapi(workload, port):
    redis_port = find_free_port()
    options = "--port", str(redis_port), "--bind", "127.0.0.1", "--save", ""
    with pin_to_cores(BROKER_CORE):
        redis = subprocess.Popen(
            ["redis-server", *options], cwd=workload.directory, stdout=subprocess.DEVNULL
        )
    try:
        wait_until(lambda: is_port_in_use(redis_port), "Redis")
        command = [
            PEER_PYTHON,
            "-m",
            "benchmarks.http_peers",
            "fastapi",
            str(port),
            str(redis_port),
        ]
        with Service(command, workload.directory) as service:
            yield service
    finally:
        redis.kill()
        redis.wait()


def _compare_servers(workload, starts, request_count, measure):
    """Start each server in `starts`, and return the runs of `measure(port, requests)` by name."""
    count, round_count = (
        workload.scale_count(request_count),
        WARM_UP_ROUND_COUNT + workload.run_count,
    )
    payments = simulate_payments(count * round_count)
    # Event time passes as in a live stream, which gives each refit of the trees its usual lag.
    payments.columns["time"] = NEW_YEAR_2025 + np.arange(count * round_count) / RATE
    requests = [build_request(value) for _, value in encode_payments(payments)]
    rounds = [requests[start : start + count] for start in range(0, len(requests), count)]
    with contextlib.ExitStack() as stack:
        measures = {}
        for name, start in starts.items():
            service = stack.enter_context(start(workload, port := find_free_port()))
            wait_until(functools.partial(_is_serving, service, port), name, timeout=300)
            remaining = iter(rounds)
            measures[name] = lambda port=port, rounds=remaining: measure(port, next(rounds))
        with pin_to_cores(BROKER_CORE):
            run_interleaved(WARM_UP_ROUND_COUNT, measures)
            return run_interleaved(workload.run_count, measures)


def _measure_latency(port, requests):
    """Return p50 and p99 in milliseconds, and the number of unrecorded replies."""
    run = LoadRun(port, requests, CONNECTION_COUNT)
    schedule = asyncio.run(run.send_requests(RATE))
    percentiles = np.percentile(1000 * (run.reply_times - schedule), (50, 99))
    return *percentiles.tolist(), run.unrecorded_count


def _measure_peak_rate(port, requests):
    """Return the recorded replies a second."""
    run = LoadRun(port, requests, CONNECTION_COUNT)
    schedule = asyncio.run(run.send_requests())
    return float((len(requests) - run.unrecorded_count) / (run.reply_times.max() - schedule[0]))


def benchmark_http_latency(workload):
    starts = {PRODUCT: _start_streamlogit, APPEND_ONLY: _start_append_only}
    runs = _compare_servers(workload, starts, LATENCY_REQUEST_COUNT, _measure_latency)
    p50, p99, unrecorded = (
        {name: [run[index] for run in runs[name]] for name in runs} for index in range(3)
    )
    title = f"HTTP at {RATE:,} a second"
    yield Result(f"{title}, p50", "ms", p50)
    result = Result(f"{title}, p99", "ms", p99, "within 4× the append-only server")
    result.met = result.get_median(PRODUCT) <= 4 * result.get_median(APPEND_ONLY)
    yield result
    yield Result(f"{title}, unrecorded", "replies", {PRODUCT: unrecorded[PRODUCT]})


def benchmark_http_peak(workload):
    starts = {PRODUCT: _start_streamlogit, FASTAPI: _start_fastapi}
    runs = _compare_servers(workload, starts, PEAK_REQUEST_COUNT, _measure_peak_rate)
    result = Result("HTTP peak", "requests/s", runs, "2× the peer")
    result.met = result.ratio >= 2
    yield result
