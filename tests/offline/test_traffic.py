from collections import Counter

import numpy as np

from streamlogit.config import parse_config
from streamlogit.offline.simulation.simulator import simulate_payments
from streamlogit.offline.simulation.traffic import (
    LABELLED_MAIL_COUNT,
    TrafficFaults,
    generate_mail_traffic,
    generate_payment_traffic,
)

PAYMENTS = simulate_payments(60_000, days=120)
TIMES = PAYMENTS.columns["time"]


def collect_records(bursts):
    bursts = list(bursts)
    labels = [label for burst in bursts for label in burst.labels]
    return labels, [event for burst in bursts for event in burst.events]


def test_clean_traffic_has_each_payment_and_due_chargeback_once():
    labels, events = collect_records(generate_payment_traffic(PAYMENTS, 1000))
    assert events == PAYMENTS.records()
    due_rows = np.flatnonzero(PAYMENTS.chargeback_times <= TIMES[-1])
    assert sorted(label["id"] - 1 for label in labels) == due_rows.tolist()


def test_faulty_traffic_has_every_fault():
    bursts = list(generate_payment_traffic(PAYMENTS, 500, TrafficFaults(), "taken"))
    labels, events = collect_records(bursts)
    assert 200 < Counter(Counter(event["id"] for event in events).values())[2] < 400
    assert 0 < sum(event["time"] != TIMES[event["id"] - 1] for event in events) < 20
    assert 60 < sum(event["taken"] == "block" for event in events) < 200
    assert all(label["label"] == PAYMENTS.fraud[label["id"] - 1] for label in labels)
    delay_days = np.array([label["time"] - TIMES[label["id"] - 1] for label in labels]) / 86400
    assert (delay_days < 0.3).sum() > 50 and delay_days.max() > 14
    assert 0.6 < sum(label["label"] for label in labels) / PAYMENTS.fraud.sum() < 0.85
    label_counts = [len(burst.labels) for burst in bursts]
    assert not any(label_counts[36:42]) and label_counts[42] == max(label_counts)


def test_blocked_payments_are_labelled_only_by_review():
    blocked = np.ones(len(TIMES), bool)
    labels, _ = collect_records(
        generate_payment_traffic(PAYMENTS, 1000, TrafficFaults(), blocked=blocked)
    )
    assert labels and all(label["time"] - TIMES[label["id"] - 1] < 86400 for label in labels)


def test_users_report_only_some_wrong_mail_decisions():
    settings = parse_config({"name": "spam", "features": {"email": "raw"}}).settings
    flags, is_spam = np.arange(1500) % 2 == 0, np.zeros(1500, bool)
    labels, events = collect_records(
        generate_mail_traffic(1500, 50, settings, TrafficFaults(), flags, is_spam)
    )
    assert sum("label" in event for event in events) == LABELLED_MAIL_COUNT
    rows = np.array([label["id"] - 1 for label in labels])
    assert (flags[rows] != is_spam[rows]).all()
    assert 0.15 < is_spam[rows].sum() / (is_spam & ~flags)[LABELLED_MAIL_COUNT:].sum() < 0.45
