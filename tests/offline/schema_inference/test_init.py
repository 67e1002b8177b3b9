import json

import numpy as np
import pytest

from streamlogit.cli.main import main
from tests.support.files import format_csv, generate_payments, write_file

ROW_COUNT = 6000


def test_infers_payments_config(run_init):
    config, _ = run_init(generate_payments(2000))
    events, features = config.events, config.features
    assert config.name == "last-quarter-2"
    assert (events.id, events.time, events.label, events.amount) == (
        "id",
        "time",
        "label",
        "amount",
    )
    assert (features.numbers, features.categories, features.entities) == (
        ("amount",),
        ("country",),
        ("card",),
    )


def test_infers_roles_from_values_alone(run_init, rng):
    config, _ = run_init(
        {
            "a": np.arange(ROW_COUNT) + 500,
            "b": 1_700_000_000 + 60 * np.arange(ROW_COUNT),
            "c": rng.integers(0, 500, ROW_COUNT),
            "d": rng.choice(rng.integers(4e15, 5e15, 300), ROW_COUNT),
            "e": [f"{amount:.2f}" for amount in rng.lognormal(3, 1, ROW_COUNT)],
            "f": rng.normal(600, 80, ROW_COUNT).astype(int),
            "g": rng.integers(18, 90, ROW_COUNT),
            "h": rng.exponential(300, ROW_COUNT).astype(int),
            "i": rng.choice([5411, 5412, 5812, 7995], ROW_COUNT),
            "j": rng.choice(["007", "010"], ROW_COUNT),
            "k": [f"thanks for the {index} things" for index in range(ROW_COUNT)],
            "l": rng.choice(["legit", "fraud"], ROW_COUNT, p=[0.95, 0.05]),
        }
    )
    events, features = config.events, config.features
    assert (events.id, events.time, events.amount, events.label) == ("a", "b", "e", "l")
    assert features.entities == ("c", "d")
    assert features.numbers == ("e", "f", "g", "h")
    assert features.categories == ("i", "j")
    assert features.text == ("k",)


def test_excludes_leaking_and_uninformative_columns(run_init, rng):
    fraud = rng.random(ROW_COUNT) < 0.03
    charged_back = fraud & (rng.random(ROW_COUNT) < 0.6)
    config, text = run_init(
        {
            "TRANSACTION_ID": np.arange(ROW_COUNT),
            "TX_DATETIME": np.datetime64("2026-01-01T00:00:00") + 600 * np.arange(ROW_COUNT),
            "TX_AMOUNT": rng.lognormal(3 + 2 * fraud, 1).round(2),
            "TX_DAYS": np.arange(ROW_COUNT) // 144,
            "TX_FRAUD": fraud.astype(int),
            "TX_FRAUD_SCENARIO": fraud * rng.integers(1, 4, ROW_COUNT),
            "x1": np.where(charged_back, "2026-05-20", ""),
            "x2": np.where(fraud, "closed", "open"),
            "x3": (fraud * rng.lognormal(3, 1, ROW_COUNT)).round(2),
            "risky": np.where(rng.random(ROW_COUNT) < 0.05 + 0.6 * fraud, "web", "shop"),
            "currency": ["EUR"] * ROW_COUNT,
            "token": [f"{token:x}" for token in rng.integers(1 << 60, size=ROW_COUNT)],
            "unused": [""] * ROW_COUNT,
        }
    )
    assert (config.events.label, config.events.id) == ("TX_FRAUD", "TRANSACTION_ID")
    assert config.features.fields == ("TX_AMOUNT", "risky")
    reasons = dict(line.split('"', 2)[1:] for line in text.splitlines() if "Left out" in line)
    leaks = {name for name, reason in reasons.items() if "leaks the label" in reason}
    assert leaks == {"TX_FRAUD_SCENARIO", "x1", "x2", "x3"}
    assert reasons.keys() - leaks == {"TX_DAYS", "currency", "token", "unused"}


def test_collects_classes_from_whole_file(run_init, monkeypatch):
    monkeypatch.setattr("streamlogit.offline.schema_inference.sample.SAMPLE_ROW_COUNT", 10)
    monkeypatch.setattr("streamlogit.offline.files.json_lines.BATCH_BYTES", 5000)
    labels = ["News"] * 100 + ["news", "promotion"] * 100 + ["phishing"]
    rows = [
        {"body": f"some more words {index}", "label": label} for index, label in enumerate(labels)
    ]
    config, _ = run_init("\n".join(map(json.dumps, rows)), name="mail.jsonl")
    assert config.model.classes == ("News", "phishing", "promotion")
    assert config.model.flag_classes == ("phishing",)


def test_flags_minority_of_two_unknown_classes(run_init, rng):
    outcomes = rng.choice(["stayed", "left"], 200, p=[0.8, 0.2])
    config, _ = run_init({"tenure": rng.integers(1, 70, 200), "outcome": outcomes})
    assert config.model.flag_classes == ("left",)


def test_detects_raw_mail(run_init):
    mail = [f"From: a{index}@example.com\nSubject: Hello\n\nHi" for index in range(30)]
    assert run_init({"m": mail, "spam": [0, 1] * 15})[0].features.email == "m"


def test_quotes_special_column_names(run_init, rng):
    names = ['say "hi"', "back\\slash", "größe (€)", "a.b", "two\nlines", "#hash"]
    config, _ = run_init({name: rng.normal(size=50) for name in names} | {"label": [0, 1] * 25})
    assert config.features.numbers == tuple(names)


def test_copies_file_options_into_config(run_init, tmp_path, capsys):
    text = format_csv(
        generate_payments(50, days=10), {"time": lambda time: f"{time:%d/%m/%Y}"}, delimiter=";"
    )
    assert main(["init", str(write_file(tmp_path / "a.csv", "Payments\n\n" + text))]) == 2
    assert "--date-order" in capsys.readouterr().err
    assert run_init(text, "--date-order", "day_first")[0].files.date_order == "day_first"


def test_few_invalid_cells_keep_column_numeric(run_init):
    rows = generate_payments(500)
    rows[400]["amount"] = "#VALUE!"
    config, _ = run_init(rows)
    assert config.features.numbers == ("amount",)
    assert config.files.skip_bad_rows


def test_rejects_file_without_usable_columns(tmp_path, capsys):
    assert main(["init", str(write_file(tmp_path / "a.csv", "id,x,label\n1,5,0\n2,5,1\n"))]) == 2
    assert '"x": it is the same in every row' in capsys.readouterr().err


@pytest.mark.parametrize("header", [",0,1,2,label", "v1,v2,,,label"])
def test_detects_mostly_non_alphabetic_header(run_init, header):
    rows = "".join(
        f"{index},a{index % 3},b{index % 2},{index / 7},{index % 5 == 0}\n" for index in range(60)
    )
    _, text = run_init(f"Export,,,,\n{header}\n{rows}")
    assert "60 rows" in text


def test_only_event_time_must_be_unambiguous(run_init):
    rows = [
        row | {"signup": f"0{index % 9 + 1}/10/2020"}
        for index, row in enumerate(generate_payments(100))
    ]
    config, text = run_init(rows)
    assert config.events.time == "time"
    assert 'Left out "signup"' in text


@pytest.mark.parametrize("row", ["34.6{0},78.0{0},{1}\n", "{2}\tsee you at {0} then\n"])
def test_rejects_file_without_header(tmp_path, capsys, row):
    text = "".join(row.format(index, index % 2, ["ham", "spam"][index % 2]) for index in range(50))
    assert main(["init", str(write_file(tmp_path / "a.csv", text))]) == 2
    assert "has no header" in capsys.readouterr().err


def test_classifies_counter_long_entity_name_and_earlier_verdict(run_init, rng):
    fraud = rng.random(ROW_COUNT) < 0.05
    config, text = run_init(
        {
            "step": np.sort(rng.integers(744, size=ROW_COUNT)),
            "merchant": [f"Shop {index} and Sons" for index in rng.integers(500, size=ROW_COUNT)],
            "isFlaggedFraud": 1 * (fraud & (rng.random(ROW_COUNT) < 0.1)),
            "isFraud": 1 * fraud,
        }
    )
    assert (config.features.numbers, config.features.entities) == (("step",), ("merchant",))
    assert 'Left out "isFlaggedFraud": its value leaks the label' in text


def test_parses_decimal_labels_and_ctime_dates(run_init):
    formatters = {"label": ["0,0", "1,0"].__getitem__, "time": lambda time: time.ctime()}
    config, _ = run_init(format_csv(generate_payments(2000), formatters, delimiter=";"))
    assert (config.events.label, config.events.time, config.model.classes) == ("label", "time", ())


def test_selects_status_with_chargeback_as_label(run_init, rng):
    status = rng.choice(["settled", "chargeback"], ROW_COUNT, p=[0.95, 0.05])
    online = rng.integers(2, size=ROW_COUNT)
    config, _ = run_init(
        {"status": status, "amount": rng.lognormal(3, 1, ROW_COUNT), "online": online}
    )
    assert (config.events.label, config.model.flag_classes) == ("status", ("chargeback",))
