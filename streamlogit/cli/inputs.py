"""The arguments of the commands that read files."""

import argparse
import os
from pathlib import Path

from msgspec.structs import replace

from streamlogit.config import load_config, parse_duration
from streamlogit.config.files import FilesConfig
from streamlogit.errors import InputError
from streamlogit.offline.event_stream import EventStream
from streamlogit.offline.files.formats import is_table_path
from streamlogit.offline.files.reader import Mailboxes
lazy from streamlogit.offline.files.mail_store import is_mailbox


def add_source_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", type=Path, nargs="?", metavar="FILE", help="CSV, Excel, JSON Lines, Parquet or mail"
    )
    for label in ("spam", "ham"):
        parser.add_argument(
            f"--{label}",
            type=Path,
            action="append",
            default=[],
            metavar="PATH",
            help=f"an mbox, a Maildir or a directory of {label}; may be repeated",
        )
    group = parser.add_argument_group("how files are read; these override the config's [files]")
    group.add_argument("--date-order", choices=("day_first", "month_first"), help="of 03/04/2026")
    group.add_argument("--decimal", choices=".,", metavar="MARK", help='"." or ","')
    group.add_argument(
        "--time-numbers", choices=("epoch", "spreadsheet"), help="what a time like 46085.5 counts"
    )
    group.add_argument("--sheet", metavar="NAME", help="of a workbook that has several")
    group.add_argument("--encoding", help="such as cp1252 or utf-16 (default: utf-8)")
    group.add_argument(
        "--no-quotes",
        dest="quotes",
        action="store_const",
        const=False,
        help="quotes are plain text",
    )
    group.add_argument(
        "--skip-bad-rows", action="store_const", const=True, help="list them instead of stopping"
    )


def add_stream_arguments(parser: argparse.ArgumentParser) -> None:
    """Add `--report` and the arguments that `open_stream` reads to `parser`."""
    parser.add_argument("-c", "--config", type=Path, required=True)
    add_source_arguments(parser)
    parser.add_argument("--report", type=Path, metavar="FILE.html", help="write a page of charts")
    parser.add_argument(
        "--label-delay",
        metavar="DURATION",
        help="each row's label arrives this much later in event time, such as 7d",
    )
    parser.add_argument(
        "--labels",
        type=Path,
        metavar="FILE",
        help="a file of labels: id, label and, if known, time",
    )
    parser.add_argument(
        "--keep-order", action="store_true", help="do not sort rows that are out of time order"
    )


def get_source(arguments: argparse.Namespace) -> Path | Mailboxes:
    path: Path | None = arguments.file
    if arguments.spam or arguments.ham:
        return Mailboxes(arguments.spam, arguments.ham, [path] if path else [])
    if path is None:
        raise InputError("name a FILE, or mailboxes with --spam and --ham")
    if is_table_path(path):
        return path
    return Mailboxes([], [], [path]) if is_mailbox(path) else path


def override_files_config(arguments: argparse.Namespace, files: FilesConfig) -> FilesConfig:
    options = {name: getattr(arguments, name, None) for name in FilesConfig.__struct_fields__}
    return replace(files, **{name: value for name, value in options.items() if value is not None})


def open_stream(arguments: argparse.Namespace, *, requires_delay: bool = False) -> EventStream:
    """Open the input in `arguments`. With `requires_delay`, an unknown label delay is an error."""
    config, delay = load_config(arguments.config), arguments.label_delay
    stream = EventStream(
        get_source(arguments),
        config.settings,
        override_files_config(arguments, config.files),
        labels=arguments.labels,
        label_delay=None if delay is None else parse_duration(delay),
        keep_order=arguments.keep_order,
    )
    if requires_delay and stream.needs_label_delay and config.kafka.labels:
        raise InputError(
            "kafka.labels says that labels arrive after their events, but the file does not say"
            " when, and immediate labels would inflate every metric: pass --label-delay with the"
            " usual delay, such as 7d, or 0 if there is none"
        )
    return stream


def validate_outputs(
    arguments: argparse.Namespace, *outputs: Path | None, extra_input: Path | None = None
) -> None:
    """Raise InputError if one of `outputs` is unwritable, repeated, or also an input.

    The inputs are the paths in `arguments`, and `extra_input`.
    """
    inputs = [getattr(arguments, name, None) for name in ("file", "labels", "config")]
    used_paths = [
        Path(path) for path in (extra_input, *inputs, *arguments.spam, *arguments.ham) if path
    ]
    for output in filter(None, outputs):
        for path in used_paths:
            is_same_file = output.exists() and path.exists() and output.samefile(path)
            if is_same_file or output.resolve() == path.resolve():
                raise InputError(f"cannot write {output}: this command also uses it as {path}")
        if output.is_dir() or not os.access(output.parent, os.W_OK):
            raise InputError(f"cannot write {output}: it must be a file in a writable directory")
        used_paths.append(output)
