"""Runs Prometheus on loopback, with the project's alerting rules."""

import contextlib
import json
import shutil
import subprocess
import urllib.parse
import urllib.request
from pathlib import Path

import pytest

from benchmarks.harness.polling import find_free_port, wait_until

ALERTS = Path(__file__).parents[2] / "deploy/prometheus/alerts.yml"


class Prometheus:
    def __init__(self, address):
        self._address = address

    def request_api(self, path, **parameters):
        url = f"http://{self._address}/api/v1/{path}?{urllib.parse.urlencode(parameters)}"
        with urllib.request.urlopen(url, timeout=30) as response:
            return json.load(response)["data"]

    def query_series(self, expression):
        """Return the labels and value of each series of `expression`."""
        results = self.request_api("query", query=expression)["result"]
        return [(result["metric"], float(result["value"][1])) for result in results]

    def query_values(self, expression):
        return [value for _, value in self.query_series(expression)]

    def get_firing_alerts(self):
        """Return the (alert name, detector) pairs that are firing."""
        firing = self.query_series('ALERTS{alertstate="firing"}')
        return {(labels["alertname"], labels["detector"]) for labels, _ in firing}

    def is_up(self):
        with contextlib.suppress(OSError):
            return bool(self.request_api("query", query="1"))


@contextlib.contextmanager
def run_prometheus(workers, directory):
    if not shutil.which("prometheus"):
        pytest.skip("Prometheus is not installed: apt install prometheus")
    targets = [f"127.0.0.1:{worker.port}" for worker in workers]
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(ALERTS)],
        "scrape_configs": [{"job_name": "streamlogit", "static_configs": [{"targets": targets}]}],
    }
    (directory / "prometheus.yml").write_text(json.dumps(config))
    address = f"127.0.0.1:{find_free_port()}"
    command = ["prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=prometheus-data"]
    with (directory / "prometheus.log").open("w") as log:
        process = subprocess.Popen(
            [*command, f"--web.listen-address={address}"], cwd=directory, stderr=log
        )
    try:
        prometheus = Prometheus(address)
        wait_until(prometheus.is_up, "Prometheus")
        yield prometheus
    finally:
        process.kill()
        process.wait()
