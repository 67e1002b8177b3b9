"""Tests that deleted topics and deleted group offsets lose nothing and repeat nothing."""

import pytest

from benchmarks.harness.polling import wait_until
from tests.support.traffic import compute_scores, create_payments, get_scores


def test_recreated_source_topics_are_read_from_their_start(deploy, kafka):
    detector, events = deploy(partitions=2, labels=True), create_payments(1100, labelled=False)
    detector.send_records(events[:100])
    detector.send_records([{"id": index, "label": 0} for index in range(50)], detector.labels)
    worker = detector.start_worker()
    worker.wait_for_metric("labels_total", 50, outcome="matched")
    worker.wait_for_metric("events_total", 100)
    worker.stop()

    # The new events topic has fewer partitions and has grown past the old offsets.
    for topic in detector.events, detector.labels:
        kafka.delete_topic(topic)
        kafka.create_topic(topic)
    detector.send_records(events[100:400], producer=detector.create_producer())
    worker = detector.start_worker()
    worker.wait_for_metric("events_total", 300)
    label = {"id": 399, "label": 1}
    detector.send_records([label], detector.labels, producer=detector.create_producer())
    worker.wait_for_metric("labels_total", 51, outcome="matched")
    topics = {line["topic"] for line in worker.find_log_lines("was recreated")}
    assert topics == {detector.events, detector.labels}

    kafka.delete_topic(detector.events)
    kafka.create_topic(detector.events)
    detector.send_records(events[400:], producer=detector.create_producer())
    detector.read_decisions(len(events))
    assert worker.get_metric("source_resets_total") == 3


def test_deleted_output_topics_are_created_again(deploy, kafka):
    detector, events = deploy(), create_payments(200)
    detector.send_records(events[:100])
    worker = detector.start_worker()
    worker.wait_for_metric("events_total", 100)
    kafka.delete_topic(detector.flags)
    kafka.delete_topic(detector.dead_letters)
    detector.send_records([b"{", *events[100:]])
    worker.wait_for_metric("events_total", 200)
    assert sorted(detector.read_decisions(100)) == list(range(100, 200))
    assert len(detector.read_records(detector.dead_letters, 1)) == 1


@pytest.mark.parametrize("delivery", ["exactly_once", "at_least_once"])
def test_deleted_group_offsets_repeat_no_decision(deploy, kafka, delivery):
    detector, events = deploy(kafka={"delivery": delivery}), create_payments(2100)
    detector.send_records(events[:2000])
    worker = detector.start_worker()
    worker.wait_for_metric("events_total", 2000)
    worker.kill()
    wait_until(lambda: kafka.delete_group(detector.name), "the group to be deleted")

    status = detector.get_status()
    assert (status["model"]["events"], status["lag"]) == (2000, {detector.events: 0})
    detector.send_records(events[2000:])
    detector.start_worker()
    assert get_scores(detector.read_decisions(2100)) == compute_scores(detector.config, events)
