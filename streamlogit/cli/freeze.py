import argparse

from streamlogit.cli.control import add_config_argument, send_command, tell_learning
from streamlogit.daemon.replication.entries import Freeze


def configure(parser: argparse.ArgumentParser) -> None:
    add_config_argument(parser)


def run(arguments: argparse.Namespace) -> None:
    send_command(arguments, Freeze(), tell_learning)
