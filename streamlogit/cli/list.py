import argparse
import sys

from streamlogit.cli.control import add_config_argument, print_result
from streamlogit.client.control import ControlClient, run_control_command
from streamlogit.config import load_config
from streamlogit.errors import InputError


def configure(parser: argparse.ArgumentParser) -> None:
    add_config_argument(parser)
    parser.add_argument("operation", choices=("add", "remove", "show"))
    parser.add_argument("name", help="a list in the config's [lists]")
    parser.add_argument(
        "keys",
        nargs="*",
        metavar="KEY",
        help="default: one per line of standard input; `show` prints those that are members",
    )


def run(arguments: argparse.Namespace) -> None:
    config, name = load_config(arguments.config), arguments.name
    if arguments.operation == "show":
        members = run_control_command(config, ControlClient.load_latest_engine).get_list(name)
        if arguments.keys:
            members = sorted(set(arguments.keys).intersection(members))
        sys.stdout.writelines(f"{key if key.isprintable() else ascii(key)}\n" for key in members)
        return
    keys, is_removal = arguments.keys or _read_keys(), arguments.operation == "remove"
    summary = run_control_command(config, lambda client: client.edit_list(name, keys, is_removal))
    message = f"Keys {'removed from' if is_removal else 'added to'} {name}: {len(keys):,}"
    print_result(summary, lambda _: message)


def _read_keys() -> list[str]:
    try:
        text = "" if sys.stdin.isatty() else sys.stdin.buffer.read().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"standard input is not UTF-8 text: {error.reason}") from None
    if not (keys := list(filter(None, map(str.strip, text.splitlines())))):
        raise InputError("no keys: give them as arguments, or one per line on standard input")
    return keys
