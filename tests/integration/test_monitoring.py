"""Tests the dashboard and rules in a Prometheus that scrapes two workers and a challenger."""

import json
import math
import time
import urllib.request
from string import Template

import pytest

from benchmarks.harness.polling import wait_until
from benchmarks.harness.workers import ROOT, Deployment
from tests.support.prometheus import run_prometheus
from tests.support.traffic import create_payments

EVENTS, BAD_RECORDS = 4000, 40
TABLES = {
    "events": {"time": "time", "amount": "amount"},
    "features": {"numbers": ["amount", "absent"], "entities": ["card"]},
    "labels": {"wait": "30d", "unlabelled": "negative", "flags_block": False},
}


def load_dashboard_queries():
    """Return the dashboard's queries, keyed by panel id, title and legend."""
    panels = json.loads((ROOT / "deploy/grafana/dashboard.json").read_text())["panels"]
    return {
        (panel["id"], panel["title"], target["legendFormat"]): target["expr"]
        for panel in panels
        for target in panel.get("targets", ())
    }


def test_every_panel_has_data_and_no_metric_is_counted_twice(kafka, name, tmp_path):
    events = create_payments(EVENTS, labelled=False)
    with (
        Deployment(kafka, name, tmp_path, 2, **TABLES) as detector,
        Deployment(kafka, f"{name}-challenger", tmp_path, **TABLES) as challenger,
    ):
        inputs = {"events": detector.events, "labels": detector.labels}
        challenger.configure(kafka=inputs, features={"entities": []})
        detector.configure(server={"listen": "127.0.0.1:0"}, lists={"trusted": ["a", "b"]})
        with detector.config_path.open("a") as config_file:
            config_file.write('\n[[rules]]\nname = "never"\nwhen = "score > 2"\naction = "block"')
        workers = [detector.spawn_worker(), detector.spawn_worker()]
        all_workers = [*workers, challenger.start_worker(state="challenger")]
        for worker in workers:
            worker.wait_until_ready().wait_for_metric("assigned_partitions", 2)

        with run_prometheus(all_workers, tmp_path) as prometheus:
            wait_until(
                lambda: prometheus.query_values("count(streamlogit_model_ready)") == [3], "scrapes"
            )
            start_time = time.time()
            detector.send_records([b"{"] * BAD_RECORDS)
            for start in range(0, EVENTS, 500):
                batch = events[start : start + 500]
                detector.send_records(batch)
                urllib.request.urlopen(f"{workers[0].api_url}/v1/decisions", b"[]").close()
                for worker in all_workers:
                    worker.wait_for_metric("model_events_total", start + 500)
                labels = ({"id": event["id"], "label": event["truth"]} for event in batch)
                detector.send_records(labels, detector.labels)
            decisions = detector.read_decisions(EVENTS)
            learned = "min(streamlogit_examples_learned_total)"
            wait_until(lambda: prometheus.query_values(learned) == [EVENTS], "the last label")
            # Prometheus extrapolates by about one scrape interval, so the range must be longer.
            time.sleep(max(2, start_time + 6 - time.time()))

            panels = {}
            variables = {"detector": name, "challenger": challenger.name, "window": "1h"}
            for (_, title, legend), query in load_dashboard_queries().items():
                query = Template(query.removesuffix(" or vector(0)")).substitute(variables)
                series = prometheus.query_series(query)
                assert series and all(math.isfinite(value) for _, value in series), title
                for labels, value in series:
                    legend_text = legend.replace("{{", "{").replace("}}", "}").format(**labels)
                    panels[title, legend_text] = value

            rules = [
                rule
                for group in prometheus.request_api("rules")["groups"]
                for rule in group["rules"]
            ]
            assert (
                all(rule["health"] == "ok" for rule in rules) and not prometheus.get_firing_alerts()
            )
            for rule in rules:
                assert rule["type"] == "alerting" or len(prometheus.query_values(rule["name"])) >= 2
            model = detector.get_status()["model"]
            loss, status_text = model["log_loss"], detector.run_command("status")

    flagged = [event for event in events if decisions[event["id"]]["flag"]]
    caught = [event for event in flagged if event["truth"]]
    frauds = sum(event["truth"] for event in events)
    exact = {
        ("Ready workers", ""): 2,
        ("Model", ""): 1,
        ("Events waiting", ""): 0,
        ("Threshold", "threshold"): 0.5,
        ("Log loss", "log loss"): loss,
        ("Log loss", name): loss,
        ("Waiting", "events"): EVENTS,
        ("Silence", "counted"): 1,
        ("Lists", "trusted"): 2,
        ("Rules", "never"): 0,
        ("Duplicates and ids", "duplicates"): 0,
        ("Profiles", "stored"): 50,
        ("Missing fields", "absent"): 1,
        ("Missing fields", "amount"): 0,
        ("Precision and recall", "precision"): model["precision"],
        ("Precision and recall", "recall"): len(caught) / frauds,
    }
    assert {key: panels[key] for key in exact} == pytest.approx(exact)
    assert model["precision"] == pytest.approx(len(caught) / len(flagged), abs=0.05)
    assert "Silence      counted" in status_text and "% within" in status_text
    extrapolated = {
        ("Events a second", ""): EVENTS / 3600,
        ("Flagged", ""): len(flagged) / EVENTS,
        ("Flag rate", name): len(flagged) / EVENTS,
        ("Dead letters a second", "malformed"): BAD_RECORDS / 3600,
        ("Labels", "matched"): EVENTS,
        ("Learning", "examples learned"): EVENTS,
        ("Money", "caught"): sum(event["amount"] for event in caught),
    }
    assert {key: panels[key] for key in extrapolated} == pytest.approx(extrapolated, rel=0.25)
    assert all(panels["Events a second", f"127.0.0.1:{worker.port}"] > 0 for worker in workers)
    assert panels["Log loss", challenger.name] != loss
