"""Closed-loop streams in which only positives are reported, late, and things go wrong."""

import functools
from dataclasses import dataclass

import numpy as np
import pytest

from streamlogit.engine.batch import BLOCK, NO_ACTION
from tests.support.engines import DAY, create_engine, create_labels, parse_event_columns

START, DAY_COUNT, EVENTS_PER_DAY, STEPS_PER_DAY = 1_700_000_000, 70, 1200, 3
FAULT_DAY = 25
RATES = np.array([0.002] * 47 + [0.2, 0.85, 0.95])  # of positives, by kind
KIND_SHARES = np.r_[np.full(47, 0.96 / 47), 0.02, 0.01, 0.01]


@dataclass(frozen=True)
class Faults:
    report_rate: float = 1.0
    max_delay_days: float = 6.0
    outage_days: int = 0
    loses_labels: bool = False  # The reports of the outage never arrive.
    batch_days: int = 0  # Reports arrive together, this many days apart.
    duplicates: bool = False
    wrong_times: bool = False
    flags_block: bool = False
    external_block: bool = False
    flood_size: int = 0
    classes: bool = False
    seed: int = 0


@functools.cache
def run_stream(faults):
    """Return the engine, and each event's day, kind, label and score."""
    rng, count = np.random.default_rng(faults.seed), DAY_COUNT * EVENTS_PER_DAY
    labels = {"wait": "7d", "unlabelled": "negative", "flags_block": faults.flags_block}
    engine = create_engine(
        events={"time": "time"},
        features={"categories": ["kind"], "entities": ["card"]},
        labels=labels | {"report_rate": faults.report_rate},
        model={"classes": ["fine", "abuse", "fraud"], "flag_classes": ["abuse", "fraud"]}
        if faults.classes
        else {},
    )
    days, kinds = np.arange(count) / EVENTS_PER_DAY, rng.choice(50, count, p=KIND_SHARES)
    truth, cards = rng.random(count) < RATES[kinds], rng.integers(3000, size=count)
    is_reported = truth & (rng.random(count) < faults.report_rate)
    report_days = np.where(
        is_reported, days + rng.uniform(0.5, faults.max_delay_days, count), np.inf
    )
    if faults.batch_days:
        report_days = np.ceil(report_days / faults.batch_days) * faults.batch_days
    in_outage = (report_days >= FAULT_DAY) & (report_days < FAULT_DAY + faults.outage_days)
    report_days[in_outage] = np.inf if faults.loses_labels else FAULT_DAY + faults.outage_days
    is_blocked = faults.external_block & (kinds == 49) & (days >= FAULT_DAY)
    actions, scores = np.where(is_blocked, BLOCK, NO_ACTION), np.zeros(count)

    def decide_rows(rows, id_offset=0, day_offset=0):
        columns = {"id": rows + id_offset, "kind": kinds[rows], "card": cards[rows]}
        events = parse_event_columns(
            engine, columns | {"time": START + (days[rows] + day_offset) * DAY}
        )
        events.actions[:] = actions[rows]
        return engine.decide(events, explain=False)

    for step, rows in enumerate(np.split(np.arange(count), DAY_COUNT * STEPS_PER_DAY)):
        decisions = decide_rows(rows)
        scores[rows] = decisions.scores
        is_blocked[rows] |= decisions.flags & faults.flags_block
        if faults.duplicates:
            decide_rows(rows[::5])
        if faults.wrong_times and step % 40 == 39:
            decide_rows(rows[:30], count, (-400, 90, 20_000)[step % 3])
        if step == FAULT_DAY * STEPS_PER_DAY and faults.flood_size:
            engine.apply_labels(create_labels(range(rows[0] - faults.flood_size, rows[0]), 1))
        due = np.flatnonzero((np.floor(report_days * STEPS_PER_DAY) == step) & ~is_blocked)
        due = np.repeat(rng.permutation(due), 1 + faults.duplicates)
        engine.apply_labels(create_labels(due, 1 + faults.classes * (kinds[due] == 49)))
    return engine, days, kinds, truth, scores


def assert_detects(faults, first_day):
    """Assert that from `first_day` on, likely positives are flagged and unlikely ones are not."""
    engine, days, kinds, _, scores = run_stream(faults)
    for start in range(first_day, DAY_COUNT - 6, 7):
        week = (days >= start) & (days < start + 7)
        # An outage is noticed only after some reports are missing, and that silence is learned.
        is_outage = faults.outage_days and start <= FAULT_DAY + faults.outage_days
        assert np.mean(scores[week & (kinds >= 48)] >= 0.5) > (0.6 if is_outage else 0.8), start
        assert np.mean(scores[week & (kinds < 47)] >= 0.5) < 0.002, start
    assert engine.get_statistics().guard_trips == 0


def compute_calibration(faults, first_day=35):
    _, days, kinds, _, scores = run_stream(faults)
    return scores[days >= first_day].sum() / RATES[kinds[days >= first_day]].sum()


@pytest.mark.parametrize(
    "faults",
    [
        Faults(),
        Faults(report_rate=0.3),
        Faults(max_delay_days=14),
        Faults(batch_days=1),
        Faults(classes=True),
    ],
    ids=["clean", "partial", "short_wait", "daily_batches", "classes"],
)
def test_scores_are_calibrated(faults):
    assert compute_calibration(faults) == pytest.approx(1, abs=0.2)


def test_a_new_detector_is_useful_before_the_wait_ends():
    _, days, kinds, _, scores = run_stream(Faults(max_delay_days=2))
    assert np.mean(scores[(days > 5) & (days < 7) & (kinds >= 48)] >= 0.5) > 0.8


def test_the_delay_distribution_is_estimated():
    ages, fractions = np.array(run_stream(Faults())[0].get_statistics().label_delays).T
    assert fractions == pytest.approx(np.clip((ages / DAY - 0.65) / 5.5, 0, 1), abs=0.08)


@pytest.mark.parametrize("loses_labels", [False, True])
def test_a_label_outage_does_not_unlearn_positives(loses_labels):
    faults = Faults(outage_days=18, loses_labels=loses_labels)
    assert_detects(faults, FAULT_DAY)
    statistics = run_stream(faults)[0].get_statistics()
    assert (statistics.silence, statistics.labels["expired"]) == ("counted", 0)
    assert statistics.waiting_events == pytest.approx(7 * EVENTS_PER_DAY, rel=0.1)


def test_silence_is_paused_and_storage_is_bounded_while_no_labels_arrive():
    faults = Faults(outage_days=99)
    assert_detects(faults, FAULT_DAY)
    statistics = run_stream(faults)[0].get_statistics()
    assert statistics.silence == "paused"
    assert statistics.waiting_events <= 4.01 * 7 * EVENTS_PER_DAY


def test_precision_is_estimated_only_where_it_can_be_observed():
    engine, days, _, truth, scores = run_stream(Faults(report_rate=0.3))
    expected = truth[(scores >= 0.5) & (days > 10)].mean()
    assert engine.get_statistics().precision == pytest.approx(expected, rel=0.15)
    assert np.isnan(run_stream(Faults(flags_block=True))[0].get_statistics().precision)


@pytest.mark.parametrize("flood_size", [200, 3000])
def test_a_flood_of_wrong_reports_blocks_no_legitimate_traffic(flood_size):
    _, days, kinds, _, scores = run_stream(Faults(flood_size=flood_size))
    for day in range(FAULT_DAY, FAULT_DAY + 10):
        assert np.mean(scores[(days // 1 == day) & (kinds < 47)] >= 0.5) < 0.01, day


@pytest.mark.parametrize("seed", range(8))
def test_any_mix_of_faults_keeps_detection(seed):
    rng = np.random.default_rng(seed)
    switches = ("loses_labels", "duplicates", "wrong_times", "flags_block", "external_block")
    faults = Faults(
        report_rate=float(rng.choice([1.0, 0.5])),
        max_delay_days=rng.choice([2, 6, 10]),
        outage_days=rng.choice([0, 3, 15]),
        batch_days=rng.choice([0, 1]),
        seed=seed,
        **{name: bool(rng.integers(2)) for name in switches},
    )
    assert_detects(faults, FAULT_DAY)
