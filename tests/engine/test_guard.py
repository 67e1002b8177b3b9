import numpy as np
import pytest
from sklearn.metrics import average_precision_score

from streamlogit.engine.columns import take_rows
from streamlogit.offline.simulation.simulator import simulate_payments
from tests.support.engines import (
    DAY,
    create_labels,
    create_payment_engine,
    parse_payment_events,
    run_with_chargebacks,
)

PAYMENTS = simulate_payments(200_000, shift=False)
BEFORE, DURING, AFTER = slice(0, 120_000), slice(120_000, 140_000), slice(140_000, None)


def compute_precision(scores):
    return average_precision_score(PAYMENTS.fraud[AFTER], scores)


@pytest.fixture(scope="module")
def clean_precision():
    engine = create_payment_engine()
    return compute_precision(
        engine.decide(parse_payment_events(engine, PAYMENTS), explain=False).scores[AFTER]
    )


@pytest.mark.parametrize("policy", [{}, {"policy": "budget", "value": 0.01}])
@pytest.mark.parametrize("delay", [0, DAY])
def test_inverted_labels_are_undone_and_stop_learning(policy, delay):
    engine = create_payment_engine(threshold=policy, labels={"wait": "2d"})
    events = parse_payment_events(engine, PAYMENTS)
    events.labels[DURING] ^= 1
    decisions = engine.decide(events, label_delay=delay, explain=False)
    stats = engine.get_statistics()
    assert (stats.guard_trips, stats.guard_tripped, stats.frozen) == (1, True, True)
    assert np.count_nonzero(decisions.scores[DURING] > 0.5) < 2000
    assert np.mean(decisions.scores[AFTER] > 0.5) < 0.02
    assert compute_precision(decisions.scores[AFTER]) > 0.5


def test_false_fraud_reports_are_caught_when_they_are_the_only_labels():
    engine = create_payment_engine(labels={"wait": "7d", "unlabelled": "negative"})
    reported = PAYMENTS.fraud.copy()
    reported[DURING] = True
    timed = PAYMENTS._replace(chargeback_times=PAYMENTS.columns["time"] + DAY)
    _, flags, _ = run_with_chargebacks(engine, timed, blocking=True, reported=reported)
    assert engine.get_statistics().guard_trips == 1
    assert flags[-30_000:].mean() < 0.02


def test_payments_that_a_poisoned_model_blocked_do_not_poison_it_again():
    engine = create_payment_engine(labels={"wait": "7d", "unlabelled": "negative"})
    events, ids = parse_payment_events(engine, PAYMENTS, labelled=False), PAYMENTS.columns["id"]
    flags = []
    for start in range(0, events.row_count, 2000):
        rows = slice(start, start + 2000)
        flags.append(engine.decide(take_rows(events, rows), explain=False).flags)
        if start == 60_000:
            earlier = engine.capture()
            engine.apply_labels(create_labels(ids[rows], 1))
        engine.apply_labels(create_labels(ids[rows][PAYMENTS.fraud[rows] & ~flags[-1]], 1))
        if engine.get_statistics().guard_tripped:
            engine.rollback(earlier)
            engine.resume()
    assert engine.get_statistics().guard_trips == 1
    assert np.mean(flags[-50:], axis=1).max() < 0.05


def test_without_the_guard_the_same_labels_block_everyone():
    engine = create_payment_engine(model={"guard": False})
    events = parse_payment_events(engine, PAYMENTS)
    events.labels[DURING] ^= 1
    assert engine.decide(events, explain=False).flags[DURING].mean() > 0.9


@pytest.mark.parametrize("share", [0.3, 0.9])
@pytest.mark.parametrize("delay", [0, DAY])
def test_a_real_attack_does_not_trip_it(share, delay):
    engine = create_payment_engine(labels={"wait": "2d"})
    events = parse_payment_events(engine, PAYMENTS)
    attack = DURING.start + np.flatnonzero(np.random.default_rng(0).random(20_000) < share)
    events.numbers[attack, 0] = events.amounts[attack] = 1.0
    events.labels[attack] = 1
    flags = engine.decide(events, label_delay=delay, explain=False).flags
    assert engine.get_statistics().guard_trips == 0
    assert flags[attack[-1000:]].mean() > 0.9


def test_a_new_fraud_pattern_does_not_trip_it():
    engine = create_payment_engine(labels={"wait": "7d", "unlabelled": "negative"})
    run_with_chargebacks(engine, simulate_payments(200_000), blocking=True)
    assert engine.get_statistics().guard_trips == 0


@pytest.mark.parametrize("guard", [False, True])
def test_a_rollback_and_resume_are_as_good_as_never_being_poisoned(guard, clean_precision):
    engine = create_payment_engine(model={"guard": guard})
    events = parse_payment_events(engine, PAYMENTS)
    events.labels[DURING] ^= 1
    engine.decide(take_rows(events, BEFORE), explain=False)
    earlier = engine.capture()
    last_model = engine.decide(take_rows(events, DURING), explain=False).models[-1]
    engine.rollback(earlier)
    engine.resume()
    decisions = engine.decide(take_rows(events, AFTER), explain=False)
    assert decisions.models[0] > last_model
    assert compute_precision(decisions.scores) > clean_precision - 0.02
    assert not engine.get_statistics().frozen


def test_labels_that_were_rolled_back_leave_no_trace_and_can_be_sent_again():
    poisoned, clean = (
        create_payment_engine(labels={"wait": "60d"}, model={"guard": False}) for _ in "ab"
    )
    events = parse_payment_events(clean, PAYMENTS, labelled=np.arange(200_000) < 20_000)
    for engine in (poisoned, clean):
        engine.decide(take_rows(events, slice(0, 30_000)), explain=False)
    earlier, ids = poisoned.capture(), range(20_001, 30_001)
    poisoned.apply_labels(create_labels(ids, 1))
    poisoned.apply_labels(create_labels(ids, 1, poisoned.clock + 60))
    poisoned.rollback(earlier)
    rest, scores = take_rows(events, slice(30_000, 40_000)), []
    for engine in (poisoned, clean):
        engine.apply_labels(create_labels(ids, PAYMENTS.fraud[20_000:30_000]))
        scores.append(engine.decide(rest, explain=False).scores)
    assert np.array_equal(*scores)


def test_a_frozen_model_does_not_change():
    engine = create_payment_engine()
    events = parse_payment_events(engine, PAYMENTS)
    engine.decide(take_rows(events, slice(0, 5000)))
    engine.freeze()
    assert set(engine.decide(take_rows(events, slice(5000, 9000))).models) == {5000}
    assert engine.get_statistics().labels["discarded"] == 4000
