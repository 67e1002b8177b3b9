"""Rules read the same record fields through every input interface."""

import json

import pandas as pd
import pyarrow.parquet as pq
import pytest

from streamlogit import Detector
from streamlogit.cli.main import main
from streamlogit.config import load_config
from streamlogit.engine.engine import Engine
from streamlogit.errors import InputError
from streamlogit.serde.decisions import build_decision_objects
from tests.support.files import write_file
from tests.support.serde import decode_values, encode_json

CONFIG = """
name = "test"
[events]
filter = "amount > 0"
[features]
numbers = ["amount"]
derived = { amount = "amount / 100" }
[lists]
trusted = ["c1", 7]
[[rules]]
name = "trusted"
when = "card in lists.trusted"
action = "allow"
[[rules]]
name = "large"
when = 'amount > {"DE": 5}.get(country, 50) and (score is None or score < 2)'
action = "block"
[[rules]]
name = "bulk"
when = "sum(quantities) > 10"
action = "review"
"""
CASES = [
    ({"card": "c1", "amount": 9000}, "allow", "trusted"),
    ({"card": "7.0", "amount": 9000}, "allow", "trusted"),
    ({"card": None, "amount": 9000}, "block", "large"),
    ({"country": "DE", "amount": 600}, "block", "large"),
    ({"amount": 600, "quantities": "[5, 6]"}, "review", "bulk"),
    ({"amount": 600, "quantities": '[20, "many"]'}, "allow", None),
    ({"amount": 600}, "allow", None),
]
DEFAULTS = {"card": "c2", "country": "FR", "quantities": "[]"}
ROWS = [{"id": index} | DEFAULTS | row for index, (row, _, _) in enumerate(CASES)]
EXPECTED = [(action, rule) for _, action, rule in CASES]


@pytest.fixture
def config_path(tmp_path):
    return write_file(tmp_path / "config.toml", CONFIG)


def list_outcomes(decisions):
    return [(decision.action, decision.rule) for decision in decisions]


def test_dicts_and_frames(config_path):
    assert list_outcomes(map(Detector(config_path).decide, ROWS)) == EXPECTED
    decisions = Detector(config_path).decide([{"amount": -1}, *ROWS])
    assert list_outcomes(decisions[1:]) == EXPECTED
    frame = Detector(config_path).decide(pd.DataFrame(ROWS))
    assert list(frame["action"]) == [action for action, _ in EXPECTED]
    with pytest.raises(InputError, match='no column "country"'):
        Detector(config_path).decide(pd.DataFrame(ROWS).drop(columns="country"))


def test_kafka_records(config_path):
    config = load_config(config_path)
    events, _, numeric_ids, *_ = decode_values(list(map(encode_json, ROWS)), config)
    decisions = Engine(config.settings).decide(events)
    assert list_outcomes(build_decision_objects(events.ids, numeric_ids, decisions, ())) == EXPECTED


@pytest.mark.parametrize("name", ["in.csv", "in.jsonl"])
def test_files(config_path, tmp_path, name):
    content = ROWS if name == "in.csv" else "\n".join(map(json.dumps, ROWS))
    path, output_path = write_file(tmp_path / name, content), tmp_path / "out.parquet"
    assert main(["replay", str(path), "-c", str(config_path), "--out", str(output_path)]) == 0
    table = pq.read_table(output_path).to_pydict()
    assert list(zip(table["action"], table["rule"], strict=True)) == EXPECTED


def test_detector_edits_lists_and_explains_decisions(config_path):
    detector = Detector(config_path)
    detector.add_to_list("trusted", "c2")
    detector.remove_from_list("trusted", "c1", 7)
    rules = [detector.decide(ROWS[index]).rule for index in (0, 1, 3)]
    assert rules == ["large", "large", "trusted"]
    assert (detector.explain(0).action, detector.explain("unknown")) == ("block", None)


def test_single_event_reports_a_rule_that_has_no_operands():
    rules = [{"name": "all", "when": "True", "action": "allow"}]
    detector = Detector({"name": "test", "features": {"numbers": ["n"]}, "rules": rules})
    assert detector.decide({"n": 1}).rule == "all"
