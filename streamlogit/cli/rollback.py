import argparse
import contextlib
import time
from datetime import UTC, datetime

from streamlogit.cli.control import (
    add_config_argument,
    describe_model,
    format_timestamp,
    print_result,
)
from streamlogit.client.control import run_control_command
from streamlogit.config import load_config, parse_duration
from streamlogit.errors import InputError


def configure(parser: argparse.ArgumentParser) -> None:
    add_config_argument(parser)
    parser.add_argument(
        "--to",
        required=True,
        metavar="WHEN",
        help='how long ago, like "2h", or a time, like "2026-03-04T15:30" (default zone: UTC)',
    )


def run(arguments: argparse.Namespace) -> None:
    target_time = _parse_target_time(arguments.to)
    summary, restored_time = run_control_command(
        load_config(arguments.config), lambda client: client.roll_back_model(target_time)
    )
    prefix = f"Rolled back to {format_timestamp(restored_time)}."
    print_result(summary, lambda summary: f"{prefix} {describe_model(summary)}")


def _parse_target_time(text: str) -> float:
    with contextlib.suppress(InputError):
        return time.time() - parse_duration(text.removesuffix("ago"))
    try:
        parsed = datetime.fromisoformat(text)
    except ValueError:
        raise InputError(
            f'--to is "{text}"; expected a duration like "2h" or a time like "2026-03-04T15:30"'
        ) from None
    timestamp = parsed.replace(tzinfo=parsed.tzinfo or UTC).timestamp()
    if timestamp > time.time():
        raise InputError(f"--to {format_timestamp(timestamp)} is in the future")
    return timestamp
