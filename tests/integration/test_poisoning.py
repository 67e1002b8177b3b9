"""Tests label poisoning end to end: wrong labels, the guard, the alert, a rollback and a resume.

The detector has two workers over SASL and TLS. A second one reads the same events, and is never
poisoned. `pytest -s` prints the metrics.
"""

import time
from datetime import UTC, datetime

import numpy as np
from sklearn.metrics import average_precision_score

from benchmarks.harness.polling import wait_until
from benchmarks.harness.workers import Deployment
from streamlogit.offline.simulation.simulator import EVENTS, FEATURES, simulate_payments
from tests.support.prometheus import run_prometheus

DAYS, BATCH_COUNT, BATCH_SIZE, PARTITIONS = 48, 24, 5000, 4
POISONED = range(9, 10)
TABLES = {"events": EVENTS, "features": FEATURES, "labels": {"wait": "7d", "unlabelled": "ignore"}}
ALERT = "StreamlogitGuardTripped"


def get_row_slice(batches):
    return slice(batches.start * BATCH_SIZE, batches.stop * BATCH_SIZE)


def create_labels(events, frauds):
    """Return a label for each of `events`, dated an hour after it."""
    return [
        {"id": event["id"], "label": fraud, "time": event["time"] + 3600}
        for event, fraud in zip(events, frauds.tolist(), strict=True)
    ]


def test_poisoned_detector_is_frozen_and_recovers_after_rollback(secure_kafka, name, tmp_path):
    payments = simulate_payments(BATCH_COUNT * BATCH_SIZE, DAYS)
    with (
        Deployment(secure_kafka, name, tmp_path, PARTITIONS, **TABLES) as poisoned,
        Deployment(secure_kafka, f"{name}-clean", tmp_path, **TABLES) as clean,
    ):
        secure_kafka.grant_documented_acls(poisoned)
        poisoned.configure(kafka=secure_kafka.get_sasl_settings())
        clean.configure(kafka={"events": poisoned.events})
        workers = [poisoned.spawn_worker(), poisoned.spawn_worker()]
        reference = clean.start_worker(state="clean")
        for worker in workers:
            worker.wait_until_ready().wait_for_metric("assigned_partitions", 3)

        def send_batches(batches):
            """Send `batches` to both detectors in the same order, which affects precision."""
            for batch_index in batches:
                rows = get_row_slice(range(batch_index, batch_index + 1))
                events, frauds = payments.records(rows), payments.fraud[rows]
                for detector, worker in (poisoned, workers[0]), (clean, reference):
                    pending = worker.get_metric("labels_pending")
                    inverted = detector is poisoned and batch_index in POISONED
                    detector.send_records(create_labels(events, frauds ^ inverted), detector.labels)
                    worker.wait_for_metric("labels_pending", pending + BATCH_SIZE)
                poisoned.send_records(events, partition=batch_index % PARTITIONS)
                for worker in *workers, reference:
                    worker.wait_for_metric("model_events_total", rows.stop)

        with run_prometheus([*workers, reference], tmp_path) as prometheus:
            send_batches(range(POISONED.start))
            assert not prometheus.get_firing_alerts()
            before_poisoning = datetime.now(UTC).isoformat()
            time.sleep(0.01)
            send_batches(POISONED)
            wait_until(lambda: prometheus.get_firing_alerts() == {(ALERT, name)}, "the alert")
            assert all(worker.find_log_lines("the guard has") for worker in workers)
            assert "stopped by the guard" in poisoned.run_command("status")

            wait_until(
                lambda: not poisoned.get_status()["lag"][poisoned.labels], "the last wrong label"
            )
            assert "Rolled back" in poisoned.run_command("rollback", "--to", before_poisoning)
            assert "Learning is on" in poisoned.run_command("resume")
            workers[0].wait_for_metric("frozen", 0)
            send_batches(range(POISONED.stop, BATCH_COUNT))
            wait_until(lambda: not prometheus.get_firing_alerts(), "the alert to end")

        for worker in workers:
            assert worker.get_metric("guard_trips_total") == 1
            assert worker.get_metric("events_total") and not worker.get_metric("divergences_total")
        ids = payments.columns["id"].tolist()
        recovered, never_poisoned = (
            np.array([decisions[key]["score"] for key in ids])
            for decisions in (detector.read_decisions(len(ids)) for detector in (poisoned, clean))
        )

    during, after = get_row_slice(POISONED), get_row_slice(range(POISONED.stop, BATCH_COUNT))
    precisions = [
        average_precision_score(payments.fraud[after], scores[after])
        for scores in (recovered, never_poisoned)
    ]
    flagged = np.count_nonzero(recovered[during] >= 0.5)
    print(f"\nFlagged {flagged:,} of the {len(recovered[during]):,} payments with inverted labels.")
    print("Average precision afterwards: {:.4f}; never poisoned: {:.4f}.".format(*precisions))
    assert flagged < len(recovered[during]) / 4
    assert precisions[1] > 0.5 and abs(precisions[0] - precisions[1]) < 0.02
