"""Parses the command line, and converts errors to a one-line message and an exit status.

A command is a module with `configure(parser)` and `run(arguments)`. Only the requested one is
imported, so that no command loads another's dependencies.
"""

import argparse
import gc
import importlib
import os
import sys
lazy from importlib.metadata import version

from streamlogit.errors import StreamlogitError

COMMANDS = {
    "demo": "run the daemon on an embedded broker with simulated traffic",
    "init": "print a config inferred from a sample file",
    "replay": "back-test: run the daemon's engine over a file",
    "fit": "fit a model to a file by L-BFGS",
    "score": "score a file with a model, without learning",
    "inspect": "show a model's settings, age and strongest features",
    "run": "run the daemon; start more copies to scale out",
    "send": "put a file's rows on the events topic",
    "tail": "print decisions as they are published",
    "status": "show the state of a running detector",
    "threshold": "change a running detector's threshold",
    "list": "add keys to a running detector's list, remove them, or show it",
    "explain": "show why a running detector blocked or allowed an event",
    "freeze": "stop a running detector from learning",
    "resume": "let a frozen detector learn again",
    "rollback": "restore a running detector's learned state from an earlier time",
    "export": "write a running detector's model to a file",
}
INTERRUPTED_EXIT_STATUS = 130


def parse_arguments(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="streamlogit", description="Online fraud and spam detection.", allow_abbrev=False
    )
    installed_version = version("streamlogit") if argv[:1] == ["--version"] else ""
    parser.add_argument("--version", action="version", version=installed_version)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if argv[:1] == [name]:
            module = importlib.import_module(f"streamlogit.cli.{name}")
            module.configure(command)
            command.set_defaults(run=module.run)
    return parser.parse_args(argv)


def main(argv: list[str] | None = None) -> int:
    arguments = parse_arguments(sys.argv[1:] if argv is None else argv)
    try:
        arguments.run(arguments)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader has closed the pipe. This prevents an error in Python's final flush.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (StreamlogitError, OSError) as error:
        print(f"streamlogit: {error}", file=sys.stderr)
        return error.exit_status if isinstance(error, StreamlogitError) else 1
    except KeyboardInterrupt:
        return INTERRUPTED_EXIT_STATUS
    return 0


def run_console_script() -> int:
    """Run `main` as the console script, with the process tuned for a fast start and exit."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Idle BLAS threads spin, and none is used.
    gc.set_threshold(100_000)  # Imports make millions of objects, and little garbage.
    sys.meta_path.insert(0, _PandasImportBlocker())
    status = main()
    gc.freeze()  # Otherwise the collection at exit traverses every object.
    return status


class _PandasImportBlocker:
    """Blocks the import of pandas, which Arrow attempts and which takes 0.2 s."""

    def find_spec(self, name: str, *_: object, **__: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name)
