"""Validates the files in deploy/ without running Docker, Kubernetes or systemd."""

import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import yaml

from streamlogit.config import load_config, parse_config
from streamlogit.daemon.metrics import Metrics
from streamlogit.engine.engine import Engine

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"


def run_program(program, *arguments):
    if not shutil.which(program):
        pytest.skip(f"{program} is not installed; .ci/run names its package")
    result = subprocess.run([program, *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def read_yaml(path):
    return yaml.safe_load((DEPLOY / path).read_text())


def test_prometheus_accepts_its_config_and_the_alerts_pass_their_cases():
    run_program("promtool", "check", "config", DEPLOY / "prometheus/prometheus.yml")
    run_program("promtool", "test", "rules", DEPLOY / "prometheus/alerts_test.yml")


def test_every_alert_has_a_case_that_fires_and_a_runbook_entry():
    groups = read_yaml("prometheus/alerts.yml")["groups"]
    alerts = {rule["alert"] for group in groups for rule in group["rules"] if "alert" in rule}
    tests = read_yaml("prometheus/alerts_test.yml")["tests"]
    cases = [case for test in tests for case in test["alert_rule_test"]]
    assert {case["alertname"] for case in cases if case["exp_alerts"]} == alerts
    assert set(re.findall(r"^### (\w+)", (ROOT / "docs/runbook.md").read_text(), re.M)) == alerts


def test_the_metrics_page_lists_every_metric_and_no_file_names_another():
    metrics = Metrics("fraud")
    metrics.statistics = Engine(load_config(ROOT / "config.toml").settings).get_statistics()
    families = list(metrics.collect())
    served = {family.name + "_total" * (family.type == "counter") for family in families}
    rows = (ROOT / "docs/metrics.md").read_text()
    cells = " ".join(re.findall(r"^\| (`[a-z].*?) \|", rows, re.M))
    listed = {f"streamlogit_{name}" for name in re.findall(r"`(\w+)[`{]", cells)}
    assert listed == {name for name in served if "_process_" not in name}

    served |= {sample.name for family in families for sample in family.samples}
    for path in [ROOT / "README.md", *ROOT.glob("docs/*.md"), *DEPLOY.rglob("*.[jy]*")]:
        assert set(re.findall(r"(?<![\w:])streamlogit_\w+", path.read_text())) <= served, path


def test_compose_file_is_valid():
    run_program(
        "docker-compose", "-f", DEPLOY / "compose.yaml", "--profile", "challenger", "config", "-q"
    )


def test_compose_ports_are_loopback_and_mounts_exist():
    services = read_yaml("compose.yaml")["services"].values()
    ports = [port for service in services for port in service.get("ports", ())]
    assert ports and all(port.startswith("127.0.0.1:") for port in ports)
    mounts = [volume for service in services for volume in service.get("volumes", ())]
    assert mounts and all((DEPLOY / mount.partition(":")[0]).exists() for mount in mounts)


def test_the_compose_challenger_shares_only_its_inputs():
    services = read_yaml("compose.yaml")["services"]
    champion, challenger = (
        load_config(ROOT / "config.toml", services[name]["environment"])
        for name in ("detector", "challenger")
    )
    assert champion.kafka.events == challenger.kafka.events
    assert champion.name != challenger.name and champion.kafka.flags != challenger.kafka.flags


def test_kubernetes_manifests_are_valid_and_hold_a_valid_config():
    run_program(
        Path(sys.executable).with_name("kubernetes-validate"),
        "--strict",
        DEPLOY / "kubernetes.yaml",
    )
    config_map = next(yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text()))
    assert parse_config(tomllib.loads(config_map["data"]["config.toml"])).kafka.flags


def test_systemd_unit_is_valid(tmp_path):
    unit = (DEPLOY / "streamlogit@.service").read_text()
    installed = tmp_path / "streamlogit@fraud.service"
    installed.write_text(unit.replace("/opt/streamlogit/bin/streamlogit", sys.executable))
    assert installed.name not in run_program("systemd-analyze", "verify", installed).stderr
