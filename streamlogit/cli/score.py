"""`streamlogit score`: scores a file with a model, without learning."""

import argparse
from pathlib import Path

from streamlogit.cli.inputs import (
    add_source_arguments,
    get_source,
    override_files_config,
    validate_outputs,
)
from streamlogit.config import load_config
from streamlogit.config.files import DEFAULT_FILES_CONFIG
from streamlogit.offline.backtest.replay import score_stream
from streamlogit.offline.event_stream import EventStream
from streamlogit.storage.model_file import load_model
from streamlogit.storage.scratch import ScratchFile


def configure(parser: argparse.ArgumentParser) -> None:
    add_source_arguments(parser)
    parser.add_argument("--model", type=Path, required=True)
    parser.add_argument(
        "--out", type=Path, required=True, metavar="FILE", help="gets one decision for each row"
    )
    parser.add_argument("-c", "--config", type=Path, help="only its [files] section is used")


def run(arguments: argparse.Namespace) -> None:
    validate_outputs(arguments, arguments.out, extra_input=arguments.model)
    files = load_config(arguments.config).files if arguments.config else DEFAULT_FILES_CONFIG
    engine = load_model(arguments.model, memory=ScratchFile(None))
    stream = EventStream(
        get_source(arguments),
        engine.settings,
        override_files_config(arguments, files),
        learning=False,
    )
    print(score_stream(stream, engine, arguments.out))
