"""Arguments and output that the commands for a running detector share."""

import argparse
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path

from streamlogit.client.control import run_control_command
from streamlogit.config import load_config
from streamlogit.daemon.replication.commit import ModelSummary
from streamlogit.daemon.replication.entries import Entry


def add_config_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-c", "--config", type=Path, required=True)


def send_learning_command(arguments: argparse.Namespace, command: Entry) -> None:
    """Send `command` to the detector of `arguments.config`, and print whether it is learning."""
    config = load_config(arguments.config)
    summary = run_control_command(config, lambda client: client.send_commands(command))
    print_result(summary, describe_model)


def print_result(summary: ModelSummary | None, describe: Callable[[ModelSummary], str]) -> None:
    """Print `describe(summary)`, or that the command is pending if `summary` is None."""
    pending_message = "No worker is running. This takes effect when one starts."
    print(describe(summary) if summary else pending_message)


def format_learning_state(summary: ModelSummary) -> str:
    if summary.is_guard_tripped:
        return "stopped by the guard, until `resume`"
    return "frozen, until `resume`" if summary.is_frozen else "on"


def describe_model(summary: ModelSummary) -> str:
    state = format_learning_state(summary)
    suffix = "" if summary.is_ready else ", which has learned too little to flag anything"
    return f"Learning is {state}. The model is {summary.model_version}{suffix}."


def format_threshold(summary: ModelSummary) -> str:
    review, holdout = summary.policy.review, summary.policy.holdout
    parts = [_format_policy(summary)]
    parts += [] if review is None else [f"review from {review:g}"]
    parts += [f"holdout {holdout:g}"] if holdout else []
    return "; ".join(parts)


def _format_policy(summary: ModelSummary) -> str:
    config = summary.policy
    if config.policy == "fixed":
        return f"fixed at {config.target:g}"
    if config.policy == "cost":
        return f"cost {config.target:g}, divided by each event's amount"
    # An adaptive threshold stays at 1 until it has observed a few scores.
    is_initialized = summary.threshold is not None and summary.threshold < 1
    suffix = f", now at {summary.threshold:.4g}" if is_initialized else ""
    return f"{config.policy} {config.target:g}{suffix}"


def format_timestamp(timestamp: float) -> str:
    """Format `timestamp`, in seconds since the epoch, in a form that `rollback --to` accepts."""
    return datetime.fromtimestamp(timestamp, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
