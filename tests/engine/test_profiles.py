import numpy as np
import pytest
from sklearn.metrics import average_precision_score

from streamlogit.offline.simulation import simulator
from tests.support.engines import (
    DAY,
    create_engine,
    parse_event_columns,
    parse_events,
    parse_payment_events,
)

PAYMENTS = simulator.simulate_payments(150_000, days=60, shift=False)


def compute_precision(entities, change=lambda events: events, delay=DAY):
    features = {"numbers": ["amount"], "entities": entities}
    engine = create_engine(events=simulator.EVENTS, features=features, labels={"wait": "2d"})
    scores = engine.decide(change(parse_payment_events(engine, PAYMENTS)), label_delay=delay).scores
    return average_precision_score(PAYMENTS.fraud[50_000:], scores[50_000:])


@pytest.fixture(scope="module")
def baseline():
    return compute_precision(["card", "terminal"])


def test_naming_an_entity_catches_more(baseline):
    assert baseline > compute_precision([]) + 0.1


def test_a_stream_of_hours_gains_as_much_as_one_of_months(baseline):
    def compress_time(events):
        return events._replace(times=events.times[0] + (events.times - events.times[0]) / 500)

    assert compute_precision(["card", "terminal"], compress_time, DAY / 500) > baseline - 0.02


def test_disorder_and_extreme_values_do_no_harm(baseline):
    def corrupt_events(events):
        random = np.random.default_rng(0)
        times, amounts = (
            events.times + random.uniform(-60, 60, events.row_count),
            events.amounts.copy(),
        )
        times[random.integers(events.row_count, size=300)] = [4.1e9, 0, np.nan] * 100
        amounts[random.integers(events.row_count, size=300)] = [5e19, -1, 1e-30] * 100
        return events._replace(times=times, amounts=amounts)

    assert compute_precision(["card", "terminal"], corrupt_events) > baseline - 0.02


def test_entities_stay_under_the_cap_and_the_active_ones_stay():
    engine = create_engine(
        events={"time": "time"}, features={"entities": ["card"], "max_entities": 10_000}
    )
    cards = np.arange(1, 1_000_001)
    cards[::100] = 0
    columns = {"card": cards, "time": 1.7e9 + np.arange(len(cards)), "label": cards == 0}
    engine.decide(parse_event_columns(engine, columns))
    stats = engine.get_statistics()
    assert (stats.entities, stats.evictions, stats.guard_trips) == (10_000, 990_001 - 10_000, 0)
    rows = [{"card": card, "time": 1.7e9 + len(cards)} for card in (0, 1)]
    regular, evicted = engine.score(parse_events(engine, rows)).scores
    assert regular > 0.9 and evicted < 0.1
