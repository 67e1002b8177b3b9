import time

import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import average_precision_score
from threadpoolctl import threadpool_limits

from streamlogit.offline.simulation.attacks import ACCOUNT_TAKEOVER, CARD_TESTING, RING
from streamlogit.offline.simulation.simulator import FEATURES, GIFT_CARDS, simulate_payments


def test_seed_determines_payments():
    assert simulate_payments(500, seed=1).records() == simulate_payments(500, seed=1).records()
    assert simulate_payments(500, seed=1).records() != simulate_payments(500, seed=2).records()


@pytest.mark.parametrize("count", [0, 1, 50, 20_000])
@pytest.mark.parametrize("days", [0.1, 45.5, 400])
def test_times_are_sorted_and_within_span(count, days):
    end = time.time()
    times = simulate_payments(count, days, end=end).columns["time"]
    assert len(times) == count
    assert (np.diff(times) >= 0).all()
    assert ((times > end - days * 86400 - 1) & (times < end + 1)).all()


def test_records_have_ten_features_and_optional_labels():
    payments = simulate_payments(2000)
    fields = [name for names in FEATURES.values() for name in names]
    assert len(fields) == 10
    assert set(payments.records(slice(1))[0]) == {"id", "time", *fields}
    labels = [record["label"] for record in payments.records(labelled=True)]
    assert labels == payments.fraud.astype(int).tolist()


def test_fraud_rate_is_constant_and_pattern_shifts_at_midpoint():
    payments = simulate_payments(200_000)
    assert np.allclose(payments.fraud.reshape(5, -1).mean(axis=1), 0.01, rtol=0.2)
    is_gift_card = payments.kinds == GIFT_CARDS
    assert not is_gift_card[:95_000].any()
    assert is_gift_card[100_000:].sum() > 0.4 * payments.fraud[100_000:].sum()
    assert GIFT_CARDS not in simulate_payments(20_000, shift=False).kinds


def test_chargebacks_are_delayed_and_exclude_blocked_payments():
    payments = simulate_payments(20_000)
    blocked = np.arange(20_000) % 2 == 0
    rows = payments.chargebacks(blocked)
    assert set(rows) == set(np.flatnonzero(payments.fraud & ~blocked))
    assert (np.diff(payments.chargeback_times[rows]) >= 0).all()
    delay_days = (payments.chargeback_times - payments.columns["time"])[rows] / 86400
    assert 1 <= delay_days.min() < delay_days.max() <= 5


def test_fraud_is_learnable_but_not_separable():
    payments = simulate_payments(60_000, shift=False)
    numbers = np.column_stack([payments.columns[name] for name in FEATURES["numbers"]])
    model = HistGradientBoostingClassifier(max_depth=3, max_iter=50, random_state=0)
    with threadpool_limits(1):  # on a busy machine, threads make it fifty times slower
        model.fit(numbers[:40_000], payments.fraud[:40_000])
        scores = model.predict_proba(numbers[40_000:])[:, 1]
    assert 0.2 < average_precision_score(payments.fraud[40_000:], scores) < 0.9


@pytest.mark.parametrize("count", [0, 1, 50, 5000])
def test_attacks_preserve_time_order_and_ids(count):
    columns = simulate_payments(count, attacks=True).columns
    assert (np.diff(columns["time"]) >= 0).all()
    assert columns["id"].tolist() == list(range(1, count + 1))


def test_attacks_are_visible_in_devices_and_locations():
    payments = simulate_payments(60_000, attacks=True)
    frame = pd.DataFrame(payments.columns).assign(kind=payments.kinds)
    assert (payments.chargeback_times > frame.time).equals(frame.kind > 0)
    frame["card_count"] = frame.groupby("device").card.transform("nunique")
    changes = frame.groupby("card")[["time", "latitude", "longitude"]].diff()
    frame["speed"] = np.hypot(changes.latitude, changes.longitude) / changes.time
    by_kind = frame.groupby("kind")
    assert (
        by_kind.card_count.median()[[CARD_TESTING, RING]].min() > 5 * by_kind.card_count.median()[0]
    )
    assert by_kind.speed.quantile(0.8)[ACCOUNT_TAKEOVER] > 100 * by_kind.speed.quantile(0.8)[0]
