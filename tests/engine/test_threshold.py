import numpy as np
import pytest

from streamlogit.config.model import ThresholdConfig
from streamlogit.engine.columns import take_rows
from streamlogit.offline.simulation.simulator import simulate_payments
from tests.support.engines import (
    DAY,
    create_engine,
    create_payment_engine,
    parse_event_columns,
    parse_payment_events,
)

STEADY = simulate_payments(300_000, shift=False)


@pytest.mark.parametrize("share", [0.002, 0.02, 0.3])
def test_budget_flags_its_share(share):
    engine = create_payment_engine(threshold={"policy": "budget", "value": share})
    flags = engine.decide(parse_payment_events(engine, STEADY), explain=False).flags
    for part in np.split(flags[60_000:], 2):
        assert part.mean() == pytest.approx(share, rel=0.1)


@pytest.mark.parametrize("share", [0.002, 0.05])
@pytest.mark.parametrize("delay", [0, 3 * DAY])
def test_false_positive_rate_flags_its_share_of_legitimate_events(share, delay):
    policy = {"policy": "false_positive_rate", "value": share}
    engine = create_payment_engine(threshold=policy, labels={"wait": "7d"})
    flags = engine.decide(
        parse_payment_events(engine, STEADY), label_delay=delay, explain=False
    ).flags
    assert flags[100_000:][~STEADY.fraud[100_000:]].mean() == pytest.approx(share, rel=0.1)


def test_budget_follows_drift_and_holds_through_ties():
    random = np.random.default_rng(0)
    kinds = random.binomial(3, np.linspace(0.05, 0.7, 200_000))
    engine = create_engine(
        features={"categories": ["k"]}, threshold={"policy": "budget", "value": 0.05}
    )
    labels = np.where(np.arange(len(kinds)) < 20_000, random.random(len(kinds)) < kinds / 4, -1)
    events = parse_event_columns(engine, {"k": kinds})._replace(labels=labels.astype(np.int8))
    flags = engine.decide(events, explain=False).flags
    for part in np.split(flags[40_000:], 4):
        assert part.mean() == pytest.approx(0.05, rel=0.1)


def test_cost_flags_when_the_expected_loss_exceeds_a_false_alarm_and_counts_the_money():
    engine = create_payment_engine(threshold={"policy": "cost", "value": 20})
    decisions = engine.decide(parse_payment_events(engine, STEADY), explain=False)
    amounts, flags, fraud = STEADY.columns["amount"], decisions.flags, STEADY.fraud
    assert np.array_equal(flags, decisions.ready & (decisions.scores * amounts >= 20))
    stats = engine.get_statistics()
    assert stats.money["caught"] == pytest.approx(amounts[flags & fraud].sum())
    assert stats.money["missed"] == pytest.approx(amounts[~flags & fraud].sum())
    assert stats.money["false_alarm_cost"] == 20 * stats.confusion["false_positive"]
    assert stats.confusion["false_positive"] == np.count_nonzero(flags & ~fraud)
    assert stats.expected_positives == pytest.approx(decisions.scores[decisions.ready].sum())


def test_a_new_threshold_applies_from_the_next_event():
    engine = create_payment_engine()
    events = parse_payment_events(engine, STEADY)
    engine.decide(take_rows(events, slice(0, 20_000)))
    engine.set_threshold(ThresholdConfig("fixed", 0.01))
    decisions = engine.decide(take_rows(events, slice(20_000, 25_000)))
    assert np.array_equal(decisions.flags, decisions.scores >= 0.01)
