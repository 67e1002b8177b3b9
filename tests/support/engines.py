"""Creates engines, and their inputs from dicts or from the simulator."""

import io
import math

import numpy as np
import pyarrow as pa

from streamlogit.config import parse_config
from streamlogit.engine.batch import NO_ACTION, NO_LABEL, BinaryArray, LabelBatch
from streamlogit.engine.columns import take_rows
from streamlogit.engine.engine import Engine
from streamlogit.offline.simulation import simulator
from streamlogit.serde.objects import parse_event_dicts
from streamlogit.serde.tables import parse_event_table
from streamlogit.storage.state_file import encode_state, read_state

DAY = 86400.0


def create_engine(**tables):
    """Return an engine for the config `tables`. It has no trees unless they are asked for."""
    model = {"trees": 0, **tables.get("model", {})}
    return Engine(parse_config({"name": "test", **tables, "model": model}).settings)


def create_payment_engine(**tables):
    return create_engine(events=simulator.EVENTS, features=simulator.FEATURES, **tables)


def parse_events(engine, rows):
    decoded = parse_event_dicts(rows, engine.settings)
    assert not decoded.rejects
    return decoded.events


def parse_event_columns(engine, columns):
    return parse_event_table(pa.table(columns), engine.settings).events


def parse_payment_events(engine, payments, labelled=True):
    events = parse_event_columns(engine, payments.columns)
    labels = np.where(labelled, payments.fraud, NO_LABEL)
    return events._replace(labels=labels.astype(np.int8))


def create_labels(ids, labels, times=math.nan, actions=NO_ACTION):
    keys = BinaryArray.from_values(
        [str(key).encode() for key in ids], len(ids), 1
    ).compute_hashes()[:, 0]
    return LabelBatch(
        keys,
        np.full(len(ids), times, float),
        np.full(len(ids), labels, np.int8),
        np.full(len(ids), actions, np.int8),
        np.zeros(len(ids), np.uint64),
    )


def reopen_engine(engine, settings=None):
    """Return `engine` after saving and loading it, under `settings` if they are given."""
    state, stream = engine.capture(), io.BytesIO()
    waiting = engine.row_buffer.read(state.waiting.start, state.waiting.stop)
    stream.writelines(encode_state(state, waiting))
    stream.seek(0)
    return Engine.restore(*read_state(stream), settings)


def run_with_chargebacks(engine, payments, blocking, reported=None):
    """Run `payments` with reports for unblocked frauds only. Return scores, flags and readiness."""
    events = parse_payment_events(engine, payments, labelled=False)
    reported = payments.fraud if reported is None else reported
    outputs = []
    for start in range(0, events.row_count, 2000):
        rows = slice(start, start + 2000)
        decisions = engine.decide(take_rows(events, rows), explain=False)
        charged = reported[rows] & ~(decisions.flags & blocking)
        times = payments.chargeback_times[rows][charged]
        engine.apply_labels(create_labels(payments.columns["id"][rows][charged], 1, times))
        outputs.append((decisions.scores, decisions.flags, decisions.ready))
    return [np.concatenate(column) for column in zip(*outputs, strict=True)]
