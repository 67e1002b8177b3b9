import argparse
import asyncio
import functools
import signal
import sys
import time

from streamlogit.client.demo import Demo, start_demo
from streamlogit.client.tail import DecisionMessage, format_decision
from streamlogit.daemon.logs import register_compile_callback
from streamlogit.errors import InputError
from streamlogit.offline.simulation.scenarios import FraudScenario, Scenario, SpamScenario

MAX_EVENT_COUNT = 20_000_000
PERIOD_COUNT = 12
LINE_WIDTH = 100
DEFAULT_DURATION_SECONDS = 10  # paces the output so that it can be read

print_line = functools.partial(print, flush=True)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--mail", action="store_true", help="filter spam instead of card fraud")
    parser.add_argument(
        "--serve",
        nargs="?",
        const="127.0.0.1:0",
        metavar="HOST:PORT",
        help="keep the detector running afterwards, with its HTTP API (default: a free local port)",
    )
    parser.add_argument(
        "--events",
        type=int,
        metavar="N",
        help=f"default: {FraudScenario.default_event_count} payments"
        f" or {SpamScenario.default_event_count} messages",
    )


def run(arguments: argparse.Namespace) -> None:
    scenario_class = SpamScenario if arguments.mail else FraudScenario
    event_count = (
        scenario_class.default_event_count if arguments.events is None else arguments.events
    )
    if not 0 < event_count <= MAX_EVENT_COUNT:
        raise InputError(f"--events is {event_count:,}, expected 1 to {MAX_EVENT_COUNT:,}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that cleanup runs
    register_compile_callback(
        lambda: print_line("Compiling the kernels, which only the first start has to do...")
    )
    duration_seconds = DEFAULT_DURATION_SECONDS if arguments.events is None else 0
    asyncio.run(_run_demo(scenario_class(event_count), duration_seconds, arguments.serve))


async def _run_demo(scenario: Scenario, duration_seconds: float, listen: str | None) -> None:
    tables = scenario.tables | ({"server": {"listen": listen}} if listen else {})
    async with start_demo(tables) as demo:
        broker = demo.config.kafka.bootstrap_servers
        print_line(f"Broker:  {broker} (embedded: at-least-once, no storage)")
        print_line(f"Metrics: http://{demo.daemon.metrics_address}/metrics")
        print_line(f"\n{scenario.introduction}")
        print_line("One flag of each period is shown, with reasons in log-odds.\n")
        await _print_periods(demo, scenario, duration_seconds)
        print_line("\nSummary", *scenario.format_summary(), sep="\n  ")
        if listen:
            print_line("\nThe detector keeps running until Ctrl-C. Try:\n")
            print_line(demo.format_curl_command())
            await asyncio.Future()


async def _print_periods(demo: Demo, scenario: Scenario, duration_seconds: float) -> None:
    print_line(scenario.format_header())
    start_time, total_count = time.monotonic(), scenario.event_count
    decided_count, period_start, is_example_shown = 0, 0, False
    for burst in scenario.generate_bursts(demo.config.settings):
        for decision in await demo.decide_burst(burst):
            row = int(decision["id"]) - 1
            decided_count = max(decided_count, row + 1)
            scenario.scores[row], scenario.flags[row] = decision["score"], decision["flag"]
            scenario.ready[row] = decision["ready"]
            if not is_example_shown and scenario.is_example(row):
                print_line(_format_example(decision))
                is_example_shown = True
        if decided_count * PERIOD_COUNT // total_count > period_start * PERIOD_COUNT // total_count:
            print_line(scenario.format_period(slice(period_start, decided_count)))
            period_start, is_example_shown = decided_count, False
        due_time = start_time + duration_seconds * decided_count / total_count
        await asyncio.sleep(due_time - time.monotonic())


def _format_example(decision: DecisionMessage) -> str:
    long_line, short_line = (
        f"{'':10}{format_decision(decision, reason_count)}" for reason_count in (2, 1)
    )
    line = long_line if len(long_line) <= LINE_WIDTH else short_line
    return f"\x1b[2m{line}\x1b[0m" if sys.stdout.isatty() else line
