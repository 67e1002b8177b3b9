import argparse
from typing import get_args

from streamlogit.cli.control import add_config_argument, format_threshold, print_result
from streamlogit.client.control import run_control_command
from streamlogit.config import load_config
from streamlogit.config.model import Policy


def configure(parser: argparse.ArgumentParser) -> None:
    add_config_argument(parser)
    parser.add_argument(
        "value", type=float, nargs="?", help="the policy's target; omit it to print the threshold"
    )
    parser.add_argument("--value", type=float, dest="named_value", help=argparse.SUPPRESS)
    parser.add_argument("--policy", choices=get_args(Policy), help="default: the active policy")
    parser.add_argument(
        "--review",
        type=parse_review,
        default=argparse.SUPPRESS,
        metavar="SCORE",
        help='the score from which the action is "review", or "off"',
    )
    parser.add_argument(
        "--holdout", type=float, metavar="FRACTION", help="of the model's blocks that are allowed"
    )


def parse_review(text: str) -> float | None:
    return None if text == "off" else float(text)


def run(arguments: argparse.Namespace) -> None:
    value = arguments.named_value if arguments.value is None else arguments.value
    options = {"policy": arguments.policy, "value": value, "holdout": arguments.holdout}
    changes = {name: option for name, option in options.items() if option is not None}
    if "review" in arguments:
        changes["review"] = arguments.review
    summary = run_control_command(
        load_config(arguments.config), lambda client: client.set_threshold(**changes)
    )
    print_result(summary, lambda summary: f"The threshold is {format_threshold(summary)}.")
