"""A config with a field in every role, and a parse function for each input interface."""

import json
import math

import msgspec
import numpy as np
import pyarrow as pa

from streamlogit.config import parse_config
from streamlogit.engine.batch import BinaryArray
from streamlogit.serde.framing import build_framed_array
from streamlogit.serde.objects import SingleEventParser, parse_event_dicts
from streamlogit.serde.records import RecordDecoder
from streamlogit.serde.tables import parse_event_table

FEATURES = {"numbers": ["n"], "categories": ["c"], "entities": ["e"], "text": ["t"]}


def create_config(format="json", features=FEATURES, kafka=(), **tables):
    tables = {"events": {"time": "time", "amount": "amount"}, **tables}
    kafka = {"format": format, **dict(kafka)}
    return parse_config({"name": "test", "kafka": kafka, "features": features, **tables})


def decode_values(values, config):
    return run_decoder(RecordDecoder(config), values)


def run_decoder(decoder, values):
    return decoder.decode_events(
        build_framed_array(values), [None] * len(values), np.full(len(values), np.nan)
    )


def encode_json(row):
    return json.dumps(row, default=lambda timestamp: timestamp.isoformat()).encode()


def parse_via_json(rows, **options):
    return describe_events(
        decode_values(list(map(encode_json, rows)), create_config("json", **options))
    )


def parse_via_msgpack(rows, **options):
    values = list(map(msgspec.msgpack.encode, rows))
    return describe_events(decode_values(values, create_config("msgpack", **options)))


def parse_via_dicts(rows, **options):
    return describe_events(parse_event_dicts(rows, create_config(**options).settings))


def parse_via_single_dicts(rows, **options):
    parser = SingleEventParser(create_config(**options).settings)
    return [describe_events(parser.read(row))[0] for row in rows]


def parse_via_table(rows, **options):
    """Parse each of `rows` as a separate table, so that their types may differ."""
    settings = create_config(**options).settings
    tables = (pa.Table.from_pylist([{"unused": 0, **row}]) for row in rows)
    return [describe_events(parse_event_table(table, settings))[0] for table in tables]


PARSERS = (
    parse_via_json,
    parse_via_msgpack,
    parse_via_dicts,
    parse_via_single_dicts,
    parse_via_table,
)


def describe_events(decoded):
    """Return each record of `decoded` as a dict of built-in values, "filtered" or a cause."""
    events = decoded.events
    assert_valid_kernel_input(events)
    records = {reject.index: reject.cause for reject in decoded.rejects}
    records |= dict.fromkeys(decoded.filtered.tolist(), "filtered")
    for row, index in enumerate(decoded.indexes.tolist()):
        assert index not in records
        records[index] = {
            "id": events.ids.get_value(row),
            "numeric_id": bool(decoded.numeric_ids[row]),
            "time": _replace_nan(events.times[row]),
            "amount": _replace_nan(events.amounts[row]),
            "label": int(events.labels[row]),
            "action": int(events.actions[row]),
            "numbers": list(map(_replace_nan, events.numbers[row])),
            "categories": _get_row_values(events.categories, row),
            "entities": events.entities[row].tolist(),
            "texts": _get_row_values(events.texts, row),
        }
    return [records[index] for index in range(len(records))]


def hash_key(key):
    return int(BinaryArray.from_values([key], 1, 1).compute_hashes()[0, 0])


def assert_valid_kernel_input(events):
    for column in events:
        for array in column if isinstance(column, BinaryArray) else [column]:
            assert array.flags.c_contiguous and array.flags.writeable
        if isinstance(column, BinaryArray):
            assert column.starts.dtype == column.ends.dtype == np.int32
            assert (column.starts >= 0).all() and (column.starts <= column.ends).all()
            assert (column.ends <= len(column.data)).all()


def _replace_nan(number):
    return None if math.isnan(number) else float(number)


def _get_row_values(array, row):
    return [array.get_value(row, column) for column in range(array.starts.shape[1])]
