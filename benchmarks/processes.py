"""Runs the benchmarked programs on a different core from the broker."""

import contextlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parent.parent
ALL_CORES = sorted(os.sched_getaffinity(0))
PIPELINE_CORE, BROKER_CORE = {ALL_CORES[0]}, {ALL_CORES[-1]}
STREAMLOGIT = (sys.executable, "-m", "streamlogit")
PEER_PYTHON = ROOT / ".venv/peers/bin/python"  # `make bench` installs it
ENVIRONMENT = os.environ | {"PYTHONPATH": str(ROOT)}


@contextlib.contextmanager
def pin_to_cores(cores):
    """Restrict this thread to `cores`. Threads and processes that it starts inherit that."""
    previous_cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, previous_cores)


class Service:
    """A subprocess that runs on the pipeline core until its `with` block exits."""

    def __init__(self, command, directory):
        self._log = directory / "service.log"
        with pin_to_cores(PIPELINE_CORE), self._log.open("w") as log:
            self.process = subprocess.Popen(
                command, cwd=directory, env=ENVIRONMENT, stdout=log, stderr=log
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    def raise_if_exited(self):
        if self.process.poll() is not None:
            raise RuntimeError(f"{self.process.args} exited:\n{self._log.read_text()[-3000:]}")


def time_command(*command, cores=PIPELINE_CORE):
    """Run `command` on `cores`, and return its wall time in seconds."""
    with pin_to_cores(cores):
        start_time = time.perf_counter()
        result = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"{command} failed:\n{result.stderr[-3000:]}")
    return time.perf_counter() - start_time


def write_config(path, config):
    """Write the tables of `config` to `path` as TOML, with JSON syntax for values."""
    lines = [f"name = {json.dumps(config['name'])}"]
    for name, table in config.items():
        if isinstance(table, dict):
            lines += [
                f"[{name}]",
                *(f"{key} = {json.dumps(value)}" for key, value in table.items()),
            ]
    path.write_text("\n".join(lines) + "\n")
    return path
