import argparse
import math
import time

import msgspec

from streamlogit.cli.control import (
    add_config_argument,
    format_learning_state,
    format_threshold,
    format_timestamp,
)
from streamlogit.client.control import ControlClient, Status, run_control_command
from streamlogit.config import format_duration, load_config
from streamlogit.daemon.replication.commit import ModelSummary


def configure(parser: argparse.ArgumentParser) -> None:
    add_config_argument(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> None:
    status = run_control_command(load_config(arguments.config), ControlClient.fetch_status)
    if arguments.json:
        print(msgspec.json.encode(status).decode())
    else:
        print("\n".join(f"{name:<13}{value}" for name, value in _format_fields(status).items()))


def _format_fields(status: Status) -> dict[str, str]:
    fields = {
        "Detector": status.name,
        "Workers": str(status.worker_count or "none is running"),
        "Lag": ", ".join(f"{count:,} on {topic}" for topic, count in status.lag.items()),
    }
    if (model := status.model) and status.commit_time:
        fields |= {
            "Last commit": _format_age(status.commit_time),
            "Model": f"{model.model_version}, {'ready' if model.is_ready else 'not ready'}",
            "Learning": format_learning_state(model),
            "Threshold": format_threshold(model),
            "Events": f"{model.event_count:,} decided, {model.flag_count:,} flagged,"
            f" {model.waiting_event_count:,} waiting for a label,"
            f" {model.duplicate_count:,} duplicates",
            "Actions": ", ".join(
                f"{count:,} {name}"
                for name, count in (model.action_counts | {"held out": model.holdout_count}).items()
            ),
            "Examples": f"{model.example_count:,} learned"
            + ("" if model.log_loss is None else f", recent log loss {model.log_loss:.4g}"),
            "Precision": "not observable" if model.precision is None else f"{model.precision:.1%}",
            "Entities": f"{model.entity_count:,}",
        } | _format_feedback(model)
    return fields | {
        "Snapshot": _format_age(status.snapshot_time),
        "Rollback": f"as far as {format_timestamp(math.ceil(status.rollback_times[0]))}",
    }


def _format_feedback(model: ModelSummary) -> dict[str, str]:
    """Describe the label delay distribution of `model`, and how it treats missing labels."""
    fields = {}
    if model.label_delays:
        # For each quantile, the first bucket that reaches it.
        points = {
            next(
                (point for point in model.label_delays if point[1] >= quantile),
                model.label_delays[-1],
            )
            for quantile in (0.5, 0.9, math.inf)
        }
        fields["Label delay"] = ", ".join(
            f"{fraction:.0%} within {format_duration(seconds)}"
            for seconds, fraction in sorted(points)
        )
    if model.silence:
        fields["Silence"] = {
            "counted": "counted: an event with no label is evidence of a negative",
            "paused": f"not counted for {format_duration(model.silence_lag_seconds)}: labels have"
            " stopped or learning is frozen",
            "ignored": "ignored: only labelled events are learned",
        }[model.silence]
    return fields


def _format_age(timestamp: float) -> str:
    return f"{format_duration(max(0, time.time() - timestamp))} ago"
