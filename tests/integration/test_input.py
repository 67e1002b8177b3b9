"""Tests compressed, transactional, compacted and invalid input on Kafka."""

import json
import math
import time

import msgspec
from confluent_kafka import TopicPartition
from sklearn.metrics import roc_auc_score

from benchmarks.harness.polling import wait_until
from streamlogit.offline.simulation.mail_simulator import simulate_mail
from tests.support.traffic import PROFILED, compute_scores, create_payments, get_scores

CODECS = ("none", "gzip", "snappy", "lz4", "zstd")


def test_every_codec_is_read_and_aborted_input_is_not(deploy):
    detector = deploy(**PROFILED)
    events = create_payments(900)
    for index, codec in enumerate(CODECS):
        compressing = detector.create_producer(**{"compression.type": codec})
        detector.send_records(events[100 * index : 100 * index + 100], producer=compressing)
    writer = detector.create_producer(**{"transactional.id": f"{detector.name}-writer"})
    writer.init_transactions(60)
    for committed_events in events[500:600], events[600:700]:
        writer.begin_transaction()
        detector.send_records(create_payments(50, first=5000), producer=writer)
        writer.abort_transaction(60)
        writer.begin_transaction()
        detector.send_records(committed_events, producer=writer)
        writer.commit_transaction(60)

    writer.begin_transaction()
    detector.send_records(create_payments(50, first=6000), producer=writer)
    detector.send_records(events[700:800])
    worker = detector.start_worker()
    worker.wait_for_metric("events_total", 700)  # An open transaction blocks all later records.
    wait_until(lambda: worker.get_metric("consumer_lag_records") == 150, "lag to include them")
    assert detector.get_status()["lag"] == {detector.events: 150}
    writer.abort_transaction(60)
    detector.send_records(events[800:])
    assert get_scores(detector.read_decisions(900)) == compute_scores(detector.config, events)
    worker.wait_for_metric("consumer_lag_records", 0)


def test_invalid_records_become_dead_letters_and_processing_continues(deploy):
    detector = deploy()
    events = create_payments(6000)
    detector.send_records(events[:10])
    bad = {b"\xc1": "malformed", b'{"id": 1, "amo': "malformed", b"[1, 2]": "not_an_object"}
    detector.send_records([*bad, None], key=b"key", headers=[("trace", b"abc")])
    detector.send_records(events[10:20], headers=[(b"\xff\xfe", b"not UTF-8")])
    detector.send_records(events[20:3000])
    amounts = [5e19, 1e-30, -1, math.nan, math.inf]
    detector.send_records(
        {"id": f"odd{index}", "amount": amount, "label": 1} for index, amount in enumerate(amounts)
    )
    detector.send_records(events[3000:])
    worker = detector.start_worker()
    wait_until(
        lambda: worker.get_metric("events_total") + worker.get_metric("dead_letters_total") == 6008,
        "each record to be decided or rejected",
    )
    assert worker.get_metric("null_records_total") == 1
    assert worker.get_metric("dead_letters_total", cause="malformed") == 2

    rejected_count = int(worker.get_metric("dead_letters_total"))
    dead_letter_records = detector.read_records(detector.dead_letters, rejected_count)
    assert len(dead_letter_records) == rejected_count
    for offset, dead_letter, (value, cause) in zip(
        range(10, 13), dead_letter_records, bad.items(), strict=False
    ):
        headers = {name: text.decode() for name, text in dead_letter.headers()}
        assert (dead_letter.key(), dead_letter.value()) == (b"key", value)
        assert headers.pop("streamlogit.detail")
        assert headers == {
            "trace": "abc",
            "streamlogit.topic": detector.events,
            "streamlogit.partition": "0",
            "streamlogit.offset": str(offset),
            "streamlogit.cause": cause,
        }
    assert all(
        json.loads(dead_letter.value())["id"].startswith("odd")
        for dead_letter in dead_letter_records[3:]
    )

    scores, expected_scores = (
        get_scores(detector.read_decisions(6008 - rejected_count)),
        compute_scores(detector.config, events),
    )
    assert all(0 <= score <= 1 for score in scores.values())
    later, truth = range(3000, 6000), [event["label"] for event in events[3000:]]
    aucs = [
        roc_auc_score(truth, [run_scores[index] for index in later])
        for run_scores in (scores, expected_scores)
    ]
    assert aucs[0] > aucs[1] - 0.002 > 0.95


def test_msgpack_on_a_compacted_topic(deploy):
    compacted = {"cleanup.policy": "compact", "segment.ms": "100", "min.cleanable.dirty.ratio": "0"}
    detector = deploy(topic=compacted, kafka={"format": "msgpack"})
    producer = detector.create_producer()
    for event in create_payments(600):
        key = "replaced" if event["id"] % 3 else str(event["id"])
        producer.produce(detector.events, msgspec.msgpack.encode(event), key)
    producer.flush(60)
    time.sleep(0.2)  # The next record then begins a segment, and the first can be compacted.
    last = create_payments(1, first=600)
    detector.send_records([msgspec.msgpack.encode(last[0])], key="last")
    wait_until(lambda: len(detector.read_records(detector.events, 1)) == 202, "compaction")

    worker = detector.start_worker()
    remaining_events = [
        event for event in create_payments(600) if event["id"] % 3 == 0 or event["id"] == 599
    ] + last
    assert get_scores(detector.read_decisions(202)) == compute_scores(
        detector.config, remaining_events
    )
    assert detector.read_records(detector.flags, 202)[1].key() == b"3"
    assert worker.get_metric("lost_records_total") == 0


def test_retention_gap_is_logged_and_counted(deploy, kafka):
    detector = deploy()
    events = create_payments(400)
    detector.send_records(events[:100])
    worker = detector.start_worker()
    worker.wait_for_metric("events_total", 100)
    worker.stop()
    detector.send_records(events[100:])
    admin = kafka.create_admin()
    for removal in admin.delete_records([TopicPartition(detector.events, 0, 250)]).values():
        removal.result(60)

    worker = detector.start_worker()
    assert get_scores(detector.read_decisions(250)) == compute_scores(
        detector.config, events[:100] + events[250:]
    )
    (gap,) = worker.find_log_lines("a gap")
    expected_range = detector.events, 0, 100, 249
    assert (
        gap["topic"],
        gap["partition"],
        gap["first_offset"],
        gap["last_offset"],
    ) == expected_range
    assert worker.get_metric("lost_records_total") == 150


def test_no_event_expires_while_its_label_is_unread(deploy):
    label_settings = {"wait": "1h", "unlabelled": "negative", "flags_block": False}
    detector = deploy(partitions=3, labels=label_settings, **PROFILED)
    events = create_payments(5000, labelled=False)
    frauds = [{"id": event["id"], "label": 1} for event in events if event["truth"]]
    detector.send_records(events)
    # The matching labels follow several fetches of unmatched ones.
    detector.send_records([{"id": "other", "label": 0, "note": "x" * 1000}] * 8000, detector.labels)
    detector.send_records(frauds, detector.labels, key="other")
    worker = detector.start_worker()
    worker.wait_for_metric("events_total", 5000)
    worker.wait_for_metric("labels_total", len(frauds), outcome="matched")
    # Expiry was deferred while the labels were read, and catches up as further events arrive.
    detector.send_records(create_payments(100, first=5000, labelled=False))
    worker.wait_for_metric("events_total", 5100)
    wait_until(lambda: worker.get_metric("waiting_events") < 500, "the earlier events to expire")
    assert worker.get_metric("labels_total", outcome="matched") == len(frauds)
    assert worker.get_metric("labels_total", outcome="expired") == 0


def test_raw_mail_is_decided_under_its_key_and_learned_from_late_labels(deploy):
    mail = {"numbers": [], "categories": [], "email": "raw"}
    detector = deploy(labels=True, kafka={"format": "email"}, features=mail)
    messages, producer = list(simulate_mail(800)), detector.create_producer()
    worker = detector.start_worker()
    for indexes in range(500), range(500, 800):
        for index in indexes:
            producer.produce(detector.events, messages[index][0], f"m{index}")
        producer.flush(60)
        worker.wait_for_metric("events_total", indexes.stop)
        detector.send_records(
            [{"id": f"m{index}", "label": messages[index][1]} for index in indexes], detector.labels
        )
        worker.wait_for_metric("examples_learned_total", indexes.stop)
    detector.send_records([b"\xff\x00 not mail at all"], key="broken")

    scores = get_scores(detector.read_decisions(801))
    truth = [is_spam for _, is_spam in messages[500:]]
    assert roc_auc_score(truth, [scores[f"m{index}"] for index in range(500, 800)]) > 0.9
