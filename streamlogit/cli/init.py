"""`streamlogit init`: prints a config inferred from a file."""

import argparse
import sys

from streamlogit.cli.inputs import add_source_arguments, get_source, override_files_config
from streamlogit.config.files import DEFAULT_FILES_CONFIG
from streamlogit.offline.files.reader import Mailboxes
from streamlogit.offline.schema_inference.inference import infer_file_config, infer_mail_config
from streamlogit.offline.schema_inference.rendering import render_config, render_table


def configure(parser: argparse.ArgumentParser) -> None:
    add_source_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    source, files = get_source(arguments), override_files_config(arguments, DEFAULT_FILES_CONFIG)
    config = (
        infer_mail_config(files)
        if isinstance(source, Mailboxes)
        else infer_file_config(source, files)
    )
    print(render_config(config), end="", flush=True)
    print(render_table(config), file=sys.stderr)
