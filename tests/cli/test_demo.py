import json
import os
import re
import shlex
import signal
import subprocess
import sys
import urllib.request
import zipfile
from pathlib import Path

import pytest

from streamlogit.cli.main import main

ROOT = Path(__file__).parents[2]
DEMO_COMMAND = [sys.executable, "-m", "streamlogit", "demo"]
CACHE_DEBUG_ENVIRONMENT = os.environ | {"NUMBA_DEBUG_CACHE": "1", "PYTHONPATH": str(ROOT)}


def run_command(command, **options):
    result = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def parse_numbers(pattern, output):
    return [float(number) for number in re.findall(pattern, output, re.M)]


def parse_kernel_paths(output):
    return set(re.findall(r"data (?:loaded from|saved to) '(.*)'", output))


@pytest.fixture(scope="module")
def precompiled_kernels():
    script = [sys.executable, ROOT / "deploy/compile_kernels.py"]
    return parse_kernel_paths(run_command(script, env=CACHE_DEBUG_ENVIRONMENT))


def test_demo_learns_fraud_and_adapts_to_pattern_shift(precompiled_kernels):
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(DEMO_COMMAND, text=True, env=CACHE_DEBUG_ENVIRONMENT, **streams) as demo:
        output = ""
        while not (metrics := re.search(r"Metrics: (\S+)", output)):
            output += next(demo.stdout)
        with urllib.request.urlopen(metrics[1]) as response:
            assert b"streamlogit_events_total" in response.read()
        output += demo.stdout.read()
        assert (demo.stderr.read(), demo.wait()) == ("", 0)
    assert re.search(r"FLAG .* id \d+ .*(device and card|km/h).*\(\+\d", output)
    losses = parse_numbers(r"^ +\d+ +([\d.]+) █", output)
    assert len(losses) == 12 and losses[4] < losses[1] < losses[0]
    new_pattern_recalls = parse_numbers(r"% +[\d.]+% +(\d+)%$", output)
    assert new_pattern_recalls[0] < max(new_pattern_recalls) > 75
    assert "Decided 210,000 payments" in output and "Compiling" not in output
    assert set() < parse_kernel_paths(output) <= precompiled_kernels


def test_mail_demo_learns_spam(precompiled_kernels):
    output = run_command([*DEMO_COMMAND, "--mail", "--events", "6000"], env=CACHE_DEBUG_ENVIRONMENT)
    assert parse_numbers(r"last quarter: .* spam caught (\d+)%", output)[0] > 75
    assert parse_numbers(r"last quarter: .* false alarms ([\d.]+)%", output)[0] < 4
    assert "FLAG" in output
    assert set() < parse_kernel_paths(output) <= precompiled_kernels


def test_serve_prints_a_curl_command_that_gets_a_recorded_decision():
    command = [*DEMO_COMMAND, "--serve", "--events", "500"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as demo:
        try:
            curl = shlex.split(next(line for line in demo.stdout if line.startswith("curl")))
            # A loaded machine may exceed server.timeout. A retry then finds the event in the log.
            decisions = (json.loads(subprocess.check_output([*curl, "-s"])) for _ in range(50))
            decision = next(reply for reply in decisions if "recorded" not in reply)
        finally:
            demo.send_signal(signal.SIGINT)
    assert (decision["id"], demo.returncode) == ("example-1", 130)


@pytest.mark.parametrize("count", ["0", "-5", "999999999999"])
def test_out_of_range_event_count_is_rejected(count, capsys):
    assert main(["demo", "--events", count]) == 2
    assert "--events" in capsys.readouterr().err


def test_read_only_install_without_home_compiles_without_cache(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "--target=wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    install_directory = tmp_path / "install"
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(install_directory)
    for source in (ROOT / "streamlogit").rglob("*"):
        assert (
            "__pycache__" in source.parts or (install_directory / source.relative_to(ROOT)).exists()
        )

    # Permissions do not restrict root, so a regular file blocks each cache directory.
    for package in install_directory.rglob("__init__.py"):
        package.with_name("__pycache__").touch()
    (tmp_path / "file").touch()
    initial_paths = set(tmp_path.rglob("*"))
    environment = {"HOME": str(tmp_path / "file" / "home"), "PATH": os.environ["PATH"]}
    output = run_command([*DEMO_COMMAND, "--events", "12"], cwd=install_directory, env=environment)
    assert output.count("Compiling") == 1 and "Decided 12 payments" in output
    assert set(tmp_path.rglob("*")) == initial_paths
