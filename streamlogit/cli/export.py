import argparse
from pathlib import Path

from streamlogit.cli.control import add_config_argument
from streamlogit.client.export import export_model
from streamlogit.config import load_config
from streamlogit.errors import InputError


def configure(parser: argparse.ArgumentParser) -> None:
    add_config_argument(parser)
    parser.add_argument("--out", type=Path, required=True, metavar="MODEL")
    parser.add_argument(
        "--local",
        action="store_true",
        help="use the state directory's last snapshot, without Kafka",
    )


def run(arguments: argparse.Namespace) -> None:
    config = load_config(arguments.config)
    if arguments.out.resolve() == arguments.config.resolve():
        raise InputError(f"--out would overwrite the config, {arguments.config}")
    statistics = export_model(config, arguments.out, arguments.local)
    print(
        f"Wrote model {statistics.model}, of {statistics.examples_learned:,} examples,"
        f" to {arguments.out}"
    )
