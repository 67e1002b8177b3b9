"""Run the daemon under faults, or measure what recovery costs. Exits 1 if a check fails.

Needs Linux, Java, Maven and `pip install -e '.[dev]'`.
"""

import argparse
import shutil
import signal
import sys
import tempfile
from pathlib import Path

from benchmarks.faults import costs
from benchmarks.faults.chaos import run_chaos_test

# Each command's function and default options. A function yields (name, value, passed) tuples.
COMMANDS = {
    "chaos": (run_chaos_test, {"faults": 300, "events": 5_000_000, "rate": 4500, "seed": 0}),
    "failover": (costs.measure_failover, {"runs": 5, "rate": 2000}),
    "restart": (costs.measure_restart, {"events": 5_000_000, "entities": 1_000_000}),
    "soak": (costs.run_soak_test, {"minutes": 60, "rate": 5000}),
    "scale-out": (costs.measure_scale_out, {"events": 2_000_000}),
}


def parse_arguments(argv):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.faults", description=__doc__)
    commands = parser.add_subparsers(description="chaos is the default")
    for command_name, (run, options) in COMMANDS.items():
        command = commands.add_parser(command_name, help=run.__doc__.splitlines()[0])
        command.set_defaults(run=run)
        for name, default in options.items():
            command.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    deliveries = "exactly_once", "at_least_once"
    commands.choices["chaos"].add_argument(
        "--http-rate", type=int, default=50, help="0 turns the HTTP API off; default: 50"
    )
    commands.choices["chaos"].add_argument("--delivery", choices=deliveries, default=deliveries[0])
    has_command = argv and argv[0] in (*commands.choices, "-h", "--help")
    return parser.parse_args(argv if has_command else ["chaos", *argv])


def main():
    arguments, failed = parse_arguments(sys.argv[1:]), False
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    directory = Path(tempfile.mkdtemp(prefix="faults-"))
    print(f"Workers' logs are in {directory}, and are kept if the run fails.", flush=True)
    for name, value, passed in arguments.run(directory, arguments):
        formatted = f"{value:,}" if isinstance(value, int) else f"{value:,.2f}"
        print(f"{name:68} {formatted:>12}{'' if passed else '  FAILED'}", flush=True)
        failed |= not passed
    if failed:
        sys.exit(1)
    shutil.rmtree(directory)


if __name__ == "__main__":
    main()
