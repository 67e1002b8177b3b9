import argparse

from streamlogit.cli.control import add_config_argument, send_learning_command
from streamlogit.daemon.replication.entries import Resume


def configure(parser: argparse.ArgumentParser) -> None:
    add_config_argument(parser)


def run(arguments: argparse.Namespace) -> None:
    send_learning_command(arguments, Resume())
