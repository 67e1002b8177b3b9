import uuid
from datetime import date, datetime
from decimal import Decimal
from types import MappingProxyType

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from streamlogit.engine.results import DecisionBatch, Reason
from streamlogit.serde.objects import parse_label_dicts
from streamlogit.serde.tables import build_decision_table, parse_event_table, parse_label_table
from tests.support.serde import (
    create_config,
    describe_events,
    hash_key,
    parse_via_dicts,
    parse_via_single_dicts,
)

SETTINGS = create_config().settings
TIMESTAMP = datetime(2026, 3, 4, 5, 6, 7)


@pytest.mark.parametrize(
    "column",
    [
        *(
            pa.array([1, None, 100], data_type)
            for data_type in ("int8", "uint16", "int64", "float32")
        ),
        *(
            pa.array(["1", None, ""], data_type)
            for data_type in ("string", "large_string", "binary")
        ),
        *(pa.array([TIMESTAMP, None], pa.timestamp(unit)) for unit in ("s", "ms", "us", "ns")),
        pa.array([TIMESTAMP, None], pa.timestamp("ms", "Asia/Tokyo")),
        pa.array([date(2026, 3, 4), None]),
        pa.array([2**64 - 1, None, 1], pa.uint64()),
        pa.array([True, None, False]),
        pa.array(["1", None, "2"], pa.string_view()),
        pa.array(["a", None, "a"]).dictionary_encode(),
        pa.array([b"12", None], pa.binary(2)),
        pa.array([Decimal("1.25"), None]),
        pa.array([uuid.UUID(int=5).bytes, None], pa.uuid()),
        pa.array(["0.12345678901234567", "NA", "", None, "1e3", "inf"]),
        pa.array(["0.12345678901234567", "wrong"]),
        pa.array(["1772600767.1234567", "1772600767.1234567", "1772600768", ""]),
        pa.array([[1], None]),
        pa.nulls(2),
    ],
    ids=lambda column: str(column.type),
)
@pytest.mark.parametrize("field", ["id", "time", "label", "n", "c", "e", "t"])
def test_column_of_any_type_matches_its_python_values(column, field):
    for array in column, column[1:], column[:0], pa.chunked_array([column, column[1:]]):
        table = pa.table({"e": pa.repeat("key", len(array)), field: array})
        assert describe_events(parse_event_table(table, SETTINGS)) == parse_via_dicts(
            table.to_pylist()
        )


def test_wide_decimal_labels_are_read():
    column = pa.array([Decimal(0), Decimal(1)], pa.decimal128(38, 18))
    assert parse_event_table(pa.table({"label": column}), SETTINGS).events.labels.tolist() == [0, 1]


def test_nested_and_flat_columns_are_merged():
    rows = [{"a": {"b": "x"}, "a.b": None}, {"a": None, "a.b": "y"}, {"a": None, "a.b": None}]
    settings = create_config(features={"categories": ["a.b"]}, events={}).settings
    events = describe_events(parse_event_table(pa.RecordBatch.from_pylist(rows), settings))
    assert [event["categories"] for event in events] == [[b"x"], [b"y"], [b""]]
    assert {event["time"] for event in events} == {None}


def test_data_frame_matches_its_rows():
    frame = pd.DataFrame(
        {
            "id": np.array([1, 2], np.int32),
            "time": pd.to_datetime(["2026-03-04 05:06:07.123456789", None]),
            "n": np.array([0.1, np.nan], np.float32),
            "c": [7, None],
            "e": pd.array([5, None], "Int64"),
            "t": ["Hi", None],
            "label": [True, False],
        }
    )
    expected = describe_events(parse_event_table(pa.Table.from_pandas(frame), SETTINGS))
    assert expected[0]["time"] == 1772600767.123457
    scalars = [{name: frame[name].iloc[row] for name in frame} for row in range(2)]
    from_numpy = [{name: frame[name].to_numpy()[row] for name in frame} for row in range(2)]
    for rows in frame.to_dict("records"), scalars, from_numpy, list(map(MappingProxyType, scalars)):
        assert parse_via_dicts(rows) == parse_via_single_dicts(rows) == expected


def test_unsupported_types_are_rejected_only_in_configured_fields():
    cyclic = {}
    cyclic["self"] = cyclic
    rows = [{"n": 1, "other": object(), 5: 5}, {"n": object()}, None, cyclic]
    first, *others = parse_via_dicts(rows)
    assert first["numbers"] == [1]
    assert others == ["bad_number", "not_an_object", "too_deep"]
    assert parse_via_single_dicts(rows) == [first, *others]


def test_labels_are_parsed():
    table = pa.table({"id": [7, None], "label": ["spam", "ham"], "time": [TIMESTAMP, TIMESTAMP]})
    for parse, source in (parse_label_table, table), (parse_label_dicts, table.to_pylist()):
        labels, indexes, rejects = parse(source, SETTINGS)
        assert [array.tolist() for array in labels] == [
            [hash_key(b"7")],
            [1772600767],
            [1],
            [-1],
            [0],
        ]
        assert (indexes.tolist(), [reject[:2] for reject in rejects]) == ([0], [(1, "bad_id")])


def test_decision_table_has_flat_columns():
    decisions = DecisionBatch(
        np.array([0.25, 0.75]),
        np.array([False, True]),
        np.full(2, 0.5),
        np.array([3, 4]),
        np.ones(2, bool),
        np.array([False, True]),
        np.array([[0.75, 0.25], [0.25, 0.75]]),
        {1: [Reason("n", "n is 5", 1.5), Reason("c", "c is x", 0.25)]},
        np.array([0, 2], np.int8),
        np.array([True, False]),
        np.array([-1, 1], np.int16),
        ("first", "second"),
    )
    settings = create_config(model={"classes": ["a", "b"]}).settings
    assert build_decision_table(pa.array(["x", "y"]), decisions, settings).to_pydict() == {
        "id": ["x", "y"],
        "score": [0.25, 0.75],
        "flag": [False, True],
        "threshold": [0.5, 0.5],
        "model": [3, 4],
        "ready": [True, True],
        "class": ["a", "b"],
        "probabilities.a": [0.75, 0.25],
        "probabilities.b": [0.25, 0.75],
        "reasons": [None, "n is 5 (+1.50); c is x (+0.25)"],
        "action": ["allow", "block"],
        "rule": [None, "second"],
        "holdout": [True, False],
        "duplicate": [False, True],
    }


def test_label_record_needs_a_label_or_an_action():
    rows = [
        {"id": "a", "label": None, "action": "Block"},
        {"id": "b", "label": "fraud", "action": "allow"},
        {"id": "c", "label": None, "action": "deny"},
        {"id": "d", "label": None, "action": None},
    ]
    for parse, source in (parse_label_table, pa.Table.from_pylist(rows)), (parse_label_dicts, rows):
        labels, _, rejects = parse(source, SETTINGS)
        assert (labels.labels.tolist(), labels.actions.tolist()) == ([-1, 1], [2, 0])
        assert [reject.cause for reject in rejects] == ["bad_action", "bad_label"]


def test_unrelated_action_beside_a_label_is_ignored_unless_configured():
    rows = [{"id": "a", "label": 1, "action": "dispute.created"}]
    assert parse_label_dicts(rows, SETTINGS).labels.labels.tolist() == [1]
    settings = create_config(events={"action": "taken"}).settings
    assert [reject.cause for reject in parse_label_dicts(rows, settings).rejects] == ["bad_action"]
