"""Times the remaining commands, wire formats and event schemas at two input sizes."""

import functools
import gzip

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet

from benchmarks.harness.registry import SchemaRegistry, build_record_schema
from benchmarks.offline import write_csv
from benchmarks.processes import ALL_CORES, STREAMLOGIT, time_command, write_config
from benchmarks.results import RATE, Result, run_interleaved
from benchmarks.throughput import measure_daemon_rate
from benchmarks.workload import PLAIN, PROFILED, get_payment_columns, iterate_payments
from streamlogit.offline.simulation.simulator import simulate_payments

CLASSES = [f"class{index}" for index in range(20)]
WIDE_FIELDS = [f"n{index}" for index in range(300)]
CONFIGS = {
    "plain": PLAIN,
    "profiled": PROFILED,
    "flagging": PROFILED | {"threshold": {"policy": "budget", "value": 0.05}},
    "classes": PLAIN | {"model": {"classes": CLASSES}},
    "wide": {"name": "wide", "features": {"numbers": WIDE_FIELDS}},
}
AVRO_TYPES = {int: "long", float: "double", str: "string"}


def _build_tables(payments):
    """Return the input tables for `payments`. The wide table has a tenth of the rows."""
    table, rng = pa.table(get_payment_columns(payments)), np.random.default_rng(0)
    labels = (payments.columns["hour"] + rng.integers(2, size=len(table))) % len(CLASSES)
    numbers = rng.normal(size=(len(WIDE_FIELDS), len(table) // 10)).round(3)
    wide = dict(zip(WIDE_FIELDS, numbers, strict=True))
    wide |= {"id": table["id"][: len(table) // 10], "label": (numbers[:5].sum(axis=0) > 3) * 1}
    classes = table.drop_columns("label").append_column("label", pa.array(CLASSES).take(labels))
    return {"payments": table, "classes": classes, "wide": pa.table(wide)}


def _write_inputs(directory, row_count):
    payments = simulate_payments(row_count)
    tables = _build_tables(payments)
    for name, table in tables.items():
        write_csv(table, directory / f"{name}.csv")
    (directory / "payments.csv.gz").write_bytes(
        gzip.compress((directory / "payments.csv").read_bytes(), 1)
    )
    (directory / "payments.jsonl").write_bytes(
        msgspec.json.Encoder().encode_lines(iterate_payments(payments))
    )
    pa.parquet.write_table(tables["payments"], directory / "payments.parquet")
    for name, config in CONFIGS.items():
        write_config(directory / f"{name}.toml", config)


# In order: `score` needs the model that `fit` writes.
COMMANDS = {
    "init": "init payments.csv",
    "replay, CSV": "replay payments.csv -c plain.toml",
    "replay, gzipped CSV": "replay payments.csv.gz -c plain.toml",
    "replay, JSON Lines": "replay payments.jsonl -c plain.toml",
    "replay, Parquet": "replay payments.parquet -c plain.toml",
    "replay, profiles and late labels": "replay payments.csv -c profiled.toml --label-delay 3d",
    "replay, with the report": "replay payments.csv -c profiled.toml --report report.html",
    "replay, 5% flagged with reasons": "replay payments.csv -c flagging.toml --out out.csv",
    f"replay, {len(CLASSES)} classes": "replay classes.csv -c classes.toml",
    f"replay, {len(WIDE_FIELDS)} fields in a tenth of the rows": "replay wide.csv -c wide.toml",
    "fit": "fit payments.csv -c profiled.toml --out fitted.model",
    "score": "score payments.csv --model fitted.model --out out.csv",
    "inspect": "inspect fitted.model",
}


def benchmark_commands(workload):
    directories = {}
    for row_count in (workload.scale_count(100_000), 10 * workload.scale_count(100_000)):
        directories[f"{row_count:,} rows"] = directory = (
            workload.directory / f"commands-{row_count}"
        )
        directory.mkdir()
        _write_inputs(directory, row_count)

    def time_subcommand(command, directory):
        arguments = (
            directory / argument if "." in argument else argument for argument in command.split()
        )
        return time_command(*STREAMLOGIT, *arguments, cores=ALL_CORES)

    for name, command in COMMANDS.items():
        sizes = {
            size: functools.partial(time_subcommand, command, directories[size])
            for size in directories
        }
        yield Result(name, "s", run_interleaved(workload.run_count, sizes))


def _create_source_topic(workload, table, encode, wire_format="json"):
    events = (event for batch in table.to_batches(10_000) for event in batch.to_pylist())
    return workload.broker.create_filled_topic(
        ((b"%d" % event["id"], encode(event)) for event in events), 4, wire_format
    )


def benchmark_shapes(workload):
    """Measure the daemon's throughput, Kafka to Kafka, for each event schema."""
    sizes = {
        f"{row_count:,} events": _build_tables(simulate_payments(row_count))
        for row_count in (workload.scale_count(300_000), 10 * workload.scale_count(300_000))
    }

    def measure_shape(name, table, config, encode=msgspec.json.encode, wire_format="json"):
        sources = {
            size: _create_source_topic(workload, sizes[size][table], encode, wire_format)
            for size in sizes
        }
        rates = {
            size: functools.partial(measure_daemon_rate, workload, config, sources[size])
            for size in sizes
        }
        return Result(f"run, {name}", RATE, run_interleaved(workload.run_count, rates))

    with SchemaRegistry() as registry:
        sample = next(iterate_payments(simulate_payments(100)))
        types = {name: AVRO_TYPES[type(value)] for name, value in sample.items()}
        encode = functools.partial(
            registry.encode_value, registry.register_schema(build_record_schema("P", **types))
        )
        config = PLAIN | {"kafka": {"schema_registry": registry.url}}
        yield measure_shape("Avro", "payments", config, encode, "avro")
    yield measure_shape("5% flagged with reasons", "payments", CONFIGS["flagging"])
    yield measure_shape(f"{len(CLASSES)} classes", "classes", CONFIGS["classes"])
    yield measure_shape(
        f"{len(WIDE_FIELDS)} fields in a tenth of the events", "wide", CONFIGS["wide"]
    )
