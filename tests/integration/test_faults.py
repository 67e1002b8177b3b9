"""Runs a short `python -m benchmarks.faults`, and tests a long broker outage."""

import subprocess
import sys
import time

import pytest

from benchmarks.faults.chaos import FAULT_WEIGHTS
from benchmarks.harness.polling import wait_until
from benchmarks.harness.workers import ROOT
from tests.support.traffic import compute_scores, create_payments, get_scores

OUTAGE_SECONDS = 60


@pytest.fixture(scope="module")
def fault_run(java):
    """Start the fault run on separate brokers, concurrently with the outage test."""
    arguments = "--faults", str(len(FAULT_WEIGHTS)), "--events", "50000", "--rate", "2000"
    command = sys.executable, "-m", "benchmarks.faults", *arguments
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=ROOT, **options) as process:
        yield process
        process.terminate()


@pytest.mark.usefixtures("fault_run")
def test_worker_survives_a_one_minute_broker_outage(deploy, kafka):
    detector = deploy()
    events = create_payments(20)
    detector.send_records(events[:10])
    worker = detector.start_worker()
    worker.wait_for_metric("events_total", 10)

    (broker,) = kafka.brokers
    broker.stop()
    try:
        outage_end = time.monotonic() + OUTAGE_SECONDS
        wait_until(lambda: not worker.is_ready, "the worker to notice")
        while time.monotonic() < outage_end:
            assert (worker.request_path("/healthz")[0], worker.request_path("/readyz")[0]) == (
                200,
                503,
            )
            time.sleep(2)
    finally:
        broker.start()
    detector.send_records(events[10:])
    assert get_scores(detector.read_decisions(20)) == compute_scores(detector.config, events)
    worker.wait_until_ready()


def test_one_fault_of_each_kind_changes_no_decision(fault_run):
    output, _ = fault_run.communicate(timeout=900)
    assert fault_run.returncode == 0, output
    assert all(kind in output for kind in FAULT_WEIGHTS)
