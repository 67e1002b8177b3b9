"""Tests that every interface gives the same decisions for each kind of config."""

import json

import msgspec
import pandas as pd
import pytest

from streamlogit import Detector
from streamlogit.cli.main import main
from streamlogit.offline.simulation.mail_simulator import simulate_mail
from tests.support.traffic import create_payments

EVENT_COUNT = 400
NO_FEATURES = {"numbers": [], "categories": []}
CONFIGS = {
    "numbers": {
        "features": {"categories": [], "encoding": "linear"},
        "model": {"optimiser": "sgd", "learning_rate": 0.01},
    },
    "tabular": {
        "events": {"time": "time", "amount": "amount", "action": "taken"},
        "features": {"entities": ["card"], "crosses": [["amount", "country"]]},
        "threshold": {"policy": "cost", "value": 20},
    },
    "policy": {
        "events": {"time": "time"},
        "features": {"entities": ["card"]},
        "threshold": {"value": 0.8, "review": 0.1, "holdout": 0.2},
        "lists": {"denied": ["c1", "c2"]},
    },
    "text": {"features": NO_FEATURES | {"text": ["memo"]}},
    "mail": {
        "events": {"time": "time"},
        "features": NO_FEATURES | {"email": "raw", "entities": ["raw.sender_domain"]},
    },
    "classes": {
        "events": {"label": "country"},
        "features": {"categories": [], "text": ["memo"]},
        "model": {"classes": ["A", "B", "C", "XX"], "flag_classes": ["XX"]},
    },
}
RULES = """
[[rules]]
name = "denied"
when = "card in lists.denied and (profile.card.count > 2 or taken == 'block')"
action = "block"
"""
COMPARED_FIELDS = ("id", "score", "flag", "action", "threshold", "model", "ready")


def create_events(kind):
    events = create_payments(EVENT_COUNT)
    for event in events:
        event["memo"] = f"Überweisung to {event['country']} by {event['card']}"
        event["taken"] = "block" if event["amount"] > 900 else "allow"
    if kind == "mail":
        for event, (raw, is_spam) in zip(events, simulate_mail(EVENT_COUNT), strict=True):
            event |= {"raw": raw.decode(errors="replace"), "label": int(is_spam)}
    return events


def select_fields(decisions):
    return [tuple(decision[name] for name in COMPARED_FIELDS) for decision in decisions]


@pytest.mark.parametrize("kind", CONFIGS)
def test_dict_list_frame_file_and_daemon_agree(deploy, tmp_path, kind):
    deployment, events = deploy(), create_events(kind)
    deployment.configure(**CONFIGS[kind])
    if kind == "policy":
        deployment.config_path.write_text(deployment.config_path.read_text() + RULES)
    deployment.send_records(events)
    deployment.start_worker()
    config = deployment.config_path

    detector = Detector(config)
    by_dict = msgspec.to_builtins([detector.decide(event) for event in events])
    expected = select_fields(by_dict)
    assert {decision["flag"] for decision in by_dict} == {False, True}
    assert msgspec.to_builtins(Detector(config).decide(events)) == by_dict
    frame = pd.DataFrame(events)
    assert select_fields(Detector(config).decide(frame).to_dict("records")) == expected

    frame.to_parquet(tmp_path / "events.parquet")
    (tmp_path / "events.jsonl").write_text("\n".join(map(json.dumps, events)))
    frame.to_csv(tmp_path / "events.csv", index=False)
    for suffix in ("parquet", "jsonl", "csv"):
        path, out = tmp_path / f"events.{suffix}", tmp_path / "decisions.parquet"
        assert main(["replay", str(path), "-c", str(config), "--out", str(out)]) == 0
        decisions = pd.read_parquet(out).astype({"id": int})
        assert select_fields(decisions.to_dict("records")) == expected

    published = deployment.read_decisions(EVENT_COUNT)
    by_daemon = [published[event["id"]] for event in events]
    assert select_fields(by_daemon) == expected
    for name in ("reasons", "rule", "holdout", "class", "probabilities"):
        assert [d.get(name) or None for d in by_daemon] == [d.get(name) or None for d in by_dict]
