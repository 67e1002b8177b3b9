import numpy as np
import pytest

from streamlogit.engine.batch import ACTIONS, NO_LABEL
from streamlogit.engine.engine import Engine
from streamlogit.offline.simulation.simulator import simulate_payments
from tests.support.engines import (
    DAY,
    create_engine,
    create_labels,
    create_payment_engine,
    parse_events,
    parse_payment_events,
    reopen_engine,
    run_with_chargebacks,
)

START = 1_700_000_000


def create_waiting_engine(unlabelled="ignore", **labels):
    return create_engine(
        events={"time": "time"},
        features={"categories": ["kind"], "entities": ["card"]},
        labels={"wait": "7d", "unlabelled": unlabelled, **labels},
    )


def send_events(engine, *rows, day=0):
    rows = [{"time": START + day * DAY, "kind": "usual", **row} for row in rows]
    return engine.decide(parse_events(engine, rows))


def advance_clock(engine, day):
    send_events(engine, *[{"kind": "filler"}] * 20, day=day)


def score_event(engine, **row):
    return engine.score(parse_events(engine, [{"time": engine.clock, **row}])).scores[0]


def get_outcomes(engine):
    return {outcome: count for outcome, count in engine.get_statistics().labels.items() if count}


def test_a_late_label_trains_as_an_immediate_one():
    late, prompt = create_waiting_engine(), create_waiting_engine()
    send_events(prompt, {"id": 7, "card": "c", "label": 1}, *[{"card": "c"}] * 5)
    send_events(late, {"id": 7, "card": "c"}, *[{"card": "c"}] * 5)
    late.apply_labels(create_labels(["7"], 1))
    # The card's profile has moved on, so only a new card has the features that were stored.
    assert score_event(late, kind="usual", card="new") == score_event(
        prompt, kind="usual", card="new"
    )
    assert late.get_statistics().examples_learned == 1


def test_a_correction_wins_and_counts_once():
    engine = create_waiting_engine()
    send_events(engine, {"id": "m"})
    engine.apply_labels(create_labels(["m"], 1))
    assert score_event(engine, kind="usual") > 0.5
    engine.apply_labels(create_labels(["m"], 0))
    corrected = score_event(engine, kind="usual")
    engine.apply_labels(create_labels(["m", "m"], 0))
    assert score_event(engine, kind="usual") == corrected < 0.5
    assert get_outcomes(engine) == {"matched": 1, "corrected": 1, "repeated": 2}
    assert engine.get_statistics().examples_learned == 1


def test_an_early_label_waits_for_its_event_and_never_reaches_its_score():
    engine = create_waiting_engine()
    engine.apply_labels(create_labels(["e", "e"], 1))
    assert engine.get_statistics().labels_pending == 1
    assert send_events(engine, {"id": "e"}).scores[0] == 0.5
    assert get_outcomes(engine) == {"matched": 1, "early": 1, "repeated": 1}
    assert (engine.get_statistics().examples_learned, engine.get_statistics().labels_pending) == (
        1,
        0,
    )


def test_expired_and_unknown_labels_are_counted():
    engine = create_waiting_engine()
    send_events(engine, {"id": "old"})
    engine.apply_labels(create_labels(["never"], 1))
    advance_clock(engine, 8)
    engine.apply_labels(create_labels(["old"], 1))
    assert get_outcomes(engine) == {"expired": 1, "unknown": 1}
    assert engine.get_statistics().examples_learned == 0


def test_a_label_goes_to_the_newest_event_with_its_id():
    engine = create_waiting_engine()
    send_events(engine, {"id": 1, "kind": "older"}, {"id": 1, "kind": "newer"}, {}, {})
    engine.apply_labels(create_labels([1], 1))
    assert score_event(engine, kind="newer") > score_event(engine, kind="older")
    assert engine.get_statistics().repeated_ids == 1


def test_timed_labels_take_effect_in_time_order_when_the_clock_reaches_them():
    engine, days = create_waiting_engine(), np.random.default_rng(0).uniform(0.1, 6, 3000)
    send_events(engine, *[{"id": index} for index in range(3000)])
    engine.apply_labels(create_labels(range(3000), 1, START + days * DAY))
    for day in range(7):
        advance_clock(engine, day)
        assert engine.get_statistics().examples_learned == np.count_nonzero(days <= day)


def test_no_event_expires_while_its_label_may_be_unread():
    engine = create_waiting_engine("negative")
    engine.set_label_watermark(START + DAY)
    send_events(engine, {"id": "fraud"}, {"id": "legitimate"})
    advance_clock(engine, 10)
    assert get_outcomes(engine) == {}
    engine.apply_labels(create_labels(["fraud"], 1, START + 5 * DAY))
    engine.set_label_watermark(START + 10 * DAY)
    assert get_outcomes(engine) == {"matched": 1, "assumed": 1}
    assert engine.get_statistics().examples_learned == 2


def test_a_report_reaches_the_weights_at_once():
    engine = create_waiting_engine("negative")
    send_events(engine, *[{"id": index} for index in range(1000)])
    engine.apply_labels(create_labels(range(10), 1))
    assert engine.get_statistics().examples_learned == 10
    assert score_event(engine, kind="usual") > 0.5


@pytest.mark.parametrize("delay", [0, DAY, 7 * DAY])
def test_a_fully_labelled_stream_learns_nothing_from_silence(delay):
    payments, runs = simulate_payments(20_000, days=30), []
    for unlabelled in ("ignore", "negative"):
        engine = create_payment_engine(labels={"wait": "7d", "unlabelled": unlabelled})
        runs.append(engine.decide(parse_payment_events(engine, payments), label_delay=delay).scores)
    assert np.array_equal(*runs)


def test_an_event_with_no_id_is_not_assumed_negative():
    engine = create_waiting_engine("negative")
    send_events(engine, {"id": 1}, {})
    advance_clock(engine, 8)
    assert get_outcomes(engine) == {"assumed": 1, "unobserved": 1}


@pytest.mark.parametrize("timing", ["in_event", "before", "after"])
@pytest.mark.parametrize(("action", "outcome"), [("block", "blocked"), ("allow", "assumed")])
def test_an_action_overrides_flags_block(timing, action, outcome):
    engine = create_engine(
        events={"time": "time", "action": "taken"},
        features={"categories": ["kind"]},
        labels={"wait": "7d", "unlabelled": "negative"},
    )
    send_events(engine, *[{"kind": "bad", "label": 1}, *[{"label": 0}] * 9] * 20)
    record = create_labels(["e"], NO_LABEL, actions=ACTIONS.index(action))
    event = {"id": "e", "kind": "bad" if action == "allow" else "usual"}
    if timing == "before":
        engine.apply_labels(record)
    flagged = send_events(
        engine, event | {"taken": action if timing == "in_event" else None}
    ).flags[0]
    if timing == "after":
        engine.apply_labels(record)
    advance_clock(engine, 8)
    assert flagged == (action == "allow")
    assert get_outcomes(engine) == {"matched": 200, outcome: 1}


def test_a_change_of_fields_keeps_the_waiting_events():
    def create_settings(**features):
        tables = {"events": {"time": "time"}, "labels": {"wait": "7d", "unlabelled": "ignore"}}
        return create_engine(features=features, **tables).settings

    before = create_settings(
        numbers=["amount", "a", "b"], categories=["kind"], text=["old", "memo"]
    )
    after = create_settings(
        numbers=["b", "c", "amount"], entities=["card"], categories=["kind"], text=["memo", "new"]
    )
    rows = [
        {"id": i, "a": 1, "b": i, "old": "x" * i, "memo": f"word{i % 7} y"} for i in range(3000)
    ]
    changed, expected = Engine(before), Engine(after)
    for engine in (changed, expected):
        send_events(engine, *rows)
    changed = reopen_engine(changed, after)
    for engine in (changed, expected):
        engine.apply_labels(create_labels(range(3000), np.arange(3000) % 7 == 0))
    assert changed.get_statistics().examples_learned == 3000
    assert score_event(changed, b=5, memo="word0") == score_event(expected, b=5, memo="word0")


def test_changing_labels_that_have_not_arrived_changes_no_score():
    payments, runs = simulate_payments(30_000, days=30), []
    times = payments.columns["time"]
    for flipped in (False, True):
        engine = create_payment_engine(labels={"wait": "7d"})
        events = parse_payment_events(engine, payments)
        events.labels[15_000:] ^= flipped
        runs.append(engine.decide(events, label_delay=7 * DAY).scores)
    unaware = times < times[15_000] + 7 * DAY
    assert np.array_equal(runs[0][unaware], runs[1][unaware])
    assert not np.array_equal(runs[0], runs[1])


@pytest.mark.parametrize("blocking", [False, True])
def test_scores_are_true_probabilities_when_only_frauds_are_reported(blocking):
    payments = simulate_payments(600_000, days=120, shift=False)
    labels = {"wait": "7d", "unlabelled": "negative", "flags_block": blocking}
    scores, _, ready = run_with_chargebacks(
        create_payment_engine(labels=labels), payments, blocking
    )
    day = (payments.columns["time"] - payments.columns["time"][0]) / DAY
    assert ready[day >= 8].all()
    for start in range(8, 120, 14):
        rows = (day >= start) & (day < start + 14)
        assert scores[rows].mean() == pytest.approx(payments.fraud[rows].mean(), rel=0.15)


def test_months_of_blocking_neither_unlearn_fraud_nor_grow_false_alarms():
    payments = simulate_payments(1_500_000, days=360, shift=False)
    engine = create_payment_engine(labels={"wait": "7d", "unlabelled": "negative"})
    _, flags, _ = run_with_chargebacks(engine, payments, blocking=True)
    quarters = zip(np.split(flags, 4), np.split(payments.fraud, 4), strict=True)
    caught, false_alarms = zip(*((f[y].mean(), f[~y].mean()) for f, y in quarters), strict=True)
    assert caught[3] > caught[1] - 0.02 > 0.5
    assert false_alarms[3] < 1.15 * false_alarms[1]
    assert engine.get_statistics().labels["blocked"] > 5000


def test_a_false_alarm_is_unlearned_although_it_is_blocked():
    engine = create_waiting_engine("negative", wait="1d")
    history = [{"kind": "once bad", "label": 1}, *[{"label": 0}] * 9]
    send_events(engine, *history * 100)
    kinds = "once bad", "usual"
    flagged = [
        send_events(
            engine, *[{"id": f"{day}-{i}", "kind": kinds[i % 10 > 0]} for i in range(500)], day=day
        ).flags[0]
        for day in range(1, 90)
    ]
    assert flagged[0] and not any(flagged[-10:])
