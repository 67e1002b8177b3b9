import argparse
import asyncio
import json
import sys
from pathlib import Path

from streamlogit.client.tail import format_decision, open_decision_reader
from streamlogit.config import Config, load_config
from streamlogit.errors import InputError

RECENT_RECORD_COUNT = 10


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-c", "--config", type=Path, required=True)
    parser.add_argument("--flagged", action="store_true", help="only the events that were flagged")
    parser.add_argument(
        "--from-start", action="store_true", help="begin with the oldest, not the latest few"
    )
    parser.add_argument(
        "--no-follow", action="store_true", help="stop at the end instead of waiting for more"
    )
    parser.add_argument("--count", type=int, metavar="N", help="stop after printing this many")
    parser.add_argument(
        "--format",
        choices=("text", "json"),
        default="text" if sys.stdout.isatty() else "json",
        help="default: text on a terminal, otherwise JSON Lines",
    )


def run(arguments: argparse.Namespace) -> None:
    config = load_config(arguments.config)
    if not config.kafka.flags:
        raise InputError(f"{arguments.config}: kafka.flags, the topic of decisions, is not set")
    if arguments.count is not None and arguments.count < 1:
        raise InputError(f"--count is {arguments.count}; expected at least 1")
    asyncio.run(_print_decisions(config, arguments))


async def _print_decisions(config: Config, arguments: argparse.Namespace) -> None:
    format_line = format_decision if arguments.format == "text" else json.dumps
    remaining_count = arguments.count or sys.maxsize
    recent_count = None if arguments.from_start else RECENT_RECORD_COUNT
    async with open_decision_reader(config, recent_count) as reader:
        while remaining_count and not (arguments.no_follow and await reader.is_caught_up()):
            decisions = await reader.poll_decisions()
            if arguments.flagged:
                decisions = [decision for decision in decisions if decision.get("flag")]
            decisions = decisions[:remaining_count]
            sys.stdout.writelines(f"{format_line(decision)}\n" for decision in decisions)
            sys.stdout.flush()
            remaining_count -= len(decisions)
