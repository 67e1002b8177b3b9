import argparse
import math

import msgspec

from streamlogit.cli.control import add_config_argument, format_timestamp
from streamlogit.client.control import ControlClient, run_control_command
from streamlogit.client.tail import replace_control_characters
from streamlogit.config import load_config
from streamlogit.engine.results import Explanation, Reason
from streamlogit.errors import StreamlogitError


def configure(parser: argparse.ArgumentParser) -> None:
    add_config_argument(parser)
    parser.add_argument("id", help="the id of an event that is still within labels.wait")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> None:
    engine = run_control_command(load_config(arguments.config), ControlClient.load_latest_engine)
    if not (explanation := engine.explain(arguments.id)):
        raise StreamlogitError(
            f"no event with the id {arguments.id!r} is stored: it is unknown or has expired"
        )
    if arguments.json:
        print(msgspec.json.encode(explanation).decode())
        return
    for name, lines in _format_sections(explanation).items():
        for index, line in enumerate(lines):
            print(f"{'' if index else name:<13}{replace_control_characters(line)}")


def _format_sections(explanation: Explanation) -> dict[str, list[str]]:
    action = explanation.action
    action += f", by the rule {explanation.rule}" if explanation.rule else ""
    action += ", as a holdout" if explanation.holdout else ""
    score = f"{explanation.score:.4g}, against a threshold of {explanation.threshold:.4g}"
    current_score, other_weight = explanation.current_score, explanation.other_weight
    return {
        "Event": [explanation.id],
        "Time": [format_timestamp(explanation.time)] if math.isfinite(explanation.time) else [],
        "Action": [action],
        "Score": [score],
        "Model": [f"{explanation.model}, {'ready' if explanation.ready else 'not ready'}"],
        "Reasons": _format_reasons(explanation.reasons),
        "Label": [explanation.label or "none yet"],
        "Inputs": [f"{name}: {_format_value(value)}" for name, value in explanation.inputs.items()],
        "Score now": [] if current_score is None else [f"{current_score:.4g}, from these log-odds"],
        "Raised by": _format_reasons(explanation.raised_by),
        "Lowered by": _format_reasons(explanation.lowered_by),
        "Other": [] if other_weight is None else [f"{other_weight:+6.2f}  intercept and the rest"],
    }


def _format_reasons(reasons: list[Reason]) -> list[str]:
    return [f"{reason.weight:+6.2f}  {reason.text}" for reason in reasons]


def _format_value(value: float | str | None) -> str:
    return "missing" if value is None else value if isinstance(value, str) else f"{value:.7g}"
