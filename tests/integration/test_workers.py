"""Tests several workers on Kafka: assignment, fencing, divergence and reconfiguration."""

import json
import signal

from confluent_kafka.admin import NewPartitions

from benchmarks.harness.polling import wait_until
from benchmarks.harness.workers import build_refit_kill_patch, wait_for_assignments
from streamlogit.engine.engine import Engine
from tests.support.engines import reopen_engine
from tests.support.traffic import PROFILED, compute_scores, create_payments, get_scores

# Makes a worker signal itself once, after sending decisions and before committing them.
SIGNAL_BEFORE_COMMIT = """
    import os, signal
    from streamlogit.daemon.publisher import Publisher

    async def send(self, producer, batches, send=Publisher._send_batches):
        await send(self, producer, batches)
        if self._worker.replica.engine.get_statistics().events > 1000:
            Publisher._send_batches = send
            os.kill(os.getpid(), signal.{})

    Publisher._send_batches = send
"""


def wait_for_equal_models(workers, events):
    for worker in workers:
        worker.wait_for_metric("model_events_total", events)
    wait_until(
        lambda: len({worker.get_metric("state_digest") for worker in workers}) == 1, "equal digests"
    )


def test_workers_share_the_partitions_and_one_model(deploy, kafka):
    detector = deploy(partitions=2, **PROFILED)
    events = create_payments(9000)
    workers = [detector.spawn_worker() for _ in range(3)]
    wait_for_assignments(workers, [0, 1, 1])
    detector.send_records(events[:3000])
    wait_for_equal_models(workers, 3000)
    assert [worker.get_metric("entities") for worker in workers] == [50] * 3
    wait_until(
        lambda: sum(worker.get_metric("events_total") for worker in workers) == 3000, "the counts"
    )
    assert max(worker.get_metric("events_total") for worker in workers) < 2000

    admin = kafka.create_admin()
    admin.create_partitions([NewPartitions(detector.events, 5)])[detector.events].result(60)
    wait_for_assignments(workers, [1, 2, 2])
    detector.send_records(events[3000:6000], producer=detector.create_producer())
    assert detector.fetch_offset_range(detector.events, 4)

    detector.find_publisher().stop()
    detector.send_records(events[6000:])
    detector.read_decisions(9000)
    wait_for_equal_models(detector.running_workers, 9000)
    assert [worker.get_metric("examples_learned_total") for worker in detector.running_workers] == [
        9000
    ] * 2
    assert not any(worker.find_log_lines("model differs") for worker in workers)


def test_resumed_publisher_is_fenced_by_its_successor(deploy):
    detector = deploy(**PROFILED)
    events = create_payments(3000)
    patch = SIGNAL_BEFORE_COMMIT.format("SIGSTOP")
    paused_worker = detector.start_worker(patch=patch)
    detector.send_records(events[:1500])
    wait_until(lambda: paused_worker.is_paused, "the worker to pause")
    successor = detector.start_worker()
    detector.send_records(events[1500:2000])
    successor.wait_for_metric("model_events_total", 2000)

    paused_worker.process.send_signal(signal.SIGCONT)
    wait_for_equal_models([paused_worker, successor], 2000)
    wait_for_assignments([paused_worker, successor], [0, 1])
    successor.stop()
    detector.send_records(events[2000:])
    assert get_scores(detector.read_decisions(3000)) == compute_scores(detector.config, events)
    paused_worker.wait_for_metric("examples_learned_total", 3000)


def test_at_least_once_repeats_the_same_decisions_and_learns_once(deploy):
    detector = deploy(kafka={"delivery": "at_least_once"}, **PROFILED)
    events = create_payments(2000)
    detector.send_records(events)
    assert (
        detector.spawn_worker(patch=SIGNAL_BEFORE_COMMIT.format("SIGKILL")).wait()
        == -signal.SIGKILL
    )
    detector.start_worker().wait_for_metric("examples_learned_total", 2000)
    values = [message.value() for message in detector.read_records(detector.flags, 2001)]
    distinct = {decision["id"]: decision for decision in map(json.loads, values)}
    assert len(set(values)) == 2000
    assert get_scores(distinct) == compute_scores(detector.config, events)


def test_diverged_worker_logs_an_error_and_loads_the_publishers_snapshot(deploy, tmp_path):
    detector = deploy(**PROFILED)
    events = create_payments(3000)
    fault_file = tmp_path / "fault"
    patch = f"""
        import os
        from streamlogit.daemon.replication.replica import Replica

        def apply(self, *entry, explain, apply=Replica.apply_entry):
            if not explain and os.path.exists("{fault_file}"):  # Only a standby does not explain.
                os.remove("{fault_file}")
                self.engine.freeze()
            return apply(self, *entry, explain=explain)

        Replica.apply_entry = apply
    """
    workers = [detector.spawn_worker(patch=patch) for _ in range(2)]
    wait_for_assignments(workers, [0, 1])
    (standby,) = set(workers) - {detector.find_publisher()}
    fault_file.touch()
    detector.send_records(events[:2000])
    wait_until(lambda: standby.find_log_lines("loaded a snapshot"), "the publisher's snapshot")
    assert standby.find_log_lines("model differs")
    assert (standby.get_metric("divergences_total"), standby.get_metric("diverged")) == (1, 0)

    detector.find_publisher().stop()
    detector.send_records(events[2000:])
    assert get_scores(detector.read_decisions(3000)) == compute_scores(detector.config, events)


def test_feature_change_requires_reconfigure_and_keeps_learned_state(deploy):
    detector = deploy(events={"time": "time"})
    events, engine = create_payments(3000), Engine(detector.config.settings)
    expected = compute_scores(detector.config, events[:2000], engine)
    detector.send_records(events[:2000])
    old = detector.start_worker()
    old.wait_for_metric("events_total", 2000)

    detector.configure(**PROFILED)
    error = detector.spawn_worker().wait_for_error(2)
    assert "features.entities" in error
    assert "--reconfigure" in error
    new = detector.start_worker("--reconfigure")
    assert old.wait() == 2
    assert "another worker has reconfigured" in old.output
    detector.send_records(events[2000:2500])
    new.wait_for_metric("examples_learned_total", 2500)

    new.stop()
    detector.send_records(events[2500:])
    detector.start_worker()
    expected |= compute_scores(
        detector.config, events[2000:], reopen_engine(engine, detector.config.settings)
    )
    assert get_scores(detector.read_decisions(3000)) == expected


def test_worker_of_a_release_that_scores_differently_becomes_ready_and_takes_over(deploy):
    detector, sent_count = deploy(partitions=2, **PROFILED), 0
    patch = """
        from streamlogit.engine.engine import Engine

        def decide(self, events, decide=Engine.decide, **options):
            return decide(self, events._replace(numbers=events.numbers * 2), **options)

        Engine.decide = decide
    """

    def send_until(condition):
        def send_and_check():
            nonlocal sent_count
            detector.send_records(create_payments(20, first=sent_count))
            sent_count += 20
            return condition()

        wait_until(send_and_check, "the new worker")

    old_worker = detector.start_worker()
    # The member ids decide which worker publishes, so either may be the one that diverges.
    new_worker = detector.spawn_worker(patch=patch)
    workers = old_worker, new_worker
    send_until(lambda: any(worker.get_metric("divergences_total") > 1 for worker in workers))
    send_until(lambda: old_worker.is_ready and new_worker.is_ready)
    old_worker.stop()
    send_until(lambda: new_worker.get_metric("publisher") and new_worker.is_ready)
    detector.read_decisions(sent_count)


def test_workers_with_different_math_libraries_have_equal_digests(deploy, monkeypatch):
    detector, events = deploy(partitions=2, has_trees=True, **PROFILED), create_payments(10_000)
    workers = [detector.spawn_worker()]
    # glibc then selects versions of exp and log that round differently.
    monkeypatch.setenv("GLIBC_TUNABLES", "glibc.cpu.hwcaps=-FMA,-FMA4,-AVX2")
    workers.append(detector.spawn_worker())
    wait_for_assignments(workers, [1, 1])
    detector.send_records(events)
    wait_for_equal_models(workers, len(events))
    assert not any(worker.get_metric("divergences_total") for worker in workers)


def test_worker_killed_during_a_refit_changes_no_score(deploy, tmp_path):
    detector = deploy(has_trees=True, state={"snapshot_interval": "1s"}, **PROFILED)
    events, patch = create_payments(5000), build_refit_kill_patch(tmp_path / "killed")
    workers = [detector.spawn_worker(patch=patch) for _ in range(2)]
    wait_for_assignments(workers, [0, 1])
    detector.send_records(events[:3000])
    wait_until(lambda: len(detector.running_workers) == 1, "a worker to be killed")
    assert (tmp_path / "killed").exists()
    detector.start_worker()
    detector.send_records(events[3000:])
    assert get_scores(detector.read_decisions(5000)) == compute_scores(detector.config, events)
    wait_for_equal_models(detector.running_workers, 5000)
    assert not any(worker.find_log_lines("model differs") for worker in detector.workers)
