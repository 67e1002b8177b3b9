"""Tests control commands on Kafka against a reference engine that receives the same commands."""

import json
import time
from datetime import UTC, datetime

import numpy as np
import pytest

from benchmarks.harness.polling import wait_until
from streamlogit.cli.main import main
from streamlogit.config.model import ThresholdConfig
from streamlogit.engine.engine import Engine
from streamlogit.serde.objects import parse_event_dicts
from streamlogit.storage.model_file import load_model
from tests.support.traffic import create_payments


class MirroredDetector:
    """A detector and the reference engine whose decisions it must match."""

    def __init__(self, detector, capsys):
        self.detector, self.engine = detector, Engine(detector.config.settings)
        self._capsys, self._expected, self._batch_count = capsys, {}, 0

    def start_two_workers(self):
        self.workers = [self.detector.spawn_worker() for _ in range(2)]
        for worker in self.workers:
            worker.wait_until_ready().wait_for_metric("assigned_partitions", 1)

    def run_cli(self, *arguments, status=0):
        assert main([*map(str, arguments), "-c", str(self.detector.config_path)]) == status
        out, err = self._capsys.readouterr()
        return err if status else out

    def get_status(self):
        return json.loads(self.run_cli("status", "--json"))

    def send_events(self, count, inverted=False):
        """Send `count` events to the detector and the reference engine, alternating partitions."""
        events = create_payments(count, first=len(self._expected))
        events = [event | {"label": event["label"] ^ inverted} for event in events]
        decided = self.engine.decide(self.parse_events(events))
        results = zip(*(column.tolist() for column in decided[:4]), strict=True)
        self._expected |= zip((event["id"] for event in events), results, strict=True)
        self._batch_count += 1
        self.detector.send_records(events, partition=self._batch_count % 2)
        self.wait_for_all_workers("model_events_total", len(self._expected))

    def parse_events(self, events):
        return parse_event_dicts(events, self.engine.settings).events

    def wait_for_all_workers(self, metric, value):
        for worker in self.workers:
            worker.wait_for_metric(metric, value)

    def assert_decisions_equal(self):
        decisions = self.detector.read_decisions(len(self._expected))
        results = {
            key: (decision["score"], decision["flag"], decision["threshold"], decision["model"])
            for key, decision in decisions.items()
        }
        assert results == self._expected
        assert not any(worker.find_log_lines("differs") for worker in self.detector.workers)


@pytest.fixture
def mirror(deploy, capsys):
    profiled = {"events": {"time": "time"}, "features": {"entities": ["card"]}}
    return MirroredDetector(deploy(partitions=2, **profiled), capsys)


def get_unique_timestamp():
    """Return the current time, in a millisecond in which no record is written."""
    time.sleep(0.01)
    timestamp = datetime.now(UTC).isoformat()
    time.sleep(0.01)
    return timestamp


def test_commands_apply_at_one_log_position_and_survive_restarts(mirror, tmp_path):
    engine = mirror.engine
    assert "there is no detector" in mirror.run_cli("status", status=2)
    mirror.start_two_workers()
    mirror.send_events(2000)
    assert "fixed at 0.9" in mirror.run_cli("threshold", 0.9)
    engine.set_threshold(ThresholdConfig("fixed", 0.9))
    mirror.wait_for_all_workers("threshold", 0.9)
    mirror.send_events(500)

    clean_state, before_poisoning = engine.capture(), get_unique_timestamp()
    mirror.send_events(200, inverted=True)
    assert "frozen" in mirror.run_cli("freeze")
    engine.freeze()
    mirror.wait_for_all_workers("frozen", 1)
    mirror.send_events(500)
    assert "Rolled back" in mirror.run_cli("rollback", "--to", before_poisoning)
    engine.rollback(clean_state)
    mirror.send_events(500)

    # Both workers exit without a snapshot of the last commands, and restart with no local state.
    publisher = mirror.detector.find_publisher()
    next(worker for worker in mirror.workers if worker is not publisher).stop()
    mirror.run_cli("threshold", 0.2, "--policy", "budget")
    engine.set_threshold(ThresholdConfig("budget", 0.2))
    publisher.kill()
    wait_until(lambda: not mirror.get_status()["workers"], "the group to be empty")
    assert "frozen" in mirror.run_cli("status") and "none is running" in mirror.run_cli("status")
    assert "takes effect when one starts" in mirror.run_cli("resume")
    engine.resume()
    mirror.start_two_workers()
    mirror.wait_for_all_workers("frozen", 0)
    mirror.send_events(1500)
    mirror.assert_decisions_equal()

    status, stats = mirror.get_status(), engine.get_statistics()
    assert (status["workers"], status["lag"]) == (2, {mirror.detector.events: 0})
    policy = {"policy": "budget", "value": 0.2, "review": None, "holdout": 0.0}
    assert status["model"]["policy"] == policy
    for statistic in "model", "events", "flags", "examples_learned", "log_loss", "threshold":
        assert status["model"][statistic] == getattr(stats, statistic)
    assert "budget 0.2, now at" in mirror.run_cli("threshold")

    mirror.run_cli("freeze")
    mirror.run_cli("export", "--out", tmp_path / "exported")
    unseen = mirror.parse_events(create_payments(100, first=10_000))
    exported = load_model(tmp_path / "exported", engine.settings)
    assert np.array_equal(exported.score(unseen).scores, engine.score(unseen).scores)
    assert not exported.get_statistics().frozen

    for arguments, expected_error in (
        (["threshold", 1.5], "between 0 and 1"),
        (["threshold", "nan"], "between 0 and 1"),
        (["threshold", "--policy", "cost"], "needs a value"),
        (["threshold", 5, "--policy", "cost"], "events.amount"),
        (["rollback", "--to", "3d"], "reaches back only to"),
        (["rollback", "--to", "2999-01-01"], "future"),
        (["rollback", "--to", "yesterday"], "expected a duration"),
        (["export", "--out", mirror.detector.config_path], "overwrite"),
    ):
        assert expected_error in mirror.run_cli(*arguments, status=2)


def test_rollback_before_log_start_uses_an_older_snapshot_and_is_reversible(mirror):
    engine, detector = mirror.engine, mirror.detector
    detector.configure(state={"snapshot_interval": "1s"})
    mirror.start_two_workers()

    def send_and_snapshot(count, **options):
        mirror.send_events(count, **options)
        send_time = time.time()
        mirror.run_cli("resume")  # Appends a log record, so that another snapshot is due.
        wait_until(lambda: mirror.get_status()["snapshot_at"] > send_time, "a snapshot")

    send_and_snapshot(2000)
    clean_state, before_poisoning = engine.capture(), get_unique_timestamp()
    position = mirror.get_status()["log_position"]
    while detector.fetch_offset_range(f"{detector.name}-log").start <= position:
        send_and_snapshot(100, inverted=True)

    poisoned, before_rollback = engine.capture(), get_unique_timestamp()
    for state, timestamp in (clean_state, before_poisoning), (poisoned, before_rollback):
        mirror.run_cli("rollback", "--to", timestamp)
        engine.rollback(state)
        mirror.send_events(300)
    mirror.assert_decisions_equal()
