"""`streamlogit inspect`: prints a model file's settings, statistics and largest weights."""

import argparse
import math
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from streamlogit.config import Settings, format_duration
from streamlogit.engine.engine import Engine
from streamlogit.engine.results import Reason, Statistics
from streamlogit.errors import InputError
from streamlogit.offline.formatting import describe_settings, escape_control_characters, format_time
from streamlogit.storage.model_file import load_model
from streamlogit.storage.scratch import ScratchFile


class Inspection(msgspec.Struct):
    saved: float
    settings: Settings
    stats: Statistics
    strongest: dict[str, list[Reason]]  # by class; a two-class model has only "positive"


def configure(parser: argparse.ArgumentParser) -> None:
    model = parser.add_mutually_exclusive_group(required=True)
    model.add_argument("file", nargs="?", type=Path, metavar="MODEL", help="a model file")
    model.add_argument("--model", type=Path, metavar="M", help="the same")
    parser.add_argument(
        "--top", type=int, metavar="N", help="features to list (default: 20, or 5 for each class)"
    )
    parser.add_argument("--json", action="store_true", help="print everything as JSON")


def run(arguments: argparse.Namespace) -> None:
    if arguments.top is not None and arguments.top < 1:
        raise InputError(f"--top must be at least 1, got {arguments.top}")
    path = arguments.file or arguments.model
    engine = load_model(path, memory=ScratchFile(None))
    inspection = Inspection(
        path.stat().st_mtime,
        engine.settings,
        engine.get_statistics(),
        _get_top_features(engine, arguments.top),
    )
    if arguments.json:
        print(msgspec.json.format(msgspec.json.encode(inspection)).decode())
    else:
        print("\n".join(_format_inspection(inspection)))


def _get_top_features(engine: Engine, count: int | None) -> dict[str, list[Reason]]:
    classes = engine.settings.model.classes
    count = count or (5 if classes else 20)
    return {
        name: engine.get_top_weights(count, index)
        for index, name in enumerate(classes or ["positive"])
    }


def _format_inspection(inspection: Inspection) -> Iterator[str]:
    yield from _format_section(inspection.settings.name, _format_statistics(inspection))
    yield from _format_section("\nSettings", describe_settings(inspection.settings))
    for name, features in inspection.strongest.items():
        class_suffix = f" of {name}" if inspection.settings.model.classes else ""
        rows = ((f"{feature.weight:+.4g}", feature.text) for feature in features)
        yield from _format_section(f"\nStrongest features{class_suffix}, in log-odds", rows)


def _format_statistics(inspection: Inspection) -> Iterator[tuple[str, str]]:
    stats = inspection.stats
    state = "ready" if stats.ready else "not ready: it has not learned enough to flag"
    yield "state", state + (", frozen" if stats.frozen else "")
    yield "saved", _format_time_with_age(inspection.saved)
    if not math.isnan(stats.clock):
        yield "first event", f"{format_time(stats.first_time)} UTC"
        yield "latest event", _format_time_with_age(stats.clock)
    yield "version", str(stats.model)
    yield "events seen", f"{stats.events:,}"
    yield "examples learned", f"{stats.examples_learned:,}"
    if inspection.settings.labels:
        yield "events waiting", f"{stats.waiting_events:,}"
    if inspection.settings.features.entities:
        yield "entities", f"{stats.entities:,}"
    if not math.isnan(stats.log_loss):
        yield "recent log loss", f"{stats.log_loss:.4g}"
    yield "threshold", f"{stats.threshold:.4g} ({stats.policy.policy})"


def _format_time_with_age(timestamp: float) -> str:
    age = time.time() - timestamp
    return f"{format_time(timestamp)} UTC" + (f", {format_duration(age)} ago" if age >= 0 else "")


def _format_section(title: str, rows: Iterable[tuple[str, str]]) -> Iterator[str]:
    row_list = list(rows)
    width = max((len(name) for name, _ in row_list), default=0)
    yield title
    for name, text in row_list:
        yield f"  {name:{width}}  {escape_control_characters(text)}"
