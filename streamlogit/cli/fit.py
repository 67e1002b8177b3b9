"""`streamlogit fit`: trains a model on a whole file in batch."""

import argparse
from functools import partial
from pathlib import Path

from streamlogit.cli.inputs import add_stream_arguments, open_stream, validate_outputs
from streamlogit.offline.training.fit import fit_model
from streamlogit.offline.training.review import evaluate_fit
from streamlogit.storage.model_file import save_model
lazy from streamlogit.offline.backtest.report import Report


def configure(parser: argparse.ArgumentParser) -> None:
    add_stream_arguments(parser)
    parser.add_argument("--out", type=Path, metavar="MODEL", required=True, help="the model file")


def run(arguments: argparse.Namespace) -> None:
    validate_outputs(arguments, arguments.out, arguments.report)
    stream = open_stream(arguments)
    fitted = fit_model(stream)
    observe = partial(Report, kind="fit") if arguments.report else None
    engine, summary, report = evaluate_fit(stream, fitted, observe)
    save_model(engine, arguments.out)
    if report is not None:
        report.write(arguments.report, engine, summary)
    for name, value in fitted.format_metrics():
        print(f"{name:<22}{value:>14}")
    print(summary)
