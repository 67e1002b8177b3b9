"""Tests of the filters, derived fields, links and locations that `init` proposes."""

import base64
import json
import tomllib
from datetime import timedelta

import numpy as np
import pytest

from streamlogit.config import parse_config
from streamlogit.offline.event_stream import EventStream
from tests.support.files import generate_payments, read_batches

ROWS = generate_payments(400, days=60)


def read_events(path, config):
    (batch,) = read_batches(EventStream(path, config.settings, config.files))
    return batch.events


@pytest.mark.parametrize(
    "format_time",
    [str, lambda time: int(time.timestamp()) * 1000, lambda time: f"{time:%d/%m/%Y %H:%M:%S}"],
    ids=["iso", "milliseconds", "day first"],
)
def test_proposes_days_since_earlier_time_only(run_init, rng, tmp_path, format_time):
    ages = rng.integers(1, 2000, len(ROWS))
    offsets = {
        "Signup Time": -ages,
        "card_expiry_date": ages,
        "closed_at": ages,
        "logged_at": 0 * ages,
    }
    rows = [
        row
        | {
            name: format_time(row["time"] + timedelta(int(days[index])))
            for name, days in offsets.items()
        }
        for index, row in enumerate(ROWS)
    ]
    config, _ = run_init(rows, name="a.csv")
    assert config.events.time in ("time", "logged_at")
    assert config.features.numbers == ("amount", "days_since_signup", "days_until_card_expiry")
    numbers = read_events(tmp_path / "a.csv", config).numbers
    assert numbers[:, 1:] == pytest.approx(np.column_stack([ages, ages]))


def test_proposes_age_from_date_of_birth_before_1970(run_init, tmp_path):
    rows = [row | {"dob": f"{1950 + index % 50}-03-01"} for index, row in enumerate(ROWS)]
    config, _ = run_init(rows, name="a.csv")
    assert read_events(tmp_path / "a.csv", config).numbers[0, 1] == pytest.approx(
        76 * 365.25, abs=1
    )


@pytest.mark.parametrize(
    ("wrap", "types", "expected"),
    [
        (
            lambda row, kind: {"id": "e", "type": kind, "data": {"object": row}},
            ("charge.created", "charge.refunded"),
            'type == "charge.created"',
        ),
        (lambda row, kind: {"ts_ms": 5, "op": kind, "after": row}, "cu", 'op in ("c", "r")'),
    ],
    ids=["webhook", "debezium"],
)
def test_filters_envelope_by_event_type(run_init, tmp_path, wrap, types, expected):
    records = [wrap(row, types[0]) for row in ROWS] + [wrap(row, types[1]) for row in ROWS[:150]]
    config, text = run_init("\n".join(json.dumps(r, default=str) for r in records), name="a.jsonl")
    assert config.events.filter == expected
    assert "Its values repeat" not in text
    assert read_events(tmp_path / "a.jsonl", config).row_count == len(ROWS)


def test_converts_epoch_days(run_init, tmp_path):
    days = [int(row["time"].timestamp() // 86400) for row in ROWS]
    rows = [{"booking_date": day} | row | {"time": ""} for day, row in zip(days, ROWS, strict=True)]
    config, _ = run_init(rows, name="a.csv")
    assert read_events(tmp_path / "a.csv", config).times.tolist() == [86400 * day for day in days]


def test_asks_for_scale_of_base64_decimal(run_init, tmp_path):
    def encode_amount(amount):
        cents = round(100 * amount)
        return base64.b64encode(cents.to_bytes(cents.bit_length() // 8 + 1)).decode()

    rows = [row | {"amount": encode_amount(row["amount"])} for row in ROWS]
    config, text = run_init(rows, name="a.csv")
    assert config.features.fields == ("country", "card")
    tables = tomllib.loads(text.replace("# amount =", "amount =").replace("SCALE", "2"))
    tables["features"]["numbers"] = ["amount"]
    numbers = read_events(tmp_path / "a.csv", parse_config(tables)).numbers
    assert numbers[:, 0] == pytest.approx([row["amount"] for row in ROWS])


def test_proposes_links_and_location_that_vary_within_a_card(run_init, rng):
    rows = [
        row
        | {"device_id": f"d{rng.integers(150)}", "email": f"{row['card']}@example.com"}
        | {"home_lat": int(row["card"][1:]) / 7, "home_lon": int(row["card"][1:]) / 3}
        | {"shop_lat": rng.uniform(-60, 60), "shop_lng": rng.uniform(-170, 170)}
        for row in ROWS
    ]
    config, _ = run_init(rows)
    assert config.features.links == (("device_id", "card"),)
    assert config.features.location == ("shop_lat", "shop_lng")
