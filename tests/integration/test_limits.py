"""Tests that oversized, corrupt and foreign records affect nothing but themselves."""

import time

from benchmarks.harness.polling import wait_until
from benchmarks.harness.workers import Deployment
from tests.support.traffic import create_payments

MIB = 1 << 20


def read_dead_letter_headers(detector, count):
    records = detector.read_records(detector.dead_letters, count)
    return [{name: value.decode() for name, value in record.headers()} for record in records]


def test_oversized_batch_and_record_become_dead_letters(deploy):
    detector, events = deploy(topic={"max.message.bytes": str(70 * MIB)}), create_payments(30)
    worker = detector.start_worker()
    detector.send_records(events[:10])
    worker.wait_for_metric("events_total", 10)
    initial_memory = worker.get_process_memory("VmHWM")
    limits = {"message.max.bytes": 400 * MIB, "batch.size": 400 * MIB, "linger.ms": 5000}
    producer = detector.create_producer(**limits, **{"compression.type": "zstd"})
    detector.send_records([b" " * MIB] * 300, producer=producer)
    detector.send_records(events[10:20])
    worker.wait_for_metric("events_total", 20)
    assert worker.get_process_memory("VmHWM") < initial_memory + 150 * MIB

    detector.send_records([b" " * (65 * MIB)], producer=detector.create_producer(**limits))
    detector.send_records(events[20:])
    detector.read_decisions(30)
    batch, record = read_dead_letter_headers(detector, 2)
    assert batch["streamlogit.cause"] == record["streamlogit.cause"] == "too_large"
    assert "offsets 10 to 309" in batch["streamlogit.detail"]
    assert record["streamlogit.offset"] == "320"
    assert not worker.get_metric("reconnects_total")


def test_event_over_the_log_limit_and_a_marker_in_the_log_stop_nothing(deploy, kafka):
    large_fields = {f"c{index}": "x" * 200 for index in range(120)}
    detector, events = deploy(features={"categories": list(large_fields)}), create_payments(20)
    log = f"{detector.name}-log"
    kafka.create_topic(log, 1, {"retention.ms": "-1", "max.message.bytes": "20000"})
    worker = detector.start_worker()
    producer = detector.create_producer(**{"transactional.id": f"{detector.name}-foreign"})
    producer.init_transactions(60)
    for end_transaction in producer.commit_transaction, producer.abort_transaction:
        producer.begin_transaction()
        detector.send_records([b"foreign"], log, producer)
        end_transaction(60)
    detector.send_records([*events[:10], {"id": "large", **large_fields}, *events[10:]])
    detector.read_decisions(20)
    (headers,) = read_dead_letter_headers(detector, 1)
    assert (headers["streamlogit.cause"], headers["streamlogit.offset"]) == ("too_large", "10")
    assert not worker.get_metric("reconnects_total")
    assert "of 20 examples" in detector.run_command("export", "--out", detector.directory / "model")


def test_corrupt_batch_blocks_only_its_partition_until_it_is_repaired(deploy, kafka):
    detector, events = deploy(partitions=2), create_payments(300)
    for rows, partition in (events[:100], 1), (events[100:200], 1), (events[200:], 0):
        producer = detector.create_producer(**{"linger.ms": 1000})
        detector.send_records(rows, producer=producer, partition=partition)
    (segment,) = (kafka.brokers[0].directory / "data" / f"{detector.events}-1").glob("*.log")

    def flip_byte():
        with segment.open("r+b") as file:
            file.seek(-20, 2)
            (value,) = file.read(1)
            file.seek(-20, 2)
            file.write(bytes([value ^ 1]))

    flip_byte()
    worker = detector.spawn_worker()
    worker.wait_for_metric("events_total", 200)
    (line,) = wait_until(lambda: worker.find_log_lines("cannot read a partition"), "the error")
    assert (line["topic"], line["partition"], line["offset"]) == (detector.events, 1, 100)
    status, reason = worker.request_path("/readyz")
    assert status == 503 and "offset 100" in reason and "checksum" in reason
    assert worker.get_metric("unreadable_partitions") == 1
    flip_byte()
    detector.read_decisions(300)
    worker.wait_until_ready()


def test_clock_ahead_of_the_broker_is_named_in_the_exit_message(deploy):
    detector = deploy()
    worker = detector.start_worker()
    worker.stop()
    patch = "import time; time.time = lambda now=time.time: now() + 7200"
    detector.send_records(create_payments(10))
    worker = detector.spawn_worker(patch=patch)
    assert worker.wait() == 1
    assert "clock differs from the broker's" in worker.output.splitlines()[-1]


def test_wide_model_keeps_the_event_loop_responsive(kafka, name, tmp_path):
    fields, classes = [f"n{index}" for index in range(2000)], [f"c{index}" for index in range(100)]
    sections = {"features": {"numbers": fields, "categories": []}, "model": {"classes": classes}}
    with Deployment(kafka, name, tmp_path, labels=True, **sections) as detector:
        worker, count = detector.start_worker(), 150
        detector.send_records(
            {"id": index} | dict.fromkeys(fields, index) for index in range(count)
        )
        worker.wait_for_metric("events_total", count)
        labels = [{"id": index, "label": classes[index % 100]} for index in range(count)]
        detector.send_records(labels, detector.labels)
        start_time, counts = time.monotonic(), set()
        while count not in counts:
            counts.add(worker.get_metric("labels_total", outcome="matched"))
            assert time.monotonic() < start_time + 120
            time.sleep(0.05)
        # Metrics advance only when the event loop runs between two blocks.
        assert len(counts) > 5
        assert len(worker.find_log_lines("assigned")) == 1
