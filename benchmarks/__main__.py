"""Run streamlogit and its peers in turn on the same generated input, and print the ratios.

Needs Linux, Java, Maven, Redis, Python 3.14 for the peers, and two idle cores. `make bench`
installs the libraries and runs this.
"""

import argparse
import platform
import re
import sys
import tempfile
import traceback
from importlib.metadata import distributions, version
from pathlib import Path

import msgspec

from benchmarks import commands, http_api, latency, offline, throughput
from benchmarks.processes import ALL_CORES, PEER_PYTHON
from benchmarks.results import draw_chart, format_table
from benchmarks.workload import Workload

COMPARISONS = {
    "json": throughput.benchmark_json,
    "msgpack": throughput.benchmark_msgpack,
    "profiles": throughput.benchmark_profiles,
    "small_batches": throughput.benchmark_small_batches,
    "partitions": throughput.benchmark_partitions,
    "mail": throughput.benchmark_mail,
    "latency": latency.benchmark_latency,
    "http_latency": http_api.benchmark_http_latency,
    "http_peak": http_api.benchmark_http_peak,
    "idle": latency.benchmark_idle,
    "replay": offline.benchmark_replay,
    "api": offline.benchmark_api,
}
ROWS = COMPARISONS | {"commands": commands.benchmark_commands, "shapes": commands.benchmark_shapes}
PEER_PACKAGES = ("aiokafka", "confluent-kafka", "fastapi", "quixstreams", "river", "vowpalwabbit")


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("rows", nargs="*", help=f"any of {', '.join(ROWS)} (default: those up to api)")
    add("--size", type=float, default=1.0, help="scale every input; 1 is 3M events in Kafka")
    add("--runs", type=int, default=3, help="runs for each median (default: 3)")
    add(
        "--peer-seconds",
        type=float,
        default=3.0,
        help="how long a Kafka peer is timed (default: 3)",
    )
    add("--json", type=Path, default=Path("benchmark.json"), help="where to save every run")
    add("--chart", type=Path, help="draw the ratios to this PNG or SVG file")
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - ROWS.keys():
        parser.error(f"unknown rows: {', '.join(unknown)}; expected any of {', '.join(ROWS)}")
    return arguments


def describe_environment():
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    (peers,) = PEER_PYTHON.parents[1].glob("lib/python*/site-packages")
    versions = {package.name: package.version for package in distributions(path=[str(peers)])}
    return {
        "processor": processor[1] if processor else platform.machine(),
        "cores": len(ALL_CORES),
        "python": platform.python_version(),
        "streamlogit": version("streamlogit"),
        "peers on": peers.parent.name,
        **{package: versions[package] for package in PEER_PACKAGES},
    }


def main():
    arguments, results, failed = parse_arguments(), [], []
    method = {
        "size": arguments.size,
        "runs": arguments.runs,
        "peer_seconds": arguments.peer_seconds,
    }
    metadata = describe_environment() | method
    with (
        tempfile.TemporaryDirectory(prefix="benchmark-") as directory,
        Workload(Path(directory), *method.values()) as workload,
    ):
        for row in arguments.rows or COMPARISONS:
            try:
                for result in ROWS[row](workload):
                    results.append(result)
                    print(format_table([result]).split("\n", 2)[2], file=sys.stderr)
            except Exception:  # continue with the remaining rows
                traceback.print_exc()
                failed.append(row)
            saved = msgspec.json.encode(metadata | {"results": results, "failed": failed})
            arguments.json.write_bytes(msgspec.json.format(saved))
    print(f"\n{format_table(results)}\n")
    print(", ".join(f"{key} {value}" for key, value in metadata.items()))
    print(
        "Kafka rows exclude startup time. streamlogit is timed over the whole backlog, and"
        f" each peer over its first {arguments.peer_seconds:g} s of it."
    )
    if arguments.chart:
        draw_chart(results, arguments.chart)
    if failed:
        sys.exit(f"These rows could not be measured: {', '.join(failed)}")


if __name__ == "__main__":
    main()
