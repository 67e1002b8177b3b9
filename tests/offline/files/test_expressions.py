"""Derived fields and the filter give a file the same events as its rows give as dicts."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from streamlogit.engine.columns import concatenate_rows
from streamlogit.errors import InputError
from streamlogit.offline.event_stream import EventStream
from streamlogit.serde.objects import parse_event_dicts
from tests.support.files import create_settings, format_csv, read_batches, write_file

DERIVED = {
    "id": 'shop + "-" + id',
    "usd": 'amount / {"usd": 100, "jpy": 150}[currency]',
    "age": "time - signup",
    "total": "sum(order.cart.price) + len(order.cart)",
    "is_guest": "account is None",
    "label": 'state == "disputed"',
}
SETTINGS = create_settings(
    events={"time": "time", "amount": "usd", "filter": 'type == "charge"'},
    features={"numbers": ["usd", "age", "total", "is_guest"], "derived": DERIVED},
)
ROWS = [
    {
        "id": index,
        "shop": "s",
        "type": "charge" if index % 3 else "refund",
        "time": f"2026-03-{index + 1:02}T12:00:00Z",
        "signup": "2026-01-31",
        "amount": 1000.5 + index,
        "currency": ["usd", "jpy"][index % 2],
        "order": {"cart": [{"price": 1.5, "name": "a"}] * (index % 4)},
        "account": {"name": "ann"} if index % 5 else None,
        "state": "disputed" if index % 7 == 1 else "paid",
    }
    for index in range(20)
]


def flatten_row(row):
    members = {
        "order.cart": json.dumps(row["order"]["cart"]),
        "account.name": row["account"] and row["account"]["name"],
    }
    return {name: row[name] for name in row if name not in ("order", "account")} | members


def write_rows(path, rows):
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
        return path
    if path.suffix == ".jsonl":
        return write_file(path, "\n".join(map(json.dumps, rows)))
    formatters = {"amount": lambda amount: str(amount).replace(".", ",")}
    return write_file(path, format_csv(list(map(flatten_row, rows)), formatters, delimiter=";"))


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
@pytest.mark.parametrize("step", [1, -1])
def test_file_matches_dicts(tmp_path, suffix, step):
    stream = EventStream(write_rows(tmp_path / f"events.{suffix}", ROWS[::step]), SETTINGS)
    batches = read_batches(stream)
    events = concatenate_rows([batch.events for batch in batches])
    expected = parse_event_dicts(ROWS, SETTINGS).events
    assert np.isfinite(expected.numbers).all()
    for name in "numbers", "amounts", "times", "labels":
        np.testing.assert_array_equal(getattr(events, name), getattr(expected, name))
    ids = [id for batch in batches for id in batch.ids.to_pylist()]
    assert ids == [f"s-{index}" for index in range(20) if index % 3]
    assert "Rows that events.filter skipped: 7." in stream.notes


def test_invalid_cell_is_an_error_only_in_a_row_that_passes_the_filter(tmp_path):
    refund, charge = (row | {"amount": "unknown"} for row in ROWS[:2])
    read_batches(EventStream(write_rows(tmp_path / "a.csv", [refund, *ROWS[1:]]), SETTINGS))
    with pytest.raises(InputError, match="amount"):
        read_batches(EventStream(write_rows(tmp_path / "b.csv", [charge, *ROWS[2:]]), SETTINGS))


def test_missing_operand_column_is_named(tmp_path):
    rows = [{name: row[name] for name in row if name != "currency"} for row in ROWS]
    with pytest.raises(InputError, match='no column "currency"'):
        EventStream(write_rows(tmp_path / "events.csv", rows), SETTINGS)


def test_operand_of_the_label_is_optional_for_scoring(tmp_path):
    rows = [{name: row[name] for name in row if name != "state"} for row in ROWS]
    path = write_rows(tmp_path / "events.csv", rows)
    assert read_batches(EventStream(path, SETTINGS, learning=False))
    with pytest.raises(InputError, match='no column "state"'):
        EventStream(path, SETTINGS)


def test_label_file_uses_the_configured_names(tmp_path):
    labels = {"id": "charge", "label": "reason", "unlabelled": "ignore"}
    settings = create_settings(events={}, features={"numbers": ["amount"]}, labels=labels)
    label_path = write_file(tmp_path / "labels.csv", [{"id": 1, "charge": 2, "reason": "fraud"}])
    stream = EventStream(write_rows(tmp_path / "events.csv", ROWS), settings, labels=label_path)
    (batch,) = read_batches(stream)
    assert np.flatnonzero(batch.truth == 1).tolist() == [2]


@pytest.mark.parametrize("last_time", [[2026, 3, 3, 23, 0], "2026-03-04T00:00+01:00[Europe/Paris]"])
def test_java_times_are_read_and_sorted(tmp_path, last_time):
    rows = [{"time": time, "amount": 1, "label": 0} for time in ([2026, 3, 4], last_time)]
    settings = create_settings(features={"numbers": ["amount"]})
    (batch,) = read_batches(EventStream(write_rows(tmp_path / "events.jsonl", rows), settings))
    assert batch.events.times.tolist() == [1772582400 - 3600, 1772582400]


def test_base64_amount_is_rejected_with_advice(tmp_path):
    path = write_rows(tmp_path / "events.jsonl", [{"time": 1, "amount": "BNI="}])
    with pytest.raises(InputError, match=r"decimal\(FIELD, SCALE\) in \[features.derived\]"):
        read_batches(EventStream(path, create_settings(features={"numbers": ["amount"]})))
