"""Tests that `init` assigns a role only if the values support it, and asks otherwise."""

import json
from datetime import timedelta

import numpy as np
import pytest

from streamlogit.cli.main import main
from streamlogit.offline.event_stream import EventStream
from tests.support.files import START, generate_payments, read_batches, write_file

ROW_COUNT = 600
TIMES = [START + timedelta(minutes=97 * index) for index in range(ROW_COUNT)]


@pytest.fixture
def columns(rng):
    amounts = rng.lognormal(3, 1, ROW_COUNT).round(2)
    return {"amount": amounts, "label": (rng.random(ROW_COUNT) < 0.2).astype(int)}


@pytest.mark.parametrize(
    "create_values",
    [
        lambda labels, rng: rng.beta(1 + 9 * labels, 10 - 9 * labels),
        lambda labels, rng: rng.integers(500, 850, ROW_COUNT) - 400 * labels,
        lambda labels, rng: (
            rng.normal(size=ROW_COUNT) + 9 * labels * rng.choice([-1, 1], ROW_COUNT)
        ),
        lambda labels, rng: [
            f"queue-{70 * label + rng.integers(9 + 60 * (1 - label))}" for label in labels
        ],
        lambda labels, rng: [f"we rang on day {rng.integers(999)} {'stolen' * n}" for n in labels],
    ],
    ids=["probability", "inverted integer", "both tails", "many categories", "text"],
)
def test_excludes_column_that_separates_classes(run_init, columns, rng, create_values):
    config, text = run_init(columns | {"extra": create_values(columns["label"], rng)})
    assert config.features.fields == ("amount",)
    assert 'Left out "extra": it separates the classes' in text


def test_finds_leak_when_first_rows_have_one_class(run_init, columns, rng, monkeypatch):
    monkeypatch.setattr("streamlogit.offline.schema_inference.sample.SAMPLE_ROW_COUNT", 300)
    monkeypatch.setattr("streamlogit.offline.schema_inference.inference.MAX_CLASS_SIZE", 100)
    monkeypatch.setattr("streamlogit.offline.files.delimited.MIN_BLOCK_BYTES", 1000)
    monkeypatch.setattr("streamlogit.offline.files.delimited.BLOCK_BYTES_PER_COLUMN", 1)
    labels = np.sort(columns["label"])
    config, _ = run_init(columns | {"label": labels, "extra": rng.normal(9 * labels)})
    assert config.features.fields == ("amount",)


def test_keeps_strong_but_imperfect_column(run_init, columns, rng):
    config, _ = run_init(columns | {"risk": rng.normal(2.5 * columns["label"])})
    assert "risk" in config.features.numbers


@pytest.mark.parametrize(
    ("value", "count", "is_bad_row"), [("-", 50, False), ("2", 1, True), ("pending", 50, True)]
)
def test_invalid_labels_leave_model_binary(run_init, columns, value, count, is_bad_row):
    config, text = run_init(columns | {"label": [*columns["label"][count:], *[value] * count]})
    assert config.model.classes == ()
    assert config.files.skip_bad_rows == (f"also has {value}." in text) == is_bad_row


def test_asks_which_classes_to_flag(run_init, columns, rng):
    config, text = run_init(columns | {"label": rng.integers(3, size=ROW_COUNT)})
    assert config.model.classes == ("0", "1", "2")
    assert "Which classes should raise a flag?" in text


def test_asks_about_label_without_evidence(run_init, columns):
    assert (
        'Is "online" the label?'
        in run_init({"x": columns["amount"], "online": columns["label"]})[1]
    )


def test_names_alone_do_not_make_time_or_amount(run_init, columns, rng):
    features = {
        "double_at": (rng.random(ROW_COUNT) < 0.03).astype(int),
        "time": rng.exponential(200, ROW_COUNT).astype(int),
        "has_amount": rng.integers(2, size=ROW_COUNT),
        "consumer_price": rng.normal(93, 0.5, ROW_COUNT).round(3),
    }
    config, _ = run_init(features | {"label": columns["label"]})
    assert (config.events.time, config.events.amount) == (None, None)
    assert config.features.numbers == tuple(features)


@pytest.mark.parametrize("bit_count", [32, 64])
def test_signed_hashes_are_keys(run_init, columns, rng, bit_count):
    keys = rng.integers(-(2 ** (bit_count - 1)), 2 ** (bit_count - 1), 200)
    hashes = rng.integers(-(2**63), 2**63, ROW_COUNT)
    config, _ = run_init(columns | {"a": hashes, "b": rng.choice(keys, ROW_COUNT)})
    assert (config.events.id, config.features.entities) == ("a", ("b",))


@pytest.mark.parametrize(
    "formats",
    [
        {"claimed": "%-d %m %Y %H:%M"},
        {"Date": "%d/%m/%Y", "Time": "%H:%M"},
        {"Year": "%Y", "Month": "%-m", "Day": "%-d", "Time": "%H:%M"},
        {"tx_day": "%d", "tx_month": "%b", "tx_year": "%Y", "tx_hour": "%-H", "tx_minute": "%-M"},
    ],
)
def test_time_is_read_from_one_or_several_columns(run_init, columns, tmp_path, formats):
    parts = {name: [time.strftime(spec) for time in TIMES] for name, spec in formats.items()}
    config, _ = run_init(parts | columns, name="a.csv")
    (batch,) = read_batches(EventStream(tmp_path / "a.csv", config.settings, config.files))
    assert batch.events.times.tolist() == [time.timestamp() for time in TIMES]
    assert config.features.fields == ("amount",)


@pytest.mark.parametrize(
    ("prefix", "wrap"),
    [
        (
            "data.object.",
            lambda row: {
                "id": f"evt_{row['id']}",
                "type": "charge.created",
                "data": {"object": row},
            },
        ),
        (
            "payload.after.",
            lambda row: {
                "payload": {"after": row, "op": "c", "source": {"lsn": int(row["id"]) ** 2}}
            },
        ),
    ],
    ids=["webhook", "debezium"],
)
def test_roles_come_from_envelope_payload(run_init, prefix, wrap):
    lines = (json.dumps(wrap(row), default=str) for row in generate_payments(ROW_COUNT))
    config, text = run_init("\n".join(lines), name="events.jsonl")
    for role in ("id", "time", "label", "amount"):
        assert getattr(config.events, role) == prefix + role
    assert config.features.fields == tuple(prefix + name for name in ("amount", "country", "card"))
    assert "envelope metadata" in text


def test_amount_in_several_currencies_is_not_events_amount(run_init, columns, rng):
    mixed = columns | {"unit": rng.choice(["KRW", "EUR"], ROW_COUNT)}
    symbols = columns | {"amount": [rng.choice(["$", "¥"]) + str(a) for a in columns["amount"]]}
    for content in (mixed, symbols):
        config, text = run_init(content)
        assert (config.events.amount, config.features.numbers) == (None, ("amount",))
        assert "several currencies" in text
    template = """# converted_amount = 'amount * {"EUR": RATE, "KRW": RATE}[unit]'"""
    assert template in run_init(mixed)[1]
    assert run_init(mixed | {"amount_eur": columns["amount"] * 2})[0].events.amount == "amount_eur"
    assert run_init(columns | {"currency": ["EUR"] * ROW_COUNT})[0].events.amount == "amount"


def test_excludes_rounded_card_numbers(run_init, columns, rng):
    config, text = run_init(
        columns | {"pan": [f"{n:.5E}" for n in rng.uniform(4e15, 5e15, ROW_COUNT)]}
    )
    assert config.features.fields == ("amount",)
    assert "has rounded, which merges different keys" in text


def test_action_column_is_not_a_feature(run_init, columns, rng):
    config, _ = run_init(columns | {"taken": rng.choice(["allow", "Block"], ROW_COUNT)})
    assert (config.events.action, config.features.fields) == ("taken", ("amount",))


def test_prints_table_with_evidence_on_standard_error(tmp_path, capsys):
    rows = [row | {"\x1b[2Jshop": "x"} for row in generate_payments(ROW_COUNT)]
    assert main(["init", str(write_file(tmp_path / "a.csv", rows))]) == 0
    table = {line[:12].strip(): line[12:].split() for line in capsys.readouterr().err.splitlines()}
    positive_count = np.sum([row["label"] for row in rows])
    assert table["label"] == [
        "label",
        "0",
        f"({ROW_COUNT - positive_count}),",
        "1",
        f"({positive_count})",
    ]
    assert table["time"][:2] == ["time", "2026-03-01"]
    assert (table["entities"], table["left out"][0]) == (["card"], r"\x1b[2Jshop")
