"""Compare bogofilter's bulk classification with parsing, scoring and learning, on one core.

    python benchmarks/bogofilter.py                          # simulated mail
    python benchmarks/bogofilter.py mail.parquet             # columns id, raw and label
    python benchmarks/bogofilter.py --spam Junk --ham Inbox

bogofilter is trained on the first half beforehand, and that is not timed. Times are CPU time.
"""

import argparse
import os
import re
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from streamlogit.config.loading import parse_config
from streamlogit.engine.engine import Engine
from streamlogit.offline.files.mailboxes import read_mailboxes
from streamlogit.offline.simulation.mail_simulator import simulate_mail
from streamlogit.serde.tables import parse_event_table

SETTINGS = parse_config({"name": "mail", "features": {"email": "raw"}}).settings
BATCH_MESSAGES = 500
FROM_LINE = b"From nobody@example.com Thu Jan  1 00:00:00 2026\n"


def load_messages(options: argparse.Namespace) -> pa.Table:
    if options.parquet:
        return pq.read_table(options.parquet)
    if options.spam or options.ham:
        return pa.Table.from_batches(read_mailboxes(options.spam, options.ham, [], SETTINGS))
    raw, label = zip(*simulate_mail(options.messages, seed=1), strict=True)
    return pa.table({"id": range(len(raw)), "raw": raw, "label": label})


def write_mbox(path: Path, messages: Iterable[bytes]) -> Path:
    with path.open("wb") as file:
        for raw in messages:
            message = re.sub(rb"\AFrom .*\n", b"", raw).replace(b"\nFrom ", b"\n>From ")
            file.write(FROM_LINE + message + b"\n\n")
    return path


def run_bogofilter(directory: Path, option: str, mbox: Path) -> bytes:
    command = ["bogofilter", "-C", "-e", "-d", str(directory), option, "-M", "-I", str(mbox)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout


def train_bogofilter(directory: Path, table: pa.Table) -> None:
    labels = parse_event_table(table, SETTINGS).events.labels
    for option, label in (("-s", 1), ("-n", 0)):
        messages = table.filter(labels == label)["raw"].to_pylist()
        run_bogofilter(directory, option, write_mbox(directory / "training", messages))


def time_bogofilter(directory: Path, mbox: Path) -> float:
    """Classify `mbox` with the database in `directory`, and return messages per CPU second."""
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    verdicts = run_bogofilter(directory, "-T", mbox).splitlines()
    return len(verdicts) / (sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before)


def time_streamlogit(table: pa.Table) -> float:
    """Decide `table` with a new model, with reasons, and return messages per CPU second."""
    engine = Engine(SETTINGS)
    engine.warm_up()
    decision_count, before = 0, time.process_time()
    for batch in table.to_batches(BATCH_MESSAGES):
        events = parse_event_table(batch, SETTINGS).events
        engine.decide(events)
        decision_count += events.row_count
    return decision_count / (time.process_time() - before)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parquet", nargs="?", type=Path)
    parser.add_argument("--spam", action="append", default=[], type=Path)
    parser.add_argument("--ham", action="append", default=[], type=Path)
    parser.add_argument("--messages", type=int, default=10_000, help="how many to simulate")
    parser.add_argument("--runs", type=int, default=5)
    options = parser.parse_args()
    if not shutil.which("bogofilter"):
        sys.exit("bogofilter is not installed: on Debian, apt-get install bogofilter")
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})

    table = load_messages(options)
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        train_bogofilter(directory, table.slice(0, len(table) // 2))
        mbox = write_mbox(directory / "all", table["raw"].to_pylist())
        runs = [
            (time_bogofilter(directory, mbox), time_streamlogit(table)) for _ in range(options.runs)
        ]
    bogofilter_rate, streamlogit_rate = map(statistics.median, zip(*runs, strict=True))
    print(f"{len(table):,} messages, median of {options.runs} runs, in messages a second")
    print(f"bogofilter -M, classifying             {bogofilter_rate:8,.0f}")
    ratio = streamlogit_rate / bogofilter_rate
    print(f"streamlogit, parse + score + learn     {streamlogit_rate:8,.0f}   {ratio:.2f}×")


if __name__ == "__main__":
    main()
