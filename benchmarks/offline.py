"""Compares `replay` with Vowpal Wabbit's driver, and the Python API with River."""

import functools
import time

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from benchmarks import learners
from benchmarks.processes import (
    ALL_CORES,
    PEER_PYTHON,
    PIPELINE_CORE,
    STREAMLOGIT,
    pin_to_cores,
    time_command,
    write_config,
)
from benchmarks.results import PRODUCT, PRODUCT_LINEAR, compare_rates, run_interleaved
from benchmarks.workload import LINEAR, PLAIN, get_payment_columns, iterate_payments
from streamlogit import Detector
from streamlogit.offline.simulation.simulator import simulate_payments

RIVER_ROWS = 100_000  # of a frame; its rate does not depend on the frame's length


def write_csv(table, path):
    pa.csv.write_csv(table, path, pa.csv.WriteOptions(quoting_style="none"))


def _write_vw(table, path):
    """Write `table` to `path` in the format of `learners.format_vw_line`, vectorized by column."""
    template = dict.fromkeys(table.column_names, "\0{}\0")
    segments = learners.format_vw_line(
        {name: placeholder.format(name) for name, placeholder in template.items()}
    )
    segments = segments.removeprefix("1").split("\0")
    with path.open("wb") as stream:
        for batch in table.to_batches(500_000):
            parts = [
                pc.replace_substring(batch[segment].cast(pa.string()), " ", "_")
                if index % 2
                else segment
                for index, segment in enumerate(segments)
            ]
            labels = pc.if_else(batch["label"].cast(pa.bool_()), "1", "-1")
            lines = pc.binary_join_element_wise(labels, *parts, "")
            stream.write("\n".join([*lines.to_pylist(), ""]).encode())


def benchmark_replay(workload):
    """Time whole processes on all cores: both programs read and learn on separate threads.

    On some machines the driver's two threads are faster on one core, so that is also measured.
    """
    rows = workload.scale_count(10_000_000)
    table = pa.table(get_payment_columns(simulate_payments(rows))).drop_columns("time")
    csv_path, vw_path = workload.directory / "replay.csv", workload.directory / "replay.vw"
    write_csv(table, csv_path)
    _write_vw(table, vw_path)
    config = write_config(workload.directory / "replay.toml", PLAIN)
    linear = write_config(workload.directory / "linear.toml", LINEAR)
    driver = PEER_PYTHON, "-m", "vowpalwabbit", "-d", vw_path, *learners.VW_OPTIONS.split()

    def create_measurement(command, cores=ALL_CORES):
        return lambda: rows / time_command(*command, cores=cores)

    rates = {
        PRODUCT: create_measurement((*STREAMLOGIT, "replay", csv_path, "-c", config)),
        PRODUCT_LINEAR: create_measurement((*STREAMLOGIT, "replay", csv_path, "-c", linear)),
        "Vowpal Wabbit's driver": create_measurement(driver),
        "Vowpal Wabbit's driver on one core": create_measurement(driver, PIPELINE_CORE),
    }
    yield compare_rates(
        "replay of a CSV, whole process", run_interleaved(workload.run_count, rates), 2
    )


def _measure_rate(rows, create_model, run_model):
    model = create_model()
    with pin_to_cores(PIPELINE_CORE):
        start_time = time.perf_counter()
        run_model(model)
        return rows / (time.perf_counter() - start_time)


def benchmark_api(workload):
    """Time scoring and then learning each row. River's `learn_many` does not score."""
    frame = pd.DataFrame(get_payment_columns(simulate_payments(workload.scale_count(1_000_000))))
    head = frame.head(workload.scale_count(RIVER_ROWS))
    events = list(iterate_payments(simulate_payments(workload.scale_count(100_000))))
    detector = functools.partial(Detector, PLAIN)
    detector().decide(head)
    detector().decide(events[0])

    def decide_each(decide, rows=events):
        for event in rows:
            decide(event)

    frame_rates = {
        PRODUCT: lambda: _measure_rate(len(frame), detector, lambda model: model.decide(frame)),
        "River": lambda: _measure_rate(
            len(head),
            learners.create_river_learner,
            lambda model: decide_each(model, head.to_dict("records")),
        ),
    }
    yield compare_rates(
        "Python API, a data frame", run_interleaved(workload.run_count, frame_rates), 10
    )
    single_event_rates = {
        PRODUCT: lambda: _measure_rate(len(events), lambda: detector().decide, decide_each),
        "River": lambda: _measure_rate(len(events), learners.create_river_learner, decide_each),
        "River with a scaler": lambda: _measure_rate(
            len(events), learners.create_scaled_river_learner, decide_each
        ),
    }
    yield compare_rates(
        "Python API, one event at a time",
        run_interleaved(workload.run_count, single_event_rates),
        1,
    )
