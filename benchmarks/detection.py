"""Send a labelled file through real Kafka and the daemon, and compare the scores with `replay`'s.

Everything is produced before the daemon starts, as a backlog. With `--faults`, the daemon gets
duplicates and wrong timestamps, and `replay` gets the clean file.
"""

import argparse
import contextlib
import itertools
import tempfile
import tomllib
from pathlib import Path

import msgspec
import numpy as np
import pandas as pd
import pyarrow as pa
from sklearn.metrics import average_precision_score, log_loss, roc_auc_score

from benchmarks.broker import run_broker
from benchmarks.harness.workers import build_refit_kill_patch
from benchmarks.processes import ALL_CORES, STREAMLOGIT, time_command, write_config
from streamlogit.config import load_config, parse_duration
from streamlogit.offline.backtest.outcomes import find_positives
from streamlogit.offline.files.reader import FileReader
from streamlogit.serde.tables import parse_event_table

DAY_SECONDS = 86400.0
DUPLICATE_FRACTION = 0.01
MAX_DUPLICATE_DISTANCE = 2000  # in rows
WRONG_TIME_FRACTION = 0.001
WRONG_TIME_RUN_COUNT, WRONG_TIME_RUN_LENGTH = 6, 50
TIME_ERROR_DAYS = (-3650, -90, 120, 365, 36500)
MAX_PRECISION_DIFFERENCE = 0.01


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.detection", description=__doc__)
    add = parser.add_argument
    add("file", type=Path, help="labelled events with distinct ids")
    add("-c", "--config", type=Path, required=True, help="its [kafka] section is not used")
    add("--out", type=Path, required=True, help="a Parquet file of the daemon's decisions")
    add("--format", choices=("json", "msgpack"), default="json", help="raw mail needs msgpack")
    add("--partitions", type=int, default=1, help="with 1, the scores must equal replay's")
    add("--key", help="the field that events are keyed by (default: the id)")
    add("--label-delay", help="put labels on their own topic, timed this much later, such as 7d")
    add(
        "--faults",
        action="store_true",
        help=f"mix in duplicates and wrong timestamps; average precision must stay within"
        f" {MAX_PRECISION_DIFFERENCE} of replay's",
    )
    add(
        "--kill-during-refit",
        action="store_true",
        help="run two workers, and kill one with SIGKILL while it refits the trees",
    )
    return parser.parse_args()


def _corrupt_times(times, rng):
    """Return a copy of `times` in which single values and runs are wrong by months or years."""
    errors = np.zeros(len(times))
    is_wrong = rng.random(len(times)) < WRONG_TIME_FRACTION
    errors[is_wrong] = rng.choice(TIME_ERROR_DAYS, np.count_nonzero(is_wrong))
    starts = rng.integers(len(times), size=WRONG_TIME_RUN_COUNT)
    for start, error in zip(starts, itertools.cycle(TIME_ERROR_DAYS)):
        errors[start : start + WRONG_TIME_RUN_LENGTH] = error
    return times + errors * DAY_SECONDS


def _add_duplicates(table, rng):
    """Return `table` with some rows repeated a random distance after their first copy."""
    rows = np.arange(len(table))
    repeated = rows[rng.random(len(rows)) < DUPLICATE_FRACTION]
    positions = repeated + rng.integers(MAX_DUPLICATE_DISTANCE, size=len(repeated))
    order = np.concatenate([rows, positions]).argsort(kind="stable")
    return table.take(np.concatenate([rows, repeated])[order])


def _remove_duplicates(decisions):
    """Drop the decisions marked `duplicate`, checking that each repeats its original's score."""
    is_duplicate = decisions.reindex(columns=["duplicate"]).duplicate.eq(True)
    originals, duplicates = decisions[~is_duplicate], decisions[is_duplicate]
    if len(duplicates.merge(originals, on=["id", "score"])) != len(duplicates):
        raise SystemExit("a duplicate's score differs from the score of its original")
    print(f"{len(duplicates):,} decisions are marked as duplicates")
    return originals


def _encode_records(table, key, wire_format):
    encode = getattr(msgspec, wire_format).Encoder().encode
    for row in itertools.chain.from_iterable(
        batch.to_pylist() for batch in table.to_batches(50_000)
    ):
        yield str(row[key]).encode(), encode(row)


def _decide_through_kafka(arguments, tables, table, settings, times, directory):
    id_name, label_name = settings.events.id, settings.events.label
    rng = np.random.default_rng(0)
    if time_name := settings.events.time:
        sent_times = _corrupt_times(times, rng) if arguments.faults else times
        table = table.drop_columns(time_name).append_column(time_name, [sent_times])
    with run_broker(directory) as broker:
        if arguments.label_delay:
            label_times = times + parse_duration(arguments.label_delay)
            labels = pa.table(
                {"id": table[id_name], "label": table[label_name], "time": label_times}
            )
            labels = labels.drop_null()
            if arguments.faults:
                labels = _add_duplicates(labels, rng)
            records = _encode_records(labels, "id", arguments.format)
            topic = broker.create_filled_topic(records, arguments.partitions, arguments.format)
            tables = tables | {"kafka": {"labels": topic.name}}
            table = table.drop_columns(label_name)
        if arguments.faults:
            table = _add_duplicates(table, rng)
        records = _encode_records(table, arguments.key or id_name, arguments.format)
        source = broker.create_filled_topic(records, arguments.partitions, arguments.format)
        with broker.create_output_topic(source) as sink, contextlib.ExitStack() as stack:
            marker_path = directory / "killed"
            patch = build_refit_kill_patch(marker_path) if arguments.kill_during_refit else None
            workers = [
                stack.enter_context(broker.start_daemon(tables, source, sink, index, patch))
                for index in range(2 if patch else 1)
            ]
            batches = broker.read(sink, dict, source.record_count, None if patch else workers[0])
            decisions = pd.concat(
                pd.DataFrame(batch).drop(columns=["reasons", "probabilities"], errors="ignore")
                for batch in batches
            )
            if patch and not marker_path.exists():
                raise SystemExit("no worker was killed: the file caused fewer than three refits")
            return decisions


def _format_metrics(decisions, labels, model):
    is_labelled = labels >= 0
    decisions, labels = decisions[is_labelled], labels[is_labelled]
    if model.classes:
        yield f"accuracy {np.mean(decisions['class'] == np.take(model.classes, labels)):.4f}"
    if (truth := find_positives(labels, model)).any():
        yield f"AUC {roc_auc_score(truth, decisions.score):.5f}"
        yield f"average precision {average_precision_score(truth, decisions.score):.4f}"
        yield f"log loss {log_loss(truth, decisions.score):.5f}"


def main():
    arguments = parse_arguments()
    config = load_config(arguments.config)
    settings = config.settings
    table = pa.Table.from_batches(FileReader(arguments.file, settings, config.files))
    blocks = (parse_event_table(batch, settings).events for batch in table.to_batches())
    times, labels = map(
        np.concatenate, zip(*((block.times, block.labels) for block in blocks), strict=True)
    )
    ids = table[settings.events.id].to_pandas()
    if not ids.is_unique:
        raise SystemExit("ids repeat in the file, so decisions cannot be matched to its rows")

    tables = tomllib.loads(arguments.config.read_text("utf-8-sig")) | {"kafka": {}}
    delay = []
    if arguments.label_delay:
        delay = ["--label-delay", arguments.label_delay]
        tables["labels"] = {"unlabelled": "ignore"} | tables.get("labels", {})
    with tempfile.TemporaryDirectory(prefix="detection-") as name:
        directory = Path(name)
        decided = _decide_through_kafka(arguments, tables, table, settings, times, directory)
        decided = _remove_duplicates(decided)
        if len(decided) != len(ids) or set(decided.id) != set(ids):
            raise SystemExit(f"not one decision for each event: {len(decided):,} for {len(ids):,}")
        decided = decided.set_index("id").loc[ids].reset_index()
        decided.to_parquet(arguments.out)
        replay_config = write_config(directory / "replay.toml", tables)
        command = (
            "replay",
            arguments.file,
            "-c",
            replay_config,
            "--out",
            directory / "replay.parquet",
        )
        time_command(*STREAMLOGIT, *command, *delay, cores=ALL_CORES)
        replayed = pd.read_parquet(directory / "replay.parquet")

    print(f"{len(ids):,} events, one decision each, written to {arguments.out}")
    for name, decisions in (("daemon", decided), ("replay", replayed)):
        print(f"{name}: {', '.join(_format_metrics(decisions, labels, settings.model))}")
    differences = (decided.score - replayed.score).abs()
    print(f"{np.count_nonzero(differences):,} scores differ, by at most {differences.max():.3g}")
    if arguments.faults:
        is_labelled = labels >= 0
        truth = find_positives(labels[is_labelled], settings.model)
        daemon_precision, replay_precision = (
            average_precision_score(truth, decisions.score[is_labelled])
            for decisions in (decided, replayed)
        )
        if (difference := abs(daemon_precision - replay_precision)) > MAX_PRECISION_DIFFERENCE:
            raise SystemExit(
                f"average precision differs from replay's by {difference:.4f},"
                f" expected at most {MAX_PRECISION_DIFFERENCE}"
            )
    elif differences.any() and arguments.partitions == 1:
        raise SystemExit("from one partition, the daemon must give the same scores as replay")


if __name__ == "__main__":
    main()
