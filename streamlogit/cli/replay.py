"""`streamlogit replay`: back-tests a config on a file."""

import argparse
from pathlib import Path

from streamlogit.cli.inputs import add_stream_arguments, open_stream, validate_outputs
from streamlogit.engine.engine import Engine
from streamlogit.offline.backtest.replay import replay_stream
from streamlogit.storage.model_file import load_model, save_model
from streamlogit.storage.scratch import ScratchFile
lazy from streamlogit.offline.backtest.report import Report


def configure(parser: argparse.ArgumentParser) -> None:
    add_stream_arguments(parser)
    parser.add_argument("--model", type=Path, help="start from this model")
    parser.add_argument("--save", type=Path, metavar="MODEL", help="save the model it ends with")
    parser.add_argument("--out", type=Path, metavar="FILE", help="write one decision for each row")
    parser.add_argument(
        "--features",
        type=Path,
        metavar="FILE.parquet",
        help="write each event's feature values at scoring time, and its final label",
    )


def run(arguments: argparse.Namespace) -> None:
    validate_outputs(arguments, arguments.out, arguments.features, arguments.report, arguments.save)
    validate_outputs(
        arguments, arguments.out, arguments.features, arguments.report, extra_input=arguments.model
    )
    stream = open_stream(arguments, requires_delay=True)

    def create_engine() -> Engine:
        if arguments.model:
            return load_model(arguments.model, stream.settings, ScratchFile(None))
        return Engine(stream.settings, ScratchFile(None))

    observe = Report if arguments.report else None
    engine, summary, report = replay_stream(
        stream, create_engine, out=arguments.out, features=arguments.features, observe=observe
    )
    if arguments.save:
        save_model(engine, arguments.save)
    if report is not None:
        report.write(arguments.report, engine, summary)
    print(summary)
