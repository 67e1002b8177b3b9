"""Snapshots, state directories and the internal topics, on real Kafka."""

import json
import resource
import shutil
import signal

from benchmarks.harness.polling import wait_until
from benchmarks.harness.workers import wait_for_assignments
from streamlogit.daemon.replication import entries
from streamlogit.engine.engine import Engine
from streamlogit.storage.model_file import save_model
from tests.support.traffic import PROFILED, compute_scores, create_payments, get_scores

LABEL_SETTINGS = {"wait": "10h", "unlabelled": "ignore"}


def request_snapshot(detector):
    detector.send_records([entries.encode_entry(entries.Save())], f"{detector.name}-log")


def test_warm_start_and_rejected_state_directories(deploy, kafka, tmp_path):
    detector = deploy(**PROFILED)
    events, engine = create_payments(3000), Engine(detector.config.settings)
    compute_scores(detector.config, events[:2000], engine)
    save_model(engine, tmp_path / "model")
    detector.send_records(events[2000:])
    worker = detector.start_worker("--model", tmp_path / "model", state="state")
    assert get_scores(detector.read_decisions(1000)) == compute_scores(
        detector.config, events[2000:], engine
    )
    assert "in use by another daemon" in detector.spawn_worker(state="state").wait_for_error(2)
    worker.stop()

    owner_file = worker.directory / "owner.json"
    owner = json.loads(owner_file.read_text())
    assert owner == {
        "detector": detector.name,
        "cluster": kafka.create_admin().list_topics().cluster_id,
    }
    for key, expected_error in (
        ("detector", 'the detector "other"'),
        ("cluster", "another Kafka cluster"),
    ):
        owner_file.write_text(json.dumps(owner | {key: "other"}))
        assert expected_error in detector.spawn_worker(state="state").wait_for_error(2)


def test_snapshot_failures_lose_no_data(deploy):
    detector = deploy(**PROFILED)
    detector.configure(labels=LABEL_SETTINGS)
    events = create_payments(5000)
    killed_worker = detector.start_worker(
        state="state",
        patch="""
        import os, signal
        from streamlogit.daemon.kafka.snapshot_topic import SnapshotTopic

        def append(self, manifest, previous, append=SnapshotTopic.append_manifest):
            if previous:
                os.kill(os.getpid(), signal.SIGKILL)
            return append(self, manifest, previous)

        SnapshotTopic.append_manifest = append
        """,
    )
    detector.send_records(events[:1000])
    killed_worker.wait_for_metric("events_total", 1000)
    request_snapshot(detector)
    assert killed_worker.wait() == -signal.SIGKILL

    worker = detector.start_worker(state="state")
    detector.send_records(events[1000:2000])
    worker.wait_for_metric("model_events_total", 2000)
    # Writes to the directory fail from here on, as on a full disk.
    resource.prlimit(worker.process.pid, resource.RLIMIT_FSIZE, (20_000, resource.RLIM_INFINITY))
    request_snapshot(detector)
    wait_until(lambda: worker.get_metric("snapshot_failures_total"), "a snapshot write to fail")
    resource.prlimit(worker.process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    shutil.rmtree(worker.directory)
    detector.send_records(events[2000:3000])
    worker.wait_for_metric("model_events_total", 3000)
    worker.stop()

    file_size_limit = (
        "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))"
    )
    limited_worker = detector.spawn_worker(state="state", patch=file_size_limit)
    assert (
        f"no space in the state directory {limited_worker.directory}"
        in limited_worker.wait_for_error(1)
    )

    # The newest snapshot in Kafka lacks its last chunk, and the local files are truncated.
    manifest = json.loads((worker.directory / "snapshot.json").read_bytes())
    snapshots = f"{detector.name}-snapshots"
    manifest["slot"] += 1
    manifest["state"] |= {"name": "cut", "stop": manifest["state"]["stop"] - 1}
    detector.send_records([json.dumps(manifest).encode()], snapshots, key="manifest", partition=0)
    for blob in worker.directory.glob("*.blob"):
        blob.write_bytes(blob.read_bytes()[:-9])
    detector.send_records(events[3000:])
    worker = detector.start_worker(state="state")
    assert worker.find_log_lines("a snapshot cannot be loaded")
    assert get_scores(detector.read_decisions(5000)) == compute_scores(detector.config, events)


def test_disk_and_topics_stay_bounded_and_suffice_to_recover(deploy):
    detector = deploy(**PROFILED)
    detector.configure(labels=LABEL_SETTINGS)
    log, snapshots = f"{detector.name}-log", f"{detector.name}-snapshots"
    patch = """
        from streamlogit.daemon import publisher, snapshotter
        from streamlogit.storage import snapshot
        snapshotter.PAUSE_MULTIPLIER, snapshot.SEGMENT_BYTES = 0, 1 << 14
        publisher.MAX_RECORDS_PER_PRODUCER = 5000
        snapshot.TIERS = (snapshot.Tier(0, 2), *snapshot.TIERS[1:])
    """
    workers = [detector.spawn_worker(patch=patch) for _ in range(2)]
    wait_for_assignments(workers, [0, 1])
    worker = detector.find_publisher()
    (standby,) = set(workers) - {worker}
    standby.process.send_signal(signal.SIGSTOP)
    events, sizes = create_payments(13_000), []
    for index in range(12):
        detector.send_records(events[1000 * index :][:1000])
        worker.wait_for_metric("events_total", 1000 * (index + 1))
        saved = worker.get_metric("snapshot_timestamp_seconds")
        request_snapshot(detector)
        wait_until(
            lambda t=saved: worker.get_metric("snapshot_timestamp_seconds") > t, "a snapshot"
        )
        if index in (4, 11):
            chunks = sum(len(detector.fetch_offset_range(snapshots, index)) for index in range(6))
            sizes.append((chunks, len(list(worker.directory.iterdir()))))
    (chunks, files), (later_chunks, later_files) = sizes
    assert later_chunks <= chunks + 3
    assert later_files <= files + 1
    retained = detector.fetch_offset_range(log)
    assert len(retained) < retained.stop / 3

    standby.process.send_signal(signal.SIGCONT)
    wait_until(
        lambda: standby.find_log_lines("fell behind the log's start"), "the standby to notice"
    )
    worker.stop()
    detector.send_records(events[12_000:])
    assert get_scores(detector.read_decisions(13_000)) == compute_scores(detector.config, events)
