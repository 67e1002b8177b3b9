import numpy as np
import pytest

from streamlogit.engine.columns import take_rows
from streamlogit.engine.pipeline.state import DUPLICATE_WINDOW_SIZE
from streamlogit.offline.simulation.simulator import simulate_payments
from tests.support.engines import (
    DAY,
    create_engine,
    create_labels,
    create_payment_engine,
    parse_event_columns,
    parse_events,
    parse_payment_events,
    reopen_engine,
)

PAYMENTS = simulate_payments(20_000)
NEGATIVE = {"wait": "7d", "unlabelled": "negative"}


@pytest.mark.parametrize("tables", [{}, {"labels": NEGATIVE}], ids=["no_labels", "labels"])
def test_a_duplicate_gets_the_first_decision_and_changes_nothing(tables):
    clean, repeated = (create_payment_engine(**tables) for _ in range(2))
    events, rng = parse_payment_events(clean, PAYMENTS), np.random.default_rng(0)
    copies = rng.integers(events.row_count, size=5000)
    positions = np.r_[np.arange(events.row_count), copies + rng.uniform(0.1, 500, 5000)]
    order = np.argsort(positions)
    rows = np.r_[np.arange(events.row_count), copies][order]
    expected, actual = clean.decide(events), repeated.decide(take_rows(events, rows))
    assert np.array_equal(actual.duplicates, order >= events.row_count)
    for column in ("scores", "flags", "thresholds", "models", "ready"):
        assert np.array_equal(getattr(actual, column), getattr(expected, column)[rows])
    assert actual.reasons == {i: expected.reasons[rows[i]] for i in np.flatnonzero(actual.flags)}
    assert (actual.flags & actual.duplicates).any()
    assert repeated.get_digest() == clean.get_digest()
    assert repeated.get_statistics().duplicates == 5000


def test_a_duplicate_gets_the_first_class_probabilities():
    engine = create_engine(features={"categories": ["kind"]}, model={"classes": ["a", "b", "c"]})
    events = parse_events(
        engine, [{"id": i, "kind": i % 3, "label": "abc"[i % 3]} for i in range(50)]
    )
    first, second = engine.decide(events), reopen_engine(engine).decide(events)
    assert second.duplicates.all()
    assert np.array_equal(first.probabilities, second.probabilities)


def test_without_labels_the_window_is_a_number_of_events():
    engine, ids = create_engine(features={"numbers": ["x"]}), np.arange(DUPLICATE_WINDOW_SIZE + 1)
    events = parse_event_columns(engine, {"id": ids, "x": ids})
    engine.decide(events)
    assert engine.decide(take_rows(events, np.array([1, 0]))).duplicates.tolist() == [True, False]
    assert engine.get_statistics().waiting_events == 0


def test_an_event_with_other_values_supersedes_the_earlier_one():
    engine = create_engine(events={"time": "time"}, features={"numbers": ["x"]}, labels=NEGATIVE)
    rows = [{"id": "e", "x": x, "time": 1.7e9} for x in (1, 1_000_000.01, 1_000_000.02)]
    assert not engine.decide(parse_events(engine, rows)).duplicates.any()
    engine.apply_labels(create_labels(["e"], 1))
    engine.decide(parse_events(engine, [{"time": 1.7e9 + 8 * DAY}] * 20))
    statistics = engine.get_statistics()
    assert (statistics.labels["superseded"], statistics.labels["assumed"]) == (2, 0)
    assert (statistics.repeated_ids, statistics.examples_learned) == (2, 1)


def test_a_label_that_only_the_duplicate_carries_is_learned():
    engine = create_engine(features={"numbers": ["x"]}, labels={"wait": "1d"})
    rows = [{"id": 1, "x": 1}, *[{"id": 1, "x": 1, "label": 1}] * 2]
    assert engine.decide(parse_events(engine, rows)).duplicates.tolist() == [False, True, True]
    assert engine.get_statistics().examples_learned == 1


def test_a_warm_start_learns_nothing_twice_however_long_the_overlap():
    warm, continuous = (create_payment_engine(labels=NEGATIVE) for _ in range(2))
    events = parse_payment_events(warm, PAYMENTS)
    warm.decide(take_rows(events, slice(0, 15_000)))
    warm.begin_warm_start()
    actual, expected = warm.decide(events).scores, continuous.decide(events).scores
    assert np.array_equal(actual[15_000:], expected[15_000:])
