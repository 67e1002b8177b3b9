"""The derived values that an event is scored with."""

import math
import re

import numpy as np
import pytest

from tests.support.engines import DAY, create_engine, parse_events

MONDAY = 1_700_438_400  # 2023-11-20, 00:00 UTC
FEATURES = {"numbers": ["amount"], "categories": ["shop"], "entities": ["card", "device"]}


def compute_values(rows, **features):
    """Return the named values of the last of `rows`."""
    engine = create_engine(events={"time": "time"}, features=FEATURES | features)
    names = engine.list_feature_names()
    rows = [{"card": "c", **row, "time": MONDAY + row.get("time", 0)} for row in rows]
    values = engine.decide_with_values(parse_events(engine, rows))[1]
    return dict(zip(names, values[-1].tolist(), strict=True))


def test_calendar_history_and_windows():
    times_and_amounts = (0, 10), (3600, 20), (7200, 60)
    values = compute_values([{"time": t, "amount": a, "shop": "s"} for t, a in times_and_amounts])
    assert (values["time.hour"], values["time.weekday"]) == (2, 0)
    assert (values["card.age"], values["card.previous_amount"], values["shop.ratio"]) == (
        7200,
        20,
        4,
    )
    assert values["card.count_hour"] == pytest.approx(1 + math.exp(-1) + math.exp(-2), rel=0.05)
    assert values["card.count_week"] == pytest.approx(3, rel=0.01)
    assert values["card.mean_week"] == pytest.approx(30, rel=0.01)


def test_a_link_counts_distinct_partners_in_both_directions():
    rows = [{"time": index, "device": "d", "card": f"c{index % 5}"} for index in range(40)]
    links = [["device", "card"]]
    values = compute_values(rows, links=links)
    assert (values["device.distinct.card"], values["card.distinct.device"]) == (5, 1)
    assert values["device.pairs.card"] == 7
    later = compute_values([*rows, {"time": 0.5 * DAY, "device": "d", "card": "new"}], links=links)
    assert (later["device.distinct_hour.card"], later["device.distinct_week.card"]) == (1, 6)
    assert later["device.pairs.card"] == 0
    assert math.isnan(compute_values([*rows, {}], links=links)["device.distinct.card"])


@pytest.mark.parametrize(
    ("start", "end", "kilometres"),
    [
        ((51.5074, -0.1278), (40.7128, -74.006), 5570),
        ((-33.8688, 151.2093), (-36.8485, 174.7633), 2156),
        ((10, 179.9), (10, -179.9), 21.9),
        ((45, 45), (-45, -135), 20_015),
        ((45, 45), (45, 45), 0),
    ],
)
def test_distance_and_speed_skip_events_with_no_location(start, end, kilometres):
    points = start, (None, None), (0, 0), (91, 5), end
    rows = [{"time": 450 * i, "lat": lat, "lon": lon} for i, (lat, lon) in enumerate(points)]
    values = compute_values(rows, location=["lat", "lon"])
    assert (values["card.distance"], values["card.speed"] / 2) == pytest.approx(
        [kilometres] * 2, rel=0.002
    )


def test_an_attack_faster_than_any_before_is_flagged():
    labels = {"wait": "7d", "unlabelled": "ignore"}
    engine = create_engine(
        events={"time": "time"}, features={"entities": ["device"]}, labels=labels
    )
    rng, rows = np.random.default_rng(0), []

    def create_burst(device, start, interval, label):
        return [{"device": device, "time": start + interval * i, "label": label} for i in range(20)]

    for device in range(600):
        is_attack = device % 10 == 0
        interval = rng.uniform(10, 40) if is_attack else rng.uniform(600, 40_000)
        rows += create_burst(device, MONDAY + 2000 * device, interval, int(is_attack))
    rows = [row for row in rows if row["time"] < MONDAY + 2000 * 600]
    # With no delay, a burst's first label would identify the rest of it.
    rows.sort(key=lambda row: row["time"])
    engine.decide(parse_events(engine, rows), label_delay=3600)
    attack = create_burst("new", engine.clock, 0.1, None)
    assert engine.decide(parse_events(engine, attack)).flags.sum() >= 15


def test_reasons_use_short_names_and_whole_counts_and_state_each_fact_once():
    features = {"entities": ["data.device", "data.card"], "links": [["data.device", "data.card"]]}
    engine, rows = create_engine(events={"time": "time"}, features=features), []
    for index in range(3000):
        is_attack = index % 100 >= 85
        data = {"device": f"attacker{index // 100}" if is_attack else index, "card": index}
        rows.append({"time": MONDAY + 7 * index, "data": data, "label": int(is_attack)})
    for reasons in engine.decide(parse_events(engine, rows)).reasons.values():
        texts = [reason.text for reason in reasons]
        assert sum("distinct card" in text for text in texts) <= 1
        assert not re.search(r"data\.|\d\.\d+ (event|time|distinct)", " ".join(texts))
    assert reasons[0].feature.startswith("data.device.")
